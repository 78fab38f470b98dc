"""The summary that a run prints before it starts training."""

from pathlib import Path
from typing import Any

from ppg_mpi.config import SETTINGS
from ppg_mpi.config.values import show
from ppg_mpi.envs.credentials import hidden
from ppg_mpi.envs.mixed import MixedProcgen, rows_by_task
from ppg_mpi.envs.procgen import ProcgenEnvs
from ppg_mpi.envs.seats import Seating, takes_turns
from ppg_mpi.job.choosing import Chosen
from ppg_mpi.job.effects import missing_parts
from ppg_mpi.machine.kernels import Kernels
from ppg_mpi.machine.memory import gigabytes
from ppg_mpi.training.loop import TrainingLoop


def machine(trainer: TrainingLoop) -> dict[str, Any]:
    """Return what was chosen for this machine, such as the device, threads and kernels.

    All entries except `ranks` and `aux_store` affect floating-point rounding.
    """
    store = "replay" if trainer.memory.frames == "replay" else "memory"
    return {"ranks": trainer.world.size, "aux_store": store} | trainer.runtime.rounding()


def summary(
    trainer: TrainingLoop, before_divisor: dict[str, Any], folder: Path | None, chosen: Chosen | None = None
) -> str:
    """Return the summary of a run, with one titled line for each topic that applies to it.

    Args:
        trainer: The training loop, ready to start.
        before_divisor: `batch_divisor`, and the original values of the settings that it changed.
        folder: The run folder, or None if nothing is saved.
        chosen: The default settings that were chosen for the task, if the run has no preset.
    """

    config = trainer.config
    runtime = trainer.runtime
    memory = trainer.memory
    kernels = runtime.kernels
    changed = {name: value for name, value in config.non_default().items() if name != "log_dir"}
    # The summary lists the defaults chosen for the task apart from the user's settings. `env_kwargs` and
    # `extension` can mix both, and are listed as the user's.
    ours = {
        name: changed.pop(name)
        for name in list(changed)
        if chosen and name in chosen.settings.keys() - {"env_kwargs", "extension"}
    }
    undivided = dict(before_divisor)
    divisor = undivided.pop("batch_divisor", None)
    divided = [f"{name} {show(old)} -> {show(getattr(config, name))}" for name, old in undivided.items()]
    weights = sum(weight.numel() for weight in trainer.model.parameters())
    store = "" if "store" in _missing_parts(trainer) else f"; auxiliary store: {_store(trainer)}"
    envs = trainer.workers[0].envs
    agents = len(getattr(envs, "agents", ()))
    agents_factor = f"{agents} agents x " if agents else ""
    lines = {
        "settings": _in_words(changed),
        "chosen": chosen and (f"{chosen.reason}: {_in_words(ours)}" if ours else chosen.reason),
        "divided": divisor and f"by {divisor}: {', '.join(divided)}",
        "no effect": ", ".join(
            name for name in changed if _missing_parts(trainer) & set(SETTINGS[name].needs)
        ),
        "batch": f"{config.workers} workers x {config.num_envs} environments x {agents_factor}"
        f"{config.nstep} steps = {trainer.steps_per_iteration:,} "
        f"steps an iteration, on {trainer.world.size} rank(s)",
        "tasks": ", ".join(f"{name} in {rows.stop - rows.start}" for name, rows in rows_by_task(envs).items())
        + (" of a worker's environments" if rows_by_task(envs) else ""),
        "self-play": _self_play(trainer),
        "preempt": config.preempt
        and "rollout lengths depend on timing, so reproducing this run needs --preempt_from, which reads "
        "them from progress.csv",
        "overlap": trainer.overlap
        and (reason := trainer.overlap.why_in_turn)
        and f"collecting and learning take turns, with the same results ({reason})",
        "model": f"{runtime.encoder} encoder, {config.arch}, {weights:,} weights",
        "weights": trainer.origin and _origin(trainer.origin),
        "cloning": trainer.cloning and trainer.cloning.description,
        "device": f"{runtime.device}, {runtime.threads} thread(s) a rank, "
        + ("float32" if config.precision == "tf32" and not runtime.on_gpu else config.precision),
        "GPU": trainer.leaves_a_gpu
        and "unused, since the MLP is small and the environments are on the host. --device cuda uses it "
        "anyway",
        "games": isinstance(envs, ProcgenEnvs | MixedProcgen)
        and envs.threads > 1
        and f"on {envs.threads} threads a rank",
        "kernel": (kernels.gpu_encoder or kernels.encoder).describe(),
        "update": _updates(kernels),
        "graphs": runtime.acting_graphs and _graphs(kernels),
        "recurrent": kernels.recurrent and kernels.recurrent.describe(),
        "V-trace": kernels.vtrace and kernels.vtrace.describe(),
        "memory": f"about {gigabytes(memory.needed)} more a rank, of {gigabytes(memory.available)}{store}",
        "robot": getattr(envs, "about_the_robot", ""),
        "actions": (bounds := envs.action_spec.unscaled_bounds(config.model_version))
        and f"bounds of +/-{bounds[-1]:g} are taken to only catch outliers, so the policy explores near 0. "
        "If it needs their whole range, scale the actions inside your environment",
        "masks": envs.action_spec.masked and "only the actions that the environment says are legal are taken",
        "inputs": _inputs(trainer),
        "simulator": hasattr(envs, "device") and f"tensors on {vars(envs)['device']}",
        "time-outs": getattr(envs, "resets_within_a_step", False)
        and "if the info has no final observation, the value is bootstrapped from the previous one, as in "
        "rsl_rl",
        "resuming": folder and envs.on_resume,
        "not saved": folder
        and trainer.unsaved
        and f"{', '.join(trainer.unsaved)}. A resume stops with an error if this state was lost, unless you "
        "give --lossy_resume",
        "folder": folder or "none, so nothing is saved",
    }
    return "\n".join(f"{title:<10}{text}" for title, text in lines.items() if text)


