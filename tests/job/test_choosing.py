"""Without a preset, the task chooses the settings, and the user's own always win."""

import json
import random
import shutil
from dataclasses import asdict

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given
from hypothesis import strategies as st

from ppg_mpi import Config, Extension, cli, load_policy, train_fn
from ppg_mpi.config import DEFAULTS, read_settings, task_defaults
from ppg_mpi.config.files import layered
from ppg_mpi.config.other_libraries import OUR_NAMES
from ppg_mpi.config.presets import PRESETS
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.task import EnvFunctions
from ppg_mpi.errors import InputError
from ppg_mpi.job.choosing import choose_settings
from ppg_mpi.machine.memory import plan_memory
from ppg_mpi.sweeps.sweep_plan import as_it_began
from tests.support import ROOT
from tests.tasks import fingerprint

BRIEF = {"interacts_total": 1, "num_envs": 2, "nstep": 4, "seed": 0, "threads": 1}


class Blank(gymnasium.Env):
    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def config_for(env_fn=None, **settings):
    chosen = choose_settings(settings, EnvFunctions(env_fn))
    return Config(**layered(chosen.settings, settings))


@pytest.mark.parametrize(
    ("settings", "reason", "expected"),
    [
        ({"env_name": "Pendulum-v1"}, "vectors and continuous", {"optimizer": "soap", "normalize_obs": True}),
        ({"env_name": "Acrobot-v1"}, "vectors and discrete", {"activation": "tanh", "log_std_init": None}),
        ({"env_name": "CartPole-v1"}, "vectors and discrete", {"horizon_growth": 1, "gamma": 0.995}),
        ({"env_name": "Pendulum-v1", "num_envs": 16}, "vectors", {"nstep": 64}),
        ({"env_name": "Pendulum-v1"}, "vectors", {"horizon_growth": 4, "smooth_noise_steps": 40_000}),
        ({"env_name": "Hopper-v5"}, "vectors", {"smooth_noise_steps": 0, "target_kl": 0.04}),
        ({"env_name": "Hopper-v5"}, "vectors", {"weight_decay": 0, "n_epoch_pi": 8}),
        ({"env_name": "Ant-v5"}, "vectors", {"weight_decay": 0.5, "n_epoch_pi": 4}),
        ({"env_name": "Ant-v5", "optimizer": "adamw"}, "vectors", {"weight_decay": 0}),
        ({"env_name": "Hopper-v5", "staleness": 1}, "vectors", {"target_kl": None}),
        ({"env_name": "Pendulum-v1", "gamma": 0.9}, "vectors", {"horizon_growth": 1}),
        ({"env_name": "Pendulum-v1", "interacts_total": "50k"}, "vectors", {"smooth_noise_steps": 25_000}),
        ({"env_name": "FrozenLake-v1"}, "vectors and discrete", {"normalize_obs": False}),
        ({"env_name": "ALE/Pong-v5"}, "an Atari game", {"atari": True, "clip_reward": 1}),
        ({"env_name": "ALE/Pong-v5", "atari": False}, "images and", {"atari": False, "stride": 2}),
        ({"env_name": "ALE/Pong-v5", "env_kwargs": {"obs_type": "ram"}}, "vectors", {"atari": False}),
        ({"env_name": "tests.lessons:Relay"}, "of 4 agents", {"num_envs": 1}),
        ({"env_name": "tests.envs.toys:robot"}, "among other parts", {"normalize_obs": True}),
        ({"vec_env_fn": "never.imported:make"}, "a batched simulator", {"nstep": 24}),
        ({"env_name": "mimic"}, "the preset mimic", {"hidden_sizes": PRESETS["mimic"]["hidden_sizes"]}),
        (
            {"env_name": "mimic", "env_kwargs": {"style": "amp", "goal": "target"}},
            "the preset amp",
            {"extension": PRESETS["amp"]["extension"]},
        ),
    ],
    ids=str,
)
def test_each_kind_of_task_gets_its_settings(settings, reason, expected):
    chosen = choose_settings(settings, EnvFunctions())
    config = asdict(Config(**layered(chosen.settings, settings)))
    assert reason in chosen.reason
    assert {name: config[name] for name in expected} == expected
    assert config["workers"] == 2 and config["interacts_total"] <= 3_000_000
    assert settings.get("env_kwargs", {}).items() <= (config["env_kwargs"] or {}).items()


def test_procgen_keeps_the_papers_defaults():
    chosen = choose_settings({"env_name": "maze"}, EnvFunctions())
    assert chosen.settings == {} and "--preset benchmark" in chosen.reason


def test_the_name_has_no_say_and_the_callers_generators_are_left_alone():
    def make():
        random.random(), np.random.random()
        return gymnasium.make("Pendulum-v1")

    before = random.getstate(), np.random.get_state()[1:3]
    by_function = choose_settings({"env_name": "custom"}, EnvFunctions(make))
    assert by_function == choose_settings({"env_name": "MountainCarContinuous-v0"}, EnvFunctions())
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before)


@pytest.mark.parametrize(
    "space", [image(7, 7, 3), image(210, 160, 3), image(1080, 1920, 3), spaces.Box(0, 1, (200_000,))], ids=str
)
def test_any_default_fits_in_8_gb(space):
    config = config_for(lambda: Blank(space), env_name="custom")
    envs = make_envs("custom", 1, 0, env_fn=lambda: Blank(space))
    assert plan_memory(config, envs, config.workers, "cpu", 10**12).needed < 7e9


