"""The update on a GPU: all of a rank's workers as one batch, and its backward pass as one CUDA graph."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.machine.graphs import Tensors
from ppg_mpi.training.objectives import PPO
from ppg_mpi.training.update import AutogradUpdate, Backward

if TYPE_CHECKING:
    from ppg_mpi.training.learner import Learner


class CapturedUpdate(AutogradUpdate):
    """Replays the forward and backward passes as a CUDA graph, in runs that call no user code there.

    The optimiser's step is a second graph, because the ranks add up their gradients between the two.
    """

    def __init__(self, learner: "Learner") -> None:
        super().__init__(learner)
        model = learner.model
        averages = [one.ewma for one in learner.objectives if isinstance(one, PPO) and one.ewma is not None]
        self._reads = [tensor for one in (model, *averages) for tensor in (*one.parameters(), *one.buffers())]
        # The CUDA graph is recorded again if the trainable weights change, as when a user freezes a layer.
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]

    def _parts(self, minibatches: Iterable[Minibatch], log: bool) -> Iterator[tuple[int, int, Backward]]:
        own = list(minibatches)
        if real_steps := sum(minibatch.real_steps for minibatch in own):
            yield own[0].batch.worker, real_steps, self._backward_together(own)

    def _backward_together(self, minibatches: list[Minibatch]) -> Backward:
        learner = self._learner
        graphs = self._runtime.learning_graphs
        assert graphs is not None
        first, *others = [minibatch.gather() for minibatch in minibatches]
        tensors = first.tensors()
        if others:
            tensors = {name: torch.cat([getattr(one, name) for one in (first, *others)]) for name in tensors}
        function = partial(self._gradients, first.replace(all_real=False), list(tensors))
        name = f"the {learner.name} update"
        loss, sums, *gradients = graphs.call(
            name, function, list(tensors.values()), [*self._reads, *self._weights]
        )
        by_weight: dict[Tensor, Tensor] = {
            weight: one for weight, one in zip(self._weights, gradients, strict=True) if one is not None
        }
        totals = dict(zip(learner.logged_names, sums.clone(), strict=True))
        return Backward(loss.clone(), totals, by_weight)

    def _gradients(self, like: Batch, names: list[str], *tensors: Tensor) -> Tensors:
        """Return the loss, the logged sums as one tensor, and each weight's gradient.

        The sums are always computed, so that one graph serves the epochs that log and those that do not.
        """
        batch = like.replace(**dict(zip(names, tensors, strict=True)))
        try:
            loss, totals, _ = self._backward(batch, log=True)
            gradients = [weight.grad for weight in self._weights]
        # The gradients are cleared even if a graph's recording fails halfway, since the eager
        # call would add to them.
        finally:
            for weight in self._weights:
                weight.grad = None
        self._learner.logged_names = list(totals)
        return [loss, torch.stack(list(map(torch.as_tensor, totals.values()))), *gradients]
