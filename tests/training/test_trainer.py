import math
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import Config, Trainer
from ppg_mpi.data.episodes import Episodes
from ppg_mpi.envs import GAMES, Step, make_envs
from ppg_mpi.envs.procgen import ProcgenEnvs
from ppg_mpi.errors import InputError
from ppg_mpi.machine.memory import plan_memory
from ppg_mpi.machine.runtime import torch_threads
from ppg_mpi.training.objectives import logits_giving
from ppg_mpi.training.policy_phase import shuffle
from tests.tasks import ACTION_SPACES, CARTPOLE, PROCGEN, SCHEDULE, Constant, Witness, fingerprint, trained

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("game", GAMES)
def test_every_game_trains_a_full_cycle(game):
    sizes = {"workers": 1, "num_envs": 2, "nstep": 4, "n_aux_epochs": 1, "aux_store": "replay"}
    trainer = Trainer(Config(**SCHEDULE | sizes, env_name=game))
    before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
    rows = [trainer.step() for _ in range(3)]
    assert all(math.isfinite(row["Opt/loss_pi"] + row["Opt/loss_vf"]) for row in rows)
    assert [name for name, weight in trainer.model.named_parameters() if weight.equal(before[name])] == []


@pytest.mark.parametrize("more", [{}, {"aux_mbsize": 0.25, "aux_fraction": 0.5, "staleness": 1}])
def test_replay_gives_the_same_weights_as_stored_frames(more):
    with mock.patch.object(ProcgenEnvs, "replay", autospec=True, side_effect=ProcgenEnvs.replay) as rendering:
        memory = trained(PROCGEN | more | {"aux_store": "memory"})
        assert not rendering.called
        replay = trained(PROCGEN | more | {"aux_store": "replay"})
        assert rendering.called
    assert fingerprint(memory.model) == fingerprint(replay.model)


def test_the_store_follows_the_memory_that_is_free():
    paper, envs = Config(workers=4), make_envs("coinrun", 1, 0)
    assert plan_memory(paper, envs, 2, "cpu", 16 * 10**9).frames == "replay"
    assert plan_memory(paper, envs, 2, "cuda", 20 * 10**9, device_bytes=16 * 10**9).frames == "host"
    assert plan_memory(paper, envs, 2, "cuda", 20 * 10**9, device_bytes=80 * 10**9).frames == "device"
    assert plan_memory(paper, envs, 2, "cpu", 100 * 10**9).frames == "device"
    with pytest.raises(InputError, match=r"needs about 14\.\d GB a rank, and 8\.0 GB .* aux_store=replay"):
        plan_memory(Config(workers=4, aux_store="memory"), envs, 2, "cpu", 8 * 10**9)
    with pytest.raises(InputError, match="Lower num_envs"):
        plan_memory(paper, envs, 4, "cpu", 10**9)


@pytest.mark.parametrize(
    ("card", "host", "frames"), [(85, 8, "device"), (42, 8, "device"), (34, 64, "host"), (34, 8, "replay")]
)
def test_the_papers_buffer_goes_on_a_card_that_holds_it_beside_a_pass(card, host, frames):
    """In GB. Cards that are sold as 40 and 32 GB have 42 and 34."""
    envs = make_envs("coinrun", 1, 0)
    assert plan_memory(Config(workers=4), envs, 4, "cuda", host * 10**9, 0, card * 10**9).frames == frames


@pytest.mark.parametrize("objective", ["ppo", "vtrace"])
@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_every_action_type_learns_through_both_phases(kind, objective):
    sizes = {
        "nstep": 16,
        "nminibatch": 4,
        "n_pi": 16,
        "lr": 0.02,
        "hidden_sizes": 4,
        "interacts_total": 33 * 128,
    }
    trainer = trained(SCHEDULE | sizes | {"env_name": f"tests.tasks:Match{kind}-v0", "objective": objective})
    assert trainer.state_dict()["shared"]["learners"]["auxiliary"]["updates"] == 2 * 2 * 22
    assert trainer.stats()["EpRewMean"] > 0.75  # Random play earns at most 0.5.


