import json
import math
import pickle
import re
from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import Config
from ppg_mpi.cli import main
from ppg_mpi.cli.flags import read_flags
from ppg_mpi.config import DEFAULTS
from ppg_mpi.config.groups import GROUPS
from ppg_mpi.config.invariance import apply_batch_divisor
from ppg_mpi.config.presets import DESCRIPTIONS, PRESETS
from ppg_mpi.config.values import show
from ppg_mpi.errors import InputError
from tests.support import run
from tests.tasks import CARTPOLE, flags

REFERENCE_DEFAULTS = {
    "env_name": "coinrun", "distribution_mode": "hard", "interacts_total": 100_000_000, "num_envs": 64,
    "nstep": 256, "nminibatch": 8, "aux_mbsize": 4, "arch": "dual", "n_epoch_pi": 1, "n_epoch_vf": 1,
    "gamma": 0.999, "lambda_": 0.95, "lr": 5e-4, "beta1": 0.9, "beta2": 0.999, "clip_param": 0.2,
    "kl_penalty": 0, "n_pi": 32, "n_aux_epochs": 6, "aux_lr": 5e-4, "aux_beta1": 0.9, "aux_beta2": 0.999,
    "beta_clone": 1, "vf_true_weight": 1, "kl_ewma_decay": None, "adv_ewma_decay": 0, "staleness": 0,
    "staleness_loss": "decoupled", "imp_samp_max": 100, "log_new_eps": False, "entcoef": 0.01, "vfcoef": 0.5,
    "adam_eps": 1e-8, "normalize_reward": True, "reward_gamma": 0.99, "max_grad_norm": None,
    "chans": (16, 32, 32), "outsize": 256,
}  # fmt: skip


def from_flags(*words):
    settings = read_flags(list(map(str, words)))
    return Config.from_preset(settings.pop("preset", None), **settings)


def close(ours, theirs):
    return ours == {k: pytest.approx(v) if isinstance(v, float) else v for k, v in theirs.items()}


def test_defaults_are_the_references():
    assert {name: DEFAULTS[name] for name in REFERENCE_DEFAULTS} == REFERENCE_DEFAULTS


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_survives_flags_and_json(preset, tmp_path):
    config = Config.from_preset(preset)
    (tmp_path / "a.json").write_text(json.dumps(asdict(config)))
    assert from_flags("--config", tmp_path / "a.json") == config
    from_words = from_flags(*(f"--{name}={show(value)}" for name, value in asdict(config).items()))
    assert close(asdict(from_words), asdict(config))


def test_config_is_flat_and_each_setting_is_in_one_group():
    assert [item.name for group in GROUPS for item in fields(group)] == list(vars(Config()))
    config = Config.from_preset("amp", lr="1/8")
    copy = pickle.loads(pickle.dumps(config))
    assert copy == config and hash(copy) == hash(config)
    assert replace(config, nstep="1k").nstep == 1000
    with pytest.raises(InputError, match="above num_envs x nstep"):
        replace(config, nminibatch=10**6)


@pytest.mark.parametrize(
    ("name", "given", "held"),
    [
        ("nstep", np.int64(8), 8),
        ("nstep", 8.0, 8),
        ("lr", np.float32(0.5), 0.5),
        ("lr", 1, 1.0),
        ("quiet", np.True_, True),
        ("log_dir", Path("a/b"), "a/b"),
        ("arch", " Shared ", "shared"),
        ("recurrent", None, "none"),
        ("chans", np.array([4, 8]), (4, 8)),
        ("log_info", ["b", "a", "b"], ("b", "a")),
    ],
)
def test_pythons_values_are_held_as_plain_types(name, given, held):
    assert repr(getattr(Config(**{name: given}), name)) == repr(held)


@pytest.mark.parametrize(
    ("name", "allowed", "refused", "limits"),
    [
        ("beta1", 0, 1, "at least 0 and below 1"),
        ("preempt", 1, 0, "above 0 and at most 1"),
        ("hidden_sizes", (1, 16384), (1, 16385), "at least 1 and at most 16384"),
    ],
)
def test_the_ends_of_a_range(name, allowed, refused, limits):
    assert getattr(Config(**{name: allowed}), name) == allowed
    with pytest.raises(InputError, match=f"{name} must be {limits}, not"):
        Config(**{name: refused})


