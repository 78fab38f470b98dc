"""`ppg-mpi eval RUN...`: score saved policies, on training and unseen levels where the task has them."""

import argparse
import csv
import json
import math
import os
import sys
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ppg_mpi.cli.flags import TRUST_HELP, Parser, user_path
from ppg_mpi.config import DEFAULTS
from ppg_mpi.config.functions import import_function
from ppg_mpi.config.values import Rule
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.envs.mimic import options as mimic
from ppg_mpi.errors import InputError
from ppg_mpi.evaluation.episodes import MAX_STEPS, Player, Score, Task
from ppg_mpi.evaluation.report import Result, as_json, as_text
from ppg_mpi.evaluation.video import check_video_file, record_video
from ppg_mpi.parallel.failure import end_job_on_failure
from ppg_mpi.parallel.launcher import require_one_job
from ppg_mpi.parallel.world import World
from ppg_mpi.plots.groups import SNAPSHOT_SCORES, Run, group_runs, identify, logs_under
from ppg_mpi.plots.scores import compare
from ppg_mpi.plots.table import aligned, intervals_as_text, number
from ppg_mpi.plots.table import as_json as groups_as_json
from ppg_mpi.runs.folder import SavedRun
from ppg_mpi.runs.sources import SavedModel, load_model
from ppg_mpi.runs.trust import require_trust
from ppg_mpi.runs.weights import SNAPSHOTS

MOST_EPISODES = 10**6
CSV_COLUMNS = ["levels", "level", "seed", "return", "length", "finished"]


def main(argv: list[str]) -> int:
    flags = _read_flags(argv)
    world = World(timeout=DEFAULTS["timeout"])
    with end_job_on_failure(world):
        with world.sharing_errors():
            require_one_job(world.size)
            paths = _find(flags.runs, flags.snapshots) if world.rank == 0 else []
        paths = world.broadcast(paths)
        alone = paths == flags.runs[:1]
        with world.sharing_errors():
            if not alone and (flags.video or flags.csv):
                raise InputError("--video and --csv are for one policy. Give one run folder or file.")
            # All are opened before any is played.
            models = [_load(path, flags) for path in paths]
            tasks = [_task(saved, flags) for saved in models]
            flags.csv = flags.csv or models[0].source.folder / "eval_episodes.csv"
            if world.rank == 0 and alone:
                _check_outputs(flags)
        results = [_play(saved, task, flags, world) for saved, task in zip(models, tasks, strict=True)]
    world.close()
    if world.rank == 0:
        (_report_one if alone else _report_many)(results, flags)
    return 0


def _find(paths: list[Path], snapshots: bool) -> list[Path]:
    """Each path that is a folder of runs stands for those."""
    found: list[Path] = []
    for path in paths:
        holds_runs = path.is_dir() and not (path / "run.json").exists()
        runs = (
            [log.parent for log in logs_under(path) if log.with_name("run.json").exists()]
            if holds_runs
            else []
        )
        found += runs or [path]
    if not snapshots:
        return list(dict.fromkeys(found))
    files = {run: sorted(run.glob(f"{SNAPSHOTS}/*.safetensors")) for run in found}
    if lacking := [run for run in files if not files[run]]:
        raise InputError(f"{lacking[0]} has no snapshots. A run keeps them with --snapshot_every.")
    return [file for of_run in files.values() for file in of_run]


def _load(path: Path, flags: argparse.Namespace) -> SavedModel:
    saved = load_model(path, flags.encoder and import_function("encoder", flags.encoder), flags.trust)
    if not flags.trust and flags.env_name is None:
        require_trust(saved.source.folder, saved.source.run, ["env_name"])
    if (count := flags.episodes or saved.config.eval_episodes) > MOST_EPISODES:
        raise InputError(
            f"The run's eval_episodes is {count:,}, and eval plays up to {MOST_EPISODES:,}. Give --episodes."
        )
    return saved


