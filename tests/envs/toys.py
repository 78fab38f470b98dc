"""Environments with unusual spaces, masks and infos. Jobs name them as tests.envs.toys:function."""

import copy
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv


class Anything(gymnasium.Env):
    """Gives random observations, requires valid actions, and ends by chance or by a time limit."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward, luck = spaces.flatten(self.action_space, action)[0], self.np_random.random()
        return self.observation_space.sample(), float(reward), luck < 0.1, luck > 0.9, {"luck": luck}


def robot(side=16):
    observation = spaces.Dict(
        camera=spaces.Box(0, 255, (side, side, 3), np.uint8),
        arm=spaces.Tuple(
            [spaces.Box(-5, 5, (3,)), spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, (2, 5, 5))]
        ),
    )
    return Anything(observation, spaces.Dict(grip=spaces.Discrete(3, start=1), move=spaces.Box(-1, 1, (2,))))


class Glimpse(gymnasium.Env):
    """Shows a bit, in an image or a vector, at an episode's start. `delay` steps later, naming it earns 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, delay=2, image=False):
        self.delay, self.image = delay, image
        shown = spaces.Box(0, 255, (4, 4, 1), np.uint8) if image else spaces.Box(-1, 1, (1,))
        self.observation_space = spaces.Dict(shown=shown, time=spaces.Discrete(delay + 2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.time = int(self.np_random.integers(2)), 0
        return self.observe(), {}

    def observe(self):
        space, level = self.observation_space["shown"], 255 * self.bit if self.image else 2 * self.bit - 1
        return {"shown": np.full(space.shape, level * (self.time == 0), space.dtype), "time": self.time}

    def step(self, action):
        self.time += 1
        over = self.time > self.delay
        return self.observe(), float(over and action == self.bit), over, False, {"won": action == self.bit}


class Picky(gymnasium.Env):
    """Allows a random set of actions, says so in one of three ways, and fails on any other action."""

    def __init__(self, way="info", sizes=(4,), stuck_after=None):
        self.way, self.sizes, self.stuck_after = way, sizes, stuck_after
        self.action_space = spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)
        self.observation_space = spaces.Dict(
            {"action_mask" if way == "obs" else "x": spaces.MultiBinary(sum(sizes))}
        )
        if way == "method":
            self.action_masks = lambda: np.concatenate(self.legal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.deal()

    def deal(self):
        alive = self.time not in (self.stuck_after, 5)
        self.legal = tuple(
            np.int8(self.np_random.permutation(size) <= self.np_random.integers(size)) * alive
            for size in self.sizes
        )
        obs = dict.fromkeys(self.observation_space, np.concatenate(self.legal))
        return obs, {
            "action_mask": self.legal if len(self.sizes) > 1 else self.legal[0]
        } if self.way == "info" else {}

    def step(self, action):
        assert all(legal[choice] for legal, choice in zip(self.legal, np.ravel(action), strict=True))
        self.time += 1
        obs, info = self.deal()
        return obs, float(np.sum(action)), False, self.time == 5, info


def short_cartpole(limit):
    return gymnasium.wrappers.TimeLimit(gymnasium.make("CartPole-v1"), limit)


def vector_cartpole(num_envs, seed):
    return gymnasium.make_vec("CartPole-v1", num_envs)


class Dawdling(CartPoleEnv):
    def step(self, action):
        if os.path.exists(os.environ.get("DAWDLE", "")):
            time.sleep(0.2)
        return super().step(action)
