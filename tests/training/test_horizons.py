from dataclasses import replace

import gymnasium
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import Config, Trainer
from ppg_mpi.training.returns import horizons
from tests.tasks import CARTPOLE, Constant, train_fn, trained


def test_the_horizons_grow_by_equal_factors():
    config = Config(gamma=0.99, lambda_=0.9, horizon_growth=4)
    found = [one for progress in (0, 0.5, 1) for one in horizons(config, progress)]
    assert found == pytest.approx([0.99, 0.9, 0.995, 0.95, 0.9975, 0.975])


@given(st.floats(0, 1), st.floats(0, 1), st.floats(0, 1))
def test_without_growth_no_bit_changes(gamma, lambda_, progress):
    assert horizons(Config(gamma=gamma, lambda_=lambda_), progress) == (gamma, lambda_)


def test_progress_counts_the_steps_played_and_holds_when_a_run_is_extended(tmp_path):
    (tmp_path / "progress.csv").write_text("Rollout/steps_0,Rollout/steps_1\n" + "4,4\n" * 9)
    settings = CARTPOLE | {"horizon_growth": 4, "preempt": 0.5, "preempt_from": tmp_path, "n_pi": 0}
    first = trained(settings | {"interacts_total": 128})
    longer = Trainer(Config(**settings | {"interacts_total": 256}))
    longer.load_state_dict(first.state_dict())
    shares = []
    while not longer.finished:
        longer.step()
        shares.append(longer.policy_phase.returns.progress)
    assert shares == [0.75, 0.75, 0.75, 0.875]


def test_rapid_makes_the_first_steps_of_benchmark():
    def plan(preset):
        config = Config.from_preset(preset, env_name="maze", seed=0, log_dir=None)
        with Trainer(config) as trainer:
            steps = range(0, 1_000_001, 125_000)
            rates = [trainer.lr_schedule.factor(one) for one in steps]
        discounts = [x for one in steps for x in horizons(config, one / config.interacts_total)]
        schedules = {"interacts_total": 1, "lr_schedule": None, "horizon_growth": 1}
        return replace(config, **schedules), rates, discounts

    rapid, benchmark = plan("rapid"), plan("benchmark")
    assert rapid[:2] == benchmark[:2]
    assert rapid[2] == pytest.approx(benchmark[2], abs=1e-10)


def test_vtraces_loss_follows_the_growing_horizon():
    class Paid(Constant):
        def step(self, action):
            return *super().step(action)[:2], False, False, {}

    horizon = {"gamma": 0.2, "lambda_": 0.6, "horizon_growth": 4, "interacts_total": 4}
    sizes = {"workers": 1, "num_envs": 1, "nstep": 2, "nminibatch": 1, "n_pi": 0, "seed": 0}
    config = Config(objective="vtrace", lr=0, vfcoef=1, normalize_reward=False, **horizon, **sizes)
    with Trainer(config, env_fn=lambda: Paid(False)) as trainer:
        trainer.model.value_head.weight.data.zero_()
        losses = [trainer.step()["Opt/loss_vf"] for _ in range(2)]
    # Every step earns 1 and every value is 0, so the two targets are 1 + gamma lambda, and 1.
    assert losses == pytest.approx([((1 + 0.2 * 0.6) ** 2 + 1) / 2, ((1 + 0.6 * 0.8) ** 2 + 1) / 2])


class Patience(gymnasium.Env):
    """Action 0 takes 1 at once. Action 1 gets 2, a step later."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.has_waited = False
        return 0, {}

    def step(self, action):
        if self.has_waited or not action:
            return 0, 1.0 + self.has_waited, True, False, {}
        self.has_waited = True
        return 1, 0.0, False, False, {}


@pytest.mark.parametrize("seed", range(3))
def test_a_policy_that_began_impatient_learns_to_wait(seed):
    sizes = {
        "workers": 1,
        "num_envs": 16,
        "nstep": 8,
        "nminibatch": 2,
        "n_pi": 0,
        "interacts_total": 40 * 128,
    }
    settings = sizes | {"gamma": 0.2, "lr": 0.01, "entcoef": 0.2, "seed": seed, "log_dir": None}
    fixed, growing = (
        train_fn(**settings, env_fn=Patience, horizon_growth=growth).stats["EpRewMean"] for growth in (1, 100)
    )
    assert fixed < 1.2 < 1.8 < growing
