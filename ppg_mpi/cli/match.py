"""`ppg-mpi match A B ...`: play runs, snapshots and a random player against each other, on both sides."""

import argparse
import json
import sys
from contextlib import closing, redirect_stdout
from typing import Any

from ppg_mpi.cli.flags import TRUST_HELP, Parser, user_path
from ppg_mpi.config import DEFAULTS, Config, read_settings
from ppg_mpi.config.functions import import_function
from ppg_mpi.config.values import read_value
from ppg_mpi.data.matches import RANDOM, Contestant
from ppg_mpi.envs.seats import seat_names
from ppg_mpi.envs.task import Task
from ppg_mpi.errors import InputError, exit_is_failure
from ppg_mpi.evaluation.episodes import DEFAULT_SEED, MAX_STEPS
from ppg_mpi.evaluation.stored_task import task_to_play
from ppg_mpi.evaluation.tournament import Tournament, standings
from ppg_mpi.parallel.failure import end_job_on_failure
from ppg_mpi.parallel.launcher import require_one_job
from ppg_mpi.parallel.world import World
from ppg_mpi.plots.table import aligned
from ppg_mpi.runs.printing import print_note, print_result
from ppg_mpi.runs.sources import SavedModel, load_model
from ppg_mpi.runs.weights import SNAPSHOTS

RANDOM_NAME = "random"
DEFAULT_GAMES = 200
MOST_GAMES = 10**6


def main(argv: list[str]) -> int:
    """Run `ppg-mpi match` with these flags, and return the exit status."""
    flags = _read_flags(argv)
    world = World(timeout=DEFAULTS["timeout"])
    # Send stdout to stderr during the match, since anything that a game prints would corrupt the JSON result.
    with end_job_on_failure(world), redirect_stdout(sys.stderr):
        with world.sharing_errors():
            require_one_job(world.size)
            names = _entrants(flags) if world.rank == 0 else []
        names = world.broadcast(names)
        with world.sharing_errors():
            encoder = flags.encoder and import_function("encoder", flags.encoder)
            saved = {
                name: load_model(user_path(name), encoder, flags.trust)
                for name in names
                if name != RANDOM_NAME
            }
            task = _common_game(list(saved.values()), flags)
        # Use rank 0's weights on all ranks, since a live run may save new ones while the ranks are reading.
        for one in saved.values():
            one.model.load_state_dict(world.broadcast(one.model.state_dict()))
        players = [
            Contestant(saved[name].model, flags.deterministic) if name in saved else RANDOM for name in names
        ]
        wrappers = world.broadcast(next((one.source.wrappers for one in saved.values()), None))
        if world.rank == 0:
            print_note(f"Playing {flags.episodes * len(names) * (len(names) - 1) // 2:,} games ...")
        games = Tournament(task, players, wrappers, flags.episodes, flags.seed, flags.max_steps).play(world)
    world.close()
    if world.rank == 0:
        anchor = names.index(RANDOM_NAME) if RANDOM_NAME in names else 0
        report = {"env_name": task.name, "deterministic": flags.deterministic, "seed": flags.seed}
        report |= standings(names, games, anchor)
        report["notes"] = _notes(report, names[anchor], bool(wrappers), flags)
        print_result(json.dumps(report, indent=2) if flags.json else _as_text(report))
    return 0


def _entrants(flags: argparse.Namespace) -> list[str]:
    names = []
    for name in flags.players:
        if not flags.snapshots or name == RANDOM_NAME or not user_path(name).is_dir():
            names.append(name)
        elif files := sorted(user_path(name).glob(f"{SNAPSHOTS}/*.safetensors")):
            names += map(str, files)
        else:
            raise InputError(f"{name} has no snapshots. A run keeps them with --snapshot_every.")
    if len(names) < 2:
        raise InputError(f"A match needs two players or more. Add another run, or {RANDOM_NAME}.")
    return names


