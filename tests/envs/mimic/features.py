"""The features of characters and robots, as settings. tests/features.py adds them to the others."""

from ppg_mpi.config.presets import PRESETS
from tests.tasks import SCHEDULE

MOTION_FEATURES = {
    "mimic": PRESETS["mimic"] | SCHEDULE | {"hidden_sizes": (8,), "env_kwargs": {"episode_seconds": 0.3}},
}
