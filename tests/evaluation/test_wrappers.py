"""A wrapper's statistics belong to the policy, and its rewards stay out of the logs."""

import copy
import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from pettingzoo.utils import BaseParallelWrapper

from ppg_mpi import Config, Trainer, cli, load_policy, train_fn
from ppg_mpi.envs import make_envs
from ppg_mpi.runs import migration
from scripts.examples.hover import Hover
from tests.lessons import Relay
from tests.tasks import CARTPOLE, SCHEDULE, fingerprint, rows

pytestmark = pytest.mark.slow

SHORT = SCHEDULE | {"n_pi": 0, "hidden_sizes": (4,), "quiet": True, "interacts_total": 128}
LEARNING = SHORT | {"workers": 1, "num_envs": 8, "lr": 0.02, "gamma": 0, "interacts_total": 20 * 64}


class Thermometer(gymnasium.Env):
    """An episode shows one reading, near 290 or near 310, for two steps. Naming which earns 1 in all."""

    observation_space = gymnasium.spaces.Box(0, 400, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_warm = int(self.np_random.integers(2))
        self.reading = np.float32([290 + 20 * self.is_warm + self.np_random.random()])
        self.time = 0
        return self.reading.copy(), {}

    def step(self, action):
        self.time += 1
        return self.reading.copy(), 0.5 * (action == self.is_warm), self.time == 2, False, {}


class Centred(gymnasium.Wrapper):
    """A user's own running mean, which it subtracts in place."""

    def __init__(self, env):
        super().__init__(env)
        self.total = np.zeros(1)
        self.count = 0

    def centred(self, obs):
        self.total += obs
        self.count += 1
        obs -= self.total / self.count
        return obs

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return self.centred(obs), info

    def step(self, action):
        obs, *rest = self.env.step(action)
        return self.centred(obs), *rest


class Delayed(gymnasium.Wrapper):
    """It has a state, which a reset clears."""

    def reset(self, **options):
        self.last, info = self.env.reset(**options)
        return self.last, info

    def step(self, action):
        shown = self.last + 1
        self.last, *rest = self.env.step(action)
        return shown, *rest


def normalised():
    return wrappers.NormalizeObservation(Thermometer())


def clipped_and_stacked():
    env = wrappers.TransformObservation(normalised(), lambda obs: np.clip(obs, -0.5, 0.5), None)
    return wrappers.FrameStackObservation(wrappers.NormalizeReward(env), 2)


def own():
    return Centred(Thermometer())


def delayed():
    return Delayed(Thermometer())


def members(num_envs, seed):
    return gymnasium.vector.SyncVectorEnv([normalised] * num_envs)


def whole_batch(num_envs, seed):
    return wrappers.vector.NormalizeObservation(gymnasium.vector.SyncVectorEnv([Thermometer] * num_envs))


def task_of(function):
    return {"vec_env_fn" if function in (members, whole_batch) else "env_fn": function}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    folders = {}

    def train(function):
        if function not in folders:
            folders[function] = folder = tmp_path_factory.mktemp("run")
            train_fn(
                preset="reference",
                **LEARNING,
                **task_of(function),
                eval_every=10**6,
                eval_episodes=16,
                log_dir=folder,
            )
        return folders[function]

    return train


def eval_return(capsys, *words):
    capsys.readouterr()
    assert cli.main(["eval", *map(str, words), "--episodes=16", "--deterministic", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["train"]["mean_return"]


@pytest.mark.parametrize("function", [normalised, clipped_and_stacked, own, members, whole_batch])
def test_an_evaluation_has_the_statistics_of_the_training(function, run_of, capsys):
    folder = run_of(function)
    assert float(rows(folder, "eval")[-1]["Eval/EpRewMean"]) > 0.9
    assert eval_return(capsys, folder) == eval_return(capsys, folder / "checkpoints" / "000001") == 1


def test_a_task_without_the_normaliser_gets_it_from_the_policy(run_of, capsys):
    assert eval_return(capsys, run_of(normalised), f"--env_name={__name__}:Thermometer") == 1


@pytest.mark.parametrize("function", [normalised, members, whole_batch])
def test_a_policy_takes_the_tasks_own_observations(function, run_of):
    policy = load_policy(run_of(function) / "best.safetensors")
    assert policy.act(np.float32([[290], [310]]), deterministic=True).tolist() == [0, 1]


def test_a_policy_and_its_export_normalise_and_clip_as_the_wrappers_did(run_of, tmp_path):
    folder = run_of(clipped_and_stacked)
    inputs = []
    plain, wrapped = load_policy(folder), load_policy(folder)
    for policy in (plain, wrapped):
        policy.model.policy_encoder.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    env = clipped_and_stacked()
    wrapped.restore_wrappers(env)
    wrapped.act(env.reset(seed=0)[0])
    plain.act(np.stack([env.unwrapped.reading] * 2))
    torch.testing.assert_close(*inputs)
    assert inputs[0].abs().max() == 0.5

    onnxruntime = pytest.importorskip("onnxruntime")
    assert cli.main(["export", str(folder), f"--out={tmp_path}/a.onnx"]) == 0
    session = onnxruntime.InferenceSession(f"{tmp_path}/a.onnx")
    assert session.run(None, {"obs": np.float32([[[290]] * 2, [[310]] * 2])})[0].tolist() == [0, 1]


@pytest.mark.filterwarnings("error:The observations seem")
def test_observations_that_are_normalised_twice_get_a_warning(run_of):
    load_policy(run_of(normalised)).act(np.linspace([290], [310], 100))
    with pytest.warns(UserWarning, match="normalised already"):
        load_policy(run_of(normalised)).act(np.linspace([-2], [2], 100))


def test_a_users_own_statistics_are_restored_on_request_and_never_exported(run_of, tmp_path, capsys):
    folder = run_of(own)
    with pytest.warns(UserWarning, match="Centred had a state.*restore_wrappers"):
        load_policy(folder).act(np.zeros(1))
    policy = load_policy(folder)
    with pytest.raises(ValueError, match="wrapper Centred"):
        policy.restore_wrappers(Thermometer())
    for seed in range(6):
        policy.restore_wrappers(env := own())
        assert policy.act(env.reset(seed=seed)[0], deterministic=True) == env.unwrapped.is_warm
    assert cli.main(["export", str(folder), f"--out={tmp_path}/a.onnx"]) == 2
    assert "needs the state that Centred gathered" in capsys.readouterr().err


def test_a_state_that_a_reset_clears_does_not_stop_an_export(tmp_path):
    from ppg_mpi.evaluation.stored_task import check_wrappers
    from ppg_mpi.runs.sources import read_source

    source = read_source(train_fn(**SHORT, env_fn=delayed, log_dir=tmp_path).log_dir)
    assert list(source.wrappers["layers"]) == ["Delayed"] and check_wrappers(source, trust=False) == []


class Stacking(gymnasium.vector.VectorWrapper):
    """It has a row of state for each environment."""

    def __init__(self, num_envs, seed):
        super().__init__(gymnasium.vector.SyncVectorEnv([Thermometer] * num_envs))
        self.last = np.zeros((num_envs, 1), np.float32)

    def reset(self, **options):
        self.last[:], info = self.env.reset(**options)
        return self.last, info

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.last = obs + self.last / 2
        return self.last, *rest


def test_a_wrappers_rows_are_not_forced_on_a_smaller_batch(tmp_path):
    train_fn(**SHORT, vec_env_fn=Stacking, eval_every=128, eval_episodes=3, log_dir=tmp_path)
    assert float(rows(tmp_path, "eval")[0]["Eval/EpLenMean"]) == 2


@pytest.mark.parametrize("function", [own, whole_batch])
def test_init_from_takes_on_the_statistics_and_resumes_exactly(function, run_of, tmp_path, capsys):
    config = Config(**LEARNING | {"seed": 2}, init_from=run_of(function))
    with Trainer(config, **task_of(function)) as first:
        assert first.step()["EpRewMean"] > 0.95
        first.save(tmp_path)
        first.step()
    with Trainer(config, **task_of(function), _from_checkpoint=True) as second:
        second.resume(tmp_path)
        second.step()
    assert fingerprint(first.model) == fingerprint(second.model) and "inexact" not in capsys.readouterr().err
    with pytest.raises(ValueError, match="trained with the wrapper"):
        Trainer(config, env_fn=Thermometer)


def test_statistics_in_other_processes_are_refused():
    with pytest.raises(ValueError, match="NormalizeObservation runs in the processes"):
        Trainer(
            Config(**SHORT | {"workers": 1, "num_envs": 2}),
            vec_env_fn=lambda count, _: gymnasium.vector.AsyncVectorEnv([normalised] * count),
        )


class Salary(Thermometer):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 3.0, *rest


class Hasty(gymnasium.Wrapper):
    """It makes a whole episode in one step, and pays what a copy of the environment would have earned."""

    def step(self, action):
        imagined = copy.deepcopy(self.env).step(action)[1]
        self.env.step(action)
        obs, _, *rest = self.env.step(action)
        return obs, imagined, *rest


def tenfold(env=None):
    return wrappers.TransformReward(env or Salary(), lambda reward: 10 * reward)


def batch_of(make, num_envs, seed):
    return gymnasium.vector.SyncVectorEnv([make] * num_envs)


REWARDS = {
    "scaled": ({"env_fn": tenfold}, 60),
    "several steps in one": ({"env_fn": lambda: Hasty(Salary())}, 3),
    "members": ({"vec_env_fn": partial(batch_of, tenfold)}, 60),
    "a batch": ({"vec_env_fn": lambda *given: wrappers.vector.ClipReward(batch_of(Salary, *given), 0, 1)}, 2),
}


@pytest.mark.parametrize("case", REWARDS)
def test_the_logs_and_eval_have_the_tasks_own_returns(case, tmp_path):
    task, wrapped = REWARDS[case]
    models = set()
    for expected in (6, wrapped):
        settings = SHORT | task | {"eval_every": 128, "eval_episodes": 2, "log_dir": tmp_path / str(expected)}
        result = train_fn(**settings, log_wrapped_rewards=expected == wrapped)
        models.add(fingerprint(result.model))
        assert (
            result.stats["EpRewMean"] == expected == float(rows(result.log_dir, "eval")[0]["Eval/EpRewMean"])
        )
    assert len(models) == 1


class Doubled:
    """Around a simulator. It changes the rewards in place."""

    def __init__(self, num_envs, seed):
        self.env = self.unwrapped = Hover(num_envs, seed)
        self.reset = self.env.reset

    def step(self, action):
        results = self.env.step(action)
        results[1].mul_(2)
        return results


class DoubledTeam(BaseParallelWrapper):
    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        return obs, {agent: 2 * reward for agent, reward in rewards.items()}, *rest


@pytest.mark.parametrize(
    "task", [{"vec_env_fn": Doubled}, {"env_fn": lambda: DoubledTeam(Relay())}], ids=list
)
def test_simulators_and_teams_give_their_own_rewards_too(task):
    envs = make_envs("", 3, 0, **task)
    size = (envs.action_spec.numbers,) if envs.action_spec.numbers else ()
    steps = [envs.step(np.zeros((envs.num_envs, *size), np.float32 if size else int)) for _ in range(6)]
    assert any(step.reward.any() for step in steps)
    assert all((step.reward == 2 * step.score).all() for step in steps)


def test_an_older_run_goes_on_logging_what_it_did():
    assert migration.settings({"env_name": "custom"}, 2)["log_wrapped_rewards"]
    assert "log_wrapped_rewards" not in migration.settings({"env_name": "envpool:Pong-v5"}, 2)


STILL = CARTPOLE | {"normalize_obs": True, "n_pi": 0, "lr": 0}


@pytest.mark.parametrize("mean", [0, 0.5])
def test_a_normaliser_of_no_known_steps_outlasts_the_first_rollouts(mean, tmp_path):
    """It was never fitted, or it was set by hand. That also holds for a run that starts from such a run."""
    obs = torch.randn(20, 4)
    with Trainer(Config(**STILL)) as source:
        source.model.normalizer.mean.fill_(mean)
        source.save(tmp_path / "0")
    for number in range(2):
        with Trainer(Config(**STILL, init_from=tmp_path / str(number))) as trainer:
            trainer.step()
            trainer.save(tmp_path / str(number + 1))
        torch.testing.assert_close(trainer.model(obs), source.model(obs), atol=1e-4 * bool(mean), rtol=0)


def test_a_normaliser_that_a_user_has_loaded_is_added_to():
    with Trainer(Config(**STILL)) as trainer:
        trainer.model.normalizer.mean.fill_(5)
        trainer.step()
        assert trainer.model.normalizer.mean.min() > 4.99
