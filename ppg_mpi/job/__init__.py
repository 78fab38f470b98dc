"""A run in progress: signals, progress lines, and when to log, evaluate and save."""
