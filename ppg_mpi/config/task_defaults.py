"""The settings that a kind of task gets when no preset is named. docs/defaults.md gives the evidence.

They follow from the task's spaces and from the user's own settings, and never from its name or the machine.
"""

import math
from dataclasses import fields
from typing import Any

from ppg_mpi.config.groups import DEFAULTS, SETTINGS
from ppg_mpi.config.groups.aux_phase import AuxPhaseSettings
from ppg_mpi.config.settings import obstacles_to_replay
from ppg_mpi.envs import ActionSpec, ObservationSpec

Settings = dict[str, Any]

VECTORS: Settings = {
    "interacts_total": 1_000_000,
    "workers": 2,
    "num_envs": 4,
    "nstep": 256,
    "nminibatch": 4,
    "minibatch_unit": "step",
    "n_epoch_pi": 8,
    "n_epoch_vf": 1,
    "replay_rollouts": 16,
    "n_aux_epochs": 0,
    "hidden_sizes": (128, 128),
    "activation": "elu",
    "normalize_obs": True,
    "log_std_init": -1.0,
    "log_std_fall": 1.7,
    "gamma": 0.99,
    "lambda_": 0.8,
    "horizon_growth": 4.0,
    "recompute_advantages": True,
    "target_kl": 0.04,
    "optimizer": "soap",
    "lr": 5e-4,
    "beta2": 0.99,
    "lr_schedule": "linear",
    "max_grad_norm": 0.5,
    "entcoef": 0.0,
}
# A policy with discrete actions must keep exploring until its first reward. When all rewards are costs, a
# value function with tanh units overestimates rarely seen states, which draws the policy to them.
# The horizon is fixed, since a growing one keeps raising the values of a solved task. The tanh units then
# overestimate unusual states, and draw the policy away just when the learning rate is too low to correct it.
DISCRETE_ACTIONS: Settings = {
    "activation": "tanh",
    "entcoef": 0.01,
    "entcoef_final": 0.0,
    "gamma": 0.995,
    "lambda_": 0.9,
    "horizon_growth": 1.0,
}
# Action noise that is correlated in time finds distant rewards, but slows other learning. A task with few
# continuous actions has steps to spare for it.
FEW_ACTIONS: Settings = {"smooth_noise_steps": 40_000, "log_std_init": -0.7, "log_std_fall": 2.0}
MOST_FEW_ACTIONS = 2
# With many inputs, the networks overfit a rollout quickly. So each step is used less often, the steps come
# from more environments, and the weights decay.
MANY_INPUTS: Settings = {
    "num_envs": 16,
    "nstep": 64,
    "n_epoch_pi": 4,
    "n_epoch_vf": 4,
    "replay_rollouts": 0,
    "recompute_advantages": False,
    "target_kl": None,
    "lr": 1e-3,
    "weight_decay": 0.5,
    "log_std_init": -0.7,
    "gamma": 0.98,
    "lambda_": 0.85,
    "horizon_growth": 2.0,
}
MOST_FEW_INPUTS = 64
# A batched simulator's steps are cheaper than updates, so each step is used for fewer updates.
SIMULATOR: Settings = VECTORS | {
    "num_envs": 64,
    "nstep": 24,
    "n_epoch_pi": 4,
    "n_epoch_vf": 4,
    "replay_rollouts": 0,
    "lambda_": 0.9,
    "horizon_growth": 1.0,
    "target_kl": None,  # Reading the KL would make each update wait for the GPU.
    "lr": 1e-3,
}
SIMULATOR_ITERATIONS = 500
# Images get the preset `benchmark`, without the parts that suit only Procgen. For example, that preset's
# global pooling would hide where objects are.
IMAGES: Settings = {
    "interacts_total": 1_000_000,
    "workers": 2,
    "num_envs": 16,
    "nstep": 64,
    "nminibatch": 4,
    "minibatch_unit": "step",
    "n_epoch_pi": 2,
    "n_epoch_vf": 2,
    "n_aux_epochs": 0,
    "arch": "shared",
    "chans": (16, 16, 32),
    "blocks": (0, 1, 1),
    "gamma": 0.99,
    "lambda_": 0.9,
    "optimizer": "soap",
    "lr": 1e-3,
    "beta2": 0.99,
    "lr_schedule": "trapezoid",
}
ATARI: Settings = IMAGES | {"atari": True, "clip_reward": 1.0, "stride": 2, "interacts_total": 3_000_000}
TURNS: Settings = {
    "interacts_total": 4_000_000,
    "workers": 2,
    "num_envs": 64,
    "nstep": 64,
    "nminibatch": 4,
    "minibatch_unit": "step",
    "n_epoch_pi": 1,
    "n_epoch_vf": 1,
    "n_aux_epochs": 0,
    "gamma": 1.0,
    "optimizer": "soap",
    "beta2": 0.99,
    "lr_schedule": "linear",
    "max_grad_norm": 0.5,
    "entcoef_final": 0.05,
}
# Without a large entropy bonus, self-play narrows to a few lines of play, and the policy blunders in the
# positions that any other opponent leads it to.
PERFECT_INFORMATION: Settings = TURNS | {
    "arch": "shared",
    "hidden_sizes": (256, 256, 256),
    "activation": "silu",
    "lambda_": 0.7,
    "lr": 5e-3,
    "entcoef": 0.4,
}
# With hidden information the best policy is a mixed strategy, and plain self-play cycles around it. A KL
# penalty towards a moving average of the weights damps the cycles (arXiv 2606.23995). The entropy bonus is
# smaller here, since it distorts the mixture.
HIDDEN_INFORMATION: Settings = TURNS | {
    "hidden_sizes": (128, 128),
    "activation": "relu",
    "lambda_": 0.8,
    "lr": 2e-3,
    "entcoef": 0.15,
    "kl_ewma_decay": 0.996,
    "kl_penalty": 0.15,
    "clip_param": 0.0,
}
NATIVE_GAME_STEPS = 48_000_000  # OpenSpiel's games step many times faster than those in Python.
# Self-play's moving average of the weights needs this many iterations. Longer runs get larger batches.
SETTLING_ITERATIONS = 500
# The limits on the number of games that one worker plays at the same time.
FEWEST_TABLES = 8
MOST_TABLES = 256

