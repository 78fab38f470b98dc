"""Running a function of tensors as a CUDA graph, which launches all of its kernels at once.

A graph replays the operators that it has recorded, on the same memory and with the same Python numbers. So
the function must read nothing from the device, and whatever changes between calls must be a tensor.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Tensors = Sequence[Any]  # Each entry is a tensor, or None.
WARM_UP_CALLS = 3  # cuDNN chooses its algorithms, and the libraries allocate their workspaces.
# A graph runs the same kernels as the eager call. But some of those add in a varying order, and in bf16 or
# TF32 a last bit is large. This is a share of a tensor's norm.
TOLERANCE = 0.02


class Recorder(Protocol):
    def warm_up(self, function: Callable[[], Tensors]) -> Tensors:
        """Call it eagerly."""

    def record(self, function: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
        """A function that replays it, and the tensors into which a replay writes its results."""


class CudaRecorder:
    """Its graphs share their memory, so a replay may overwrite the results of any other."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], Tensors]) -> Tensors:
        # On the stream that will be recorded, since cuBLAS keeps a workspace for each stream.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            results = function()
        torch.cuda.synchronize()
        return results

    def record(self, function: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the current stream, which a failed capture would leave changed.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            results = function()
        return graph.replay, results


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder() if device.type == "cuda" else None


@dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: Tensors
    results: Tensors
    addresses: list[int]  # Of the other tensors that it uses.


class Graphs:
    """The graphs of some functions that never run at the same time. There is one for each shape of input."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._graphs: dict[Hashable, _Graph] = {}
        self._given_up: set[str] = set()

    def call(
        self,
        name: str,
        function: Callable[..., Tensors],
        inputs: Tensors = (),
        reads: Sequence[Tensor] = (),
        changes: Sequence[Tensor] = (),
    ) -> Tensors:
        """`function(*inputs)`. The next call of any function may overwrite the results.

        The first call with inputs of a shape records a graph, and compares it with an eager call. If that
        fails, the function runs eagerly from then on, and a warning says so.

        Args:
            name: what the function does. Functions of one name must be interchangeable.
            inputs: tensors that are copied into the graph's own memory.
            reads: other tensors that it reads. It is recorded anew when one of them has moved.
            changes: the same for those that it changes in place.
        """
        if name in self._given_up:
            return function(*inputs)
        key = name, *(one if one is None else (one.shape, one.dtype) for one in inputs)
        addresses = [tensor.data_ptr() for tensor in (*reads, *changes)]
        graph = self._graphs.get(key)
        if graph is None or graph.addresses != addresses:
            return self._first_call(name, key, function, inputs, changes, addresses)
        _copy(graph.inputs, inputs)
        graph.replay()
        return graph.results

    def _first_call(
        self,
        name: str,
        key: Hashable,
        function: Callable[..., Tensors],
        inputs: Tensors,
        changes: Sequence[Tensor],
        addresses: list[int],
    ) -> Tensors:
        own_inputs = _clones(inputs)
        before = _clones(changes)
        try:
            for _ in range(WARM_UP_CALLS):
                _copy(changes, before)
                results = self._recorder.warm_up(lambda: function(*own_inputs))
            expected = _clones([*results, *changes])
            try:
                replay, results = self._recorder.record(lambda: function(*own_inputs))
                _copy(changes, before)
                replay()
                problem = None if _agree([*results, *changes], expected) else "differs from the eager call"
            except RuntimeError as error:
                problem = f"could not be recorded ({str(error).strip():.200})"
        except BaseException:  # A signal abandons the work, and must find it undone.
            _copy(changes, before)
            raise
        if problem is None:
            self._graphs[key] = _Graph(replay, own_inputs, results, addresses)
            return results
        self._given_up.add(name)
        message = f"The CUDA graph of {name} {problem}. The run goes on without it, more slowly."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        _copy(changes, before)
        return function(*inputs)


def _clones(tensors: Tensors) -> list[Any]:
    return [None if tensor is None else tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def _copy(targets: Tensors, sources: Tensors) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target is not None:
            target.copy_(source)


@torch.no_grad()
def _agree(found: Tensors, expected: Tensors) -> bool:
    for ours, theirs in zip(found, expected, strict=True):
        if ours is None or theirs is None:
            if ours is not theirs:
                return False
            continue
        # NaN is the data's fault, and is reported elsewhere. An illegal action's logit would swamp the norm.
        ours, theirs = (one.double().nan_to_num().clamp(-1e6, 1e6) for one in (ours, theirs))
        is_large = theirs.abs() >= 1e6
        if (ours - theirs).norm() > TOLERANCE * theirs.masked_fill(is_large, 0).norm() + 1e-9:
            return False
    return True
