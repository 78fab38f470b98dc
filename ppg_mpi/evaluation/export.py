"""Exporting a policy as an ONNX file, which maps a batch of raw observations to the most likely actions."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.envs import ActionSpec
from ppg_mpi.envs.observations import Part
from ppg_mpi.envs.tensors import decode, encode_part, leaves
from ppg_mpi.envs.wrapper_state import Scaling
from ppg_mpi.errors import InputError, SharedError, install_hint
from ppg_mpi.evaluation.policy import Policy
from ppg_mpi.models.build import frozen_copy
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.phasic import POLICY, Inputs, required
from ppg_mpi.runs.files import replacing
from ppg_mpi.runs.sources import SavedModel

CHECKED_BATCHES = (1, 5, 32)
CHECKED_STEPS = 3


class Deployed(nn.Module):
    """The module to export: `ObservationSpec.encode`, the model and `ActionSpec.decode`, all in torch."""

    mean: Tensor
    std: Tensor

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        self.model = frozen_copy(saved.model)
        self.observation = saved.source.observation
        self.action = saved.source.action
        self.model.bf16 = False
        for module in self.model.modules():
            if isinstance(module, ImpalaEncoder):
                module.kernel = "torch"
        seen = saved.config.policy_view(self.observation).spec
        self.parts = seen.parts or (Part((), seen.shape),)
        self.scaling = Scaling.of(saved.source.wrappers, self.observation)
        if self.scaling:
            self.register_buffer("mean", torch.from_numpy(self.scaling.mean))
            self.register_buffer("std", torch.from_numpy(self.scaling.std))
        self.masked = bool(saved.config.action_mask or self.action.masked)
        self.recurrent = bool(self.model.state_size)
        self.input_names = ["/".join(["obs", *map(str, part.path)]) for part in self.parts]
        self.output_names = list(_names(self.action, "action"))
        if self.masked:
            self.input_names.append("mask")
        if self.recurrent:
            self.input_names.append("state")
            self.output_names.append("next_state")

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Map one batched tensor for each of `input_names` to one for each of `output_names`."""
        given = dict(zip(self.input_names, inputs, strict=True))
        pieces = {
            part.name: encode_part(self.observation, part, raw).unsqueeze(1)
            for part, raw in zip(self.parts, inputs, strict=False)
        }
        # The model takes whole observations, so zeros stand in for the parts that only the critic sees.
        pieces = {
            part.name: pieces[part.name]
            if part.name in pieces
            else torch.zeros(inputs[0].shape[0], 1, *(part.image.shape if part.image else [part.size]))
            for part in self.observation.parts or self.parts
        }
        obs: Any = pieces if self.observation.kind == "named" else torch.cat(list(pieces.values()), 2)
        if self.scaling:
            obs = ((obs - self.mean) / self.std).clamp(self.scaling.low, self.scaling.high)
        mask, state = (given[name].unsqueeze(1) if name in given else None for name in ("mask", "state"))
        outputs = self.model.run(Inputs(obs, mask, state), POLICY)
        chosen = self.model.distribution.mode(required(outputs.policy)[:, 0])
        actions = leaves(decode(self.action, chosen))
        if not self.recurrent:
            return tuple(actions)
        return (*actions, required(self.model.next_state(outputs, chosen))[:, 0])

    def _image(self, part: Part) -> Any:
        return self.observation if self.observation.kind == "image" else part.image

    def random_inputs(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return a random batch of `count` valid inputs, by input name, for tracing and checking."""
        arrays: list[np.ndarray] = []
        for part in self.parts:
            shape = (count, *part.shape)
            if part.options:
                starts = np.array(part.starts or [part.start])
                arrays.append(
                    rng.integers(starts, starts + (part.sizes or part.choices), (count, len(starts))).reshape(
                        shape
                    )
                )
            elif (image := self._image(part)) and image.dtype == "uint8":
                arrays.append(rng.integers(256, size=shape, dtype=np.uint8))
            else:
                arrays.append(rng.standard_normal(shape, np.float32))
        # The random test inputs get the mean and spread of the training observations, since inputs far from
        # those might all give the same action.
        if self.scaling:
            arrays[0] = self.scaling.undo(arrays[0])
        if self.masked:
            draws = [rng.random((count, size)) for size in self.action.sizes]
            arrays.append(np.hstack([draw >= np.median(draw, 1, keepdims=True) for draw in draws]))
        if self.recurrent:
            arrays.append(np.zeros((count, self.model.state_size), np.float32))
        return dict(zip(self.input_names, arrays, strict=True))


def export(
    saved: SavedModel,
    path: Path,
    metadata_for: Callable[[list[str]], dict[str, str]] = lambda input_names: {},
) -> list[str]:
    """Export the policy, check that the ONNX model gives the same actions, and only then write the file.

    Args:
        saved: The policy to export.
        path: The .onnx file to write.
        metadata_for: Given the names of the model's inputs, returns metadata to store in the file.

    Returns:
        Lines of text that describe the file's inputs and outputs, and how to use them.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError(f"Export needs ONNX ({error}). {install_hint('onnx')}") from None
    deployed = Deployed(saved).eval()
    data = _as_onnx(deployed, metadata_for(deployed.input_names))
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    _check(session, deployed, Policy(saved, checks_wrappers=False))
    try:
        with replacing(path) as temporary:
            temporary.write_bytes(data)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --out a writable path.") from None
    sides = {"input": session.get_inputs(), "output": session.get_outputs()}
    lines = [
        f"{side:7}{one.name}: {one.type} {one.shape}" for side, tensors in sides.items() for one in tensors
    ]
    return lines + _usage(deployed)


def _usage(deployed: Deployed) -> list[str]:
    lines = [
        "Give a batch of observations in the types above. The actions are the likeliest.",
        "Both are those of the environment as it was trained, so keep its wrappers, such as RescaleAction.",
    ]
    if deployed.scaling:
        lines.append("Only NormalizeObservation is inside, so leave that wrapper out.")
    if deployed.masked:
        lines.append("mask is true for each legal action, even if the observation shows that too.")
    if deployed.recurrent:
        lines.append("state is zeros when an episode starts, and from then on the last next_state.")
    return lines


def _as_onnx(deployed: Deployed, metadata: dict[str, str]) -> bytes:
    example = tuple(map(torch.from_numpy, deployed.random_inputs(3, np.random.default_rng(0)).values()))
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            program = torch.onnx.export(
                deployed, example, input_names=deployed.input_names, output_names=deployed.output_names,
                dynamic_shapes=(tuple({0: batch} for _ in example),), dynamo=True, verbose=False,
            )  # fmt: skip
        except Exception as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise SharedError(
                f"torch cannot export this model: {cause}. Use only operations that ONNX has."
            ) from error
    assert program is not None
    program.model.doc_string = " ".join(_usage(deployed))
    proto = program.model_proto
    _drop_debug_notes(proto)
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    return proto.SerializeToString()


def _drop_debug_notes(message: Any) -> None:
    """Remove the metadata at every depth of an ONNX model. Torch puts stack traces with local paths there."""
    for field, value in message.ListFields():
        if field.name == "metadata_props":
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                _drop_debug_notes(child)


def _check(session: Any, deployed: Deployed, policy: Policy) -> None:
    """Compare the ONNX model's actions with those of `Policy.act`, which has its own encoding code."""
    rng = np.random.default_rng(1)
    wrong = 0
    for count in CHECKED_BATCHES:
        # The exported model may disagree with the policy once, since rounding can break a near-tie between
        # actions. With `last_action` their states would then differ, so the comparison starts again.
        while found := _first_disagreements(session, deployed, policy, count, rng):
            wrong += found
            if wrong > 1:
                raise SharedError(
                    f"The exported model disagrees with the policy on {wrong} random inputs, so no file was "
                    "written. An encoder that draws random numbers, or precision=bf16, can cause that."
                )


def _first_disagreements(
    session: Any, deployed: Deployed, policy: Policy, count: int, rng: np.random.Generator
) -> int:
    """Run both models on `count` random input sequences, until a step at which their actions differ.

    Return the number of rows that differ at that step, or 0 if all steps agree.
    """
    policy.reset()
    state: dict[str, np.ndarray] = {}
    for _ in range(CHECKED_STEPS):
        inputs = deployed.random_inputs(count, rng) | state
        outputs = session.run(None, inputs)
        state = {"state": outputs.pop()} if deployed.recurrent else {}
        expected = policy.act(_nested(deployed.parts, list(inputs.values())), True, mask=inputs.get("mask"))
        pairs = zip(outputs, leaves(expected), strict=True)
        agreeing = np.all([np.isclose(a, b, 1e-3, 1e-4).reshape(count, -1).all(1) for a, b in pairs], 0)
        if not agreeing.all():
            return int((~agreeing).sum())
    return 0


def _names(spec: ActionSpec, name: str) -> Iterator[str]:
    if not spec.parts:
        yield name
    for key, part in zip(spec.keys, spec.parts, strict=True):
        yield from _names(part, f"{name}/{key}")


def _nested(parts: tuple[Part, ...], arrays: list[np.ndarray]) -> Any:
    """Nest the parts' arrays into one batch of observations. A tuple becomes a dict with integer keys."""
    top: dict[Any, Any] = {}
    for part, array in zip(parts, arrays, strict=False):
        *keys, last = ("obs", *part.path)
        table = top
        for key in keys:
            table = table.setdefault(key, {})
        table[last] = array
    return top["obs"]
