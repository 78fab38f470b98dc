"""Batched simulators: by name, of tensors, and in evaluation."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from ppg_mpi import Config, Trainer, cli
from ppg_mpi.envs import ActionSpec, ObservationSpec, make_envs, tensors
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.sweeps.sweep_plan import as_flags, plan_runs
from scripts.examples.hover import Hover
from tests.envs.toys import robot
from tests.tasks import SCHEDULE, Witness, fingerprint, flags, outcome, rows, train_fn, trained

BRIEF = SCHEDULE | {"workers": 1, "interacts_total": 64}
MADE = []


class Clocks:
    """Environment i pays 1 a step and times out after 1 + 4 i steps. It shows the time."""

    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, seed, final=False, change=None):
        MADE.append(num_envs)
        self.num_envs, self.final, self.change = num_envs, final, change or {}
        self.steps = 0

    def reset(self, *, seed):
        self.time = torch.zeros(self.num_envs, 1)
        return self.change.get("first", self.time), {}

    def step(self, action):
        assert isinstance(action, torch.Tensor) and action.shape == (self.num_envs,)
        self.time += 1
        self.steps += 1
        over = self.time[:, 0] > 4 * torch.arange(self.num_envs)
        info = {"age": self.time[:, 0].clone(), "log": {"a/b": 7}, "episode": {"odd": self.time[:, 0] % 4}}
        info |= {"final_obs": self.time.clone()} if self.final else {}
        self.time[over] = 0
        results = {"obs": self.time, "reward": torch.ones(self.num_envs), "end": over & False} | self.change
        return results["obs"], results["reward"], results["end"], over, info

    def render(self):
        return torch.zeros(self.num_envs, 16, 16, 3, dtype=torch.uint8)


class ForRslRl:
    num_actions = 1

    def __init__(self, num_envs, seed):
        self.num_envs, self.clocks = num_envs, Clocks(num_envs, seed)
        self.clocks.reset(seed=seed)

    def get_observations(self):
        return {"policy": self.clocks.time}

    def step(self, action):
        _, reward, _, over, info = self.clocks.step(action[:, 0])
        return self.get_observations(), reward, over.long(), info | {"time_outs": over}


class ForRslRl2(ForRslRl):
    def get_observations(self):
        return self.clocks.time, {"observations": {}}

    def step(self, action):
        (obs, _), *rest = super().step(action)
        return obs, *rest


class Delayed:
    """A wrapper with a state, around a simulator with a state_dict."""

    def __init__(self, num_envs, seed, steps):
        self.env = self.unwrapped = Hover(num_envs, seed, steps=steps)
        self.num_envs, self.waiting = num_envs, torch.zeros(num_envs, 2)

    def reset(self, *, seed):
        return self.env.reset(seed=seed)

    def step(self, action):
        action, self.waiting = self.waiting, action
        return self.env.step(action)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shown"), [(Clocks, 4), (partial(Clocks, final=True), 5), (ForRslRl, 4), (ForRslRl2, 4)]
)
def test_a_time_out_is_bootstrapped_and_the_episode_logs_are_kept(make, shown):
    trainer = trained(BRIEF | {"lr": 0, "n_pi": 0, "log_info": "age"}, vec_env_fn=make, extension=Witness)
    rollout, row = trainer.extension.rollouts[0], trainer.stats()
    assert rollout.obs[1, :, 0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2] and not rollout.terminated.any()
    assert rollout.timeout_value[1].nonzero().tolist() == [[4]] and rollout.next_obs[1, 4] == shown
    assert rollout.timeout_value[1, 4].item() == pytest.approx(
        trainer.model(torch.ones(1, 1) * shown).value.item()
    )
    assert (row["Env/a/b"], row["Env/odd"]) == (7, 1)
    assert row["Info/age"] == row["EpRewMean"] == pytest.approx((16 * 1 + 3 * 5 + 9 + 13) / 21)


@pytest.mark.slow
def test_a_function_by_name_is_found_by_every_command(tmp_path, capsys):
    task = BRIEF | {"preset": "control", "vec_env_fn": f"{__name__}:Clocks", "env_kwargs": '{"final": true}'}
    (planned,) = plan_runs(tmp_path, {"seed": ["1"]}, task)
    run = str(planned.folder)
    assert cli.main(["train", *as_flags(planned.settings)]) == 0
    said = capsys.readouterr().out
    assert "tensors on cpu" in said and "as in rsl_rl" in said and "starts new episodes" in said
    assert cli.main(["train", "--resume", "--log_dir", run, "--interacts_total=96"]) == 0
    assert "inexact" not in capsys.readouterr().err and len(rows(run)) == 3

    def score(*more):
        MADE.clear()
        assert cli.main(["eval", run, "--json", "--episodes=8", *more]) == 0
        found = json.loads(capsys.readouterr().out)["train"]
        return found["episodes"], found["mean_return"], found["cut_off"], MADE

    # The first 8 episodes to end would have a mean of 1.5.
    assert score() == (8, (1 + 5 + 9 + 13) / 4, 0, [4])
    assert score("--max_steps=6", f"--video={tmp_path}/a.gif") == (8, (1 + 5 + 6 + 6) / 4, 4, [1, 4])
    assert (tmp_path / "a.gif").stat().st_size > 100
    other = "--vec_env_fn=tests.lessons:TorchQuiz"
    for command, message in [
        (["train", "--resume", "--log_dir", run, other], "cannot change vec_env_fn"),
        (["eval", run, other, "--env_kwargs=none"], "but the policy trained with"),
        (["train", *flags(task), "--env_name=Acrobot-v1"], "Give one of them"),
    ]:
        assert cli.main(command) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_a_function_that_only_a_runs_config_names_is_not_trusted(tmp_path, capsys):
    train_fn(**BRIEF, env_name="CartPole-v1", log_dir=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"vec_env_fn": f"{__name__}:ForRslRl"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"env_name": "custom"}))
    MADE.clear()
    assert cli.main(["train", "--resume", "--log_dir", str(tmp_path)]) == 2
    assert "--trust" in capsys.readouterr().err and not MADE


@pytest.mark.slow
@pytest.mark.parametrize("make", [Hover, Delayed])
def test_a_simulator_with_a_state_dict_resumes_exactly_without_a_replay(make, tmp_path, monkeypatch):
    task = BRIEF | {"vec_env_fn": make, "env_kwargs": {"steps": 11}, "critic_obs": "critic"}
    train_fn(**task | {"interacts_total": 96}, log_dir=tmp_path / "whole")
    train_fn(**task, log_dir=tmp_path / "parts")
    steps, step = [], Hover.step
    monkeypatch.setattr(Hover, "step", lambda *args: steps.append(1) or step(*args))
    train_fn(log_dir=tmp_path / "parts", resume=True, interacts_total=96)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole") and len(steps) == 8


@pytest.mark.slow
def test_tensors_train_as_the_same_arrays_do():
    class AsTensors(gymnasium.vector.VectorWrapper):
        def reset(self, seed):
            return torch.tensor(self.env.reset(seed=seed)[0]), {}

        def step(self, action):
            return *map(torch.tensor, self.env.step(action.numpy())[:4]), {}

    def arrays(num_envs, seed):
        return gymnasium.make_vec("CartPole-v1", num_envs, max_episode_steps=12)

    settings = BRIEF | {
        "interacts_total": 160,
        "normalize_obs": True,
        "recurrent": "gru",
        "recurrent_size": 4,
    }
    runs = arrays, lambda *sizes: AsTensors(arrays(*sizes))
    plain, torchs = (trained(settings, vec_env_fn=make) for make in runs)
    assert torchs.workers[0].envs.device.type == "cpu" and fingerprint(plain.model) == fingerprint(
        torchs.model
    )


def test_a_wrapper_that_only_shows_tensors_gets_arrays():
    class Shown(gymnasium.vector.VectorObservationWrapper):
        def observations(self, observations):
            return torch.tensor(observations)

    envs = make_envs(
        "custom", 2, 0, vec_env_fn=lambda n, _: Shown(gymnasium.make_vec("CartPole-v1", n, "sync"))
    )
    assert envs.step(np.ones(2, np.int64)).reward.tolist() == [1, 1]


def test_a_simulator_that_does_not_repeat_restarts_and_keeps_its_counters():
    def make(reward):
        change = {"reward": torch.full((2,), reward)}
        return make_envs("custom", 2, 0, vec_env_fn=partial(Clocks, change=change))

    first, second = make(1.0), make(2.0)
    for _ in range(3):
        first.step(torch.zeros(2))
    assert not second.load_state_dict(first.state_dict())
    assert second._env.steps == 3 and not second.observe().any() and not second.unsaved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda n, seed: Clocks(3, seed), "asked for 4 environments, and made 3"),
        (partial(Clocks, change={"first": torch.zeros(5, 1)}), r"shape is \(5, 1\), not \(4, 1\)"),
        (partial(Clocks, change={"obs": torch.zeros(4, 2)}), r"shape is \(4, 2\), not \(4, 1\)"),
        (partial(Clocks, change={"obs": torch.full((4, 1), np.nan)}), "non-finite observation"),
        (partial(Clocks, change={"reward": torch.zeros(4, 2)}), r"rewards.*\(4, 2\)"),
        (partial(Clocks, change={"end": torch.zeros(4, device="meta")}), "flags.*on meta.*device, cpu"),
        (
            partial(Clocks, change={"first": torch.zeros(4, 1, device="meta")}),
            "on meta, and the model on cpu",
        ),
        (type("Mute", (Clocks,), {"single_action_space": None}), "Give it a single_action_space"),
        (type("Unseeded", (Clocks,), {"reset": lambda self: None}), "must take seed="),
        (type("Old", (Clocks,), {"step": lambda self, action: (0, 0, 0, {})}), "returned 4 results"),
    ],
)
def test_a_misfit_is_named_before_any_update(make, message):
    with pytest.raises((InputError, SharedError), match=message):
        Trainer(Config(**BRIEF), vec_env_fn=make, optimizer=lambda w, lr: Forbidden(w, lr)).step()


class Forbidden(torch.optim.SGD):
    def step(self):
        raise AssertionError


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(1, 3), st.sampled_from(["", "camera", "arm"]), st.booleans())
def test_tensors_are_encoded_and_decoded_as_arrays_are(seed, count, part, whole):
    from gymnasium.vector.utils import batch_space

    def as_tensors(tree):
        if isinstance(tree, dict):
            return {key: as_tensors(one) for key, one in tree.items()}
        return tuple(map(as_tensors, tree)) if isinstance(tree, tuple) else torch.tensor(tree)

    env = robot(5)
    space = env.observation_space[part] if part else env.observation_space
    spec, batch = ObservationSpec.from_space(space), batch_space(space, count)
    batch.seed(seed)
    raw = batch.sample()
    rows = tensors.encode(spec, as_tensors(raw), count, torch.device("cpu"))
    np.testing.assert_equal(rows.numpy(), spec.encode(raw))
    assert tensors.is_finite(spec, rows)
    rng, uneven = np.random.default_rng(seed), spaces.Box(np.float32([-1, 0]), np.float32([2, np.inf]))
    actions = ActionSpec.from_space(env.action_space if whole else uneven)
    chosen = np.hstack([rng.integers(3, size=(count, int(whole))), rng.normal(0, 2, (count, 2))]).astype("f4")
    ours, theirs = tensors.decode(actions, torch.tensor(chosen)), actions.decode(chosen)
    np.testing.assert_equal([one.numpy() for one in tensors.leaves(ours)], tensors.leaves(theirs))
