import functools
import json
import math
import runpy
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppg_mpi
from ppg_mpi import DDPPO, Config, DesyncError, Extension, Trainer, cli, load_policy
from ppg_mpi.errors import InputError, SharedError
from tests.support import ROOT, run
from tests.tasks import (
    CARTPOLE,
    CURIOUS,
    Curious,
    NoisyEncoder,
    Witness,
    command,
    fingerprint,
    outcome,
    rows,
    train_fn,
    trained,
)

pytestmark = pytest.mark.slow


def extension_with(**methods):
    return type("Mine", (Extension,), methods)


@pytest.mark.parametrize("extension", [Extension, Witness])
@pytest.mark.parametrize(
    "more",
    [{}, {"objective": "vtrace", "staleness": 1, "kernel": "torch"}, {"n_epoch_vf": 2, "arch": "detach"}],
)
def test_an_extension_that_does_nothing_changes_no_bit(extension, more):
    """One without a loss also keeps the fused kernel, whose rounding differs from torch's."""
    plain = trained(CARTPOLE | more | ({"kernel": "torch"} if extension is Witness else {}))
    assert fingerprint(trained(CARTPOLE | more, extension=extension).model) == fingerprint(plain.model)


def test_a_loss_term_is_added_to_the_loss():
    """An entropy bonus of one's own trains as the built-in one does."""

    def loss(self, model, batch, outputs):
        return {
            "negent": -0.3 * model.distribution.log_prob_and_entropy(outputs.policy, batch.action)[1].mean()
        }

    settings = CARTPOLE | {"n_pi": 0, "optimizer": "sgd", "lr": 0.1, "micro_batch": 5}
    own = trained(settings | {"entcoef": 0}, extension=extension_with(loss=loss))
    built_in = trained(settings | {"entcoef": 0.3})
    torch.testing.assert_close(own.model.state_dict(), built_in.model.state_dict(), atol=1e-5, rtol=0)
    assert own.stats()["Extra/negent"] == pytest.approx(built_in.stats()["Opt/negent"], rel=1e-4)


def test_the_reward_is_learned_from_and_scaled_and_the_log_keeps_the_raw_one():
    times_four = extension_with(reward=lambda self, batch: 4 * batch.reward)
    once = CARTPOLE | {"interacts_total": 64, "nstep": 32}
    for scaled, factor in (False, 4), (True, 1):
        ours, plain = (
            trained(once | {"normalize_reward": scaled}, extension=e).stats() for e in (times_four, None)
        )
        assert ours["Misc/FrameRewMean"] == pytest.approx(factor * plain["Misc/FrameRewMean"], rel=1e-4)
        assert ours["EpRewMean"] == plain["EpRewMean"] == plain["EpLenMean"]


def test_only_training_passes_are_augmented():
    class Blind(Witness):
        def augment(self, obs):
            return obs.zero_()

    trainer, seen = Trainer(Config(**CARTPOLE | {"n_pi": 1, "n_epoch_vf": 2}), extension=Blind), set()
    for encoder in (trainer.model.policy_encoder, trainer.model.value_encoder):
        encoder.register_forward_pre_hook(
            lambda _, inputs: seen.add((torch.is_grad_enabled(), bool(inputs[0].any())))
        )
    trainer.step()
    assert seen == {(True, False), (False, True)}
    assert all(batch.obs.any() for batches in trainer.extension.pieces.values() for batch in batches)


def test_whole_trajectories_bring_the_next_observation():
    whole = type("Whole", (Witness,), {"whole_trajectories": True})
    seen = trained(CARTPOLE | {"interacts_total": 64, "micro_batch": 8}, extension=whole).extension
    played, used = (
        sorted(row for batch in batches for row in torch.cat([batch.obs, batch.next_obs], 2).tolist())
        for batches in (seen.rollouts, seen.pieces["policy"])
    )
    assert used == played and played[0][0][4:] == played[0][1][:4]
    with pytest.raises(InputError, match="needs whole trajectories"):
        trained(CARTPOLE | {"minibatch_unit": "step"}, extension=whole)


