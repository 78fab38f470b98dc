"""Python values as trees of JSON, arrays and tensors, and back.

JSON alone would turn a tuple into a list and a key into text, and safetensors would reorder a tensor.
"""

import random
import sys
import types
from collections import defaultdict, deque
from typing import Any

import numpy as np

from ppg_mpi.state.known import CONTAINERS, DEEPEST, SCALARS, Known, is_plain, offers_state

BUILT_IN: dict[str, Any] = {kind.__name__: kind for kind in (*CONTAINERS, int, float)}
NOTHING_KNOWN = Known()


class Unsavable(TypeError):
    """Only a pickle could save this value, or bring it back. The message is its type's name."""


def encode(value: Any, known: Known = NOTHING_KNOWN, depth: int = 0) -> Any:
    """A copy of the value."""
    if type(value) in SCALARS:
        return value
    if id(value) in known.constants:
        return {"known": known.names[id(value)]}
    if depth > DEEPEST:
        raise Unsavable("cycle")
    if (name := known.names.get(id(value))) is None:
        return _content(value, known, depth + 1)
    return {
        "known": name,
        "now": _content(value.state_dict() if offers_state(value) else value, known, depth + 1),
    }


def _content(value: Any, known: Known, depth: int) -> Any:
    kind: Any = type(value)
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.copy() if isinstance(value, np.ndarray) else {"scalar": np.array(value)}
    if kind in CONTAINERS and isinstance(value, dict):
        pairs = [[encode(key, known, depth), encode(item, known, depth)] for key, item in value.items()]
        factory = {"factory": encode(value.default_factory, known)} if isinstance(value, defaultdict) else {}
        return {kind.__name__: pairs} | factory
    if kind in CONTAINERS:
        items = [encode(item, known, depth) for item in value]
        return {kind.__name__: items} | ({"most": value.maxlen} if kind is deque else {})
    if torch and isinstance(value, torch.Tensor) and not (value.is_sparse or value.is_complex()):
        copy = value.detach().clone()
        return {"tensor": copy, "strides": list(copy.stride()), "on_cpu": copy.is_cpu}
    if (generator := _generator_state(value)) is not None:
        return {
            "generator": kind.__module__.partition(".")[0] + "." + kind.__name__,
            "state": encode(generator),
        }
    if isinstance(value, type) and value in BUILT_IN.values():
        return {"type": value.__name__}
    if isinstance(value, types.MethodType) and id(value.__self__) in known.names:
        return {"method": [known.names[id(value.__self__)], value.__name__]}
    is_found = (
        kind.__module__ in known.modules
        and getattr(sys.modules[kind.__module__], kind.__name__, None) is kind
    )
    if is_plain(value) and (is_found or id(value) in known.names):
        return {"object": [kind.__module__, kind.__name__], "state": _content(vars(value), known, depth)}
    raise Unsavable(kind.__name__)


def decode(node: Any, known: Known = NOTHING_KNOWN, device: Any = "cpu") -> Any:
    """The value that `encode` was given. `device` is for tensors that were on a GPU.

    A known object is filled in again, since others may share it. All else is made anew.
    """

    def inner(item: Any) -> Any:
        return decode(item, known, device)

    if not isinstance(node, dict):
        return node.copy() if isinstance(node, np.ndarray) else node
    (kind,) = node.keys() - {"most", "factory", "strides", "on_cpu", "now", "state"}
    content = node[kind]
    if kind in ("known", "method"):
        if (name := content if kind == "known" else content[0]) not in known.objects:
            raise Unsavable(f"{name}, which this job lacks")
        old = known.objects[name]
        if kind == "method":
            return getattr(old, content[1])
        return (
            _filled(old, inner(node["now"]["state"] if is_plain(old) else node["now"]))
            if "now" in node
            else old
        )
    if kind == "object":
        make = getattr(sys.modules.get(content[0]), content[1], None) if content[0] in known.modules else None
        if not isinstance(make, type):
            raise Unsavable(content[1])
        return _filled(make.__new__(make), inner(node["state"]))  # type: ignore[call-overload]
    if kind == "tensor":
        place = "cpu" if node["on_cpu"] else device
        return content.new_empty_strided(content.shape, node["strides"], device=place).copy_(content)
    if kind == "generator":
        return _generator(content, inner(node["state"]))
    if kind in ("scalar", "type"):
        return content[()] if kind == "scalar" else BUILT_IN[content]
    if issubclass(make := BUILT_IN[kind], dict):
        table = {inner(key): inner(item) for key, item in content}
        return make(inner(node["factory"]), table) if make is defaultdict else make(table)
    return deque(map(inner, content), node["most"]) if make is deque else make(map(inner, content))


def _filled(old: Any, new: Any) -> Any:
    """`old` with the contents of `new`; or `new`, if that cannot be done."""
    if offers_state(old):
        old.load_state_dict(new)
    elif is_plain(old):
        _filled(vars(old), new)
    elif type(old) is not type(new) or isinstance(old, tuple | frozenset | np.generic):
        return new
    elif (state := _generator_state(new)) is not None:
        _set_generator_state(old, state)
    elif type(old) in CONTAINERS:
        old.clear()
        (old.extend if isinstance(old, list | deque) else old.update)(new)
    elif (old.shape, old.dtype) != (new.shape, new.dtype):
        return new
    elif not isinstance(old, np.ndarray):
        old.detach().copy_(new)
    elif old.flags.writeable:
        old[...] = new
    return old


def _generator_state(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    is_torchs = type(value).__name__ == "Generator" and type(value).__module__.startswith("torch")
    if is_torchs or isinstance(value, np.random.RandomState):
        return value.get_state()
    return value.getstate() if type(value) is random.Random else None


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _generator(kind: str, state: Any) -> Any:
    generator: Any
    if kind == "numpy.Generator":
        bits = {one.__name__: one for one in np.random.BitGenerator.__subclasses__()}
        generator = np.random.Generator(bits[state["bit_generator"]]())
    elif kind == "torch.Generator":
        generator = sys.modules["torch"].Generator()
    else:
        generator = random.Random() if kind == "random.Random" else np.random.RandomState()
    _set_generator_state(generator, state)
    return generator
