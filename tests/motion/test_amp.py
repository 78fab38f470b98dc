"""Adversarial motion priors: what the task shows, and that the discriminator and the lead-in each teach."""

import numpy as np
import pytest
import torch

from ppg_mpi import Config, Trainer, train_fn
from ppg_mpi.config.presets import PRESETS
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.errors import InputError
from ppg_mpi.motion.amp import AMP
from ppg_mpi.motion.motion import turned, turned_velocities
from tests.motion.features import CART, MOTION_FEATURES

STYLED = {"style": "amp", "goal": "heading"}


def parts_of(envs, obs=None):
    ends = np.cumsum([part.size for part in envs.observation_spec.parts])
    pieces = np.split(envs.observe() if obs is None else obs, ends[:-1], 1)
    return {part.name: piece for part, piece in zip(envs.observation_spec.parts, pieces, strict=True)}


def channels_of_a_step(envs):
    return envs.step(np.zeros((envs.num_envs, *envs.action_spec.shape))).channels


def test_the_clips_own_states_have_its_style_wherever_they_are_and_face():
    envs = make_envs("mimic", 50, 0, env_kwargs=STYLED)
    first = channels_of_a_step(make_envs("mimic", 50, 0, env_kwargs=STYLED))
    pose, velocity = envs.clip.motions.at(envs._clips, envs._times)
    turns = np.linspace(0, 6, 50)
    moved = turned(pose, turns) + 3 * np.eye(pose.shape[1])[0]
    envs._actual.place(moved, turned_velocities(velocity, turns))
    error, _ = envs._examples.nearest(envs._actual.bodies())
    assert error.mean() < 0.003
    envs._look_again(slice(None))
    # The first entry is the height, and an episode starts clear of the ground.
    styles = [np.split(one["style"], 2, 1)[0][:, 1:] for one in (first, channels_of_a_step(envs))]
    np.testing.assert_allclose(*styles, atol=1e-5)
    envs._actual.place(pose, 0 * velocity)
    assert envs._examples.nearest(envs._actual.bodies())[0].min() > 0.03

    before, after = np.split(first["example"], 2, 1)
    assert 0 < np.abs(after - before).mean() < 0.4 * np.abs(after[::-1] - before).mean()


def test_the_hint_is_the_action_that_follows_the_clip():
    styled, tracking = (make_envs("mimic", 50, 0, env_kwargs=options) for options in (STYLED, {}))
    when = styled._clips.copy(), styled._times
    hint = channels_of_a_step(styled)["hint"]
    change = styled.clip.character.change(styled._targets(hint, *when), tracking._targets(0 * hint, *when))
    assert np.abs(change[:, 6:]).mean() < 0.01 < 0.1 * np.abs(hint).mean()


@pytest.mark.parametrize("observation", ["state", "sensors"])
def test_an_episode_outlasts_its_clip(observation):
    envs = make_envs("mimic", 4, 0, env_kwargs=CART | STYLED | {"observation": observation})
    ends = [
        envs.step(np.zeros((4, *envs.action_spec.shape))).done.any() for _ in range(4 * envs.clip.control_hz)
    ]
    assert ends == [False] * (4 * envs.clip.control_hz - 1) + [True]
    assert list(parts_of(envs)) == [observation, "goal"]


def test_the_channels_describe_the_state_acted_on_and_the_next_even_where_an_episode_ends():
    envs = make_envs(
        "mimic", 3, 0, env_kwargs=CART | STYLED | {"episode_seconds": 0.1, "observe_style": True}
    )
    ends = 0
    for _ in range(7):
        before = parts_of(envs)
        step = envs.step(np.ones((3, *envs.action_spec.shape)))
        ends += step.done.sum()
        after = parts_of(envs, step.final_obs)
        expected = before | {"style": np.hstack([before["style"], after["style"]])}
        assert envs.channel_sizes == {name: array.shape[1] for name, array in step.channels.items()}
        for name in ("style", "example", "hint"):
            np.testing.assert_array_equal(step.channels[name], expected[name], strict=True)
    assert ends >= 6


