"""Runs one trainer of simulators.py, and prints what was measured. The arguments are its name, and JSON.

The JSON has our settings, which the rivals follow: `task`, and `num_envs` for all `workers` together.
Each trainer calls `after_iteration` with an environment of its own, until that returns True.
"""

import contextlib
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from configparser import ConfigParser
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from scripts.bench.batched_tasks import Joints, cartpole
from scripts.bench.common import peak_mb

Settings = dict[str, Any]
AfterIteration = Callable[[Any], bool]
TASKS = {"joints": Joints, "cartpole": cartpole}
LONG = 10**9  # steps


def ours(settings: Settings, after_iteration: AfterIteration) -> None:
    import ppg_mpi

    def make(num_envs: int, seed: int) -> Any:
        made.append(
            Joints(num_envs, seed, settings["device"]) if task == "joints" else TASKS[task](num_envs, seed)
        )
        return made[-1]

    def callback(row: dict[str, float]) -> None:
        if after_iteration(made[0]):
            raise ppg_mpi.Stop

    settings = settings | {"num_envs": settings["num_envs"] // settings["workers"], "interacts_total": LONG}
    task = settings.pop("task")
    made = []
    ppg_mpi.train_fn(vec_env_fn=make, **settings, log_dir=None, callback=callback)


def rsl_rl(settings: Settings, after_iteration: AfterIteration) -> None:
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class WithGroups(Joints):
        def get_observations(self) -> Any:
            return TensorDict(super().get_observations(), [self.num_envs])

    env = WithGroups(settings["num_envs"], settings["seed"], settings["device"])
    network = {
        "class_name": "MLPModel",
        "hidden_dims": settings["hidden_sizes"],
        "activation": settings["activation"],
    }
    config = {
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": settings["n_epoch_pi"],
            "num_mini_batches": settings["nminibatch"],
        },
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "num_steps_per_env": settings["nstep"],
        "check_for_nan": False,
        "torch_compile_mode": "default" if settings["compile"] else None,
    }
    runner = OnPolicyRunner(env, config, device=settings["device"])
    runner.learn(1)
    while not after_iteration(env):
        runner.learn(1)


class TwoNetworks(nn.Module):
    """Our policy and value networks, with the methods that PufferLib calls."""

    def __init__(self, settings: Settings, inputs: int, actions: gymnasium.Space) -> None:
        super().__init__()
        is_box = isinstance(actions, gymnasium.spaces.Box)
        sizes = [inputs, *settings["hidden_sizes"]]
        kind = {"elu": nn.ELU, "tanh": nn.Tanh}[settings["activation"]]
        self.policy, self.value = (
            nn.Sequential(
                *(layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), kind())),
                nn.Linear(sizes[-1], outputs),
            )
            for outputs in (actions.shape[0] if is_box else int(actions.n), 1)
        )
        self.log_std = nn.Parameter(torch.zeros(actions.shape)) if is_box else None

    def forward(self, obs: Tensor, state: Any) -> tuple[Any, Tensor]:
        policy = self.policy(obs)
        if self.log_std is not None:
            policy = torch.distributions.Normal(policy, self.log_std.exp().expand_as(policy), False)
        return policy, self.value(obs)

    forward_eval = forward


