"""Converts arrays, tensors and random generators to and from nodes, the plain dicts that a checkpoint holds.

A view's node refers to the node that holds its memory, so views of one buffer share it again after a restore.
"""

import random
import sys
from typing import Any

import numpy as np

from ppg_mpi.state.immutables import dtype_from, dtype_text, torch_dtype_from

Node = dict[str, Any]


def owner_of(array: np.ndarray) -> np.ndarray:
    """Return the array that owns this memory, or `array` itself if it cannot be rebuilt as a view."""
    owner = array
    while type(owner.base) is np.ndarray:
        owner = owner.base
    if owner is array or not array.size or owner.dtype.hasobject:
        return array
    return owner if owner.transpose(_axes(owner)).flags.c_contiguous else array


def address_of(array: np.ndarray) -> int:
    """Return the memory address of an array's first element."""
    return array.__array_interface__["data"][0]


def _axes(array: np.ndarray) -> list[int]:
    """Return an array's axes in memory order.

    A restore keeps that order, since it affects how a sum rounds.
    """
    axes = list(range(array.ndim))
    return axes if array.flags.c_contiguous else sorted(axes, key=lambda axis: -abs(array.strides[axis]))


def array_node(array: np.ndarray) -> Node:
    """Return the node of an array, with its data and its memory order."""
    axes = _axes(array)
    stored = array.transpose(axes)
    layout = {"dtype": dtype_text(array.dtype), "shape": list(stored.shape), "axes": axes}
    return {"kind": "array", **layout, "data": stored.tobytes()}


def make_array(node: Node) -> np.ndarray:
    """Build a new array from a result of `array_node`."""
    stored = np.frombuffer(node["data"], dtype_from(node["dtype"])).reshape(node["shape"])
    return stored.transpose(np.argsort(node["axes"]).tolist()).copy("K")


def view_node(view: np.ndarray, owner: np.ndarray, reference: Any) -> Node:
    """Return the node of a view into `owner`. `reference` is the reference to the owner's node."""
    return {
        "kind": "view",
        "base": reference,
        "dtype": dtype_text(view.dtype),
        "shape": list(view.shape),
        "strides": list(view.strides),
        "offset": address_of(view) - address_of(owner),
    }


def make_view(node: Node, owner: np.ndarray) -> np.ndarray:
    """Build a view into `owner` from a result of `view_node`."""
    if owner.dtype.hasobject:
        raise ValueError(
            "The saved state asks for a view of an array of objects, which is unsafe to make. The checkpoint "
            "is damaged or was tampered with, so use another."
        )
    memory = owner.transpose(_axes(owner))
    return np.ndarray(node["shape"], dtype_from(node["dtype"]), memory.data, node["offset"], node["strides"])


def fill_array(target: Any, node: Node) -> None:
    """Copy an array's node into an existing array or tensor.

    Do nothing if its shape differs or it is read-only.
    """
    values = make_array(node)
    if tuple(target.shape) != values.shape:
        return
    if not isinstance(target, np.ndarray):
        target.detach().copy_(sys.modules["torch"].from_numpy(values))
    elif target.flags.writeable:
        target[...] = values


