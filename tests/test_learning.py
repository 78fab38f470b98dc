"""Learning tests: every feature learns a toy task.

Each has a control, which is the same run without the feature and must not learn. Where no such run exists, it
gives the reason. Random play scores about 0.5 or less, and the best play 1.
"""

from functools import partial
from typing import NamedTuple

import pytest

import ppg_mpi
from ppg_mpi import Extension
from scripts.examples.dagger import DAgger
from scripts.examples.gail import GAIL
from scripts.examples.plr import PLR
from tests import lessons
from tests.features import FEATURES
from tests.games.recordings import DELAYED_QUIZ_SHOWN, QUIZ_SHOWN, SLIDER_SHOWN
from tests.motion.features import MOTION_FEATURES
from tests.tasks import NoisyEncoder, dropout_encoder, train_fn

pytestmark = pytest.mark.slow

LEARNED = 0.85
NOT_LEARNED = 0.75

QUICK = {"workers": 1, "num_envs": 16, "nstep": 8, "lr": 0.01, "log_info": "score", "log_dir": None}
QUICK |= {"n_pi": 8, "n_aux_epochs": 1, "aux_mbsize": 32, "gamma": 0.9}
SMALL_CNN = {"chans": (8, 8), "blocks": None, "outsize": 32, "lr": 0.003, "nminibatch": 4}
ANY_TASK = {"env_kwargs": None, "distribution_mode": "hard", "atari": False, "num_levels": 0}
NO_KEEPING = {"eval_every": None, "eval_env_fn": None, "snapshot_every": None}


class LearningTest(NamedTuple):
    task: dict  # laid over the feature's own settings
    control: dict | None = None  # laid over both, to take the feature away
    why_no_control: str | None = None


def toy(name, iterations, **options):
    return {"env_name": f"tests.lessons:{name}", "env_kwargs": options, "interacts_total": 128 * iterations}


quiz = partial(toy, "Quiz")

TWO_QUIZZES = {"env_name": "tests.lessons:Quiz,tests.lessons:Jackpot", "interacts_total": 128 * 20}

CLONING = {"demonstrations": QUIZ_SHOWN, "clone_updates": 500, "hidden_sizes": (32,), "lr": 0}

MEMORY = {"nminibatch": 2, "n_pi": 0, "staleness": 0, "kl_ewma_decay": None}
CAMERA = MEMORY | {"nminibatch": 4, "lr": 0.003, "recurrent_size": 32, "hidden_sizes": (32,)}
CAMERA |= {"arch": "shared", "chans": (8,), "outsize": 256, "lr_decay": False}
BOX = {"lr": 0.03, "n_pi": 0, "nminibatch": 4, "hidden_sizes": (8,)}
LOCK = {"n_pi": 0, "nminibatch": 4, "lr": 0.003}
# Where a control has nothing to learn from, its policy would drift, and could end up right by chance. The
# entropy bonus holds it at random play, provided that advantages of mere noise are not scaled up.
STEADY = {"normalize_advantage": False, "entcoef": 0.03}
NOISY = {"n_pi": 0, "nminibatch": 4, "hidden_sizes": (16,), "activation": "relu", "entcoef": 0.2, "gamma": 0}

NO_EXTENSION = {"extension": None}
NO_MEMORY = {"recurrent": "none"}
ONLY_SPEED = "It computes the same as its alternative, up to rounding, so both learn."
ALTERNATIVE = "It stands in for PPO with Adam, which learns any toy task that it does."
TASK_FORMAT = "It is a way to supply a task, so without it there is nothing to train on."

