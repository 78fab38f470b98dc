"""The attributes of a user's object that change while it is used."""

import functools
import io
import pickle
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ppg_mpi.state.known import SCALARS, Known, is_plain
from ppg_mpi.state.values import Unsavable, decode, encode

LEVELS_APART = 3  # An object further down than this is saved whole or not at all.
LARGE_BYTES = 2**16


class Attributes:
    """Saves and loads what has changed in `owner` since this was made, also in the objects that it holds.

    Attributes that never change are left alone: a port or a process id is right for its own job only. An
    object that has `state_dict` and `load_state_dict` is asked instead of being looked into, and `constants`
    are neither. A `frugal` one keeps no copy of large first values, and so cannot undo changes in those.
    The owner's attributes that `skip` names, or whose value `only` rejects, are left alone too.
    """

    def __init__(
        self,
        owner: Any,
        skip: Collection[str] = (),
        constants: Iterable[Any] = (),
        frugal: bool = False,
        only: Callable[[Any], bool] | None = None,
    ) -> None:
        self._owner, self._skip, self._only, self.known = owner, skip, only, Known()
        for place, constant in enumerate([owner, *constants]):
            self.known.add(f"#{place}", constant, constant=True)
            self.known.modules.add(type(constant).__module__)
        self.known.modules -= {"builtins"}
        for name in (name for name, value in vars(owner).items() if self._is_wanted(name, value)):
            self.known.add(name, vars(owner)[name])
        self.unsaved: dict[str, str] = {}  # what each attribute is that the last `save` had to leave out
        self.sizes: dict[str, int] = {}  # in bytes, as of the last `save`
        self._first_checksums, self._first = {}, {}
        for path, tree, checksum in self._read(owner, large=True):
            self._first_checksums[path] = checksum
            if not frugal or self.sizes[path] < LARGE_BYTES:
                self._first[path] = tree

    @property
    def iterators(self) -> list[str]:
        """Those that it has had from the start. How far they have come is certain to be lost."""
        return [
            path
            for path in self.unsaved
            if isinstance(self.known.objects.get(path.replace(".", "/")), Iterator)
        ]

    def save(self, large: bool = True) -> dict[str, Any]:
        """Without `large`, this leaves out what was large the last time, such as a data set."""
        first, self.unsaved = self._first_checksums, {}
        return {
            path: tree for path, tree, own in self._read(self._owner, large) if first.get(path, ()) != own
        }

    def load(self, saved: dict[str, Any], device: Any = "cpu", undo: bool = True) -> None:
        """With `undo`, attributes that `saved` lacks go back to their first values."""
        changed = self.save() if undo else {}
        undone = {
            path: tree for path, tree in self._first.items() if {path, path.split(".")[0]} & changed.keys()
        }
        for path, tree in sorted((undone | saved).items(), key=lambda entry: entry[0].count(".")):
            *parents, name = path.split(".")
            if any(".".join(parents[:count]) in saved for count in range(1, len(parents) + 1)):
                continue  # It belongs to an object that another has replaced.
            try:
                vars(functools.reduce(getattr, parents, self._owner))[name] = decode(tree, self.known, device)
            except Unsavable as kind:
                self.unsaved[path] = f"a {kind}"

    def _is_wanted(self, name: str, value: Any) -> bool:
        return name not in self._skip and (self._only is None or self._only(value))

    def _read(self, holder: Any, large: bool, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
        """For each attribute: its path, a copy, and a checksum that shows whether it has changed."""
        known = self.known
        for name, value in list(vars(holder).items()):
            path = prefix + name
            if not prefix and not self._is_wanted(name, value):
                continue
            if type(value) in SCALARS:
                self.sizes[path] = 0
                yield path, value, (type(value), value)
            elif (
                known.names.get(id(value)) == path.replace(".", "/")
                and is_plain(value)
                and path.count(".") < LEVELS_APART
            ):
                self.sizes[path] = 0
                yield path, {"known": known.names[id(value)]}, None
                yield from self._read(value, large, f"{path}.")
            elif large or self.sizes.get(path, 0) < LARGE_BYTES:
                try:
                    data = _as_bytes(tree := encode(value, known))
                except Unsavable as kind:
                    self.unsaved[path] = f"a {kind}"
                    continue
                self.sizes[path] = len(data)
                yield path, tree, zlib.crc32(data)


class _ByContent(pickle.Pickler):
    def persistent_id(self, thing: Any) -> Any:
        """torch would write a tensor's address along with its numbers."""
        if hasattr(thing, "untyped_storage"):
            return str(thing.shape), thing.cpu().double().numpy().tobytes()
        return None


def _as_bytes(tree: Any) -> bytes:
    """Only to compare: nothing ever unpickles these."""
    pickler = _ByContent(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # Otherwise two equal strings would differ from one string used twice.
    pickler.dump(tree)
    return buffer.getvalue()
