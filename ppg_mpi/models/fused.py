"""A whole model on the native kernels. machine/kernels.py decides whether a run uses this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ppg_mpi.kernels.impala import EncoderWeights, ImpalaCalls
from ppg_mpi.kernels.mlp import ACTIVATIONS, MAX_DEPTH, HeadCalls, MlpCalls
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.mlp import MlpEncoder
from ppg_mpi.models.phasic import POLICY, VALUE, Inputs, Outputs, PhasicValueModel

Calls = TypeVar("Calls", bound=HeadCalls)
OUTPUTS = POLICY | VALUE  # What a fused model can compute without a gradient.
TORCH_LAYERS = (nn.Linear, nn.Conv2d, nn.ModuleList, nn.GRUCell, nn.LSTMCell)  # Our models use no others.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def users_code_in(model: nn.Module) -> str | None:
    """What a call of the model would run beside our own code and torch's layers. None if nothing."""
    if any(getattr(torch_module, f"_global{name}") for name in HOOKS):
        return "there are hooks on every layer"
    for module in model.modules():
        kind = type(module)
        is_ours = kind in TORCH_LAYERS or kind.__module__.startswith("ppg_mpi.models.")
        if not is_ours or "forward" in vars(module) or "run" in vars(module):
            return f"the model has a {kind.__name__} of your own"
        if any(vars(module)[name] for name in HOOKS):
            return "there are hooks on a layer"
    if any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in model.parameters()):
        return "there are hooks on a weight"
    return None


def outline(model: nn.Module) -> list[Any]:
    """It changes when the model's user does anything to it that a kernel must know of."""
    layers = [(id(module), vars(module).get("activation")) for module in model.modules()]
    weights = [(id(weight), weight.dtype, weight.shape, weight.stride()) for weight in model.parameters()]
    return [layers, weights, users_code_in(model), torch.is_autocast_enabled("cpu")]


def fused_form(model: PhasicValueModel, places: Mapping[Tensor, Tensor] | None = None) -> "FusedModel[Any]":
    """Raises ValueError, with the reason, if the model's layers or weights do not fit the kernels.

    Each result has scratch memory of its own. An IMPALA encoder's gradients go straight to their `places`.
    """
    kinds = {type(encoder) for encoder in (model.policy_encoder, model.value_encoder) if encoder is not None}
    if kinds == {MlpEncoder}:
        return FusedMlp(model)
    if kinds == {ImpalaEncoder}:
        return FusedImpala(model, places or {})
    raise ValueError("the heads' kernel follows only a plain MLP, or one unscaled IMPALA encoder")


class FusedModel(ABC, Generic[Calls]):
    def __init__(self, model: PhasicValueModel) -> None:
        self.model = model
        self._encoders: list[Any] = [model.policy_encoder, *filter(None, [model.value_encoder])]
        self._heads = [_linear(head) for head in (model.policy_head, model.value_head, model.aux_value_head)]
        self._calls = self._make_calls()
        self.log_scale = 0.0 if model.action_scale is None else model.action_scale.log_volume

    @abstractmethod
    def _make_calls(self) -> Calls: ...

    @property
    def calls(self) -> Calls:
        if not self._calls.is_current():  # Some optimisers replace a weight's `.data`.
            self._calls = self._make_calls()
        return self._calls

    def run(self, inputs: Inputs, wanted: Set[str]) -> Outputs:
        """Like the model's, for OUTPUTS and without gradient."""
        outputs: Any = self.calls.forward(
            inputs.obs, inputs.mask, inputs.state, "policy" in wanted, "value" in wanted
        )
        policy, value = outputs
        scale = self.model.action_scale
        return Outputs(policy if scale is None or policy is None else scale(policy), value)

    def in_own_units(self, action: Tensor) -> Tensor:
        return action if self.model.action_scale is None else self.model.action_scale.undo(action)

    def policy_in_own_units(self, policy: Tensor | None) -> Tensor | None:
        scale = self.model.action_scale
        return policy if scale is None or policy is None else (policy - scale.offset) / scale.factor

    def reached_by(self, wanted: Set[str]) -> list[Tensor]:
        """The weights that autograd would give a gradient, for a loss of these outputs."""
        model = self.model
        reached: list[Tensor] = []
        if "policy" in wanted:
            reached += [*model.policy_encoder.parameters(), *model.policy_head.parameters()]
            reached += [] if model.log_std is None else [model.log_std]
        if "value" in wanted:
            below = {"dual": model.value_encoder, "shared": model.policy_encoder}.get(model.arch)
            reached += [*model.value_head.parameters(), *(below.parameters() if below else ())]
        if "aux_value" in wanted:
            reached += model.aux_value_head.parameters()
        if "last_map" in wanted and model.change_head is not None:
            reached += model.change_head.parameters()
        return [weight for weight in dict.fromkeys(reached) if weight.requires_grad]


class FusedMlp(FusedModel[MlpCalls]):
    def _make_calls(self) -> MlpCalls:
        model = self.model
        activation = self._encoders[0].activation
        if {encoder.activation for encoder in self._encoders} != {activation} & set(ACTIVATIONS):
            raise ValueError(f"the fused MLP needs one activation, of {', '.join(ACTIVATIONS)}")
        if not 0 < len(self._encoders[0].layers) <= MAX_DEPTH:
            raise ValueError(f"the fused MLP has up to {MAX_DEPTH} layers")
        return MlpCalls(
            [list(map(_linear, encoder.layers)) for encoder in self._encoders],
            self._heads,
            model.log_std,
            None if (own := model.normalizer) is None else (own.mean, own.std, own.limit),
            activation,
            model.arch == "detach",
            model.policy_columns,
        )


class FusedImpala(FusedModel[ImpalaCalls]):
    def __init__(self, model: PhasicValueModel, places: Mapping[Tensor, Tensor]) -> None:
        self._places = places
        super().__init__(model)

    def _make_calls(self) -> ImpalaCalls:
        model = self.model
        encoders = []
        for encoder in self._encoders:
            kernel, weights = encoder.on_kernel()
            encoders.append(EncoderWeights(kernel, weights, getattr(encoder, "of_last_action", None)))
        change_head = None if model.change_head is None else _linear(model.change_head)
        detach = model.arch == "detach"
        return ImpalaCalls(encoders, self._heads, change_head, model.log_std, detach, self._places)


def _linear(layer: nn.Module) -> tuple[Tensor, Tensor]:
    if type(layer) is not nn.Linear:
        raise ValueError(f"the kernel needs a Linear layer where the model has a {type(layer).__name__}")
    return layer.weight, layer.bias
