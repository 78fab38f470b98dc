"""The task for `style=amp`. It computes only the goal reward, and amp.py adds the style reward.

Each step sends three channels to amp.py:

- `style`: the style features of the state before the step, followed by those of the state after it.
- `example`: such a pair of states from the clips.
- `hint`: for the state before the step, the action that continues the most similar state of the clips.
"""

from functools import lru_cache

import numpy as np
import torch

from ppg_mpi.envs.mimic.options import SCORE, Options
from ppg_mpi.envs.protocol import Step
from ppg_mpi.motion import measures, rotations, senses
from ppg_mpi.motion.clip import Clip, shared_clip
from ppg_mpi.motion.episodes import EXAMPLES, GOALS, Characters
from ppg_mpi.motion.physics import ALL, Bodies, Rows, Simulations, kinematic_model
from ppg_mpi.motion.targets import AroundTheMean, Offsets

PER_SECOND = 60
AT_ONCE = 256
MOST_EXAMPLES = 65_536
MOST_SEARCHED = 2048
# The search for the nearest clip state compares body positions now and extrapolated this many seconds ahead.
LATER_SECONDS = 0.2


class Examples:
    """A fixed random sample of state transitions from the clips.

    Attributes:
        pairs: The style features before and after each transition, (examples, 2 * style size).
        targets: The task's action space, which is centred on the clips' mean target pose.
    """

    def __init__(self, clip: Clip) -> None:
        character = clip.character
        motions = clip.motions
        rng = np.random.default_rng(0)
        count = min(MOST_EXAMPLES, PER_SECOND * motions.durations.sum())
        clips = rng.choice(len(clip.shares), (int(count // AT_ONCE) + 1, AT_ONCE), p=clip.shares)
        times = (
            rng.random(clips.shape) * (motions.durations - ~motions.loops / clip.control_hz).clip(0)[clips]
        )
        copies = Simulations(kinematic_model(character), character, AT_ONCE)

        def bodies(*when: np.ndarray) -> Bodies:
            copies.place(*motions.at(*when))
            return copies.bodies()

        pairs = []
        places = []
        for some, now in zip(clips, times, strict=True):
            both = bodies(some, now), bodies(some, now + 1 / clip.control_hz)
            pairs.append(np.hstack([senses.style(character, one) for one in both], dtype=np.float32))
            places.append(_places(both[0]))
        self.pairs = np.concatenate(pairs)
        self._places = np.concatenate(places)[:MOST_SEARCHED]
        self._table = torch.from_numpy(self._places.reshape(len(self._places), -1)).float()
        searched = clips.ravel()[:MOST_SEARCHED], times.ravel()[:MOST_SEARCHED]
        followed = Offsets(clip)(np.zeros(len(clip.driven)), *searched)
        self.targets = AroundTheMean(clip, followed)
        self._hints = self.targets.actions_for(followed)

    def nearest(self, bodies: Bodies) -> tuple[np.ndarray, np.ndarray]:
        """Find the most similar clip state.

        Return the bodies' mean distance from it, (N,), and its hint action.
        """
        places = _places(bodies)
        found = torch.cdist(torch.from_numpy(places).flatten(1).float(), self._table).numpy().argmin(1)
        return rotations.length(places - self._places[found]).mean((1, 2)), self._hints[found]


_examples_of = lru_cache(maxsize=2)(Examples)


def _places(bodies: Bodies) -> np.ndarray:
    now = bodies.centers - bodies.pose[:, None, :3] * [1, 0, 1]
    return measures.in_heading_frame(np.hstack([now, now + LATER_SECONDS * bodies.linear]), bodies.pose)


class Styled(Characters):
    """A batch of characters that follow a steering goal, and send the channels that AMP needs."""

    def __init__(self, options: Options, num_envs: int, seed: int) -> None:
        clip = shared_clip(options)
        self._examples = _examples_of(clip)
        self._error_sums = np.zeros(num_envs)
        pair_size = self._examples.pairs.shape[1]
        action_size = len(clip.driven)
        self.channel_sizes = {"style": pair_size, "example": pair_size, "hint": action_size}
        # For each character's current state: the discriminator's features, and the action that AMP's lead-in
        # clones.
        self._styles = np.zeros((num_envs, pair_size // 2), np.float32)
        self._hints = np.zeros((num_envs, action_size), np.float32)
        super().__init__(clip, options, self._examples.targets, num_envs, seed)

    def advance(self, action: np.ndarray) -> Step:
        """Take a step, and attach the `style`, `example` and `hint` channels to its result."""
        before = self._styles.copy()
        channels = {"example": self._drawn_examples(), "hint": self._hints.copy()}
        step = super().advance(action)
        return step._replace(channels=channels | {"style": np.hstack([before, self._styles])})

    def _judge(self, bodies: Bodies, fell: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        assert self._steering
        error, hint = self._examples.nearest(bodies)
        self._error_sums += error
        return self._steering.advance(bodies, fell, self._stream(GOALS)), self._see(bodies, hint, ALL)

    def _look(self, bodies: Bodies, rows: Rows) -> dict[str, np.ndarray]:
        return self._see(bodies, self._examples.nearest(bodies)[1], rows)

    def _clear(self, rows: Rows) -> None:
        self._error_sums[rows] = 0

    def _summary(self, row: int) -> dict[str, float]:
        assert self._steering
        steps = int(self._steps[row])
        info = self._steering.summary(row, steps) | {"style_error": float(self._error_sums[row] / steps)}
        return info | {SCORE: float(info["goal"] * steps / self._step_limits[row])}

    def _arrays(self) -> dict[str, np.ndarray]:
        return super()._arrays() | {
            "error_sums": self._error_sums,
            "styles": self._styles,
            "hints": self._hints,
        }

    def _see(self, bodies: Bodies, hint: np.ndarray, rows: Rows) -> dict[str, np.ndarray]:
        """Store the style features and hints of the characters in `rows`, and return their observations."""
        assert self._steering
        self._styles[rows] = senses.style(self.clip.character, bodies)
        self._hints[rows] = hint
        pose = bodies.pose
        parts = {}
        if self._options.observation == "sensors":
            pose, parts["sensors"] = self._sense(bodies, rows)
        else:
            state = measures.state(bodies, np.zeros(len(pose)), rotations.heading(pose[:, 3:7]))
            # Drop the state's first entry, the phase in the clip, since this task follows no single clip.
            parts["state"] = state[:, 1:]
        parts["goal"] = self._steering.observe(pose, rows)
        if self._options.observe_style:
            parts["style"] = self._styles[rows]
            parts["example"] = self._drawn_examples()[rows]
            parts["hint"] = self._hints[rows]
        return parts

    def _drawn_examples(self) -> np.ndarray:
        """Return a random clip transition for each character. Calls within one step return the same ones."""
        pairs = self._examples.pairs
        return pairs[self._stream(EXAMPLES).integers(len(pairs), size=self.num_envs)]
