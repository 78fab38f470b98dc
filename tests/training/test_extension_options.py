"""Several extensions, their arguments, and what they can ask of a run."""

import json
import math
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch

from ppg_mpi import Config, Extension, Phase, Trainer, cli, train_fn
from ppg_mpi.config.motion_presets import AMP as AMP_NAME
from ppg_mpi.errors import InputError
from ppg_mpi.motion.amp import AMP
from ppg_mpi.runs.folder import read_run
from tests.inline import InlineProcess, start_runs_with
from tests.support import ROOT
from tests.tasks import CARTPOLE, Witness, flags, trained

pytestmark = pytest.mark.slow
BRIEF = CARTPOLE | {"interacts_total": 64, "n_pi": 0, "normalize_reward": False}


class Plus(Extension):
    def __init__(self, model, bonus=1.0, coef=1, api_key=None):
        self.bonus = bonus
        self.coef = coef
        self.api_key = api_key

    def reward(self, batch):
        return batch.reward + self.bonus

    def loss(self, model, batch, outputs):
        return {"coef": self.coef}


class Times(Extension):
    def __init__(self, model, factor=3, coef=2):
        self.factor = factor
        self.coef = coef

    def reward(self, batch):
        return batch.reward * self.factor

    loss = Plus.loss


PLUS = f"{__name__}:Plus"
TIMES = f"{__name__}:Times"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("extension", "options", "reward"),
    [
        ([Plus, Times], None, 6),
        ([TIMES, Plus], None, 4),
        (f"{PLUS}, {TIMES}", {"bonus": 0.5, "factor": 2}, 3),
        ([partial(Plus, api_key="a, b)"), partial(Times, factor=4)], {"Plus": {"bonus": 1.5}}, 10),
    ],
)
def test_extensions_apply_in_order_with_their_own_arguments(extension, options, reward):
    row = trained(BRIEF | {"extension_kwargs": options}, extension=extension).stats()
    assert row["Misc/FrameRewMean"] == reward
    assert sorted(value for name, value in row.items() if name.endswith("/coef")) == [1, 2]


@pytest.mark.parametrize(
    ("extension", "options", "message"),
    [
        (Plus, {"bouns": 1}, "no argument of Plus. Did you mean bonus?"),
        (Witness, {"bonus": 1}, "The options are: none"),
        ([Plus, Times], {"coef": 1}, "both Plus and Times take"),
        (None, {"bonus": 1}, "the run has none. Set extension too"),
    ],
)
def test_an_argument_that_would_be_lost_is_refused(extension, options, message):
    with pytest.raises(InputError, match=message):
        train_fn(**BRIEF, extension=extension, extension_kwargs=options, log_dir="run")
    assert not Path("run").exists()


def test_flags_add_up_and_a_resume_keeps_the_arguments_and_a_key_out_of_the_files(monkeypatch, capsys):
    given = [f"--extension={PLUS}", f"--extension={TIMES}", '--extension_kwargs={"factor": 5}']
    given.append('--extension_kwargs={"api_key": "hunter2hunter2"}')
    assert cli.main(["train", *flags(BRIEF), *given, "--log_dir=run"]) == 0
    assert train_fn(log_dir="run", resume=True, interacts_total=128).stats["Misc/FrameRewMean"] == 10
    assert not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    with pytest.raises(InputError, match="cannot change extension_kwargs"):
        train_fn(log_dir="run", resume=True, extension_kwargs={"factor": 6})
    settings = json.loads(Path("run/config.json").read_text())
    settings["extension_kwargs"]["api_key"] = "theirs.pickle"
    Path("run/config.json").write_text(json.dumps(settings))
    for words in ["--resume", "--log_dir=run"], ["--config=run/config.json"]:
        assert cli.main(["train", *words]) == 2
        assert "to its extension, which could run any code" in capsys.readouterr().err


def test_an_extension_joins_the_amp_presets_and_a_subclass_replaces_it():
    class Gentler(AMP):
        style_weight = 0.1

    config = Config.from_preset("amp", workers=1, num_envs=2, hidden_sizes=(8,))
    with Trainer(config, extension=Plus) as joined, Trainer(config, extension=Gentler) as replaced:
        assert list(map(type, joined.extension)) == [AMP, Plus]
        assert type(replaced.extension) is Gentler
    assert Config.from_preset("amp", extension=PLUS).extension == f"{AMP_NAME},{PLUS}"
    brief = {"workers": 1, "num_envs": 2, "hidden_sizes": (8,), "interacts_total": 1, "log_dir": None}
    row = train_fn("mimic", env_kwargs={"style": "amp", "goal": "heading"}, extension=Plus, **brief).stats
    assert {"Extra/style/clips", "Extra/coef"} <= row.keys()


def test_a_first_spread_of_0_is_taken_as_given_also_where_the_task_has_its_own():
    settings = {"workers": 1, "num_envs": 2, "hidden_sizes": (8,), "env_kwargs": {"actions": "absolute"}}
    for given, expected in (None, math.log(0.05)), (0, 0):
        with Trainer(Config.from_preset("mimic", **settings, log_std_init=given)) as trainer:
            assert trainer.model.log_std[0].item() == pytest.approx(expected)
    assert read_run(ROOT / "tests/runs/dd63b8f-mimic").config.log_std_init is None  # It has 0.


