"""Data parallelism over MPI. Nothing here knows of reinforcement learning."""
