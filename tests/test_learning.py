"""The fourth property of every feature: it learns a toy task that needs it."""

from functools import partial

import pytest

from ppg_mpi import train_fn
from scripts.examples.dagger import DAgger
from scripts.examples.gail import GAIL
from scripts.examples.plr import PLR
from tests import lessons
from tests.features import FEATURES
from tests.motion.features import MOTION_FEATURES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("learning")]

QUICK = {"workers": 1, "num_envs": 16, "nstep": 8, "lr": 0.01, "log_info": "score", "log_dir": None}
QUICK |= {"n_pi": 8, "n_aux_epochs": 1, "aux_mbsize": 32, "gamma": 0.9}
SMALL_CNN = {"chans": (8, 8), "blocks": None, "outsize": 32, "lr": 0.003, "nminibatch": 4}
ANY_TASK = {"env_kwargs": None, "distribution_mode": "hard", "atari": False, "num_levels": 0}
NO_KEEPING = {"eval_every": None, "eval_env_fn": None, "snapshot_every": None}


def quiz(iterations, **options):
    return {"env_name": "tests.lessons:Quiz", "env_kwargs": options, "interacts_total": 128 * iterations}


def other(iterations, name, **options):
    return quiz(iterations, **options) | {"env_name": f"tests.lessons:{name}"}


SLIDER = other(30, "Slider-v0", pays=False)
MEMORY = {"nminibatch": 2, "n_pi": 0, "staleness": 0, "kl_ewma_decay": None}
CAMERA = MEMORY | {
    "nminibatch": 4,
    "lr": 0.003,
    "recurrent_size": 32,
    "hidden_sizes": (32,),
    "arch": "shared",
}
CAMERA |= {"chans": (8,), "outsize": 256, "lr_decay": False}
BOX = {"lr": 0.03, "n_pi": 0, "nminibatch": 4, "hidden_sizes": (8,)}
SHARP = {"num_levels": 40, "temperature": 0.1, "staleness_share": 0.1}
# By feature: the task, and the settings that take the feature away. Without it the run must not learn.
LESSONS = {
    "fused": (quiz(15, view="image") | SMALL_CNN, None),
    "torch": (quiz(15, view="image") | SMALL_CNN, None),
    "stale ewma": (quiz(25, view="image") | SMALL_CNN | {"aux_store": "auto"}, None),
    "cartpole": (quiz(15, view="faint"), {"model_version": 1}),
    "cartpole on torch": (quiz(15, view="faint"), {"normalize_obs": False}),
    "benchmark": (quiz(20, view="image"), None),
    "cartpole over gloo": (quiz(15), None),
    "pendulum": (quiz(50, bounds=[10, 30]) | BOX, {"model_version": 1}),
    "cheetah": (quiz(60, view="offset", bounds=[0, 100]) | BOX, {"normalize_obs": False}),
    "vtrace": (quiz(20), None),
    "custom encoder": (quiz(30) | {"lr": 0.03}, None),
    "random encoder": (quiz(30) | {"lr": 0.03}, None),
    "extension": (quiz(15, pays=False) | {"extension": lessons.FromInfo, "lr": 0.002}, {"extension": None}),
    "stale extension": (quiz(25, pays=False) | {"extension": lessons.FromInfo}, None),
    "soap": (quiz(22, view="image") | {"lr": 0.01, "n_pi": 0}, None),
    "gru": (quiz(40, delay=2) | {"nminibatch": 2, "n_pi": 16, "aux_mbsize": 64}, {"recurrent": "none"}),
    "lstm, memory mode": (quiz(50, view="image", delay=1) | SMALL_CNN | {"n_pi": 0}, None),
    "robot": (quiz(20, view="image", named=True) | SMALL_CNN, None),
    "critic_obs": (
        other(40, "Windfall") | {"n_pi": 0, "nminibatch": 4, "hidden_sizes": (8,)},
        {"env_name": "tests.lessons:NoForesight"},
    ),
    "adaptive rate": (quiz(8) | {"lr": 1e-5, "desired_kl": 0.01, "n_pi": 0}, {"lr_schedule": "constant"}),
    "torch simulator": ({"interacts_total": 15 * 128}, None),
    "agents": (
        other(70, "Relay", luck=60)
        | {"num_envs": 8, "n_pi": 0, "nminibatch": 4, "hidden_sizes": (8,), "gamma": 0},
        {"env_kwargs": {"luck": 60, "foretold": False}},
    ),
    "masks": (quiz(40, masked=True), {"action_mask": False}),
    "vec_env_fn": (
        {"vec_env_fn": lessons.next_step_quizzes, "env_name": None, "interacts_total": 3200},
        None,
    ),
    "atari": (quiz(25, view="image") | {"lr": 0.003}, None),
    "target_kl": (quiz(30), None),
    "init_from": (quiz(4) | {"lr": 0, "init_from": "quiz", "arch": "dual"}, {"init_from": None}),
    "drac": (quiz(20, view="image") | SMALL_CNN, None),
    "rnd": (other(100, "Lock") | {"n_pi": 0, "nminibatch": 4, "lr": 0.003}, {"extension": None}),
    "phase": (quiz(15), {"extension": None, "objective": "ppo", "lr": 0}),
    "episode options": (
        other(120, "Lock") | {"n_pi": 0, "nminibatch": 4, "lr": 0.003, "entcoef": 0.1},
        {"extension": None},
    ),
    "gail": (SLIDER | {"extension": partial(GAIL, run="slider", episodes=2), "n_pi": 0}, {"extension": None}),
    "dagger": (other(12, "Slider-v0", pays=False) | {"extension": partial(DAgger, run="slider")}, None),
    "plr": (other(90, "Needle") | {"extension": partial(PLR, **SHARP), "n_pi": 0}, None),
}
PAIRS = {
    "a camera with memory": ("gru", quiz(60, view="image", named=True, delay=2) | CAMERA),
    "an image with memory": ("gru", quiz(60, view="image", delay=2) | CAMERA),
    "masks with memory": ("gru", quiz(70, masked=True, delay=1) | MEMORY | {"action_mask": True}),
    "bounds with memory": ("gru", quiz(80, bounds=[10, 30], delay=1) | MEMORY | BOX),
    "a phase with memory": ("phase", quiz(60, delay=1) | {"recurrent": "gru", "recurrent_size": 8}),
    "a board of 0 and 1": ("fused", quiz(25, view="board") | SMALL_CNN),
    "floats up to 255": ("torch", quiz(15, view="floats") | SMALL_CNN),
}


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    for name, task in {"quiz": quiz(15), "slider": other(30, "Slider-v0")}.items():
        train_fn(**QUICK | task | {"seed": 0, "n_pi": 0, "log_dir": folder / name})
    return folder


