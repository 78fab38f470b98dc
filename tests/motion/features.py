"""The features of characters and robots, as settings. tests/features.py adds them to the others."""

from pathlib import Path

from ppg_mpi.config.presets import PRESETS
from tests.tasks import SCHEDULE

FOLDER = Path(__file__).parent / "cart"
# It drives straight on at 1 m/s for 3 s, with its arm ahead or behind.
CART = {
    "character": str(FOLDER / "cart.xml"),
    "motion": str(FOLDER / "ahead.csv"),
    "fps": 4,
    "control_hz": 30,
}
BOTH_CLIPS = {"motion": [str(FOLDER / "ahead.csv"), str(FOLDER / "behind.csv")]}
_SMALL, _BRIEF = SCHEDULE | {"hidden_sizes": (8,)}, {"episode_seconds": 0.3}
# With this limit some episodes fail, so that others start there.
_HARD = {"randomize": 1, "error_limit": 0.02, "goal": "target"}

MOTION_FEATURES = {
    "mimic": PRESETS["mimic"] | _SMALL | {"env_kwargs": _BRIEF},
    "amp": PRESETS["amp"]
    | _SMALL
    | {"env_kwargs": PRESETS["amp"]["env_kwargs"] | CART | BOTH_CLIPS | _BRIEF},
    "mjcf, randomize, clips and a goal": PRESETS["robot"]
    | _SMALL
    | {"env_kwargs": PRESETS["robot"]["env_kwargs"] | CART | BOTH_CLIPS | _BRIEF | _HARD},
    "locomotion": PRESETS["locomotion"]
    | _SMALL
    | {"env_kwargs": PRESETS["locomotion"]["env_kwargs"] | _BRIEF | {"terrain": 0.03, "randomize": 1}},
}
