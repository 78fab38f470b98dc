"""A user's layers train as they would in a plain torch loop, or are refused by name before the run."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ppg_mpi import Config, Extension, Phase, Trainer, load_policy, train_fn
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.runs.folder import read_run
from tests.support import ROOT
from tests.tasks import CARTPOLE, Witness, fingerprint, trained

pytestmark = pytest.mark.slow
ONE_UPDATE = CARTPOLE | {"interacts_total": 64, "nminibatch": 1, "n_pi": 0, "arch": "shared"}


def with_layer(layer):
    return lambda shape: nn.Sequential(nn.Linear(shape[0], 8), layer(), nn.Tanh())


class Modes(nn.Identity):
    """Notes its mode, with and without a gradient."""

    def __init__(self, seen):
        super().__init__()
        self.note = seen.add

    def forward(self, features):
        self.note((torch.is_grad_enabled(), self.training))
        return features


@pytest.mark.parametrize("more", [{"kl_ewma_decay": 0.9}, {"objective": "vtrace", "staleness": 1}])
def test_only_passes_that_learn_are_in_training_mode(more):
    of_model, of_extension, of_frozen = set(), set(), set()

    class Probing(Extension):
        def __init__(self, model):
            self.layers = nn.Sequential(nn.Linear(4, 1), Modes(of_extension), Modes(of_frozen).eval())

        def reward(self, batch):
            return batch.reward + self.layers(batch.obs)[..., 0]

        def phases(self):
            return [Phase("own", self.own_loss, torch.optim.SGD(self.parameters(), 0.1), steps=4)]

        def own_loss(self, model, batch):
            return {"sum": self.layers(batch.obs).mean() + model.run(batch).value.mean()}

    settings = CARTPOLE | more | {"interacts_total": 192}
    trained(settings, encoder=with_layer(lambda: Modes(of_model)), extension=Probing)
    assert of_model == of_extension == {(True, True), (False, False)}
    assert of_frozen == {(True, False), (False, False)}


def test_a_module_that_overrides_train_keeps_its_part_in_eval_mode():
    seen = set()

    class Pretrained(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    trained(ONE_UPDATE, encoder=lambda shape: Pretrained(nn.Linear(shape[0], 2), Modes(seen)))
    assert seen == {(True, False), (False, False)}


def test_batch_norms_statistics_become_the_mean_of_what_torch_gives_each_worker():
    trainer = Trainer(Config(**ONE_UPDATE), encoder=lambda shape: nn.BatchNorm1d(4), extension=Witness)
    trainer.step()
    plain = [nn.BatchNorm1d(4) for _ in range(2)]
    for layer, rollout in zip(plain, trainer.extension.rollouts, strict=True):
        layer(rollout.obs.flatten(0, 1))
    for name, buffer in trainer.model.policy_encoder.named_buffers():
        expected = sum(getattr(layer, name) for layer in plain) / 2
        torch.testing.assert_close(buffer.float(), expected)


def test_batch_norm_never_gets_a_last_pass_of_one_step():
    trainer = trained(ONE_UPDATE | {"micro_batch": 31}, encoder=with_layer(lambda: nn.BatchNorm1d(8)))
    assert trainer.model.policy_encoder[1].num_batches_tracked == 2


def test_batch_norm_on_single_steps_is_refused():
    with pytest.raises(InputError, match="BatchNorm1d needs two steps"):
        Trainer(Config(**ONE_UPDATE | {"nminibatch": 32}), encoder=lambda shape: nn.BatchNorm1d(4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_trains_as_its_source_does():
    make = with_layer(lambda: nn.BatchNorm1d(8))
    settings = ONE_UPDATE | {"n_pi": 1, "interacts_total": 128, "optimizer": "sgd"}
    scripted = trained(settings, encoder=lambda shape: torch.jit.script(make(shape))).model
    torch.testing.assert_close(scripted.state_dict(), trained(settings, encoder=make).model.state_dict())


def test_a_counter_that_no_file_would_hold_is_named(tmp_path, capsys):
    class WarmingUp(nn.Identity):
        def __init__(self, shape):
            super().__init__()
            self.passes = 0

        def forward(self, obs):
            self.passes += self.training
            return obs * min(1, self.passes / 10)

    train_fn(**ONE_UPDATE, encoder=WarmingUp, log_dir=tmp_path)
    assert "do not hold WarmingUp.passes, which" in capsys.readouterr().err


@pytest.mark.parametrize("normed", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_normalises(normed):
    trainer = trained(
        CARTPOLE | {"lr": 0.05, "lr_decay": True}, encoder=lambda shape: normed(nn.Linear(shape[0], 8))
    )
    encoder = trainer.model.policy_encoder
    matrix = encoder(torch.eye(4)) - encoder.bias
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=0.02)


def test_dropouts_noise_is_no_reason_for_target_kl_to_stop():
    def encoder(shape):
        layer = nn.Linear(shape[0], 8)
        nn.init.constant_(layer.bias, 30)
        return nn.Sequential(layer, nn.Dropout(0.5))

    settings = ONE_UPDATE | {"lr": 0, "nminibatch": 4}
    assert trained(settings, encoder=encoder).stats()["Opt/approxkl"] > 0.1
    assert trained(settings | {"target_kl": 1e-6}, encoder=encoder).stats()["Opt/updates"] == 4


def test_noise_that_eval_mode_leaves_on_is_no_reason_to_stop_or_to_lower_the_rate():
    class AlwaysNoisy(nn.Linear):
        def forward(self, obs):
            return super().forward(obs) + 20 * torch.randn(len(obs), 8)

    def stats(**settings):
        sizes = ONE_UPDATE | {"num_envs": 64, "nstep": 64, "nminibatch": 4, "lr": 1e-5}
        return trained(sizes | settings, encoder=lambda shape: AlwaysNoisy(shape[0], 8)).stats()

    noise = stats()["Opt/approxkl"]
    assert noise > 0.1
    assert stats(target_kl=noise / 2)["Opt/updates"] == 4
    assert stats(lr_schedule="adaptive", desired_kl=noise / 4)["Opt/lr"] > 1e-5


def test_an_update_that_is_cut_short_leaves_the_statistics_alone():
    class Interrupted(Extension):
        def loss(self, model, batch, outputs):
            if batch.worker == 1:
                raise KeyboardInterrupt
            return {}

    trainer = Trainer(Config(**ONE_UPDATE), encoder=lambda shape: nn.BatchNorm1d(4), extension=Interrupted)
    before = fingerprint(trainer.model)
    with pytest.raises(KeyboardInterrupt):
        trainer.step()
    assert fingerprint(trainer.model) == before


def in_a_closure():
    layer = nn.Linear(1, 1)
    return lambda features: layer(features)


@pytest.mark.parametrize("where", ["encoder", "extension"])
@pytest.mark.parametrize(
    ("hidden", "name"),
    [
        (lambda: [nn.Linear(1, 1)], r"hidden\[0\] .*nn.ModuleList"),
        (lambda: {"a": (nn.Parameter(torch.ones(1)),)}, r"hidden\['a'\]\[0\] .*nn.ParameterList"),
        (lambda: torch.ones(1, requires_grad=True), "hidden .*nn.Parameter"),
        (lambda: SimpleNamespace(head=nn.Linear(1, 1)), r"hidden\.head"),
        (in_a_closure, "hidden's layer"),
    ],
)
def test_weights_that_nothing_would_train_are_refused_by_name(where, hidden, name):
    def make(argument):
        module = nn.Linear(4, 2) if where == "encoder" else Extension()
        module.hidden = hidden()
        return module

    with pytest.raises(InputError, match=name):
        Trainer(Config(**ONE_UPDATE), **{where: make})


def test_fixed_weights_and_second_names_for_trained_ones_may_lie_anywhere():
    class Tidy(Extension):
        def __init__(self, model):
            self.head = nn.Linear(1, 1)
            self.others = [model, self.head, copy.deepcopy(self.head).requires_grad_(False)]
            self.teacher = load_policy(ROOT / "tests/runs/format-1")
            self.optimizer = torch.optim.Adam(self.head.parameters())

    assert trained(ONE_UPDATE, extension=Tidy).finished


def test_weights_that_come_after_the_optimisers_are_named():
    class Lazy(Extension):
        def __init__(self, model):
            self.head = nn.LazyLinear(1)

    class Late(Extension):
        def reward(self, batch):
            self.head = nn.Linear(4, 1)
            return batch.reward

    with pytest.raises(InputError, match=r"LazyLinear\.weight has no size"):
        trained(ONE_UPDATE, extension=Lazy)
    with pytest.raises(SharedError, match="Late made its weight head"):
        trained(ONE_UPDATE, extension=Late)


def test_an_encoder_that_changes_while_it_acts_is_refused():
    class Counting(nn.Identity):
        def __init__(self, shape):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, obs):
            self.calls.data += 1
            return obs

    with pytest.raises(InputError, match="changes its calls in eval mode"):
        Trainer(Config(**ONE_UPDATE), encoder=Counting)


class RandomFeatures(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.matrix = torch.tensor(np.random.randn(shape[0], 8) * random.random(), dtype=torch.float32)

    def forward(self, obs):
        return (obs @ self.matrix).sin()


def test_an_encoders_own_random_numbers_come_back_with_its_policy(tmp_path):
    model = train_fn(**ONE_UPDATE, encoder=RandomFeatures, log_dir=tmp_path).model
    np.random.random(), random.random()
    assert load_policy(tmp_path).model.policy_encoder.matrix.equal(model.policy_encoder.matrix)


def dropping(shape):
    return with_layer(nn.Dropout)(shape)


def test_a_run_of_an_earlier_release_stays_in_eval_mode():
    assert not read_run(ROOT / "tests/runs/93a49a2-functions").config.train_mode
    assert read_run(ROOT / "tests/runs/93a49a2-control").config.train_mode  # It is grouped with new runs.
    plain = trained(ONE_UPDATE, encoder=with_layer(nn.Identity)).model
    assert fingerprint(trained(ONE_UPDATE | {"train_mode": False}, encoder=dropping).model) == fingerprint(
        plain
    )
    assert fingerprint(trained(ONE_UPDATE, encoder=dropping).model) != fingerprint(plain)
