"""Running a function of tensors as a CUDA graph, which launches all of its kernels at once.

A graph replays the operators that it has recorded, on the same memory and with the same Python numbers. So
the function must not copy values from the GPU to the CPU, and all that changes between calls must be tensors.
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

Tensors = Sequence[Any]  # Each entry of a Tensors sequence is a tensor or None.
# A function runs eagerly WARM_UP_CALLS times before its CUDA graph is recorded, so that cuDNN chooses its
# algorithms and the libraries allocate their workspaces.
WARM_UP_CALLS = 3
# TOLERANCE is how far a CUDA graph's results may differ from an eager call's, relative to their norm. Some
# kernels add in a varying order, and rounding errors are large in bf16 and TF32.
TOLERANCE = 0.02
# `_first_calls` lets one thread at a time record a CUDA graph. A process may record only one at once, and no
# other thread may synchronise the device meanwhile.
_first_calls = threading.Lock()


class Recorder(Protocol):
    """Records functions as graphs. Tests replace the CUDA implementation with an imitation on the CPU."""

    def warm_up(self, function: Callable[[], Tensors]) -> Tensors:
        """Call the function eagerly, in preparation for recording it."""

    def record(self, function: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
        """Record the function. Return a function that replays it, and the tensors that a replay fills."""


class CudaRecorder:
    """Records CUDA graphs that share one memory pool, so a replay may overwrite any other graph's results."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        # Each CUDA graph shares the memory pool of the one before. `_latest` keeps that graph and not only
        # the pool's handle, because a pool is freed with its last graph.
        self._latest: torch.cuda.CUDAGraph | None = None

    def warm_up(self, function: Callable[[], Tensors]) -> Tensors:
        # The warm-up calls run on the CUDA stream that will be recorded, since cuBLAS has a
        # workspace for each stream.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            results = function()
        torch.cuda.synchronize()
        return results

    def record(self, function: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
        graph = torch.cuda.CUDAGraph()
        # `_latest` is cleared while recording: a failed CUDA graph may leave its memory pool marked as in
        # use, so the next graph needs a new pool.
        latest = self._latest
        self._latest = None
        pool = None if latest is None else latest.pool()
        # `torch.cuda.stream` restores the current stream, which a failed graph capture would leave changed.
        with (
            _without_collecting_garbage(),
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            results = function()
        self._latest = graph
        return graph.replay, results


def recorder_for(device: torch.device) -> Recorder | None:
    """Return a recorder for the device, or None if the device has no graphs."""
    return CudaRecorder() if device.type == "cuda" else None


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """Pause the garbage collector, because freeing an earlier trainer's graph would spoil a recording."""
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
    # `addresses` holds the data pointers of the tensors that the graph reads and
    # changes, as of its recording.
    addresses: list[int]


class Graphs:
    """The CUDA graphs of functions that never run at the same time, one for each function and input shape."""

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
        """Return `function(*inputs)`, computed by a graph. The next call may overwrite the results.

        The first call with inputs of a given shape records a graph, and compares it with an eager call. If
        either step fails, the function runs eagerly from then on, and a warning says so.

        Args:
            name: What the function does, for the warning. Functions of the same name must be interchangeable.
            function: Takes the inputs and returns a sequence of tensors.
            inputs: Tensors that are copied into the graph's own memory. An entry may be None.
            reads: Other tensors that the function reads. The graph is recorded again if one has moved.
            changes: Tensors that the function changes in place. The graph is recorded again if one has moved.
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
        except BaseException:
            # If a signal interrupts a graph's recording, undo what the trial calls did to
            # the tensors in `changes`.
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
        """Record a graph and replay it once on these inputs. Return it, or the reason why it is unusable."""

        def effects(results: Tensors) -> Tensors:
            # The graph is checked on each tensor's change and not its new value, since an optimiser step is
            # small compared with the weight.
            return _clones(results) + [new.detach() - old for new, old in zip(changes, before, strict=True)]

        own_inputs = _clones(inputs)
        for _ in range(WARM_UP_CALLS):
            _copy(changes, before)
            results = self._recorder.warm_up(lambda: function(*own_inputs))
        expected = effects(results)
        # The CUDA graph is recorded on zero inputs, so that a result which the replay does not
        # recompute fails the check.
        _copy(own_inputs, [one if one is None else torch.zeros_like(one) for one in inputs])
        try:
            replay, results = self._recorder.record(lambda: function(*own_inputs))
            _copy(own_inputs, inputs)
            _copy(changes, before)
            replay()
        except SharedError:
            # A SharedError, such as a timeout, is no failure of the graph's recording, so it is passed on.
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
    """Return whether a graph's results equal the eager ones within TOLERANCE."""
    for ours, theirs in zip(found, expected, strict=True):
        if ours is None or theirs is None:
            if ours is not theirs:
                return False
            continue
        # The comparison ignores NaN, which comes from the data and is reported elsewhere. The huge logit of
        # an illegal action is clamped and left out of the norm, which it would otherwise dominate.
        ours, theirs = (one.double().nan_to_num().clamp(-1e6, 1e6) for one in (ours, theirs))
        is_large = theirs.abs() >= 1e6
        if (ours - theirs).norm() > TOLERANCE * theirs.masked_fill(is_large, 0).norm() + 1e-9:
            return False
    return True
