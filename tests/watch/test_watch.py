import json
import os
import signal
import subprocess
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import cli
from ppg_mpi.plots.samples import Sample
from tests.tasks import CARTPOLE, train_fn

HEADER = "Misc/InteractCount,EpRewRecent,Misc/TimeElapsed,Time/environment,Time/policy\n"


def write_run(folder, returns, total=1000, state=None, **job):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"env_name": "Toy-v0", "interacts_total": total}))
    lines = (f"{10 * n},{value},{2 * n},1.5,0.5\n" for n, value in enumerate(returns, 1))
    (folder / "progress.csv").write_text(HEADER + "".join(lines))
    if state:
        elsewhere = {"state": state, "detail": "", "host": "node7", "pid": 1, "pid_space": ""}
        (folder / "status.json").write_text(json.dumps(elsewhere | job))
    return folder


@pytest.fixture
def view(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "240")  # So that no line wraps, however long the temporary folder's name.

    def view(folder, *words, status=0):
        capsys.readouterr()
        assert cli.main(["watch", str(folder), "--once", *words]) == status
        return "".join(capsys.readouterr())

    return view


def test_one_run_with_a_half_written_row(tmp_path, view):
    write_run(tmp_path, range(1, 26), state="alive")
    with (tmp_path / "progress.csv").open("a") as file:
        file.write("260,9999,52,1.5,0.")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    text = view(tmp_path)
    assert "alive: process 1 on node7" in text and "250 of 1,000 steps | 5 steps/s | 2m 30s left" in text
    assert "Toy-v0: EpRewRecent 25\n" in text and "time: environment 75%, policy 25%" in text
    top, *_, bottom = [line[11:] for line in text.splitlines() if "█" in line]
    assert top.endswith("█") and top.count(" ") > bottom.count(" ") + 50
    assert "\x1b" not in text and before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    os.utime(tmp_path / "status.json", (0, time.time() - 600))
    assert "dead: process 1 on node7 gives no sign of life" in view(tmp_path)


@pytest.mark.slow
def test_a_real_job_is_seen_alive_stopped_failed_finished_and_dead(tmp_path, view):
    seen = []

    def look_and_stop(row):
        seen.extend([view(tmp_path), (tmp_path / "status.json").read_text()])
        os.kill(os.getpid(), signal.SIGUSR1)

    with pytest.raises(SystemExit):
        train_fn(**CARTPOLE, log_dir=tmp_path, callback=look_and_stop)
    assert f"alive: process {os.getpid()}" in seen[0] and "  stopped\n" in view(tmp_path)
    with pytest.raises(ZeroDivisionError):
        train_fn(log_dir=tmp_path, resume=True, callback=lambda row: 1 / 0)
    assert "failed: division by zero" in view(tmp_path)
    train_fn(log_dir=tmp_path, resume=True)
    assert "  finished\n" in view(tmp_path)
    (ended := subprocess.Popen(["true"])).wait()
    (tmp_path / "status.json").write_text(json.dumps(json.loads(seen[1]) | {"pid": ended.pid}))
    assert f"dead: process {ended.pid}" in view(tmp_path)


def test_a_sweep_shows_live_runs_then_trouble_then_the_best(tmp_path, view, monkeypatch):
    write_run(tmp_path / "poor", [1, 2], state="stopped")
    write_run(tmp_path / "[red]good\x1b", [1, 8], total=20)
    write_run(tmp_path / "trials/000", [1, 3], state="stopped")
    write_run(tmp_path / "new", [], state="alive")
    write_run(tmp_path / "broken", [1, "x"], state="finished")
    (tmp_path / "early").mkdir()
    (tmp_path / "early/output.log").write_text("Traceback\nKeyError: 3\n")
    runs = {"trials/000": {"state": "pruned", "choices": {"lr": "0.1"}}}
    (tmp_path / "search.json").write_text(json.dumps({"runs": runs}))
    monkeypatch.chdir(tmp_path)
    heading, _, *lines = (text := view(".")).splitlines()
    states = [line.split()[0] for line in lines if line[0] != " "]
    assert "6 runs" in heading and states == [
        "alive",
        "unreadable",
        "finished",
        "pruned",
        "stopped",
        "unknown",
    ]
    assert all(words in text for words in (r"[red]good\x1b", "trials/000 lr=0.1", "KeyError: 3"))
    assert "and 5 more" in view(tmp_path, "--runs=1")


def test_the_live_view_follows_the_log_until_ctrl_c(tmp_path, monkeypatch, capsys):
    write_run(tmp_path, [1], state="alive")

    def sleep(seconds):
        if Sample(tmp_path / "progress.csv").last("EpRewRecent") == 77:
            raise KeyboardInterrupt
        write_run(tmp_path, [1, 77])

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(time, "sleep", sleep)
    assert cli.main(["watch", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert 0 < text.index("EpRewRecent 1") < text.index("EpRewRecent 77")


def test_bad_input(tmp_path, view):
    assert "holds no run" in view(tmp_path, status=2) and "no folder" in view(tmp_path / "a", status=2)
    (write_run(tmp_path, []) / "progress.csv").write_text(f"A title\n{HEADER}10,1,1,1,1\n")
    assert "the header first" in view(tmp_path, status=2)
    (tmp_path / "progress.csv").write_text(f"{HEADER}10,1,1,1,1\n", encoding="utf-16")
    assert "not UTF-8" in view(tmp_path, status=2)


@pytest.mark.parametrize(("old", "new"), [(",", ";"), (",", "\t"), ("\n", "\r"), ("\n", "\r\n\r\n")])
def test_a_log_from_a_spreadsheet_gives_the_same_sample(tmp_path, old, new):
    log = write_run(tmp_path, [1.5, 2.5]) / "progress.csv"
    log.write_bytes(log.read_text().replace(old, new).encode("utf-8-sig"))
    sample = Sample(log)
    assert sample.steps.tolist() == [10, 20] and sample["EpRewRecent"].tolist() == [1.5, 2.5]


@given(st.integers(0, 3000), st.integers(2, 50), st.integers(0, 30))
def test_a_sample_has_true_rows_with_the_first_and_the_last(tmp_path_factory, count, rows, torn):
    path = tmp_path_factory.getbasetemp() / "sampled.csv"
    lines = [f"{n},{n / 7 if n % 3 else 'nan'},{n / 3}\n" for n in range(1, count + 1)]
    path.write_text("Misc/InteractCount,a,b\n" + "".join(lines) + f"{count + 1},{1 / 3},{1 / 3}"[:torn])
    sample = Sample(path, rows)
    assert sample["b"].tolist() == (sample.steps / 3).tolist() and len(sample) <= 3 * rows + 8
    if count:
        assert (sample.steps[0], sample.steps[-1]) == (1, count)
        assert np.diff(sample.steps).max(initial=0) <= 2 * count / (rows - 1) + 2
