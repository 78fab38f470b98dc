"""PettingZoo's parallel environments."""

import json

import numpy as np
import pytest
from gymnasium import spaces

from ppg_mpi import Config, Trainer, cli, load_policy
from ppg_mpi.envs import make_envs
from ppg_mpi.errors import InputError
from tests.envs.stand_ins import Errand
from tests.lessons import Relay
from tests.tasks import SCHEDULE, Witness, train_fn, trained

RELAY = SCHEDULE | {"env_name": "tests.lessons:Relay", "workers": 1, "num_envs": 2, "interacts_total": 128}


class Paid(Relay):
    """Each step pays the first runner 1, the second 2 and the third 3."""

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        return obs, {"first": 1, "second": 2, "third": 3}, *rest


@pytest.mark.slow
def test_agents_count_only_while_they_are_there():
    trainer = trained(RELAY | {"action_mask": True, "critic_obs": "state"}, env_fn=Paid, extension=Witness)
    rollout, row = trainer.extension.rollouts[0], trainer.stats()
    there = np.tile([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 0]], (2, 2))
    np.testing.assert_equal(rollout.real.numpy(), there)
    np.testing.assert_equal(rollout.reward.numpy(), there * np.tile([1, 2, 3, 0], 2)[:, None])
    assert rollout.terminated[:4, :4].nonzero().tolist() == [[0, 1], [1, 2]]
    assert rollout.timeout_value[:4, :4].nonzero().tolist() == [[2, 3]]
    assert rollout.action[rollout.real].max() == 1
    assert (rollout.obs[1, 1, 2] == rollout.obs[0, 1, 2] != rollout.obs[5, 1, 2]).item()  # The state.
    returns = [row[f"Agent/{name}/EpRewMean"] for name in Relay.possible_agents]
    np.testing.assert_equal(returns, [2, 4, 6, np.nan])
    assert [row[name] for name in ("EpRewMean", "EpRewRecent", "EpLenMean", "Misc/InteractCount")] == [
        4,
        4,
        2,
        128,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lingers": True}, {"returns": False}])
def test_an_agents_episode_ends_when_its_environment_says_so(options):
    task = RELAY | {
        "num_envs": 1,
        "nstep": 10,
        "interacts_total": 30,
        "log_new_eps": True,
        "env_kwargs": options,
    }
    trainer = trained(task, env_fn=Errand, extension=Witness)
    rollout, row = trainer.extension.rollouts[0], trainer.stats()
    assert rollout.real[:, :5].sum(1).tolist() == [5, 2, 5] and row["NewEpNum"] == 6
    assert rollout.terminated[:, :5].nonzero().tolist() == [[1, 1]] and rollout.next_obs[1, 1, 0] == 2
    assert rollout.timeout_value[:, :5].nonzero().tolist() == [[0, 4], [2, 4]]
    was_right = rollout.action[0, ::5] == (rollout.obs[0, ::5, 1] > 0)
    fees = was_right.float() * options.get("returns", True)
    assert rollout.reward[0, 2::5].equal(fees) and row["Agent/runner/EpRewMean"] == fees.mean()
    assert row["Agent/guard/EpRewMean"] == 2


@pytest.mark.slow
def test_a_reward_that_comes_after_an_absence_is_learned_from():
    task = RELAY | {"num_envs": 8, "nstep": 10, "interacts_total": 20 * 240, "lr": 0.01, "n_pi": 0}
    assert trained(task, env_fn=Errand).stats()["Agent/runner/EpRewMean"] > 0.9


def test_an_agent_without_a_legal_action_waits():
    def infos(self):
        return {agent: {"action_mask": [agent == "runner", 0]} for agent in self.possible_agents}

    envs = make_envs("custom", 1, 0, env_fn=type("Turns", (Errand,), {"infos": infos}))
    assert envs.action_mask().tolist() == [[True, False], [True, True], [True, True]]


@pytest.mark.slow
def test_a_minibatch_of_absent_agents_does_no_harm():
    sizes = {"workers": 1, "num_envs": 1, "nminibatch": 4, "aux_mbsize": 1, "lr_schedule": "adaptive"}
    assert all(weight.isfinite().all() for weight in trained(RELAY | sizes).model.parameters())


@pytest.mark.slow
def test_eval_gives_each_agents_return(tmp_path, capsys):
    train_fn(**RELAY | {"env_name": "tests.envs.test_teams:Paid", "recurrent": "gru"}, log_dir=tmp_path)
    capsys.readouterr()
    assert cli.main(["eval", str(tmp_path), "--episodes=3", "--json"]) == 0
    score = json.loads(capsys.readouterr().out)["train"]
    assert score["agents"] == {"first": 2, "second": 4, "third": 6}
    assert (score["episodes"], score["mean_return"], score["mean_length"], score["cut_off"]) == (3, 4, 4, 0)


@pytest.mark.slow
def test_simple_spread_is_restored_and_its_agents_act_without_the_state(tmp_path):
    from mpe2 import simple_spread_v4

    name = "mpe2:mpe/simple_spread-v4"
    envs, other = (make_envs(name, 1, 0, with_state=True) for _ in range(2))
    for action in np.random.default_rng(0).integers(5, size=(30, 3)):
        envs.step(action)
    assert other.load_state_dict(envs.state_dict()) and envs.observe().shape == (3, 18 + 54)
    np.testing.assert_equal(other.observe(), envs.observe())
    train_fn(**RELAY | {"env_name": name, "interacts_total": 1}, critic_obs="state", log_dir=tmp_path)
    obs, _ = simple_spread_v4.parallel_env().reset(seed=0)
    assert load_policy(tmp_path).act(list(obs.values())).shape == (3,)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"action_space": lambda _, agent: spaces.Discrete(3 + (agent == "third"))},
            r"first has the action space Discrete\(3\) and third has Discrete\(4\)",
        ),
        (
            {"observation_space": lambda _, agent: spaces.Discrete(len(agent))},
            "observation space.*second has",
        ),
        ({"state": Relay.__base__.state}, r"needs the environment's state\(\)"),
    ],
)
def test_what_one_policy_cannot_play_is_refused(members, message):
    with pytest.raises(InputError, match=message):
        Trainer(Config(**RELAY, critic_obs="state"), env_fn=type("Odd", (Relay,), members | {"metadata": {}}))
