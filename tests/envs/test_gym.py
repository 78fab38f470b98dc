import copy
import itertools

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi.envs import make_envs
from ppg_mpi.envs.imports import import_quietly
from ppg_mpi.errors import InputError


class Counter(gymnasium.Env):
    """Shows its step count, in an array that it reuses. Action 1 ends it; time runs out at step 3."""

    observation_space = gymnasium.spaces.Box(0, 3, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, self.count[0], action == 1, self.count[0] == 3, {}


def play(envs, steps, seed=0):
    rng, spec, record = np.random.default_rng(seed), envs.action_spec, []
    for _ in range(steps):
        if spec.kind == "box":
            action = rng.normal(size=(envs.num_envs, *spec.sizes)).astype(np.float32)
        else:
            action = rng.integers(spec.sizes[0], size=envs.num_envs)
        record.append((envs.observe().copy(), *envs.step(action)._replace(info_of=None)))
    return record


def test_resets_are_in_the_same_step_and_ended_episodes_keep_their_last_observation():
    envs = make_envs("", 3, 0, env_fn=Counter)
    envs.step(np.array([0, 0, 1]))
    envs.step(np.array([0, 0, 0]))
    reward, terminated, truncated, real, final_obs, *_ = envs.step(np.array([0, 1, 0]))
    np.testing.assert_array_equal(reward, np.float32([3, 3, 2]), strict=True)
    assert terminated.tolist() == [False, True, False] and truncated.tolist() == [True, False, False]
    assert real.all() and final_obs[:2].tolist() == [[3], [3]]
    assert envs.observe().tolist() == [[0], [0], [2]]


def test_episodes_equal_those_of_the_plain_environment():
    envs, plain = make_envs("Pendulum-v1", 1, 0), gymnasium.make("Pendulum-v1")
    for _ in range(2):
        observation, _ = plain.reset(seed=envs.state_dict()["seeds"][0])
        for torque in np.linspace(-3, 3, 200, dtype=np.float32).reshape(-1, 1):
            np.testing.assert_array_equal(envs.observe()[0], observation)
            observation, reward, *_ = plain.step(torque.clip(-2, 2))
            step = envs.step(torque[None])
            assert step.reward[0] == np.float32(reward)
        np.testing.assert_equal((step.truncated, step.final_obs), ([True], [observation]))


def test_every_seed_environment_and_episode_starts_differently():
    seen = [row[0] for seed in (0, 1, 2**31 - 1) for row in play(make_envs("CartPole-v1", 4, seed), 60)]
    assert len(np.unique(np.concatenate(seen), axis=0)) == 3 * 4 * 60


@given(st.sampled_from(["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"]), st.integers(0, 300))
def test_a_snapshot_resumes_exactly_and_again(name, steps):
    envs, resumed, again = (make_envs(name, 2, seed) for seed in range(3))
    play(envs, steps)
    state = envs.state_dict()
    kept = copy.deepcopy(state)
    expected = play(envs, 5), play(envs, 30)
    assert resumed.load_state_dict(state)
    np.testing.assert_equal(play(resumed, 5), expected[0])
    assert again.load_state_dict(resumed.state_dict())
    np.testing.assert_equal(play(again, 30), expected[1])
    np.testing.assert_equal(state, kept)


@pytest.mark.parametrize("unseeded", ["first observation", "reward", "end"])
def test_a_replay_that_differs_restarts_the_episodes(unseeded):
    made = itertools.count()

    class Unseeded(Counter):
        def __init__(self):
            super().__init__()
            self.noise = next(made)

        def reset(self, **options):
            count, info = super().reset(**options)
            return count + 0.5 * self.noise * (unseeded == "first observation"), info

        def step(self, action):
            count, reward, _, *rest = super().step(action)
            return (
                count,
                reward + self.noise * (unseeded == "reward"),
                self.noise and unseeded == "end",
                *rest,
            )

    envs, resumed = (make_envs("", 1, 0, env_fn=Unseeded) for _ in range(2))
    envs.step(np.array([0]))
    assert not resumed.load_state_dict(envs.state_dict())
    assert resumed.observe()[0, 0] < 1


def test_an_endless_episode_keeps_a_bounded_history(monkeypatch):
    monkeypatch.setattr("ppg_mpi.envs.history.MAX_REPLAY_STEPS", 50)
    envs = make_envs("", 1, 0, env_fn=lambda: gymnasium.make("Pendulum-v1").unwrapped)
    play(envs, 1000)
    state = envs.state_dict()
    assert len(state["actions"]) == 50 and len(state["actions"].base) < 400
    assert not envs.load_state_dict(state)
    play(envs, 10)
    assert envs.load_state_dict(envs.state_dict())


def test_legacy_gym_by_id_and_by_function():
    legacy = import_quietly("gym")
    legacy.register("OnlyLegacy-v0", "gym.envs.classic_control:CartPoleEnv", max_episode_steps=500)
    expected = play(make_envs("CartPole-v1", 2, 0), 50)
    by_function = make_envs("", 2, 0, env_fn=lambda: legacy.make("CartPole-v1", disable_env_checker=True))
    for envs in make_envs("OnlyLegacy-v0", 2, 0), by_function:
        np.testing.assert_equal(play(envs, 50), expected)


def test_a_module_in_the_current_folder_registers_its_id(tmp_path, monkeypatch):
    (tmp_path / "my_tasks.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:PendulumEnv')"
    )
    monkeypatch.chdir(tmp_path)
    assert make_envs("my_tasks:Mine-v0", 1, 0).observe().shape == (1, 3)


def test_a_wrong_env_fn_is_refused():
    class Old(Counter):
        def reset(self):
            return self.count

    one, names = Counter(), iter(["CartPole-v1", "Pendulum-v1"])
    for env_fn, message in [
        (one, "must be a function"),
        (lambda: None, "not NoneType"),
        (lambda: one, "same environment twice"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "vector environment"),
        (lambda: gymnasium.make(next(names)), "different spaces"),
        (Old, "takes no seed"),
    ]:
        with pytest.raises(InputError, match=message):
            make_envs("", 2, 0, env_fn=env_fn)
