"""Finds what a user's class or function uses besides its own object: globals, other classes and libraries."""

import dis
import itertools
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from ppg_mpi.state.immutables import module_name
from ppg_mpi.state.kinds import LIBRARIES, is_not_installed, package_of

# Packages that keep no state for their callers, apart from the global random generators. Any other package,
# such as a physics engine, may keep some.
STATELESS = frozenset({
    "_bisect", "_collections", "_functools", "_heapq", "_operator", "abc", "bisect", "builtins",
    "collections", "copy", "dataclasses", "enum", "functools", "gym", "gymnasium", "heapq", "itertools",
    "math", "numpy", "operator", "pettingzoo", "ppg_mpi", "random", "scipy", "torch", "types", "typing",
})  # fmt: skip
CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
# The most items of a global list or dict that are searched for functions that a user's code may call.
MOST_ITEMS = 256
_reaches: dict[tuple[str, Any], "Reach"] = {}


class Reach:
    """Everything that a class or function can reach by name.

    It is found by following every name in the bytecode, through all of the user's own functions and classes.
    """

    def __init__(self, start: Any) -> None:
        self.names: set[str] = set()  # The name of every global and attribute that the scanned code mentions.
        self.functions: list[FunctionType] = []
        self.classes: list[type] = []
        # The global variables that the scanned code uses, as {"module.name": (the module's globals, name)}.
        self.variables: dict[str, tuple[dict[str, Any], str]] = {}
        # The packages that the scanned code uses, apart from the user's own Python code.
        self.packages: set[str] = set()
        self._own_package = package_of(module_of(start))
        seen = {id(start)}
        waiting = [start]
        for thing in waiting:
            for found in self._read(thing):
                if id(found) not in seen:
                    seen.add(id(found))
                    waiting.append(found)
        if "open" in self.names:
            self.packages.add("io")

    def _is_users(self, module: str) -> bool:
        package = package_of(module)
        is_python = str(getattr(sys.modules.get(module), "__file__", ".py")).endswith(".py")
        is_own = package == self._own_package and package not in (*LIBRARIES, *sys.stdlib_module_names)
        return is_python and (is_own or is_not_installed(module))

    def _read(self, thing: Any) -> Iterator[Any]:
        """Record a class, function or module, and yield the others that it uses."""
        if not self._is_users(module := module_of(thing)):
            self.packages.add(package_of(module))
        elif isinstance(thing, type):
            self.classes.append(thing)
            yield from thing.__bases__
            for member in vars(thing).values():
                yield from _functions_in(member)
        elif isinstance(thing, FunctionType):
            self.functions.append(thing)
            yield from _functions_in(vars(thing).get("__wrapped__"))
            codes = list(_codes_in(thing.__code__))
            for step in itertools.chain(*map(dis.get_instructions, codes)):
                # For an import inside a function, only record the package, without scanning the module's
                # code.
                if step.opname == "IMPORT_NAME":
                    self.packages.add(package_of(step.argval))
            names = {name for code in codes for name in code.co_names}
            self.names |= names
            yield from self._look_up(names, thing.__globals__)

    def _look_up(self, names: set[str], table: dict[str, Any]) -> Iterator[Any]:
        """Look up `names` in a module's globals, and in the user's other modules that they refer to.

        Record the variables, and yield the classes, functions and modules.
        """
        tables = [table]
        for table in tables:
            for name in sorted(names & table.keys()):
                value = table[name]
                yield from _code_in(value)
                if not isinstance(value, CODE) and not name.startswith("__"):
                    self.variables[f"{table.get('__name__')}.{name}"] = table, name
                is_users_module = isinstance(value, ModuleType) and self._is_users(value.__name__)
                if is_users_module and not any(vars(value) is one for one in tables):
                    tables.append(vars(value))


def reach_of(thing: Any) -> Reach:
    """Return the cached Reach of a class or function. Closures of the same code share one."""
    key = module_of(thing), thing.__code__ if isinstance(thing, FunctionType) else thing
    if key not in _reaches:
        _reaches[key] = Reach(thing)
    return _reaches[key]


def module_of(thing: Any) -> str:
    """Return the name of a module, or of the module that defines a class or function."""
    if isinstance(thing, ModuleType):
        return thing.__name__
    has_its_own = getattr(thing, "__module__", None)
    return module_name(thing if has_its_own else type(getattr(thing, "__self__", thing)))


def _code_in(value: Any, levels: int = 3) -> Iterator[Any]:
    yield value if isinstance(value, CODE) else type(value)
    if levels and type(value) in (dict, list, tuple):
        for item in itertools.islice(value.values() if type(value) is dict else value, MOST_ITEMS):
            yield from _code_in(item, levels - 1)


def _functions_in(member: Any) -> list[Any]:
    if isinstance(member, property):
        found = [member.fget, member.fset]
    else:
        found = [member.__func__ if isinstance(member, classmethod | staticmethod) else member]
    return [one for one in found if isinstance(one, FunctionType)]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes_in(inner)
