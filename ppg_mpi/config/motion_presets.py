"""The presets for characters and robots."""

from typing import Any

from ppg_mpi.envs.mimic.options import LOCOMOTION_REWARDS

AMP = "ppg_mpi.motion.amp:AMP"
_MIMIC: dict[str, Any] = {
    "env_name": "mimic",
    "interacts_total": 2_000_000,
    "workers": 2,
    "num_envs": 64,
    "nstep": 32,
    "nminibatch": 4,
    "minibatch_unit": "step",
    "n_epoch_pi": 2,
    "n_epoch_vf": 2,
    "n_aux_epochs": 0,
    "hidden_sizes": (256, 128),
    "activation": "relu",
    "normalize_obs": True,
    "gamma": 0.95,
    "optimizer": "soap",
    "lr": 2e-3,
    "beta2": 0.99,
    "lr_schedule": "trapezoid",
    "entcoef": 0.0,
    "log_info": (
        "normalized_return",
        "fell",
        "pose",
        "velocity",
        "end_effectors",
        "root",
        "center_of_mass",
    ),
    "eval_episodes": 32,
}
# As the action noise shrinks, a step of the same size changes the policy more. At a constant learning rate, a
# humanoid's KL divergence per iteration grew without bound, so the rate falls with the steps.
_ROBOT: dict[str, Any] = _MIMIC | {
    "critic_obs": ("privileged",),
    "gamma": 0.97,
    "lambda_": 0.8,
    "lr": 2.5e-3,
    "lr_halved_at": 1_000_000,
    "max_grad_norm": 0.5,
}
MOTION_PRESETS: dict[str, dict[str, Any]] = {
    "mimic": _MIMIC,
    "amp": _MIMIC
    | {
        "env_kwargs": {"style": "amp", "goal": "heading"},
        "extension": AMP,
        "interacts_total": 2_000_000,
        "gamma": 0.97,
        "lambda_": 0.9,
        "lr": 1e-3,
        "log_info": ("fell", "goal", "heading_error", "style_error"),
    },
    "robot": _ROBOT
    | {
        "env_kwargs": {"observation": "sensors", "error_limit": 0.25, "retry_share": 0.5},
        "log_info": ("normalized_return", "fell", "body_error"),
    },
    "locomotion": _ROBOT
    | {
        "env_kwargs": {"goal": "velocity", "episode_seconds": 10.0},
        "interacts_total": 4_000_000,
        "log_info": ("normalized_return", "fell", "speed_error", "turn_error", *LOCOMOTION_REWARDS),
    },
}