def score(feature, task):
    return train_fn(**FEATURES[feature] | ANY_TASK | NO_KEEPING | QUICK | task).stats["Info/score"]


def test_every_feature_has_a_lesson():
    assert {*LESSONS, *MOTION_FEATURES} == set(FEATURES)


@pytest.mark.parametrize("feature", LESSONS)
def test_a_feature_learns(feature, teachers, monkeypatch):
    monkeypatch.chdir(teachers)
    task, without = LESSONS[feature]
    assert score(feature, task) > 0.85
    assert without is None or score(feature, task | without) < 0.75


@pytest.mark.parametrize("pair", PAIRS)
def test_a_pair_of_features_learns(pair):
    assert score(*PAIRS[pair]) > 0.85


def test_level_replay_finds_the_level_that_teaches():
    class Counted(PLR):
        def reward(self, batch):
            shares.append((batch.info["level"] == 0).float().mean())
            return batch.reward

    shares = []
    score("plr", LESSONS["plr"][0] | {"extension": partial(Counted, **SHARP)})
    assert max(shares) > 0.1  # Drawn evenly, it would have 1 step in 391.


def test_the_biped_learns_to_stay_up():
    rows = []
    train_fn(
        preset="mimic",
        workers=1,
        hidden_sizes=(64,),
        interacts_total=160_000,  # Episodes grow 1.6 to 1.8 times over seeds. With half, some miss the bar.
        seed=0,
        log_dir=None,
        callback=rows.append,
    )
    assert rows[-1]["EpLenMean"] > 1.3 * rows[1]["EpLenMean"]
