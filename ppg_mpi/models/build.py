"""From settings and spaces to a model."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ppg_mpi.config import Config
from ppg_mpi.config.functions import import_function
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.mlp import MlpEncoder, ObsNormalizer
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.ops.distributions import Categorical, DiagonalGaussian, Distribution, MultiCategorical

# Takes the shape of one observation; the module maps a batch of them to (N, features).
EncoderFunction = Callable[[tuple[int, ...]], nn.Module]
IMPALA_ENCODERS: dict[str, bool | str] = {
    "impala": False,
    "impala-gap": True,
    "impala-max": "max",
}  # their `pool`
BUILT_IN_ENCODERS = (*IMPALA_ENCODERS, "mlp")


def build_model(
    config: Config,
    observation: ObservationSpec,
    action: ActionSpec,
    *,
    encoder: EncoderFunction | None = None,
    kernel: str = "auto",
    seed: int = 0,
) -> PhasicValueModel:
    """A new model on the CPU. `encoder` takes the place of `config.encoder`."""
    make_encoder = _encoder_maker(config, observation, encoder, kernel)
    normalize = config.normalize_obs and observation.kind == "vector"
    # Layers initialise themselves from the global generator, which belongs to the caller.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = PhasicValueModel(
            make_encoder,
            _distribution(action),
            config.arch,
            normalizer=ObsNormalizer(observation.shape[0]) if normalize else None,
            bf16=config.precision == "bf16",
        )
    # In training mode, a batch-norm layer would make a step's output depend on its micro-batch and its rank.
    return model.eval()


def encoder_name(config: Config, observation: ObservationSpec) -> str:
    if config.encoder != "auto":
        return config.encoder
    return "impala" if observation.kind == "image" else "mlp"


def frozen_copy(model: PhasicValueModel) -> PhasicValueModel:
    return copy.deepcopy(model).requires_grad_(False)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """A state dict that later updates leave alone."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _distribution(action: ActionSpec) -> Distribution:
    if action.kind == "discrete":
        return Categorical(action.sizes[0])
    return DiagonalGaussian(action.sizes[0]) if action.kind == "box" else MultiCategorical(action.sizes)


def _encoder_maker(
    config: Config, observation: ObservationSpec, function: EncoderFunction | None, kernel: str
) -> Callable[[], nn.Module]:
    name = encoder_name(config, observation)
    if function is not None or name not in BUILT_IN_ENCODERS:
        return partial(
            _custom_encoder,
            function or import_function("encoder", name, ("auto", *BUILT_IN_ENCODERS)),
            observation,
        )
    if name == "mlp":
        return partial(MlpEncoder, observation.shape, config.hidden_sizes)
    if observation.kind != "image":
        raise InputError(
            f"encoder={name} needs images, and {config.env_name} gives vectors. Set encoder=mlp."
        )
    return partial(
        ImpalaEncoder,
        observation.shape,
        config.chans,
        config.outsize,
        pool=IMPALA_ENCODERS[name],
        stride=config.stride,
        kernel=kernel,
    )


def _custom_encoder(function: EncoderFunction, observation: ObservationSpec) -> nn.Module:
    """The user's module, tried on two blank observations to learn its `outsize`."""
    contract = f"The encoder function must take a shape, here {observation.shape}, and return a torch module"
    batch = torch.zeros(2, *observation.shape, dtype=getattr(torch, observation.dtype))
    try:
        module = function(observation.shape)
        with torch.no_grad():
            shape = tuple(module.eval()(batch).shape)
    except Exception as error:
        raise InputError(f"{contract} that takes a {observation.dtype} batch of them: {error!r}") from error
    if len(shape) != 2 or shape[0] != 2:
        raise InputError(f"{contract} whose output is (batch, features). For a batch of 2 it was {shape}.")
    module.outsize = shape[1]  # type: ignore[assignment]
    return module
