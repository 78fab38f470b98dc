"""Check the Procgen adapter against whichever package this Python has. It needs neither torch nor MPI.

    python -m scripts.check_procgen [GAME ...]

Each game plays at random in each of its modes. Where the package has saved states, replay and resume must
give the same frames as the live game.
"""

import hashlib
import sys

import numpy as np

from ppg_mpi.envs import GAMES, Replayable, make_envs
from ppg_mpi.envs.games import GAMES_BY_MODE
from ppg_mpi.envs.procgen_packages import procgen_package


def play(envs, actions):
    """The frame before each of the (N, T) actions, and the rewards and episode ends, each (N, T, ...)."""
    rows = [(envs.observe().copy(), *envs.step(action)[:2]) for action in actions.T]
    return [np.stack(column, axis=1) for column in zip(*rows, strict=True)]


def check(game, mode, steps):
    """Return a digest of the rewards and episode ends, for comparing packages."""
    actions = np.random.default_rng(0).integers(15, size=(2, steps))
    envs, twin = (make_envs(game, 2, seed=1, distribution_mode=mode) for _ in range(2))
    start = envs.state_dict()
    played = frames, rewards, ends = play(envs, actions)
    assert frames.shape == (2, steps, 64, 64, 3) and frames.dtype == np.uint8
    assert (frames[:, 1:] != frames[:, :-1]).any(), "the picture never changes"
    assert all(map(np.array_equal, played, play(twin, actions))), "the same seed plays differently"
    if isinstance(envs, Replayable):
        assert np.array_equal(envs.replay(start["states"], actions, lambda: None), frames), "replay differs"
        resumed = make_envs(game, 2, seed=2, distribution_mode=mode)
        assert resumed.load_state_dict(envs.state_dict())
        assert all(map(np.array_equal, play(envs, actions), play(resumed, actions))), "resume differs"
        assert not resumed.load_state_dict({"states": [bytes(state)[:-9] for state in start["states"]]})
    return hashlib.sha256(rewards.tobytes() + ends.tobytes()).hexdigest()


def main(games, steps=200):
    digests = [
        check(game, mode, steps) for game in games for mode, having in GAMES_BY_MODE.items() if game in having
    ]
    envs = make_envs(games[0], 1, seed=0, render=True)
    height, width, _ = envs.render().shape
    package = " ".join(procgen_package() or ["envpool"])
    digest = hashlib.sha256("".join(digests).encode()).hexdigest()[:12]
    print(
        f"{package} on Python {sys.version.split()[0]}: {len(digests)} games and modes pass, "
        f"{'with' if isinstance(envs, Replayable) else 'without'} replay; "
        f"video {width}x{height}; rewards and ends {digest}"
    )


if __name__ == "__main__":
    unknown = set(sys.argv[1:]) - set(GAMES)
    sys.exit(f"Not Procgen games: {', '.join(unknown)}" if unknown else main(sys.argv[1:] or GAMES))
