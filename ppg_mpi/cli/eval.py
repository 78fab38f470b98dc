"""`ppg-mpi eval RUN...`: score saved policies, on training and unseen levels where the task has them."""

import argparse
import csv
import hashlib
import json
import math
import os
import re
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ppg_mpi.cli.flags import TRUST_HELP, Parser, user_path
from ppg_mpi.config import DEFAULTS, read_settings
from ppg_mpi.config.functions import import_function
from ppg_mpi.config.values import read_value
from ppg_mpi.envs.mimic import options as mimic
from ppg_mpi.envs.task import Task
from ppg_mpi.errors import InputError
from ppg_mpi.evaluation.episodes import (
    DEFAULT_SEED,
    MAX_STEPS,
    Episode,
    Player,
    held_out_levels,
    plan_episodes,
)
from ppg_mpi.evaluation.report import Result, as_json, as_text
from ppg_mpi.evaluation.score import Score
from ppg_mpi.evaluation.stored_task import task_to_play
from ppg_mpi.evaluation.video import check_video_file, record_video
from ppg_mpi.parallel.failure import end_job_on_failure
from ppg_mpi.parallel.launcher import require_one_job
from ppg_mpi.parallel.world import World
from ppg_mpi.plots.groups import (
    SNAPSHOT_SCORES,
    Panel,
    Run,
    group_runs,
    logs_under,
    panel_of,
    split_off_repeats,
)
from ppg_mpi.plots.scores import compare
from ppg_mpi.plots.table import aligned, intervals_as_text, number
from ppg_mpi.plots.table import as_json as groups_as_json
from ppg_mpi.runs.demonstrations import write_demonstrations
from ppg_mpi.runs.printing import print_note, print_result
from ppg_mpi.runs.sources import SavedModel, Source, load_model, read_source
from ppg_mpi.runs.weights import BEST_FILE, SNAPSHOTS
from ppg_mpi.sweeps.sweep import OUTPUT

MOST_EPISODES = 10**6
# OTHER_TASKS is the subfolder of a run that holds its scores on tasks that it did not train on.
OTHER_TASKS = "other_tasks"
CSV_COLUMNS = ["levels", "level", "seed", "return", "length", "finished"]


def main(argv: list[str]) -> int:
    """Run `ppg-mpi eval` with these flags, and return the exit status."""
    flags = _read_flags(argv)
    world = World(timeout=DEFAULTS["timeout"])
    with end_job_on_failure(world):
        with world.sharing_errors():
            require_one_job(world.size)
            paths, left_out = _find(flags.runs, flags.snapshots) if world.rank == 0 else ([], [])
        paths, left_out = world.broadcast((paths, left_out))
        alone = paths == flags.runs[:1] and not left_out
        with world.sharing_errors():
            if not alone and (flags.video or flags.csv or flags.record):
                raise InputError(
                    "--record, --video and --csv are for one policy. Give one run folder or file."
                )
            if not alone and flags.motion_out:
                raise InputError("--motion_out is for one policy. Give one run folder or file.")
            # Load every model and task first, so that bad input is reported before any slow evaluation.
            models = [_load(path, flags) for path in paths]
            tasks = [task_to_play(saved.source, flags.task, flags.trust) for saved in models]
            if flags.video_levels == "unseen" and not tasks[0][0].has_unseen_levels:
                raise InputError("This run has no unseen levels to record. Leave out --video_levels.")
            if flags.motion_out and tasks[0][0].name != mimic.NAME:
                raise InputError(
                    f"--motion_out is for characters and robots, and the task is {tasks[0][0].name}."
                )
            if world.rank == 0 and alone:
                flags.csv = flags.csv or _results_folder(models[0].source, *tasks[0]) / "eval_episodes.csv"
                _check_outputs(flags)
        # Send stdout to stderr while evaluating, since simulators' start-up text would
        # corrupt the JSON result.
        with redirect_stdout(sys.stderr):
            results = [_play(saved, *task, flags, world) for saved, task in zip(models, tasks, strict=True)]
    world.close()
    if world.rank == 0 and alone:
        _report_one(results[0], flags)
    elif world.rank == 0:
        _report_many(results, left_out, flags)
    return 0