def test_weights_learn_and_buffers_become_the_mean_over_workers():
    trainer = Trainer(Config(**CURIOUS))
    before = trainer.extension.guess.weight.clone()
    trainer.step(), trainer.step()
    assert not trainer.extension.guess.weight.equal(before) and trainer.extension.rollouts == 2

    class Counting(Extension):
        def __init__(self, model):
            self.register_buffer("total", torch.zeros(2))

        def reward(self, batch):
            self.total += torch.tensor([batch.worker, 0.1])
            return batch.reward

    total = trained(CARTPOLE | {"workers": 4, "interacts_total": 256}, extension=Counting).extension.total
    assert total.equal(torch.tensor([2 * 1.5, 0.2]))


def test_terms_reach_the_logs_and_tensorboard(tmp_path):
    train_fn(**CURIOUS, log_dir=tmp_path, tensorboard=True)
    assert [name for name in rows(tmp_path)[0] if "Extra" in name] == ["Extra/guess"]
    assert all(float(row["Extra/l2"]) > 0 for row in rows(tmp_path, "aux_phase"))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged = [float(row["Extra/guess"]) for row in rows(tmp_path)]
    assert [event.value for event in events.Scalars("Extra/guess")] == pytest.approx(logged)


def test_a_term_that_appears_late_gets_a_column(tmp_path):
    late = extension_with(
        reward=lambda self, batch: setattr(self, "n", getattr(self, "n", 0) + 1) or batch.reward,
        loss=lambda self, model, batch, outputs: {'a,"b"': 2} if self.n > 2 else {},
    )
    train_fn(**CARTPOLE, log_dir=tmp_path, extension=late, tensorboard=True)
    train_fn(log_dir=tmp_path, extension=late, resume=True)
    assert [row['Extra/a,"b"'] for row in rows(tmp_path)] == ["", "", "2.0", "2.0", "2.0"]


def test_users_randomness_follows_the_seed_and_leaves_the_callers_alone():
    results = []
    for own_seed in (1, 2):
        state = torch.manual_seed(own_seed).get_state()
        results.append(fingerprint(trained(CURIOUS, encoder=NoisyEncoder).model))
        assert torch.get_rng_state().equal(state)
    assert results[0] == results[1]

    draws = []
    drawing = extension_with(augment=lambda self, obs: draws.append(torch.rand(4).sum().item()) or obs)
    for seed in (1, 2):
        trained(CARTPOLE | {"seed": seed, "n_epoch_vf": 2}, extension=drawing)
    assert len(set(draws)) == len(draws) > 100


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("reward", lambda batch: batch.reward[0], r"shape \(4, 8\), not shape \(8,\)"),
        ("reward", lambda batch: batch.reward.numpy(), "not a ndarray"),
        ("reward", lambda batch: batch.reward / 0, "NaN or infinity"),
        ("augment", lambda obs: obs[:, :2], r"shape \(16, 4\), not shape \(16, 2\)"),
        ("augment", lambda obs: obs.double(), "torch.float32, as it was given"),
        ("augment", lambda obs: obs * math.nan, "NaN or infinity"),
        ("loss", lambda model, batch, outputs: outputs.value.mean(), "must return a dict"),
        ("loss", lambda model, batch, outputs: {"a\nb": 1}, "must return a dict"),
        (
            "loss",
            lambda model, batch, outputs: {"v": outputs.value},
            r"a scalar.* for 'v', not shape \(16, 1\)",
        ),
        ("loss", lambda model, batch, outputs: {"v": math.nan}, "NaN or infinity for 'v'"),
    ],
)
def test_a_wrong_result_is_named_with_its_method(method, function, message):
    with pytest.raises(SharedError, match=f"Mine.{method} .*{message}"):
        trained(CARTPOLE, extension=extension_with(**{method: staticmethod(function)}))