@pytest.mark.parametrize("table", [{"goal": "target"}, '{"goal": "target"}'])
def test_env_kwargs_are_merged_key_by_key(table):
    options = Config.from_preset("amp", env_kwargs=table).env_kwargs
    assert (options["style"], options["goal"]) == ("amp", "target")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fricton": 1}, "Did you mean friction?"),
        ({"friction": True}, "friction must be a number from 0.01 to 10, not True"),
        ({"goal": "far"}, "goal must be one of heading, none, target, velocity, not 'far'"),
        ({"motion": []}, "motion must be a file's path, or a list of paths, not []"),
        ({"randomize": 3}, "randomize must be true or false, or a number from 0 to 2, not 3"),
    ],
)
def test_the_mimic_tasks_options_are_checked_with_the_settings(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Config.from_preset("mimic", env_kwargs=options)


def test_a_preset_takes_one_task_in_place_of_its_own():
    assert Config.from_preset("control", vec_env_fn="a:b").vec_env_fn == "a:b"
    with pytest.raises(InputError, match="both name the task"):
        Config.from_preset("control", vec_env_fn="a:b", env_name="Pendulum-v1")


def test_later_sources_win(tmp_path):
    (tmp_path / "a.toml").write_text("nstep = 32\nnum-envs = 16\n")
    config = from_flags("--num_envs", 32, "--config", tmp_path / "a.toml", "--preset", "demo")
    assert (config.lr, config.n_pi, config.nstep, config.num_envs) == (5e-4, 8, 32, 32)


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        *((f"--interacts-total {text}", "interacts_total", 10**8) for text in ("1e8", "100_000_000", "100M")),
        ("--interacts_total 1.1m", "interacts_total", 1_100_000),
        ("--env-name StarPilot", "env_name", "starpilot"),
        ("--aux_mbsize 1/4", "aux_mbsize", 0.25),
        ("--lambda 0.5", "lambda_", 0.5),
        ("--imp_samp_max -1e0", "imp_samp_max", -1),
        *((f"--chans {text}", "chans", (8, 16)) for text in ("8 16", "8,16", "(8, 16)")),
        ("--log_new_eps", "log_new_eps", True),
        *(
            (words, "normalize_reward", False)
            for words in ("--normalize_reward False", "--no-normalize-reward")
        ),
        ("--preset ppg_ewma --kl_ewma_decay None", "kl_ewma_decay", None),
    ],
)
def test_ways_to_write_a_flag(words, name, value):
    assert getattr(from_flags(*words.split()), name) == value


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", b'\xef\xbb\xbf{\r\n"lr": "1e-3",\r\n"interacts_total": "2M"\r\n}\r\n'),
        ("a.json", '{"lr": 0.001, "interacts_total": 2e6}'.encode("utf-16")),
        ("a.TOML", b'\xef\xbb\xbflr = "0.001"\r\ninteracts_total = 2_000_000\r\n'),
    ],
)
def test_untidy_config_files(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    assert from_flags("--config", tmp_path / name) == Config(lr=1e-3, interacts_total=2_000_000)


def refusal(words, capsys):
    assert main(["train", *map(str, words)]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("\n") == 1
    return printed.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--env_name starpilt", "Did you mean starpilot?"),
        ("--env CartPole-v1", "Did you mean --env_name?"),
        ("--total_timesteps 100", "Did you mean --interacts_total?"),
        ("--resume runs/a", "Write --resume --log_dir runs/a"),
        ("--encoder tests.tasks:dropout_encodr", "Did you mean dropout_encoder?"),
        ("--encoder tests.tasks.py:dropout_encoder", "Leave out the .py"),
        ("--clip_parm 0.1", "Did you mean --clip_param?"),
        ("--preset dmeo", "Did you mean demo?"),
        ("--arch dul", "Did you mean dual?"),
        ("--encoder impla", "Did you mean impala?"),
        ("--encoder no.such:function", "Cannot import the encoder"),
        ("--encoder builtins:len", "must take a shape"),
        ("--encoder impala", "needs images"),
        ("--env_name coinrun --distribution_mode extreme", "extreme"),
        ("--gamma 1.5", "gamma must be at least 0 and at most 1"),
        ("--lr nan", "lr must be a finite number"),
        ("--lr", "expected one argument"),
        ("--nstep 2.5", "nstep must be a whole number"),
        ("--seed -1", "seed must be at least 0"),
        ("--chans 4 0", "chans must be at least 1"),
        ("--nminibatch 6", "num_envs times a divisor of nstep"),
        ("--nminibatch 64 --minibatch_unit step", "above num_envs x nstep"),
        ("--aux_mbsize 1.5", "whole number or 1/k"),
        ("--aux_mbsize 1/3", "cannot cut nstep=8"),
        ("--aux_store replay", "needs saved states"),
        ("--nstep 1e12", "This run needs about"),
        ("--kernel fused --threads 2", "the fused MLP uses one thread"),
        ("--kernel fused --compile", "does not work with compile"),
        ("--objective vtrace --kl_ewma_decay 0.9", "no use for kl_ewma_decay"),
        ("--objective vtrace --minibatch_unit step", "whole trajectories"),
        ("--objective vtrace --n_epoch_vf 2", "one loss"),
        ("--batch_divisor 3", "does not divide"),
        ("--batch_divisor 2 --n_epoch_pi 3", "one policy epoch"),
        ("--resume", "needs --log_dir"),
        ("--tensorboard --log_dir none", "Give a log_dir"),
        ("--config missing.json", "Cannot read the config file"),
    ],
)
def test_bad_flags(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert message in refusal([*flags(CARTPOLE), *words.split()], capsys)
    assert list(tmp_path.iterdir()) == []


BAD_FILES = {
    "Did you mean num_envs?": ("a.json", '{"num_env": 4}'),
    "sets lr twice": ("a.json", '{"lr": 1, "lr": 2}'),
    "finite number": ("a.json", '{"lr": NaN}'),
    "whole number": ("a.json", '{"nstep": true}'),
    "YAML is not read": ("a.yaml", "lr: 1"),
    "not valid JSON": ("a.json", '{"lr": 1,}'),
    "one table": ("a.json", "[1]"),
    "over 1 MB": ("a.json", " " * 1_000_001),
    "nested too deeply": ("a.json", "[" * 400_000),
    "too deeply": ("a.toml", "a." * 400_000 + "a = 1"),
    "deeply": ("a.toml", "a = " + "[" * 400_000),
    "is nested.": ("a.toml", "[train]\nlr = 1"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_config_files(message, tmp_path, capsys):
    name, text = BAD_FILES[message]
    (tmp_path / name).write_text(text)
    assert message in refusal(["--config", tmp_path / name], capsys)


ANYTHING = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)


@given(ANYTHING | st.lists(ANYTHING, max_size=3))
def test_any_value_is_taken_or_refused_by_name(value):
    for name in DEFAULTS:
        try:
            config = Config(**{name: value})
        except InputError as error:
            assert name in str(error)
        else:
            assert Config(**json.loads(json.dumps(asdict(config), allow_nan=False))) == config


@pytest.mark.parametrize(
    ("divisor", "expected"),
    [
        (1, (4, 64, 5e-4, 8 / 9, 0, 32, 5e-4, 4)),
        (4, (1, 64, 2.5e-4, 32 / 33, 3 / 5, 128, 2.5e-4, 4)),
        (16, (1, 16, 1.25e-4, 128 / 129, 15 / 17, 512, 2.5e-4, 4)),
    ],
)
def test_the_batch_size_invariance_table(divisor, expected):
    config = apply_batch_divisor(Config.from_preset("ppg-ewma", batch_divisor=divisor))
    names = ("workers", "num_envs", "lr", "kl_ewma_decay", "adv_ewma_decay", "n_pi", "aux_lr", "aux_mbsize")
    assert [getattr(config, name) for name in names] == pytest.approx(expected)
    assert apply_batch_divisor(config) == config


@given(st.integers(0, 4), st.integers(0, 4))
def test_dividing_twice_is_dividing_by_the_product(first, second):
    def divided(settings, power):
        return asdict(apply_batch_divisor(Config(**settings | {"batch_divisor": 2**power})))

    start = PRESETS["ppg-ewma"]
    twice, once = divided(divided(start, first), second), divided(start, first + second)
    assert close(twice, once)
    assert math.isclose(once["workers"] * once["num_envs"] * 2 ** (first + second), 256)


def test_importing_starts_no_mpi_and_prints_nothing():
    code = "import sys; from ppg_mpi import *; assert 'mpi4py.MPI' not in sys.modules"
    result = run(None, "-c", code)
    assert result.stdout + result.stderr == ""


@pytest.mark.slow
def test_python_m_train_works_without_mpirun():
    result = run(None, "-m", "ppg_mpi.train", *flags(CARTPOLE), "--log_dir=none")
    assert "Finished 320 steps" in result.stdout and result.stderr == ""


def test_commands(capsys):
    assert main(["train", "--help"]) == 0
    printed = capsys.readouterr().out
    assert all(f"--{name}" in printed for name in DEFAULTS)
    assert list(DESCRIPTIONS) == list(PRESETS)
    for name, description in DESCRIPTIONS.items():
        assert re.search(f"^ +{name} +{re.escape(description)}$", printed, re.MULTILINE)
    assert main(["trian"]) == 2
    assert "Did you mean train?" in capsys.readouterr().err
