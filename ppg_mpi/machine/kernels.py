"""The one place where a run's kernels are chosen: native code where it can run, else plain torch."""

from typing import NamedTuple

import torch

from ppg_mpi.config import Config
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError
from ppg_mpi.kernels import encoder, vtrace
from ppg_mpi.models.build import IMPALA_ENCODERS, encoder_name


class Kernels(NamedTuple):
    encoder: str  # "fused" or "torch"
    why_not_fused: str | None
    vtrace: str | None  # likewise; None if the run has no V-trace


def choose_kernels(
    config: Config, observation: ObservationSpec, action: ActionSpec, device: torch.device
) -> Kernels:
    images = [part.image for part in observation.parts if part.image] or [observation]
    reasons = [
        (config.kernel == "torch", "kernel=torch was asked for"),
        (device.type != "cpu", "the fused encoder is for CPUs"),
        (
            encoder_name(config, observation) not in IMPALA_ENCODERS,
            "only the IMPALA encoder has a fused form",
        ),
        (config.precision != "float32", "the fused encoder is float32"),
        (config.compile, "compile was asked for"),
        (any(image.dtype != "uint8" for image in images), "the fused encoder takes uint8 frames"),
    ]
    why_not = next((reason for holds, reason in reasons if holds), None)
    for image in images:
        why_not = why_not or encoder.why_not_covered(image.shape, config.chans)
    for_vtrace = _choose_for_vtrace(config, action, device)
    if config.kernel == "fused" and why_not and for_vtrace is None:
        raise InputError(f"kernel=fused cannot be used: {why_not}. Set kernel=auto.")
    return Kernels("torch" if why_not else "fused", why_not, for_vtrace)


def _choose_for_vtrace(config: Config, action: ActionSpec, device: torch.device) -> str | None:
    if config.objective != "vtrace":
        return None
    if config.kernel == "torch" or action.kind != "discrete":
        return "torch"
    why_not = vtrace.why_unavailable(*[torch.empty(0, dtype=torch.float32, device=device)] * 3)
    if config.kernel == "fused" and why_not:
        raise InputError(f"kernel=fused cannot be used: {why_not}. Set kernel=auto.")
    return "torch" if why_not else "fused"
