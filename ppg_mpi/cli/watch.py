"""`ppg-mpi watch RUN_OR_SWEEP`: a live view of a run or of a folder of runs. It changes no files."""

import os
import time
from contextlib import suppress
from pathlib import Path

from rich.console import Console, RenderableType
from rich.live import Live

from ppg_mpi.cli.flags import Parser, user_path
from ppg_mpi.config.values import read_value
from ppg_mpi.errors import InputError
from ppg_mpi.plots.samples import MOST_ROWS
from ppg_mpi.watch.overview import glance_at, is_run, runs_under
from ppg_mpi.watch.terminal import run_view, sweep_view

RUNS_IN_A_PIPE = 40


def main(argv: list[str]) -> int:
    """Run `ppg-mpi watch` with these flags, and return the exit status."""
    parser = Parser(prog="ppg-mpi watch", description=__doc__)
    add = parser.add_argument
    add("folder", metavar="RUN_OR_SWEEP", type=user_path, help="a run folder, or a folder of them")
    add(
        "--once",
        action="store_true",
        help="print the view once and exit, as always happens when the output is not a terminal",
    )
    add("--every", metavar="SECONDS", default=2, help="seconds between updates of the view (default: 2)")
    add("--runs", metavar="N", help=f"the most runs in the table (default: a screenful, or {RUNS_IN_A_PIPE})")
    flags = parser.parse_args(argv)
    pause = read_value("--every", flags.every, float, ge=0.1, le=86400)
    most = read_value("--runs", flags.runs, int | None, ge=1)
    console = Console(highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 120
    if flags.once or not console.is_terminal or console.is_dumb_terminal:
        console.print(_view(flags.folder, most or RUNS_IN_A_PIPE, console))
        return 0

    def view() -> RenderableType:
        return _view(flags.folder, most or max(1, console.height - 4), console)

    with suppress(KeyboardInterrupt), Live(view(), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(pause)
            live.update(view(), refresh=True)
    return 0


def _view(folder: Path, most: int, console: Console) -> RenderableType:
    if is_run(folder) and (os.path.exists(folder / "run.json") or not any(runs_under(folder))):
        glance = glance_at(folder, MOST_ROWS)
        if glance.run is None:
            raise InputError(glance.status.detail)
        return run_view(glance, console)
    if not (runs := list(runs_under(folder))):
        problem = f"{folder} holds no run yet" if os.path.isdir(folder) else f"There is no folder {folder}"
        raise InputError(f"{problem}. Give a run folder, or a folder of them.")
    return sweep_view(folder, runs, most, console)
