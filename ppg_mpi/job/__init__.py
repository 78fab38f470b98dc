"""Running a training job: signals, progress output, and when to log, evaluate and save."""
