"""The format of a run folder: its files, lock, logs, weights and checkpoints."""
