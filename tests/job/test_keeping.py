"""The newest, the best and earlier weights; finishing early; starting from weights; saving from one's own
loop.
"""

import json
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ppg_mpi import Config, Stop, Trainer, cli, load_policy
from ppg_mpi.errors import InputError, SharedError
from tests.envs import toys
from tests.support import GOLDEN, run
from tests.tasks import CARTPOLE, PROCGEN, fingerprint, outcome, rows, train_fn, trained

pytestmark = pytest.mark.slow
KEEPING = CARTPOLE | {
    "lr": 0.02,
    "eval_every": 64,
    "eval_episodes": 4,
    "snapshot_every": 128,
    "normalize_obs": True,
}


def evaluate(capsys, *words):
    capsys.readouterr()
    assert cli.main(["eval", *map(str, words)]) == 0
    return capsys.readouterr().out


def crash_at(iteration):
    return lambda row: 1 / (row["Iter"] - iteration)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return train_fn(**KEEPING, log_dir=tmp_path_factory.mktemp("kept") / "run").log_dir


def test_eval_takes_the_newest_weights_and_says_which(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ppg_mpi.job.weight_files.SECONDS_BETWEEN_LATEST", 0)
    monkeypatch.setattr("ppg_mpi.job.weight_files.SHARE_OF_TIME_FOR_LATEST", 1e9)
    with pytest.raises(ZeroDivisionError):
        train_fn(**CARTPOLE, log_dir=tmp_path, callback=crash_at(2))
    assert fingerprint(load_policy(tmp_path).model) == fingerprint(
        trained(CARTPOLE | {"interacts_total": 192}).model
    )
    assert "latest.safetensors, from step 192\n" in evaluate(capsys, tmp_path, "--episodes=1")
    assert "model.safetensors, from step 0, which is UNTRAINED" in evaluate(
        capsys, tmp_path / "model.safetensors", "--episodes=1"
    )
    train_fn(log_dir=tmp_path, resume=True)
    assert "model.safetensors, from step 320\n" in evaluate(capsys, tmp_path, "--episodes=1")
    assert load_policy(tmp_path / "checkpoints" / "000001").steps == 320


def test_snapshots_and_the_best_survive_a_resume_and_stand_alone(kept, tmp_path, capsys):
    assert [int(path.stem) for path in sorted(kept.glob("snapshots/*"))] == [128, 256, 320]
    best = max(rows(kept, "eval"), key=lambda row: float(row["Eval/EpRewMean"]))
    report = json.loads(
        evaluate(
            capsys, shutil.copy(kept / "best.safetensors", tmp_path), "--episodes=4", "--seed=0", "--json"
        )
    )
    assert (report["steps"], report["train"]["mean_return"]) == (
        int(best["Misc/InteractCount"]),
        float(best["Eval/EpRewMean"]),
    )

    with pytest.raises(ZeroDivisionError):
        train_fn(**KEEPING, log_dir=tmp_path / "b", callback=crash_at(3), checkpoint_minutes=0)
    train_fn(log_dir=tmp_path / "b", resume=True)
    for path in [kept / "best.safetensors", *kept.glob("snapshots/*")]:
        assert path.read_bytes() == (tmp_path / "b" / path.relative_to(kept)).read_bytes()


def test_snapshots_give_a_held_out_curve(kept, tmp_path, capsys):
    folder = shutil.copytree(kept, tmp_path / "run")
    during = {row["Misc/InteractCount"]: row["Eval/EpRewMean"] for row in rows(kept, "eval")}
    (folder / "eval.csv").unlink()
    evaluate(capsys, folder, "--snapshots", "--seed=0")
    assert [(row["Misc/InteractCount"], row["Eval/EpRewMean"]) for row in rows(folder, "snapshots")] == [
        (steps, during[steps]) for steps in ("128", "256", "320")
    ]
    cli.main(["plot", str(folder), "--column=Eval/EpRewMean", "--json"])
    assert json.loads(capsys.readouterr().out)["groups"][0]["games"][0]["mean"] == float(during["320"])


def test_many_runs_give_one_table_and_labels_and_tasks_group_them(tmp_path, capsys):
    for name, settings in {
        "a": {"seed": 1, "label": "mine"},
        "b": {"seed": 2, "lr": 0.1, "label": "mine"},
        "c": {},
    }.items():
        train_fn(**CARTPOLE | {"interacts_total": 64, "eval_episodes": 3} | settings, log_dir=tmp_path / name)
    singly = [
        json.loads(evaluate(capsys, tmp_path / name, "--json"))["train"]["mean_return"] for name in "abc"
    ]
    report = json.loads(evaluate(capsys, tmp_path, "--json"))
    assert [one["train"]["mean_return"] for one in report["runs"]] == singly
    assert {group["label"]: group["games"][0]["mean"] for group in report["groups"]} == pytest.approx(
        {"mine": np.mean(singly[:2]), "ppg_mpi": singly[2]}
    )
    assert "mine  scores higher than one of  ppg_mpi" in evaluate(capsys, tmp_path)

    for seed, limit in enumerate([5, 5, 7]):
        options = CARTPOLE | {"env_name": None, "seed": seed, "interacts_total": 64}
        train_fn(
            **options,
            env_fn=lambda limit=limit: gymnasium.make("CartPole-v1", max_episode_steps=limit),
            log_dir=tmp_path / "own" / str(seed),
        )
    capsys.readouterr()
    cli.main(["plot", str(tmp_path / "own"), "--json"])
    (group,) = json.loads(capsys.readouterr().out)["groups"]
    assert [(len(game["runs"]), game["mean"]) for game in group["games"]] == [(2, 5), (1, 7)]


def test_a_run_stops_at_a_return_and_stays_stopped(tmp_path):
    options = CARTPOLE | {"interacts_total": 6400, "lr": 0.01, "n_pi": 0}
    train_fn(**options, stop_at_return=25, log_dir=tmp_path / "a")
    *before, last = (float(row["EpRewRecent"]) for row in rows(tmp_path / "a"))
    assert last >= 25 > np.nanmin(before) and len(before) < 99
    assert train_fn(log_dir=tmp_path / "a", resume=True).stats["Iter"] == len(before)
    train_fn(log_dir=tmp_path / "a", resume=True, stop_at_return=None)
    assert outcome(tmp_path / "a") == outcome(train_fn(**options, log_dir=tmp_path / "b").log_dir)


def stop_at_the_third(row):
    if row["Iter"] == 2:
        raise Stop


def test_a_callback_stops_every_rank_with_status_0(tmp_path):
    options = KEEPING | {"log_dir": str(tmp_path), "eval_every": 1000}
    run(2, "-c", f"from tests.job.test_keeping import *; train_fn(**{options}, callback=stop_at_the_third)")
    assert (
        len(rows(tmp_path)) == 3
        and load_policy(tmp_path).steps == load_policy(tmp_path / "best.safetensors").steps == 192
    )
    assert train_fn(log_dir=tmp_path, resume=True).stats["Iter"] == 2


def test_a_callback_adds_columns(tmp_path):
    def callback(row):
        return row | {"Mine/twice": torch.tensor(2 * row["Iter"]), "note": "text"} if row["Iter"] else None

    train_fn(
        **CARTPOLE | {"interacts_total": 192},
        log_dir=tmp_path,
        callback=callback,
        tensorboard=True,
        eval_every=128,
        eval_episodes=1,
    )
    train_fn(**CARTPOLE, log_dir=tmp_path, callback=callback, resume=True)
    assert [row["Mine/twice"] for row in rows(tmp_path)] == ["", "2.0", "4.0", "6.0", "8.0"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("Mine/twice")] == [2, 4, 6, 8]
    with pytest.raises(SharedError, match="cannot be named"):
        train_fn(**CARTPOLE, log_dir=None, callback=lambda row: {"=1+1": 1})


def test_ones_own_loop_saves_and_resumes(tmp_path, capsys):
    first = Trainer(Config(**CARTPOLE))
    first.resume(tmp_path)
    for _ in range(3):
        first.step()
        assert first.save() == tmp_path
    first.close()
    assert fingerprint(load_policy(tmp_path).model) == fingerprint(first.model)
    second = Trainer(Config(**CARTPOLE))
    with pytest.raises(InputError, match="already holds a run"):
        second.save(tmp_path)
    second.resume(tmp_path)
    second.step(), second.step()
    second.close()
    assert capsys.readouterr().out == ""
    resumed = train_fn(log_dir=tmp_path, resume=True).model
    assert fingerprint(second.model) == fingerprint(resumed) == fingerprint(trained(CARTPOLE).model)


@pytest.mark.parametrize("source", ["", "checkpoints/000001", "snapshots/000000000320.safetensors"])
def test_a_new_run_starts_from_weights_and_their_normaliser(source, kept):
    trainer, old = Trainer(Config(**KEEPING | {"seed": 5}, init_from=kept / source)), load_policy(kept).model
    assert fingerprint(trainer.model) == fingerprint(old) and trainer.interacts == 0
    assert trainer.state_dict()["shared"]["learners"]["policy"]["adam"] == {}
    trainer.step()
    assert trainer.state_dict()["shared"]["phases"]["policy"]["obs_moments"]["count"] == 320 + 64


def test_a_head_of_another_shape_is_made_new_and_the_origin_is_recorded(kept, tmp_path, capsys):
    source = shutil.copytree(kept, tmp_path / "source")
    options = KEEPING | {"lr": 0, "aux_lr": 0, "log_dir": tmp_path / "new", "init_from": source}
    options["env_fn"] = lambda: toys.Anything(gymnasium.spaces.Box(-1, 1, (4,)), gymnasium.spaces.Discrete(3))
    model = train_fn(**options).model
    assert "step 320; made new: policy_head\n" in capsys.readouterr().out
    assert fingerprint(model.policy_encoder) == fingerprint(load_policy(kept).model.policy_encoder)
    assert json.loads((tmp_path / "new" / "run.json").read_text())["starts"][0]["init_from"]["file"] == str(
        source / "model.safetensors"
    )
    shutil.rmtree(source)
    assert train_fn(**options | {"interacts_total": 384}, resume=True).stats["Iter"] == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_sizes": 8}, "Add --hidden_sizes 64,64"),
        ({"normalize_obs": False}, "Add --normalize_obs true"),
        ({"activation": "relu"}, "Add --activation tanh"),
        ({"env_name": "Acrobot-v1"}, r"trained with float32 observations \[4\]"),
        ({"init_from": "nowhere"}, "no such folder"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(change, message, kept, tmp_path):
    with pytest.raises(InputError, match=message):
        train_fn(**KEEPING | {"init_from": kept, "log_dir": tmp_path / "a"} | change)
    assert list(tmp_path.iterdir()) == []


def test_a_memory_is_never_dropped_in_silence(tmp_path):
    train_fn(**CARTPOLE, recurrent="gru", recurrent_size=64, log_dir=tmp_path)
    with pytest.raises(InputError, match="Add --recurrent gru --recurrent_size 64"):
        Trainer(Config(**CARTPOLE, init_from=tmp_path))


def test_a_file_in_another_runs_folder_keeps_its_own_settings(kept, tmp_path):
    train_fn(**KEEPING, activation="relu", log_dir=tmp_path)
    assert (
        load_policy(shutil.copy(kept / "best.safetensors", tmp_path / "other.safetensors")).config.activation
        == "tanh"
    )


def test_openais_model_is_played_and_trained_on(tmp_path, capsys):
    file = shutil.copy(GOLDEN / "openai-dual.jd", tmp_path / "model.jd")
    assert cli.main(["eval", str(file)]) == 2 and "Give --env_name" in capsys.readouterr().err
    assert "starpilot easy" in evaluate(
        capsys, file, "--env_name=starpilot", "--distribution_mode=easy", "--episodes=1"
    )
    trainer = Trainer(Config(**PROCGEN | {"chans": (4, 8, 8), "outsize": 16}, init_from=file))
    assert fingerprint(trainer.model) == fingerprint(load_policy(file).model)


def test_target_kl_ends_an_iterations_updates_and_the_value_can_be_clipped():
    settings = CARTPOLE | {"lr": 0.05, "n_epoch_pi": 8, "n_epoch_vf": 8, "interacts_total": 64}
    loose, tight = (trained(settings | {"target_kl": limit}) for limit in (1e9, 1e-4))
    assert fingerprint(loose.model) == fingerprint(trained(settings).model)
    assert loose.stats()["Opt/loss_pi"] == trained(settings).stats()["Opt/loss_pi"]
    assert (loose.stats()["Opt/updates"], tight.stats()["Opt/updates"]) == (16, 2)
    free, wide, held = (
        trained(settings | {"lr": 1e-3, "clip_value": limit}).stats()["Opt/loss_vf"]
        for limit in (None, 1e9, 1e-6)
    )
    start = trained(settings | {"lr": 0}).stats()["Opt/loss_vf"]
    assert free == pytest.approx(wide, rel=1e-4) and free < start <= held * (1 + 1e-4)
