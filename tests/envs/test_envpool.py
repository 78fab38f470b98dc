import numpy as np
import pytest

from ppg_mpi.data.collect import stacked
from ppg_mpi.data.episodes import Episodes
from ppg_mpi.envs import Replayable, make, make_envs
from ppg_mpi.errors import InputError

pytest.importorskip("envpool", reason="needs the envpool extra")


def test_time_limits_are_reported_and_no_step_is_spent_on_the_reset():
    envs = make_envs("envpool:Pendulum-v1", 2, 2**31 - 1)
    for _ in range(2):
        steps = [envs.step(np.ones((2, 1), np.float32)) for _ in range(200)]
        assert [step.done.all() for step in steps] == [False] * 199 + [True]
        assert all((step.reward < 0).all() for step in steps)
        assert steps[-1].truncated.all()
        assert (steps[-1].final_obs[1] != envs.observe()[1]).any()


def test_only_the_ended_environments_are_reset():
    envs = make_envs("envpool:CartPole-v1", 2, 0)
    for time in range(50):
        step = envs.step(np.array([time % 2, 1]))
        if step.done.any():
            break
    assert step.done.tolist() == [False, True] and not step.truncated.any()
    assert (np.abs(envs.observe()).max(axis=1) <= 0.05).tolist() == [False, True]


def test_a_resume_is_inexact_and_meets_new_episodes():
    envs = make_envs("envpool:CartPole-v1", 2, 0)
    first = envs.observe().copy()
    envs.step(np.array([0, 1]))
    assert not envs.load_state_dict(envs.state_dict())
    assert (envs.observe() != first).all()


def test_a_misspelt_task():
    with pytest.raises(InputError, match="Did you mean Pong-v5"):
        make_envs("envpool:pong-v5", 1, 0)


def test_a_game_falls_back_on_envpool(monkeypatch):
    monkeypatch.setattr(make, "procgen_package", lambda: None)
    level = {"num_levels": 1, "start_level": 3}
    envs = make_envs("maze", 1, 0, distribution_mode="easy", **level)
    assert not isinstance(envs, Replayable)
    assert envs.observe().shape == (1, 64, 64, 3)
    np.testing.assert_array_equal(envs.observe(), make_envs("envpool:MazeEasy-v0", 1, 9, **level).observe())
    steps = [envs.step(np.array([4])) for _ in range(500)]
    assert steps[-1].done.all() and not steps[-1].truncated.any()


def test_a_game_of_breakout_is_one_episode_in_the_logs_however_many_lives_it_has():
    envs = make_envs("envpool:Breakout-v5", 2, 0, env_kwargs={"episodic_life": True})
    steps = [envs.step(action) for action in np.random.default_rng(0).integers(4, size=(600, 2))]
    (episodes := Episodes(2)).record(stacked(steps))
    ends, games = sum(step.done.sum() for step in steps), episodes.report(1)["recent"].count
    assert games > 1 and 5 * games <= ends < 5 * (games + 2)