def test_progress_is_the_share_that_is_done_also_after_a_resume():
    seen = []

    class Following(Extension):
        def reward(self, batch):
            seen.append(self.progress)
            return batch.reward

    class WithItsOwn(Extension):
        def __init__(self, model):
            self.progress = "mine"

    config = Config(**BRIEF | {"workers": 1, "interacts_total": 128})
    for _ in range(2):
        with Trainer(config, extension=[Following, WithItsOwn]) as trainer:
            trainer.resume("run")
            trainer.step(), trainer.step()
            trainer.save()
    assert seen == [0, 0.25, 0.5, 0.75]
    assert [one.progress for one in trainer.extension] == [1, "mine"]


class Costly(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=12))

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {"cost": 1} | ({"won": 1} if truncated else {})


def asking_for(keys):
    return type("Asking", (Witness,), {"info_keys": keys})


@pytest.mark.parametrize(("key", "iterations"), [("cots", 0), ("danger", 1)])
def test_an_info_key_that_the_task_lacks_is_refused(key, iterations):
    trainer = Trainer(Config(**BRIEF | {"nstep": 7}), env_fn=Costly, extension=asking_for([key]))
    with pytest.raises(InputError, match=f"'{key}', which no step's info has had.*The infos had: cost"):
        trainer.step(), trainer.step()
    assert trainer.iteration == iterations


def test_an_info_key_may_come_late_and_a_rare_one_has_a_default():
    extensions = [asking_for(["won"]), asking_for({"won": 0, "crashed": -1})]
    trainer = trained(BRIEF | {"nstep": 7, "interacts_total": 112}, env_fn=Costly, extension=extensions)
    plain, with_defaults = (torch.cat([b.info["won"] for b in one.rollouts]) for one in trainer.extension)
    assert plain.isnan().any() and plain.nansum() > 0
    assert with_defaults.equal(plain.nan_to_num())
    assert trainer.extension[1].rollouts[0].info["crashed"].unique().tolist() == [-1]


@pytest.mark.parametrize("in_a_phase", [False, True])
def test_without_an_objective_the_log_has_the_policys_entropy_and_kl(in_a_phase):
    class Leftward(Witness):
        def __init__(self, model):
            super().__init__(model)
            self.model = model

        def left(self, model, batch, outputs=None):
            return {"left": -model.run(batch).policy.log_softmax(-1)[..., 0].mean()}

        def phases(self):
            return [Phase("own", self.left, torch.optim.SGD(self.parameters(), 1))] if in_a_phase else []

        loss = Extension.loss if in_a_phase else left

    trainer = trained(BRIEF | {"objective": "none", "lr": 0.05}, extension=Leftward)
    obs, action, before = (
        torch.cat([getattr(batch, name).flatten(0, 1) for batch in trainer.extension.rollouts])
        for name in ("obs", "action", "log_prob")
    )
    now = torch.distributions.Categorical(logits=trainer.model(obs).policy.detach())
    kl = (now.log_prob(action) - before).square().mean().item() / 2
    assert trainer.stats()["Opt/entropy"] == pytest.approx(now.entropy().mean().item(), rel=1e-4)
    assert trainer.stats()["Opt/approxkl"] == pytest.approx(kl, rel=1e-4) and kl > 0.01


def test_a_sweep_varies_one_option_and_keeps_the_others(monkeypatch, capsys):
    start_runs_with(InlineProcess, monkeypatch)
    common = [*flags(BRIEF), "--jobs=1", f"--extension={PLUS},{TIMES}", '--extension_kwargs={"bonus": 2}']
    over = ["--over=extension_kwargs.factor=1,2.5", "--over=env_kwargs.max_episode_steps=3"]
    assert cli.main(["sweep", "sweep", *common, *over]) == 0
    capsys.readouterr()
    assert cli.main(["plot", "sweep", "--json", "--column=Misc/FrameRewMean"]) == 0
    groups = json.loads(capsys.readouterr().out)["groups"]
    means = {group["label"]: group["games"][0]["mean"] for group in groups}
    assert means == {"extension_kwargs.factor=1": 3, "extension_kwargs.factor=2.5": 7.5}
    settings = json.loads(next(Path("sweep").glob("*/config.json")).read_text())
    assert settings["env_kwargs"] == {"max_episode_steps": 3}
    for wrong, message in [
        ("extension_kwargs.facter=1,2", "Did you mean factor?"),
        ("env_kwargs.gravity=1,2", "cannot be made with these env_kwargs"),
        ("lr.x=1,2", "have a dot"),
        ("aux_lr=0.1,0.2", "aux_lr has no effect"),
    ]:
        assert cli.main(["sweep", "wrong", *common, f"--over={wrong}"]) == 2
        assert message in capsys.readouterr().err and not Path("wrong").exists()


def test_a_search_varies_options_by_their_types_and_its_best_settings_train(monkeypatch):
    start_runs_with(InlineProcess, monkeypatch)
    words = ["tune", "search", *flags(BRIEF), "--jobs=1", f"--extension={PLUS}", "--column=Misc/FrameRewMean"]
    words += ["--over=extension_kwargs.bonus=2:8", "--over=extension_kwargs.Plus.coef=2:8"]
    words += ["--over=env_kwargs.max_episode_steps=3,4", "--finalists=1", "--final_seeds=2", "--trials=1"]
    for _ in range(2):
        assert cli.main(words) == 0
    best = Path("best")
    assert cli.main(["train", "--config=search/best.toml", f"--log_dir={best}"]) == 0
    settings = json.loads((best / "config.json").read_text())
    options = settings["extension_kwargs"]
    assert (type(options["bonus"]), type(options["Plus"]["coef"])) == (float, int)
    assert settings["env_kwargs"]["max_episode_steps"] in (3, 4)
