"""Vector environments as other libraries write them, and returns that could mislead."""

import random
import time
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import Config, Trainer
from ppg_mpi.data.episodes import Episodes
from ppg_mpi.envs import ActionSpec, Step
from ppg_mpi.evaluation.score import held_out_row
from ppg_mpi.job import job, progress
from tests.tasks import CARTPOLE, SCHEDULE, Spy, Witness, fingerprint, train_fn, trained

pytestmark = pytest.mark.slow
VALUE_ONLY = SCHEDULE | {"workers": 1, "gamma": 0.9, "normalize_reward": False, "lr": 0.05, "n_pi": 0}


class Steady(gymnasium.vector.VectorEnv):
    """Pays 1 at every step, and has a time limit of 3. So with a discount of 0.9 every value is 10."""

    single_observation_space, single_action_space = spaces.Box(-1e3, 1e3, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs, mode, convert=np.asarray, infos=dict, final=False, junk=0.0):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode} if mode else {}
        self.convert, self.infos, self.final, self.junk = convert, infos, final, junk
        self.spends_a_step = mode == AutoresetMode.NEXT_STEP

    def reset(self, *, seed=None, options=None):
        self.time = np.arange(self.num_envs) % 3
        return np.ones((self.num_envs, 1), np.float32), {}

    def step(self, action):
        resets = self.time == 3
        self.time = np.where(resets, 0, self.time + 1)
        cut_off, obs = self.time == 3, np.ones((self.num_envs, 1), np.float32)
        if not self.spends_a_step:
            self.time[cut_off] = 0
        info = {"luck": np.full(self.num_envs, 7.0)} | ({"final_obs": obs} if self.final else {})
        if self.infos is list:
            info = [{name: column[i] for name, column in info.items()} for i in range(self.num_envs)]
        returned = obs, np.where(resets, self.junk, 1.0), np.zeros_like(cut_off), cut_off
        return *map(self.convert, returned), info


SAME, NEXT = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"mode": NEXT}, {}),
        ({"mode": NEXT}, {"kernel": "torch", "n_pi": 4, "aux_lr": 0.01}),
        ({"mode": NEXT}, {"recurrent": "gru", "recurrent_size": 4}),
        ({"mode": NEXT}, {"objective": "vtrace"}),
        ({"mode": SAME, "convert": torch.as_tensor}, {}),
        ({"mode": SAME, "convert": lambda array: torch.as_tensor(array).float().view(-1, 1)}, {}),
        ({"mode": SAME, "infos": list, "final": True}, {}),
        ({"mode": None, "final": True}, {}),
        ({"mode": None}, {}),
    ],
)
def test_a_value_of_10_is_learned_as_10(options, settings):
    sizes = {"interacts_total": 100 * 32, "log_info": "luck", "hidden_sizes": 4, "lr_decay": True, "lr": 0.2}
    row = trained(VALUE_ONLY | sizes | settings, vec_env_fn=lambda n, _: Steady(n, **options)).stats()
    assert row["VFStats/VpredMean"] == pytest.approx(10, abs=0.05)
    names = ("EpRewMean", "EpRewRecent", "EpLenMean", "Misc/FrameRewMean", "Info/luck")
    assert [row[name] for name in names] == [3, 3, 3, 1, 7]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernel": "torch"},
        {"recurrent": "lstm"},
        {"objective": "vtrace"},
        {"nminibatch": 32},
        {"staleness": 1},
    ],
)
def test_nothing_of_a_step_that_only_resets_reaches_the_weights(settings):
    class Marked(Steady):
        def step(self, action):
            obs, *rest = super().step(action)
            # With a real end, no bootstrap reads the final observation, from which the reset's step begins.
            return np.where(rest[2][:, None], self.junk, obs), rest[0], rest[2], rest[1], rest[3]

    def weights(junk):
        task = SCHEDULE | {"normalize_obs": True} | settings
        return fingerprint(trained(task, vec_env_fn=lambda n, _: Marked(n, NEXT, junk=junk)).model)

    assert weights(0.0) == weights(500.0)


def test_an_extensions_loss_gets_only_real_steps():
    trainer = trained(SCHEDULE, vec_env_fn=lambda n, _: Steady(n, NEXT), extension=Witness)
    played = sum(batch.real.sum() for batch in trainer.extension.rollouts)
    assert played == sum(batch.steps for batch in trainer.extension.pieces["policy"]) == 5 * 48


def test_under_vtrace_an_extensions_loss_keeps_next_obs_beside_reset_steps():
    settings = SCHEDULE | {"objective": "vtrace", "workers": 1, "interacts_total": 32}
    seen = trained(settings, vec_env_fn=lambda n, _: Steady(n, NEXT), extension=Witness).extension
    (rollout,) = seen.rollouts
    found = torch.cat([torch.cat([one.obs, one.next_obs], 2)[:, 0] for one in seen.pieces["policy"]])
    assert sorted(found.tolist()) == sorted(
        torch.cat([rollout.obs, rollout.next_obs], 2)[rollout.real].tolist()
    )


def test_a_lost_life_ends_no_episode_in_the_logs():
    episodes = Episodes(1)
    yes = np.ones((3, 1), bool)
    lost_life = np.array([[True], [True], [False]])
    episodes.record(Step(np.ones((3, 1)), yes, ~yes, yes, score=np.full((3, 1), 4.0), lost_life=lost_life))
    assert episodes.report(1)["recent"].mean.tolist() == [12, 3]


