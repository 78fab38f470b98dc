"""CartPole by name, in one array, against the single environments."""

import gymnasium
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ppg_mpi.envs import make_envs
from ppg_mpi.envs.cartpole import CartPoles
from ppg_mpi.envs.gym import GymEnvs


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 2**31 - 1), st.integers(6, 19), st.integers(9, 30), st.booleans())
def test_it_plays_the_same_episodes_and_resumes(seed, count, limit, narrow):
    def make():
        envs = make_envs("CartPole-v1", count, seed, env_kwargs={"max_episode_steps": limit})
        assert isinstance(envs, CartPoles)
        return envs

    def outcome(envs, action):
        step = envs.step(action)
        final = step.final_obs[step.done] if step.done.any() else None
        return envs.observe().copy(), step.reward, step.terminated, step.truncated, final

    plain = GymEnvs(lambda: gymnasium.make("CartPole-v1", max_episode_steps=limit), count, seed)
    together = [make()]
    for envs in (plain, *together) if narrow else ():
        envs.choose_episodes(lambda: {"low": 0.0, "high": 0.01})
    for time, action in enumerate(np.random.default_rng(seed).integers(2, size=(60, count))):
        if time == 25 and not narrow:
            together.append(make())
            assert together[1].load_state_dict(together[0].state_dict())
        expected = outcome(plain, action)
        for envs in together:
            np.testing.assert_equal(outcome(envs, action), expected)