OWN_SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "workers": st.integers(1, 64),
        "num_envs": st.integers(1, 9),
        "nstep": st.integers(1, 9),
        "objective": st.sampled_from(["ppo", "vtrace"]),
        "minibatch_unit": st.just("trajectory"),
        "n_epoch_pi": st.integers(1, 3),
        "n_pi": st.just(4),
        "recurrent": st.just("gru"),
        "optimizer": st.sampled_from(["adam", "SOAP"]),
        "lr_decay": st.booleans(),
        "entcoef": st.just(0.5),
        "chans": st.just((4, 4)),
        "critic_obs": st.just(("secret",)),
    },
)


@pytest.mark.parametrize("table", ["VECTORS", "IMAGES", "SIMULATOR"])
@given(own=OWN_SETTINGS)
def test_a_choice_never_makes_the_users_settings_idle_or_wrong(table, own):
    own = read_settings(own)
    chosen = task_defaults.beside(getattr(task_defaults, table) | task_defaults.DISCRETE_ACTIONS, own)
    config = Config(**chosen, **own)
    assert config.has_aux_phase == ("n_pi" in own)
    assert config.replay_rollouts or config.n_epoch_vf == config.n_epoch_pi
    assert "lr_decay" not in own or config.lr_schedule is None
    assert "entcoef" not in own or config.entcoef_final is None
    assume("num_envs" not in own)
    wanted = 2 * getattr(task_defaults, table)["num_envs"]
    assert wanted <= config.workers * config.num_envs < wanted + config.workers


class Smooth(Extension):
    whole_trajectories = True

    def loss(self, model, batch, outputs):
        return {"change": (batch.next_obs - batch.obs).square().mean()}


@pytest.mark.slow
@pytest.mark.parametrize("extension", [Smooth, f"{__name__}:Smooth"])
def test_an_extension_that_needs_whole_trajectories_gets_them(extension):
    run = train_fn("Pendulum-v1", **BRIEF, extension=extension, log_dir=None)
    assert run.stats["Extra/change"] > 0


@pytest.mark.slow
def test_a_run_reports_stores_and_keeps_its_choice(tmp_path, capsys, monkeypatch):
    run = train_fn("Pendulum-v1", **BRIEF, lr=0.02, log_dir=tmp_path)
    lines = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert lines["chosen"].startswith("for vectors and continuous actions: ")
    assert "optimizer=soap" in lines["chosen"] and "lr=0.02" in lines["settings"]
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["optimizer"], stored["lr"]) == ("soap", 0.02)

    monkeypatch.setitem(task_defaults.VECTORS, "hidden_sizes", (3,))  # As a later release might.
    resumed = train_fn("Pendulum-v1", **BRIEF, lr=0.02, log_dir=tmp_path, resume=True)
    assert fingerprint(resumed.model) == fingerprint(run.model)


@pytest.mark.slow
def test_the_preset_reference_gives_configs_defaults(tmp_path):
    train_fn("Pendulum-v1", preset="reference", **BRIEF, nminibatch=1, log_dir=tmp_path)
    changed = load_policy(tmp_path).config.non_default().keys()
    assert changed == {*BRIEF, "env_name", "nminibatch", "workers"}


@pytest.mark.slow
def test_init_from_brings_its_own_model(tmp_path):
    first = train_fn("Pendulum-v1", preset="memory", **BRIEF, log_std_init=-2, log_dir=tmp_path)
    second = train_fn("Pendulum-v1", **BRIEF, init_from=tmp_path, lr=0, log_dir=None)
    for name, weight in first.model.named_parameters():
        assert weight.equal(second.model.get_parameter(name))


@pytest.mark.slow
def test_a_sweep_chooses_and_one_of_an_earlier_release_keeps_its_defaults(tmp_path):
    words = ["--env_name=Pendulum-v1", "--interacts_total=1", "--num_envs=8", "--nstep=2", "--over=seed=0"]
    assert cli.main(["sweep", str(tmp_path / "new"), *words]) == 0
    assert load_policy(tmp_path / "new" / "seed=0").config.optimizer == "soap"
    assert as_it_began(tmp_path / "new", {}) == {}
    shutil.copytree(ROOT / "tests" / "runs" / "format-1", tmp_path / "old" / "seed=0")
    assert as_it_began(tmp_path / "old", {}) == {"preset": "reference"}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("clip_range", "clip_param"),
        ("n_epochs", "n_epoch_pi"),
        ("batch_size", "nminibatch"),
        ("lam", "lambda_"),
    ],
)
def test_another_librarys_name_gets_the_right_suggestion(theirs, ours, capsys):
    with pytest.raises(InputError, match=rf"Did you mean {ours}\?"):
        Config.from_preset(None, **{theirs: 1})
    assert cli.main(["train", f"--{theirs.replace('_', '-')}", "1"]) == 2
    assert f"Did you mean --{ours}?" in capsys.readouterr().err


def test_the_other_libraries_names_lead_to_settings_and_are_none_themselves():
    assert set(OUR_NAMES.values()) <= DEFAULTS.keys()
    assert not OUR_NAMES.keys() & DEFAULTS.keys()
