"""Small tasks and settings for tests. Jobs name the environments as tests.tasks:Id."""

import csv
import hashlib
import os
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import safetensors.numpy
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from torch import nn

import ppg_mpi
from ppg_mpi import Config, Extension, Trainer
from ppg_mpi.envs import GAMES, make_envs
from ppg_mpi.envs.atari import ATARI_OPTIONS, with_preprocessing
from ppg_mpi.envs.frame_stack import with_stacked_frames
from ppg_mpi.envs.gym_ids import env_fn_for
from ppg_mpi.envs.imports import import_function
from ppg_mpi.envs.task_lists import names_in

# Two full cycles and one more iteration, at sizes that take a fraction of a second.
SCHEDULE = {
    "seed": 1,
    "threads": 1,
    "device": "cpu",
    "workers": 2,
    "num_envs": 4,
    "nstep": 8,
    "nminibatch": 2,
    "n_pi": 2,
    "n_aux_epochs": 2,
    "aux_mbsize": 3,
    "interacts_total": 5 * 64,
}
CARTPOLE = SCHEDULE | {"env_name": "CartPole-v1"}
PROCGEN = SCHEDULE | {"env_name": "bigfish", "chans": (4, 4, 4), "outsize": 8}
STALE_EWMA = {"staleness": 2, "kl_ewma_decay": 0.9, "adv_ewma_decay": 0.5}


# Most tests start from Config's defaults on every task, and not from those that the task would choose.
train_fn = partial(ppg_mpi.train_fn, preset="reference")


def flags(settings):
    """The settings as command-line words."""
    settings = {"preset": "reference"} | settings
    words = {k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in settings.items()}
    return [f"--{name}={value}" for name, value in words.items()]


def command(settings, *more):
    return ["-m", "ppg_mpi", "train", *flags(settings), *more]


def fingerprint(model):
    return hashlib.sha256(
        b"".join(t.cpu().numpy().tobytes() for t in model.state_dict().values())
    ).hexdigest()


def trained(settings, comm=None, **functions):
    trainer = Trainer(Config(**settings), comm, **functions)
    while not trainer.finished:
        trainer.step()
    return trainer


