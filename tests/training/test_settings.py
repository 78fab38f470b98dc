"""Every setting, given as a flag, changes what it should, and the others change nothing."""

import functools

import numpy as np
import pytest
import torch

from ppg_mpi import Config, Trainer
from ppg_mpi.cli.flags import read_flags
from ppg_mpi.config import DEFAULTS
from ppg_mpi.models.build import frozen_copy
from tests.tasks import (
    CARTPOLE,
    PROCGEN,
    STALE_EWMA,
    Spy,
    Witness,
    fingerprint,
    flags,
    trained,
    without_costs,
)

pytestmark = pytest.mark.slow

BASES = {
    "cartpole": CARTPOLE | {"lr": 0.02},
    # For settings that leave the fused kernel, whose rounding alone would change the weights.
    "torch": CARTPOLE | {"lr": 0.02, "kernel": "torch"},
    "procgen": PROCGEN | {"interacts_total": 3 * 64},
    "levels": PROCGEN | {"interacts_total": 64, "num_levels": 1},
    "stale": CARTPOLE | {"lr": 0.02, "staleness": 2},
    "normalized": CARTPOLE | {"normalize_obs": True},
    "vtrace": CARTPOLE | {"lr": 0.02, "objective": "vtrace", "staleness": 2},
    "recurrent": CARTPOLE | {"recurrent": "gru"},
    "pendulum": CARTPOLE | {"env_name": "Pendulum-v1"},
    "epochs": CARTPOLE | {"n_epoch_pi": 3},
    "adaptive": CARTPOLE | {"lr_schedule": "adaptive"},
    "taxi": CARTPOLE | {"env_name": "Taxi-v4"},
    "peaks": PROCGEN | {"interacts_total": 64, "encoder": "impala-peak"},
    "divided": CARTPOLE | {"batch_divisor": 2},
}
CHANGES_THE_WEIGHTS = {
    "cartpole": {
        "env_name": "Acrobot-v1", "interacts_total": 384, "seed": 2, "workers": 1, "num_envs": 2, "nstep": 4,
        "nminibatch": 8, "minibatch_unit": "step", "batch_divisor": 2, "arch": "detach", "hidden_sizes": (8,),
        "encoder": "tests.tasks:dropout_encoder", "normalize_obs": True,
        "n_epoch_pi": 2, "n_epoch_vf": 2, "beta2": 0.9, "n_pi": 3,
        "gamma": 0.9, "lambda_": 0.5, "lr": 0.01, "lr_decay": True, "beta1": 0.5,
        "adam_eps": 1e-3, "max_grad_norm": 0.01, "clip_param": 0.01, "kl_penalty": 1, "entcoef": 0.5,
        "vfcoef": 0.001, "normalize_advantage": False, "normalize_reward": False, "reward_gamma": 0.5,
        "n_aux_epochs": 1, "aux_mbsize": "1/2", "aux_fraction": 0.5, "aux_lr": 0.01, "aux_beta1": 0.5,
        "aux_beta2": 0.9, "beta_clone": 10, "vf_true_weight": 0, "kl_ewma_decay": 0.9, "adv_ewma_decay": 0.9,
        "staleness": 1, "optimizer": "RMSprop",
        "lr_schedule": "tests.tasks:halving", "activation": "relu", "clip_value": 0.001, "recurrent": "lstm",
        "env_kwargs": '{"max_episode_steps": 3}', "horizon_growth": 4, "lr_halved_at": 64,
    },
    "procgen": {
        "chans": (4, 4), "outsize": 4, "stride": 2, "distribution_mode": "easy", "num_levels": 1,
        "blocks": (0, 1, 1), "last_action": True,
    },
    "torch": {"objective": "vtrace", "precision": "bf16", "extension": "tests.tasks:Curious"},
    "recurrent": {"recurrent_size": 4},
    "pendulum": {"log_std_init": -1, "clip_reward": 1, "model_version": 1},
    "adaptive": {"desired_kl": 1e-9},
    "taxi": {"action_mask": True},
    "epochs": {"target_kl": 1e-9},
    "levels": {"start_level": 7},
    "stale": {"staleness_loss": "behavior", "imp_samp_max": 1.01},
    "normalized": {"normalize_obs_steps": 64},
    "vtrace": {"rho_clip_ratio": 0.5, "c_clip_ratio": 0.5, "rho_pg_clip_ratio": 0.5},
    "peaks": {"change_coef": 1},
    "divided": {"applied_batch_divisor": 2},
}  # fmt: skip
CHANGES_ONLY_THE_ROUNDING = {"kernel": "torch", "micro_batch": 5, "threads": 2}
TESTED_BY_NAME = {
    "atari": "test_frames_are_standard_and_episodes_are_restored_without_loading_the_rom",
    "log_info": "test_memory_solves_what_cannot_be_solved_without",
    "critic_obs": "test_the_critics_parts_reach_the_value_and_never_the_action",
    "vec_env_fn": "test_a_function_by_name_is_found_by_every_command",
    "preempt": "test_a_straggler_is_cut_short_and_the_record_repeats_the_run",
    "preempt_from": "test_a_straggler_is_cut_short_and_the_record_repeats_the_run",
    "init_from": "test_a_new_run_starts_from_weights_and_their_normaliser",
    "label": "test_many_runs_give_one_table_and_labels_and_tasks_group_them",
    "snapshot_every": "test_snapshots_and_the_best_survive_a_resume_and_stand_alone",
    "stop_at_return": "test_a_run_stops_at_a_return_and_stays_stopped",
    "aux_store": "test_replay_gives_the_same_weights_as_stored_frames",
    "backend": "test_features_differ_but_backends_and_communicators_do_not",
    "checkpoint_minutes": "test_checkpoints_follow_the_clock_and_two_are_kept",
    "compile": "test_compile_gives_the_same_training",
    "device": "test_cuda_agrees_with_the_cpu",
    "eval_episodes": "test_held_out_scores_leave_the_weights_alone",
    "eval_every": "test_held_out_scores_leave_the_weights_alone",
    "log_dir": "test_run_folder",
    "lossy_resume": "test_what_cannot_be_kept_is_named_at_the_start_and_stops_a_resume",
    "log_new_eps": "test_new_episodes_are_each_logged_once",
    "tensorboard": "test_tensorboard_has_each_row_once_across_a_resume",
    "quiet": "test_quiet_prints_only_warnings",
    "video_every": "test_clips_reach_the_folder_and_tensorboard_across_a_resume",
    "wandb": "test_a_resumed_run_continues_its_wandb_run",
    "timeout": "test_a_failure_on_one_rank_ends_the_job_and_says_why",
}


