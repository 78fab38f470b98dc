"""Reading logs, and the scores, tables and figures that come of them. No torch, no MPI."""
