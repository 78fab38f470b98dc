"""The fused encoder's arithmetic against float64 torch, on every instruction set that this CPU runs."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ppg_mpi.envs import GAMES, make_envs
from ppg_mpi.kernels import library
from ppg_mpi.models.impala import ImpalaEncoder
from tests.kernels.encoders import encoder_with_biases, evaluate, noise

TOLERANCE = 1e-4


class CloseCalls(TorchFunctionMode):
    """Notes whether any relu or max-pool decided by less than float32 can resolve.

    The gradient jumps at such a decision, so no float32 code, torch's included, need agree with float64
    there. Exact zeros and exact ties do not count: the kernel has to get those right.
    """

    found = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.relu:
            self.note(args[0].abs(), args[0])
        elif function is torch.Tensor.max:
            self.note(result.values[..., None] - args[0], args[0])
        elif function is F.max_pool2d:
            windows = F.pad(args[0], (1, 1, 1, 1), value=-torch.inf).unfold(2, 3, 2).unfold(3, 3, 2)
            self.note(result[..., None, None] - windows, args[0])
        return result

    def note(self, margins, values):
        margins = margins / values.square().mean().sqrt()
        self.found |= bool(((margins > 1e-12) & (margins < 2e-6)).any())


def in_float64(encoder):
    reference = copy.deepcopy(encoder).double()
    reference.kernel = "torch"
    return reference


def clear_frames(encoder, candidates, count):
    """The first `count` frames without a close call. Only the reference has a say in the choice."""
    reference = in_float64(encoder)

    def is_clear(frame):
        with torch.no_grad(), CloseCalls() as close_calls:
            reference(frame[None])
        return not close_calls.found

    frames = list(itertools.islice(filter(is_clear, candidates), count))
    assert len(frames) == count
    return torch.stack(frames)


def mismatches(encoder, frames, floor=0.0):
    """(instruction set, name) for the features and for each gradient that is not within the tolerance.

    Errors are relative to the tensor's own norm, or to `floor` times the largest norm if that is more.
    """
    expected = evaluate(in_float64(encoder), frames)
    least_scale = floor * max(wanted.norm() for wanted in expected.values())
    found = []
    for isa in library.instruction_sets():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PPG_MPI_ISA", isa)
            results = evaluate(copy.deepcopy(encoder), frames)
        for name, wanted in expected.items():
            if not (results[name] - wanted).norm() <= TOLERANCE * max(wanted.norm(), least_scale):
                found.append((isa, name))
    return found


def assert_all_but_close_calls_match(encoder, frames):
    """For smooth pictures, which nearly all have close calls. Those seldom matter: they spoil a gradient
    in a few frames of a hundred, for float32 torch too, whereas mishandled ties would spoil most frames."""
    matched, spoiled = 0, []
    for frame in frames:
        if found := mismatches(encoder, frame[None]):
            assert all(name != "features" for _, name in found)
            spoiled.append(found)
        elif (matched := matched + 1) == 3:
            break
    assert matched == 3 and len(spoiled) <= 2, spoiled


@pytest.fixture(autouse=True)
def native_library():
    assert library.why_unavailable() is None


@pytest.mark.parametrize(
    ("obs_shape", "chans", "pool", "count"),
    [
        ((64, 64, 3), (16, 32, 32), False, 3),
        ((64, 64, 3), (16, 32, 32), True, 2),
        ((64, 64, 3), (32, 64, 64), False, 1),
        ((32, 32, 3), (64, 128, 128), False, 1),
        ((84, 84, 4), (16, 32, 32), False, 1),
        ((8, 8, 3), (4, 4), False, 70),
    ],
)
def test_the_shapes_that_people_train(obs_shape, chans, pool, count):
    encoder = encoder_with_biases(obs_shape, chans, 256, pool=pool)
    assert not mismatches(encoder, clear_frames(encoder, noise(100 + count, obs_shape), count))


@pytest.mark.parametrize("obs_shape", [(64, 64, 3), (33, 67, 4)])
def test_a_strided_first_layer(obs_shape):
    encoder = encoder_with_biases(obs_shape, (16, 32), 64, stride=2)
    assert not mismatches(encoder, clear_frames(encoder, noise(100, obs_shape), 3))


@given(
    blocks=st.lists(st.integers(0, 2), min_size=1, max_size=3), count=st.integers(1, 20), peaks=st.booleans()
)
def test_fewer_blocks_and_peaks(blocks, count, peaks):
    encoder = encoder_with_biases(
        (24, 20, 3), (16, 20, 8)[: len(blocks)], 32, blocks=blocks, pool=peaks, peaks=peaks
    )
    assert not mismatches(encoder, clear_frames(encoder, noise(30 + 3 * count, (24, 20, 3)), count))


@given(
    obs_shape=st.tuples(st.integers(1, 36), st.integers(1, 36), st.integers(1, 7)),
    chans=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    outsize=st.integers(1, 70),
    pool=st.booleans(),
    stride=st.sampled_from([1, 2]),
    count=st.integers(1, 20),
    threads=st.integers(1, 3),
)
@example(obs_shape=(1, 1, 1), chans=[1], outsize=1, pool=False, stride=1, count=1, threads=2)
@example(obs_shape=(2, 20, 1), chans=[1], outsize=1, pool=False, stride=1, count=2, threads=1)
@example(obs_shape=(4, 20, 1), chans=[1], outsize=1, pool=False, stride=1, count=9, threads=1)
@example(obs_shape=(3, 512, 1), chans=[3] * 8, outsize=9, pool=False, stride=1, count=2, threads=1)
@example(obs_shape=(5, 6, 33), chans=[49, 3], outsize=65, pool=True, stride=1, count=35, threads=2)
def test_any_shape(obs_shape, chans, outsize, pool, stride, count, threads):
    encoder = encoder_with_biases(obs_shape, chans, outsize, pool=pool, stride=stride)
    frames = clear_frames(encoder, noise(30 + 3 * count, obs_shape), count)
    torch.set_num_threads(threads)
    try:
        # With one or two channels a whole gradient can cancel to nothing, which leaves it no scale.
        assert not mismatches(encoder, frames, floor=0.01 if min(chans) <= 2 else 0)
    finally:
        torch.set_num_threads(1)


@functools.cache
def procgen_frames(game):
    envs = make_envs(game, 5, seed=0)
    for actions in np.random.default_rng(0).integers(15, size=(10, 5)):
        envs.step(actions)
    frames = torch.tensor(envs.observe())
    envs.close()
    return frames


@pytest.mark.parametrize("biases", ["zero", "trained"])
def test_procgen_frames(biases):
    torch.manual_seed(0)
    encoder = ImpalaEncoder(kernel="fused") if biases == "zero" else encoder_with_biases()
    for game in GAMES:
        assert_all_but_close_calls_match(encoder, procgen_frames(game))


@pytest.mark.parametrize("side", [32, 29, 31])
@pytest.mark.parametrize("background", [0, 90])
def test_a_sprite_on_a_flat_background(side, background):
    """Every pool window ties, and on black, with the initial biases, every relu sits exactly at its kink."""
    torch.manual_seed(0)
    encoder = ImpalaEncoder((side, side, 3), (16, 32), 32, kernel="fused")
    frames = torch.full((5, side, side, 3), background, dtype=torch.uint8)
    for place, (frame, sprite) in enumerate(zip(frames, noise(5, (3, 3, 3)), strict=True)):
        frame[6 * place : 6 * place + 3, 5:8] = sprite
    assert_all_but_close_calls_match(encoder, frames)
