"""Saves and restores users' Python objects without pickle, for checkpoints. This package needs no torch.

walk.py reads a graph of objects into "nodes" of plain data, and restore.py turns nodes back into objects.
attributes.py uses both to save only what has changed since a job created the objects.
"""
