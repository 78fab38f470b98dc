"""The runs that a release trains: its presets, its own list of features, and what those leave out.

`tests` is that release's folder here, so its environments and extensions play the part of a user's code.
"""

import importlib
import importlib.util
import inspect
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import torch

from ppg_mpi import Config, train_fn
from tests import tasks

Settings = dict[str, Any]
# Three iterations, with an auxiliary phase after the second where the run has such phases.
SHORT = {"seed": 1, "threads": 1, "device": "cpu", "workers": 2, "num_envs": 4, "nstep": 8, "nminibatch": 2}
SHORT |= {"interacts_total": 3 * 64}
CARTPOLE = tasks.CARTPOLE | SHORT
PROCGEN = tasks.PROCGEN | SHORT
PENDULUM = CARTPOLE | {"env_name": "Pendulum-v1", "normalize_obs": True}
STALE = tasks.STALE_EWMA


def short_pendulum() -> gymnasium.Env:
    return gymnasium.make("Pendulum-v1", max_episode_steps=5)


def short_pendulums(num_envs: int, seed: int) -> gymnasium.vector.VectorEnv:
    return gymnasium.vector.SyncVectorEnv([short_pendulum] * num_envs)


def encoder_of_width(obs_shape: tuple[int, ...], width: int) -> torch.nn.Module:
    return torch.nn.Linear(obs_shape[0], width)


# A release skips those that use a setting which it lacks.
OTHERS: dict[str, Settings] = {
    "procgen": PROCGEN,
    "procgen, stale and replayed": PROCGEN | STALE | {"aux_store": "replay", "n_epoch_vf": 2},
    "procgen, evaluated": PROCGEN | {"num_levels": 5, "eval_every": 128, "eval_episodes": 1},
    "procgen, detached": PROCGEN | {"arch": "detach", "aux_fraction": 0.5, "env_name": "maze"},
    "many carts": CARTPOLE | {"num_envs": 8, "nstep": 16, "interacts_total": 3 * 256},
    "many carts, stale": CARTPOLE | STALE | {"num_envs": 8, "interacts_total": 3 * 128},
    "pendulum, stale": PENDULUM | STALE | {"lr_decay": True},
    "pendulum without phases": PENDULUM | {"n_aux_epochs": 0, "staleness": 1, "objective": "vtrace"},
    "no reward scaling": CARTPOLE | {"normalize_reward": False, "normalize_advantage": False},
    "batch_divisor": CARTPOLE | {"batch_divisor": 2, "num_envs": 8, "kl_ewma_decay": 0.9},
    "tensorboard": CARTPOLE | {"tensorboard": True},
    "discrete observations": CARTPOLE | {"env_name": "FrozenLake-v1"},
    "env_fn with a time limit": tasks.SCHEDULE | SHORT | STALE | {"env_fn": short_pendulum},
    "env_fn as a lambda": tasks.SCHEDULE | SHORT | {"env_fn": lambda: gymnasium.make("Acrobot-v1")},
    "vec_env_fn with a time limit": PENDULUM | STALE | {"vec_env_fn": short_pendulums},
    "encoder by name": CARTPOLE | {"encoder": "tests.tasks:dropout_encoder"},
    "encoder as a partial": CARTPOLE | {"encoder": partial(encoder_of_width, width=5)},
    **{
        f"{kind} actions": CARTPOLE | {"env_name": f"tests.tasks:Match{kind}-v0"}
        for kind in tasks.ACTION_SPACES
    },
    "time limits": PENDULUM | STALE | {"env_kwargs": {"max_episode_steps": 5}, "optimizer": "rmsprop"},
    "stale bonus": PENDULUM | STALE | {"env_name": "MountainCar-v0", "extension": "scripts.examples.rnd:RND"},
    "preempt": CARTPOLE | {"preempt": 0.5, "preempt_from": "lengths", "interacts_total": 150},
}
LENGTHS = "Rollout/steps_0,Rollout/steps_1\n8,4\n6,8\n8,2\n8,8\n"
# Commands that make many runs: the flags with which a release begins, and with which this tree goes on.
TINY = [*tasks.flags(CARTPOLE | {"nstep": 32, "interacts_total": 256}), "--jobs=1"]
SEARCH = [*TINY, "--over=lr=log:1e-4:1e-2", "--finalists=1", "--final_seeds=2"]
COMMANDS = {
    "sweep": ([*TINY, "--over=lr=0.001"], [*TINY, "--over=lr=0.001,0.002"]),
    "tune": ([*SEARCH, "--trials=1"], [*SEARCH, "--trials=2"]),
}


def cut_short(preset: Settings) -> Settings:
    settings = preset | SHORT | {"hidden_sizes": (8,), "outsize": 16}
    if settings.get("n_aux_epochs") != 0:
        settings |= {"n_pi": 2, "n_aux_epochs": 2, "aux_mbsize": 2}
    return settings


def steadied(settings: Settings) -> Settings:
    """Adam turns the rounding of a gradient near zero into a whole step. Convolutions, SOAP and the auxiliary
    phase's KL have such gradients, so a large epsilon keeps a change of rounding from looking like a fault.
    """
    if settings.get("env_name") == "mimic":
        # So does a character's torque limit, which is a corner in its dynamics.
        settings = settings | {"env_kwargs": (settings.get("env_kwargs") or {}) | {"torque_limits": False}}
    return settings | {"adam_eps": 0.01}


def cases(presets: dict[str, Settings]) -> dict[str, Settings]:
    """By name. It writes the log that the run with `preempt` repeats into the working folder."""
    Path("lengths").mkdir(exist_ok=True)
    Path("lengths", "progress.csv").write_text(LENGTHS)
    found = {f"preset {name}": cut_short(preset) for name, preset in presets.items()}
    for name in ("ppg", "ppo", "ppg-ewma", "impala", "control"):
        for task in ("CartPole-v1", "Pendulum-v1"):
            found[f"preset {name} on {task}"] = cut_short(presets[name]) | {"env_name": task}
    known = {*Config.__dataclass_fields__, *inspect.signature(train_fn).parameters}
    found |= {name: settings for name, settings in OTHERS.items() if settings.keys() <= known}
    return {name: steadied(settings) for name, settings in (found | features()).items()}


def features() -> dict[str, Settings]:
    if importlib.util.find_spec("tests.features") is None:  # The first release has no such list.
        return {}
    listed = importlib.import_module("tests.features").FEATURES
    return {f"feature {name}": settings for name, settings in listed.items()}


def functions_of(name: str) -> Settings:
    """What a user's program must give again to resume that run."""
    settings = (OTHERS | features()).get(name, {})
    return {key: value for key, value in settings.items() if callable(value)}
