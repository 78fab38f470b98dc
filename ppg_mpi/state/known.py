"""The register of initial objects: those that users' objects already held when a job created them.

A resumed job creates the same objects, so a checkpoint can refer to them by key instead of holding them.
"""

import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

from ppg_mpi.state.code import Reach
from ppg_mpi.state.immutables import module_name
from ppg_mpi.state.kinds import is_not_installed, package_of

BUILT_IN = (bool, int, float, str, tuple, list, set, dict, deque, defaultdict, Counter, OrderedDict)
# Library modules whose classes a checkpoint may always instantiate when it is loaded.
HARMLESS = ("torch.nn.modules.", "torch.optim.", "gymnasium.spaces.", "gym.spaces.", "ppg_mpi.data.batch")


class Unsavable(TypeError):
    """A value cannot be saved or restored without pickle. The message is the name of its type."""


class Known:
    """The initial objects, each keyed by the path on which it was first found, such as "0/levels/2".

    This class also decides which classes and functions a checkpoint may name. It never imports a module to
    find one.
    """

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        # Maps each object's `id` to its key, the path under which it is saved.
        self.keys: dict[int, str] = {}
        # Maps each further path that leads to an object to the key under which the object is saved.
        self.aliases: dict[str, str] = {}
        # The keys of objects that a save refers to without reading their contents.
        self.constants: set[str] = set()
        self.asked: set[str] = set()  # The keys of objects that are saved through their `state_dict`.
        # The keys of the objects from which every save starts, each with the name that messages give it.
        self.roots: dict[str, str] = {}
        # The keys of the top-level objects whose attributes are filtered by `skip` and `only`.
        self.owners: set[str] = set()
        self.skip: Collection[str] = ()
        self.only: Callable[[Any], bool] | None = None
        self.is_constant: Callable[[Any], bool] | None = None
        self.classes: dict[tuple[str, str], type] = {
            name_of(cls): cls for cls in (*BUILT_IN, types.SimpleNamespace)
        }
        # The modules that define the classes of the top-level objects being saved.
        self.modules: set[str] = set()
        # The modules, outside the standard library, that define the classes of the objects inside those being
        # saved.
        self.library_modules: set[str] = set()
        # The globals and packages used by the classes and functions of the objects that existed at
        # construction.
        self.reaches: set[Reach] = set()

    def add(self, key: str, thing: Any, constant: bool = False) -> None:
        """Register an initial object. If it already has a key, the new key becomes an alias."""
        if id(thing) in self.keys:
            self.aliases[key] = self.keys[id(thing)]
            return
        self.objects[key] = thing
        self.keys[id(thing)] = key
        if constant:
            self.constants.add(key)

    def key_at(self, path: str) -> str:
        """Resolve the aliases along a path to a registered key.

        Return the path unchanged if it leads to none.
        """
        if path in self.objects:
            return path
        key = ""
        for label in path.split("/"):
            key = f"{key}/{label}" if key else label
            key = self.aliases.get(key, key)
        return key if key in self.objects else path

    def is_users(self, module: str) -> bool:
        """Whether a module is the user's code: it is in an owner's package, or is not installed."""
        return package_of(module) in map(package_of, self.modules) or is_not_installed(module)

    def find_class(self, module: str, name: str) -> type | None:
        """Return the class that a checkpoint names, or None if it is not loaded or not allowed."""
        if (module, name) in self.classes:
            return self.classes[module, name]
        is_allowed = module.startswith(HARMLESS) or module in self.library_modules or self.is_users(module)
        if not (is_allowed and isinstance(found := _defined(module, name), type)):
            return None
        self.classes[module, name] = found
        return found

    def find_function(self, module: str, name: str) -> Any:
        """Return the function that a checkpoint names, or None unless an owner's module defines it."""
        found = _defined(module, name) if module in self.modules else None
        return found if isinstance(found, types.FunctionType) else None

    def title(self, key: str) -> str:
        """Return an object's name for messages: its dotted path, up to the first container."""
        root, *labels = key.split("/")
        words = [self.roots.get(root, root)]
        for label in labels:
            if not (name := label.lstrip("+")).isidentifier():
                break
            words.append(name)
        return ".".join(words)

    def of_constants(self) -> "Known":
        """Return a register of only the constants, for saving a value as a copy that shares nothing else."""
        copy = Known()
        copy.classes = self.classes
        copy.modules = self.modules
        copy.library_modules = self.library_modules
        copy.aliases = self.aliases
        for key in self.constants:
            copy.add(key, self.objects[key], constant=True)
        return copy


def name_of(thing: Any) -> tuple[str, str]:
    """Return the module and the qualified name of a class or function."""
    return module_name(thing), thing.__qualname__


def _defined(module: str, name: str) -> Any:
    """Return the class or function that a loaded module defines under this name.

    One it imports gives None.
    """
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_named = isinstance(found, type | types.FunctionType) and name_of(found) == (module, name)
    return found if is_named else None
