"""Users' objects come back whole at a resume, or the first checkpoint names what will not."""

import array
import re
from collections import deque, namedtuple

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ppg_mpi import Config, Extension, Trainer
from ppg_mpi.envs import make_envs
from ppg_mpi.errors import InputError, SharedError
from scripts.examples.hover import Hover
from tests.support import run
from tests.tasks import CARTPOLE, SCHEDULE, fingerprint, trained

pytestmark = pytest.mark.slow

Transition = namedtuple("Transition", "obs reward")
VISITS = {"count": 0}


class Walker(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-99, 99, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), float(self.reward(action)), False, self.time == 7, {}

    def reward(self, action):
        return action


class Aliased(Walker):
    def reset(self, **options):
        self.player = {"place": 0}
        self.bodies = [self.player]
        return super().reset(**options)

    def reward(self, action):
        self.player["place"] += action
        return self.bodies[0]["place"]


class Levels(Walker):
    levels = range(1)

    def reward(self, action):
        self.levels = range(len(self.levels) + 1)
        return len(self.levels) * action


class Staged(Walker):
    steps = 0

    def reward(self, action):
        Staged.steps += 1
        return Staged.steps * action


class Stages:
    reached = 0


class Promoted(Walker):
    def reward(self, action):
        Stages.reached += 1
        return Stages.reached * action


class Careless(Walker):
    def reward(self, action):
        return np.random.random() * action


class Outsourced(Careless):
    """It calls a library, which might hold a part of its state."""

    def reward(self, action):
        return super().reward(action) + len(array.array("i"))


class Slippery(Walker):
    def reward(self, action):
        return action == self.action_space.sample()


class Replaying(Extension):
    def __init__(self, model):
        self.memory = deque(maxlen=5)

    def reward(self, batch):
        self.memory.append(Transition(batch.obs[0, 0], batch.reward[0]))
        return batch.reward + self.memory[0].obs[0]


class Centred:
    """A torch module in a wrapper, around a simulator that saves itself."""

    def __init__(self, num_envs, seed):
        self.env = self.unwrapped = Hover(num_envs, seed)
        self.num_envs = num_envs
        self.norm = torch.nn.BatchNorm1d(4, affine=False)

    def reset(self, *, seed):
        return self.env.reset(seed=seed)

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.norm(obs["policy"])
        return obs | {"policy": obs["policy"] - self.norm.running_mean}, *rest


class Polyak(Extension):
    def __init__(self, model):
        self.net = torch.nn.Linear(4, 1)
        self.target = torch.nn.Linear(4, 1).requires_grad_(False)

    def follow(self):
        for weight, target in zip(self.net.parameters(), self.target.parameters(), strict=True):
            target.data.lerp_(weight.data, 0.25)

    def reward(self, batch):
        self.follow()
        return batch.reward + self.target(batch.obs)[..., 0]


class Iterating(Extension):
    def __init__(self, model):
        self.factors = iter(list(range(99)))
        self.table = np.zeros(2)
        self.first = self.table[:1]

    def reward(self, batch):
        self.first += 1
        assert self.table[0] == self.first[0]
        return batch.reward + next(self.factors) * batch.obs[..., 0]


WHOLE = {
    "two attributes with one object": {"env_fn": Aliased},
    "a range": {"env_fn": Levels},
    "a class attribute": {"env_fn": Staged},
    "an attribute of another class": {"env_fn": Promoted},
    "a global generator": {"env_fn": Careless},
    "samples of a space": {"env_fn": Slippery},
    "named tuples": {"env_fn": Walker, "extension": Replaying},
    "a wrapper's module": {"vec_env_fn": Centred},
}


