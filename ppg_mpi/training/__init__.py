"""The one training path: the schedule, rollouts and the two phases."""
