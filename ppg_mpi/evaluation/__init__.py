"""Playing a trained policy: in users' code, for a score, and on video."""
