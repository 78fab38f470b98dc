"""The gradient of a whole IMPALA model without autograd: the encoders' kernel, and then that of the heads."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from ppg_mpi.kernels.encoder import FusedEncoder
from ppg_mpi.kernels.encoder_calls import Tensors
from ppg_mpi.kernels.mlp import WITH_POLICY, WITH_VALUE, HeadCalls, Linear, LossSettings, Rollout, Sums


class ImpalaCalls(HeadCalls):
    def __init__(
        self,
        encoders: Sequence[tuple[FusedEncoder, Sequence[Tensor]]],  # each with its weights
        heads: Sequence[Linear],
        log_std: Tensor | None,
        detach: bool,
        places: Mapping[Tensor, Tensor],  # where the gradients of some weights should go
    ) -> None:
        super().__init__(heads, log_std, len(encoders) == 2, detach)
        self._encoders = []
        for encoder, weights in encoders:
            checked = encoder.checked(weights)
            if len(weights[-1]) != self._features:
                raise ValueError("the heads do not fit the encoder")
            for weight in weights:
                self._address(weight, *weight.shape)
                self._gradient(weight, places.get(weight))
            is_frozen = not any(weight.requires_grad for weight in weights)
            gradients = None if is_frozen else Tensors([self.gradients[weight] for weight in weights])
            self._encoders.append((encoder, checked, gradients))
        self._make_scratch()

    def backward(self, rollout: Rollout, steps: Tensor, settings: LossSettings, losses: int) -> Sums:
        frames, model, passes = rollout.obs.flatten(0, 1).index_select(0, steps.flatten()), self._model, []
        for side, (encoder, weights, gradients) in enumerate(self._encoders):
            with_policy, with_value = (
                losses & WITH_POLICY and not side,
                losses & WITH_VALUE and side == model.dual,
            )
            wanted = gradients if with_policy or (with_value and not model.detach) else None
            if with_policy or with_value:
                trace = encoder.forward(frames, weights, differentiable=wanted is not None)
                model.features[side] = trace.features.data_ptr()
                passes.append((encoder, weights, trace, wanted))  # C reads its features, so it must live.
        sums = super().backward(rollout, steps, settings, losses)
        for encoder, weights, trace, wanted in reversed(passes):  # The last is still in the cache.
            if wanted:
                encoder.backward(trace, weights, trace.features, wanted)
        return sums
