"""Drawing the learning curves of groups of runs. Importing this module needs matplotlib."""

import io
import math
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from ppg_mpi.errors import InputError
from ppg_mpi.plots.groups import Group
from ppg_mpi.plots.scores import Band, band, smoothed
from ppg_mpi.plots.statistics import Aggregate

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.3,
    "text.parse_math": False,  # Labels come from folder names, in which a $ must not start math text.
    "pdf.fonttype": 42,  # Embed TrueType fonts, since publishers reject the default Type 3 fonts.
}
SPREADS = {"std": "standard deviation", "range": "range", "interval": "its 95% bootstrap interval"}
CHARACTERS_PER_INCH = 13
# A curve is drawn with at most MOST_POINTS. More would not be visible, and could take gigabytes of memory.
MOST_POINTS = 4000


@dataclass(frozen=True)
class Look:
    """The options of a figure."""

    column: str
    spread: str  # `spread` is a key of SPREADS, and says what the shaded band over seeds shows.
    smooth: int  # `smooth` is the number of log rows in a curve's running mean.
    x: str = "steps"  # `x` is the unit of the x axis: "steps" or "seconds".


@matplotlib.rc_context(STYLE)
def draw_games(groups: list[Group], look: Look) -> Figure:
    """Draw the learning curves, with one panel for each game and one colour for each group."""
    tasks = sorted({task for group in groups for task in group.runs})
    columns = len(tasks) if len(tasks) <= 3 else math.ceil(math.sqrt(len(tasks)))
    rows = math.ceil(len(tasks) / columns)
    figure = _figure(groups, look, max(6.4, 3 * columns), max(3.6, 2.3 * rows))
    for at, task in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, at + 1, title=str(task))
        for index, group in enumerate(groups):
            if runs := group.runs.get(task):
                shared = band([runs], look.spread, look.smooth)
                _draw_band(axes, shared, index, look)
                # A seed that has trained for longer than the others continues as a thin line.
                for run in runs:
                    ahead = run.steps >= (shared.steps[-1] if len(shared.steps) else 0)
                    if ahead.sum() > 1 or not len(shared.steps):
                        values = smoothed(run.values, look.smooth)
                        axes.plot(
                            _thinned(getattr(run, look.x)[ahead]),
                            _thinned(values[ahead]),
                            linewidth=0.5,
                            **_pen(index),
                        )
        _label_x(axes, look, at + columns >= len(tasks))
        axes.set_ylabel("" if at % columns else look.column)
    return figure


@matplotlib.rc_context(STYLE)
def draw_normalized(groups: list[Group], aggregates: list[Aggregate], look: Look) -> Figure:
    """Draw the curves of the mean normalised score, beside the final scores with their intervals."""
    figure = _figure(groups, look, 9, 3.6)
    curves, finals = figure.subplots(1, 2, width_ratios=[5, 2])
    for index, (group, final) in enumerate(zip(groups, aggregates, strict=True)):
        _draw_band(
            curves, band(list(group.runs.values()), look.spread, look.smooth, normalize=True), index, look
        )
        offset = 0.6 * ((index + 0.5) / len(groups) - 0.5)
        for at, score, interval in (0, final.mean, final.mean_interval), (1, final.iqm, final.iqm_interval):
            finals.plot(at + offset, score, "o", markersize=4, color=_pen(index)["color"])
            if interval:
                finals.plot([at + offset] * 2, interval, marker="_", **_pen(index))
    first, *others = groups[0].runs
    curves.set_title(f"{1 + len(others)} games ({first.mode})" if others else str(first))
    curves.set_ylabel(f"mean normalised score, from {look.column}")
    _label_x(curves, look, True)
    with_intervals = any(final.mean_interval for final in aggregates)
    finals.set(title="final score, 95% interval" if with_intervals else "final score", xlim=(-0.5, 1.5))
    finals.set_xticks([0, 1], ["mean", "interquartile\nmean"])
    finals.grid(False, axis="x")
    return figure


@matplotlib.rc_context(STYLE)
def save(figure: Figure, path: Path) -> None:
    """Write the figure to `path`, in the format that its suffix names."""
    # The figure is rendered in memory first, so that a failure leaves an existing file intact.
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=150)
    try:
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --out a writable path.") from None


def _figure(groups: list[Group], look: Look, width: float, height: float) -> Figure:
    """Return an empty figure with a legend below it. The height is increased to fit the legend."""
    room = int(width * CHARACTERS_PER_INCH)
    labels = [textwrap.fill(group.label, room - 8) for group in groups]
    columns = max(1, min(len(labels), room // (max(len(group.label) for group in groups) + 8)))
    lines = math.ceil(sum(label.count("\n") + 1.4 for label in labels) / columns)
    figure = Figure(figsize=(width, height + 0.15 * (lines + 2)), layout="constrained")
    remarks = []
    if any(len(runs) > 1 for group in groups for runs in group.runs.values()):
        remarks.append(f"mean and {SPREADS[look.spread]} over seeds")
    if look.smooth > 1:
        remarks.append(f"smoothed over {look.smooth} rows")
    pens = [Line2D([], [], linewidth=2, **_pen(index)) for index in range(len(groups))]
    figure.legend(
        pens, labels, loc="outside lower center", ncols=columns, frameon=False, title=", ".join(remarks)
    )
    return figure


def _pen(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ["-", "--", ":", "-."][index // 10 % 4]}


def _thinned(values: np.ndarray) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(len(values), MOST_POINTS)).round().astype(int)]


def _draw_band(axes: Axes, curve: Band, index: int, look: Look) -> None:
    pen = _pen(index)
    curve = Band(*map(_thinned, curve))
    x = getattr(curve, look.x)
    axes.fill_between(x, curve.low, curve.high, color=pen["color"], alpha=0.2, linewidth=0)
    axes.plot(x, curve.mean, marker="o" if len(x) <= 12 else "", markersize=3, **pen)


def _label_x(axes: Axes, look: Look, named: bool) -> None:
    ends = [np.max(line.get_xdata(), initial=0) for line in axes.lines]
    if look.x == "seconds" and max(ends) > 10 * min(ends) > 0:
        # The time axis is logarithmic, since on a linear one the faster runs' curve would
        # look like a vertical line.
        axes.set_xscale("log")
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if look.x == "steps" else "{x:,g}")
    axes.set_xlabel(look.x if named else "")
