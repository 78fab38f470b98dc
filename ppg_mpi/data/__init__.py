"""Experience: the workers that play, the batches that they yield, and the random streams."""
