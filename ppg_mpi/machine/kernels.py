"""The one place where a run's kernels are chosen: native code where it can run, and otherwise plain torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ppg_mpi.config import Config
from ppg_mpi.envs import ObservationSpec
from ppg_mpi.errors import InputError
from ppg_mpi.kernels import gpu_encoder, library, vtrace
from ppg_mpi.machine.encoder_check import why_the_kernels_fail
from ppg_mpi.models.build import BUILT_IN_ENCODERS, IMPALA_ENCODERS, encoder_name
from ppg_mpi.models.fused import fused_form, users_code_in
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.models.recurrent import RecurrentCore
from ppg_mpi.ops.distributions import Categorical, DiagonalGaussian

# An MLP with more weights than MOST_MLP_WEIGHTS runs on torch, whose faster matrix products then
# outweigh its overhead.
MOST_MLP_WEIGHTS = 2**20


@dataclass(frozen=True)
class Choice:
    """Whether one piece of work runs in a fused kernel, and if not, why not."""

    why_not_fused: str | None

    @property
    def fused(self) -> bool:
        return self.why_not_fused is None

    @property
    def kernel(self) -> str:
        return "fused" if self.fused else "torch"

    def describe(self, plain: str = "torch") -> str:
        """Return "fused", or else the name `plain` followed by the reason, for the run's summary."""
        return "fused" if self.fused else f"{plain} ({self.why_not_fused})"


@dataclass(frozen=True)
class Kernels:
    """The choice of kernel for each piece of work. A field is None if the run has no such work."""

    # `encoder` is the choice for the IMPALA encoder, or for an MLP, whose kernel covers the whole model.
    encoder: Choice
    gpu_encoder: Choice | None  # `gpu_encoder` is the choice for the IMPALA encoder's stacks on a GPU.
    optimizer: Choice  # `optimizer` is the choice for the step of Adam or SOAP.
    change_targets: Choice
    # `acting` is the choice for the whole model, heads included, in every pass without gradients.
    acting: Choice
    policy_update: Choice  # `policy_update` chooses between training/fused_update.py and autograd.
    aux_update: Choice | None
    recurrent: Choice | None
    vtrace: Choice | None
    # Each `why_..._eager` field says why that work does not run as a CUDA graph, or is None if it does.
    why_acting_is_eager: str | None
    why_updates_are_eager: str | None

    @property
    def captured_acting(self) -> bool:
        return self.why_acting_is_eager is None

    @property
    def captured_updates(self) -> bool:
        return self.why_updates_are_eager is None


def choose_kernels(
    config: Config,
    model: PhasicValueModel,
    observation: ObservationSpec,
    extension_changes_updates: bool,
    began_with: Mapping[str, Any],
    can_capture: bool,
) -> Kernels:
    """Choose the kernel for each piece of work, and record the first reason against each fused kernel.

    Args:
        config: The run's settings.
        model: The model that is trained, on its device.
        observation: The task's observation space.
        extension_changes_updates: Whether an extension overrides `loss` or `augment`.
        began_with: The kernels that a resumed run's checkpoint records. A run that began on torch stays on
            torch, because a fused kernel rounds differently.
        can_capture: Whether the device supports CUDA graphs.

    Raises:
        InputError: `kernel=fused` was asked for, but the fused kernel cannot run.
    """
    device = next(model.parameters()).device
    name = encoder_name(config, observation)

    def asked_for(key: str) -> str | None:
        return _first(
            (config.kernel == "torch", "kernel=torch was asked for"),
            (config.kernel == "auto" and began_with.get(key) == "torch", "the run began on torch"),
        )

    # Each `against_` variable holds the first reason why a fused kernel cannot be used, or None.
    against_c = _first((device.type != "cpu", "the fused kernels are for CPUs")) or library.why_unavailable()
    for_the_extension = _first((extension_changes_updates, "an extension's loss or augment runs on torch"))
    against_encoder = (
        asked_for("kernel")
        or against_c
        or _first(
            (name not in BUILT_IN_ENCODERS, "a custom encoder has no fused form"),
            (config.precision == "bf16", "the fused kernels are float32"),
            (config.compile, "compile was asked for"),
            (torch.is_autocast_enabled("cpu"), "the fused kernels are float32, but autocast is on"),
        )
    )
    if against_encoder is None:
        # `instruction_set` raises for a bad PPG_MPI_ISA variable, which should stop a run
        # before its first step.
        library.instruction_set()
    # An MLP's C kernel runs the whole model, so any obstacle in the model rules the kernel out.
    if name == "mlp":
        against_encoder = (
            against_encoder
            or _why_not_mlp(config, model, observation)
            or for_the_extension
            or _why_not_whole(model)
        )
        against_acting = against_encoder
    else:
        against_encoder = against_encoder or _why_not_impala(model, observation)
        against_acting = against_encoder or _why_not_whole(model)

    is_discrete = type(model.distribution) is Categorical
    against_updates = against_acting or for_the_extension
    against_policy_update = against_updates or _first(
        (config.objective != "ppo", "the fused update has only PPO's loss")
    )
    against_aux_update = against_updates or _first(
        (not is_discrete, "the fused auxiliary loss takes Discrete actions")
    )
    cores = [module for module in model.modules() if isinstance(module, RecurrentCore)]
    against_recurrent = (
        asked_for("recurrent_kernel") or against_c or next(filter(None, map(users_code_in, cores)), None)
    )
    vtrace_choice = None
    if config.objective == "vtrace":
        cannot_run = None
        # On a GPU, `why_unavailable` compiles the V-trace kernel, so it is called only if that may be used.
        if is_discrete and config.kernel != "torch":
            cannot_run = vtrace.why_unavailable(*[torch.empty(0, dtype=torch.float32, device=device)] * 3)
        _require_if_asked_for(config, cannot_run)
        continuous = _first((not is_discrete, "the fused V-trace takes Discrete actions"))
        vtrace_choice = Choice(asked_for("vtrace_kernel") or continuous or cannot_run)
    gpu_choice = None
    if device.type == "cuda" and name in IMPALA_ENCODERS:
        gpu_choice = Choice(asked_for("kernel") or _why_not_triton(config, model, observation, device))
    if not (vtrace_choice and vtrace_choice.fused):
        _require_if_asked_for(config, gpu_choice.why_not_fused if gpu_choice else against_encoder)

    # A CUDA graph replays only GPU operations, so it would skip whatever a user's code does in Python.
    eager_acting = (
        _first((not can_capture, "only a GPU has graphs"), (config.compile, "compile was asked for"))
        or users_code_in(model)
        or _first((name not in BUILT_IN_ENCODERS, "the encoder is your own"))
    )
    eager_updates = eager_acting or _first(
        (extension_changes_updates, "they call an extension's loss or augment"),
        (config.objective == "vtrace" and config.horizon_growth > 1, "V-trace's horizon changes"),
    )

    return Kernels(
        encoder=Choice(against_encoder),
        gpu_encoder=gpu_choice,
        # The optimiser and the pixel-change targets use C kernels only if the encoder does, so that a run on
        # torch rounds exactly as torch does.
        optimizer=Choice(against_encoder),
        change_targets=Choice(against_encoder),
        acting=Choice(against_acting),
        policy_update=Choice(against_policy_update),
        aux_update=Choice(against_aux_update) if config.has_aux_phase else None,
        recurrent=Choice(against_recurrent) if model.recurrent_size else None,
        vtrace=vtrace_choice,
        why_acting_is_eager=eager_acting,
        why_updates_are_eager=eager_updates,
    )


