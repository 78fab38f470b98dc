"""The fused encoder keeps weights and reuses buffers. None of that may show in its results."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ppg_mpi.kernels import buffers, library, threads
from tests.kernels.encoders import encoder_with_biases, evaluate, gradients, loss_of, noise

SHAPE = (13, 10, 3)  # Tiles hang over both edges, and no channel count fills its vectors.
FRAMES = noise(21, SHAPE)


def new_encoder(seed=0):
    return encoder_with_biases(SHAPE, (5, 18), 12, seed=seed)


@pytest.fixture(params=library.instruction_sets() or ["portable"])
def encoder(request, monkeypatch):
    monkeypatch.setenv("PPG_MPI_ISA", request.param)
    return new_encoder()


def assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_frames_features_depend_on_nothing_else(encoder):
    expected = encoder(FRAMES).detach()
    with torch.inference_mode():
        assert_identical(torch.cat([encoder(frame[None]) for frame in FRAMES]), expected)
        torch.set_num_threads(3)
        assert_identical(encoder(FRAMES), expected)


@pytest.mark.parametrize("count", [3, 50, 131, 800])
def test_threads_change_no_bit(count, encoder):
    frames = noise(count, SHAPE)
    # Its dense layer is wide enough to give each thread a share.
    wide = encoder_with_biases(SHAPE, (18,), 70, stride=2)
    alone = [evaluate(model, frames) for model in (encoder, wide)]
    for number in (2, 3, 5):
        with threads.using(number):
            assert_identical([evaluate(model, frames) for model in (encoder, wide)], alone)


def test_edits_that_autograd_cannot_see_are_noticed(encoder):
    for parameter in encoder.parameters():
        before = encoder(FRAMES)
        parameter.data.numpy()[...] *= 1.01
        assert not torch.equal(encoder(FRAMES), before)
        assert_identical(evaluate(encoder, FRAMES), evaluate(copy.deepcopy(encoder), FRAMES))


def test_nan_in_any_layer_shows_and_leaves_no_trace(encoder):
    expected = evaluate(encoder, FRAMES)
    for parameter in encoder.parameters():
        spoiled = parameter.data.view(-1)
        kept, spoiled[-1] = spoiled[-1].item(), torch.nan
        results = evaluate(encoder, FRAMES)
        reference = copy.deepcopy(encoder)
        reference.kernel = "torch"
        assert_identical(results["features"].isnan(), reference(FRAMES).isnan())
        assert results["features"].isnan().any()
        with torch.no_grad():  # This way leaves its maps where the next backward pass will work.
            assert encoder(FRAMES).isnan().any()
        spoiled[-1] = kept
        assert_identical(evaluate(encoder, FRAMES), expected)


def test_graphs_that_are_alive_together_stay_apart(encoder):
    cases = [(encoder, FRAMES), (new_encoder(seed=1), FRAMES[:4]), (new_encoder(seed=2), FRAMES[9:])]
    expected = [evaluate(copy.deepcopy(model), frames) for model, frames in cases]
    losses = [loss_of(model(frames)) for model, frames in cases]
    encoder(FRAMES.flip(0))
    for loss, (model, _), wanted in zip(losses, cases, expected, strict=True):
        loss.backward()
        del wanted["features"]
        assert_identical(gradients(model), wanted)


def test_a_retained_graph_goes_backward_twice(encoder):
    once = evaluate(copy.deepcopy(encoder), FRAMES)
    loss = loss_of(encoder(FRAMES))
    loss.backward(retain_graph=True)
    encoder(FRAMES.flip(0))
    loss.backward()
    assert_identical(gradients(encoder), {name: 2 * once[name] for name in gradients(encoder)})
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("power", [torch.clone, torch.square])
def test_gradients_of_gradients_are_refused(power, encoder):
    """Even where the loss is linear in the features, so that autograd sees nothing to differentiate."""
    with pytest.raises(RuntimeError, match="kernel='torch'"):
        torch.autograd.grad(power(encoder(FRAMES)).sum(), encoder.dense.weight, create_graph=True)


def test_weights_changed_between_the_passes_are_refused(encoder):
    loss = loss_of(encoder(FRAMES))
    torch.nn.init.zeros_(encoder.stack1.entry.weight)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    loss = loss_of(encoder(FRAMES))
    encoder.stack1.entry.weight.data = torch.zeros(1)
    with pytest.raises(ValueError, match=r"float32 \(18, 5, 3, 3\) weight"):
        loss.backward()


def test_frozen_weights_get_no_gradient(encoder):
    expected = evaluate(encoder, FRAMES)
    encoder.stack0.requires_grad_(False)
    expected |= {name: None for name in expected if name.startswith("stack0")}
    assert_identical(evaluate(encoder, FRAMES), expected)
    assert not encoder.requires_grad_(False)(FRAMES).requires_grad


def test_strided_frames_weights_and_gradients(encoder):
    expected = evaluate(encoder, FRAMES)
    encoder.to(memory_format=torch.channels_last)
    encoder.dense.weight.data = encoder.dense.weight.data.T.contiguous().T
    strided = FRAMES.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    assert_identical(evaluate(encoder, strided), expected)
    ones = torch.ones(12, len(FRAMES)).T
    assert_identical(
        *(torch.autograd.grad(encoder(FRAMES), encoder.dense.weight, g) for g in (ones, ones.contiguous()))
    )


def test_an_empty_batch(encoder):
    evaluate(encoder, FRAMES)
    results = evaluate(encoder, FRAMES[:0])
    assert results.pop("features").shape == (0, 12)
    assert not any(gradient.any() for gradient in results.values())


def test_activation_checkpointing(encoder):
    expected = evaluate(copy.deepcopy(encoder), FRAMES)
    loss_of(checkpoint(encoder, FRAMES, use_reentrant=False)).backward()
    del expected["features"]
    assert_identical(gradients(encoder), expected)


def test_python_threads_share_no_buffer(encoder):
    models = [encoder, new_encoder(seed=1)]
    expected = [evaluate(model, FRAMES) for model in models]

    def repeat(model):
        torch.set_num_threads(1)
        return [evaluate(model, FRAMES) for _ in range(10)]

    with ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(repeat, models)), [[results] * 10 for results in expected])


def test_steps_after_the_first_allocate_no_buffer(encoder, monkeypatch):
    evaluate(encoder, FRAMES)
    monkeypatch.setattr(buffers, "aligned_zeros", lambda size: pytest.fail(f"allocated {size} bytes"))
    kept_losses = []
    for count in (21, 5, 21):
        kept_losses.append(loss_of(encoder(FRAMES[:count])))
        kept_losses[-1].backward()
        encoder(FRAMES)  # A graph that is dropped returns its tape too.
