"""Running a whole model in the native C kernels. machine/kernels.py decides whether a run does so."""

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
OUTPUTS = POLICY | VALUE  # A fused model can compute only the policy and the value for inference.
# TORCH_LAYERS lists every type of torch layer that the built-in models use.
TORCH_LAYERS = (nn.Linear, nn.Conv2d, nn.ModuleList, nn.GRUCell, nn.LSTMCell)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def users_code_in(model: nn.Module) -> str | None:
    """Describe any user code, such as a hook or a custom layer, that a call of the model would run.

    Return None if the model consists only of this package's modules and torch's standard layers.
    """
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


def fingerprint(model: nn.Module) -> list[Any]:
    """Return a summary of the model that changes whenever the kernels need to be chosen again.

    The summary covers the layers, the weights' types and layouts, any hooks, and autocast.
    """
    layers = [(id(module), vars(module).get("activation")) for module in model.modules()]
    weights = [(id(weight), weight.dtype, weight.shape, weight.stride()) for weight in model.parameters()]
    return [layers, weights, users_code_in(model), torch.is_autocast_enabled("cpu")]


def fused_form(model: PhasicValueModel, places: Mapping[Tensor, Tensor] | None = None) -> "FusedModel[Any]":
    """Return an object that runs the model in the native kernels, with scratch memory of its own.

    Args:
        model: The model, whose weights the result reads in place.
        places: For each weight, the tensor into which an IMPALA encoder writes that weight's gradient.

    Raises:
        ValueError: The model's layers or weights do not fit the kernels. The message gives the reason.
    """
    kinds = {type(encoder) for encoder in (model.policy_encoder, model.value_encoder) if encoder is not None}
    if kinds == {MlpEncoder}:
        return FusedMlp(model)
    if kinds == {ImpalaEncoder}:
        return FusedImpala(model, places or {})
    raise ValueError("the fused model needs a plain MLP, or an IMPALA encoder on one unscaled image")


class FusedModel(ABC, Generic[Calls]):
    """The native form of a PhasicValueModel, which shares that model's weights."""

    def __init__(self, model: PhasicValueModel) -> None:
        self.model = model
        self._encoders: list[Any] = [model.policy_encoder, *filter(None, [model.value_encoder])]
        self._heads = [_linear(head) for head in (model.policy_head, model.value_head, model.aux_value_head)]
        self._calls = self._make_calls()
        self.log_scale = 0.0 if model.action_scale is None else model.action_scale.log_volume

    @abstractmethod
    def _make_calls(self) -> Calls:
        """Bind the kernel to the model's current weight tensors."""

    @property
    def calls(self) -> Calls:
        """The kernel's entry points, bound to the model's current weight tensors."""
        # The C calls are rebuilt if an optimiser has replaced a weight's `.data`, whose
        # old address they hold.
        if not self._calls.is_current():
            self._calls = self._make_calls()
        return self._calls

    def run(self, inputs: Inputs, wanted: Set[str]) -> Outputs:
        """Compute the policy, the value or both, as `PhasicValueModel.run` does, but without gradients."""
        outputs: Any = self.calls.forward(
            inputs.obs, inputs.mask, inputs.state, "policy" in wanted, "value" in wanted
        )
        policy, value = outputs
        scale = self.model.action_scale
        return Outputs(policy if scale is None or policy is None else scale(policy), value)

    def in_network_units(self, action: Tensor) -> Tensor:
        """Convert actions from the environment's units to the network's, in which the kernel computes."""
        return action if self.model.action_scale is None else self.model.action_scale.undo(action)

    def policy_in_network_units(self, policy: Tensor | None) -> Tensor | None:
        """Convert a policy's output from the environment's action units to the network's."""
        scale = self.model.action_scale
        return policy if scale is None or policy is None else (policy - scale.offset) / scale.factor

    def reached_by(self, wanted: Set[str]) -> list[Tensor]:
        """Return the weights to which autograd would give a gradient, for a loss on the `wanted` outputs."""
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
    """The native form of a model with MLP encoders."""

    def _make_calls(self) -> MlpCalls:
        model = self.model
        activation = self._encoders[0].activation
        if activation not in ACTIVATIONS or any(one.activation != activation for one in self._encoders):
            raise ValueError(
                f"the fused MLP needs one activation in all encoders, out of {', '.join(ACTIVATIONS)}"
            )
        if not 0 < len(self._encoders[0].layers) <= MAX_DEPTH:
            raise ValueError(f"the fused MLP supports from 1 to {MAX_DEPTH} layers")
        normalizer = model.normalizer
        return MlpCalls(
            [list(map(_linear, encoder.layers)) for encoder in self._encoders],
            self._heads,
            model.log_std,
            None if normalizer is None else (normalizer.mean, normalizer.std, normalizer.limit),
            activation,
            model.arch == "detach",
            model.policy_columns,
        )


class FusedImpala(FusedModel[ImpalaCalls]):
    """The native form of a model with IMPALA encoders."""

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
        raise ValueError(
            f"the fused kernel needs a Linear layer where the model has a {type(layer).__name__}"
        )
    return layer.weight, layer.bias
