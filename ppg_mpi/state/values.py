"""Python values as trees of JSON, arrays and tensors, and back.

JSON alone would turn a tuple into a list and a key into text, and safetensors would reorder a tensor.
"""

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

SCALARS = (type(None), bool, int, float, str, bytes)
CONTAINERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (list, tuple, set, frozenset, deque, dict, defaultdict, Counter, OrderedDict)
}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}  # of a defaultdict


class Unsavable(TypeError):
    """Only a pickle could save this value. The message is its type's name."""


def encode(value: Any, constants: Sequence[Any] = ()) -> Any:
    """A copy of the value. Each of the `constants` within it is written as its place in that list."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.copy() if isinstance(value, np.ndarray) else {"scalar": np.array(value)}
    if CONTAINERS.get(kind.__name__) is kind:
        if isinstance(value, dict):
            pairs = [[encode(key, constants), encode(item, constants)] for key, item in value.items()]
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return {kind.__name__: pairs} | ({"factory": factory} if factory else {})
        items = [encode(item, constants) for item in value]
        return {kind.__name__: items} | ({"most": value.maxlen} if kind is deque else {})
    for place, constant in enumerate(constants):
        if constant is value:
            return {"constant": place}
    if torch and isinstance(value, torch.Tensor) and not (value.is_sparse or value.is_complex()):
        copy = value.detach().clone()
        return {"tensor": copy, "strides": list(copy.stride()), "on_cpu": copy.is_cpu}
    if torch and isinstance(value, torch.Generator):
        return {"torch_generator": value.get_state()}
    if isinstance(value, np.random.Generator):
        return {"generator": encode(value.bit_generator.state)}
    if isinstance(value, np.random.RandomState):
        return {"random_state": encode(value.get_state())}
    if kind is random.Random:
        return {"random": encode(value.getstate())}
    raise Unsavable(kind.__name__)


def decode(node: Any, old: Any = None, constants: Sequence[Any] = (), device: Any = "cpu") -> Any:
    """The value that `encode` was given. `device` is for tensors that were on a GPU.

    Containers and generators are filled into `old`, the value that this one replaces, since other objects
    may share it.
    """
    if isinstance(node, np.ndarray):
        if not (isinstance(old, np.ndarray) and (old.shape, old.dtype) == (node.shape, node.dtype)):
            return node.copy()
        # An equal array may be a view of a simulator's memory, and must stay one.
        return old if np.array_equal(old, node) else node.copy()
    if not isinstance(node, dict):
        return node
    (kind,) = node.keys() - {"most", "factory", "strides", "on_cpu"}
    content = node[kind]
    if kind == "scalar":
        return content[()]
    if kind == "constant":
        return constants[content]
    if kind == "tensor":
        place = old.device if isinstance(old, type(content)) else "cpu" if node["on_cpu"] else device
        return content.new_empty_strided(content.shape, node["strides"], device=place).copy_(content)
    if kind not in CONTAINERS:
        return _generator(kind, decode(content), old)

    def inner(item: Any, before: Any = None) -> Any:
        return decode(item, before, constants, device)

    make = CONTAINERS[kind]
    if issubclass(make, dict):
        table = old if type(old) is make else make()
        if make is defaultdict and table.default_factory is None:
            table.default_factory = FACTORIES.get(node.get("factory", ""))
        keys = [inner(key) for key, _ in content]
        # Indexing a defaultdict makes a missing entry, which has the factory of a nested one.
        fills = getattr(table, "default_factory", None)
        known = [table[key] if fills or key in table else None for key in keys]
        table.clear()
        for key, (_, item), before in zip(keys, content, known, strict=True):
            table[key] = inner(item, before)
        return table
    in_step = isinstance(old, list | tuple) and len(old) == len(content)
    items = list(map(inner, content, old if in_step else [None] * len(content)))
    if type(old) is make and make in (list, set, deque):
        old.clear()
        (old.update if make is set else old.extend)(items)
        return old
    return deque(items, node["most"]) if make is deque else make(items)


def _generator(kind: str, state: Any, old: Any) -> Any:
    if kind == "generator":
        bits = {one.__name__: one for one in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]
        fits = isinstance(old, np.random.Generator) and type(old.bit_generator) is bits
        generator = old if fits else np.random.Generator(bits())
        generator.bit_generator.state = state
        return generator
    make: Any = {"random": random.Random, "random_state": np.random.RandomState}.get(kind)
    make = make or sys.modules["torch"].Generator
    generator = old if isinstance(old, make) else make()
    (generator.setstate if kind == "random" else generator.set_state)(state)
    return generator