@pytest.mark.parametrize("objective", ["ppo", "vtrace"])
@pytest.mark.parametrize(("time_limit", "true_value"), [(False, 1), (True, 2)])
def test_a_time_limit_is_bootstrapped_and_a_real_end_is_not(time_limit, true_value, objective):
    sizes = {"gamma": 0.5, "normalize_reward": False, "lr": 0.01, "n_pi": 0, "interacts_total": 60 * 64}
    row = trained(SCHEDULE | sizes | {"objective": objective}, env_fn=lambda: Constant(time_limit)).stats()
    assert row["VFStats/VpredMean"] == pytest.approx(true_value, abs=0.05)
    assert (row["EpLenMean"], row["EpRewMean"]) == (1, 1)


@pytest.mark.parametrize(
    ("settings", "policy_passes", "value_passes"),
    [
        ({}, 2, 2),
        ({"n_epoch_pi": 2, "n_epoch_vf": 3}, 3, 4),
        ({"kl_ewma_decay": 0.9}, 3, 2),
        ({"staleness": 1}, 3, 2),
        ({"staleness": 1, "staleness_loss": "behavior"}, 2, 2),
        ({"staleness": 1, "kl_ewma_decay": 0.9}, 3, 2),
        ({"n_pi": 1}, 2 + 1 + 2, 2 + 2),
    ],
)
def test_no_encoder_runs_in_vain(settings, policy_passes, value_passes):
    """Counted in passes over the iteration's 64 steps. The value encoder also sees 8 last observations."""
    seen, names = Counter(), iter(["policy", "value"])

    def counting_encoder(shape):
        layer, name = torch.nn.Linear(shape[0], 4), next(names)
        layer.register_forward_pre_hook(lambda _, inputs: seen.update({name: len(inputs[0])}))
        return layer

    trainer = Trainer(Config(**CARTPOLE | {"n_pi": 9} | settings), encoder=counting_encoder)
    trainer.step()
    seen.clear()
    trainer.step()
    assert seen == {"policy": 64 * policy_passes, "value": 64 * value_passes + 8}


def test_vtrace_gives_the_auxiliary_phase_its_own_targets():
    stale = CARTPOLE | {"objective": "vtrace", "staleness": 1, "interacts_total": 64}

    def targets(**settings):
        return trained(stale | settings).state_dict()["workers"][0]["rollouts"]["kept"][0]["target"].numpy()

    # The first rollout comes from the current weights, so every ratio is 1 until it is capped.
    np.testing.assert_allclose(targets(), targets(objective="ppo"), atol=1e-5)
    assert np.abs(targets(rho_clip_ratio=0.5) - targets()).max() > 0.1
    for cap in ({"rho_clip_ratio": 0.5}, {"c_clip_ratio": 0.5}):
        np.testing.assert_allclose(targets(staleness=0, **cap), targets(**cap), atol=1e-5)


def test_fused_vtrace_trains_like_the_plain_one():
    settings = CARTPOLE | {"objective": "vtrace", "staleness": 2, "adam_eps": 1e-2, "lr": 0.01}
    plain = trained(settings | {"kernel": "torch"}).model
    fused = trained(settings | {"kernel": "fused", "micro_batch": 9}).model
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)


@given(st.floats(-30, 0), st.integers(1, 6))
def test_rebuilt_behaviour_logits_keep_the_actions_probability(log_prob, size):
    log_prob = log_prob if size > 1 else 0.0
    logits = logits_giving(torch.tensor([[log_prob]]), torch.tensor([[size - 1]]), size)
    assert logits.log_softmax(-1)[0, 0, -1].item() == pytest.approx(log_prob, abs=1e-5)