LEARNING_TESTS = {
    "fused": LearningTest(quiz(15, view="image") | SMALL_CNN, why_no_control=ONLY_SPEED),
    "torch": LearningTest(quiz(15, view="image") | SMALL_CNN, why_no_control=ONLY_SPEED),
    "stale ewma": LearningTest(
        quiz(25, view="image") | SMALL_CNN | {"aux_store": "auto"},
        why_no_control="Staleness is a handicap, and the test shows that the run learns in spite of it.",
    ),
    "cartpole": LearningTest(quiz(15, view="faint"), {"model_version": 1}),
    "cartpole on torch": LearningTest(quiz(15, view="faint"), {"normalize_obs": False}),
    "benchmark": LearningTest(
        quiz(20, view="image"),
        why_no_control="It is a preset. Its last_action, change_coef and horizon_growth have learning tests.",
    ),
    "cartpole over gloo": LearningTest(quiz(15), why_no_control=ONLY_SPEED),
    "pendulum": LearningTest(quiz(50, bounds=[10, 30]) | BOX, {"model_version": 1}),
    "cheetah": LearningTest(quiz(60, view="offset", bounds=[0, 100]) | BOX, {"normalize_obs": False}),
    "processes": LearningTest(quiz(15), why_no_control=ONLY_SPEED),
    "overlap": LearningTest(quiz(20), why_no_control=ONLY_SPEED),
    "vtrace": LearningTest(quiz(20), why_no_control=ALTERNATIVE),
    "custom encoder": LearningTest(
        quiz(30, view="faint") | {"lr": 0.03, "encoder": partial(lessons.magnified, dropout_encoder)},
        {"encoder": "auto"},
    ),
    "random encoder": LearningTest(
        quiz(30, view="faint") | {"lr": 0.03, "encoder": partial(lessons.magnified, NoisyEncoder)},
        {"encoder": "auto"},
    ),
    "extension": LearningTest(
        quiz(15, pays=False) | STEADY | {"extension": lessons.FromInfo, "lr": 0.002}, NO_EXTENSION
    ),
    # The second extension scales the first one's reward.
    "two extensions": LearningTest(
        quiz(15, pays=False)
        | STEADY
        | {"extension": [lessons.FromInfo, lessons.Scaled], "encoder": "auto", "micro_batch": None}
        | {"lr": 0.002, "target_kl": None},
        {"extension_kwargs": {"weight": 0}},
    ),
    "stale extension": LearningTest(
        quiz(25, pays=False) | STEADY | {"extension": lessons.FromInfo}, NO_EXTENSION
    ),
    "soap": LearningTest(quiz(22, view="image") | {"lr": 0.01, "n_pi": 0}, why_no_control=ALTERNATIVE),
    "gru": LearningTest(quiz(40, delay=2) | {"nminibatch": 2, "n_pi": 16, "aux_mbsize": 64}, NO_MEMORY),
    "lstm, memory mode": LearningTest(quiz(50, view="image", delay=1) | SMALL_CNN | {"n_pi": 0}, NO_MEMORY),
    # In the control, the policy sees the clock but not the camera.
    "robot": LearningTest(quiz(20, view="image", named=True) | SMALL_CNN, {"critic_obs": "shown"}),
    "critic_obs": LearningTest(
        toy("Windfall", 50) | NOISY,
        {"env_name": "tests.lessons:NoForesight"},
    ),
    "chosen for vectors": LearningTest(
        quiz(60, bounds=[10, 30], delay=1) | {"n_pi": 0, "entcoef_final": 0, "extension": None},
        {"frame_stack": None},
    ),
    "adaptive rate": LearningTest(
        quiz(8) | {"lr": 1e-5, "desired_kl": 0.01, "n_pi": 0}, {"lr_schedule": "constant"}
    ),
    "torch simulator": LearningTest({"interacts_total": 15 * 128}, why_no_control=TASK_FORMAT),
    "agents": LearningTest(
        toy("Relay", 100, luck=60) | NOISY | {"num_envs": 8},
        {"env_kwargs": {"luck": 60, "foretold": False}},
    ),
    "finite horizon": LearningTest({"interacts_total": 128 * 40, "n_pi": 0}, {"env_version": 1}),
    "masks": LearningTest(quiz(40, masked=True), {"action_mask": False}),
    "vec_env_fn": LearningTest(
        {"vec_env_fn": lessons.next_step_quizzes, "env_name": None, "interacts_total": 3200},
        why_no_control=TASK_FORMAT,
    ),
    "wrappers' statistics": LearningTest(
        toy("normalised", 15, view="offset"), {"env_name": "tests.lessons:Quiz"}
    ),
    "env_restarts": LearningTest(
        toy("Brittle", 15), why_no_control="Without it, the run stops at a failure."
    ),
    "atari": LearningTest(
        quiz(25, view="image") | {"lr": 0.003},
        why_no_control="It is a preset, and its preprocessing needs a real game, which takes hours to learn.",
    ),
    "turns": LearningTest(
        {"interacts_total": 128 * 45, "opponents": 0, "kl_penalty": 0.05, "n_pi": 0, "lr": 0.03},
        why_no_control=TASK_FORMAT,
    ),
    "opponents": LearningTest(
        {"interacts_total": 256 * 15, "opponents": 1.0},
        why_no_control="It only withholds the snapshots' steps, and the test shows that enough are left.",
    ),
    "many games": LearningTest(
        TWO_QUIZZES | {"env_kwargs": {"view": "image"}, "aux_store": "auto"} | SMALL_CNN,
        why_no_control=TASK_FORMAT,
    ),
    # With one scale or none, the task with the large rewards would drown the other.
    "many tasks": LearningTest(TWO_QUIZZES | {"entcoef": 0.1}, {"normalize_reward": False}),
    "demonstrations": LearningTest(quiz(3, pays=False) | CLONING, {"demonstrations": None}),
    "target_kl": LearningTest(
        quiz(30), why_no_control="It only withholds updates, and the test shows that enough are left."
    ),
    "init_from": LearningTest(quiz(4) | {"lr": 0, "init_from": "quiz", "arch": "dual"}, {"init_from": None}),
    "drac": LearningTest(
        quiz(20, view="image") | SMALL_CNN,
        why_no_control="It is a regulariser for unseen levels, and the test shows that training survives it.",
    ),
    "rnd": LearningTest(toy("Lock", 100) | LOCK, NO_EXTENSION),
    "phase": LearningTest(quiz(15), {"extension": None, "objective": "ppo", "lr": 0}),
    "episode options": LearningTest(toy("Lock", 120) | LOCK | {"entcoef": 0.1}, NO_EXTENSION),
    "gail": LearningTest(
        toy("Slider-v0", 30, pays=False)
        | STEADY
        | {"extension": partial(GAIL, demonstrations=SLIDER_SHOWN), "n_pi": 0},
        NO_EXTENSION,
    ),
    "dagger": LearningTest(
        toy("Slider-v0", 10, pays=False) | {"extension": partial(DAgger, run="slider")},
        STEADY | {"extension": None, "objective": "ppo"},
    ),
}
# Further learning tests, each with the feature whose settings it starts from.
COMBINATIONS = {
    "a camera with memory": (
        "gru",
        LearningTest(quiz(60, view="image", named=True, delay=2) | CAMERA, NO_MEMORY),
    ),
    "an image with memory": ("gru", LearningTest(quiz(60, view="image", delay=2) | CAMERA, NO_MEMORY)),
    "masks with memory": (
        "gru",
        LearningTest(quiz(70, masked=True, delay=1) | MEMORY | {"action_mask": True}, NO_MEMORY),
    ),
    "bounds with memory": ("gru", LearningTest(quiz(80, bounds=[10, 30], delay=1) | MEMORY | BOX, NO_MEMORY)),
    "a phase with memory": (
        "phase",
        LearningTest(quiz(60, delay=1) | {"recurrent": "gru", "recurrent_size": 8}, NO_MEMORY),
    ),
    "cloning with memory": (
        "demonstrations",
        LearningTest(
            quiz(3, delay=1)
            | CLONING
            | {"demonstrations": DELAYED_QUIZ_SHOWN, "recurrent": "gru", "recurrent_size": 16},
            NO_MEMORY,
        ),
    ),
    # Version 1 does not scale an image by its bounds.
    "a board of 0 and 1": ("fused", LearningTest(quiz(25, view="board") | SMALL_CNN, {"model_version": 1})),
    "floats up to 255": ("torch", LearningTest(quiz(15, view="floats") | SMALL_CNN, {"model_version": 1})),
}
CASES = {feature: (feature, test) for feature, test in LEARNING_TESTS.items()} | COMBINATIONS


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    for name, task in {"quiz": quiz(15), "slider": toy("Slider-v0", 30)}.items():
        train_fn(**QUICK | task | {"seed": 0, "n_pi": 0, "log_dir": folder / name})
    return folder