@pytest.mark.parametrize("case", WHOLE)
def test_it_comes_back_whole(case, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ppg_mpi.envs.gym.FEWEST_REPLAY_STEPS", 0)
    monkeypatch.setattr("ppg_mpi.envs.gym.BYTES_PER_STEP", 10**9)
    ends = []
    for is_resumed in (False, True):
        monkeypatch.setattr(Staged, "steps", 0)
        monkeypatch.setattr(Stages, "reached", 0)
        with Trainer(Config(**SCHEDULE), **WHOLE[case]) as trainer:
            if is_resumed:
                trainer.resume(tmp_path)
            else:
                trainer.step(), trainer.step()
                trainer.save(tmp_path)
            trainer.step(), trainer.step()
            ends.append(fingerprint(trainer.model))
    assert ends[0] == ends[1]
    assert not re.search("not hold|inexact|draws from", capsys.readouterr().err)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
@example(50)  # An array is first found through a set, and a view of it in another way.
def test_a_generated_case_resumes_exactly_or_is_named(tmp_path_factory, case):
    from scripts.check_resumes import SOUND, outcome_of

    assert outcome_of(case, tmp_path_factory.mktemp("case")) in SOUND


def test_a_checkpoint_has_the_first_change_of_a_large_value(tmp_path):
    class Mapping(Outsourced):
        def __init__(self):
            self.map = np.zeros(10_000)

    with Trainer(Config(**SCHEDULE), env_fn=Mapping) as trainer:
        trainer.step()
        trainer.save(tmp_path), trainer.save()
        trainer.workers[0].envs.envs[0].map[7] = 1
        trainer.save()
    with Trainer(Config(**SCHEDULE), env_fn=Mapping) as trainer:
        trainer.resume(tmp_path)
        assert trainer.workers[0].envs.envs[0].map[7] == 1


def test_what_a_job_makes_differently_is_reported(tmp_path, capsys):
    class Projecting(Extension):
        def __init__(self, model):
            self.projection = np.random.default_rng().random(3)

    class Lucky(Careless):
        def __init__(self):
            self.luck = np.random.default_rng().random()

    with Trainer(Config(**SCHEDULE), env_fn=Lucky, extension=Projecting) as trainer:
        trainer.step()
        trainer.save(tmp_path)
    with Trainer(Config(**SCHEDULE), env_fn=Lucky, extension=Projecting) as trainer:
        trainer.resume(tmp_path)
    said = capsys.readouterr().err
    assert "initialised Projecting.projection with different values" in said
    assert "episodes start again" in said


def test_a_large_attribute_outlasts_a_replay_that_fails():
    class Archive(Outsourced):
        def __init__(self):
            self.rows = []

        def reward(self, action):
            self.rows.append(np.random.random(200))
            return self.rows[-1][0]

    used, resumed = (make_envs("", 1, 0, env_fn=Archive) for _ in range(2))
    for _ in range(100):
        used.step(np.zeros(1, np.int64))
        state = used.state_dict()
    assert not resumed.load_state_dict(state)
    np.testing.assert_array_equal(resumed.envs[0].rows, used.envs[0].rows, strict=True)


@pytest.mark.parametrize("kind", ["env_fn", "vec_env_fn"])
def test_samples_of_a_space_follow_the_seed_and_differ_between_environments(kind):
    def rewards(seed):
        makers = {
            "env_fn": Slippery,
            "vec_env_fn": lambda count, _: gymnasium.vector.SyncVectorEnv([Slippery] * count),
        }
        envs = make_envs("", 2, seed, **{kind: makers[kind]})
        return np.array([envs.step(np.zeros(2, np.int64)).reward for _ in range(40)]).T.tolist()

    first = rewards(0)
    assert first == rewards(0) != rewards(1) and first[0] != first[1]


def test_a_space_that_its_environment_has_seeded_keeps_its_own_samples():
    class Seeded(Slippery):
        def __init__(self):
            self.action_space = gymnasium.spaces.Discrete(2, seed=3)

    envs, space = make_envs("", 1, 0, env_fn=Seeded), Seeded().action_space
    assert all(envs.step(np.ones(1, np.int64)).reward[0] == space.sample() for _ in range(40))


class Late(Walker):
    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        if self.episodes == 3:
            self.history = [array.array("i")]
        return super().reset(**options)


class Global(Walker):
    def reward(self, action):
        VISITS["count"] += 1
        return action


def count_calls():
    count_calls.total = getattr(count_calls, "total", 0) + 1


class Counting(Walker):
    @staticmethod
    def reward(action):
        count_calls()
        return action


@pytest.mark.parametrize(
    ("env_fn", "words", "is_late"),
    [
        (Late, "cannot hold Late.history", True),
        (Global, f"global variable {__name__}.VISITS", False),
        (Counting, f"{__name__}.count_calls", False),
        (Outsourced, "draws from a global random generator", False),
        (Staged, "share Staged.steps", False),
    ],
)
def test_the_first_checkpoint_that_loses_something_warns_and_no_other(
    env_fn, words, is_late, tmp_path, capsys
):
    warned = []
    with Trainer(Config(**SCHEDULE), env_fn=env_fn) as trainer:
        for _ in range(3):
            trainer.step()
            trainer.save(tmp_path)
            warned.append(words in capsys.readouterr().err)
    assert warned == [not is_late, is_late, False]


def test_an_extensions_target_network_and_iterator_give_the_same_weights_on_two_ranks():
    code = (
        "from tests.state.test_resumes import *\n"
        "print([fingerprint(trained(CARTPOLE, extension=one).model) for one in (Polyak, Iterating)])"
    )
    alone = [fingerprint(trained(CARTPOLE, extension=one).model) for one in (Polyak, Iterating)]
    assert run(2, "-c", code).stdout.count(str(alone)) == 2


def test_a_target_network_moves_once_for_each_rollout():
    with Trainer(Config(**CARTPOLE), extension=Polyak) as trainer:
        expected = trainer.extension.target.bias.lerp(trainer.extension.net.bias, 0.25)
        trainer.step()
        assert trainer.extension.target.bias.equal(expected)


class FollowingInLoss(Polyak):
    def loss(self, model, batch, outputs):
        self.follow()
        return {}


class Shrinking(Extension):
    def __init__(self, model):
        self.model = model

    def reward(self, batch):
        self.model.value_head.weight.data *= 0.9
        return batch.reward


class Yielding(Extension):
    def __init__(self, model):
        self.batches = [(number for number in range(9))]


@pytest.mark.parametrize(
    ("extension", "error", "words"),
    [
        (FollowingInLoss, SharedError, "FollowingInLoss.loss changed a weight"),
        (Shrinking, SharedError, "Shrinking.reward changed a weight"),
        (Yielding, InputError, "Yielding.batches holds a generator"),
    ],
)
def test_what_would_depend_on_the_rank_count_is_refused_by_name(extension, error, words):
    with pytest.raises(error, match=words):
        Trainer(Config(**CARTPOLE), extension=extension).step()


class Pushed(Walker):
    def reset(self, **options):
        import Box2D

        self.world = Box2D.b2World(gravity=(0, 0))
        self.body = self.world.CreateDynamicBody()
        return super().reset(**options)

    def reward(self, action):
        self.body.ApplyForceToCenter((2 * int(action) - 1, 0), True)
        self.world.Step(0.1, 2, 2)
        return self.body.position.x


@pytest.mark.filterwarnings("ignore:.*has no __module__ attribute")
def test_a_users_box2d_world_is_named_as_unsaved_and_restored_by_replay():
    """Box2D is wrapped with SWIG, whose native class has no module and the flags of a class in Python."""
    pytest.importorskip("Box2D")
    config = Config(**CARTPOLE | {"env_name": f"{__name__}:Pushed"})
    with Trainer(config) as first, Trainer(config) as second:
        first.step()
        state = first.state_dict()
        assert "Pushed.world.this (a SwigPyObject)" in first.unsaved
        assert second.load_state_dict(state) == []
        first.step(), second.step()
        assert fingerprint(first.model) == fingerprint(second.model)
