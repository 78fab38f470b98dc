"""Procgen's games on native threads play exactly as they do on one."""

import numpy as np
import pytest

from ppg_mpi import Config, Trainer
from ppg_mpi.envs import GAMES, make_envs
from ppg_mpi.envs.procgen import ProcgenEnvs
from ppg_mpi.kernels import library
from ppg_mpi.training import assembly
from scripts.check_procgen import play
from tests.tasks import PROCGEN, fingerprint, trained

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the native library")
ACTIONS = np.random.default_rng(0).integers(15, size=(9, 120))


def twins(game, count, threads):
    plain, threaded = (make_envs(game, count, 5, distribution_mode="easy") for _ in range(2))
    threaded.use_threads(threads)
    return plain, threaded


@pytest.mark.parametrize("game", GAMES)
def test_every_game_has_the_same_frames_and_states(game):
    plain, threaded = twins(game, 3, threads=2)
    np.testing.assert_equal(play(threaded, ACTIONS[:3, :20]), play(plain, ACTIONS[:3, :20]))
    assert threaded.save_states() == plain.save_states()


def test_uneven_groups_of_several_batches_end_episodes_and_replay_alike():
    plain, threaded = zip(twins("starpilot", 9, threads=2), twins("bigfish", 2, threads=2), strict=True)
    states = threaded[0].save_states()
    frames = []
    ends = 0
    for action in ACTIONS.T:
        frames.append(plain[0].observe().copy())
        actions = action, action[:2]
        for envs, own, step in zip(plain, actions, ProcgenEnvs.step_together(threaded, actions), strict=True):
            expected = envs.step(own)
            np.testing.assert_equal(step[:2], expected[:2])
            assert [*map(step.info_of, range(len(own)))] == [*map(expected.info_of, range(len(own)))]
            ends += step.terminated.sum()
    assert ends
    # The last trajectory has the threads to itself.
    replayed = threaded[0].replay(states[:5], ACTIONS[:5], lambda: None)
    np.testing.assert_array_equal(replayed, np.stack(frames, 1)[:5])


def test_closed_games_raise_instead_of_crashing():
    _, envs = twins("maze", 2, threads=2)
    envs.close()
    with pytest.raises(ValueError, match="closed"):
        envs.step(np.array([0, 0]))


@pytest.mark.slow
def test_a_run_takes_all_cores_for_its_games_and_ends_with_the_same_weights(monkeypatch):
    levels = {"extension": "scripts.examples.plr:PLR", "num_levels": 200, "aux_store": "replay", "nstep": 48}
    settings = PROCGEN | levels | {"chans": (4,), "n_aux_epochs": 1, "interacts_total": 3 * 384}
    alone = trained(settings)
    monkeypatch.setattr(assembly, "cores_per_rank", lambda world: 3)
    shared = trained(settings | {"threads": None})
    assert [run.workers[1].envs.threads for run in (alone, shared)] == [0, 3]
    assert fingerprint(shared.model) == fingerprint(alone.model)
    assert shared.stats()["EpLenMean"] > 0  # So some levels were chosen within a rollout.
    with Trainer(Config(**settings | {"threads": None, "kernel": "torch"})) as on_torch:
        assert (on_torch.runtime.threads, on_torch.workers[0].envs.threads) == (1, 3)