def pufferlib(settings: Settings, after_iteration: AfterIteration) -> None:
    import pufferlib
    from pufferlib import pufferl

    count = settings["num_envs"]
    is_torch = settings["task"] == "joints"
    env: Any = TASKS[settings["task"]](count, settings["seed"])

    class Native(pufferlib.PufferEnv):
        num_agents = count
        single_observation_space = gymnasium.spaces.Box(
            -np.inf, np.inf, (env.observations if is_torch else 4,)
        )
        single_action_space = (
            gymnasium.spaces.Box(-1, 1, (env.num_actions,)) if is_torch else env.single_action_space
        )

        def reset(self, seed: int) -> tuple[Any, list[Any]]:
            self.observations = env.get_observations()["policy"] if is_torch else env.reset(seed=seed)[0]
            return self.observations, []

        def step(self, action: np.ndarray) -> tuple[Any, ...]:
            obs, self.rewards, self.terminals, *_ = env.step(torch.from_numpy(action) if is_torch else action)
            self.observations = obs["policy"] if is_torch else obs
            self.terminals = np.asarray(self.terminals)
            return self.observations, self.rewards, self.terminals, self.truncations, []

    defaults = ConfigParser()
    defaults.read(Path(pufferlib.__file__).with_name("config") / "default.ini")
    config: Settings = dict(defaults["train"])
    for name, text in config.items():
        with contextlib.suppress(ValueError):
            config[name] = json.loads(text.lower())
    minibatch = count * settings["nstep"] // settings["nminibatch"]
    config |= {
        "env": "bench",
        "device": "cpu",
        "use_rnn": False,
        "optimizer": "adam",
        "total_timesteps": LONG,
    }
    config |= {
        "minibatch_size": minibatch,
        "max_minibatch_size": minibatch,
        "bptt_horizon": settings["nstep"],
    }
    config |= {"update_epochs": settings["n_epoch_pi"], "learning_rate": settings["lr"]}
    config |= {"compile": settings["compile"], "compile_mode": "default"}
    pufferl.ADVANTAGE_CUDA = False  # It takes any nvcc on the PATH for a GPU.
    native = Native()
    network = TwoNetworks(settings, native.single_observation_space.shape[0], native.single_action_space)
    trainer = pufferl.PuffeRL(config, native, network)
    try:
        while True:
            trainer.evaluate()
            trainer.train()
            if after_iteration(env):
                return
    finally:
        trainer.utilization.stop()


def speed(trainer: Callable[..., None], settings: Settings, seconds: float) -> float:
    """Steps per second in the median iteration, of at least 2. The first, which may compile, is left out."""
    times: list[float] = []

    def after_iteration(_: Any) -> bool:
        times.append(time.perf_counter())
        return len(times) > 2 and times[-1] - times[0] > seconds

    trainer(settings, after_iteration)
    lengths = [b - a for a, b in pairwise(times)] or [math.nan]  # Only the first rank is called back.
    return settings["num_envs"] * settings["nstep"] / statistics.median(lengths)


def solve(trainer: Callable[..., None], settings: Settings, goal: float, most: int) -> dict[str, float]:
    """Until an iteration's mean reward reaches the goal, or for the `most` iterations."""
    rewards: list[float] = []

    def after_iteration(env: Joints) -> bool:
        rewards.append(float(env.total_reward) / (env.num_envs * settings["nstep"]) - sum(rewards))
        return rewards[-1] >= goal or len(rewards) == most

    start = time.perf_counter()
    trainer(settings, after_iteration)
    steps = len(rewards) * settings["num_envs"] * settings["nstep"]
    return {"seconds": time.perf_counter() - start, "steps": steps, "reward": rewards[-1] if rewards else 0}


def measure(name: str, job: dict[str, Any]) -> dict[str, Any]:
    if "tree" in job:  # An earlier release's.
        sys.path.insert(0, job["tree"])
    trainer = {"ours": ours, "rsl_rl": rsl_rl, "pufferlib": pufferlib}[name]
    results = []
    if "goal" in job:
        solve(trainer, job["runs"][0], job["goal"], most=1)  # This pays for the imports.
    for settings in job["runs"]:
        torch.set_num_threads(settings["threads"])
        torch.manual_seed(settings["seed"])
        if "goal" in job:
            results.append(solve(trainer, settings, job["goal"], job["most"]))
        else:
            results.append(speed(trainer, settings, job["seconds"]))
    return {"results": results, "peak_mb": peak_mb()}


if __name__ == "__main__":
    # The rivals draw dashboards, and PufferLib leaves a link in the working folder.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        os.chdir(folder)
        measured = measure(sys.argv[1], json.loads(sys.argv[2]))
    if sys.argv[1] != "ours" or sys.modules["mpi4py.MPI"].COMM_WORLD.rank == 0:
        print(json.dumps(measured))
