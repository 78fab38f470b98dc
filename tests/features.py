"""Every feature, as settings. tests/test_properties.py has its jobs train each with the functions below."""

import os
import signal
from contextlib import suppress
from functools import partial

from mpi4py import MPI

from ppg_mpi.config.presets import PRESETS
from ppg_mpi.config.task_defaults import HIDDEN_INFORMATION, VECTORS
from scripts.examples.dagger import DAgger
from scripts.examples.gail import GAIL
from tests.envs.toys import short_cartpole, vector_cartpole
from tests.games.recordings import CARTPOLE_SHOWN
from tests.motion.features import MOTION_FEATURES
from tests.support import GOLDEN, ROOT
from tests.tasks import CARTPOLE, CURIOUS, PROCGEN, SCHEDULE, STALE_EWMA, rows, train_fn

CONTROL = CARTPOLE | {"normalize_obs": True, "minibatch_unit": "step", "max_grad_norm": 0.5, "lr_decay": True}
TEACHER = ROOT / "tests" / "runs" / "format-1"
FULL_SIZE = PROCGEN | {"chans": (16, 32, 32), "outsize": 256}
FEW_FRAMES = PROCGEN | {"num_envs": 2}
# A second epoch reuses the old policy's outputs. These features cover that, and the others save its time.
TWO_AUXILIARY_EPOCHS = ("fused", "stale ewma", "cartpole", "cartpole over gloo", "gru", "stale extension")
FEATURES = {
    name: settings
    | {"workers": 4, "interacts_total": 3 * 4 * settings["num_envs"] * settings["nstep"]}
    | {"n_aux_epochs": 2 if name in TWO_AUXILIARY_EPOCHS else 1}
    for name, settings in {
        "fused": FULL_SIZE | {"kernel": "fused"},
        "torch": FEW_FRAMES | {"kernel": "torch", "chans": (16, 32)},
        "stale ewma": FEW_FRAMES | STALE_EWMA | {"n_epoch_vf": 2, "aux_store": "replay", "aux_fraction": 0.5},
        "cartpole": CONTROL | {"num_envs": 6},
        "cartpole on torch": CONTROL | {"kernel": "torch"},
        "benchmark": PRESETS["benchmark"] | SCHEDULE | {"env_name": "bigfish", "n_pi": 0},
        "cartpole over gloo": CONTROL | {"num_envs": 6, "backend": "gloo"},
        "pendulum": CONTROL | {"env_name": "Pendulum-v1", "nstep": 128},
        "cheetah": CONTROL | {"env_name": "HalfCheetah-v5"},
        "processes": CONTROL | {"env_name": "Acrobot-v1", "env_processes": True, "num_envs": 2},
        "overlap": CONTROL | {"overlap": True},
        "vtrace": CARTPOLE | {"objective": "vtrace", "staleness": 2},
        "custom encoder": CARTPOLE | {"encoder": "tests.tasks:dropout_encoder"},
        "random encoder": CARTPOLE
        | STALE_EWMA
        | {"encoder": "tests.tasks:NoisyEncoder", "lr_schedule": "adaptive"},
        "extension": CURIOUS,
        "two extensions": CARTPOLE
        | {
            "encoder": "tests.tasks:dropout_encoder",
            "extension": "tests.tasks:Curious,tests.tasks:Fading",
            "extension_kwargs": {"weight": 0.9},
            "optimizer": "adamw",
            "micro_batch": 5,
            "target_kl": 0.05,
        },
        "stale extension": CURIOUS | STALE_EWMA | {"n_epoch_vf": 2, "optimizer": "adam", "micro_batch": 5},
        "soap": FEW_FRAMES
        | {
            "optimizer": "soap",
            "encoder": "impala-gap",
            "stride": 2,
            "blocks": (0, 1, 2),
            "nminibatch": 8,
            "lr_schedule": "trapezoid",
        },
        "gru": CONTROL
        | STALE_EWMA
        | {"recurrent": "gru", "nminibatch": 8, "aux_mbsize": 0.5, "recurrent_size": 8},
        "lstm, memory mode": FEW_FRAMES
        | {
            "env_name": "maze",
            "distribution_mode": "memory",
            "recurrent": "lstm",
            "recurrent_size": 8,
            "aux_store": "replay",
            "objective": "vtrace",
            "staleness": 1,
        },
        "robot": CONTROL
        | {
            "env_name": "tests.envs.toys:robot",
            "env_kwargs": {"side": 8},
            "chans": (4,),
            "log_info": "luck",
            "activation": "relu",
            "log_std_init": -1,
        },
        "critic_obs": CONTROL | {"env_name": "tests.lessons:Windfall", "critic_obs": "luck"},
        "chosen for vectors": VECTORS
        | SCHEDULE
        | {"env_name": "Pendulum-v1", "hidden_sizes": (8, 8), "n_epoch_pi": 2, "replay_epochs": 2, "n_pi": 0}
        | {
            "smooth_noise_steps": 300,
            "extension": "scripts.examples.rnd:RND",
            "frame_stack": 2,
            "weight_decay": 0.1,
            "entcoef_final": 0.1,
            "env_kwargs": {"max_episode_steps": 5},
        },
        "adaptive rate": CONTROL | {"lr_schedule": "adaptive", "n_epoch_pi": 3, "desired_kl": 1e-4},
        "torch simulator": CONTROL
        | {"env_name": None, "vec_env_fn": "tests.lessons:TorchQuiz", "critic_obs": "critic"},
        "finite horizon": CONTROL | {"env_name": None, "vec_env_fn": "tests.lessons:Lease"},
        "agents": CONTROL
        | {
            "env_name": "tests.lessons:Relay",
            "critic_obs": "state",
            "num_envs": 1,
            "n_pi": 0,
            "action_mask": False,
        },
        "turns": HIDDEN_INFORMATION
        | SCHEDULE
        | {"env_name": "tests.games.toys:Riddles", "env_kwargs": {"moves": 5}, "opponents": 0.5}
        | {"hidden_sizes": (8,), "num_envs": 2},
        "opponents": CARTPOLE
        | {"env_name": "tests.games.toys:Duel", "opponents": 0.5, "num_envs": 1, "n_pi": 0},
        "many games": FEW_FRAMES | {"env_name": "bigfish,ninja", "num_levels": 9, "aux_store": "replay"},
        "many tasks": CONTROL
        | {"env_name": "tests.lessons:Jackpot,tests.lessons:normalised", "replay_rollouts": 2, "n_pi": 0},
        "demonstrations": CONTROL
        | {
            "demonstrations": CARTPOLE_SHOWN,
            "clone_updates": 5,
            "value_warmup": 2,
            "hidden_sizes": (8,),
            "n_pi": 0,
        },
        "masks": CARTPOLE | STALE_EWMA | {"env_name": "tests.envs.toys:Picky", "env_kwargs": {"way": "obs"}},
        "vec_env_fn": CARTPOLE
        | {
            "vec_env_fn": vector_cartpole,
            "eval_env_fn": lambda: short_cartpole(9),
            "eval_every": 384,
            "eval_episodes": 2,
        },
        "wrappers' statistics": CARTPOLE | {"env_name": "tests.lessons:normalised", "n_pi": 0},
        "env_restarts": CARTPOLE | {"env_name": "tests.lessons:Brittle", "env_restarts": 999, "n_pi": 0},
        "atari": PRESETS["atari"] | SCHEDULE | {"chans": (4, 4), "outsize": 8, "num_envs": 1, "n_pi": 0},
        "target_kl": CONTROL
        | {
            "n_epoch_pi": 4,
            "n_epoch_vf": 4,
            "lr": 0.01,
            "target_kl": 1e-3,
            "clip_value": 0.1,
            "snapshot_every": 128,
        },
        "init_from": FEW_FRAMES
        | {"init_from": GOLDEN / "openai-detach.jd", "chans": (4, 8, 8), "outsize": 16, "arch": "detach"},
        **MOTION_FEATURES,
        "drac": FEW_FRAMES | {"extension": "scripts.examples.drac:DrAC", "arch": "shared"},
        "rnd": CONTROL | {"env_name": "MountainCar-v0", "extension": "scripts.examples.rnd:RND"},
        "phase": CARTPOLE | {"extension": "tests.lessons:Copier", "objective": "none"},
        "episode options": CARTPOLE
        | {"env_name": "tests.lessons:Lock", "extension": "tests.lessons:HeadStart"},
        "gail": CONTROL | {"extension": partial(GAIL, demonstrations=CARTPOLE_SHOWN)},
        "dagger": CONTROL | {"extension": partial(DAgger, run=TEACHER), "objective": "none"},
        "plr": FEW_FRAMES
        | {"extension": "scripts.examples.plr:PLR", "num_levels": 200, "aux_store": "replay"},
    }.items()
}
FEATURES["agents"]["interacts_total"] *= 4
FEATURES["opponents"]["interacts_total"] *= 2


def stop_after_the_second_iteration(row):
    if row["Iter"] == 1:
        os.kill(os.getpid(), signal.SIGUSR1)


def train_whole(name, folder):
    train_fn(**FEATURES[name], log_dir=folder / "whole" / name)


def train_and_stop(name, folder):
    with suppress(SystemExit):
        train_fn(
            **FEATURES[name], log_dir=folder / "resumed" / name, callback=stop_after_the_second_iteration
        )
    assert len(rows(folder / "resumed" / name)) == 2, "The run did not stop where it was asked to."
    if name == "cartpole":
        alone = folder / "alone" / str(MPI.COMM_WORLD.rank)
        train_fn(**FEATURES[name], comm=MPI.COMM_SELF, log_dir=alone)


def resume(name, folder):
    functions = {key: value for key, value in FEATURES[name].items() if callable(value)}
    train_fn(log_dir=folder / "resumed" / name, resume=True, **functions)
