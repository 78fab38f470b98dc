"""`ppg-mpi eval RUN`: score a saved policy, on training and unseen levels where the task has them."""

import argparse
import csv
import json
import math
import os
import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ppg_mpi.cli.flags import TRUST_HELP, Parser
from ppg_mpi.config import DEFAULTS
from ppg_mpi.config.functions import import_function
from ppg_mpi.config.values import Rule
from ppg_mpi.envs import VecEnv
from ppg_mpi.errors import InputError
from ppg_mpi.evaluation.episodes import MAX_STEPS, Episode, Player, Score, Task
from ppg_mpi.evaluation.video import check_video_file, record_video
from ppg_mpi.parallel.failure import end_job_on_failure
from ppg_mpi.parallel.launcher import require_one_job
from ppg_mpi.parallel.world import World
from ppg_mpi.runs.folder import SavedRun
from ppg_mpi.runs.trust import require_trust
from ppg_mpi.runs.weights import SavedModel, load_model

MOST_EPISODES = 10**6
CSV_COLUMNS = ["levels", "level", "seed", "return", "length", "finished"]


def main(argv: list[str]) -> int:
    flags = _read_flags(argv)
    world = World(timeout=DEFAULTS["timeout"])
    with end_job_on_failure(world):
        with world.sharing_errors():
            require_one_job(world.size)
            encoder = flags.encoder and import_function("encoder", flags.encoder)
            saved = load_model(flags.run, encoder, flags.trust)
            if not flags.trust and flags.env_name is None:
                require_trust(flags.run, saved.run, ["env_name"])
            task = _task(saved, flags)
            if world.rank == 0:
                _check_outputs(flags)
                _warn_of_env_fn(saved.run, flags)
        # A run in progress may save new weights between one rank's reading and another's.
        saved.model.load_state_dict(world.broadcast(saved.model.state_dict()))
        world.timeout = saved.config.timeout
        player = Player(saved.model, task, flags.deterministic, flags.max_steps)
        count = flags.episodes or saved.config.eval_episodes
        if count > MOST_EPISODES:
            raise InputError(
                f"The run's eval_episodes is {count:,}, and eval plays up to {MOST_EPISODES:,}. Give "
                "--episodes."
            )
        sets = ["train", "unseen"] if task.has_unseen_levels else ["train"]
        plans = {levels: task.plan(levels, count, flags.seed) for levels in sets}
        with world.sharing_errors():
            # First, because an environment that cannot draw should say so before the long part.
            if world.rank == 0 and flags.video:
                _progress(f"Filming to {flags.video}")
                filmed = plans["train" if flags.video_levels == "train" else task.held_out]
                record_video(player, filmed, flags.video, flags.video_seconds, world.tick)
        if world.rank == 0:
            _progress(f"Episodes to play: {count * len(sets):,}")
        played = player.play_all([episode for plan in plans.values() for episode in plan], world)
    world.close()

    if world.rank == 0:
        scores = {levels: Score.of([one for one in played if one.levels == levels], task) for levels in sets}
        try:
            _write_csv(played, flags.csv)
        finally:  # a full disk must not cost the scores too
            print((_as_json if flags.json else _as_text)(player, scores, flags))
    return 0


