"""Phasic Policy Gradient and PPO under MPI."""
