"""Building a model from a run's settings and its observation and action spaces."""

import copy
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.config import Config
from ppg_mpi.config.functions import import_function
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.mlp import MlpEncoder
from ppg_mpi.models.named import CombinedEncoder, NamedObservations
from ppg_mpi.models.phasic import PhasicValueModel, Privileged
from ppg_mpi.models.recurrent import RecurrentCore
from ppg_mpi.models.scaling import ActionScale, ObsNormalizer, ScaledImages
from ppg_mpi.models.users_modules import require_registered_weights, require_steady_acting, to_eval_mode
from ppg_mpi.ops.distributions import Categorical, DiagonalGaussian, Distribution, Mixed, MultiCategorical

# An encoder function takes the shape of one observation, or a dict with the shape of each named part. It
# returns a module that maps a batch of N observations to (N, features).
EncoderFunction = Callable[[Any], nn.Module]
IMPALA_ENCODERS = ("impala", "impala-gap", "impala-peak")
BUILT_IN_ENCODERS = (*IMPALA_ENCODERS, "mlp")


def build_model(
    config: Config,
    observation: ObservationSpec,
    action: ActionSpec,
    *,
    encoder: EncoderFunction | None = None,
    seed: int = 0,
) -> PhasicValueModel:
    """Build a new model on the CPU, in eval mode.

    Args:
        config: The run's settings.
        observation: The task's observation space.
        action: The task's action space.
        encoder: A user's encoder function, which takes the place of `config.encoder`.
        seed: The seed of the initial weights.
    """
    is_impala = encoder is None and encoder_name(config, observation) in IMPALA_ENCODERS
    for name in ("change_coef", "last_action"):
        if getattr(config, name) and not (
            observation.kind == "image" and is_impala and action.kind == "discrete"
        ):
            raise InputError(
                f"{name} needs an IMPALA encoder on one image, and Discrete actions, which this run of "
                f"{config.env_name} lacks. Set {name}=0."
            )
    actions = action.sizes[0] if config.last_action else 0
    seen, columns = config.policy_view(observation)
    make_encoder = _encoder_maker(config, seen, encoder, actions)
    privileged = None
    if columns is not None:
        for_value = _encoder_maker(config, observation, encoder)
        names = [p.name for p in seen.parts]
        is_named = observation.kind == "named"
        privileged = Privileged(
            for_value, None if is_named else torch.tensor(columns), names if is_named else None
        )
    # With model_version=1, a model neither scales its actions nor clips its normalised observations.
    scales = config.model_version > 1
    log_std = config.log_std_init
    if log_std is None:
        log_std = math.log(action.spread) if scales and action.spread else 0.0
    normalize = config.normalize_obs and observation.vector_size > 0
    # Layers draw their initial weights from the global generators, so those are seeded
    # and afterwards restored.
    with _seeded_generators(seed):
        model = PhasicValueModel(
            make_encoder,
            _distribution(action),
            config.arch,
            normalizer=ObsNormalizer(observation.vector_size, clips=scales) if normalize else None,
            make_core=None
            if config.recurrent == "none"
            else partial(RecurrentCore, config.recurrent, config.recurrent_size),
            log_std_init=log_std,
            named=NamedObservations(observation) if observation.kind == "named" else None,
            action_scale=_action_scale(action, config.model_version) if scales else None,
            privileged=privileged,
            bf16=config.precision == "bf16",
            map_channels=config.chans[-1] if config.change_coef else 0,
            last_action=config.last_action,
        )
    trained = to_eval_mode(model)
    if config.train_mode and (encoder or encoder_name(config, observation) not in BUILT_IN_ENCODERS):
        encoders = nn.ModuleList(
            one for one in (model.policy_encoder, model.value_encoder) if one is not None
        )
        own = set(encoders.modules())
        model.training_modules = [module for module in trained if module in own]
    return model


@contextmanager
def _seeded_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for the block, and restore them afterwards."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@lru_cache(maxsize=1)
def count_weights(config: Config, observation: ObservationSpec, action: ActionSpec) -> int:
    """Count the model's weights without allocating them. Return 0 for a custom encoder, of unknown size."""
    if encoder_name(config, observation) not in BUILT_IN_ENCODERS:
        return 0
    with torch.device("meta"):
        return sum(weight.numel() for weight in build_model(config, observation, action).parameters())


def encoder_name(config: Config, observation: ObservationSpec) -> str:
    """Return the name of the run's encoder, with "auto" resolved from the kind of observation."""
    if config.encoder != "auto":
        return config.encoder
    return "mlp" if observation.kind == "vector" else "impala"


