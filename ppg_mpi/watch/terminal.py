"""What `ppg-mpi watch` shows: one run in detail, or many in a table."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ppg_mpi.errors import InputError
from ppg_mpi.machine.stopwatch import ACTIVITIES
from ppg_mpi.plots.columns import SECONDS, STEPS, VERSUS_SNAPSHOTS
from ppg_mpi.plots.samples import Sample
from ppg_mpi.plots.table import duration
from ppg_mpi.runs.printing import printable
from ppg_mpi.runs.status import ALIVE, DEAD, FAILED, FINISHED, STOPPED
from ppg_mpi.watch.hints import Evidence, find_hints
from ppg_mpi.watch.overview import PRUNED, UNREADABLE, Glance, glance_at, trials_of

STATE_STYLES = {
    ALIVE: "green",
    STOPPED: "yellow",
    FAILED: "red",
    DEAD: "red",
    UNREADABLE: "red",
    FINISHED: "blue",
}
LOSSES = {
    "entropy": "Opt/entropy",
    "approxkl": "Opt/approxkl",
    "policy loss": "Opt/loss_pi",
    "value loss": "Opt/loss_vf",
    "explained variance": "VFStats/EV",
}
BLOCKS = " ▁▂▃▄▅▆▇█"
ASCII_BLOCKS = " ___--=##"
LINES_BESIDE_THE_CURVE = 18
ROWS_FOR_A_TABLE = 50  # The table of runs samples ROWS_FOR_A_TABLE rows of each run's log.


def run_view(glance: Glance, console: Console) -> RenderableType:
    """Return the detailed view of one run: its progress, learning curve, losses and hints."""
    state, detail = glance.status
    heading = Text.assemble(
        (printable(str(glance.folder)), "bold"), "  ", (printable(state), STATE_STYLES.get(state, ""))
    )
    heading.append(f": {printable(detail)}" if detail else "")
    if (run := glance.run) is None or not len(log := run.log):
        return Group(heading, Text("It has logged no iteration yet." if run else ""))
    figures = [f"{log.last(STEPS):,.0f} of {run.settings['interacts_total']:,} steps"]
    if math.isfinite(glance.steps_per_second):
        figures.append(f"{glance.steps_per_second:,.0f} steps/s")
    if state == ALIVE:
        figures += [
            f"{duration(glance.seconds_left)} left",
            f"last row {duration(glance.seconds_since_a_row)} ago",
        ]
    else:
        figures.append(f"trained for {duration(log.last(SECONDS))}")
    progress = _grid()
    progress.add_row(
        ProgressBar(1, glance.share_done, width=min(40, console.width // 2)), f"{glance.share_done:.0%}"
    )

    title = f"{run.task_name}: {log.return_column} {_figure(glance.last_return)}"
    if VERSUS_SNAPSHOTS in log.names:
        title += f", {VERSUS_SNAPSHOTS} {_figure(log.last(VERSUS_SNAPSHOTS))}"
    if len(held_out := Sample(glance.folder / "eval.csv", 2)):
        title += f", held out {_figure(held_out.last('Eval/EpRewMean'))}"
    losses = _grid()
    width = max(10, min(console.width, 120) - 32)
    for name, column in LOSSES.items():
        losses.add_row(
            name,
            Text(_figure(log.last(column)), justify="right"),
            _bars(log, column, width, 1, console)[0][0],
        )
    shares = (
        f"{name} {share:.0%}" for name in ACTIVITIES if (share := run.time_shares.get(name, 0)) >= 0.005
    )
    hints = [Text.assemble(("hint: ", "bold yellow"), printable(str(hint))) for hint in find_hints(run)]
    return Group(
        heading,
        progress,
        Text(" | ".join(figures)),
        Text(f"\n{printable(title)}", "bold"),
        _curve(run, console),
        Text(),
        losses,
        Text(f"\ntime: {', '.join(shares) or '-'}"),
        *hints or [Text("No hints.", "dim")],
    )


def sweep_view(folder: Path, runs: list[Path], most: int, console: Console) -> RenderableType:
    """Return a table of up to `most` runs: live ones first, then broken ones, then the rest by return."""
    trials = trials_of(folder)
    glances = [glance_at(path, 2) for path in runs]
    states = {one.folder: PRUNED if trials.get(one.folder, [0])[0] else one.status.state for one in glances}
    places = {ALIVE: 0, DEAD: 1, FAILED: 1, UNREADABLE: 1}
    glances.sort(
        key=lambda one: (places.get(states[one.folder], 2), -np.nan_to_num(one.last_return, nan=-np.inf))
    )
    counts = ", ".join(f"{count:,} {state}" for state, count in Counter(states.values()).most_common())

    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in ("state", "done", "left", "return", "curve"):
        table.add_column(name, justify="left" if name in ("state", "curve") else "right", no_wrap=True)
    table.add_column("run", overflow="fold")
    for path in (one.folder for one in glances[:most]):
        one = glance_at(path, ROWS_FOR_A_TABLE)
        state = states[path]
        try:
            notes = [hint.name for hint in find_hints(one.run)] if one.run else []
        except InputError:
            # A run with a damaged log is marked as unreadable, so that the table still shows the others.
            notes = [UNREADABLE]
        if state != ALIVE and one.status.detail:
            notes.append(one.status.detail)
        name = f"{path.relative_to(folder)} {trials.get(path, (0, ''))[1]}".strip()
        label = Text.assemble(
            printable(name), (f"  {printable('; '.join(notes)):.100}" if notes else "", "yellow")
        )
        if console.is_terminal:  # Keep each run on one line, so that the table fits the screen.
            label.no_wrap = True
            label.overflow = "ellipsis"
        table.add_row(
            Text(printable(state), STATE_STYLES.get(state, "")),
            f"{one.share_done:.0%}",
            duration(one.seconds_left),
            _figure(one.last_return),
            _bars(one.run.log, one.run.log.return_column, 12, 1, console)[0][0] if one.run else "",
            label,
        )
    heading = Text.assemble((printable(str(folder)), "bold"), f"  {len(runs):,} runs: {printable(counts)}")
    more = [Text(f"and {len(runs) - most:,} more; --runs shows them", "dim")] if len(runs) > most else []
    return Group(heading, table, *more)


def _curve(run: Evidence, console: Console) -> RenderableType:
    height = max(4, min(12, console.height - LINES_BESIDE_THE_CURVE))
    width = max(10, min(console.width, 120) - 12)
    lines, low, high = _bars(run.log, run.log.return_column, width, height, console)
    if math.isnan(low):
        return Text("No episode has ended yet.")
    labels = [_figure(high), *[""] * (height - 2), _figure(low)]
    return Group(
        *(Text.assemble(f"{label:>10} ", (line, "cyan")) for label, line in zip(labels, lines, strict=True))
    )


def _bars(
    log: Sample, column: str, width: int, height: int, console: Console
) -> tuple[list[str], float, float]:
    """Draw a log column as a text bar chart.

    Return its lines, top first, and its lowest and highest value.
    """
    known = np.isfinite(log[column])
    if not known.any():
        return [""] * height, math.nan, math.nan
    steps = log.steps[known]
    values = log[column][known]
    # Each bar is the mean over a range of steps. A bar whose range has no log row is interpolated.
    bars = np.minimum(steps / max(log.steps[-1], 1) * width, width - 1).astype(int)
    filled = np.unique(bars)
    means = np.interp(np.arange(width), filled, np.bincount(bars, values)[filled] / np.bincount(bars)[filled])
    low = means.min()
    high = means.max()
    # A one-line chart has no axis labels, so a nearly constant value must look flat there.
    span = max(high - low, (0.1 if height == 1 else 1e-6) * abs(high)) or 1.0
    eighths = 1 + np.round((means - low) / span * (8 * height - 1)).astype(int)
    eighths[: filled[0]] = 0
    blocks = ASCII_BLOCKS if console.options.ascii_only else BLOCKS
    lines = [
        "".join(blocks[n] for n in np.clip(eighths - 8 * line, 0, 8)) for line in reversed(range(height))
    ]
    return lines, low, high


def _grid() -> Table:
    return Table.grid(padding=(0, 1))


def _figure(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
