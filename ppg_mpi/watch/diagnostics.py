"""The figure of one run's training diagnostics and hints. Importing this module needs matplotlib."""

import math
import textwrap
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from ppg_mpi.machine.stopwatch import ACTIVITIES
from ppg_mpi.plots.columns import VERSUS_SNAPSHOTS
from ppg_mpi.plots.figure import CHARACTERS_PER_INCH, STYLE
from ppg_mpi.plots.samples import Sample
from ppg_mpi.runs.printing import printable
from ppg_mpi.watch import hints
from ppg_mpi.watch.hints import Evidence, Hint

WIDTH = 11.0
COLUMNS = 3
WARNING = "firebrick"


class Chart(NamedTuple):
    """One panel of the figure, which plots a column of progress.csv."""

    title: str
    column: str
    shows: tuple[str, ...] = ()  # `shows` names the training hints whose evidence this chart shows.
    # `limits` holds the thresholds of the chart's hints, which are drawn as dotted lines.
    limits: tuple[float, ...] = ()
    scale: str = "linear"  # `scale` is "linear", "log", or "share" for percentages.


CHARTS = [
    Chart("lead over its earlier snapshots", VERSUS_SNAPSHOTS, ("loses to its past",), (0,)),
    Chart("episode length", "EpLenMean", ("no episode ends",)),
    Chart("entropy", "Opt/entropy", ("collapsed policy",)),
    Chart(
        "size of the updates (approxkl)",
        "Opt/approxkl",
        ("updates too large", "updates too small"),
        (hints.SMALL_KL, hints.LARGE_KL),
        "log",
    ),
    Chart("steps outside PPO's clipping range", "Opt/clipfrac", scale="share"),
    Chart(
        "explained variance of the value", "VFStats/EV", ("useless value",), (hints.LOW_EXPLAINED_VARIANCE,)
    ),
    Chart("value loss", "Opt/loss_vf", scale="log"),
    Chart(
        "actions out of bounds", "Act/ClippedShare", ("clipped actions",), (hints.MOSTLY_CLIPPED,), "share"
    ),
]
ONLY_WITH_A_HINT = [
    Chart("largest observation", "Obs/Largest", ("huge observation",)),
    Chart(
        "constant entries of the observation", "Obs/ConstantShare", ("constant observation",), scale="share"
    ),
]


@matplotlib.rc_context(STYLE)
def draw_diagnostics(run: Evidence, found: list[Hint]) -> Figure:
    """Draw a run's diagnostics. A chart that is empty or all zero is left out, unless a hint is about it."""
    log = run.log
    names = {hint.name for hint in found}
    charts = [Chart(f"return ({log.return_column})", log.return_column, ("no reward",))]
    charts += [chart for chart in CHARTS if run.values(chart.column).any() or names & set(chart.shows)]
    charts += [chart for chart in ONLY_WITH_A_HINT if names & set(chart.shows)]
    panels = len(charts) + (1 if run.time_shares else 0)
    rows = math.ceil(panels / COLUMNS)
    text = (
        "\n".join(textwrap.fill(str(hint), int(WIDTH * CHARACTERS_PER_INCH)) for hint in found) or "No hints."
    )
    figure = Figure(figsize=(WIDTH, 0.8 + 2.1 * rows + 0.17 * text.count("\n")), layout="constrained")
    figure.suptitle(printable(f"{run.folder.resolve().name}: {run.task_name}"), fontweight="bold")
    figure.supxlabel(
        text, x=0.01, ha="left", multialignment="left", fontsize=10, color=WARNING if found else "grey"
    )
    for at, chart in enumerate(charts):
        axes = figure.add_subplot(rows, COLUMNS, at + 1)
        _draw(axes, log, chart)
        _title(axes, chart.title, bool(names & set(chart.shows)))
    if len(held_out := Sample(run.folder / "eval.csv")):
        figure.axes[0].plot(held_out.steps, held_out["Eval/EpRewMean"], ".", color="C1", label="held out")
        figure.axes[0].legend(frameon=False)
    if run.time_shares:
        axes = figure.add_subplot(rows, COLUMNS, len(charts) + 1)
        shown = [name for name in (*ACTIVITIES, "waiting") if run.time_shares[name]][::-1]
        labels = ["of it, waiting" if name == "waiting" else name for name in shown]
        axes.barh(labels, [run.time_shares[name] for name in shown], height=0.6)
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(False, axis="y")
        _title(axes, "where the time goes", bool(names & {"slow rank", "slow environment"}))
    return figure


def _draw(axes: Axes, log: Sample, chart: Chart) -> None:
    values = log[chart.column]
    shown = values > 0 if chart.scale == "log" else np.isfinite(values)
    axes.plot(log.steps[shown], values[shown], marker="." if shown.sum() <= 12 else "")
    for limit in chart.limits:
        axes.axhline(limit, color="grey", linestyle=":", linewidth=1)
    if chart.scale == "log":
        axes.set_yscale("log")
        # A log axis gets plain number labels, because its default formatter needs math text,
        # which STYLE turns off.
        axes.yaxis.set_major_formatter("{x:g}")
        few_decades = np.ptp(np.log10(axes.get_ylim())) < 1
        axes.yaxis.set_minor_formatter("{x:g}" if few_decades else "")
    elif chart.scale == "share":
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif chart.column == "VFStats/EV":
        # Explained variance has no lower bound, so the axis stops at about -1.
        axes.set_ylim(max(-1, min(0, values[shown].min(initial=0))) - 0.05, 1.05)
    axes.set(xlim=(0, 1.02 * log.steps[-1]), xlabel="steps")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _title(axes: Axes, title: str, has_hint: bool) -> None:
    axes.set_title(title, color=WARNING if has_hint else "black", fontweight="bold" if has_hint else "normal")
