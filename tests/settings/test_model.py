"""The model's size, and what it computes."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppg_mpi import Config, Trainer
from tests.settings.tiny import TinyRun, checks, near, on_every_path
from tests.tasks import CARTPOLE, PROCGEN, Witness

pytestmark = pytest.mark.slow
with_each_mlp = pytest.mark.parametrize("path", ["torch", "fused mlp"])


def dense(inputs, outputs):
    return (inputs + 1) * outputs


def conv(inputs, outputs):
    return dense(3 * 3 * inputs, outputs)


# A Procgen frame is 64 x 64 x 3, and each stack halves its sides. A residual block has two convolutions.
FRAMES = PROCGEN | {"chans": (4,), "blocks": (0,), "outsize": 8}
# By case: the settings, the features that the heads read, and the weights before the heads.
SIZES = {
    "one stack": (FRAMES, 8, conv(3, 4) + dense(32 * 32 * 4, 8)),
    "outsize": (FRAMES | {"outsize": 5}, 5, conv(3, 4) + dense(32 * 32 * 4, 5)),
    "stride": (FRAMES | {"stride": 2}, 8, conv(3, 4) + dense(16 * 16 * 4, 8)),
    "chans and blocks": (
        FRAMES | {"chans": (4, 6), "blocks": (1, 2)},
        8,
        conv(3, 4) + 2 * conv(4, 4) + conv(4, 6) + 4 * conv(6, 6) + dense(16 * 16 * 6, 8),
    ),
    "default blocks": (FRAMES | {"blocks": None}, 8, conv(3, 4) + 4 * conv(4, 4) + dense(32 * 32 * 4, 8)),
    "channel means": (FRAMES | {"encoder": "impala-gap"}, 8, conv(3, 4) + dense(4, 8)),
    "means and maxima": (FRAMES | {"encoder": "impala-peak"}, 8, conv(3, 4) + dense(2 * 4, 8)),
    "mlp on frames": (PROCGEN | {"encoder": "mlp", "hidden_sizes": (2,)}, 2, dense(64 * 64 * 3, 2)),
    "hidden_sizes": (CARTPOLE | {"hidden_sizes": (7, 3)}, 3, dense(4, 7) + dense(7, 3)),
    "gru": (
        CARTPOLE | {"hidden_sizes": (7,), "recurrent": "gru", "recurrent_size": 5},
        5,
        dense(4, 7) + 3 * (dense(7, 5) + dense(5, 5)),
    ),
    "lstm": (
        CARTPOLE | {"hidden_sizes": (7,), "recurrent": "lstm", "recurrent_size": 6},
        6,
        dense(4, 7) + 4 * (dense(7, 6) + dense(6, 6)),
    ),
}


@checks("encoder", "chans", "blocks", "stride", "outsize", "hidden_sizes", "recurrent", "recurrent_size")
@pytest.mark.parametrize("case", SIZES)
def test_the_number_of_weights(case):
    settings, features, expected = SIZES[case]
    with Trainer(Config(**settings | {"arch": "shared", "workers": 1, "num_envs": 2})) as trainer:
        weights = trainer.model.named_parameters()
        assert sum(weight.numel() for name, weight in weights if "_head." not in name) == expected
        assert trainer.model.policy_head.in_features == features


@checks("arch")
@on_every_path
@pytest.mark.parametrize(
    ("arch", "reached"), [("dual", ["value_encoder"]), ("shared", ["policy_encoder"]), ("detach", [])]
)
def test_which_encoder_the_value_loss_trains_in_both_phases(arch, reached, path):
    run = TinyRun(path, rewards=[1], arch=arch, n_pi=1, n_aux_epochs=1)
    with torch.no_grad():
        # The other heads' weights stay zero, so only the value's gradient can reach an encoder.
        run.model.value_head.weight.fill_(1)
        for name, weight in run.model.named_parameters():
            if "encoder" in name and "bias" in name:
                weight.fill_(0.1)
    run.step()
    for update in run.updates:
        trained = {name.split(".")[0] for name, gradient in update.gradients.items() if gradient.any()}
        assert sorted(name for name in trained if "encoder" in name) == reached
    assert len(run.updates) == 2


def one_unit(path, weight=1, **settings):
    """A run whose value is activation(weight x observation). Observations count an episode's steps from 1."""
    run = TinyRun(path, hidden_sizes=(1,), **settings)
    with torch.no_grad():
        run.model.value_encoder.layers[0].weight.fill_(weight)
        run.model.value_head.weight.fill_(1)
    return run


SIGMOID_OF_2 = 1 / (1 + math.exp(-2))


