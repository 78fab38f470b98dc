"""Sweeps over a grid of settings, and adaptive searches for good ones, run locally or on Slurm."""
