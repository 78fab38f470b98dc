"""This tree runs this. It opens, evaluates and resumes a release's runs whose names match a pattern."""

import csv
import io
import json
import math
import re
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import safetensors.numpy
from cases import COMMANDS, functions_of

from ppg_mpi import cli, load_policy, train_fn

# Columns that depend on the machine and the moment.
COSTS = ("Misc/TimeElapsed", "IPS_total", "CpuMaxMemory", "Time/")
# V-trace counts the ratios above 1. On fresh data all are 1 but for rounding, which then decides the count.
AT_A_THRESHOLD = "Opt/imp_samp_clipfrac"
# The changelog says why these columns have other values today. Without an objective, the last two were 0.
MARGIN = "Eval/EpRewMargin"
ONCE_ZERO = ("Opt/entropy", "Opt/approxkl")
# Today's kernels may round in another way. As a share of how far the weights moved after the stop:
ROUNDING = 0.01
# SOAP's first basis comes from a covariance of low rank, so rounding decides most of its vectors. A release
# differs from its own run by 0.006 when it merely resumes on another instruction set.
ROUNDING_WITH_SOAP = 0.03
# The changelog says why these runs of a release go on in another way today.
MEANT_TO_DIFFER = {
    ("dd63b8f", "feature extension"): "batch.next_obs is now an episode's true last observation",
    ("dd63b8f", "feature stale extension"): "batch.next_obs is now an episode's true last observation",
    ("dd63b8f", "feature vec_env_fn"): "a vector environment's reset steps no longer reach a loss",
}


class MismatchError(Exception):
    pass


def weights_in(run: Path) -> np.ndarray:
    arrays = safetensors.numpy.load_file(run / "model.safetensors")
    return np.concatenate([arrays[name].ravel().astype(float) for name in sorted(arrays)])


def rows_in(log: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(log.read_text().splitlines()))


def command(*words: object) -> str:
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        status = cli.main(list(map(str, words)))
    if status:
        raise MismatchError(errors.getvalue().strip())
    return output.getvalue()


def open_and_evaluate(run: Path, case: str) -> str:
    functions = functions_of(case)
    load_policy(run, trust=True, encoder=functions.get("encoder"))
    command("plot", run, "--column=Misc/FrameRewMean", "--json")  # So short a run may have no whole episode.
    if functions.keys() & {"env_fn", "encoder"}:  # The command line cannot give these.
        return "opened"
    report = json.loads(command("eval", run, "--episodes=2", "--max_steps=5", "--json", "--trust"))
    if report["train"]["episodes"] != 2:
        raise MismatchError(f"eval played {report['train']['episodes']} episodes of 2")
    return "opened and evaluated"


def resume(run: Path, whole: Path, case: str) -> str:
    """The run must end as the release's own uninterrupted run did."""
    at_the_stop = weights_in(run)
    with redirect_stderr(io.StringIO()) as warnings:
        train_fn(log_dir=run, resume=True, trust=True, **functions_of(case))
    if "inexact" in warnings.getvalue():
        raise MismatchError(warnings.getvalue().strip())
    if (Path.cwd().name, case) in MEANT_TO_DIFFER:
        return "resumed under a documented change"
    expected = weights_in(whole)
    error = np.linalg.norm(weights_in(run) - expected) / np.linalg.norm(expected - at_the_stop)
    has_soap = json.loads((whole / "config.json").read_text()).get("optimizer") == "soap"
    tolerance = ROUNDING_WITH_SOAP if has_soap else ROUNDING
    if not error <= tolerance:
        raise MismatchError(f"the weights are off by {error:.2g} of their change since the stop")
    for log in whole.glob("*.csv"):
        compare_logs(rows_in(run / log.name), rows_in(log), log.name, tolerance)
    return "resumed to within rounding" if error else "resumed bit for bit"


def compare_logs(
    ours: list[dict[str, str]], theirs: list[dict[str, str]], log: str, tolerance: float
) -> None:
    for number, (our_row, their_row) in enumerate(zip(ours, theirs, strict=True)):
        for name, cell in their_row.items():
            is_redefined = name == MARGIN or (name in ONCE_ZERO and their_row["Opt/entropy"] == "0.0")
            if name.startswith((*COSTS, AT_A_THRESHOLD)) or is_redefined or our_row[name] == cell:
                continue
            if not math.isclose(
                float(our_row[name] or "nan"), float(cell or "nan"), rel_tol=tolerance, abs_tol=1e-4
            ):
                raise MismatchError(f"{log}, row {number}: {name} is {our_row[name]!r}, not {cell!r}")


def extend(folder: Path, name: str) -> str:
    """A sweep or search must keep its runs as they are, and add runs of the same kind."""
    before = {run.parent: weights_in(run.parent) for run in folder.rglob("run.json")}
    command(name, folder, *COMMANDS[name][1])
    if not all(np.array_equal(weights_in(run), weights) for run, weights in before.items()):
        raise MismatchError("a finished run was trained again")
    versions = [load_policy(run.parent).config.model_version for run in folder.rglob("run.json")]
    if len(versions) == len(before) or len(set(versions)) > 1:
        raise MismatchError(f"it had {len(before)} runs, and now has runs with the model versions {versions}")
    return f"{name} extended"


def check(stored: Path, copy: Path) -> str:
    if stored.name in COMMANDS:
        return extend(copy, stored.name)
    if stored.name == "whole":
        return open_and_evaluate(copy, stored.parent.name)
    return resume(copy, stored.with_name("whole"), stored.parent.name)


def main() -> int:
    results: Counter[str] = Counter()
    for stored in [*sorted(Path("runs").glob("*/*")), *filter(Path.exists, map(Path, COMMANDS))]:
        if not re.search(sys.argv[1], str(stored)):
            continue
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
            try:
                result = check(stored, shutil.copytree(stored, Path(scratch, "copy")))
            except Exception as error:
                result = "FAILED"
                why = error if isinstance(error, MismatchError) else traceback.format_exc(-3)
                print(f"FAILED {stored}: {why}", file=sys.stderr, flush=True)
        results[result] += 1
    print(", ".join(f"{count} {result}" for result, count in sorted(results.items())) or "No run matches.")
    return int("FAILED" in results or not results)


if __name__ == "__main__":
    sys.exit(main())
