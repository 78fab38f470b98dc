"""The report that `ppg-mpi eval` prints for one policy, as text or as JSON."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ppg_mpi.envs.task_lists import names_in
from ppg_mpi.evaluation.episodes import TRAINING_SEED, Episode, Player, held_out_levels
from ppg_mpi.evaluation.score import Score
from ppg_mpi.runs.sources import SavedModel
from ppg_mpi.runs.weights import BEST_FILE


class Result(NamedTuple):
    """The evaluation of one policy."""

    saved: SavedModel
    player: Player
    seed: int
    episodes: list[Episode]
    # `scores` has the key "train", and "unseen" if the task has levels that the run did not train on.
    scores: dict[str, Score]
    # `changes` lists how the user's flags made the evaluated task differ from the one
    # that the run trained on.
    changes: list[str]

    @property
    def held_out(self) -> Score:
        """The score on unseen levels if the task has any, and else on the training levels."""
        return self.scores[held_out_levels(self.player.task)]


def _gap(train: Score, unseen: Score) -> dict[str, float]:
    """Return the generalisation gap: the score on training levels minus the score on unseen levels."""
    return {
        "mean_return": train.mean_return - unseen.mean_return,
        "margin": math.hypot(train.margin, unseen.margin),
        "normalized_score": train.normalized_score - unseen.normalized_score,
    }


def as_json(result: Result) -> dict[str, Any]:
    """Return the report as a dict for JSON, with None in place of NaN."""
    player = result.player
    scores = result.scores

    def without_nan(numbers: dict[str, Any]) -> dict[str, Any]:
        cleaned: dict[str, Any] = {}
        for name, value in numbers.items():
            if isinstance(value, dict):
                cleaned[name] = without_nan(value)
            else:
                cleaned[name] = None if math.isnan(value) else value
        return cleaned

    unseen = scores.get("unseen")
    return {
        "env_name": player.task.name,
        "deterministic": player.deterministic,
        "seed": result.seed,
        "weights": str(result.saved.source.file),
        "steps": result.saved.source.steps,
        "train": without_nan(asdict(scores["train"])),
        "unseen": unseen and without_nan(asdict(unseen)),
        "gap": unseen and without_nan(_gap(scores["train"], unseen)),
        "notes": _notes(result),
    }


def as_text(result: Result, csv: Path) -> str:
    """Return the report as a table with notes. `csv` is the file that holds each episode's result."""
    player = result.player
    scores = result.scores
    task = result.player.task
    titles = {
        "train": "training levels" if (task.parts or [task])[0].procgen else "",
        "unseen": "unseen levels",
    }
    columns = {
        titles[levels]: asdict(score)
        | {f"info {name}": mean for name, mean in score.info.items()}
        | {f"agent {name}": mean for name, mean in score.agents.items()}
        for levels, score in scores.items()
    }
    if "unseen" in scores:
        columns["gap"] = _gap(scores["train"], scores["unseen"])
    rows = {"": list(columns)}
    for label, name, form in (
        ("episodes", "episodes", "{:,}"),
        ("mean return", "mean_return", "{:.2f}"),
        *((f"  of {name}", f"agent {name}", "{:.2f}") for name in scores["train"].agents),
        ("95% interval", "margin", "+/- {:.2f}"),
        ("normalised score", "normalized_score", "{:.3f}"),
        ("mean length", "mean_length", "{:.1f}"),
        *((f"info {name}", f"info {name}", "{:.3f}") for name in scores["train"].info),
    ):
        values = [column.get(name, math.nan) for column in columns.values()]
        rows[label] = ["" if math.isnan(value) else form.format(value) for value in values]
    trained_on = names_in(result.saved.config.env_name)
    for name in scores["train"].tasks:
        rows[name if name in trained_on else f"{name} (held out)"] = [
            _return_in_words(score.tasks[name]) for score in scores.values()
        ]
    width = max(map(len, rows))
    cell_width = max(18, *(len(cell) + 2 for cells in rows.values() for cell in cells))
    table = [
        f"{label:<{width}}{''.join(f'{cell:>{cell_width}}' for cell in cells)}".rstrip()
        for label, cells in rows.items()
        if any(cells)
    ]
    name = " ".join(task.procgen or [task.name])
    heading = f"{name}, {'likeliest' if player.deterministic else 'sampled'} actions"
    return "\n".join(
        [
            heading,
            *table,
            f"Weights: {result.saved.describe()}",
            *_notes(result),
            f"Each episode's result: {csv}",
        ]
    )


def _return_in_words(score: Score) -> str:
    margin = "" if math.isnan(score.margin) else f" +/- {score.margin:.2f}"
    normalized = "" if math.isnan(score.normalized_score) else f" ({score.normalized_score:.3f})"
    return f"{score.mean_return:.2f}{margin}{normalized}"


def _notes(result: Result) -> list[str]:
    notes = []
    player = result.player
    task = result.player.task
    scores = result.scores
    if result.changes:
        notes.append(f"This is not the task that it trained on: {', '.join(result.changes)}.")
    if result.episodes[0].against_random:
        notes.append(
            "The policy took each side in turn, against random play. ppg-mpi match has other opponents."
        )
    if result.seed == TRAINING_SEED and result.saved.source.file.name == BEST_FILE:
        notes.append(
            "These weights were chosen on this seed's episodes. Any other --seed gives a fair score."
        )
    if task.procgen and task.procgen[1] == "exploration":
        notes.append("The exploration mode has one fixed level, so there are no unseen ones.")
    elif task.procgen and not task.has_unseen_levels:
        notes.append("This run trained on all levels, so none is unseen. To hold some out, set --num_levels.")
    if cut_off := sum(score.cut_off for score in scores.values()):
        notes.append(
            f"{cut_off:,} of the episodes had not ended after {player.max_steps:,} steps, and count with "
            "their return so far. --max_steps sets that limit."
        )
    return notes
