"""What a run says about itself before it starts."""

from pathlib import Path
from typing import Any

from ppg_mpi.cli.flags import show
from ppg_mpi.config import DEFAULTS
from ppg_mpi.kernels import vtrace
from ppg_mpi.machine.memory import gigabytes
from ppg_mpi.models.build import IMPALA_ENCODERS
from ppg_mpi.ops.distributions import Categorical
from ppg_mpi.training.trainer import Trainer


def machine(trainer: Trainer) -> dict[str, Any]:
    """What the settings left to the machine. All but the rank count and the store affect the rounding."""
    runtime = trainer.runtime
    return {
        "ranks": trainer.world.size,
        "aux_store": "memory" if trainer.memory.keep_frames else "replay",
        "device": runtime.device.type,
        "threads": runtime.threads,
        "kernel": runtime.kernel,
        "vtrace_kernel": _vtrace_kernel(trainer),
        "micro_batch": runtime.micro_batch,
        "compile": trainer.config.compile,
    }


def _vtrace_kernel(trainer: Trainer) -> str | None:
    if trainer.config.objective != "vtrace":
        return None
    allowed = trainer.config.kernel != "torch" and isinstance(trainer.model.distribution, Categorical)
    like_logits = trainer.model.policy_head.weight
    return "fused" if allowed and not vtrace.why_unavailable(*[like_logits] * 3) else "torch"


def summary(trainer: Trainer, undivided: dict[str, Any], folder: Path | None) -> str:
    config, runtime, memory = trainer.config, trainer.runtime, trainer.memory
    changed = {name: value for name, value in config.non_default().items() if name != "log_dir"}
    divided = [f"{name} {show(old)} -> {show(getattr(config, name))}" for name, old in undivided.items()]
    weights = sum(weight.numel() for weight in trainer.model.parameters())
    store = f"; auxiliary store: {machine(trainer)['aux_store']}" if config.has_aux_phase else ""
    lines = {
        "settings": " ".join(f"{name}={show(value)}" for name, value in changed.items()),
        "divided": ", ".join(divided),
        "no effect": ", ".join(name for name in _idle_settings(trainer) if name in changed),
        "batch": f"{config.workers} workers x {config.num_envs} environments x {config.nstep} steps = "
        f"{trainer.steps_per_iteration:,} steps an iteration, on {trainer.world.size} rank(s)",
        "model": f"{runtime.encoder} encoder, {config.arch}, {weights:,} weights",
        "device": f"{runtime.device}, {runtime.threads} thread(s) a rank, {config.precision}",
        "kernel": runtime.kernel + (f" ({runtime.why_not_fused})" if runtime.why_not_fused else ""),
        "V-trace": _vtrace_kernel(trainer),
        "memory": f"about {gigabytes(memory.needed)} more a rank, of {gigabytes(memory.available)}{store}",
        "folder": folder or "none, so nothing is saved",
    }
    return "\n".join(f"{title:<10}{text}" for title, text in lines.items() if text)


def _idle_settings(trainer: Trainer) -> list[str]:
    """Settings that the others leave without any say in training."""
    config, encoder = trainer.config, trainer.runtime.encoder
    groups = [
        (encoder in IMPALA_ENCODERS, ["chans", "outsize"]),
        (encoder == "mlp", ["hidden_sizes"]),
        (trainer.model.normalizer is not None, ["normalize_obs", "normalize_obs_steps"]),
        (config.objective == "vtrace", ["rho_clip_ratio", "c_clip_ratio", "rho_pg_clip_ratio"]),
        (config.staleness > 0, ["staleness_loss"]),
        (config.has_aux_phase, [name for name in DEFAULTS if name.startswith("aux_")]),
        (config.has_aux_phase, ["beta_clone", "vf_true_weight"]),
        (config.normalize_reward, ["reward_gamma"]),
        (config.normalize_advantage, ["adv_ewma_decay"]),
        (config.n_epoch_vf > 0, ["vfcoef"]),
        (trainer.env_fn is None, ["distribution_mode", "num_levels", "start_level"]),
    ]
    return [name for used, names in groups if not used for name in names]