def _bytes_in(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def storage_node(storage: Any) -> Node:
    """Return the node of a torch storage, which is the memory behind one or more tensors."""
    memory = _bytes_in(storage)
    # Give NumPy a copy of the storage, because torch cannot grow a storage whose memory NumPy has shared.
    return {"kind": "storage", "on_cpu": memory.is_cpu, "data": memory.to("cpu", copy=True).numpy().tobytes()}


def make_storage(node: Node, device: Any) -> Any:
    """Build a new storage from its node. `device` is used if the storage was not on the CPU."""
    torch = sys.modules["torch"]
    storage = torch.UntypedStorage(len(node["data"]), device="cpu" if node["on_cpu"] else device)
    fill_storage(storage, node)
    return storage


def fill_storage(storage: Any, node: Node) -> None:
    """Copy a node's bytes into an existing storage, resizing it if necessary."""
    if storage.nbytes() != len(node["data"]):
        storage.resize_(len(node["data"]))
    _bytes_in(storage).copy_(sys.modules["torch"].from_numpy(np.frombuffer(node["data"], np.uint8).copy()))


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is an ordinary strided one, fully described by its storage, shape and strides."""
    is_special = (
        tensor.is_quantized or tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )
    return tensor.layout == sys.modules["torch"].strided and not is_special


def tensor_node(tensor: Any, storage: Any, grad: Any) -> Node:
    """Return the node of a tensor. `storage` and `grad` are references to other nodes; `grad` may be None."""
    return {
        "kind": "tensor",
        "storage": storage,
        "grad": grad,
        "dtype": str(tensor.dtype),
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "offset": tensor.storage_offset(),
        "requires_grad": tensor.requires_grad and tensor.is_leaf,
        "is_parameter": type(tensor).__name__ == "Parameter",
    }


def make_tensor(node: Node, storage: Any) -> Any:
    """Build a tensor or a Parameter on `storage` from a result of `tensor_node`."""
    torch = sys.modules["torch"]
    memory = torch.empty(0, dtype=torch_dtype_from(node["dtype"]), device=storage.device).set_(storage)
    tensor = memory.as_strided(node["shape"], node["strides"], node["offset"]).detach()
    if node["is_parameter"]:
        return torch.nn.Parameter(tensor, node["requires_grad"])
    return tensor.requires_grad_(node["requires_grad"])


def subclass_node(tensor: Any) -> Node:
    """Return the node of an instance of a Tensor subclass.

    A subclass may keep its data anywhere, so the values are copied, and views of them are not preserved.
    """
    numbers = tensor.detach().to("cpu", copy=True).flatten()
    return {
        "kind": "tensor subclass",
        "type": type(tensor).__name__,
        "dtype": str(tensor.dtype),
        "shape": list(tensor.shape),
        "on_cpu": tensor.is_cpu,
        "data": numbers.view(sys.modules["torch"].uint8).numpy().tobytes(),
    }


def subclass_numbers(node: Node) -> Any:
    """Return the values in a result of `subclass_node`, as a plain CPU tensor."""
    numbers = sys.modules["torch"].from_numpy(np.frombuffer(node["data"], np.uint8).copy())
    return numbers.view(torch_dtype_from(node["dtype"])).reshape(node["shape"])


def generator_node(generator: Any) -> Node:
    """Return the node of a random generator of NumPy, Python or torch."""
    node: Node = {"kind": "generator", "seeds": None}
    if isinstance(generator, np.random.Generator):
        # Save the SeedSequence too, because `Generator.spawn` derives child generators from it.
        seeds = generator.bit_generator.seed_seq
        if isinstance(seeds, np.random.SeedSequence):
            node["seeds"] = _as_lists([seeds.entropy, seeds.spawn_key, seeds.n_children_spawned])
        return node | {"of": "numpy.Generator", "state": _as_lists(generator.bit_generator.state)}
    if isinstance(generator, np.random.RandomState):
        return node | {"of": "numpy.RandomState", "state": _as_lists(generator.get_state(legacy=False))}
    if isinstance(generator, random.Random):
        version, words, next_gauss = generator.getstate()
        return node | {"of": "random.Random", "state": [version, list(words), next_gauss]}
    state = generator.get_state().numpy().tobytes()
    return node | {"of": "torch.Generator", "state": state, "on_cpu": generator.device.type == "cpu"}


def make_generator(node: Node, device: Any) -> Any:
    """Build a generator of the node's type. Call `fill_generator` to give it the node's state."""
    if node["of"] == "random.Random":
        return random.Random()
    if node["of"] == "torch.Generator":
        return sys.modules["torch"].Generator("cpu" if node["on_cpu"] else device)
    algorithms: dict[str, Any] = {one.__name__: one for one in np.random.BitGenerator.__subclasses__()}
    entropy, spawn_key, _ = node["seeds"] or (0, (), 0)
    seeds = np.random.SeedSequence(entropy, spawn_key=spawn_key)
    bit_generator = algorithms[node["state"]["bit_generator"]](seeds)
    if node["of"] == "numpy.Generator":
        return np.random.Generator(bit_generator)
    return np.random.RandomState(bit_generator)


def fill_generator(generator: Any, node: Node) -> None:
    """Set an existing generator to the state in its node."""
    state = node["state"]
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
        seeds: Any = generator.bit_generator.seed_seq
        if node["seeds"] and node["seeds"][2] > seeds.n_children_spawned:
            seeds.spawn(node["seeds"][2] - seeds.n_children_spawned)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy()))


def seed_generator(generator: Any, seed: int) -> None:
    """Reseed a generator of NumPy, Python or torch in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState | random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _as_lists(value) for name, value in state.items()}
    if isinstance(state, list | tuple):
        return list(map(_as_lists, state))
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