def rows(folder, name="progress"):
    with Path(folder, f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def without_costs(row):
    costs = ("Misc/TimeElapsed", "IPS_total", "CpuMaxMemory", "Time/")
    return {name: str(value) for name, value in row.items() if not name.startswith(costs)}


def outcome(folder):
    """All of a run folder that must not depend on stops or ranks."""
    logs = {
        path.stem: list(map(without_costs, rows(folder, path.stem))) for path in Path(folder).glob("*.csv")
    }
    weights = safetensors.numpy.load_file(Path(folder, "model.safetensors"))
    return logs, hashlib.sha256(safetensors.numpy.save(weights)).hexdigest()


class Match(gymnasium.Env):
    """One step an episode: the observation shows a bit, and the action earns up to 1 for copying it."""

    observation_space = spaces.Discrete(2)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.bit, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.bit, float(np.mean(1 - np.minimum(np.abs(action - self.bit), 1))), True, False, {}


class Constant(gymnasium.Env):
    """Earns 1 at every step, and its episodes end after one: for real, or by a time limit."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, time_limit):
        self.time_limit = time_limit

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, not self.time_limit, self.time_limit, {}


class Faulty(CartPoleEnv):
    """From its 30th step on, on the last rank, does what $FAULT says. Leaves its pid in $PID_FOLDER."""

    steps = 0

    def step(self, action):
        from mpi4py import MPI

        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == 1 and "PID_FOLDER" in os.environ:
            Path(os.environ["PID_FOLDER"], f"{os.getpid()}.pid").touch()
        fault = os.environ.get("FAULT")
        if self.steps < 30 or MPI.COMM_WORLD.rank != MPI.COMM_WORLD.size - 1:
            fault = None
        if fault == "exception":
            raise KeyError("the simulator broke")
        if fault == "exit":
            raise SystemExit(0)
        if fault == "stuck":
            time.sleep(1000)
        if fault == "slow" and self.steps < 33:
            time.sleep(0.5)
        if fault and fault.startswith("SIG") and self.steps == 30:
            os.kill(os.getpid(), getattr(signal, fault))
        if fault == "observation":
            obs = obs * np.nan
        return obs, {"reward": np.inf, "huge reward": 1e30}.get(fault, reward), *rest


class Straggler(CartPoleEnv):
    """Slow on every rank but the first."""

    def step(self, action):
        from mpi4py import MPI

        time.sleep(0.1 * MPI.COMM_WORLD.rank)
        return super().step(action)


ACTION_SPACES = {
    "Discrete": spaces.Discrete(3),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(2),
    "Box": spaces.Box(-1, 2, (2,), np.float32),
}
for kind, space in ACTION_SPACES.items():
    gymnasium.register(f"Match{kind}-v0", Match, kwargs={"action_space": space})
gymnasium.register("Faulty-v0", Faulty, max_episode_steps=500, disable_env_checker=True)


def dropout_encoder(obs_shape):
    """A user's encoder, with layers that depend on torch's mode, and a frozen one."""
    first = nn.Linear(obs_shape[0], 12).requires_grad_(False)
    return nn.Sequential(first, nn.BatchNorm1d(12), nn.Dropout(0.5), nn.Linear(12, 6), nn.Tanh())


def first_observation(config, seed=0):
    config = replace(config, env_name=names_in(config.env_name)[0])
    if config.vec_env_fn:
        return import_function("vec_env_fn", config.vec_env_fn)(1, seed).reset(seed=seed)[0]
    if config.env_name == "mimic":
        return gymnasium.make("ppg_mpi.envs.mimic.single:Mimic-v0", **config.env_kwargs).reset(seed=seed)[0]
    if config.env_name in GAMES:
        return make_envs(config.env_name, 1, seed).observe()[0].copy()
    make = env_fn_for(
        config.env_name, (ATARI_OPTIONS if config.atari else {}) | (config.env_kwargs or {}), False
    )
    frames = config.frame_stack or (4 if config.atari else None)
    env = with_stacked_frames(with_preprocessing(make) if config.atari else make, frames)()
    if hasattr(env, "agent_iter"):
        env.reset(seed=seed)
        return env.observe(env.agent_selection)
    obs = env.reset(seed=seed)[0]
    return obs[env.agents[0]] if hasattr(env, "agents") else obs


class Spy(torch.optim.SGD):
    """An optimiser that notes the learning rate and the gradient's norm at each step."""

    made: ClassVar[list] = []

    def __init__(self, weights, lr):
        super().__init__(weights, lr)
        self.seen = []
        self.made.append(self)

    def step(self):
        (group,) = self.param_groups
        norm = sum(w.grad.square().sum() for w in group["params"] if w.grad is not None) ** 0.5
        self.seen.append((group["lr"], norm.item()))
        super().step()


class NoisyEncoder(nn.Linear):
    """Draws from the global generator in every pass."""

    def __init__(self, obs_shape, width=6):
        super().__init__(obs_shape[0], width)

    def forward(self, obs):
        return nn.functional.dropout(super().forward(obs + 0.1 * torch.randn_like(obs)), 0.2)


class Curious(Extension):
    """A random augmentation, a learned bonus and a running statistic."""

    def __init__(self, model):
        self.model = model
        self.guess = nn.Linear(4, 1)
        self.register_buffer("usual", torch.ones(()))
        self.register_buffer("rollouts", torch.zeros((), dtype=torch.int64))

    def surprise(self, obs):
        return (self.guess(obs)[..., 0] - obs.sum(-1).sin()).square()

    def reward(self, batch):
        self.usual = 0.9 * self.usual + 0.1 * self.surprise(batch.next_obs).mean()
        self.rollouts += 1
        return batch.reward + self.surprise(batch.next_obs) / self.usual + 0.01 * torch.rand(())

    def augment(self, obs):
        return obs + 0.05 * torch.randn_like(obs)

    def loss(self, model, batch, outputs):
        terms = {"guess": self.surprise(batch.obs).mean()}
        return terms | ({"l2": outputs.features.square().mean()} if batch.phase == "auxiliary" else {})


class Fading(Extension):
    """A loss that fades over the run, through layers that depend on torch's mode."""

    def __init__(self, model, weight=1.0):
        self.weight = weight
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
        self.layers = nn.Sequential(normed, nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 1))

    def reward(self, batch):
        return batch.reward + self.layers(batch.obs.flatten(0, 1)).view_as(batch.reward)

    def loss(self, model, batch, outputs):
        error = self.layers(batch.obs.flatten(0, 1)).view_as(outputs.value) - outputs.value
        return {"fading": self.weight * (1 - self.progress) * error.square().mean()}


class Witness(Extension):
    """Changes nothing, and keeps the batches that it sees."""

    def __init__(self, model):
        self.rollouts, self.pieces = [], {"policy": [], "auxiliary": []}

    def reward(self, batch):
        self.rollouts.append(batch)
        return batch.reward

    def loss(self, model, batch, outputs):
        self.pieces[batch.phase].append(batch)
        return {}


def halving(progress):
    return 1 - progress / 2


CURIOUS = CARTPOLE | {
    "extension": "tests.tasks:Curious",
    "optimizer": "rmsprop",
    "lr_schedule": "tests.tasks:halving",
}
