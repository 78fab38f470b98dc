"""What an environment carries from one episode to the next, such as a curriculum."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ppg_mpi.state.attributes import Attributes
from ppg_mpi.state.known import offers_state

# Their environments and wrappers begin each episode afresh, but for those named Normalize...
LIBRARIES = ("gymnasium", "gym", "ale_py", "pettingzoo", "mpe2", "ppg_mpi")
# A seeded reset sets the generator, and the rest is no state.
NOT_STATE = ("env", "aec_env", "_np_random", "_np_random_seed", "metadata", "_metadata", "_saved_kwargs")


class Carryover:
    """The attributes of an environment and its wrappers, or what their `state_dict` gives.

    `only` picks the values to keep, and `device` is where their tensors go if those were on a GPU.
    """

    def __init__(self, env: Any, only: Callable[[Any], bool] | None = None, device: Any = "cpu") -> None:
        layers, self._device = [env], device
        while hasattr(inner := _inside(layers[-1]), "step"):
            layers.append(inner)
        self._parts: list[tuple[str, Attributes]] = []
        # A user's wrapper may change the environment inside it, so then every layer is looked at.
        for layer in layers if any(map(_may_remember, layers)) else ():
            owner = SimpleNamespace(state_dict=layer) if offers_state(layer) else layer
            if hasattr(owner, "__dict__"):
                others = [one for one in layers if one is not layer]
                attributes = Attributes(owner, NOT_STATE, others, frugal=True, only=only)
                self._parts.append((type(layer).__name__, attributes))

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def bytes(self) -> int:
        return sum(sum(part.sizes.values()) for _, part in self._parts)

    @property
    def unsaved(self) -> list[str]:
        return [
            f"{name}.{path} ({kind})" for name, part in self._parts for path, kind in part.unsaved.items()
        ]

    @property
    def iterators(self) -> list[str]:
        return [f"{name}.{path} (an iterator)" for name, part in self._parts for path in part.iterators]

    def save(self, large: bool = True) -> list[dict[str, Any]]:
        return [part.save(large) for _, part in self._parts]

    def load(self, saved: list[dict[str, Any]] | None, undo: bool = True) -> None:
        """None is the state that it had when this was made."""
        for (_, part), own in zip(self._parts, saved or [{}] * len(self._parts), strict=False):
            part.load(own, self._device, undo)


def _inside(layer: Any) -> Any:
    own = getattr(layer, "__dict__", {})
    return own.get("env", own.get("aec_env"))  # The latter is in PettingZoo's conversion to a ParallelEnv.


def _may_remember(layer: Any) -> bool:
    kind = type(layer)
    return kind.__module__.partition(".")[0] not in LIBRARIES or kind.__name__.startswith("Normalize")