def _read_flags(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="ppg-mpi eval", description="Score a saved policy. Under mpirun it is only faster.")
    add = parser.add_argument
    add("run", metavar="RUN", type=_path, help="a run folder")
    add("--episodes", metavar="N", help="episodes per set of levels (default: the run's eval_episodes)")
    add("--seed", metavar="N", default=0, help="picks the levels, the starts and the actions (default: 0)")
    add("--deterministic", action="store_true", help="take the likeliest action instead of sampling one")
    add("--max_steps", metavar="N", default=MAX_STEPS, help=f"cut episodes off here (default: {MAX_STEPS})")
    add("--env_name", metavar="NAME", help="play this instead of the run's own environment")
    add("--env_kwargs", metavar="JSON", help="the environment's options, instead of the run's")
    add("--encoder", metavar="NAME", help="module:function, in place of the run's own custom encoder")
    add("--trust", action="store_true", help=TRUST_HELP)
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--csv", metavar="FILE", type=_path, help="one row per episode (default: RUN/eval_episodes.csv)")
    add("--video", metavar="FILE", type=_path, help="film the first episodes, as .mp4 or .gif")
    add("--video_seconds", metavar="S", default=20, help="the longest that the video gets (default: 20)")
    add("--video_levels", choices=("unseen", "train"), help="film these (default: unseen, if there are any)")
    flags = parser.parse_args(argv)
    flags.episodes = Rule("", at_least=1, at_most=MOST_EPISODES).read(
        "--episodes", flags.episodes, int | None
    )
    flags.seed = Rule("", at_least=0).read("--seed", flags.seed, int)
    flags.max_steps = Rule("", at_least=1).read("--max_steps", flags.max_steps, int)
    flags.video_seconds = Rule("", above=0, at_most=86400).read("--video_seconds", flags.video_seconds, float)
    flags.csv = flags.csv or flags.run / "eval_episodes.csv"
    if flags.video:
        check_video_file(flags.video)
    return flags


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _task(saved: SavedModel, flags: argparse.Namespace) -> Task:
    config = saved.config if flags.env_name is None else replace(saved.config, env_name=flags.env_name)
    if flags.env_kwargs is not None:
        config = replace(config, env_kwargs=flags.env_kwargs)
    if flags.env_name is None and saved.run.needs_env_fn:
        raise InputError(
            "This run made its environments with env_fn. Put that function in a module and give "
            "--env_name module:function, or play the policy in Python with load_policy."
        )
    task = Task(config)
    with closing(task.make(task.plan("train", 1, seed=0)[0])) as envs:
        if _spaces(envs) != _spaces(saved):
            raise InputError(
                f"{config.env_name} has {_spaces(envs)}, but the policy trained with {_spaces(saved)}. "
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


def _spaces(owner: VecEnv | SavedModel) -> str:
    obs, action = owner.observation_spec, owner.action_spec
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


def _write_csv(played: list[Episode], path: Path) -> None:
    try:
        with path.open("w", newline="") as file:
            rows = [[e.levels, e.level, e.seed, e.reward, e.length, int(e.finished)] for e in played]
            csv.writer(file, lineterminator="\n").writerows([CSV_COLUMNS, *rows])
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --csv another place.") from None


def _gap(train: Score, unseen: Score) -> dict[str, float]:
    """How much better the policy does where it trained."""
    return {
        "mean_return": train.mean_return - unseen.mean_return,
        "margin": math.hypot(train.margin, unseen.margin),
        "normalized_score": train.normalized_score - unseen.normalized_score,
    }


def _as_json(player: Player, scores: dict[str, Score], flags: argparse.Namespace) -> str:
    def without_nan(numbers: dict[str, Any]) -> dict[str, Any]:
        return {
            name: without_nan(value) if isinstance(value, dict) else None if math.isnan(value) else value
            for name, value in numbers.items()
        }

    unseen = scores.get("unseen")
    report = {
        "env_name": player.task.config.env_name,
        "deterministic": player.deterministic,
        "seed": flags.seed,
        "train": without_nan(asdict(scores["train"])),
        "unseen": unseen and without_nan(asdict(unseen)),
        "gap": unseen and without_nan(_gap(scores["train"], unseen)),
        "notes": _notes(player, scores),
    }
    return json.dumps(report, indent=2)


def _as_text(player: Player, scores: dict[str, Score], flags: argparse.Namespace) -> str:
    task = player.task
    titles = {"train": "training levels" if task.procgen else "", "unseen": "unseen levels"}
    columns = {
        titles[levels]: asdict(score) | {f"info {name}": mean for name, mean in score.info.items()}
        for levels, score in scores.items()
    }
    if "unseen" in scores:
        columns["gap"] = _gap(scores["train"], scores["unseen"])
    rows = {"": list(columns)}
    for label, name, form in (
        ("episodes", "episodes", "{:,}"),
        ("mean return", "mean_return", "{:.2f}"),
        ("95% interval", "margin", "+/- {:.2f}"),
        ("normalised score", "normalized_score", "{:.3f}"),
        ("mean length", "mean_length", "{:.1f}"),
        *((f"info {name}", f"info {name}", "{:.3f}") for name in scores["train"].info),
    ):
        values = [column.get(name, math.nan) for column in columns.values()]
        rows[label] = ["" if math.isnan(value) else form.format(value) for value in values]
    table = [
        f"{label:<16}{''.join(f'{cell:>18}' for cell in cells)}".rstrip()
        for label, cells in rows.items()
        if any(cells)
    ]
    name = " ".join(task.procgen or [task.config.env_name])
    heading = f"{name}, {'likeliest' if player.deterministic else 'sampled'} actions"
    return "\n".join([heading, *table, *_notes(player, scores), f"Each episode's result: {flags.csv}"])


def _notes(player: Player, scores: dict[str, Score]) -> list[str]:
    notes, task = [], player.task
    if task.procgen and task.procgen[1] == "exploration":
        notes.append("The exploration mode has one fixed level, so there are no unseen ones.")
    elif task.procgen and not task.has_unseen_levels:
        notes.append("This run trained on all levels, so none is unseen. Train with --num_levels for a gap.")
    if cut_off := sum(score.cut_off for score in scores.values()):
        notes.append(
            f"{cut_off:,} of the episodes had not ended after {player.max_steps:,} steps, and count with "
            "their return so far. --max_steps sets that limit."
        )
    return notes
