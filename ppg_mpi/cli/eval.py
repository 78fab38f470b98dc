"""`ppg-mpi eval RUN...`: score saved policies, on training and unseen levels where the task has them."""

import argparse
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppg_mpi.cli.eval_flags import MOST_EPISODES, check_outputs, read_flags
from ppg_mpi.cli.eval_reports import report_many, report_one, results_folder
from ppg_mpi.config import DEFAULTS
from ppg_mpi.config.functions import import_function
from ppg_mpi.envs.mimic import options as mimic
from ppg_mpi.envs.task import Task
from ppg_mpi.errors import InputError
from ppg_mpi.evaluation.episodes import (
    Episode,
    Player,
    held_out_levels,
    plan_episodes,
)
from ppg_mpi.evaluation.report import Result
from ppg_mpi.evaluation.score import Score
from ppg_mpi.evaluation.stored_task import task_to_play
from ppg_mpi.evaluation.video import record_video
from ppg_mpi.parallel.failure import end_job_on_failure
from ppg_mpi.parallel.launcher import require_one_job
from ppg_mpi.parallel.world import World
from ppg_mpi.plots.groups import (
    logs_under,
)
from ppg_mpi.runs.printing import print_note
from ppg_mpi.runs.sources import SavedModel, load_model, read_source
from ppg_mpi.runs.weights import SNAPSHOTS
from ppg_mpi.sweeps.sweep import OUTPUT


def main(argv: list[str]) -> int:
    """Run `ppg-mpi eval` with these flags, and return the exit status."""
    flags = read_flags(argv)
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
                flags.csv = flags.csv or results_folder(models[0].source, *tasks[0]) / "eval_episodes.csv"
                check_outputs(flags)
        # Send stdout to stderr while evaluating, since simulators' start-up text would
        # corrupt the JSON result.
        with redirect_stdout(sys.stderr):
            results = [_play(saved, *task, flags, world) for saved, task in zip(models, tasks, strict=True)]
    world.close()
    if world.rank == 0 and alone:
        report_one(results[0], flags)
    elif world.rank == 0:
        report_many(results, left_out, flags)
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


def _progress(message: str) -> None:
    print_note(f"{message} ...")
