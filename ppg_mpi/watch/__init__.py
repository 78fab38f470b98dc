"""The live view of runs, and the hints that say what is wrong with one. No torch, no MPI."""
