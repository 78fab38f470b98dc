"""Demonstrations by rule, in files that the jobs of a test can share."""

import os
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

from tests.lessons import Quiz, Slider


def play(env, choose, episodes):
    """The arrays of a file, with nothing that is optional."""
    rows = []
    for seed in range(episodes):
        obs, over = env.reset(seed=seed)[0], False
        while not over:
            action = choose(env, obs)
            following, _, terminated, truncated, _ = env.step(action)
            over = terminated or truncated
            rows.append((obs, action, over))
            obs = following
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip(("observations", "actions", "terminations"), columns, strict=True))


def _stored(name, env, choose, episodes):
    """The path is the same in every process, and so are the contents."""
    folder = Path(tempfile.gettempdir(), f"ppg_mpi-recordings-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    partial = folder / f"{name}-{os.getpid()}.npz"
    np.savez(partial, **play(env, choose, episodes))
    return str(partial.replace(folder / f"{name}.npz"))


CARTPOLE_SHOWN = _stored("cartpole", gymnasium.make("CartPole-v1"), lambda env, obs: int(obs[2] > 0), 3)
SLIDER_SHOWN = _stored("slider", Slider(), lambda env, obs: 1, 2)
QUIZ_SHOWN = _stored("quiz", Quiz(), lambda env, obs: env.cue, 20)
DELAYED_QUIZ_SHOWN = _stored("delayed-quiz", Quiz(delay=1), lambda env, obs: env.cue * env.time, 20)
