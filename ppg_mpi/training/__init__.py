"""The one training path: the schedule, the two phases, objectives and optimisers."""