ROLLOUT_BYTES = 500_000_000  # The most memory that the stored observations of all workers may take.
SHORTEST_ROLLOUT = 32  # A rollout has at least this many steps, if its observations fit in memory.
WIDEST_WITHOUT_STRIDE = 64  # Wider images, in pixels, get a stride of 2 in the first convolution.
MOST_PLACES = 128  # Each position on the encoder's last feature map adds thousands of dense weights.
ADAM_LR = 3e-4  # The learning rates above are for SOAP. Every other optimiser gets this one.
NOISE_SETTINGS = ("log_std_init", "log_std_fall", "smooth_noise_steps")
ITERATIONS_AVERAGED_AFTER_CLONING = 40
AUX_PHASE_SETTINGS = frozenset(item.name for item in fields(AuxPhaseSettings))


def for_spaces(observation: ObservationSpec, action: ActionSpec, agents: int) -> Settings:
    """Return the settings for environments that are made one by one, each with that many `agents`."""
    if observation.kind == "vector":
        settings = VECTORS | (DISCRETE_ACTIONS if action.choices else {})
        if action.kind == "box" and observation.vector_size > MOST_FEW_INPUTS:
            settings |= MANY_INPUTS
        if action.numbers <= MOST_FEW_ACTIONS:
            settings |= FEW_ACTIONS
    else:
        settings = IMAGES | _encoder_for(observation)
        if observation.vector_size:
            settings |= {name: VECTORS[name] for name in ("normalize_obs", "hidden_sizes", "activation")}
        if action.numbers:
            settings |= {name: VECTORS[name] for name in ("log_std_init", "log_std_fall", "entcoef")}
    if all(part.image or part.choices or part.sizes for part in observation.parts) and observation.parts:
        settings.pop("normalize_obs", None)  # Normalising would magnify a one-hot code's rare entries.
    if not action.numbers:
        for name in NOISE_SETTINGS:
            settings.pop(name, None)
    if observation.groups_for_the_policy():  # The value's extra inputs need a separate encoder.
        settings.pop("arch", None)
    # Each agent has a trajectory of its own.
    trajectories = math.ceil(settings["num_envs"] / agents) * agents
    settings["nstep"] = _shortened(settings["nstep"], trajectories / settings["num_envs"])
    rollouts = max(1, settings.get("replay_rollouts", 0))
    affordable_steps = ROLLOUT_BYTES // (rollouts * settings["workers"] * observation.bytes)
    while trajectories * settings["nstep"] > affordable_steps and settings["nstep"] > 4:
        if trajectories >= 2 * agents:
            trajectories = trajectories // agents // 2 * agents
        else:
            settings["nstep"] //= 2
    return settings | {"num_envs": trajectories // agents}


def for_turns(
    observation: ObservationSpec, action: ActionSpec, given: Settings, is_native: bool, hides_nothing: bool
) -> Settings:
    """Return the settings for a turn-based game. Images and continuous actions get those of `for_spaces`."""
    if observation.kind != "vector" or action.numbers:
        return for_spaces(observation, action, 1)
    settings = dict(PERFECT_INFORMATION if hides_nothing else HIDDEN_INFORMATION)
    if observation.groups_for_the_policy():  # The value's extra inputs need a separate encoder.
        settings.pop("arch", None)
    if is_native:
        settings["interacts_total"] = NATIVE_GAME_STEPS
    steps_per_table = settings["workers"] * settings["nstep"]
    if not hides_nothing:
        total = given.get("interacts_total") or settings["interacts_total"]
        tables = 2 ** round(math.log2(total / SETTLING_ITERATIONS / steps_per_table))
        settings["num_envs"] = min(max(tables, FEWEST_TABLES), MOST_TABLES)
    affordable_tables = ROLLOUT_BYTES // (steps_per_table * observation.bytes)
    return settings | {"num_envs": max(1, min(settings["num_envs"], affordable_tables))}


def _shortened(nstep: int, growth: float) -> int:
    """The rollout's length for `growth` times the trajectories, as a power of two if it changes."""
    return min(nstep, max(SHORTEST_ROLLOUT, 2 ** round(math.log2(nstep / growth))))


def _encoder_for(observation: ObservationSpec) -> Settings:
    images = [part.image for part in observation.parts if part.image] or [observation]
    height = max(image.shape[0] for image in images)
    width = max(image.shape[1] for image in images)
    stride = 2 if max(height, width) > WIDEST_WITHOUT_STRIDE else 1
    chans = IMAGES["chans"]
    blocks = IMAGES["blocks"]
    while height * width / (stride * 2 ** len(chans)) ** 2 > MOST_PLACES:  # Each stack halves both sides.
        chans += chans[-1:]
        blocks += blocks[-1:]
    return {"stride": stride, "chans": chans, "blocks": blocks}


def for_simulator(given: Settings) -> Settings:
    """A simulator may take minutes to start, or exist only once in a process, so its spaces are not asked."""
    batch = SIMULATOR | {name: value for name, value in given.items() if value is not None}
    workers = batch["workers"] if "num_envs" in given else SIMULATOR["workers"]
    steps = SIMULATOR_ITERATIONS * workers * batch["num_envs"] * batch["nstep"]
    return SIMULATOR | {"interacts_total": max(steps, SIMULATOR["interacts_total"])}


def after_cloning(settings: Settings) -> Settings:
    """A clone seldom fails, so its value function knows nothing of failure, and would lead it there.

    So the policy is held near a moving average of its weights, which gives the value time to learn, and the
    advantages rely less on the value. The horizon is long, since a short one trades survival for speed.
    """
    settings = DEFAULTS | settings
    if settings["objective"] != "ppo":
        return {}
    updates = ITERATIONS_AVERAGED_AFTER_CLONING * settings["n_epoch_pi"] * settings["nminibatch"]
    return {
        "kl_ewma_decay": 1 - 1 / updates,
        "kl_penalty": 1.0,
        "gamma": max(settings["gamma"], 0.997),
        "lambda_": 0.95,
        "horizon_growth": 1.0,
    }


def beside(chosen: Settings, given: Settings) -> Settings:
    """Return `chosen`, adjusted so that it neither contradicts nor disables a setting that the user gave."""
    chosen = dict(chosen)

    def drop(*names: str) -> None:
        for name in names:
            chosen.pop(name, None)

    # Keep the number of steps in an iteration about the same, whatever `workers` and `num_envs` are.
    environments = chosen["workers"] * chosen["num_envs"]
    workers = given.get("workers") or chosen["workers"]
    chosen["num_envs"] = given.get("num_envs") or math.ceil(environments / workers)
    chosen["nstep"] = _shortened(chosen["nstep"], workers * chosen["num_envs"] / environments)
    if AUX_PHASE_SETTINGS & given.keys():
        drop("n_aux_epochs")
    if given.get("objective", "ppo") != "ppo":
        drop(*(name for name in SETTINGS if "ppo" in SETTINGS[name].needs))
        drop("minibatch_unit", "n_epoch_pi", "n_epoch_vf")
    if chosen.get("replay_rollouts") and (
        obstacles_to_replay(DEFAULTS | chosen | given) or given.get("replay_rollouts") == 0
    ):
        drop("replay_rollouts")
        chosen["n_epoch_vf"] = chosen["n_epoch_pi"]  # Without replay, the value needs more epochs.
    if "n_epoch_pi" in given and chosen.get("n_epoch_pi") == chosen.get("n_epoch_vf"):
        chosen["n_epoch_vf"] = given["n_epoch_pi"]
    if given.get("optimizer", "soap").lower() != "soap":
        drop("beta2", "weight_decay")
        chosen["lr"] = ADAM_LR
    if given.get("staleness") or given.get("overlap"):
        drop("target_kl")  # A stale rollout's KL can be above the target before any update.
    if any(given.get(name) for name in ("extension", "demonstrations", "init_from")) or "encoder" in given:
        drop("weight_decay")  # The decay was chosen for our own networks, trained from scratch.
    if "lr_decay" in given:
        drop("lr_schedule")
    if "gamma" in given or "lambda_" in given:
        drop("horizon_growth")
    if "interacts_total" in given and "smooth_noise_steps" in chosen:
        chosen["smooth_noise_steps"] = min(chosen["smooth_noise_steps"], given["interacts_total"] // 2)
    if "entcoef" in given:
        drop("entcoef_final")
    if not all((chosen | given).get(name) for name in ("kl_ewma_decay", "kl_penalty")):
        drop("clip_param")  # Without the KL penalty, only PPO's clipping limits an update.
    if "chans" in given or "blocks" in given:
        drop("chans", "blocks")
    if given.get("critic_obs"):
        drop("arch")

    batch = chosen | given
    by_step = batch.get("minibatch_unit") == "step"
    chosen["nminibatch"] = min(chosen["nminibatch"], batch["num_envs"] * (batch["nstep"] if by_step else 1))
    overridden = given.keys() - {"env_kwargs", "extension"}  # These two merge with the user's values.
    return {name: value for name, value in chosen.items() if name not in overridden}
