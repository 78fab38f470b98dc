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
from cases import functions_of

from ppg_mpi import cli, load_policy, train_fn

# Columns that depend on the machine and the moment.
COSTS = ("Misc/TimeElapsed", "IPS_total", "CpuMaxMemory", "Time/")
# Today's kernels may round in another way. As a share of how far the weights moved after the stop:
ROUNDING = 0.01
# These read `batch.next_obs` at an episode's end, whose meaning the changelog says has changed since.
MEANT_TO_DIFFER = {("dd63b8f", "feature extension"), ("dd63b8f", "feature stale extension")}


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
    if not error <= ROUNDING:
        raise MismatchError(f"the weights are off by {error:.2g} of their change since the stop")
    for log in whole.glob("*.csv"):
        compare_logs(rows_in(run / log.name), rows_in(log), log.name)
    return "resumed to within rounding" if error else "resumed bit for bit"


def compare_logs(ours: list[dict[str, str]], theirs: list[dict[str, str]], log: str) -> None:
    for number, (our_row, their_row) in enumerate(zip(ours, theirs, strict=True)):
        for name, cell in their_row.items():
            if name.startswith(COSTS) or our_row[name] == cell:
                continue
            if not math.isclose(
                float(our_row[name] or "nan"), float(cell or "nan"), rel_tol=0.01, abs_tol=1e-4
            ):
                raise MismatchError(f"{log}, row {number}: {name} is {our_row[name]!r}, not {cell!r}")


def main() -> int:
    results: Counter[str] = Counter()
    for stored in sorted(Path("runs").glob("*/*")):
        case = stored.parent.name
        if not re.search(sys.argv[1], f"{case}/{stored.name}"):
            continue
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
            run = shutil.copytree(stored, Path(scratch, "run"))
            try:
                if stored.name == "whole":
                    result = open_and_evaluate(run, case)
                else:
                    result = resume(run, stored.with_name("whole"), case)
            except Exception as error:
                result = "FAILED"
                why = error if isinstance(error, MismatchError) else traceback.format_exc(-3)
                print(f"FAILED {case}/{stored.name}: {why}", file=sys.stderr, flush=True)
        results[result] += 1
    print(", ".join(f"{count} {result}" for result, count in sorted(results.items())) or "No run matches.")
    return int("FAILED" in results)


if __name__ == "__main__":
    sys.exit(main())
