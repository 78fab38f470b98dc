"""Sweeps and searches: many runs, here or on Slurm, over a grid of settings or an adaptive choice of them."""
