"""Copies of users' Python state that a checkpoint can hold without pickle. It needs no torch."""
