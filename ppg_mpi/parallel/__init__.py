"""Data-parallel optimisation over MPI. This package does not depend on the reinforcement-learning code."""