@torch.no_grad()  # With gradients on, the copy of a TorchScript module's weight would not be a leaf tensor.
def frozen_copy(model: PhasicValueModel) -> PhasicValueModel:
    """Return a deep copy of the model, whose weights need no gradient."""
    # A layer may cache its last output, as torch's older spectral_norm does. `deepcopy` refuses a tensor that
    # is part of an autograd graph, so detached copies of such tensors are given to it in advance.
    attributes = (value for module in model.modules() for value in vars(module).values())
    results = {
        id(one): one.detach().clone() for one in attributes if isinstance(one, Tensor) and not one.is_leaf
    }
    return copy.deepcopy(model, results).requires_grad_(False)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the model's state dict, which later updates do not change."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _distribution(action: ActionSpec) -> Distribution:
    if action.kind == "discrete":
        return Categorical(action.sizes[0])
    choices = MultiCategorical(action.choices)
    numbers = DiagonalGaussian(action.numbers)
    if choices.size and numbers.size:
        return Mixed(choices, numbers)
    return choices if choices.size else numbers


def _action_scale(action: ActionSpec, model_version: int) -> ActionScale | None:
    centers, scales = action.centers_and_scales(model_version)
    return ActionScale(centers, scales, sum(action.choices)) if centers.any() or (scales != 1).any() else None


def _encoder_maker(
    config: Config,
    observation: ObservationSpec,
    function: EncoderFunction | None,
    actions: int = 0,
) -> Callable[[], nn.Module]:
    """Return a function without arguments that makes a new encoder for these observations.

    `function` is a user's encoder function, if there is one. `actions` is the length of the one-hot last
    action that the encoder also reads, or 0.
    """
    name = encoder_name(config, observation)
    if function is not None or name not in BUILT_IN_ENCODERS:
        return partial(
            _custom_encoder,
            function or import_function("encoder", name, ("auto", *BUILT_IN_ENCODERS)),
            observation,
            config.train_mode,
        )
    mlp = partial(MlpEncoder, hidden_sizes=config.hidden_sizes, activation=config.activation)
    for_images: Callable[..., nn.Module] = mlp
    if name != "mlp":
        if observation.kind == "vector":
            raise InputError(
                f"encoder={name} needs images, and {config.env_name} gives vectors. Set encoder=mlp."
            )
        sizes = {name: getattr(config, name) for name in ("chans", "blocks", "outsize", "stride")}
        for_images = partial(
            ImpalaEncoder,
            **sizes,
            pool=name != "impala",
            peaks=name == "impala-peak",
            actions=actions,
        )
    # An IMPALA encoder's features are unbounded, so they are standardised before an MLP or a recurrent core
    # reads them.
    standardize = name != "mlp" and (observation.kind == "named" or config.recurrent != "none")

    def make(spec: ObservationSpec) -> nn.Module:
        encoder = for_images(spec.shape)
        compress = config.model_version > 2 and spec.lacks_a_scale
        scales = config.model_version > 1 and (spec.brightest or standardize or compress)
        return ScaledImages(encoder, spec.brightest, standardize, compress) if scales else encoder

    return (
        partial(CombinedEncoder, observation, make, mlp)
        if observation.kind == "named"
        else partial(make, observation)
    )


def _custom_encoder(function: EncoderFunction, observation: ObservationSpec, train_mode: bool) -> nn.Module:
    """Make the user's encoder, and run it on two blank observations to check it and find its `outsize`."""
    given: Any = observation.shape
    batch: Any = torch.zeros(2, *given, dtype=getattr(torch, observation.dtype))
    if observation.kind == "named":
        batch = NamedObservations(observation).unpack(batch)
        given = {name: tuple(tensor.shape[1:]) for name, tensor in batch.items()}
    contract = f"The encoder function must take a shape, here {given}, and return a torch module"
    try:
        module = function(given)
        modes = {one: one.training for one in module.modules()}
        with torch.no_grad():
            shape = tuple(module.eval()(batch).shape)
    except Exception as error:
        raise InputError(f"{contract} that takes a batch of such observations: {error!r}") from error
    if len(shape) != 2 or shape[0] != 2:
        raise InputError(f"{contract} whose output is (batch, features). For a batch of 2 it was {shape}.")
    if train_mode:
        require_registered_weights(module, module)
        require_steady_acting(module, batch)
    for one, mode in modes.items():
        one.training = mode
    module.outsize = shape[1]  # type: ignore[assignment]
    return module
