import json
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest

from ppg_mpi import cli
from ppg_mpi.sweeps import slurm, sweep, sweep_plan
from ppg_mpi.sweeps.sweep_plan import plan_runs, read_grid
from tests import support
from tests.tasks import CARTPOLE, PROCGEN, flags, outcome, rows, train_fn

BRIEF = {name: value for name, value in CARTPOLE.items() if name != "seed"}


def command(folder, *words, settings=BRIEF):
    return ["-m", "ppg_mpi", "sweep", folder, *flags(settings), *words]


@pytest.mark.slow
def test_each_run_equals_that_run_alone_and_a_failure_stops_no_other(tmp_path):
    settings = BRIEF | {"interacts_total": 2048, "nstep": 64}
    words = command(tmp_path / "s", "--over", "seed=0,1", "--over", "lr=0,1e-2", settings=settings)
    (tmp_path / "s" / "lr=0.0,seed=1").mkdir(parents=True)
    (blocker := tmp_path / "s" / "lr=0.0,seed=1" / "progress.csv").write_text("someone's data")
    result = support.run(None, *words, status=1)
    assert "lr=0.0,seed=1 failed: ppg-mpi: error:" in result.stderr and result.stderr.count("finished  ") == 3
    assert blocker.read_text() == "someone's data"
    blocker.unlink()

    result = support.run(None, *words)
    assert result.stderr.count("started") == 1
    train_fn(**settings, seed=1, lr=0.01, log_dir=tmp_path / "alone")
    assert outcome(tmp_path / "alone") == outcome(tmp_path / "s" / "lr=0.01,seed=1")
    column = result.stdout.split()[1].rstrip(":")
    finals = [float(rows(tmp_path / "s" / f"lr=0.01,seed={seed}")[-1][column]) for seed in (0, 1)]
    best, worst = (line.split() for line in result.stdout.splitlines()[2:])
    assert (best[-1], worst[-1], best[1]) == ("lr=0.01", "lr=0.0", "2")
    expected = [sum(finals) / 2, abs(finals[0] - finals[1]) / 2**0.5, min(finals), max(finals)]
    assert list(map(float, best[2:6])) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_an_interrupted_or_killed_sweep_finishes_with_the_same_command(tmp_path):
    settings = BRIEF | {"interacts_total": 64 * 90, "n_pi": 30, "checkpoint_minutes": 0.01}
    words, log = (
        command(tmp_path / "s", "--over", "seed=0,1", "--jobs=1", settings=settings),
        tmp_path / "s/seed=0/progress.csv",
    )

    def length():
        return log.read_text().count("\n") if log.exists() else 0

    for ending in ("interrupt", "kill the sweep", "kill all"):
        job, before = support.start(None, *words), length()
        while length() < before + 3 and job.poll() is None:
            time.sleep(0.01)
        if ending == "kill all":
            support.kill(job)
        else:
            children = psutil.Process(job.pid).children()
            job.send_signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
        assert support.finish(job).returncode == (75 if ending == "interrupt" else -9)
    assert len(children) == 1 and length() < 90
    support.run(None, *words)
    for seed in (0, 1):
        train_fn(**settings, seed=seed, log_dir=tmp_path / str(seed))
        assert outcome(tmp_path / str(seed)) == outcome(tmp_path / "s" / f"seed={seed}")


@pytest.mark.parametrize(
    ("cores", "gigabytes", "threads", "at_once"),
    [(4, 100, 1, 4), (4, 100, 2, 2), (4, 2.5, 1, 2), (1, 100, 2, 1)],
)
def test_cores_and_memory_decide_how_many_run_at_once(
    cores, gigabytes, threads, at_once, tmp_path, monkeypatch
):
    counts, live = [], []

    class Process:
        def __init__(self, *_, **__):
            live.append(self)
            counts.append(len(live))

        def poll(self):
            live.remove(self)
            return 0

    monkeypatch.setattr(sweep, "usable_cores", lambda: cores)
    monkeypatch.setattr(sweep, "free_memory", lambda: int(gigabytes * 1e9))
    runs = plan_runs(tmp_path, read_grid(["seed=0,1,2,3,4"]), BRIEF | {"threads": threads})
    planned = sweep.Sweep(runs, None, print)
    monkeypatch.setattr(sweep.subprocess, "Popen", Process)
    planned.run()
    assert (max(counts), len(counts)) == (at_once, 5)


def test_every_agent_counts_towards_a_runs_memory(tmp_path):
    team = {"env_name": "mpe2:mpe/simple_spread-v4", "env_kwargs": {"N": 3}, "preset": "control"}
    (run,) = plan_runs(tmp_path, {"seed": ["0"]}, team)
    with mock.patch.object(sweep_plan, "plan_memory") as plan_memory:
        run.memory(2**40)
    assert plan_memory.call_args.args[0].num_envs == 3 * run.config.num_envs


