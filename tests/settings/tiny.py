"""A run so small that its results can be worked out by hand.

All of the model's weights start at zero. Its outputs are then the biases of its heads, whatever it observes,
and only those biases get a gradient. The policy starts at even odds between two actions, and both values at
zero. The environment pays the rewards of a script, whatever the action.
"""

import math
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppg_mpi import Config, Trainer

# The losses and Adam are written in torch, and again in C, which an MLP and an IMPALA model call separately.
PATHS = {
    "torch": {"kernel": "torch", "hidden_sizes": (2,)},
    "fused mlp": {"kernel": "fused", "hidden_sizes": (2,)},
    "fused impala": {"kernel": "fused", "encoder": "impala", "chans": (4,), "blocks": (0,), "outsize": 4},
}
# One step an iteration, with everything turned off that would obscure the arithmetic.
PLAIN = {
    "seed": 0,
    "device": "cpu",
    "threads": 1,
    "workers": 1,
    "num_envs": 1,
    "nstep": 1,
    "nminibatch": 1,
    "n_pi": 0,
    "aux_mbsize": 1,
    "entcoef": 0,
    "normalize_reward": False,
    "normalize_advantage": False,
}
# V-trace never standardises advantages, and refuses a change of that setting.
VTRACE = {"objective": "vtrace", "normalize_advantage": True}

on_every_path = pytest.mark.parametrize("path", PATHS)


def checks(*settings):
    """Declare the settings whose meaning a test checks, for test_completeness.py."""

    def declare(test):
        test.checked_settings = settings
        return test

    return declare


def near(expected):
    """Equal up to the rounding of float32."""
    return pytest.approx(expected, rel=2e-5, abs=2e-6)


def epochs(count):
    return {"n_epoch_pi": count, "n_epoch_vf": count}


class Scripted(gymnasium.Env):
    """Takes its rewards from `pay(action)`. Its picture is black but for a corner of 2 x 2 that blinks."""

    def __init__(self, pay, episode_steps, time_limit, action_space, shows_pictures):
        self.pay = pay
        self.episode_steps = episode_steps
        self.time_limit = time_limit
        self.action_space = action_space
        self.shows_pictures = shows_pictures
        if shows_pictures:
            self.observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)
        else:
            self.observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def observe(self):
        if not self.shows_pictures:
            return np.float32([self.time + 1])
        picture = np.zeros((8, 8, 3), np.uint8)
        picture[:2, :2] = 255 * (self.time % 2)
        return picture

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        ended = self.time == self.episode_steps
        return self.observe(), self.pay(action), ended and not self.time_limit, ended and self.time_limit, {}


class Update(NamedTuple):
    """What the optimiser was given for one update."""

    lr: float
    gradients: dict[str, torch.Tensor]  # by the weight's name
    logit: float  # the gradient of the watched action's logit, or of a Gaussian's mean
    value: float  # the gradient of the value
    aux_value: float


class TinyRun:
    """A Trainer on the scripted environment.

    `rewards` are paid in turn, and repeat. The "watched action" is the one taken at step `watched`.

    Unless `optimizer` is given, the optimiser only records its `updates`. After the n-th of them it passes
    the n-th dict of `moves` to `set`, so a test chooses the model that each update starts from.
    """

    def __init__(
        self,
        path="torch",
        *,
        rewards=(0,),
        episode_steps=1,
        time_limit=False,
        action_space=None,
        watched=0,
        moves=(),
        extension=None,
        **settings,
    ):
        self.actions = []
        self.updates = []
        self.watched = watched
        self.moves = list(moves)
        settings = PLAIN | PATHS[path] | settings

        def pay(action):
            self.actions.append(action)
            return float(rewards[(len(self.actions) - 1) % len(rewards)])

        def make_env():
            shows_pictures = settings.get("encoder", "").startswith("impala")
            actions = action_space or spaces.Discrete(2)
            return Scripted(pay, episode_steps, time_limit, actions, shows_pictures)

        functions = {"env_fn": make_env}
        if extension:
            functions["extension"] = extension
        if "optimizer" not in settings:
            functions["optimizer"] = lambda weights, lr: Recorder(weights, lr, self._record)
        self.trainer = Trainer(Config(**settings), **functions)
        self.model = self.trainer.model
        with torch.no_grad():
            for name, weight in self.model.named_parameters():
                if name != "log_std":
                    weight.zero_()

    def step(self, iterations=1):
        """Train, and return the last row of the log."""
        for _ in range(iterations):
            self.trainer.step()
        return self.trainer.stats()

    @torch.no_grad()
    def set(self, chance=None, value=None, aux_value=None):
        """Set the probability of the watched action, or a value."""
        if chance is not None:
            self.model.policy_head.bias.zero_()
            self.model.policy_head.bias[self._watched_output()] = math.log(chance / (1 - chance))
        if value is not None:
            self.model.value_head.bias.fill_(value)
        if aux_value is not None:
            self.model.aux_value_head.bias.fill_(aux_value)

    @property
    def value(self):
        return self.model.value_head.bias.item()

    @property
    def aux_value(self):
        return self.model.aux_value_head.bias.item()

    def _watched_output(self):
        action = self.actions[self.watched]
        return 0 if np.ndim(action) else int(action)

    def _record(self, lr):
        gradients = {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()
            for name, weight in self.model.named_parameters()
        }
        logit = gradients["policy_head.bias"][self._watched_output()].item()
        value = gradients["value_head.bias"].item()
        aux_value = gradients["aux_value_head.bias"].item()
        self.updates.append(Update(lr, gradients, logit, value, aux_value))
        if self.moves:
            self.set(**self.moves.pop(0))


class Recorder(torch.optim.Optimizer):
    """Calls `on_step(lr)` in place of taking a step."""

    def __init__(self, weights, lr, on_step):
        super().__init__(weights, {"lr": lr})
        self.on_step = on_step

    def step(self):
        self.on_step(float(self.param_groups[0]["lr"]))
