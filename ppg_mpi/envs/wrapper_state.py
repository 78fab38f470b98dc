"""The state of wrappers that change observations or actions, such as running statistics.

A policy has learned to act through these wrappers, so their state is stored with its weights and can be
loaded into another environment of the same kind. The state is a dict: "layers" holds each wrapper's changed
attributes by the wrapper's name, and "scaling" holds the transform of Gymnasium's NormalizeObservation, if
that is all that the policy needs.
"""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ppg_mpi.envs.carryover import NOT_STATE
from ppg_mpi.envs.layers import Tap, is_a_tap, is_from_a_library, layers_of, members_of
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.state.attributes import Attributes, without_classes
from ppg_mpi.state.kinds import SCALARS, inherits, kind_of

WrapperState = dict[str, Any]
NORMALIZER = "NormalizeObservation"
# Gymnasium's wrappers that leave an observation's numbers as they are, or only stack them.
TRANSPARENT = (
    "Autoreset", "ClipAction", "ClipReward", "DictInfoToList", "FrameStackObservation", "NormalizeReward",
    "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo", "RescaleAction",
    "SyncVectorEnv", "TimeLimit", "TransformAction", "TransformReward",
)  # fmt: skip
# Test inputs with which `_limits` finds out whether a TransformObservation function only clips.
PROBES = (-1e30, -1e3, -30.0, -7.0, -2.0, -0.3, 0.0, 0.6, 3.0, 8.0, 40.0, 1e3, 1e30)


class WatchedWrappers:
    """Watches the wrappers of one environment, or those of a vector environment and of its first member."""

    def __init__(self, env: Any) -> None:
        layers = self._layers = _stacks(env)[0]
        places = _places(layers)
        # Hook the wrappers' `step` methods from the innermost out, and before reading their attributes, since
        # a hook is an attribute too.
        comparisons = {name: _Comparison(*layers[at : at + 2]) for name, at in reversed(places.items())}
        self._watched = {
            name: (layers[depth], _attributes(layers, depth), comparisons[name])
            for name, depth in places.items()
        }
        self._limits = {id(layer): _limits(layer) for layer in layers} if NORMALIZER in self._watched else {}

    def state(self) -> WrapperState | None:
        """Return the state of the wrappers that change observations or actions, or None if they have none."""
        saved = {
            name: without_classes(attributes.save())
            for name, (layer, attributes, comparison) in self._watched.items()
            if comparison.differs or hasattr(type(layer), "observation")
        }
        saved = {name: own for name, own in saved.items() if own["nodes"]}
        if not saved:
            return None
        return {"layers": saved, "scaling": self._scaling() if list(saved) == [NORMALIZER] else None}

    def _scaling(self) -> dict[str, Any] | None:
        """Return the normaliser's mean, standard deviation and clipping bounds.

        Return None if the normaliser is not a library's, or if an outer wrapper does more to its results than
        clip or stack them.
        """
        normalizer = self._watched[NORMALIZER][0]
        if not is_from_a_library(normalizer):
            return None
        idle = {id(layer) for layer, _, comparison in self._watched.values() if not comparison.changes_obs}
        low = -math.inf
        high = math.inf
        for layer in self._layers:
            if layer is normalizer:
                break
            if limits := self._limits[id(layer)]:
                low = max(low, limits[0])
                high = min(high, limits[1])
            elif id(layer) not in idle:
                return None
        moments = normalizer.obs_rms
        std = np.sqrt(moments.var + normalizer.epsilon)
        return {"mean": moments.mean.tolist(), "std": std.tolist(), "low": low, "high": high}


class Scaling:
    """Applies the training run's NormalizeObservation to encoded observations that bypassed it."""

    def __init__(self, state: WrapperState, spec: ObservationSpec) -> None:
        scaling = self._as_given = state["scaling"]
        shape = spec.parts[0].shape
        self.mean = spec.encode(np.broadcast_to(scaling["mean"], shape).copy())
        self.std = spec.encode(np.broadcast_to(scaling["std"], shape).copy())
        self.low: float = scaling["low"]
        self.high: float = scaling["high"]

    @classmethod
    def of(cls, state: WrapperState | None, spec: ObservationSpec) -> "Scaling | None":
        """Return the Scaling that a wrapper state holds, or None if it holds none."""
        return cls(state, spec) if state and state["scaling"] else None

    def __call__(self, encoded: np.ndarray) -> np.ndarray:
        return ((encoded - self.mean) / self.std).clip(self.low, self.high)

    def undo(self, standard: np.ndarray) -> np.ndarray:
        """Invert the normalisation, for observations in the environment's form and not the encoded one."""
        return (standard * self._as_given["std"] + self._as_given["mean"]).astype(np.float32)

    def seems_applied(self, encoded: np.ndarray) -> bool:
        """Guess whether a batch of encoded observations has already been normalised.

        The guess is yes if the batch looks standard normal in most of the entries in which the task's raw
        observations do not.
        """
        is_telling = (np.abs(self.mean) > 2) | (self.std > 4) | (self.std < 0.2)
        std = encoded.std(0)
        is_standard = (np.abs(encoded.mean(0)) < 1) & (std > 0.5) & (std < 2)
        return 2 * (is_telling & is_standard).sum() > is_telling.sum()