def _self_play(trainer: TrainingLoop) -> str:
    envs = trainer.workers[0].envs
    if not trainer.is_a_contest:
        return "one policy plays all seats, whose rewards are not opposed" if takes_turns(envs) else ""
    share = trainer.config.opponents
    snapshots = f"; {share:.0%} of the games are against its snapshots" if share else ""
    return f"one policy plays the sides {', '.join(Seating(envs).sides):.200}{snapshots}"


def _in_words(settings: dict[str, Any]) -> str:
    return " ".join(f"{name}={show(hidden(value))}" for name, value in settings.items())


def _inputs(trainer: TrainingLoop) -> str:
    """Say which parts of the observation the policy sees, or return "" if it sees all of them."""
    parts = trainer.observation_spec.parts
    seen = trainer.config.policy_view(trainer.observation_spec).spec.parts
    if seen == parts:
        return ""
    shown = ", ".join(part.name for part in seen)
    others = ", ".join(part.name for part in parts if part not in seen)
    reader = (
        "only the value function"
        if trainer.config.arch == "dual"
        else f"with arch={trainer.config.arch}, nothing"
    )
    return f"the policy sees {shown:.200}; {reader} sees {others:.200}. --policy_obs can change that"


def _store(trainer: TrainingLoop) -> str:
    if trainer.runtime.on_gpu and trainer.memory.frames != "replay":
        return f"memory, on the {trainer.memory.frames}"
    return machine(trainer)["aux_store"]


def _updates(kernels: Kernels) -> str:
    policy = kernels.policy_update.describe("autograd")
    if kernels.aux_update in (None, kernels.policy_update):
        return policy
    assert kernels.aux_update is not None
    return f"{policy}; in the auxiliary phase, {kernels.aux_update.describe('autograd')}"


def _graphs(kernels: Kernels) -> str:
    if not kernels.captured_acting:
        return f"none ({kernels.why_acting_is_eager})"
    if not kernels.captured_updates:
        return f"for acting, and not for updates ({kernels.why_updates_are_eager})"
    return "for acting and updates"


def _origin(origin: dict[str, Any]) -> str:
    step = "" if origin["steps"] is None else f", step {origin['steps']:,}"
    return f"from {origin['file']}{step}; made new: {', '.join(origin['made_new']) or 'nothing'}"


def _missing_parts(trainer: TrainingLoop) -> set[str]:
    """Return the features, named as in a setting's `needs`, that this run lacks."""
    parts = {
        "procgen": trainer.setup.task.given_as == "env_name",
        "store": any(phase.keep > 1 or phase.resumable for phase in trainer.phases),
    }
    missing = missing_parts(trainer.config, trainer.observation_spec, trainer.action_spec)
    return missing | {name for name, present in parts.items() if not present}