@functools.cache
def run_with(base, **change):
    return trained(read_flags(flags(BASES[base] | change)))


def test_no_setting_goes_untested(request):
    in_tables = {name for changes in CHANGES_THE_WEIGHTS.values() for name in changes}
    assert in_tables | set(CHANGES_ONLY_THE_ROUNDING) | set(TESTED_BY_NAME) == set(DEFAULTS)
    sources = "".join(path.read_text() for path in request.config.rootpath.glob("tests/**/test_*.py"))
    assert [test for test in TESTED_BY_NAME.values() if f"def {test}(" not in sources] == []


@pytest.mark.parametrize("base", BASES)
def test_equal_settings_give_equal_weights(base):
    assert fingerprint(trained(BASES[base]).model) == fingerprint(run_with(base).model)


@pytest.mark.parametrize(
    ("base", "name"), [(base, name) for base, changes in CHANGES_THE_WEIGHTS.items() for name in changes]
)
def test_setting_changes_the_weights(base, name):
    changed = run_with(base, **{name: CHANGES_THE_WEIGHTS[base][name]})
    assert fingerprint(changed.model) != fingerprint(run_with(base).model)


@pytest.mark.parametrize(("name", "value"), CHANGES_ONLY_THE_ROUNDING.items())
def test_setting_changes_only_the_rounding(name, value):
    # A larger epsilon, or Adam would blow a gradient that is all rounding error up to a full step.
    plain, changed = run_with("procgen", adam_eps=1e-2), run_with("procgen", adam_eps=1e-2, **{name: value})
    assert getattr(changed.runtime, name) == value != getattr(plain.runtime, name)
    torch.testing.assert_close(changed.model.state_dict(), plain.model.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "more", [{}, {"env_name": "Pendulum-v1", "n_epoch_vf": 2, "arch": "detach"}, STALE_EWMA]
)
def test_the_fused_mlp_changes_only_the_rounding(more):
    settings = CARTPOLE | {"adam_eps": 1e-2, "max_grad_norm": 0.1, "normalize_obs": True} | more
    fused, plain = trained(settings | {"kernel": "fused"}), trained(settings | {"kernel": "torch"})
    assert fingerprint(fused.model) != fingerprint(plain.model)
    torch.testing.assert_close(fused.model.state_dict(), plain.model.state_dict(), atol=2e-6, rtol=0)
    assert without_costs(fused.stats()).keys() == without_costs(plain.stats()).keys()


def test_a_hook_added_between_iterations_is_called_and_the_gradient_is_still_clipped():
    settings, calls = CARTPOLE | {"adam_eps": 1e-2, "max_grad_norm": 0.01}, []
    trainer = Trainer(Config(**settings))
    trainer.step()
    trainer.model.policy_head.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    while not trainer.finished:
        trainer.step()
    assert set(calls) == {False, True}
    torch.testing.assert_close(
        trainer.model.state_dict(), trained(settings).model.state_dict(), atol=2e-6, rtol=0
    )


