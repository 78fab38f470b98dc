"""Reads and checks the flags of `ppg-mpi eval`."""

import argparse
import os

from ppg_mpi.cli.eval_reports import CSV_COLUMNS
from ppg_mpi.cli.flags import TRUST_HELP, Parser, user_path
from ppg_mpi.config import read_settings
from ppg_mpi.config.values import read_value
from ppg_mpi.errors import InputError
from ppg_mpi.evaluation.episodes import (
    DEFAULT_SEED,
    MAX_STEPS,
)
from ppg_mpi.evaluation.video import check_video_file
from ppg_mpi.plots.groups import (
    SNAPSHOT_SCORES,
)

MOST_EPISODES = 10**6


def read_flags(argv: list[str]) -> argparse.Namespace:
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


def check_outputs(flags: argparse.Namespace) -> None:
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