def test_values_and_folder_names(tmp_path):
    grid = read_grid(["chans=[4,4], (8)", "--lambda = 1/2", "extension=none,a.b:C,a_b/C", "preset=ppo"])
    runs = plan_runs(tmp_path, grid, PROCGEN)
    assert [run.config.chans for run in runs] == [(4, 4)] * 3 + [(8,)] * 3 and runs[0].config.arch == "shared"
    assert runs[0].folder.name == "chans=4,4,extension=none,lambda_=0.5,preset=ppo"
    assert len({run.folder for run in runs}) == 6 and {run.folder.parent for run in runs} == {tmp_path}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: --over"),
        ("--over seed", "such as seed=0,1,2"),
        ("--over sed=1,2", "Did you mean seed?"),
        ("--over lr=1e-3,0.001", "twice"),
        ("--over gamma=0.5,2", "gamma must be"),
        ("--over nminibatch=2,6", "nminibatch=6: nminibatch=6 is above"),
        ("--over env_name=CartPole-v1,CartPol-v1", "Did you mean CartPole-v1?"),
        ("--over nstep=8,1e12", "needs about"),
        ("--over seed=0 --log_dir x", "Leave log_dir out"),
        ("--over seed=0,1 --task 2", "below 2"),
        ("--over seed=0 --jobs 0", "at least 1"),
        ("--over seed=0 --sbatch=-x", "Give --slurm too"),
        (
            " ".join(f"--over {name}={','.join(map(str, range(1, 30)))}" for name in ("seed", "n_pi", "lr")),
            "up to 10,000",
        ),
    ],
)
def test_bad_input_is_refused_before_any_run(words, message, tmp_path, capsys):
    assert cli.main(["sweep", str(tmp_path / "s"), *flags(BRIEF), *words.split()]) == 2
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == []


@pytest.fixture
def slurm_calls(tmp_path, monkeypatch):
    """Puts an sbatch and an scontrol on the PATH, and returns the arguments and input of their calls."""
    for name, answer in ("sbatch", "Submitted batch job 7"), ("scontrol", "MaxArraySize            = 4"):
        (tmp_path / name).write_text(
            f"#!{sys.executable} -S\nimport json, sys\n"
            f"script = sys.stdin.read() if {name == 'sbatch'} else ''\n"
            f"print(json.dumps([sys.argv[1:], script]), file=open(sys.argv[0] + '.calls', 'a'))\n"
            f"print({answer!r})"
        )
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return lambda name: list(map(json.loads, (tmp_path / f"{name}.calls").read_text().splitlines()))


def test_slurm_gets_arrays_of_the_unfinished_runs_and_names_stay_text(tmp_path, slurm_calls):
    folder = tmp_path / "it's $(50%)"
    words = ["sweep", str(folder), *flags(BRIEF), "--over", "seed=0,1,2,3,4,5", "--jobs=2"]
    words += ["--slurm", "--sbatch=--time=5 -p 'a b'"]
    finished = plan_runs(folder, {"seed": ["1"]}, BRIEF)[0]
    finished.folder.mkdir(parents=True)
    finished.mark_finished()
    assert cli.main(words) == 0
    (first, _), (second, script) = slurm_calls("sbatch")
    assert "--array=0,2-3%2" in first and first[-3:] == ["--time=5", "-p", "a b"]
    assert f"--output={tmp_path}/it's $(50%%)/slurm/%A_%a.out" in first
    assert "--array=0-1%2" in second and second[-1] == "--dependency=afterany:7"
    echo = script.replace("exec ", "printf '%s\\n' ", 1)
    task = subprocess.check_output(
        ["sh", "-c", echo], env=os.environ | {"SLURM_ARRAY_TASK_ID": "1"}, text=True
    )
    assert task.splitlines()[3:] == [*words, "--task", "5"]


def test_a_task_requeues_itself_and_not_its_array(slurm_calls, monkeypatch):
    for name, value in {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "3"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    slurm.requeue()
    assert slurm_calls("scontrol") == [[["requeue", "7_3"], ""]]


def test_runs_share_out_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr(sweep, "free_memory", lambda: 10**11)
    planned = sweep.Sweep(
        plan_runs(tmp_path, read_grid(["seed=0,1,2"]), BRIEF | {"device": "auto"}), 3, print
    )
    with mock.patch.object(sweep.subprocess, "Popen", **{"return_value.poll.return_value": 0}) as start:
        planned.run()
    assert [call.kwargs["env"]["CUDA_VISIBLE_DEVICES"] for call in start.call_args_list] == ["4", "6", "4"]


@pytest.mark.parametrize(("second", "expected"), [("EpRewRecent", "EpRewRecent"), ("Other", "EpRewMean")])
def test_the_table_and_plot_take_the_recent_return_where_all_have_it(second, expected, tmp_path, capsys):
    for run, column in zip(
        plan_runs(tmp_path, {"seed": ["0", "1"]}, BRIEF), ["EpRewRecent", second], strict=True
    ):
        run.folder.mkdir()
        (run.folder / "progress.csv").write_text(f"Misc/InteractCount,EpRewMean,{column}\n1,1,nan\n64,2,9\n")
        run.mark_finished()
    for words in ["sweep", *flags(BRIEF), "--over=seed=0,1"], ["plot"]:
        assert cli.main([*words, str(tmp_path)]) == 0
        heading, _, row = capsys.readouterr().out.splitlines()
        assert f"Final {expected}:" in heading and ("9.000" if second == expected else "2.000") in row
