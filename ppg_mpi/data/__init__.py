"""Experience: the workers that collect it, the batches that hold it, and the random streams."""
