"""The mimic task's options, files and Gymnasium id. Its simulation, which needs MuJoCo, is ppg_mpi/motion."""