def _play(saved: SavedModel, task: Task, flags: argparse.Namespace, world: World) -> Result:
    # A run in progress may save new weights between one rank's reading and another's.
    saved.model.load_state_dict(world.broadcast(saved.model.state_dict()))
    world.timeout = saved.config.timeout
    deterministic = flags.deterministic or (task.is_mimic and not flags.sample)
    player = Player(saved.model, task, deterministic, flags.max_steps)
    count = flags.episodes or saved.config.eval_episodes
    sets = ["train", "unseen"] if task.has_unseen_levels else ["train"]
    plans = {levels: task.plan(levels, count, flags.seed) for levels in sets}
    with world.sharing_errors():
        # First, because an environment that cannot draw should say so before the long part.
        if world.rank == 0 and flags.video:
            _progress(f"Filming to {flags.video}")
            filmed = plans["train" if flags.video_levels == "train" else task.held_out]
            record_video(player, filmed, flags.video, flags.video_seconds, world.tick)
    if world.rank == 0:
        _warn_of_env_fn(saved.source.run, flags)
        _progress(f"Playing {count * len(sets):,} episodes with {saved.describe()}")
    played = player.play_all([episode for plan in plans.values() for episode in plan], world)
    scores = {levels: Score.of([one for one in played if one.levels == levels], task) for levels in sets}
    return Result(saved, player, flags.seed, played, scores)


def _report_one(results: list[Result], flags: argparse.Namespace) -> None:
    (result,) = results
    try:
        _write_csv(
            [
                CSV_COLUMNS,
                *([e.levels, e.level, e.seed, e.reward, e.length, int(e.finished)] for e in result.episodes),
            ],
            flags.csv,
        )
    finally:  # a full disk must not cost the scores too
        print(json.dumps(as_json(result), indent=2) if flags.json else as_text(result, flags.csv))


def _report_many(results: list[Result], flags: argparse.Namespace) -> None:
    rows = [["step", "return", "95% interval", "levels", "weights"]]
    for result in results:
        score, source = result.held_out, result.saved.source
        step = "?" if source.steps is None else f"{source.steps:,}"
        rows.append(
            [
                step,
                number(score.mean_return),
                f"+/- {score.margin:.2f}",
                result.player.task.held_out,
                str(source.file),
            ]
        )
    groups = [] if flags.snapshots else group_runs([_as_run(result) for result in results])
    comparisons = compare(groups, 1)
    if flags.json:
        report = json.loads(groups_as_json(groups, [], "Eval/EpRewMean", 1, {"improvement": comparisons}))
        print(json.dumps({"runs": list(map(as_json, results)), **report}, indent=2))
    else:
        print(aligned(rows), *([intervals_as_text(groups, 1, comparisons)] if groups else []), sep="\n\n")
    for folder, own in groupby(results, lambda result: result.saved.source.folder) if flags.snapshots else ():
        curve = [[one.saved.source.steps, one.held_out.mean_return, one.held_out.margin] for one in own]
        _write_csv(
            [["Misc/InteractCount", "Eval/EpRewMean", "Eval/EpRewMargin"], *curve], folder / SNAPSHOT_SCORES
        )
        print(f"Wrote {folder / SNAPSHOT_SCORES}", file=sys.stderr)


def _as_run(result: Result) -> Run:
    log, curve = (
        result.saved.source.folder / "progress.csv",
        [result.saved.source.steps or 0, result.held_out.mean_return, math.nan],
    )
    return Run(log, *identify(log, result.player.task.config.env_name), *np.reshape(curve, (3, 1)))


