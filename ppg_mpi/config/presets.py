"""Named bundles of settings. Each lists only what differs from Config's defaults."""

from typing import Any

from ppg_mpi.config.motion_presets import MOTION_PRESETS
from ppg_mpi.errors import InputError, did_you_mean

PPG: dict[str, Any] = {"workers": 4}
PPO = PPG | {"arch": "shared", "n_epoch_pi": 3, "n_epoch_vf": 3, "n_aux_epochs": 0}
EWMA = {"kl_ewma_decay": 8 / 9}
ONE_EPOCH = {"n_epoch_pi": 1, "n_epoch_vf": 1}
CONTROL = {
    "env_name": "CartPole-v1",
    "interacts_total": 1_000_000,
    "workers": 2,
    "num_envs": 8,
    "nstep": 128,
    "nminibatch": 4,
    "minibatch_unit": "step",
    "n_epoch_pi": 10,
    "n_epoch_vf": 10,
    "n_aux_epochs": 0,
    "gamma": 0.99,
    "lr_decay": True,
    "adam_eps": 1e-5,
    "max_grad_norm": 0.5,
    "entcoef": 0.0,
    "normalize_obs": True,
}
BENCHMARK = {
    "distribution_mode": "easy",
    "interacts_total": 8_000_000,
    "workers": 2,
    "num_envs": 16,
    "nstep": 64,
    "nminibatch": 4,
    "minibatch_unit": "step",
    "arch": "shared",
    "encoder": "impala-peak",
    "chans": (16, 16, 32),
    "blocks": (0, 1, 2),
    "last_action": True,
    "change_coef": 0.5,
    "n_aux_epochs": 0,
    "gamma": 0.99,
    "lambda_": 0.9,
    "horizon_growth": 4.0,
    "optimizer": "soap",
    "lr": 2e-3,
    "beta2": 0.99,
    "lr_schedule": "trapezoid",
    "lr_halved_at": 1_000_000,
}

PRESETS: dict[str, dict[str, Any]] = {
    "reference": {},
    "ppg": PPG,
    "ppo": PPO,
    "ppg-ewma": PPG | EWMA,
    # ppo-ewma makes one policy epoch, because batch size-invariance does not hold for more.
    "ppo-ewma": PPO | EWMA | ONE_EPOCH,
    "ppg-fast": PPG | {"arch": "detach", "aux_fraction": 0.25},
    "benchmark": BENCHMARK,
    # The `rapid` preset is the first eighth of a `benchmark` run, in which the discount horizon grows by
    # 4^(1/8). Compressing the full schedules of `benchmark` into so few steps scores lower.
    "rapid": BENCHMARK
    | {"interacts_total": 1_000_000, "lr_schedule": "constant", "horizon_growth": 1.189207115},
    "impala": PPO | ONE_EPOCH | {"objective": "vtrace", "nstep": 32, "nminibatch": 4, "gamma": 0.99},
    "control": CONTROL,
    "memory": CONTROL
    | {
        "recurrent": "gru",
        "recurrent_size": 64,
        "hidden_sizes": (64,),
        "arch": "shared",
        "num_envs": 8,
        "nstep": 32,
        "nminibatch": 2,
        "minibatch_unit": "trajectory",
        "n_epoch_pi": 4,
        "n_epoch_vf": 4,
        "lr": 2e-3,
        "gamma": 0.98,
        "lambda_": 0.9,
    },
    "atari": {
        "env_name": "ALE/Pong-v5",
        "atari": True,
        "interacts_total": 10_000_000,
        "workers": 2,
        "num_envs": 8,
        "nstep": 128,
        "nminibatch": 8,
        "minibatch_unit": "step",
        "arch": "shared",
        "stride": 2,
        "n_epoch_pi": 2,
        "n_epoch_vf": 2,
        "n_aux_epochs": 0,
        "gamma": 0.99,
        "lambda_": 0.9,
        "optimizer": "soap",
        "lr": 1e-3,
        "beta2": 0.99,
        "lr_schedule": "trapezoid",
        "clip_reward": 1.0,
    },
    **MOTION_PRESETS,
    "demo": {
        "env_name": "starpilot",
        "distribution_mode": "easy",
        "num_levels": 1,
        "interacts_total": 40_960,
        "arch": "detach",
        "workers": 2,
        "num_envs": 8,
        "nstep": 64,
        "n_pi": 8,
        "n_aux_epochs": 1,
        "aux_mbsize": 2,
        "gamma": 0.99,
    },
}
# DESCRIPTIONS has one line about each preset, for --help and docs/settings.md.
DESCRIPTIONS = {
    "reference": "the defaults of the PPG paper's code, on any task",
    "ppg": "Phasic Policy Gradient on Procgen, as in the PPG paper",
    "ppo": "the PPG paper's PPO baseline: one shared encoder, three epochs",
    "ppg-ewma": "PPG with a moving average as the proximal policy, for batch_divisor",
    "ppo-ewma": "one-epoch PPO with a moving average as the proximal policy, for batch_divisor",
    "ppg-fast": "a cheaper PPG: one encoder, and a quarter of the auxiliary data",
    "benchmark": "Procgen's easy mode in 8M steps: PPO, a small encoder and SOAP",
    "rapid": "the first 1M steps of benchmark, for a quick result",
    "impala": "IMPALA's V-trace loss on short rollouts",
    "control": "PPO with an MLP, for vector observations such as CartPole or MuJoCo",
    "memory": "the control preset with a recurrent (GRU) policy, for partially observed tasks",
    "atari": "PPO on Atari, with the standard preprocessing",
    "mimic": "a simulated character tracks a motion clip, as in DeepMimic",
    "amp": "a character follows a goal in the style of some clips, as in AMP",
    "robot": "an MJCF robot tracks a clip from its own sensors",
    "locomotion": "a legged robot follows velocity commands, with no clip",
    "demo": "a short run of PPG on one level of starpilot, as a first try",
}


def preset_settings(name: str | None) -> dict[str, Any]:
    """Return a copy of the named preset's settings, or an empty dict if `name` is None."""
    if name is None:
        return {}
    key = str(name).strip().lower().replace("_", "-")
    if key not in PRESETS:
        hint = did_you_mean(key, PRESETS)
        raise InputError(f"There is no preset {name!r:.60}; there are {', '.join(PRESETS)}.{hint}")
    return dict(PRESETS[key])