def score(feature, task):
    return train_fn(**FEATURES[feature] | ANY_TASK | NO_KEEPING | QUICK | task).stats["Info/score"]


def test_every_feature_has_a_learning_test():
    """Those of characters and robots are the biped's, below, and the cart's, in tests/motion."""
    assert {*LEARNING_TESTS, "plr", *MOTION_FEATURES} == set(FEATURES)


def test_every_learning_test_has_a_control_or_a_reason():
    assert [
        name for name, (_, test) in CASES.items() if bool(test.control) == bool(test.why_no_control)
    ] == []


@pytest.mark.parametrize("case", CASES)
def test_it_learns_and_its_control_does_not(case, teachers, monkeypatch):
    monkeypatch.chdir(teachers)
    feature, test = CASES[case]
    assert score(feature, test.task) > LEARNED
    if test.control:
        assert score(feature, test.task | test.control) < NOT_LEARNED


def test_level_replay_finds_the_one_level_that_teaches():
    """With levels drawn evenly the task is learned too, so the control compares how often it is played."""
    shares = []

    class Counting(Extension):
        info_keys = ("level",)

        def reward(self, batch):
            shares.append((batch.info["level"] == 0).float().mean())
            return batch.reward

    class CountingPLR(Counting, PLR):
        def __init__(self, model):
            PLR.__init__(self, model, num_levels=40, temperature=0.1, staleness_share=0.1)

    needle = toy("Needle", 120) | {"n_pi": 0}
    assert score("plr", needle | {"extension": CountingPLR}) > LEARNED
    assert max(shares) > 0.1
    shares.clear()
    score("plr", needle | {"extension": Counting})
    assert max(shares) < 0.06  # On average it has 1 step in 391, and this is 8 steps of an iteration's 128.


def test_the_default_settings_swing_up_a_hill_that_independent_noise_never_climbs():
    def stop_early(row):
        """The run keeps its default length, on which the schedules depend."""
        if row["Misc/InteractCount"] >= 45_000:
            raise ppg_mpi.Stop

    def final_return(**settings):
        settings |= {"seed": 1, "threads": 1, "log_dir": None, "callback": stop_early}
        return ppg_mpi.train_fn("MountainCarContinuous-v0", **settings).stats["EpRewRecent"]

    assert final_return() > 50
    assert final_return(smooth_noise_steps=0) < 0


def test_the_biped_learns_to_stay_up():
    biped = {"preset": "mimic", "workers": 1, "hidden_sizes": (64,), "nstep": 16, "lambda_": 0.8}
    biped |= {"seed": 0, "log_dir": None}
    trained = train_fn(**biped, lr=0.005, interacts_total=100_000)
    control = train_fn(**biped, lr=0, interacts_total=8000)
    # Over three seeds, episodes become 1.5 to 1.6 times as long.
    assert trained.stats["EpLenMean"] > 1.25 * control.stats["EpLenMean"]
