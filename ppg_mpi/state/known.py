"""What users' objects held from their start. A new job has those too, so a checkpoint can name them."""

import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

from ppg_mpi.state.code import Reach
from ppg_mpi.state.kinds import is_not_installed, package_of

BUILT_IN = (bool, int, float, str, tuple, list, set, dict, deque, defaultdict, Counter, OrderedDict)
# A checkpoint may also make objects of the classes in these modules.
HARMLESS = ("torch.nn.modules.", "torch.optim.", "gymnasium.spaces.", "gym.spaces.", "ppg_mpi.data.batch")


class Unsavable(TypeError):
    """Only a pickle could save this value, or bring it back. The message is its type's name."""


class Known:
    """An object's key is the path on which it was first found, such as "0/levels/2".

    This also decides which classes and functions a checkpoint may name. It never imports a module for one.
    """

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.keys: dict[int, str] = {}  # by id
        self.aliases: dict[str, str] = {}  # the key, by each other path that leads to the object
        self.constants: set[str] = set()  # These are referred to, and never looked into.
        self.asked: set[str] = set()  # These are saved through their state_dict.
        self.roots: dict[str, str] = {}  # where every walk starts, and what messages call those objects
        self.owners: set[str] = set()  # the roots to which `skip` and `only` apply
        self.skip: Collection[str] = ()
        self.only: Callable[[Any], bool] | None = None
        self.is_constant: Callable[[Any], bool] | None = None
        self.classes: dict[tuple[str, str], type] = {
            name_of(cls): cls for cls in (*BUILT_IN, types.SimpleNamespace)
        }
        self.modules: set[str] = set()  # of the owners' own classes
        self.library_modules: set[str] = set()  # of the other objects from the start, but for Python's own
        self.reaches: set[Reach] = set()  # of the classes and functions from the start

    def add(self, key: str, thing: Any, constant: bool = False) -> None:
        if id(thing) in self.keys:
            self.aliases[key] = self.keys[id(thing)]
            return
        self.objects[key] = thing
        self.keys[id(thing)] = key
        if constant:
            self.constants.add(key)

    def key_at(self, path: str) -> str:
        if path in self.objects:
            return path
        key = ""
        for label in path.split("/"):
            key = f"{key}/{label}" if key else label
            key = self.aliases.get(key, key)
        return key if key in self.objects else path

    def is_users(self, module: str) -> bool:
        return package_of(module) in map(package_of, self.modules) or is_not_installed(module)

    def find_class(self, module: str, name: str) -> type | None:
        if (module, name) in self.classes:
            return self.classes[module, name]
        is_allowed = module.startswith(HARMLESS) or module in self.library_modules or self.is_users(module)
        if not (is_allowed and isinstance(found := _defined(module, name), type)):
            return None
        self.classes[module, name] = found
        return found

    def find_function(self, module: str, name: str) -> Any:
        found = _defined(module, name) if module in self.modules else None
        return found if isinstance(found, types.FunctionType) else None

    def title(self, key: str) -> str:
        """For messages: the attributes that lead to it, up to the first container."""
        root, *labels = key.split("/")
        words = [self.roots.get(root, root)]
        for label in labels:
            if not (name := label.lstrip("+")).isidentifier():
                break
            words.append(name)
        return ".".join(words)

    def of_constants(self) -> "Known":
        """For a value that is saved as a copy, and so shares only constants with the rest."""
        copy = Known()
        copy.classes = self.classes
        copy.modules = self.modules
        copy.library_modules = self.library_modules
        copy.aliases = self.aliases
        for key in self.constants:
            copy.add(key, self.objects[key], constant=True)
        return copy


def name_of(thing: Any) -> tuple[str, str]:
    return str(thing.__module__), thing.__qualname__


def _defined(module: str, name: str) -> Any:
    """What that module itself defines under the name, as opposed to what it imports."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_named = isinstance(found, type | types.FunctionType) and name_of(found) == (module, name)
    return found if is_named else None