@pytest.mark.parametrize(
    ("extension", "message"),
    [
        (Extension(), "Pass the class"),
        (lambda model: 3, "not a int"),
        (lambda: 3, "must take the model"),
        (3, "extension must be"),
    ],
)
def test_what_is_no_extension_is_refused(extension, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_fn(**CARTPOLE, extension=extension, log_dir=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_a_buffer_may_not_change_where_it_cannot_be_pooled():
    class Drifting(Curious):
        def episode_options(self):
            self.usual.data += 1

    with pytest.raises(DesyncError, match=r"buffer usual changed outside reward\(\)"):
        trained(CARTPOLE, extension=Drifting)


class WrongOnWorker1(Extension):
    def loss(self, model, batch, outputs):
        return {"odd": math.nan if batch.worker == 1 else 0}


def test_on_two_ranks_one_ranks_error_is_one_message_and_weights_are_synced_and_checked():
    words = command(
        CARTPOLE | {"extension": "tests.training.test_extension:WrongOnWorker1", "log_dir": "none"}
    )
    stderr = run(2, *words, status=1).stderr
    assert stderr.count("WrongOnWorker1.loss returned NaN") == 1 and "Traceback" not in stderr
    assert run(2, __file__).stdout.count("checked") == 2


def test_ddppo_takes_an_extension():
    assert DDPPO(CARTPOLE, 32, extension=Curious).step()["Extra/guess"] > 0


UNNAMEABLE = {
    "encoder": functools.partial(NoisyEncoder, width=3),
    "extension": lambda model: Curious(model),
    "optimizer": functools.partial(torch.optim.SGD, momentum=0.9),
    "lr_schedule": lambda progress: 0.5,
}


@pytest.mark.parametrize("setting", UNNAMEABLE)
def test_a_resume_without_its_lambda_or_partial_says_what_to_pass(setting, tmp_path):
    given = {setting: UNNAMEABLE[setting]}
    train_fn(**CARTPOLE | {"interacts_total": 192}, **given, log_dir=tmp_path / "a")
    with pytest.raises(InputError, match=f"Pass it again in Python, as {setting}="):
        train_fn(log_dir=tmp_path / "a", resume=True, interacts_total=320)
    train_fn(log_dir=tmp_path / "a", resume=True, interacts_total=320, **given)
    train_fn(**CARTPOLE, **given, log_dir=tmp_path / "b")
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    assert load_policy(tmp_path / "a", encoder=given.get("encoder")).act([0, 0, 0, 0]) in (0, 1)


def test_a_partials_arguments_are_recorded(tmp_path):
    train_fn(**CARTPOLE, optimizer=UNNAMEABLE["optimizer"], log_dir=tmp_path / "new")
    assert (
        json.loads((tmp_path / "new" / "config.json").read_text())["optimizer"]
        == "torch.optim.sgd:SGD(momentum=0.9)"
    )
    with pytest.raises(InputError, match=r"cannot change optimizer .*momentum=0\.5"):
        train_fn(
            optimizer=functools.partial(torch.optim.SGD, momentum=0.5), log_dir=tmp_path / "new", resume=True
        )


def test_a_run_is_played_without_its_extension(tmp_path):
    train_fn(**CARTPOLE, extension=UNNAMEABLE["extension"], log_dir=tmp_path)
    assert cli.main(["eval", str(tmp_path), "--episodes=1"]) == 0


@pytest.mark.parametrize(("name", "term"), [("drac", "Extra/drac_policy"), ("rnd", "Extra/rnd")])
def test_the_examples_run_and_use_only_public_names(name, term):
    path, results = ROOT / "scripts" / "examples" / f"{name}.py", []
    brief = {"num_envs": 8, "nstep": 4, "workers": 1, "interacts_total": 64, "log_dir": None, "threads": 1}
    with mock.patch.object(ppg_mpi, "train_fn", lambda *a, **k: results.append(train_fn(*a, **k | brief))):
        runpy.run_path(str(path), run_name="__main__")
    assert results[0].stats[term] > 0
    assert "ppg_mpi." not in path.read_text() and len(path.read_text().splitlines()) < 60


if __name__ == "__main__":
    from mpi4py import MPI

    class Uneven(Curious):
        def __init__(self, model):
            super().__init__(model)
            self.guess.bias.data += MPI.COMM_WORLD.rank
            self.usual += MPI.COMM_WORLD.rank

    trainer = Trainer(Config(**CARTPOLE), extension=Uneven)
    trainer.step()
    assert trainer.check_synced() and len(set(MPI.COMM_WORLD.allgather(fingerprint(trainer.extension)))) == 1
    trainer.extension.guess.bias.data += MPI.COMM_WORLD.rank
    assert not trainer.check_synced()
    print("checked")
