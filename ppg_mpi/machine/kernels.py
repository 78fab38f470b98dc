"""Where a run's kernels are chosen: native code where it can run, else plain torch.

Nothing else turns a kernel on. Runtime leaves one for torch if an extension's loss, a user's hook on the
model or a resumed run needs that.
"""

from itertools import pairwise
from typing import NamedTuple

import torch

from ppg_mpi.config import Config
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError
from ppg_mpi.kernels import encoder, library, mlp, vtrace
from ppg_mpi.models.build import BUILT_IN_ENCODERS, encoder_name

MOST_MLP_WEIGHTS = 2**20  # Above this the products outweigh torch's fixed costs, and torch's are faster.


class Kernels(NamedTuple):
    encoder: str  # "fused" or "torch"
    why_not_fused: str | None
    vtrace: str | None  # likewise; None if the run has no V-trace


def choose_kernels(
    config: Config, observation: ObservationSpec, action: ActionSpec, device: torch.device
) -> Kernels:
    name = encoder_name(config, observation)
    why_not = _first(
        (config.kernel == "torch", "kernel=torch was asked for"),
        (device.type != "cpu", "the fused kernels are for CPUs"),
        (name not in BUILT_IN_ENCODERS, "a custom encoder has no fused form"),
        (config.precision == "bf16", "the fused kernels are float32"),
        (config.compile, "compile was asked for"),
    ) or (
        _why_not_mlp(config, observation, action) if name == "mlp" else _why_not_impala(config, observation)
    )
    for_vtrace = _choose_for_vtrace(config, action, device)
    if config.kernel == "fused" and why_not and for_vtrace is None:
        raise InputError(f"kernel=fused cannot be used: {why_not}. Set kernel=auto.")
    return Kernels("torch" if why_not else "fused", why_not, for_vtrace)


def _first(*reasons: tuple[object, str]) -> str | None:
    return next((reason for holds, reason in reasons if holds), None)


def _why_not_impala(config: Config, observation: ObservationSpec) -> str | None:
    images = [part.image for part in observation.parts if part.image] or [observation]
    if any(image.dtype != "uint8" for image in images):
        return "the fused encoder takes uint8 frames"
    return next(filter(None, (encoder.why_not_covered(image.shape, config.chans) for image in images)), None)


def _why_not_mlp(config: Config, observation: ObservationSpec, action: ActionSpec) -> str | None:
    weights = sum(a * b for a, b in pairwise([observation.shape[0], *config.hidden_sizes]))
    why_not = _first(
        (config.recurrent != "none", "the fused MLP has no memory"),
        (observation.kind != "vector", "the fused MLP takes no images"),
        (action.kind not in ("discrete", "box"), "the fused MLP takes Discrete and Box actions"),
        ((config.threads or 1) > 1, "the fused MLP uses one thread"),
        (len(config.hidden_sizes) > mlp.MAX_DEPTH or weights > MOST_MLP_WEIGHTS, "the MLP is large"),
    )
    if not (why_not or library.why_unavailable()):
        library.instruction_set()  # A bad PPG_MPI_ISA should stop a run now, not at its first step.
    return why_not or library.why_unavailable()


def _choose_for_vtrace(config: Config, action: ActionSpec, device: torch.device) -> str | None:
    if config.objective != "vtrace":
        return None
    if config.kernel == "torch" or action.kind != "discrete":
        return "torch"
    why_not = vtrace.why_unavailable(*[torch.empty(0, dtype=torch.float32, device=device)] * 3)
    if config.kernel == "fused" and why_not:
        raise InputError(f"kernel=fused cannot be used: {why_not}. Set kernel=auto.")
    return "torch" if why_not else "fused"
