"""DeepMimic's motion imitation (arXiv 1804.02717) on MuJoCo. docs/mimic.md describes the task.

Metres, seconds and radians. X is forward, Y up and Z to the character's right. Quaternions are (w, x, y, z).
"""
