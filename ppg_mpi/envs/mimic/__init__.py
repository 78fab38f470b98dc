"""The motion imitation task as a Gymnasium environment. The task itself is in ppg_mpi/motion."""
