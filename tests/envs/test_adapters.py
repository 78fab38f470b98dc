"""Each library's habits, on stand-ins. scripts/check_simulators.py runs the libraries themselves."""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppg_mpi import Config, Trainer, load_policy
from ppg_mpi.envs import make_envs
from ppg_mpi.errors import InputError, SharedError
from tests.envs.stand_ins import Lab, Puffer, Skills, WrappedForRslRl
from tests.tasks import SCHEDULE, Witness, outcome, train_fn, trained

pytestmark = pytest.mark.slow
ONCE = SCHEDULE | {"workers": 1, "nstep": 12, "interacts_total": 48, "n_pi": 0}
LABS = [Lab, WrappedForRslRl]


def played(make, settings=(), **options):
    """The first rollout, and the last row of the log."""
    trainer = trained(ONCE | dict(settings), vec_env_fn=partial(make, **options), extension=Witness)
    return trainer.extension.rollouts[0], trainer.stats()


@pytest.mark.parametrize("make", LABS)
@pytest.mark.parametrize("is_finite", [False, True])
def test_a_finite_horizon_is_a_true_end(make, is_finite):
    rollout, _ = played(make, is_finite_horizon=is_finite, clock=False)
    assert rollout.done.sum() == 8
    assert (rollout.terminated.sum(), rollout.timeout_value.count_nonzero()) == (
        8 * is_finite,
        8 * (not is_finite),
    )


@pytest.mark.parametrize("make", LABS)
@pytest.mark.parametrize("options", [{}, {"stale": True}, {"auto_reset": False}])
@pytest.mark.parametrize(("first_fall", "survived"), [(2, 6 / 12), (1, 6 / 18)])
def test_a_log_is_averaged_over_episodes_or_over_steps(make, options, first_fall, survived):
    """With a fall at every step, only the reset's log shows which figures are of episodes."""
    _, row = played(make, falls=[first_fall], clock=False, **options)
    assert row["Env/survived"] == pytest.approx(survived)
    assert row["Env/Episode_Termination/fell"] == pytest.approx(1 - survived)
    assert row["Env/age"] == 3.5


@pytest.mark.parametrize("auto_reset", [True, False])
def test_a_success_rate_is_the_share_of_episodes(auto_reset):
    rollout, row = played(Skills, auto_reset=auto_reset)
    assert row["Env/success_once"] == 6 / 12
    assert rollout.obs[1, :7, 0].tolist() == [0, 1, 2, 3, 4, 5, 0] and rollout.next_obs[1, 5] == 6


class Declared(Lab):
    """Its metadata alone say that it does not reset itself."""

    metadata = {"autoreset_mode": "Disabled"}  # noqa: RUF012

    def step(self, action):
        self.cfg.auto_reset = False
        return super().step(action)


@pytest.mark.parametrize("make", [Declared, *(partial(make, auto_reset=False) for make in LABS)])
def test_without_automatic_resets_only_the_ended_are_reset(make):
    rollout, _ = played(make, falls=[2], clock=False)
    assert rollout.obs[:2, :7, 0].tolist() == [[0, 1, 0, 1, 0, 1, 0], [0, 1, 2, 3, 4, 5, 0]]
    assert rollout.next_obs[1, 5, 0] == 6


def test_a_reset_that_restarts_running_episodes_is_refused():
    class Deaf(Declared):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    with pytest.raises(SharedError, match="restarted running episodes"):
        played(Deaf, falls=[2], clock=False)


def test_rsl_rls_environment_is_taken_as_it_was_made():
    made = WrappedForRslRl(2, 0)
    make_envs("custom", 2, 0, vec_env_fn=lambda *_: made)
    assert made.env.resets == 1


@pytest.mark.parametrize(
    ("space", "num_actions", "sent"),
    [
        (spaces.Box(-0.5, 0.5, (1,)), 1, [0.5]),
        (spaces.Discrete(3), 3, [2]),
        (spaces.MultiDiscrete([3, 3]), 6, [2, 2]),
        (spaces.Box(-0.5, 0.5, (3,)), 1, [2]),  # A wrapper makes the three of one.
    ],
)
def test_inside_rsl_rls_wrapper_the_declared_actions_hold(space, num_actions, sent):
    made = WrappedForRslRl(2, 0)
    made.env.single_action_space = space
    made.num_actions = num_actions
    envs = make_envs("custom", 2, 0, vec_env_fn=lambda *_: made)
    envs.step(torch.full((2,) if isinstance(space, spaces.Discrete) else (2, len(sent)), 2.0))
    assert made.env.sent.tolist() == [sent, sent]


@pytest.mark.parametrize(("clip_actions", "scale"), [(None, 2), (2, 1)])
def test_the_bounds_of_clip_actions_set_no_scale(clip_actions, scale):
    make = partial(WrappedForRslRl, bound=2, clip_actions=clip_actions)
    with Trainer(Config(**ONCE), vec_env_fn=make) as trainer:
        assert trainer.model(torch.zeros(1, 2)).policy[0, 1].exp().item() == pytest.approx(scale)