def test_threads_and_micro_batch_reach_the_encoder_and_threads_are_given_back():
    trainer, seen = Trainer(Config(**CARTPOLE | {"threads": 2, "micro_batch": 3})), set()
    trainer.model.policy_encoder.register_forward_pre_hook(
        lambda _, inputs: seen.add((torch.get_num_threads(), len(inputs[0])))
    )
    trainer.step()
    assert seen == {(2, 3), (2, 1)}
    assert torch.get_num_threads() == 1


def test_compile_gives_the_same_training():
    settings = PROCGEN | {
        "chans": (4,),
        "arch": "shared",
        "n_pi": 0,
        "interacts_total": 128,
        "adam_eps": 1e-2,
    }
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = trained(settings | {"compile": True})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before
    torch.testing.assert_close(
        compiled.model.state_dict(), trained(settings).model.state_dict(), atol=1e-4, rtol=0
    )


def test_bf16_is_only_in_the_encoder():
    trainer, dtypes = Trainer(Config(**PROCGEN, precision="bf16")), {}
    for name in ("policy_encoder", "policy_head", "value_encoder", "value_head"):
        getattr(trainer.model, name).register_forward_hook(
            lambda _, __, out, name=name: dtypes.update({name: out.dtype})
        )
    row, exact = trainer.step(), Trainer(Config(**PROCGEN)).step()
    assert dtypes == {name: torch.bfloat16 if "encoder" in name else torch.float32 for name in dtypes}
    assert row["Opt/loss_vf"] == pytest.approx(exact["Opt/loss_vf"], rel=0.1)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"lr_decay": True}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"lr_decay": True, "lr_schedule": "tests.tasks:halving"}, [1, 0.9, 0.8, 0.7, 0.6]),
        ({"lr_schedule": "trapezoid"}, [1, 1, 1, 0.8, 0.4]),
        ({"lr_schedule": "trapezoid", "lr_halved_at": 64}, [1, 1 / 2, 1 / 3, 0.8 / 4, 0.4 / 5]),
    ],
)
def test_both_phases_follow_the_schedule(schedule, factors):
    trained(CARTPOLE | schedule | {"lr": 0.01, "aux_lr": 0.1}, optimizer=Spy)
    policy, aux = ([rate for rate, _ in spy.seen] for spy in Spy.made[-2:])
    assert policy == pytest.approx(0.01 * np.repeat(factors, 2))
    assert aux == pytest.approx(0.1 * np.repeat(factors[2::2], 6))


def test_the_adaptive_rate_cannot_be_halved():
    with pytest.raises(ValueError, match="Set lr_halved_at=none"):
        Config(lr_schedule="adaptive", lr_halved_at=64)


@pytest.mark.parametrize("more", [{}, {"staleness": 1, "env_name": "Pendulum-v1"}])
def test_the_adaptive_rate_follows_the_kl_before_each_step(more):
    class Measuring(Witness):
        def __init__(self, model):
            super().__init__(model)
            self.first = [frozen_copy(model)]

        def loss(self, model, batch, outputs):
            if len(kls) % 8 == 0:
                self.first[0] = frozen_copy(model)
            kls.append(model.distribution.kl(self.first[0].run(batch).policy, outputs.policy).mean().item())
            return {}

    kls, rate, expected = [], 1e-3, []
    settings = CARTPOLE | {"workers": 1, "n_epoch_pi": 4, "n_epoch_vf": 4, "n_pi": 0, "lr": rate} | more
    adaptive = {"lr_schedule": "adaptive", "desired_kl": 2e-6}
    row = trained(settings | adaptive, optimizer=Spy, extension=Measuring).stats()
    for update, kl in enumerate(kls):
        if update % 8:
            rate = max(1e-5, rate / 1.5) if kl > 4e-6 else min(1e-2, rate * 1.5) if kl < 1e-6 else rate
        expected.append(rate)
    assert [rate for rate, _ in Spy.made[-1].seen] == pytest.approx(expected)
    assert set(np.sign(np.diff(expected))) == {-1, 0, 1} and row["Opt/lr"] == pytest.approx(rate)


def test_the_optimiser_gets_the_clipped_gradient():
    trained(CARTPOLE | {"max_grad_norm": 0.01}, optimizer=Spy)
    assert [norm for spy in Spy.made[-2:] for _, norm in spy.seen] == pytest.approx(
        [0.01] * (10 + 12), rel=1e-3
    )


def test_the_normaliser_pools_all_workers_and_freezes():
    trainer = trained(CARTPOLE | {"normalize_obs": True, "normalize_obs_steps": 128}, extension=Witness)
    obs = torch.cat([batch.obs for batch in trainer.extension.rollouts[:4]]).reshape(128, 4).numpy()
    np.testing.assert_allclose(trainer.model.normalizer.mean, obs.mean(0), atol=1e-6)
    np.testing.assert_allclose(trainer.model.normalizer.std, np.maximum(obs.std(0), 0.02), atol=1e-6)