def _common_game(saved: list[SavedModel], flags: argparse.Namespace) -> Task:
    """Return the game to play, after checking that all the policies were trained on that same game."""
    tasks = [task_to_play(one.source, flags.task, flags.trust)[0] for one in saved]
    if not saved:
        if "env_name" not in flags.task:
            raise InputError("All players are random, so no run names the game to play. Give --env_name.")
        tasks = [Task.of(vars(Config(**flags.task)))]
    task = tasks[0]
    for one, other in zip(saved[1:], tasks[1:], strict=True):
        if changes := other.identity().changes_since(task.identity()):
            raise InputError(
                f"{one.source.file} plays another game than {saved[0].source.file}, with a change of "
                f"{', '.join(changes.values())}. Choose one game for all, with --env_name or --env_kwargs."
            )
        if other.with_state != task.with_state:
            raise InputError(
                f"Only one of {saved[0].source.file} and {one.source.file} trained with critic_obs=state, so "
                "their observations differ. Match runs with the same critic_obs."
            )
    seats = 0
    if not task.is_batched:
        with exit_is_failure(), closing(task.make(1, 0)) as envs:
            seats = len(seat_names(envs))
    if seats < 2:
        raise InputError(f"{task.name} is not a game of two or more players. Score its policies with eval.")
    return task


def _notes(report: dict[str, Any], anchor: str, has_wrappers: bool, flags: argparse.Namespace) -> list[str]:
    notes = [f"Ratings are on Elo's scale, where {anchor} has 0."]
    if flags.deterministic:
        notes.append(
            "In a game without chance, two deterministic players repeat the same games, so their intervals "
            "are too narrow."
        )
    if has_wrappers:
        notes.append("The environment's wrappers have the state that they had in the first player's run.")
    if cut_off := sum(pair["cut_off"] for pair in report["pairs"]):
        notes.append(
            f"{cut_off:,} of the games had not ended after {flags.max_steps:,} steps, and count with their "
            "returns so far. --max_steps sets that limit."
        )
    return notes


def _as_text(report: dict[str, Any]) -> str:
    pairs = [["player", "against", "wins", "draws", "losses", "score", "95% interval", "mean return"]]
    for pair in report["pairs"]:
        pairs.append(
            [
                pair["first"],
                pair["second"],
                *(f"{pair[name]:,}" for name in ("wins", "draws", "losses")),
                f"{pair['score']:.3f}",
                "{:.3f} to {:.3f}".format(*pair["score_interval"]),
                f"{pair['mean_return']:.2f} +/- {pair['margin']:.2f}",
            ]
        )
    ranking = [["player", "rating", "95% interval"]]
    for player in sorted(report["players"], key=lambda player: -player["rating"]):
        low, high = map(round, player["rating_interval"])
        ranking.append(
            [player["name"], str(round(player["rating"])), f"{low} to {high}" if low < high else ""]
        )
    heading = f"{report['env_name']}, {'likeliest' if report['deterministic'] else 'sampled'} actions"
    return "\n".join([heading, aligned(pairs), "", aligned(ranking), *report["notes"]])


def _read_flags(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="ppg-mpi match", description="Let policies play each other, with the sides swapped.")
    add = parser.add_argument
    add("players", metavar="PLAYER", nargs="+", help=f"a run folder, a weight file, or {RANDOM_NAME}")
    add(
        "--snapshots",
        action="store_true",
        help="use all of a run's snapshots as players, instead of its latest weights",
    )
    add(
        "--episodes",
        metavar="N",
        default=DEFAULT_GAMES,
        help=f"games for each pair (default: {DEFAULT_GAMES})",
    )
    add("--seed", metavar="N", default=DEFAULT_SEED, help=f"seed for the games (default: {DEFAULT_SEED})")
    add("--deterministic", action="store_true", help="take the most likely action instead of sampling")
    add("--max_steps", metavar="N", default=MAX_STEPS, help=f"step limit of a game (default: {MAX_STEPS})")
    add("--env_name", metavar="NAME", help="play this game instead of the runs' own")
    add(
        "--env_kwargs",
        metavar="JSON",
        help="game options that override the runs', key by key; none drops the runs' options",
    )
    add("--encoder", metavar="NAME", help="module:function, in place of the runs' own custom encoder")
    add("--trust", action="store_true", help=TRUST_HELP)
    add("--json", action="store_true", help="print JSON instead of tables")
    flags = parser.parse_args(argv)
    flags.episodes = read_value("--episodes", flags.episodes, int, ge=2, le=MOST_GAMES)
    if flags.episodes % 2:
        raise InputError(
            f"--episodes must be even, so that both players get each side, not {flags.episodes}."
        )
    flags.seed = read_value("--seed", flags.seed, int, ge=0)
    flags.max_steps = read_value("--max_steps", flags.max_steps, int, ge=1)
    given = {name: getattr(flags, name) for name in ("env_name", "env_kwargs")}
    flags.task = read_settings({name: value for name, value in given.items() if value is not None})
    return flags
