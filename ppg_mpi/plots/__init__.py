"""Reading logs, and computing scores, tables and figures. This package imports neither torch nor MPI."""