def _read_flags(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="ppg-mpi eval", description="Score a saved policy. Under mpirun it is only faster.")
    add = parser.add_argument
    add(
        "runs",
        metavar="RUN",
        nargs="+",
        type=user_path,
        help="a run folder, a folder of them, a file of weights or a model.jd",
    )
    add(
        "--snapshots",
        action="store_true",
        help=f"score each snapshot, and write the curve to RUN/{SNAPSHOT_SCORES}",
    )
    add("--episodes", metavar="N", help="episodes per set of levels (default: the run's eval_episodes)")
    add("--seed", metavar="N", default=0, help="picks the levels, the starts and the actions (default: 0)")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--deterministic", action="store_true", help="take the likeliest action: the default for mimic")
    choose("--sample", action="store_true", help="sample the actions: the default for other tasks")
    add("--max_steps", metavar="N", default=MAX_STEPS, help=f"cut episodes off here (default: {MAX_STEPS})")
    add("--env_name", metavar="NAME", help="play this instead of the run's own environment")
    add("--env_kwargs", metavar="JSON", help="the environment's options, instead of the run's")
    add("--encoder", metavar="NAME", help="module:function, in place of the run's own custom encoder")
    add("--trust", action="store_true", help=TRUST_HELP)
    add("--distribution_mode", metavar="MODE", help="Procgen's, instead of the run's")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--csv", metavar="FILE", type=user_path, help="one row per episode (default: RUN/eval_episodes.csv)")
    add("--video", metavar="FILE", type=user_path, help="film the first episodes, as .mp4 or .gif")
    add("--video_seconds", metavar="S", default=20, help="the longest that the video gets (default: 20)")
    add("--video_levels", choices=("unseen", "train"), help="film these (default: unseen, if there are any)")
    flags = parser.parse_args(argv)
    flags.episodes = Rule("", at_least=1, at_most=MOST_EPISODES).read(
        "--episodes", flags.episodes, int | None
    )
    flags.seed = Rule("", at_least=0).read("--seed", flags.seed, int)
    flags.max_steps = Rule("", at_least=1).read("--max_steps", flags.max_steps, int)
    flags.video_seconds = Rule("", above=0, at_most=86400).read("--video_seconds", flags.video_seconds, float)
    if flags.video:
        check_video_file(flags.video)
    return flags


def _task(saved: SavedModel, flags: argparse.Namespace) -> Task:
    changes = {name: getattr(flags, name) for name in ("env_name", "env_kwargs", "distribution_mode")}
    if flags.env_kwargs and saved.config.env_name == mimic.NAME and flags.env_name in (None, mimic.NAME):
        # Naming a moved file must not reset the physics.
        changes["env_kwargs"] = (saved.config.env_kwargs or {}) | (
            Rule("").read("--env_kwargs", flags.env_kwargs, dict[str, Any])
        )
    config = replace(saved.config, **{name: value for name, value in changes.items() if value is not None})
    if flags.env_name is None and not saved.source.run.starts:
        raise InputError(f"{saved.source.file} does not say which game it plays. Give --env_name.")
    if flags.env_name is None and saved.source.run.needs_env_fn:
        raise InputError(
            "This run made its environments with env_fn. Put that function in a module and give "
            "--env_name module:function, or play the policy in Python with load_policy."
        )
    task = Task(config)
    with closing(task.make(task.plan("train", 1, seed=0)[0])) as envs:
        played, trained = (
            _spaces(envs.observation_spec, envs.action_spec),
            _spaces(saved.source.observation, saved.source.action),
        )
        if played != trained:
            raise InputError(
                f"{config.env_name} has {played}, but the policy trained with {trained}. "
                "Give --env_name an environment like the one that it trained on."
            )
    return task


def _warn_of_env_fn(run: SavedRun, flags: argparse.Namespace) -> None:
    if run.made_with_env_fn and flags.env_name is None:
        print(
            f"warning: The run trained with env_fn, but this plays plain {run.config.env_name}. "
            "--env_name module:function names another environment.",
            file=sys.stderr,
        )


def _spaces(obs: ObservationSpec, action: ActionSpec) -> str:
    return f"{obs.dtype} observations {list(obs.shape)} and {action.kind} actions {list(action.sizes)}"


def _check_outputs(flags: argparse.Namespace) -> None:
    for flag, path in ("--csv", flags.csv), ("--video", flags.video):
        if path is None:
            continue
        target = path if os.path.exists(path) else path.parent
        if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(target, os.W_OK):
            raise InputError(f"Cannot write {path}. Give {flag} a file in an existing, writable folder.")
    if flags.csv.is_file():
        with flags.csv.open("rb") as file:
            if file.readline(100).strip() not in (b"", ",".join(CSV_COLUMNS).encode()):
                raise InputError(f"{flags.csv} is not from an earlier evaluation. Give --csv another name.")


def _progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)


def _write_csv(rows: list[list[Any]], path: Path) -> None:
    try:
        with path.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --csv another place.") from None
