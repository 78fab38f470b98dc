"""Running a function of tensors as a CUDA graph, which launches all of its kernels at once.

A graph replays the operators that it has recorded, on the same memory and with the same Python numbers. So
the function must read nothing from the device, and whatever changes between calls must be a tensor.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ppg_mpi.errors import SharedError

Tensors = Sequence[Any]  # Each entry is a tensor, or None.
WARM_UP_CALLS = 3  # cuDNN chooses its algorithms, and the libraries allocate their workspaces.
# A graph runs the same kernels as the eager call. But some of those add in a varying order, and in bf16 or
# TF32 a last bit is large. This is a share of a result's norm, or of the norm of a tensor's change.
TOLERANCE = 0.02
# A process may record only one graph at a time, and no thread may wait for the whole device meanwhile.
_first_calls = threading.Lock()


class Recorder(Protocol):
    def warm_up(self, function: Callable[[], Tensors]) -> Tensors:
        """Call it eagerly."""

    def record(self, function: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
        """A function that replays it, and the tensors into which a replay writes its results."""


class CudaRecorder:
    """Its graphs share their memory, so a replay may overwrite the results of any other."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        # The next graph shares this one's pool. A pool ends with its last graph, so a handle would not do.
        self._latest: torch.cuda.CUDAGraph | None = None

    def warm_up(self, function: Callable[[], Tensors]) -> Tensors:
        # On the stream that will be recorded, since cuBLAS keeps a workspace for each stream.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            results = function()
        torch.cuda.synchronize()
        return results

    def record(self, function: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
        graph = torch.cuda.CUDAGraph()
        # A failed recording may leave its pool marked as in use, so the one after it gets a new pool.
        latest = self._latest
        self._latest = None
        pool = None if latest is None else latest.pool()
        # The outer block restores the current stream, which a failed capture would leave changed.
        with (
            _without_collecting_garbage(),
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            results = function()
        self._latest = graph
        return graph.replay, results


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder() if device.type == "cuda" else None


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """The garbage may hold an earlier trainer's graphs, and freeing one would spoil a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
        if graph is not None and graph.addresses == addresses:
            _copy(graph.inputs, inputs)
            graph.replay()
            return graph.results

        before = _clones(changes)
        try:
            with _first_calls:
                outcome = self._checked_graph(function, inputs, changes, before, addresses)
        except BaseException:  # A signal abandons the work, and must find it undone.
            _copy(changes, before)
            raise
        if isinstance(outcome, _Graph):
            self._graphs[key] = outcome
            return outcome.results
        _copy(changes, before)
        self._given_up.add(name)
        message = f"The CUDA graph of {name} {outcome}. The run goes on without it, more slowly."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return function(*inputs)

    def _checked_graph(
        self,
        function: Callable[..., Tensors],
        inputs: Tensors,
        changes: Sequence[Tensor],
        before: Tensors,
        addresses: list[int],
    ) -> _Graph | str:
        """A graph that has been replayed once, on these inputs; or what is wrong with it."""

        def effects(results: Tensors) -> Tensors:
            # A step is small beside its weight, so a wrong step shows only in the difference.
            return _clones(results) + [new.detach() - old for new, old in zip(changes, before, strict=True)]

        own_inputs = _clones(inputs)
        for _ in range(WARM_UP_CALLS):
            _copy(changes, before)
            results = self._recorder.warm_up(lambda: function(*own_inputs))
        expected = effects(results)
        # It is recorded on other inputs, so that a result which the replay does not compute comes out wrong.
        _copy(own_inputs, [one if one is None else torch.zeros_like(one) for one in inputs])
        try:
            replay, results = self._recorder.record(lambda: function(*own_inputs))
            _copy(own_inputs, inputs)
            _copy(changes, before)
            replay()
        except SharedError:  # The run's own, such as the timeout.
            raise
        except RuntimeError as error:
            return f"could not be recorded ({str(error).strip():.200})"
        if not _agree(effects(results), expected):
            return "differs from the eager call"
        return _Graph(replay, own_inputs, results, addresses)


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
