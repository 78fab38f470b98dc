"""A model on the native kernels, for as long as it is the plain model that they compute."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ppg_mpi.kernels.impala import ImpalaCalls
from ppg_mpi.kernels.mlp import ACTIVATIONS, MAX_DEPTH, HeadCalls, MlpCalls
from ppg_mpi.models import impala
from ppg_mpi.models.mlp import MlpEncoder
from ppg_mpi.models.phasic import POLICY, VALUE, Inputs, Outputs, PhasicValueModel
from ppg_mpi.models.scaling import ActionScale, ObsNormalizer
from ppg_mpi.ops.distributions import Categorical, DiagonalGaussian

Calls = TypeVar("Calls", bound=HeadCalls)
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
OUTPUTS = POLICY | VALUE


class FusedModel(ABC, Generic[Calls]):
    """Raises ValueError, with the reason, for a model that the kernel would not compute as torch does."""

    def __init__(self, model: PhasicValueModel, encoder_kinds: Set[type]) -> None:
        self.model = model
        _require_plain(model, {PhasicValueModel, ActionScale, nn.Linear, *encoder_kinds})
        self._encoders: list[Any] = [model.policy_encoder, *filter(None, [model.value_encoder])]
        self._heads = [
            (h.weight, h.bias) for h in (model.policy_head, model.value_head, model.aux_value_head)
        ]
        self._calls = self._make_calls()
        self.log_scale = 0.0 if model.action_scale is None else model.action_scale.log_volume

    @abstractmethod
    def _make_calls(self) -> Calls: ...

    @abstractmethod
    def run(self, inputs: Inputs, wanted: Set[str]) -> Outputs:
        """Like the model's, for OUTPUTS and without gradient."""

    @abstractmethod
    def like(self, model: PhasicValueModel) -> "FusedModel[Calls]":
        """The same for a copy of the model, which is only run."""

    @property
    def calls(self) -> Calls:
        if not self._calls.is_current():  # Some optimisers replace a weight's `.data`.
            self._calls = self._make_calls()
        return self._calls

    def in_own_units(self, action: Tensor) -> Tensor:
        return action if self.model.action_scale is None else self.model.action_scale.undo(action)

    def policy_in_own_units(self, policy: Tensor | None) -> Tensor | None:
        scale = self.model.action_scale
        return policy if scale is None or policy is None else (policy - scale.offset) / scale.factor

    def reached_by(self, wanted: Set[str]) -> list[Tensor]:
        """The weights that autograd would give a gradient, for a loss of these outputs."""
        model, reached = self.model, []
        if "policy" in wanted:
            reached += [*model.policy_encoder.parameters(), *model.policy_head.parameters()]
            reached += [] if model.log_std is None else [model.log_std]
        if "value" in wanted:
            below = {"dual": model.value_encoder, "shared": model.policy_encoder}.get(model.arch)
            reached += [*model.value_head.parameters(), *(below.parameters() if below else ())]
        reached += model.aux_value_head.parameters() if "aux_value" in wanted else ()
        return [weight for weight in dict.fromkeys(reached) if weight.requires_grad]


class FusedMlp(FusedModel[MlpCalls]):
    def __init__(self, model: PhasicValueModel) -> None:
        super().__init__(model, {MlpEncoder, ObsNormalizer, nn.ModuleList})

    def _make_calls(self) -> MlpCalls:
        model, activation = self.model, self._encoders[0].activation
        if {encoder.activation for encoder in self._encoders} != {activation} & set(ACTIVATIONS):
            raise ValueError(f"it has no {activation}")
        if not 0 < len(self._encoders[0].layers) <= MAX_DEPTH:
            raise ValueError(f"it has up to {MAX_DEPTH} layers")
        return MlpCalls(
            [[(layer.weight, layer.bias) for layer in encoder.layers] for encoder in self._encoders],
            self._heads,
            model.log_std,
            None if (own := model.normalizer) is None else (own.mean, own.std, own.limit),
            activation,
            model.arch == "detach",
            model.policy_columns,
        )

    def run(self, inputs: Inputs, wanted: Set[str]) -> Outputs:
        policy, value = self.calls.forward(inputs.obs, inputs.mask, "policy" in wanted, "value" in wanted)
        scale = self.model.action_scale
        return Outputs(policy if scale is None or policy is None else scale(policy), value)

    def like(self, model: PhasicValueModel) -> "FusedMlp":
        return FusedMlp(model)


class FusedImpala(FusedModel[ImpalaCalls]):
    def __init__(self, model: PhasicValueModel, places: Mapping[Tensor, Tensor]) -> None:
        """The gradients of the encoders' weights go straight to their `places`."""
        self._places = places
        super().__init__(model, impala.MODULES)

    def _make_calls(self) -> ImpalaCalls:
        model = self.model
        if model.named or any(getattr(one, "kernel", "torch") == "torch" for one in self._encoders):
            raise ValueError("it takes one image, and fused encoders")
        encoders = [encoder.on_kernel() for encoder in self._encoders]
        return ImpalaCalls(encoders, self._heads, model.log_std, model.arch == "detach", self._places)

    @torch.no_grad()
    def run(self, inputs: Inputs, wanted: Set[str]) -> Outputs:
        return self.model.run(inputs, wanted)

    def like(self, model: PhasicValueModel) -> "FusedImpala":
        return FusedImpala(model, {})


def _require_plain(model: PhasicValueModel, kinds: Set[type]) -> None:
    if type(model.distribution) not in (Categorical, DiagonalGaussian):
        raise ValueError("it takes Discrete and Box actions")
    if model.state_size:
        raise ValueError("it has no memory")
    for module in model.modules():
        if type(module) not in kinds or "forward" in vars(module) or "run" in vars(module):
            raise ValueError(f"the model has a {type(module).__name__} of your own")
        if any(getattr(module, f"_{name}") or getattr(torch_module, f"_global_{name}") for name in _HOOKS):
            raise ValueError("it would skip the hooks on a layer")
    if any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in model.parameters()):
        raise ValueError("it would skip the hooks on a weight")
    if torch.is_autocast_enabled("cpu"):
        raise ValueError("it computes in float32, but autocast is on")
