import copy
import io

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ppg_mpi.errors import InputError
from ppg_mpi.kernels import library
from ppg_mpi.kernels.encoder import why_not_covered
from ppg_mpi.models.impala import ImpalaEncoder
from tests.kernels.encoders import noise
from tests.support import GOLDEN

SHAPE = (8, 8, 3)
FRAMES = noise(5, SHAPE)


def small(kernel="auto", **options):
    torch.manual_seed(0)
    return ImpalaEncoder(SHAPE, (4, 4), 8, kernel=kernel, **options)


def is_fused(features):
    return "FusedPass" in features.grad_fn.name()


def test_names_and_shapes_are_those_of_the_golden_weights():
    prefix = "weights/policy_encoder."
    with np.load(GOLDEN / "ppg_inputs.npz") as golden:
        expected = {
            name.removeprefix(prefix): golden[name].shape for name in golden if name.startswith(prefix)
        }
    assert {name: weight.shape for name, weight in small().state_dict().items()} == expected


def test_initial_weights():
    encoder = ImpalaEncoder()
    assert sum(parameter.numel() for parameter in encoder.parameters()) == 622_144
    for name, parameter in encoder.named_parameters():
        if name.endswith("bias"):
            assert not parameter.any()
        else:
            norm = 1.4 if "dense" in name else 1.0 if "entry" in name else 6**-0.25
            torch.testing.assert_close(parameter.flatten(1).norm(dim=1), torch.full([len(parameter)], norm))


@pytest.mark.parametrize("kernel", ["torch", "fused"])
@pytest.mark.parametrize("pool", [False, True])
def test_the_network_written_out(kernel, pool):
    encoder = small(kernel, pool=pool)
    weights = encoder.state_dict()

    def conv(name, x):
        return F.conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], padding=1)

    x = FRAMES.permute(0, 3, 1, 2).contiguous() / 255
    for stack in ("stack0", "stack1"):
        x = F.max_pool2d(conv(f"{stack}.entry", x), 3, 2, 1)
        for block in (f"{stack}.block0", f"{stack}.block1"):
            x = x + conv(f"{block}.conv1", conv(f"{block}.conv0", x.relu()).relu())
    x = x.mean((2, 3)) if pool else x.reshape(5, -1)
    torch.testing.assert_close(encoder(FRAMES), F.linear(x.relu(), weights["dense.weight"]).relu())


def test_auto_is_fused_and_torch_is_not():
    assert is_fused(small()(FRAMES))
    assert not is_fused(small("torch")(FRAMES))


def test_a_used_encoder_can_be_copied_and_saved_whole():
    encoder = small("fused")
    expected = encoder(FRAMES)
    torch.save(encoder, io.BytesIO())
    duplicate = copy.deepcopy(encoder)
    torch.nn.init.zeros_(encoder.stack0.entry.weight)
    assert not encoder(FRAMES).any()
    assert torch.equal(duplicate(FRAMES), expected)


def under_autocast(encoder):
    with torch.autocast("cpu", torch.bfloat16):
        return encoder(FRAMES)


def with_a_hook(encoder):
    encoder.stack1.block0.register_forward_hook(lambda layer, inputs, output: 2 * output)
    return encoder(FRAMES)


def with_weight_norm(encoder):
    torch.nn.utils.parametrizations.weight_norm(encoder.stack0.entry)
    return encoder(FRAMES)


def without_a_bias(encoder):
    encoder.dense.bias = None
    return encoder(FRAMES)


def with_another_head(encoder):
    encoder.dense = torch.nn.Linear(16, 3)
    return encoder(FRAMES)


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda encoder: encoder(FRAMES / 255), "uint8"),
        (lambda encoder: encoder.double()(FRAMES), "float64"),
        (lambda encoder: torch.tensor(encoder.to("meta")(FRAMES.to("meta")).shape), "on meta"),
        (lambda encoder: torch.vmap(encoder)(FRAMES[None]), "torch.func"),
        (under_autocast, "autocast"),
        (with_a_hook, "hooks"),
        (with_weight_norm, "replaced"),
        (without_a_bias, "not None"),
        (with_another_head, r"\(3, 16\)"),
    ],
)
def test_what_the_kernel_cannot_do_falls_back_or_is_refused(use, reason):
    assert torch.equal(use(small("auto")), use(small("torch")))
    with pytest.raises(ValueError, match=f"kernel='fused' cannot run: .*{reason}"):
        use(small("fused"))


def test_float_frames_are_not_rescaled():
    encoder = small()
    torch.testing.assert_close(encoder(FRAMES.double() / 255), encoder(FRAMES))


def test_it_compiles_to_one_graph():
    encoder = small()
    torch.testing.assert_close(
        torch.compile(encoder, fullgraph=True, backend="eager")(FRAMES), encoder(FRAMES)
    )


@pytest.mark.parametrize(
    ("obs_shape", "chans", "reason"),
    [
        ((8, 8, 3), (2,) * 9, "8 stacks"),
        ((2, 513, 1), (2,), "512 pixels"),
        ((2, 2, 1025), (2,), "1024 channels"),
    ],
)
def test_shapes_that_are_not_covered(obs_shape, chans, reason):
    assert reason in why_not_covered(obs_shape, chans)
    assert not is_fused(ImpalaEncoder(obs_shape, chans, 4)(noise(1, obs_shape)))
    with pytest.raises(ValueError, match=reason):
        ImpalaEncoder(obs_shape, chans, 4, kernel="fused")


def test_a_missing_library(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "__file__", str(tmp_path / "library.py"))
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    assert "not built" in why_not_covered(SHAPE, (4, 4))
    assert not is_fused(small()(FRAMES))
    with pytest.raises(ValueError, match="install a C compiler"):
        small("fused")
    (tmp_path / "_native.abi3.so").write_text("damaged")
    assert "does not load" in why_not_covered(SHAPE, (4, 4))


def test_an_unknown_instruction_set_is_refused_at_the_start(monkeypatch):
    monkeypatch.setenv("PPG_MPI_ISA", "mmx")
    with pytest.raises(InputError, match=r"PPG_MPI_ISA is 'mmx'.*portable"):
        why_not_covered(SHAPE, (4, 4))


@pytest.mark.parametrize(
    "bad",
    [
        {"obs_shape": (8, 8)},
        {"obs_shape": (8, 0, 3)},
        {"chans": ()},
        {"chans": (4, 0)},
        {"outsize": 0},
        {"kernel": "fast"},
    ],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must"):
        ImpalaEncoder(**bad)


@pytest.mark.parametrize("kernel", ["torch", "fused"])
@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (FRAMES[0], "shape"),
        (FRAMES.permute(0, 3, 1, 2), "shape"),
        (FRAMES.long(), "int64"),
        (FRAMES.numpy(), "ndarray"),
    ],
)
def test_bad_frames_are_refused(kernel, frames, message):
    with pytest.raises(ValueError, match=message):
        small(kernel)(frames)