@pytest.mark.parametrize(
    ("preset", "settings", "cause"),
    [
        ("mimic", {"env_kwargs": STYLED}, "Use the amp preset"),
        ("mimic", {"env_kwargs": {"observe_style": True}}, "Set style=amp"),
        ("amp", {"env_kwargs": {"goal": "none"}}, "Set goal"),
        ("amp", {"env_kwargs": {"actions": "absolute"}}, "leave out actions"),
        ("amp", {"env_kwargs": {"error_limit": 1}}, "and error_limit"),
    ],
)
def test_half_of_amp_is_refused(preset, settings, cause):
    with pytest.raises(InputError, match=cause):
        Config.from_preset(preset, **settings)


@pytest.mark.parametrize(
    "task", [{"env_kwargs": CART | {"style": "track"}}, {"env_name": "Pendulum-v1", "env_kwargs": None}]
)
def test_the_extension_is_refused_on_a_task_without_its_channels(task):
    with pytest.raises(InputError, match=r"^AMP needs the channels style, example and hint"):
        Trainer(Config(**MOTION_FEATURES["amp"] | task))


class Dials:
    """They pay nothing. The clips hold a dial at 2, and the hints say -2."""

    observation_spec = ObservationSpec("vector", (1,), "float32")
    action_spec = ActionSpec("box", (1,), (1,), "float32", (-np.inf,), (np.inf,))
    channel_sizes = {"style": 2, "example": 2, "hint": 1}  # noqa: RUF012
    on_resume = ""

    def __init__(self, name, num_envs, seed, **options):
        self.num_envs = num_envs
        self.rng = np.random.default_rng(seed)
        self.dials = np.zeros((num_envs, 1), np.float32)

    def observe(self):
        return self.rng.standard_normal((self.num_envs, 1), np.float32)

    def step(self, action):
        channels = {
            "style": np.hstack([self.dials, action]),
            "example": 2 + 0.5 * self.rng.standard_normal((self.num_envs, 2), np.float32),
            "hint": np.full_like(self.dials, -2),
        }
        self.dials = action.copy()
        never = np.zeros(self.num_envs, bool)
        return Step(np.zeros(self.num_envs, np.float32), never, never, real=~never, channels=channels)

    def state_dict(self):
        return {}

    def load_state_dict(self, state, heartbeat):
        return True

    def close(self):
        pass


@pytest.fixture
def on_dials(monkeypatch):
    """The preset, made small. Only built-in tasks have channels, so the dials take the place of one."""
    monkeypatch.setattr("ppg_mpi.envs.task.make_envs", Dials)
    small = {"workers": 1, "num_envs": 8, "nstep": 16, "nminibatch": 2, "hidden_sizes": (32,)}
    return PRESETS["amp"] | small | {"log_info": None, "lr": 0.02, "gamma": 0.5, "seed": 0, "log_dir": None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attributes", "iterations", "least", "most"),
    [
        ({"lead_in_iterations": 0}, 24, 1.3, 2.7),
        ({"lead_in_iterations": 0, "style_weight": 0}, 7, -0.5, 0.5),
        ({"style_weight": 0}, 26, -2.3, -1.7),
    ],
)
def test_the_discriminator_and_the_lead_in_each_turn_a_dial(attributes, iterations, least, most, on_dials):
    changed = {"extension": type("Changed", (AMP,), attributes), "interacts_total": 128 * iterations}
    result = train_fn(**on_dials | changed)
    assert least < result.model(torch.tensor([[0.5]])).policy[0, 0] < most
    assert result.stats["Extra/lead-in/error"] == 0


@pytest.mark.slow
def test_a_policy_from_init_from_has_no_lead_in_even_without_a_bias_or_after_a_resume(on_dials, tmp_path):
    settings = on_dials | {"workers": 2, "interacts_total": 256}
    with Trainer(Config(**settings)) as trainer:
        assert not trainer.model.policy_head.bias.any()
        trainer.save(tmp_path / "untrained")
        assert trainer.step()["Extra/lead-in/error"] > 0
    second = settings | {"init_from": str(tmp_path / "untrained"), "log_dir": tmp_path / "second"}
    assert train_fn(**second).stats["Extra/lead-in/error"] == 0
    resumed = train_fn(log_dir=tmp_path / "second", resume=True, interacts_total=512).stats
    assert (resumed["Iter"], resumed["Extra/lead-in/error"]) == (1, 0)
