"""`style=amp`: the characters earn only their goal's reward here. training/amp.py adds that for style.

The observation's last three parts are for it: the state's `style`; an `example`, which is that of two
successive states of the clips; and a `hint`, the action with which the most similar of them goes on.
"""

from functools import lru_cache

import numpy as np
import torch

from ppg_mpi.motion import measures, rotations, senses
from ppg_mpi.motion.clip import Clip, shared_clip
from ppg_mpi.motion.episodes import EXAMPLES, GOALS, Characters
from ppg_mpi.motion.options import POLICY_HZ, SCORE, Options
from ppg_mpi.motion.physics import ALL, Bodies, Rows, Simulations, kinematic_model
from ppg_mpi.motion.targets import AroundTheMean, Offsets

PER_SECOND, AT_ONCE, MOST_EXAMPLES, MOST_SEARCHED = 60, 256, 65_536, 2048
LATER_SECONDS = 0.2  # States are alike if their bodies are in like places now, and head for like places.


class Examples:
    """States from all over the clips, in a random order."""

    def __init__(self, clip: Clip) -> None:
        character, motions, rng = clip.character, clip.motions, np.random.default_rng(0)
        count = min(MOST_EXAMPLES, PER_SECOND * motions.durations.sum())
        clips = rng.choice(len(clip.shares), (int(count // AT_ONCE) + 1, AT_ONCE), p=clip.shares)
        times = rng.random(clips.shape) * (motions.durations - ~motions.loops / POLICY_HZ).clip(0)[clips]
        copies = Simulations(kinematic_model(character), character, AT_ONCE)

        def bodies(*when: np.ndarray) -> Bodies:
            copies.place(*motions.at(*when))
            return copies.bodies()

        pairs, places = [], []
        for some, now in zip(clips, times, strict=True):
            both = bodies(some, now), bodies(some, now + 1 / POLICY_HZ)
            pairs.append(np.hstack([senses.style(character, one) for one in both], dtype=np.float32))
            places.append(_places(both[0]))
        self.pairs, self._places = np.concatenate(pairs), np.concatenate(places)[:MOST_SEARCHED]
        self._table = torch.from_numpy(self._places.reshape(len(self._places), -1)).float()
        searched = clips.ravel()[:MOST_SEARCHED], times.ravel()[:MOST_SEARCHED]
        followed = Offsets(clip)(np.zeros(character.velocity_size - 6), *searched)
        self.targets = AroundTheMean(character, followed)
        self._hints = self.targets.actions_for(followed)

    def nearest(self, bodies: Bodies) -> tuple[np.ndarray, np.ndarray]:
        """The bodies' mean distance from those of the most similar state, in metres, and that one's hint."""
        places = _places(bodies)
        found = torch.cdist(torch.from_numpy(places).flatten(1).float(), self._table).numpy().argmin(1)
        return rotations.length(places - self._places[found]).mean((1, 2)), self._hints[found]


_examples_of = lru_cache(maxsize=2)(Examples)


def _places(bodies: Bodies) -> np.ndarray:
    now = bodies.centers - bodies.pose[:, None, :3] * [1, 0, 1]
    return measures.in_heading_frame(np.hstack([now, now + LATER_SECONDS * bodies.linear]), bodies.pose)


class Styled(Characters):
    def __init__(self, options: Options, num_envs: int, seed: int) -> None:
        clip = shared_clip(options)
        self._examples, self._error_sums = _examples_of(clip), np.zeros(num_envs)
        super().__init__(clip, options, self._examples.targets, num_envs, seed)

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
        return super()._arrays() | {"error_sums": self._error_sums}

    def _see(self, bodies: Bodies, hint: np.ndarray, rows: Rows) -> dict[str, np.ndarray]:
        assert self._steering
        pose, pairs, parts = bodies.pose, self._examples.pairs, {}
        if self._options.observation == "sensors":
            pose, parts["sensors"] = self._sense(bodies, rows)
        else:  # without the phase
            parts["state"] = measures.state(bodies, np.zeros(len(pose)), rotations.heading(pose[:, 3:7]))[
                :, 1:
            ]
        return parts | {
            "goal": self._steering.observe(pose, rows),
            "style": senses.style(self.clip.character, bodies),
            "example": pairs[self._stream(EXAMPLES).integers(len(pairs), size=self.num_envs)[rows]],
            "hint": hint,
        }