def _first(*reasons: tuple[object, str]) -> str | None:
    """Take (condition, reason) pairs, and return the reason of the first condition that holds, or None."""
    return next((reason for holds, reason in reasons if holds), None)


def _require_if_asked_for(config: Config, why_not: str | None) -> None:
    if config.kernel == "fused" and why_not:
        raise InputError(f"kernel=fused cannot be used: {why_not}. Set kernel=auto.")


def _why_not_frames(observation: ObservationSpec) -> str | None:
    images = [part.image for part in observation.parts if part.image] or [observation]
    return _first((any(image.dtype != "uint8" for image in images), "the fused encoder takes uint8 frames"))


def _why_not_triton(
    config: Config, model: PhasicValueModel, observation: ObservationSpec, device: torch.device
) -> str | None:
    encoders = [module for module in model.modules() if isinstance(module, ImpalaEncoder)]
    most = gpu_encoder.MOST_CHANNELS
    return (
        users_code_in(model)
        or _why_not_frames(observation)
        or _first(
            (config.kernel == "auto", "kernel=fused asks for Triton kernels, whose speed is unmeasured"),
            (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0), "the GPU has no TF32"),
            (config.compile, "compile was asked for"),
            # An extension may take second derivatives, or run encoders of its own that nobody has checked.
            (config.extension, "the run has an extension"),
            (max(config.chans) > most, f"a stack has more than {most} channels"),
            (not all(encoder.has_its_own_stacks() for encoder in encoders), "a layer has been replaced"),
            (any(one.dtype != torch.float32 for one in model.parameters()), "a weight is not float32"),
        )
        or next(filter(None, (why_the_kernels_fail(one, config.precision) for one in encoders)), None)
    )


def _why_not_impala(model: PhasicValueModel, observation: ObservationSpec) -> str | None:
    if reason := _why_not_frames(observation):
        return reason
    try:
        for module in model.modules():
            if isinstance(module, ImpalaEncoder):
                kernel, weights = module.on_kernel()
                kernel.checked(weights)
    except ValueError as reason:
        return str(reason)
    return None


def _why_not_mlp(config: Config, model: PhasicValueModel, observation: ObservationSpec) -> str | None:
    weights = sum(weight.numel() for weight in model.policy_encoder.parameters() if weight.ndim > 1)
    return _first(
        (observation.kind != "vector", "the fused MLP takes no images"),
        ((config.threads or 1) > 1, "the fused MLP uses one thread"),
        (weights > MOST_MLP_WEIGHTS, "the MLP is large"),
    )


def _why_not_whole(model: PhasicValueModel) -> str | None:
    """Return why the C kernels cannot run the whole model, from the observations to the heads, or None."""
    has_kernel = type(model.distribution) in (Categorical, DiagonalGaussian)
    reason = users_code_in(model) or _first(
        (model.recurrent_size, "the fused model does not support recurrent policies"),
        (not has_kernel, "the fused model takes Discrete and Box actions"),
    )
    if reason:
        return reason
    try:
        fused_form(model)
    except ValueError as misfit:
        return str(misfit)
    return None
