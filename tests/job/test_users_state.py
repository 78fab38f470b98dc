"""What users' environments, extensions and optimisers hold comes back at a resume, or the resume stops."""

import itertools
from collections import deque

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv

from ppg_mpi import Config, Extension, Phase, Trainer
from ppg_mpi.training.optimizers import OptimizerState
from tests.tasks import CARTPOLE, SCHEDULE, fingerprint, outcome, train_fn

pytestmark = pytest.mark.slow


class Curriculum(CartPoleEnv):
    """It shows only from the 12th episode on, long after the stop."""

    def __init__(self):
        super().__init__()
        self.episodes, self.lengths, self.data = 0, deque(maxlen=3), np.ones(50_000)

    def reset(self, **options):
        self.episodes += 1
        self.lengths.append(0)
        return super().reset(**options)

    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        self.lengths[-1] += 1
        return obs, reward + self.bonus(), terminated, self.lengths[-1] == 5, info

    def bonus(self):
        return (self.episodes > 11) * (self.episodes + sum(self.lengths))


class Heavier(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=7))

    def reset(self, **options):
        self.unwrapped.gravity += 1
        return super().reset(**options)


class Hidden(Curriculum):
    """Its count is in something that cannot be looked into."""

    def __init__(self):
        super().__init__()
        self.counter = (number for number in itertools.count())

    def bonus(self):
        return next(self.counter) > 50


class Offering(Curriculum):
    def __init__(self):
        super().__init__()
        self.store = bytearray(1)

    def bonus(self):
        self.store[0] += 1
        return self.store[0] > 50

    def state_dict(self):
        return {"count": self.store[0]}

    def load_state_dict(self, state):
        self.store[0] = state["count"]


class Usual:
    def __init__(self):
        self.mean = torch.zeros(4)


class Annealed(Extension):
    def __init__(self, model):
        self.calls, self.usual, self.visits, self.rng = 0, Usual(), {}, np.random.default_rng(0)

    def reward(self, batch):
        self.calls += 1
        self.usual.mean.lerp_(batch.obs.mean((0, 1)), 0.5)
        key = (int(batch.action[0, 0]),)
        self.visits[key] = self.visits.get(key, 0) + 1
        return batch.reward * self.calls + self.usual.mean.sum() + self.visits[key] + self.rng.random()


class Tally(torch.nn.Module):
    count = 0


class Helper:
    count = 0

    def fit(self, model, batch):
        self.count += 1
        return {"value": self.count * model.run(batch).value.mean()}


class Nested(Extension):
    def __init__(self, model):
        self.model, self.tally, self.helper = model, Tally(), Helper()

    def reward(self, batch):
        self.tally.count += 1
        return batch.reward * self.tally.count + np.random.random()

    def phases(self):
        return [Phase("own", self.helper.fit, torch.optim.SGD(self.model.parameters(), 1e-3), steps=4)]


class Counting(Extension):
    def __init__(self, model):
        self.counter = itertools.count()

    def reward(self, batch):
        return batch.reward * next(self.counter)


class Yielding(Counting):
    def __init__(self, model):
        self.counter = (number for number in itertools.count())


class Lookahead(torch.optim.SGD):
    def __init__(self, weights, lr):
        super().__init__(weights, lr)
        self.steps, self.slow = 0, {weight: weight.detach().clone() for weight in weights}

    @torch.no_grad()
    def step(self):
        super().step()
        self.steps += 1
        for weight, slow in self.slow.items() if self.steps % 3 == 0 else ():
            weight.copy_(slow.lerp_(weight, 0.5))


def vector_of(make):
    return {"vec_env_fn": lambda count, seed: gymnasium.vector.SyncVectorEnv([make] * count)}


def normalized():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


KEPT = {
    "a curriculum": {"env_fn": Curriculum},
    "a wrapper's curriculum": {"env_fn": Heavier},
    "state_dict": {"env_fn": Offering},
    "a normalising wrapper": {"env_fn": normalized},
    "a vector's curriculum": vector_of(Curriculum),
    "an extension": CARTPOLE | {"extension": Annealed},
    "an extension's parts": CARTPOLE | {"extension": Nested},
    "an extension's iterator": CARTPOLE | {"extension": Counting},
    "an optimizer": CARTPOLE | {"optimizer": Lookahead},
}


