"""What an environment carries from one episode to the next, such as a curriculum."""

from collections.abc import Callable
from typing import Any

from ppg_mpi.envs.layers import inside, is_a_librarys, is_a_tap
from ppg_mpi.state.attributes import NOTHING_CHANGED, Attributes

# Libraries' environments and wrappers begin each episode afresh. These have statistics or a user's function.
REMEMBERING = ("Normalize", "Transform")
NOT_STATE = ("metadata", "_metadata", "_saved_kwargs", "_cached_spec")


class Carryover:
    """The attributes of some environments and their wrappers, or what their `state_dict` gives.

    `only` picks the values to keep, and `device` is where their tensors go if those were on a GPU.
    """

    def __init__(self, *envs: Any, only: Callable[[Any], bool] | None = None, device: Any = "cpu") -> None:
        owners = {
            f"{number}.{depth}": layer
            for number, env in enumerate(envs)
            for depth, layer in enumerate(layers_to_keep(env))
        }
        self._attributes = None
        if owners:
            self._attributes = Attributes(
                owners, is_constant=is_a_tap, skip=NOT_STATE, only=only, frugal=True
            )
        self._has_users_layers = not all(map(is_a_librarys, owners.values()))
        self._device = device
        self._quick_saves = 0
        self.owes_a_full_read = False  # Then the next `save` reads everything.
        self.first_checksum = self._attributes.first_checksum if self._attributes else 0
        self.reaches = self._attributes.reaches if self._attributes else set()
        self.objects = self._attributes.objects if self._attributes else []
        self.not_restored: list[str] = []  # by the last `load`

    def __bool__(self) -> bool:
        return self._attributes is not None

    @property
    def bytes(self) -> int:
        return self._attributes.bytes if self._attributes else 0

    @property
    def unsaved(self) -> list[str]:
        """Only a user's layer could keep something from one episode to the next in a native object."""
        return self._attributes.unsaved if self._attributes and self._has_users_layers else []

    @property
    def is_whole(self) -> bool:
        """Whether the last `save` has all that there is to the environment, so that it needs no replay."""
        return self._attributes is not None and self._attributes.is_whole

    @property
    def iterators(self) -> list[str]:
        return self._attributes.iterators if self._attributes else []

    @property
    def shared(self) -> list[str]:
        """The class attributes that have changed. All environments of a process share those."""
        return self._attributes.changed_in_classes if self._attributes else []

    def save(self, quick: bool = False) -> dict[str, Any]:
        """A `quick` one may leave out large values that have never changed, and so needs a replay."""
        if self._attributes is None:
            return NOTHING_CHANGED
        self._quick_saves += quick
        is_thorough = not quick or self._quick_saves.bit_count() == 1 or self.shared or self.owes_a_full_read
        self.owes_a_full_read = False
        return self._attributes.save(quick=not is_thorough)

    def load(self, saved: dict[str, Any] = NOTHING_CHANGED) -> None:
        """By default, the state that it had when this was made."""
        if self._attributes:
            self.not_restored = self._attributes.load(saved, self._device)

    def reseed(self, seed: int) -> None:
        if self._attributes:
            self._attributes.reseed(seed)

    def succeed(self, other: "Carryover") -> None:
        """Its environment takes the place of the other's."""
        if self._attributes and other._attributes:
            self._attributes.succeed(other._attributes)


def layers_to_keep(env: Any) -> list[Any]:
    """A user's wrapper may change the environment inside it, so either every layer counts or none does."""
    layers = [env]
    while hasattr(inner := inside(layers[-1]), "step"):
        layers.append(inner)
    return [one for one in layers if hasattr(one, "__dict__")] if any(map(_may_remember, layers)) else []


def _may_remember(layer: Any) -> bool:
    return not is_a_librarys(layer) or type(layer).__name__.startswith(REMEMBERING)
