"""Motion imitation (DeepMimic, arXiv 1804.02717) and legged locomotion on MuJoCo.

Units are metres, seconds and radians. Unless a module says otherwise, X is forward, Y is up and Z points to
the character's right. Quaternions are (w, x, y, z). In array shapes, N is the number of simulated characters
and J is the number of a character's joints, each of which moves one body.
"""