def adopt(env: Any, state: WrapperState, frozen: bool, device: Any = "cpu") -> list[str]:
    """Load `state` into the wrappers of the same names, and return the names that `env` lacks.

    With `frozen`, normalisers that have `update_running_mean` stop updating their statistics. `device` is
    where to restore tensors that were on a GPU.
    """
    done = set()
    for layers in _stacks(env):
        places = _places(layers)
        for name in places.keys() & state["layers"].keys():
            layer = layers[places[name]]
            # Restore each wrapper once, since the members of a vector environment share its wrappers.
            if id(layer) not in done:
                done.add(id(layer))
                attributes = _attributes(layers, places[name])
                attributes.load(attributes.fitting(state["layers"][name]), device)
                if frozen and hasattr(type(layer), "update_running_mean"):
                    layer.update_running_mean = False
    return [name for name in state["layers"] if name not in places]


def _stacks(env: Any) -> list[list[Any]]:
    """Return one list for each member environment, with the layers from the outermost wrapper to its task."""
    outer = layers_of(env)
    return [outer + layers_of(member) for member in members_of(env)] or [outer]


def _places(layers: list[Any]) -> dict[str, int]:
    """Return the depth of each wrapper that may have state, by name.

    Gymnasium's Transform wrappers count, because the user's function in them may have state.
    """
    seen: Counter[str] = Counter()
    places = {}
    for depth, layer in enumerate(layers[:-1]):
        name = type(layer).__name__
        may_have_state = name in (NORMALIZER, "TransformObservation", "TransformAction")
        if (may_have_state or not is_from_a_library(layer)) and hasattr(layer, "__dict__"):
            seen[name] += 1
            places[name if seen[name] == 1 else f"{name} {seen[name]}"] = depth
    return places


def _attributes(layers: list[Any], depth: int) -> Attributes:
    """Track one wrapper's attributes.

    Objects that inner layers hold are left out, and so are random generators, because each environment needs
    its own noise.
    """
    others = [layer for layer in layers if layer is not layers[depth]]
    held = [value for layer in layers[depth + 1 :] for value in getattr(layer, "__dict__", {}).values()]
    foreign = set(map(id, others + held))

    def is_constant(thing: Any) -> bool:
        return id(thing) in foreign or not is_wanted(thing)

    def is_wanted(value: Any) -> bool:
        cls: Any = type(value)
        return not (is_a_tap(value) or kind_of(cls) == "generator" or inherits(cls, "Space"))

    return Attributes(
        {"wrapper": layers[depth]}, is_constant=is_constant, skip=NOT_STATE, only=is_wanted, ask_owners=False
    )


def _limits(layer: Any) -> tuple[float, float] | None:
    """Return the bounds to which a Gymnasium wrapper clips observations, or None if it alters them."""
    name = type(layer).__name__
    if not is_from_a_library(layer):
        return None
    if name in TRANSPARENT and getattr(layer, "padding_type", "reset") == "reset":
        return -math.inf, math.inf
    if name == "TransformObservation":
        # An observation transform that raises on the test inputs is taken to do more than clip.
        with suppress(Exception):
            space = layer.env.observation_space
            results = [layer.func(np.full(space.shape, probe, np.float32)) for probe in PROBES]
            low = float(np.min(results))
            high = float(np.max(results))
            clipped = [np.full(space.shape, probe, np.float32).clip(low, high) for probe in PROBES]
            if np.array_equal(results, clipped):
                return low, high
    return None


class _Recording(Tap):
    """A tap that, while `is_on`, copies the numbers in the last action and observation."""

    is_on = False
    action: list[np.ndarray] | None = None
    obs: list[np.ndarray] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return self.step(*args, **kwargs)
        self.action = _numbers([*args, *kwargs.values()])
        results = self.step(*args, **kwargs)
        self.obs = _numbers(results[0])
        return results


class _Comparison(_Recording):
    """A tap that finds out whether a wrapper changes observations or actions.

    To stay cheap, it compares the wrapper's input and output only at steps 1, 2, 4, 8 and so on.
    """

    changes_obs = False
    differs = False  # Whether the watched wrapper has been seen to change an observation or an action.

    def __init__(self, wrapper: Any, inner: Any) -> None:
        # Start recording the inner environment's `step` before the wrapper's. A wrapper without a `step` of
        # its own forwards to the inner one, and would otherwise keep the version that records nothing.
        self._inner = _Recording(inner)
        super().__init__(wrapper)
        self._calls = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        inner = self._inner
        self.is_on = inner.is_on = self._calls.bit_count() == 1
        results = super().__call__(*args, **kwargs)
        if self.is_on:
            self.changes_obs |= not _are_equal(self.obs, inner.obs)
            self.differs |= self.changes_obs or not _are_equal(self.action, inner.action)
            self.action = self.obs = inner.action = inner.obs = None
        return results


def _numbers(value: Any) -> list[np.ndarray]:
    if isinstance(value, Mapping | tuple | list):
        parts = value.values() if isinstance(value, Mapping) else value
        return [array for part in parts for array in _numbers(part)]
    return [as_array(value).copy()] if type(value) in SCALARS or hasattr(value, "shape") else []


def _are_equal(first: list[np.ndarray] | None, second: list[np.ndarray] | None) -> bool:
    # None means that the wrapper did not step the inner environment, so there is nothing to compare.
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(map(np.array_equal, first, second))