def _find(paths: list[Path], snapshots: bool) -> tuple[list[Path], list[str]]:
    """Return the distinct policies to evaluate, and a note on each run that has no weights.

    A folder that is not itself a run is replaced by the runs inside it.
    """
    found: list[Path] = []
    for path in paths:
        runs = []
        if path.is_dir() and not (path / "run.json").exists():
            runs = [log.parent for log in logs_under(path) if log.with_name("run.json").exists()]
            # Find runs by their output file too, since a sweep's run that failed at
            # start-up has no other file.
            runs += sorted(log.parent for log in path.glob(f"*/{OUTPUT}"))
        found += runs or [path]
    distinct = list({os.path.realpath(path): path for path in reversed(found)}.values())
    files: dict[str, Path] = {}
    left_out = []
    for path in sorted(distinct, key=found.index):
        try:
            own = sorted(path.glob(f"{SNAPSHOTS}/*.safetensors")) if snapshots else [path]
            if not own:
                raise InputError(f"{path} has no snapshots. A run keeps them with --snapshot_every.")
            for one in own:
                files.setdefault(os.path.realpath(read_source(one).file), one)
        except InputError as error:
            if len(distinct) == 1 or not ((path / "run.json").exists() or (path / OUTPUT).exists()):
                raise
            left_out.append(f"Left out {path}: {error}")
    if not files:
        raise InputError(
            "\n".join(["No run has weights to evaluate. Give a run that has saved some.", *left_out])
        )
    return list(files.values()), left_out


def _load(path: Path, flags: argparse.Namespace) -> SavedModel:
    saved = load_model(path, flags.encoder and import_function("encoder", flags.encoder), flags.trust)
    if (count := flags.episodes or saved.config.eval_episodes) > MOST_EPISODES:
        raise InputError(
            f"The run's eval_episodes is {count:,}, and eval runs up to {MOST_EPISODES:,}. Give --episodes."
        )
    return saved


def _play(
    saved: SavedModel, task: Task, changes: list[str], flags: argparse.Namespace, world: World
) -> Result:
    # Use rank 0's weights on all ranks, since a live run may save new ones while the ranks are reading.
    saved.model.load_state_dict(world.broadcast(saved.model.state_dict()))
    world.timeout = saved.config.timeout
    deterministic = flags.deterministic or (task.scoring.deterministic and not flags.sample)
    player = Player.of(saved.model, task, saved.config, world.broadcast(saved.source.wrappers))
    player = replace(
        player, deterministic=deterministic, max_steps=flags.max_steps, records=bool(flags.record)
    )
    count = flags.episodes or saved.config.eval_episodes
    sets = ["train", "unseen"] if task.has_unseen_levels else ["train"]
    plans = {levels: plan_episodes(task, levels, count, flags.seed) for levels in sets}
    with world.sharing_errors():
        # Record the video first, so that an environment that cannot render fails before the long evaluation.
        if world.rank == 0 and flags.video:
            _progress(f"Recording a video to {flags.video}")
            filmed = plans["train" if flags.video_levels == "train" else held_out_levels(task)]
            record_video(player, filmed, flags.video, flags.video_seconds, world.heartbeat)
        if world.rank == 0 and flags.motion_out:
            _write_motion(player, plans["train"][0], flags.motion_out, world)
    if world.rank == 0:
        _progress(f"Playing {sum(map(len, plans.values())):,} episodes with {saved.describe()}")
    played = player.play_all([episode for plan in plans.values() for episode in plan], world)
    scores = {
        levels: Score.of([one for one in played if one.levels == levels], task, player.log_info)
        for levels in sets
    }
    return Result(saved, player, flags.seed, played, scores, changes)


def _write_motion(player: Player, episode: Episode, path: Path, world: World) -> None:
    from ppg_mpi.motion.writing import motion_text

    poses = []
    clips = []

    def note(envs: Any) -> None:
        poses.append(envs.poses()[0])
        clips.append(envs.clip)

    player.play([episode], world.heartbeat, note)
    try:
        path.write_text(motion_text(path, np.array(poses), clips[0].character, 1 / clips[0].control_hz))
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Give --motion_out a writable path."
        ) from None
    print_note(f"Wrote the first episode's {len(poses):,} frames to {path}")


def _results_folder(source: Source, task: Task, changes: list[str]) -> Path:
    """Return the folder for the results: the run folder, or a subfolder if the task was changed.

    The subfolder keeps scores on another task from being mistaken for scores on the run's own.
    """
    if not changes:
        return source.folder
    identity = task.identity()
    facts = json.dumps([identity.maker, identity.by_contents()], sort_keys=True)
    name = re.sub(r"[^\w-]+", "-", " ".join(task.procgen or [task.name]))[:100]
    folder = source.folder / OTHER_TASKS / f"{name}-{hashlib.sha256(facts.encode()).hexdigest()[:8]}"
    # A failure to make the folder is reported later, when the result file is written.
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _report_one(result: Result, flags: argparse.Namespace) -> None:
    rows: list[list[Any]] = [[*CSV_COLUMNS, "task"]]
    rows += [
        [e.levels, e.level, e.seed, e.reward, e.length, int(e.finished), e.task] for e in result.episodes
    ]
    try:
        _write_csv(rows if result.player.task.parts else [row[:-1] for row in rows], flags.csv)
    finally:  # Print the scores even if the CSV cannot be written, for example on a full disk.
        print_result(json.dumps(as_json(result), indent=2) if flags.json else as_text(result, flags.csv))
    # --record keeps only episodes of training levels, so that a policy cloned from them has seen no others.
    if flags.record:
        episodes = [one for played in result.episodes if played.levels == "train" for one in played.recorded]
        write_demonstrations(flags.record, episodes)
        print_note(f"Wrote {len(episodes):,} episodes to {flags.record}")


