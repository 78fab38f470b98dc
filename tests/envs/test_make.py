import sys

import gymnasium
import numpy as np
import pytest

from ppg_mpi.envs import canonical_name, is_procgen, make, make_envs
from ppg_mpi.envs.games import GAMES_BY_MODE, OPTIONS
from ppg_mpi.errors import InputError


def test_names():
    assert [canonical_name(name) for name in ("CoinRun", "CartPole-v1")] == ["coinrun", "CartPole-v1"]
    assert is_procgen("MAZE") and is_procgen("envpool:MazeEasy-v0")
    assert not is_procgen("envpool:CartpoleBalance-v1") and not is_procgen("CartPole-v1")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("coinrn", {}, "Did you mean coinrun"),
        ("coinrn", {"num_levels": 200}, "Did you mean coinrun"),
        ("cartpole-v1", {}, "Did you mean CartPole-v1"),
        ("", {}, "no environment"),
        ("no_such_module:Task-v0", {}, "no_such_module.*cannot be imported"),
        (".relative:Task-v0", {}, "not the name of a module"),
        ("CartPole-v1", {"distribution_mode": "easy"}, "for Procgen games"),
        ("coinrun", {"distribution_mode": "esy"}, "Did you mean easy"),
        ("coinrun", {"distribution_mode": "memory"}, "easy, hard, exploration"),
        ("coinrun", {"distribution_mode": "exploration", "num_levels": 2}, "one fixed level"),
        ("coinrun", {"num_levels": -1}, "num_levels must be"),
        ("coinrun", {"num_levels": 1.5}, "num_levels must be"),
        ("coinrun", {"start_level": 5}, "would ignore start_level"),
        ("coinrun", {"num_levels": 2, "start_level": 2**31 - 2}, "at most"),
        ("coinrun", {"env_kwargs": {"use_background": False}}, "Did you mean use_backgrounds"),
        ("coinrun", {"env_kwargs": {"center_agent": "no"}}, "true or false"),
        ("coinrun", {"env_kwargs": {"use_generated_assets": True}}, "cannot save its state"),
        ("Pendulum-v1", {"env_kwargs": {"gravity": 1}}, "these env_kwargs.*gravity"),
        ("tests.envs.toys:short_cartpole", {}, "missing a required argument: 'limit'"),
        ("tests.envs.toys:robt", {}, "Did you mean robot"),
        ("coinrun", {"num_envs": 0}, "num_envs must be"),
        ("coinrun", {"seed": 2**31}, "seed must be"),
        ("coinrun", {"seed": None}, "seed must be"),
        ("envpool:MazeMemory-v0", {"distribution_mode": "easy"}, "plays in memory mode"),
    ],
)
def test_bad_input_is_refused_with_its_fix(name, settings, message):
    with pytest.raises(InputError, match=message):
        make_envs(name, **{"num_envs": 1, "seed": 0, **settings})


def test_every_special_mode_and_the_last_level_start():
    for mode in "extreme", "memory", "exploration":
        for game in GAMES_BY_MODE[mode]:
            assert make_envs(game, 1, 0, distribution_mode=mode).observe().any()
    assert make_envs("maze", np.int64(1), np.int64(0), num_levels=1, start_level=2**31 - 2).observe().any()


def test_a_missing_dependency_of_a_task_is_bad_input():
    gymnasium.register("NeedsMore-v0", "no_such_simulator:Env")
    with pytest.raises(InputError, match=r"NeedsMore-v0 cannot be made.*no_such_simulator"):
        make_envs("NeedsMore-v0", 1, 0)


@pytest.mark.parametrize("name", ["coinrun", "envpool:CartPole-v1"])
def test_without_a_package_the_message_names_the_extra(name, monkeypatch):
    monkeypatch.setattr(make, "procgen_package", lambda: None)
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(InputError, match=r"install '\.\[envpool\]"):
        make_envs(name, 1, 0)


@pytest.mark.parametrize("option", sorted(set(OPTIONS) - {"use_sequential_levels"}))
def test_procgens_options_change_the_frames_and_are_replayed(option):
    value = option not in ("center_agent", "use_backgrounds")
    plain, changed = (make_envs("coinrun", 4, 0, env_kwargs=options) for options in ({}, {option: value}))
    states, actions = changed.save_states(), np.full((4, 2), 7)
    plain.step(actions[:, 0]), changed.step(actions[:, 0])
    assert (plain.observe() != changed.observe()).any()
    np.testing.assert_array_equal(changed.replay(states, actions, list)[:, 1], changed.observe())
