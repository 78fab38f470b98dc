"""The live view of runs, and hints about training problems. This package imports neither torch nor MPI."""