class Gamble(gymnasium.Env):
    """Half of the episodes win at once, and half lose slowly."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wins, self.time = self.np_random.random() < 0.5, 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, float(self.wins), self.wins or self.time == 40, False, {}


def test_lucky_first_episodes_stop_no_run_and_bias_no_recent_return():
    early = []
    for seed in range(8):
        rows = []
        settings = SCHEDULE | {"seed": seed, "n_pi": 0, "interacts_total": 25 * 64, "stop_at_return": 0.8}
        train_fn(**settings, env_fn=Gamble, log_dir=None, callback=rows.append)
        assert len(rows) == 25 and rows[0]["EpRewMean"] == 1
        early += [row["EpRewRecent"] for row in rows]
    assert np.nanmean(early) == pytest.approx(0.5, abs=0.07)


def test_the_recent_return_does_not_lag(capsys):
    class Rising(Gamble):
        steps = 0

        def step(self, action):
            self.steps += 1
            return 0, float(self.steps > 24), self.steps % 4 == 0, False, {}

    row = train_fn(**SCHEDULE | {"interacts_total": 256}, env_fn=Rising, log_dir=None).stats
    assert (row["EpRewRecent"], row["EpRewMean"]) == (4, 1)
    assert "return 4.00 |" in capsys.readouterr().out


@given(st.integers(-(10**6), 10**6), st.integers(1, 10**6))
def test_bounds_set_where_actions_begin(low, width):
    lows, highs = np.float32([low, low, -np.inf, -3e38]), np.float32([low + width, np.inf, np.inf, 3e38])
    centers, scales = ActionSpec.from_space(spaces.Box(lows, highs)).centers_and_scales(2).tolist()
    assert centers == [low + width / 2, max(0, low + 1), 0, 0] and scales == [width / 2, 1, 1, 1]


def test_a_step_at_a_rate_of_zero_is_refused():
    trainer = trained(CARTPOLE | {"lr_schedule": "trapezoid"})
    with pytest.raises(ValueError, match="learning rate to 0"):
        trainer.step()
    steady = Trainer(Config(**CARTPOLE | {"interacts_total": 1}))
    assert [steady.step()["Iter"] for _ in range(2)] == [0, 1]


def test_the_rate_of_an_extended_run_does_not_jump(tmp_path, capsys):
    settings = CARTPOLE | {
        "lr_schedule": "trapezoid",
        "optimizer": Spy,
        "lr": 1e-3,
        "n_pi": 0,
        "nminibatch": 1,
    }
    train_fn(**settings | {"interacts_total": 10 * 64}, log_dir=tmp_path)
    last = Spy.made[-1].seen[-1][0]
    train_fn(**settings | {"interacts_total": 60 * 64}, log_dir=tmp_path, resume=True)
    rates = np.array([last, *(rate for rate, _ in Spy.made[-1].seen[-50:])])
    assert rates[1] == last == pytest.approx(2e-4) and rates.max() == 1e-3
    assert (rates[1:] / rates[:-1]).max() == pytest.approx(1.1)
    assert "climbs back" in capsys.readouterr().out


def test_steps_a_second_count_the_time_of_evaluation(tmp_path, capsys, monkeypatch):
    """On a clock that only evaluation moves much."""
    lost, clock = [], time.perf_counter
    for module, name in [(job, "perf_counter"), (progress, "monotonic")]:
        monkeypatch.setattr(module, "time", SimpleNamespace(**{name: lambda: clock() + sum(lost)}))
    monkeypatch.setattr(job, "held_out_row", lambda *args: lost.append(1000) or held_out_row(*args))
    stats = train_fn(**CARTPOLE, eval_every=64, eval_episodes=1, log_dir=tmp_path).stats
    assert 320 / 5500 < stats["IPS_total"] < 320 / 5000
    assert "| 0 steps/s | 0m 00s left\nFinished" in capsys.readouterr().out


def test_global_generators_follow_the_seed_and_the_worker_and_are_given_back():
    class Careless(Gamble):
        def step(self, action):
            return 0, np.random.random() + random.random(), False, False, {}

    draws = []
    for own_seed in (1, 2):
        np.random.seed(own_seed), random.seed(own_seed)
        rollouts = trained(SCHEDULE, env_fn=Careless, extension=Witness).extension.rollouts
        draws.append([batch.reward.sum().item() for batch in rollouts])
        assert np.random.random() == np.random.RandomState(own_seed).random()
        assert random.random() == random.Random(own_seed).random()
    assert draws[0] == draws[1] and len(set(draws[0])) == 10


@pytest.mark.parametrize("memory", ["gru", "none"])
def test_the_moving_average_has_its_memory_although_steps_are_left_out(memory):
    def envs(num_envs, seed):
        cartpoles = [lambda: gymnasium.make("CartPole-v1", max_episode_steps=5)] * num_envs
        return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv(cartpoles))

    # At a rate of 0 the average is the model, so their policies must agree.
    still = SCHEDULE | {"lr": 0, "n_pi": 0, "kl_ewma_decay": 0.9, "recurrent": memory}
    assert trained(still, vec_env_fn=envs).stats()["Opt/approxkl"] < 1e-12
