"""Adversarial motion priors: what the task shows, and that the discriminator and the lead-in each teach."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from ppg_mpi import Config, train_fn
from ppg_mpi.config.presets import PRESETS
from ppg_mpi.envs import make_envs
from ppg_mpi.errors import InputError
from ppg_mpi.motion.motion import turned, turned_velocities
from ppg_mpi.motion.options import POLICY_HZ
from ppg_mpi.training.amp import AMP
from tests.motion.features import CART

STYLED = {"style": "amp", "goal": "heading"}


def parts_of(envs):
    ends = np.cumsum([part.size for part in envs.observation_spec.parts])
    pieces = np.split(envs.observe(), ends[:-1], 1)
    return {part.name: piece for part, piece in zip(envs.observation_spec.parts, pieces, strict=True)}


def test_the_clips_own_states_have_its_style_wherever_they_are_and_face():
    envs = make_envs("mimic", 50, 0, env_kwargs=STYLED)
    first, (pose, velocity) = parts_of(envs), envs.clip.motions.at(envs._clips, envs._times)
    turns = np.linspace(0, 6, 50)
    moved = turned(pose, turns) + 3 * np.eye(pose.shape[1])[0]
    envs._actual.place(moved, turned_velocities(velocity, turns))
    error, _ = envs._examples.nearest(envs._actual.bodies())
    assert error.mean() < 0.003
    envs._look_again(slice(None))
    # The first entry is the height, and an episode starts clear of the ground.
    np.testing.assert_allclose(parts_of(envs)["style"][:, 1:], first["style"][:, 1:], atol=1e-5)
    envs._actual.place(pose, 0 * velocity)
    assert envs._examples.nearest(envs._actual.bodies())[0].min() > 0.03

    before, after = np.split(first["example"], 2, 1)
    assert 0 < np.abs(after - before).mean() < 0.4 * np.abs(after[::-1] - before).mean()


def test_the_hint_is_the_action_that_follows_the_clip():
    styled, tracking = (make_envs("mimic", 50, 0, env_kwargs=options) for options in (STYLED, {}))
    hint, when = parts_of(styled)["hint"], (styled._clips, styled._times)
    change = styled.clip.character.change(styled._targets(hint, *when), tracking._targets(0 * hint, *when))
    assert np.abs(change[:, 6:]).mean() < 0.01 < 0.1 * np.abs(hint).mean()


@pytest.mark.parametrize("observation", ["state", "sensors"])
def test_an_episode_outlasts_its_clip(observation):
    envs = make_envs("mimic", 4, 0, env_kwargs=CART | STYLED | {"observation": observation})
    ends = [envs.step(np.zeros((4, *envs.action_spec.shape))).done.any() for _ in range(4 * POLICY_HZ)]
    assert ends == [False] * (4 * POLICY_HZ - 1) + [True]
    assert list(parts_of(envs)) == [observation, "goal", "style", "example", "hint"]


@pytest.mark.parametrize(
    ("preset", "settings", "cause"),
    [
        ("mimic", {"env_kwargs": STYLED}, "Use that preset"),
        ("amp", {"env_kwargs": {"style": "track"}}, "Use that preset"),
        ("amp", {"critic_obs": ("example",)}, "Use that preset"),
        ("amp", {"normalize_obs": False}, "Use that preset"),
        ("amp", {"env_kwargs": {"goal": "none"}}, "Set goal"),
        ("amp", {"env_kwargs": {"actions": "absolute"}}, "leave out actions"),
        ("amp", {"env_kwargs": {"error_limit": 1}}, "and error_limit"),
    ],
)
def test_half_of_amp_is_refused(preset, settings, cause):
    with pytest.raises(InputError, match=cause):
        Config.from_preset(preset, **settings)


class Dial(gymnasium.Env):
    """It pays nothing. The clips hold the dial at 2, and the hints say -2."""

    sizes = {"state": 1, "style": 1, "example": 2, "hint": 1}  # noqa: RUF012
    observation_space = gymnasium.spaces.Dict(
        [(name, Box(-np.inf, np.inf, (n,))) for name, n in sizes.items()]
    )
    action_space = Box(-np.inf, np.inf, (1,))

    def seen(self, dial):
        parts = self.np_random.normal(size=1), dial, self.np_random.normal(2, 0.5, 2), [-2]
        return {name: np.array(part, np.float32) for name, part in zip(self.sizes, parts, strict=True)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.seen([0]), {}

    def step(self, action):
        return self.seen(action), 0.0, False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attributes", "least", "most"),
    [
        ({"lead_in_iterations": 0}, 1.3, 2.7),
        ({"lead_in_iterations": 0, "style_weight": 0}, -0.5, 0.5),
        ({"lead_in_iterations": 5, "style_weight": 0}, -2.7, -1.3),
    ],
)
def test_the_discriminator_and_the_lead_in_each_turn_a_dial(attributes, least, most, tmp_path):
    settings = PRESETS["amp"] | {
        "env_name": None,
        "env_kwargs": None,
        "log_info": None,
        "hidden_sizes": (32,),
    }
    settings |= {
        "workers": 1,
        "num_envs": 8,
        "nstep": 16,
        "nminibatch": 2,
        "lr": 0.02,
        "gamma": 0.5,
        "seed": 0,
    }
    settings["interacts_total"] = 128 * (24 if len(attributes) == 1 else 7)
    result = train_fn(
        **settings | {"extension": type("Changed", (AMP,), attributes)}, env_fn=Dial, log_dir=tmp_path / "a"
    )
    assert least < result.model(torch.tensor([[0.5, 0, 2, 2, -2]])).policy[0, 0] < most
    assert result.stats["Extra/lead-in/error"] == 0
    if len(attributes) == 1:
        settings |= {"extension": type("Same", (AMP,), {}), "interacts_total": 128, "log_dir": None}
        errors = [
            train_fn(**settings, env_fn=Dial, init_from=source).stats["Extra/lead-in/error"]
            for source in (None, str(tmp_path / "a"))
        ]
        assert errors[0] > errors[1] == 0