@checks("activation")
@with_each_mlp
@pytest.mark.parametrize(
    ("activation", "x", "y", "slope"),
    [
        ("tanh", -2, -math.tanh(2), 1 - math.tanh(2) ** 2),
        ("relu", -2, 0, 0),
        ("relu", 2, 2, 1),
        ("elu", -2, math.exp(-2) - 1, math.exp(-2)),
        ("elu", 2, 2, 1),
        ("silu", 2, 2 * SIGMOID_OF_2, SIGMOID_OF_2 * (1 + 2 * (1 - SIGMOID_OF_2))),
    ],
)
def test_an_activation_and_its_slope(activation, x, y, slope, path):
    run = one_unit(path, weight=x, rewards=[5], activation=activation)
    assert run.step()["VFStats/VpredMean"] == near(y)
    assert run.updates[0].gradients["value_encoder.layers.0.bias"].item() == near((y - 5) * slope)


@checks("normalize_obs", "normalize_obs_steps")
@with_each_mlp
@pytest.mark.parametrize(
    ("normalize", "values"),
    [
        # The observations are 1 and 2, then 3 and 4, then 5 and 6. Each iteration uses those before it.
        ({}, [1.5, 3.5, 5.5]),
        ({"normalize_obs": True}, [1.5, (3.5 - 1.5) / 0.5, (5.5 - 2.5) / math.sqrt(1.25)]),
        ({"normalize_obs": True, "normalize_obs_steps": 4}, [1.5, (3.5 - 1.5) / 0.5, (5.5 - 1.5) / 0.5]),
        ({"normalize_obs": True, "normalize_obs_steps": 5}, [1.5, 4, (5.5 - 2.5) / math.sqrt(1.25)]),
    ],
    ids=["off", "on", "frozen after one iteration", "frozen after two"],
)
def test_observations_are_standardised_by_those_so_far(normalize, values, path):
    run = one_unit(path, activation="relu", episode_steps=9, workers=2, nstep=2, **normalize)
    assert [run.step()["VFStats/VpredMean"] for _ in range(3)] == near(values)


@checks("normalize_obs")
def test_the_statistics_pool_all_workers():
    with Trainer(Config(**CARTPOLE, normalize_obs=True), extension=Witness) as trainer:
        trainer.step()
        obs = torch.cat([batch.obs for batch in trainer.extension.rollouts]).reshape(64, 4).numpy()
        np.testing.assert_allclose(trainer.model.normalizer.mean, obs.mean(0), atol=1e-6)
        np.testing.assert_allclose(trainer.model.normalizer.std, obs.std(0), atol=1e-6)


@checks("normalize_obs", "model_version")
@with_each_mlp
@pytest.mark.parametrize(("version", "value"), [(2, 10), (1, (7 - 1.5) / 0.5)])
def test_from_version_2_a_standardised_observation_is_clipped_to_ten(version, value, path):
    frozen = {"normalize_obs": True, "normalize_obs_steps": 2, "model_version": version}
    row = one_unit(path, activation="relu", episode_steps=9, nstep=2, **frozen).step(4)
    # The observations are 7 and 8, and this is the smaller of their values.
    assert row["VFStats/VpredMean"] - row["VFStats/VpredStd"] == near(value)


@checks("log_std_init", "model_version")
@on_every_path
@pytest.mark.parametrize(("version", "mean", "half_width"), [(2, 20, 30), (1, 0, 1)])
def test_from_version_2_a_gaussian_starts_in_the_middle_of_its_bounds(version, mean, half_width, path):
    gaussian = {"action_space": spaces.Box(-10, 50, (1,)), "log_std_init": -3, "model_version": version}
    run = TinyRun(path, nstep=200, **gaussian)
    std = half_width * math.exp(-3)
    assert run.step()["Opt/entropy"] == near(0.5 * math.log(2 * math.pi * math.e * std**2))
    # Both margins are more than five standard errors.
    assert np.mean(run.actions) == pytest.approx(mean, abs=0.4 * std)
    assert np.std(run.actions) == pytest.approx(std, rel=0.3)


@checks("last_action")
@pytest.mark.parametrize("kernel", ["torch", "fused"])
def test_the_encoder_reads_the_previous_action_of_the_episode(kernel):
    run = TinyRun("fused impala", kernel=kernel, last_action=True, arch="shared", episode_steps=3, gamma=0)
    with torch.no_grad():
        # The value is then 1 after action 0, and 2 after action 1.
        run.model.policy_encoder.of_last_action.copy_(torch.tensor([[1.0], [2.0]]))
        run.model.value_head.weight.fill_(1 / 4)
    acting = [run.step()["VFStats/VpredMean"] for _ in range(12)]
    expected = [1 + run.actions[step - 1] if step % 3 else 0 for step in range(12)]
    assert acting == near(expected)
    # The target is 0, so the value's gradient is the value that training saw.
    assert [update.value for update in run.updates] == near(expected)
