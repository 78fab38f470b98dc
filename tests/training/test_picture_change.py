from types import SimpleNamespace
from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from ppg_mpi import Config, Trainer
from ppg_mpi.config.presets import PRESETS
from ppg_mpi.data.batch import Batch
from ppg_mpi.errors import InputError
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.phasic import Outputs
from ppg_mpi.training.objectives import ChangePrediction
from ppg_mpi.training.picture_change import NO_TARGET, change_targets
from tests.kernels.encoders import noise
from tests.tasks import fingerprint, train_fn, trained

ON = {"encoder": "impala-peak", "change_coef": 1, "log_dir": None}


def targets(frames, done, task=None, **settings):
    """The same from C and from torch. The last of `frames` is what the last step led to."""
    real = torch.ones_like(done)
    rollout = Batch(
        frames[:, :-1], last_obs=frames[:, -1:], done=done, real=real, action=real.long(), task=task, worker=0
    )
    plain = change_targets(rollout, Config(**ON, **settings), in_c=False)
    assert change_targets(rollout, Config(**ON, **settings), in_c=True).equal(plain)
    return plain


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 4), st.integers(1, 2), st.integers(1, 3))
def test_a_target_for_each_place_of_the_map(height, width, channels, stride, stacks):
    torch.manual_seed(0)
    frames, done = (torch.rand(2, 4, height, width, channels) < 0.1).byte(), torch.zeros(2, 3, dtype=bool)
    with patch("ppg_mpi.training.picture_change.MOST_CHANGE", 2):  # Such noise would pass for a moving view.
        found = targets(frames, done, stride=stride, chans=(2,) * stacks)
    differs, cell = frames.diff(dim=1).any(-1).float(), stride * 2**stacks
    shares = F.avg_pool2d(F.pad(differs, (0, -width % cell, 0, -height % cell)), cell)
    torch.testing.assert_close(found, shares.sqrt().flatten(2))
    encoder = ImpalaEncoder(frames.shape[2:], (2,) * stacks, 2, pool=True, peaks=True, stride=stride)
    assert encoder(frames[0], with_map=True)[1].shape[2] == found.shape[2]


@pytest.mark.parametrize("stacks", [7, 8])
def test_counts_of_pixels_do_not_overflow_in_a_large_cell(stacks):
    frames = torch.arange(2, dtype=torch.uint8).view(1, 2, 1, 1, 1).repeat(1, 1, 2**stacks, 2**stacks, 3)
    with patch("ppg_mpi.training.picture_change.MOST_CHANGE", 2):
        found = targets(frames, torch.tensor([[False]]), chans=(2,) * stacks)
    assert found.tolist() == [[[1]]]


@pytest.mark.parametrize(("pixels", "has_targets"), [(9, True), (10, False)])
def test_no_target_at_an_episodes_end_or_while_the_view_moves(pixels, has_targets):
    frames, done = torch.zeros(1, 4, 64, dtype=torch.uint8), torch.tensor([[False, False, True]])
    frames[0, 1, :pixels], frames[0, 3] = 1, 2
    frames = frames.view(1, 4, 8, 8, 1)
    change = targets(frames, done)
    assert (change[0, :, 0] != NO_TARGET).tolist() == [has_targets, has_targets, False]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 24)), min_size=1, max_size=6))
def test_each_task_of_a_list_gets_the_targets_that_it_would_get_alone(rows):
    frames = torch.zeros(len(rows), 2, 64, dtype=torch.uint8)
    for row, (_, pixels) in enumerate(rows):
        frames[row, 1, :pixels] = 1
    frames = frames.view(-1, 2, 8, 8, 1)
    task = torch.tensor(rows)[:, :1]
    done = torch.zeros_like(task, dtype=bool)
    together = targets(frames, done, task)
    for index in task.unique():
        own = task[:, 0] == index
        assert together[own].equal(targets(frames[own], done[own]))


@pytest.mark.parametrize(
    ("game", "scrolls"),
    [("starpilot", True), ("coinrun", True), ("bossfight", False), ("fruitbot,starpilot,bigfish", False)],
)
def test_a_game_that_scrolls_trains_as_it_would_without(game, scrolls):
    def encoder(weight):
        sizes = {"workers": 1, "nstep": 16, "interacts_total": 512, "seed": 0, "change_coef": weight}
        return fingerprint(trained(PRESETS["rapid"] | sizes | {"env_name": game}).model.policy_encoder)

    assert (encoder(1) == encoder(100)) == scrolls


@pytest.mark.parametrize("of_features", [0, 1])
def test_the_maps_gradient_is_torchs(of_features):
    def gradients(kernel):
        torch.manual_seed(0)
        encoder = ImpalaEncoder((9, 8, 3), (5, 6), 4, pool=True, peaks=True, kernel=kernel)
        features, last_map = encoder(noise(3, (9, 8, 3)), with_map=True)
        loss = (last_map * torch.randn(last_map.shape)).sum()
        (loss + features.sum() if of_features else loss).backward()
        return [weight.grad for name, weight in encoder.named_parameters() if "stack" in name]

    torch.testing.assert_close(gradients("fused"), gradients("torch"), atol=1e-4, rtol=1e-4)


def test_the_loss_reads_the_action_taken_and_only_steps_with_a_target():
    target, action = torch.tensor([[[0.0, 1]], [[1, 0]], [[NO_TARGET] * 2]]), torch.tensor([[0], [1], [0]])
    head, outputs = torch.nn.Linear(1, 3), Outputs(last_map=torch.ones(3, 1, 1, 2))
    head.weight.data, head.bias.data = torch.tensor([[1.0], [2], [-3]]), torch.tensor([0, -0.5, 2])
    objective = ChangePrediction(Config(**ON | {"change_coef": 2}), SimpleNamespace(change_head=head))
    for change, expected in (target, 2 * 0.375 / 0.25), (torch.full_like(target, NO_TARGET), 0):
        batch = Batch(target, worker=0, action=action, change=change, real=action >= 0)
        assert objective(batch, outputs, log=True).loss.item() == pytest.approx(expected, 1e-3)


class Lamp(gymnasium.Env):
    """Action 1 moves a dot to the other corner of its cell, or back. Nothing pays."""

    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(8, size=2)
        return self.step(0)[0], {}

    def step(self, action):
        self.place ^= action
        frame = np.zeros((8, 8, 1), np.uint8)
        frame[tuple(self.place)] = 255
        return frame, 0.0, self.np_random.random() < 0.1, False, {}


@pytest.mark.parametrize("more", [{}, {"recurrent": "gru", "recurrent_size": 4}, {"precision": "bf16"}])
def test_it_learns_where_the_player_is_without_a_reward(more):
    rows, small = [], {"chans": (8,), "blocks": (0,), "outsize": 4, "workers": 1, "nstep": 8, "lr": 0.02}
    train_fn(
        preset="rapid",
        **ON,
        **small,
        **more,
        env_fn=Lamp,
        distribution_mode="hard",
        interacts_total=2560,
        seed=0,
        callback=rows.append,
    )
    assert rows[-1]["Opt/change_unexplained"] < 0.5 < rows[0]["Opt/change_unexplained"]


@pytest.mark.parametrize(
    "settings",
    [{"encoder": "impala"}, {"env_name": "CartPole-v1"}],
)
def test_it_is_refused_where_it_cannot_work(settings):
    with pytest.raises(InputError, match="change_coef=0"):
        Trainer(Config(**ON | settings))
