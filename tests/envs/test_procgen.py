import numpy as np
import psutil
import pytest

from ppg_mpi.envs import GAMES, Replayable, make_envs, normalized_score, procgen_packages
from ppg_mpi.envs.imports import import_quietly
from ppg_mpi.errors import InputError
from scripts.check_procgen import check, play
from tests.support import run

ACTIONS = np.random.default_rng(0).integers(15, size=(3, 120))


def nothing():
    pass


@pytest.mark.parametrize("game", GAMES)
def test_every_game_repeats_replays_and_resumes(game):
    assert check(game, "easy", steps=40)


def test_steps_equal_those_of_the_packages_own_interface():
    if procgen_packages.procgen_package()[0] == "procgen-gym":
        pytest.skip("compares with the gym3 interface, which procgen-gym lacks")
    settings = {"distribution_mode": "hard", "num_levels": 5, "start_level": 7}
    plain = import_quietly("procgen").ProcgenGym3Env(3, "starpilot", rand_seed=2**31 - 1, **settings)
    frames, rewards, ends = play(make_envs("StarPilot", 3, 2**31 - 1, **settings), ACTIONS)
    assert ends.any() and rewards.any()
    for time, action in enumerate(ACTIONS.T):
        np.testing.assert_array_equal(frames[:, time], plain.observe()[1]["rgb"])
        plain.act(action)
        reward, _, first = plain.observe()
        np.testing.assert_array_equal(rewards[:, time], reward, strict=True)
        np.testing.assert_array_equal(ends[:, time], first, strict=True)


def test_replay_takes_any_trajectories_in_any_order_and_leaves_the_live_games_alone():
    envs = make_envs("starpilot", 3, 0)
    assert isinstance(envs, Replayable) and not isinstance(make_envs("CartPole-v1", 1, 0), Replayable)
    states, frames, heartbeats = [], [], []
    for _ in range(2):
        states += envs.save_states()
        played, _, ends = play(envs, ACTIONS)
        frames += list(played)
        assert ends.any()
    for chosen in [4], [5, 0, 3, 3, 1, 2, 4]:
        replayed = envs.replay(
            [states[i] for i in chosen], ACTIONS[np.mod(chosen, 3)], lambda: heartbeats.append(1)
        )
        np.testing.assert_array_equal(replayed, [frames[i] for i in chosen], strict=True)
    assert len(heartbeats) == 8
    undisturbed = make_envs("starpilot", 3, 0)
    for _ in range(2):
        play(undisturbed, ACTIONS)
    np.testing.assert_equal(play(envs, ACTIONS[:, :5]), play(undisturbed, ACTIONS[:, :5]))


def test_foreign_and_damaged_states_never_reach_the_game(monkeypatch):
    envs = make_envs("coinrun", 1, 0)
    (own,) = envs.save_states()
    package, _ = procgen_packages.procgen_package()
    with monkeypatch.context() as patch:
        patch.setattr("ppg_mpi.envs.make.procgen_package", lambda: (package, "0.0.1"))
        (other_version,) = make_envs("coinrun", 1, 0).save_states()
    for state, message in [
        (make_envs("maze", 1, 0).save_states()[0], "from maze hard"),
        (other_version, "0.0.1"),
        (own[:-5], "damaged"),
        (own[:99] + bytes([own[99] ^ 1]) + own[100:], "damaged"),
        (b"", "damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            envs.replay([state], ACTIONS[:1], nothing)
        before = envs.observe().copy()
        assert not envs.load_state_dict({"states": [state]})
        assert (envs.observe() != before).any()
    assert not envs.load_state_dict({"states": [own, own]})


@pytest.mark.parametrize("action", [[-1], [15], [0.0], [0, 0]])
def test_bad_actions_never_reach_the_game(action):
    envs = make_envs("maze", 1, 0)
    with pytest.raises(ValueError, match="actions"):
        envs.step(np.array(action))
    with pytest.raises(ValueError, match="actions"):
        envs.replay(envs.save_states(), np.array(action)[:, None], nothing)


def test_closed_games_raise_instead_of_crashing():
    envs = make_envs("maze", 1, 0)
    envs.close()
    envs.close()
    with pytest.raises(ValueError, match="closed"):
        envs.step(np.array([0]))


def test_procgen_starts_no_threads():
    before = psutil.Process().num_threads()
    envs = make_envs("maze", 8, 0)
    envs.step(np.zeros(8, int))
    assert psutil.Process().num_threads() <= before


def test_procgen_prints_nothing_and_loads_neither_torch_nor_mpi():
    result = run(
        None,
        "-c",
        "import sys; from ppg_mpi.envs import make_envs; make_envs('maze', 1, 0); "
        "print({'torch', 'mpi4py'} & set(sys.modules))",
    )
    assert (result.stdout, result.stderr) == ("set()\n", "")


def test_a_missing_system_library_is_named_with_its_fix(monkeypatch):
    def fail(module):
        raise OSError("libGL.so.1: cannot open shared object file")

    monkeypatch.setattr(procgen_packages, "import_quietly", fail)
    with pytest.raises(InputError, match="apt install libgl1"):
        make_envs("maze", 1, 0)


def test_normalized_score():
    assert normalized_score("starpilot", "easy", np.array([2.5, 64])).tolist() == [0, 1]
    assert normalized_score("maze", "hard", 7.0) == 0.5
    with pytest.raises(ValueError, match="easy or hard"):
        normalized_score("maze", "memory", 7.0)


@pytest.mark.timeout(30)
def test_the_garbage_collector_can_close_a_game_while_another_is_being_made():
    package, _ = procgen_packages.procgen_package()
    if package == "procgen-gym":
        pytest.skip("procgen-gym does not use cffi")
    forgotten = procgen_packages.Games(package, 1, env_name="maze")._owner
    with forgotten._ffi._lock:
        forgotten.__del__()
    assert forgotten.closed
