"""Reads OpenAI's model.jd, a pickle of a whole model, without running any of the code that it names.

torch's own safe loader does not support the pickle protocol of these files. Here every class that may appear
is replaced by an inert record, and tensors are rebuilt from their bytes.
"""

import io
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.errors import InputError

LARGEST_BYTES = 2**31
THEIR_NAMES = (
    "ppg.PhasicValueModel", "impala_cnn.ImpalaEncoder", "impala_cnn.ImpalaCNN", "impala_cnn.CnnDownStack",
    "impala_cnn.CnnBasicBlock", "distr_builder._make_categorical",
)  # fmt: skip
INERT = {
    *(f"{package}.{name}" for package in ("ppo_ewma", "phasic_policy_gradient") for name in THEIR_NAMES),
    *(
        "functools.partial",
        "gym3.types.Real",
        "gym3.types.TensorType",
        "gym3.types.Discrete",
        "torch.FloatStorage",
    ),
    *(f"torch.nn.modules.{name}" for name in ("conv.Conv2d", "linear.Linear", "container.ModuleList")),
}


def read_openai_model(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the settings of the model's architecture, and its weights under this package's names."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > LARGEST_BYTES:
                raise ValueError("the archive unpacks to over 2 GiB, too much for a PPG model")
            return _translate(_Unpickler(archive).load())
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    except Exception as error:  # Catch everything, since a damaged pickle can raise nearly any exception.
        raise InputError(
            f"{path} is not a model.jd of OpenAI's PPG in torch's zip format ({error!r:.100}). "
            "Give such a file, a run folder, or a .safetensors file of a run."
        ) from None


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        self._archive = archive
        self._folder = name.removesuffix("data.pkl")
        data = archive.read(name)
        self._storages: dict[str, Tensor] = {}
        # Refuse a pickle with a huge memo index, for which the unpickler would allocate an equally huge
        # table.
        if any(
            code.name.endswith("PUT") and int(index or 0) > len(data)
            for code, index, _ in pickletools.genops(data)
        ):
            raise ValueError("its pickle has an impossible index, so the file is damaged")
        super().__init__(io.BytesIO(data))

    def find_class(self, module: str, name: str) -> Any:
        # Create the stand-ins for torch's rebuild functions anew at each call, because a pickle can set
        # attributes on any object it is given.
        rebuilders = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, strides, *_: _view(
                storage, offset, shape, strides
            ),
        }
        full_name = f"{module}.{name}"
        if full_name in INERT:
            return type(
                name,
                (),
                {
                    "__init__": lambda *_: None,
                    "__setstate__": lambda self, state: setattr(self, "state", state),
                },
            )
        if full_name not in rebuilders:
            raise InputError(
                f"names {full_name!r:.80}, which is not part of OpenAI's models. The file is refused, and "
                "none of its code was run."
            )
        return rebuilders[full_name]

    def persistent_load(self, saved_id: Any) -> Tensor:
        key = saved_id[2]
        if key not in self._storages:
            self._storages[key] = torch.tensor(
                np.frombuffer(self._archive.read(f"{self._folder}data/{key}"), "<f4")
            )
        return self._storages[key]


def _view(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    # torch.as_strided itself checks that the file's offset and strides stay within the storage.
    view = torch.as_strided(storage, shape, strides, offset)
    if view.numel() > storage.numel():
        raise ValueError("a tensor is larger than its storage, so the file is damaged")
    return view


def _translate(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    def child(module: Any, path: str) -> Any:
        for name in path.split("."):
            module = module.state["_modules"][name]
        return module

    dual = "vf_enc" in model.state["_modules"]
    stacks = range(len(child(model, "pi_enc.cnn.stacks").state["_modules"]))
    layers = {
        "policy_head": "pi_head",
        "aux_value_head": "aux_vf_head",
        "value_head": "vf_vhead" if dual else "pi_vhead",
    }
    encoders = {"policy_encoder": "pi_enc.cnn"}
    if dual:
        encoders["value_encoder"] = "vf_enc.cnn"
    for ours, theirs in encoders.items():
        layers[f"{ours}.dense"] = f"{theirs}.dense"
        for s in stacks:
            if len(child(model, f"{theirs}.stacks.{s}.blocks").state["_modules"]) != 2:
                raise InputError(
                    "has other than two blocks in a stack, which ppg_mpi's encoder cannot have. Give a model "
                    "with OpenAI's standard IMPALA encoder."
                )
            layers[f"{ours}.stack{s}.entry"] = f"{theirs}.stacks.{s}.firstconv"
            layers |= {
                f"{ours}.stack{s}.block{b}.conv{c}": f"{theirs}.stacks.{s}.blocks.{b}.conv{c}"
                for b in (0, 1)
                for c in (0, 1)
            }
    weights = {
        f"{ours}.{kind}": child(model, theirs).state["_parameters"][kind].clone()
        for ours, theirs in layers.items()
        for kind in ("weight", "bias")
    }
    if dual:
        arch = "dual"
    elif model.state.get("detach_value_head"):
        arch = "detach"
    else:
        arch = "shared"
    settings = {
        "arch": arch,
        "chans": [len(weights[f"policy_encoder.stack{s}.entry.bias"]) for s in stacks],
        "outsize": len(weights["policy_encoder.dense.bias"]),
    }
    return settings, weights