def _report_many(results: list[Result], notes: list[str], flags: argparse.Namespace) -> None:
    rows = [["step", "return", "95% interval", "levels", "weights"]]
    for result in results:
        score = result.held_out
        source = result.saved.source
        step = "?" if source.steps is None else f"{source.steps:,}"
        rows.append(
            [
                step,
                number(score.mean_return),
                f"+/- {score.margin:.2f}",
                held_out_levels(result.player.task),
                str(source.file),
            ]
        )
    seeds, uncounted = ([], []) if flags.snapshots else _as_seeds(results)
    groups = group_runs(seeds)
    notes = notes + uncounted
    others = dict.fromkeys(
        (one.saved.source.folder, ", ".join(one.changes)) for one in results if one.changes
    )
    notes += [f"This is not the task that {folder} trained on: {changes}." for folder, changes in others]
    comparisons = compare(groups, 1)
    if flags.json:
        report = json.loads(groups_as_json(groups, [], "Eval/EpRewMean", 1, {"improvement": comparisons}))
        print_result(json.dumps({"runs": list(map(as_json, results)), **report, "notes": notes}, indent=2))
    else:
        intervals = [intervals_as_text(groups, 1, comparisons)] if groups else []
        print_result("\n\n".join([aligned(rows), *intervals]))
    for note in notes:
        print_note(note)
    if flags.snapshots:
        _write_curves(results)


def _write_curves(results: list[Result]) -> None:
    def folder_of(result: Result) -> Path:
        return _results_folder(result.saved.source, result.player.task, result.changes)

    for folder, own in groupby(results, folder_of):
        curve = [[one.saved.source.steps, one.held_out.mean_return, one.held_out.margin] for one in own]
        _write_csv(
            [["Misc/InteractCount", "Eval/EpRewMean", "Eval/EpRewMargin"], *curve], folder / SNAPSHOT_SCORES
        )
        print_note(f"Wrote {folder / SNAPSHOT_SCORES}")


def _as_seeds(results: list[Result]) -> tuple[list[Run], list[str]]:
    """Return the results that count as seeds in the statistics, and a note on each one that does not."""
    ends = [_end_of(result.saved.source) for result in results]
    runs = []
    notes = []
    for result, end in zip(results, ends, strict=True):
        source = result.saved.source
        config = result.saved.config
        # An unfinished run counts as a seed unless a run with the same `interacts_total` got further, because
        # a user's own Trainer loop may never reach that total.
        alike = [one.steps or 0 for one in ends if one.run.config.interacts_total == config.interacts_total]
        if not end.finished and end.steps is not None and end.steps < max(1, *alike):
            notes.append(f"Not counted as a seed: {source.file}, which is unfinished at step {end.steps:,}.")
            continue
        curve = np.reshape([source.steps or 0, result.held_out.mean_return, math.nan], (3, 1))
        if source.is_openais:
            runs.append(
                Run(
                    source.file,
                    Panel(*result.player.task.procgen or (result.player.task.name, "")),
                    None,
                    None,
                    *curve,
                )
            )
        else:
            runs.append(
                Run(
                    source.file,
                    _panel_of(result),
                    vars(config),
                    source.run.task,
                    *curve,
                )
            )
    runs, repeats = split_off_repeats(runs)
    return runs, notes + [
        f"Not counted as a seed: {run.log}, which repeats a run that is already counted." for run in repeats
    ]


def _panel_of(result: Result) -> Panel:
    """Return a panel that names the evaluated task, and also the training task if the two differ."""
    own = panel_of(result.saved.source.run.task)
    if not result.changes:
        return own
    played = panel_of(result.player.task.identity())
    return Panel(f"{own} with other options" if played == own else f"{played} after training on {own}", "")


def _end_of(source: Source) -> Source:
    """Return the weights that show how far the run got.

    best.safetensors may come from any step, so for that file the run's newest weights are used.
    """
    if source.file.name == BEST_FILE:
        with suppress(InputError):
            return read_source(source.folder)
        return source._replace(finished=True)
    return source