@given(st.integers(1, 6), st.sampled_from([4, 8]), st.sampled_from(["trajectory", "step"]), st.data())
def test_minibatches_hold_every_step_once(num_envs, nstep, unit, data):
    count = data.draw(st.sampled_from([*range(1, num_envs + 1), 2 * num_envs, 4 * num_envs]))
    config = Config(num_envs=num_envs, nstep=nstep, nminibatch=count, minibatch_unit=unit)
    order, sizes = shuffle(config, np.random.default_rng(0))
    groups = [group.ravel() for group in np.split(order, np.cumsum(sizes)[:-1])]
    assert sum(sizes) == len(order)
    assert len(groups) == count
    assert sorted(np.concatenate(groups)) == list(range(num_envs * nstep))
    length = 1 if unit == "step" else min(nstep, num_envs * nstep // count)
    assert max(map(len, groups)) - min(map(len, groups)) <= length
    assert all((np.diff(group.reshape(-1, length)) == 1).all() for group in groups)


@pytest.mark.parametrize(("mbsize", "updates"), [(3, 3), (0.5, 16), (100, 1)])
def test_an_auxiliary_epoch_uses_every_step_once(mbsize, updates):
    trainer = Trainer(Config(**CARTPOLE | {"workers": 1, "aux_mbsize": mbsize}), extension=Witness)
    trainer.advance(), trainer.advance()
    assert [trainer.advance() is not None for _ in range(updates)] == [False] * (updates - 1) + [True]
    played, used = (
        sorted(obs for batch in batches for obs in batch.obs.flatten(0, 1).tolist())
        for batches in (trainer.extension.rollouts, trainer.extension.pieces["auxiliary"])
    )
    assert used == played and len(played) == 64


def test_episodes_carry_across_rollouts():
    episodes = Episodes(1)

    def record(reward, done):
        real = np.ones((len(done), 1), bool)
        episodes.record(Step(np.c_[reward], np.c_[done], ~real, real))

    record([1.0, 2.0], [False, False])
    record([4.0, 8.0], [True, False])
    assert episodes.report(1)["new"].mean.tolist() == [7, 3]
    record([1.0] * 101, [True] * 101)
    assert episodes.report(1)["recent"].total.tolist() == [100, 100]


def test_new_episodes_are_each_logged_once():
    trainer = Trainer(Config(**SCHEDULE, log_new_eps=True), env_fn=lambda: Constant(False))
    for _ in range(2):
        new = {name: value for name, value in trainer.step().items() if name.startswith("NewEp")}
        assert new == {
            "NewEpNum": 64,
            "NewEpRewMean": 1,
            "NewEpLenMean": 1,
            "NewEpRewStd": 0,
            "NewEpLenStd": 0,
        }
    assert "NewEpNum" not in trained(CARTPOLE).stats()


def test_a_trainer_is_silent_and_leaves_global_generators_alone(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    trained(PROCGEN | {"seed": None})
    assert torch.get_rng_state().equal(torch_state)
    assert (np.random.get_state()[1] == numpy_state).all()
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])


def test_time_is_all_accounted_for():
    trainer = Trainer(Config(**PROCGEN))
    rows = [trainer.step() for _ in range(3)]
    spent = {name: sum(row[name] for row in rows) for name in rows[0] if name.startswith("Time/")}
    assert len(spent) == 5 and min(spent.values()) > 0
    assert sum(spent.values()) <= rows[-1]["Misc/TimeElapsed"]


def test_an_update_that_was_interrupted_leaves_nothing_for_the_next(tmp_path, monkeypatch):
    def weights(interrupted):
        with Trainer(Config(**CARTPOLE | {"workers": 2})) as trainer:
            trainer.save(folder := tmp_path / str(interrupted))
            if interrupted:
                solver = trainer._learners["policy"].solver
                accumulate = solver.accumulate

                def then_interrupt(*args, **options):
                    accumulate(*args, **options)
                    raise KeyboardInterrupt

                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    patch.setattr(solver, "accumulate", then_interrupt)
                    trainer.step()
            trainer.resume(folder)
            trainer.step()
            return trainer.model.state_dict()

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


def test_a_hook_on_an_encoders_layer_moves_it_to_torch():
    calls, small = [], {"chans": (4,), "outsize": 4, "num_envs": 1, "nstep": 2, "nminibatch": 1}
    with Trainer(Config(**small, workers=1, log_dir=None)) as trainer:
        trainer.model.policy_encoder.dense.register_forward_hook(
            lambda *_: calls.append(torch.is_grad_enabled())
        )
        trainer.step()
    assert set(calls) == {False, True}


def test_a_snapshot_wakes_no_other_thread():
    trainer, counts = trained(CARTPOLE), []
    trainer.model.register_state_dict_pre_hook(lambda *_: counts.append(torch.get_num_threads()))
    with torch_threads(2):
        trainer.state_dict()
    assert counts == [1]
