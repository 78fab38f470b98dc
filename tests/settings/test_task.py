"""The settings that choose the task reach its environments."""

import math

import numpy as np
import pytest

from ppg_mpi import Config, Extension, Trainer
from tests.settings.tiny import TinyRun, checks, near
from tests.tasks import CARTPOLE, PROCGEN, fingerprint, trained

pytestmark = pytest.mark.slow


class KeepsRollouts(Extension):
    def __init__(self, model):
        super().__init__()
        self.rollouts = []

    def reward(self, batch):
        self.rollouts.append(batch)
        return batch.reward


class KeepsLevels(KeepsRollouts):
    info_keys = ("level",)


def first_rollout(settings, extension=KeepsRollouts):
    with Trainer(Config(**settings | {"workers": 1, "n_pi": 0}), extension=extension) as trainer:
        trainer.step()
        return trainer.extension.rollouts[0]


@checks("env_name", "env_kwargs")
@pytest.mark.parametrize(("env_name", "reward"), [("CartPole-v1", 1), ("MountainCar-v0", -1)])
def test_the_named_task_is_made_with_its_options(env_name, reward):
    rollout = first_rollout(CARTPOLE | {"env_name": env_name, "env_kwargs": {"max_episode_steps": 3}})
    assert rollout.reward.tolist() == [[reward] * 8] * 4
    assert rollout.done.tolist() == [[False, False, True, False, False, True, False, False]] * 4


@checks("action_mask")
@pytest.mark.parametrize("kernel", ["torch", "fused"])
@pytest.mark.parametrize(("action_mask", "choices"), [(True, 2), (False, 40)])
def test_the_policy_chooses_among_the_legal_actions(action_mask, choices, kernel):
    quiz = {"env_name": "tests.lessons:Quiz", "env_kwargs": {"masked": True}, "action_mask": action_mask}
    with Trainer(Config(**CARTPOLE | quiz, kernel=kernel, lr=0)) as trainer:
        trainer.model.policy_head.weight.data.zero_()
        assert trainer.step()["Opt/entropy"] == near(math.log(choices))


@checks("num_levels", "start_level")
def test_procgen_plays_the_levels_from_the_first_on():
    levels = {"num_levels": 2, "start_level": 7, "num_envs": 24, "nstep": 1}
    rollout = first_rollout(PROCGEN | levels, KeepsLevels)
    assert set(rollout.info["level"].flatten().tolist()) == {7, 8}


@checks("distribution_mode")
def test_an_easy_maze_has_larger_cells_than_a_hard_one():
    def pixels_of_a_move(mode):
        """The mouse fills one cell, so a move changes about two cells of the picture."""
        rollout = first_rollout(PROCGEN | {"env_name": "maze", "distribution_mode": mode, "nstep": 16})
        changed = (rollout.next_obs != rollout.obs).any(-1).sum((-1, -2)).numpy()
        return np.median(changed[changed > 0])

    # The easy mode's world has 15 x 15 cells, and the hard mode's has 25 x 25.
    assert pixels_of_a_move("easy") > 1.5 * pixels_of_a_move("hard")


@checks("seed")
def test_the_seed_decides_the_first_weights_the_episodes_and_the_result():
    def results(seed):
        settings = CARTPOLE | {"seed": seed}
        first_weights = fingerprint(Trainer(Config(**settings)).model)
        return first_weights, first_rollout(settings).obs[:, 0].tolist(), fingerprint(trained(settings).model)

    first = results(1)
    assert results(1) == first
    assert all(one != other for one, other in zip(results(2), first, strict=True))


@checks("frame_stack")
def test_the_policy_sees_the_last_observations_of_its_episode():
    seen = []

    class Watcher(Extension):
        def reward(self, batch):
            seen.extend(batch.obs[0].tolist())
            return batch.reward

    TinyRun(frame_stack=3, episode_steps=4, nstep=5, extension=Watcher).step()
    assert seen == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [1, 1, 1]]


@pytest.mark.parametrize(
    "task",
    [
        {"env_name": "maze"},
        {"env_name": "tests.lessons:Relay"},
        {"vec_env_fn": "tests.lessons:TorchQuiz"},
        {"env_name": "tests.envs.toys:Picky", "env_kwargs": {"way": "obs"}},
    ],
    ids=str,
)
def test_a_task_that_cannot_stack_frames_refuses(task):
    with pytest.raises(ValueError, match=r"^frame_stack"):
        Trainer(Config(**task, frame_stack=2))