def _read_flags(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="ppg-mpi eval",
        description="Evaluate saved policies. Under mpirun, the results are the same and come sooner.",
    )
    add = parser.add_argument
    add(
        "runs",
        metavar="RUN",
        nargs="+",
        type=user_path,
        help="a run folder, a folder of runs, a weight file, or OpenAI's model.jd",
    )
    add(
        "--snapshots",
        action="store_true",
        help=f"score each snapshot, and write the curve to RUN/{SNAPSHOT_SCORES}",
    )
    add(
        "--episodes",
        metavar="N",
        help="episodes per task and set of levels (default: the run's eval_episodes)",
    )
    add("--seed", metavar="N", default=DEFAULT_SEED, help=f"seed for the episodes (default: {DEFAULT_SEED})")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--deterministic", action="store_true", help="take the most likely action instead of sampling")
    choose("--sample", action="store_true", help="sample the actions, as most tasks do by default")
    add(
        "--max_steps", metavar="N", default=MAX_STEPS, help=f"step limit of an episode (default: {MAX_STEPS})"
    )
    add("--env_name", metavar="NAME", help="evaluate on this environment instead of the run's own")
    add(
        "--vec_env_fn",
        metavar="NAME",
        help="evaluate on the batched simulator that this module:function creates",
    )
    add(
        "--env_kwargs",
        metavar="JSON",
        help="environment options that override the run's, key by key; none drops the run's options",
    )
    add("--encoder", metavar="NAME", help="module:function, in place of the run's own custom encoder")
    add("--trust", action="store_true", help=TRUST_HELP)
    add("--distribution_mode", metavar="MODE", help="Procgen's difficulty, instead of the run's")
    add("--json", action="store_true", help="print JSON instead of a table")
    add(
        "--csv",
        metavar="FILE",
        type=user_path,
        help="write one row per episode to this file (default: RUN/eval_episodes.csv)",
    )
    add("--record", metavar="FILE", type=user_path, help="save the episodes as .npz, for --demonstrations")
    add(
        "--video",
        metavar="FILE",
        type=user_path,
        help="record a video of the first episodes, as .mp4 or .gif",
    )
    add("--video_seconds", metavar="S", default=20, help="maximum length of the video (default: 20)")
    add(
        "--video_levels",
        choices=("unseen", "train"),
        help="the levels in the video (default: unseen, if there are any)",
    )
    add(
        "--motion_out",
        metavar="FILE",
        type=user_path,
        help="save a character's motion in the first episode, as .csv or .bvh",
    )
    flags = parser.parse_args(argv)
    flags.episodes = read_value("--episodes", flags.episodes, int | None, ge=1, le=MOST_EPISODES)
    flags.seed = read_value("--seed", flags.seed, int, ge=0)
    flags.max_steps = read_value("--max_steps", flags.max_steps, int, ge=1)
    flags.video_seconds = read_value("--video_seconds", flags.video_seconds, float, gt=0, le=86400)
    names = ("env_name", "vec_env_fn", "env_kwargs", "distribution_mode")
    flags.task = read_settings({name: value for name in names if (value := getattr(flags, name)) is not None})
    if flags.record and flags.record.suffix.lower() != ".npz":
        raise InputError(f"--record needs a name that ends in .npz, not {flags.record.name!r}.")
    if flags.video_levels and not flags.video:
        raise InputError("--video_levels is for --video. Give --video too, or leave --video_levels out.")
    if flags.motion_out and flags.motion_out.suffix.lower() not in (".csv", ".bvh"):
        raise InputError(f"--motion_out writes .csv or .bvh. End {flags.motion_out} in one of those.")
    # Never overwrite the --motion_out file, since it could be the motion clip that the run imitates.
    if flags.motion_out and os.path.lexists(flags.motion_out):
        raise InputError(f"{flags.motion_out} exists already. Delete it, or give --motion_out another name.")
    if flags.video:
        check_video_file(flags.video)
    return flags


def _check_outputs(flags: argparse.Namespace) -> None:
    outputs = {"--csv": flags.csv, "--video": flags.video, "--record": flags.record}
    outputs["--motion_out"] = flags.motion_out
    for flag, path in outputs.items():
        if path is None:
            continue
        target = path if os.path.exists(path) else path.parent
        if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(target, os.W_OK):
            raise InputError(f"Cannot write {path}. Give {flag} a file in an existing, writable folder.")
    if flags.csv.is_file():
        with flags.csv.open("rb") as file:
            if file.readline(100).strip().removesuffix(b",task") not in (b"", ",".join(CSV_COLUMNS).encode()):
                raise InputError(f"{flags.csv} is not from an earlier evaluation. Give --csv another name.")


def _progress(message: str) -> None:
    print_note(f"{message} ...")


def _write_csv(rows: list[list[Any]], path: Path) -> None:
    try:
        with path.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Check that its folder is writable."
        ) from None
