"""Saves the state that an environment keeps from one episode to the next, such as a curriculum."""

from collections.abc import Callable
from typing import Any

from ppg_mpi.envs.layers import inside, is_a_tap, is_from_a_library
from ppg_mpi.state.attributes import NOTHING_CHANGED, Attributes

# Library wrappers whose class names begin with these words hold running statistics or a user's function. All
# other library classes are taken to keep no state between episodes.
STATEFUL_PREFIXES = ("Normalize", "Transform")
NOT_STATE = ("metadata", "_metadata", "_saved_kwargs", "_cached_spec")


class Carryover:
    """Saves and restores the attributes, or the `state_dict`, of environments and their wrappers.

    A Carryover is false if its environments have nothing to save.

    Args:
        envs: The environments.
        only: If given, only attributes whose values pass this test are saved.
        device: Where to restore tensors that were on a GPU.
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
        self._has_users_layers = not all(map(is_from_a_library, owners.values()))
        self._device = device
        self._quick_saves = 0
        # If true, the next `save` reads all the environment's attributes, even when asked for a quick save.
        self.owes_a_full_read = False
        self.first_checksum = self._attributes.first_checksum if self._attributes else 0
        self.reaches = self._attributes.reaches if self._attributes else set()
        self.objects = self._attributes.objects if self._attributes else []
        # The environment's attributes that the last `load` could not restore.
        self.not_restored: list[str] = []

    def __bool__(self) -> bool:
        return self._attributes is not None

    @property
    def bytes(self) -> int:
        """The cost of a full `save`, as the size of an array that takes equally long to read."""
        return self._attributes.bytes if self._attributes else 0

    @property
    def unsaved(self) -> list[str]:
        """The names of the attributes that could not be saved, if the environment has a layer of the user's.

        Libraries' layers are known to keep nothing between episodes in their native objects.
        """
        return self._attributes.unsaved if self._attributes and self._has_users_layers else []

    @property
    def is_whole(self) -> bool:
        """Whether the last `save` holds the environment's entire state, so that a resume needs no replay."""
        return self._attributes is not None and self._attributes.is_whole

    @property
    def iterators(self) -> list[str]:
        """The names of the iterators whose positions cannot be saved."""
        return self._attributes.iterators if self._attributes else []

    @property
    def shared(self) -> list[str]:
        """The names of the class attributes that have changed. All environments in a process share these."""
        return self._attributes.changed_in_classes if self._attributes else []

    def save(self, quick: bool = False) -> dict[str, Any]:
        """Return the attributes that have changed since this Carryover was made.

        A `quick` save may skip large values that have never been seen to change, so restoring it exactly
        needs a replay. The 1st, 2nd, 4th, 8th, ... quick saves read everything, to notice such changes.
        """
        if self._attributes is None:
            return NOTHING_CHANGED
        self._quick_saves += quick
        is_thorough = not quick or self._quick_saves.bit_count() == 1 or self.shared or self.owes_a_full_read
        self.owes_a_full_read = False
        return self._attributes.save(quick=not is_thorough)

    def load(self, saved: dict[str, Any] = NOTHING_CHANGED) -> None:
        """Restore a result of `save`. By default, restore the state from when this Carryover was made."""
        if self._attributes:
            self.not_restored = self._attributes.load(saved, self._device)

    def reseed(self, seed: int) -> None:
        """Give a new seed to each random generator that the environments hold."""
        if self._attributes:
            self._attributes.reseed(seed)

    def succeed(self, other: "Carryover") -> None:
        """Take over from the Carryover of a replaced environment, whose class attributes this one shares."""
        if self._attributes and other._attributes:
            self._attributes.succeed(other._attributes)


def layers_to_keep(env: Any) -> list[Any]:
    """Return the layers whose attributes must be saved.

    A user's wrapper may change the environment inside it, so the result is either all layers or none.
    """
    layers = [env]
    while hasattr(inner := inside(layers[-1]), "step"):
        layers.append(inner)
    return [one for one in layers if hasattr(one, "__dict__")] if any(map(_may_keep_state, layers)) else []


def _may_keep_state(layer: Any) -> bool:
    return not is_from_a_library(layer) or type(layer).__name__.startswith(STATEFUL_PREFIXES)