def test_a_direct_task_gets_its_choices_as_a_column(tmp_path):
    made = Lab(4, 0)
    made.single_action_space = spaces.Discrete(3)
    made.actions = torch.zeros(4, 1, dtype=torch.int64)
    train_fn(**ONCE, vec_env_fn=lambda *_: made, log_dir=tmp_path)
    assert made.sent.shape == load_policy(tmp_path).act({"actor": np.zeros((4, 1))}).shape == (4, 1)


@pytest.mark.parametrize("make", [*LABS, partial(Skills, reconfiguration_freq=0)])
def test_first_episodes_end_at_different_steps_and_stay_out_of_the_returns(make):
    rollout, row = played(make, {"num_envs": 6, "interacts_total": 72, "log_new_eps": True})
    first_ends = rollout.done.int().argmax(1).tolist()
    assert len(set(first_ends[1:])) == 5
    if make in LABS:
        assert (row["EpLenMean"], row["NewEpNum"]) == (6, 12 - 5)


def test_a_simulator_that_is_made_anew_is_spread_again():
    failures = [ZeroDivisionError]

    class Fragile(Lab):
        def step(self, action):
            if failures:
                raise failures.pop()
            return super().step(action)

    rollout, row = played(Fragile, {"env_restarts": 1})
    assert len(set(rollout.done[:, 1:].int().argmax(1).tolist())) > 2 and row["EpLenMean"] == 6


def test_evaluation_and_a_simulator_that_declines_get_whole_first_episodes():
    declining = type("Declining", (Lab,), {"init_at_random_ep_len": False})
    assert played(declining)[0].done[:, 5].all()
    assert not make_envs("custom", 4, 0, vec_env_fn=Lab).step(torch.zeros(4, 1)).truncated.any()


@pytest.mark.parametrize("make", LABS)
def test_spread_episodes_resume_exactly_and_on_a_used_trainer(make, tmp_path, capsys):
    task = ONCE | {"nstep": 2, "interacts_total": 40, "log_info": "age"}
    train_fn(**task, vec_env_fn=make, log_dir=tmp_path / "whole")
    with Trainer(Config(**task), vec_env_fn=make) as trainer:
        trainer.step()
        trainer.save(tmp_path / "parts")
        trainer.step()
        trainer.resume(tmp_path / "parts")
        trainer.save()
    train_fn(vec_env_fn=make, log_dir=tmp_path / "parts", resume=True)
    (logs, weights), (whole_logs, whole_weights) = (outcome(tmp_path / name) for name in ("parts", "whole"))
    assert weights == whole_weights and logs["progress"][-1] == whole_logs["progress"][-1]
    assert "inexact" not in capsys.readouterr().err


@pytest.mark.parametrize(("emulated", "episodes"), [(True, [4, 3, 2, 2]), (False, [6, 4, 3, 2])])
def test_pufferlib_spends_a_step_on_resetting_only_what_it_emulates(emulated, episodes):
    rollout, row = played(Puffer, emulated=emulated)
    assert rollout.terminated.sum(1).tolist() == episodes
    assert (rollout.real is None) != emulated
    length = np.average([2, 3, 4, 5], weights=episodes)
    assert (row["EpLenMean"], row["Env/won/length"]) == pytest.approx((length, length))


def test_pufferlibs_infos_reach_the_rows_that_gave_them():
    envs = make_envs("custom", 3, 0, vec_env_fn=Puffer)
    step = [envs.step(np.zeros(3, int)) for _ in range(3)][-1]
    assert [step.info_of(row) for row in range(3)] == [{}, {"won": {"length": 3}}, {}]


def test_pufferlibs_packed_observations_are_unpacked():
    layout = np.dtype([("flag", "u1", (1,)), ("place", "f4", (1,))], align=True)
    space = spaces.Dict(flag=spaces.Box(0, 9, (1,), np.uint8), place=spaces.Box(-9, 9, (1,)))
    made = Puffer(2, 0, {"emulated_observation_dtype": layout})
    made.single_observation_space = spaces.Box(0, 255, (8,), np.uint8)
    made.driver_env = SimpleNamespace(is_obs_emulated=True, env=SimpleNamespace(observation_space=space))
    made.reset = lambda seed: (np.array([[(7, -1.5)]] * 2, layout).view(np.uint8), [])
    assert make_envs("custom", 2, 0, vec_env_fn=lambda *_: made).observe().tolist() == [[7, -1.5]] * 2


def test_a_native_environments_draws_do_not_depend_on_another_workers():
    class Native(Puffer):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward * ctypes.CDLL(None).rand(), *rest

    first, twin, other = (make_envs("custom", 1, seed, vec_env_fn=Native) for seed in (0, 0, 1))
    rewards = [envs.step(np.zeros(1, int)).reward for envs in (first, other, twin)]
    assert rewards[0] == rewards[2] != rewards[1]


@pytest.mark.parametrize(
    ("make", "members", "message"),
    [
        (Puffer, {"agents_per_batch": 2, "num_envs": 4}, "Leave out batch_size"),
        (Puffer, {"is_obs_emulated": False}, "never resets itself"),
        (Lab, {"possible_agents": ["cart", "pole"]}, "multi_agent_to_single_agent"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(make, members, message):
    with pytest.raises(InputError, match=message):
        make_envs("custom", 4, 0, vec_env_fn=type("Odd", (make,), members))