# How many steps a resume replays matters only to the state of an environment.
@pytest.mark.parametrize(
    ("case", "fewest_steps"),
    [(case, 200) for case in KEPT] + [(case, 6) for case in KEPT if "env_name" not in KEPT[case]],
)
def test_it_resumes_exactly(case, fewest_steps, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ppg_mpi.envs.gym.FEWEST_REPLAY_STEPS", fewest_steps)
    monkeypatch.setattr("ppg_mpi.envs.gym.BYTES_PER_STEP", 10**9)
    settings = SCHEDULE | KEPT[case] | {"interacts_total": 9 * 64}
    train_fn(**settings, log_dir=tmp_path / "whole")
    for iterations in (2, 5, 9):
        train_fn(**settings | {"interacts_total": iterations * 64}, log_dir=tmp_path / "parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert "not saved" not in (printed := capsys.readouterr()).out and "inexact" not in printed.err


@pytest.mark.parametrize("case", ["a curriculum", "an extension", "an optimizer", "a vector's curriculum"])
def test_a_trainer_that_has_gone_further_goes_back(case, tmp_path):
    functions = {name: one for name, one in KEPT[case].items() if callable(one)}
    trainer, ends = Trainer(Config(**CARTPOLE), **functions), []
    trainer.step()
    trainer.save(tmp_path)
    for _ in range(2):
        for _ in range(8):
            trainer.step()
        ends.append(fingerprint(trainer.model))
        trainer.resume(tmp_path)
    trainer.close()
    assert ends[0] == ends[1]


def test_a_curriculum_outlasts_episodes_that_cannot_be_played_again(tmp_path, monkeypatch):
    monkeypatch.setattr("ppg_mpi.envs.vector.MAX_REPLAY_STEPS", 10)
    settings = SCHEDULE | vector_of(Curriculum) | {"log_dir": tmp_path, "resume": True, "log_new_eps": True}
    train_fn(**settings | {"interacts_total": 8 * 64})
    assert train_fn(**settings | {"interacts_total": 9 * 64}).stats["NewEpRewMean"] > 5 * 12


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"env_fn": Hidden}, "Hidden.counter"),
        (CARTPOLE | {"extension": Yielding, "workers": 1, "num_envs": 8}, "Yielding.counter"),
    ],
)
def test_what_cannot_be_kept_is_named_at_the_start_and_stops_a_resume(settings, name, tmp_path, capsys):
    settings = SCHEDULE | settings | {"log_dir": tmp_path, "resume": True}
    train_fn(**settings)
    assert f"not saved {name}" in capsys.readouterr().out
    before = outcome(tmp_path)
    with pytest.raises(ValueError, match=f"could not hold {name}.*--lossy_resume"):
        train_fn(**settings | {"interacts_total": 384})
    assert outcome(tmp_path) == before
    assert train_fn(**settings | {"interacts_total": 384}, lossy_resume=True).stats["Iter"] == 5


def test_an_optimizers_state_follows_its_weights_to_another_device():
    def stepped(device):
        weight = torch.ones(3, device=device, requires_grad=True)
        weight.grad, optimizer = torch.ones_like(weight), torch.optim.AdamW([weight])
        optimizer.step()
        return optimizer, weight

    optimizer, weight = stepped("meta")
    OptimizerState(optimizer).load(OptimizerState(stepped("cpu")[0]).save())
    devices = {name: tensor.device.type for name, tensor in optimizer.state[weight].items()}
    assert devices == {"step": "cpu", "exp_avg": "meta", "exp_avg_sq": "meta"}


@pytest.mark.parametrize("n_pi", [0, 2])
def test_a_trainer_that_ctrl_c_met_among_its_updates_can_be_saved_and_goes_on(n_pi, tmp_path):
    class Impatient(torch.optim.SGD):
        def step(self):
            if not interrupted:
                interrupted.append(True)
                raise KeyboardInterrupt
            super().step()

    interrupted = []
    with Trainer(Config(**CARTPOLE | {"n_pi": n_pi}), optimizer=Impatient) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.step()
        trainer.save(tmp_path)
    assert train_fn(log_dir=tmp_path, resume=True, optimizer=Impatient).stats["Iter"] == 4
