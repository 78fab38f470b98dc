"""Everyday accidents, and what clusters do. Nothing is lost, nothing is silent, nothing hangs."""

import errno
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch

from ppg_mpi import MPISolver, cli, load_policy, train_fn
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.parallel.solver import NonFiniteGradientError
from tests import support
from tests.tasks import CARTPOLE, PROCGEN, Constant, command, fingerprint, outcome, rows, trained

pytestmark = pytest.mark.slow
PART = CARTPOLE | {"interacts_total": 192}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(train_fn(**CARTPOLE, log_dir=tmp_path_factory.mktemp("unbroken")).log_dir)


@pytest.mark.parametrize("accident", ["moved", "deleted", "emptied"])
def test_a_job_writes_only_into_the_folder_that_it_locked(accident, tmp_path, unbroken):
    folder, successor = tmp_path / "run", {}

    def replace_the_run(row):
        if row["Iter"] == 1:
            if accident == "moved":
                folder.rename(tmp_path / "moved")
            for path in {"moved": [], "deleted": [folder], "emptied": list(folder.glob("*"))}[accident]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            train_fn(**PART | {"seed": 9}, log_dir=folder)
            successor.update(contents(folder))

    options = CARTPOLE | {"log_dir": folder, "callback": replace_the_run, "checkpoint_minutes": 0}
    if accident == "moved":
        assert outcome(train_fn(**options).log_dir) == outcome(tmp_path / "moved") == unbroken
    else:
        with pytest.raises(SharedError, match="deleted or replaced"):
            train_fn(**options)
    assert contents(folder) == successor


RESAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "title": lambda text: f"My run\n{text}",
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "sorted": lambda text: "".join(text.splitlines(True)[:1] + text.splitlines(True)[:0:-1]),
}


@pytest.mark.parametrize("log", ["progress", "aux_phase"])
@pytest.mark.parametrize("form", RESAVED)
def test_a_log_in_another_form_is_refused_and_left_alone(form, log, tmp_path):
    train_fn(**CARTPOLE, log_dir=tmp_path)
    path = tmp_path / f"{log}.csv"
    path.write_bytes(RESAVED[form](path.read_text()).encode())
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{log}.csv, line . is not as the run wrote it"):
        train_fn(log_dir=tmp_path, resume=True, interacts_total=384)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("change", [str.rstrip, lambda text: text.replace("\n", "\r\n").rstrip()])
def test_a_log_without_its_last_newline_keeps_every_row(change, tmp_path, unbroken):
    train_fn(**PART, log_dir=tmp_path)
    (tmp_path / "progress.csv").write_bytes(change((tmp_path / "progress.csv").read_text()).encode())
    train_fn(**CARTPOLE, log_dir=tmp_path, resume=True)
    assert outcome(tmp_path) == unbroken


def test_environments_may_share_an_observation_buffer():
    buffer = np.zeros(4, np.float32)

    def into_the_buffer(obs):
        buffer[:] = obs
        return buffer

    def shared():
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), into_the_buffer, None)

    assert fingerprint(trained(CARTPOLE, env_fn=shared).model) == fingerprint(trained(CARTPOLE).model)


@pytest.mark.parametrize("method", ["step", "reset"])
def test_an_environments_exit_is_no_success(method):
    quitter = type("Quitter", (Constant,), {method: lambda *_, **__: sys.exit(0)})
    with pytest.raises(RuntimeError, match=r"called sys\.exit"):
        train_fn(**CARTPOLE, env_fn=lambda: quitter(False), log_dir=None)


def test_float16_gradients_never_make_a_weight_infinite():
    model, large = torch.nn.Linear(4, 1, bias=False).half(), torch.full((1, 4), 6e4).half()
    torch.nn.init.zeros_(model.weight)
    with pytest.raises(NonFiniteGradientError, match=r"too large for torch\.float16"):
        MPISolver(model, torch.optim.SGD(model.parameters(), 1)).update([large], grad_scale=2)
    MPISolver(model, torch.optim.SGD(model.parameters(), 1), max_grad_norm=2).update([large])
    assert model.weight.tolist() == [pytest.approx([-1] * 4, rel=0.01)]


def received(tmp_path, **changes):
    """A run from another host, with these settings. The current folder has a module that leaves a mark."""
    folder = train_fn(**PART, log_dir=tmp_path / "theirs").log_dir.rename(tmp_path / "received")
    for name, change in {"config.json": changes, "run.json": {"starts": [{"host": "elsewhere"}]}}.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    (tmp_path / "marking.py").write_text(
        "open('mark', 'w').close()\nfrom tests.tasks import dropout_encoder as make"
    )
    sys.modules.pop("marking", None)
    return folder


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"encoder": "marking:make"}, ["eval", "received"]),
        ({"env_name": "marking:CartPole-v1"}, ["eval", "received"]),
        ({"encoder": "marking:make"}, ["train", "--resume", "--log_dir=received"]),
        ({"extension": "marking:make"}, ["train", "--resume", "--log_dir=received"]),
        ({"env_name": "os:mkdir", "env_kwargs": {"path": "mark"}}, ["eval", "received"]),
    ],
)
def test_a_received_run_imports_nothing_without_trust(changes, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # As under python -m.
    received(tmp_path, **changes)
    assert cli.main(words) == 2
    message = capsys.readouterr().err
    assert "--trust" in message and next(iter(changes.values())) in message and not Path("mark").exists()
    cli.main([*words, "--trust"])
    assert Path("mark").exists()


def test_own_runs_and_installed_modules_need_no_trust(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = received(tmp_path, env_name="gymnasium.envs.toy_text:CartPole-v1")
    assert cli.main(["eval", str(folder), "--episodes=1"]) == 0
    train_fn(**PART, encoder="marking:make", log_dir="own")
    for opened in ("own", shutil.copytree("own", "moved")):
        sys.modules.pop("marking")
        assert load_policy(opened).act(np.zeros(4)) in (0, 1)
    sys.modules.pop("marking")
    with mock.patch("socket.gethostname", return_value="login"):
        with pytest.raises(InputError, match="trust=True"):
            load_policy("moved")
        assert load_policy("own").act(np.zeros(4)) in (0, 1)


@pytest.mark.parametrize(
    "env", [{"SLURM_STEP_NUM_TASKS": "2"}, {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0"}]
)
def test_sruns_wrong_ways_are_refused(env, tmp_path):
    assert "--mpi=pmi2" in support.run(None, *command(CARTPOLE), status=2, env=env, cwd=tmp_path).stderr


def test_a_killed_job_leaves_no_shared_memory_for_its_requeued_self():
    code = (
        "from ppg_mpi.parallel.world import World; World().barrier(); print(open('/proc/self/maps').read())"
    )
    mapped = [line for line in support.run(2, "-c", code).stdout.splitlines() if "/dev/shm/mpich_shm" in line]
    if not mapped:
        pytest.skip("this MPI has no such files")
    assert all(line.endswith("(deleted)") for line in mapped)


def test_a_file_system_with_no_locks_and_no_folder_flush(tmp_path, unbroken):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    with mock.patch("fcntl.flock", side_effect=OSError(524, "Unknown error")), mock.patch("os.fsync", fsync):
        train_fn(**CARTPOLE, log_dir=tmp_path)
    assert outcome(tmp_path) == unbroken


LATE_FILES = """
import errno, io, os, sys, time
from mpi4py import MPI
from ppg_mpi import cli

first_asked = {}
def late(function):
    def call(path, *rest, **options):
        name = os.path.basename(str(path))
        if name in ("run.json", "worker-1.safetensors") and ".partial" not in str(path):
            if time.monotonic() < first_asked.setdefault(name, time.monotonic()) + 0.5:
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        return function(path, *rest, **options)
    return call

if MPI.COMM_WORLD.rank == 1:
    os.stat, io.open = late(os.stat), late(io.open)
sys.exit(cli.main())
"""


def test_a_rank_that_sees_new_files_late_waits_for_them(tmp_path, unbroken):
    train_fn(**PART, log_dir=tmp_path)
    result = support.run(2, "-c", LATE_FILES, *command(CARTPOLE | {"log_dir": tmp_path}, "--resume")[2:])
    assert outcome(tmp_path) == unbroken and "damaged" not in result.stderr


def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    children = []

    def fork(row):
        if not children:
            children.append(os.fork())
            if not children[0]:
                time.sleep(60)
                os._exit(0)

    try:
        train_fn(**PART, log_dir=tmp_path, callback=fork)
        assert train_fn(**CARTPOLE, log_dir=tmp_path, resume=True).stats["Iter"] == 4
    finally:
        os.kill(children[0], signal.SIGKILL)
        os.waitpid(children[0], 0)


AWKWARD = """
import ctypes, threading, time
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Threaded(CartPoleEnv):
    def __init__(self):
        super().__init__()
        threading.Thread(target=time.sleep, args=[1000]).start()

class Hanging(CartPoleEnv):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 20:
            open("hanging", "w").close()
            lock = ctypes.create_string_buffer(64)
            for _ in range(2):  # The second never returns, whatever signal comes.
                ctypes.CDLL(None).pthread_mutex_lock(lock)
        return super().step(action)

gymnasium.register("Threaded-v0", Threaded)
gymnasium.register("Hanging-v0", Hanging)
"""


def test_an_environments_thread_does_not_outlast_a_refusal(tmp_path):
    (tmp_path / "awkward.py").write_text(AWKWARD)
    words = command(CARTPOLE | {"env_name": "awkward:Threaded-v0", "encoder": "impala"})
    assert "needs images" in support.run(None, *words, status=2, cwd=tmp_path, timeout=60).stderr


def test_a_second_signal_ends_a_hung_job_and_eval_has_the_runs_timeout(tmp_path):
    (tmp_path / "awkward.py").write_text(AWKWARD)
    settings = CARTPOLE | {"env_name": "awkward:Hanging-v0", "log_dir": "run", "checkpoint_minutes": 0}
    job = support.start(None, *command(settings), cwd=tmp_path)
    while not (tmp_path / "hanging").exists() and job.poll() is None:
        time.sleep(0.05)
    for number in (signal.SIGINT, signal.SIGTERM):
        time.sleep(0.8)
        job.send_signal(number)
    result = support.finish(job, 20)
    assert result.returncode == 1 and "A second signal" in result.stderr
    config = tmp_path / "run" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"timeout": 1}))
    assert (
        "stuck"
        in support.run(None, "-m", "ppg_mpi", "eval", "run", status=1, cwd=tmp_path, timeout=60).stderr
    )


def test_eval_says_early_that_episodes_do_not_end(tmp_path, capsys):
    train_fn(**PART | {"env_name": "Pendulum-v1"}, log_dir=tmp_path)
    assert cli.main(["eval", str(tmp_path), "--max_steps=5", "--episodes=17"]) == 0
    assert "None of the first 16 episodes ended within 5 steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (
            {"env_name": "coinrun", "num_envs": 16000, "nstep": 1, "aux_mbsize": 1, "workers": 1},
            "Lower num_envs",
        ),
        ({"hidden_sizes": (16384,) * 8}, "lower hidden_sizes"),
        ({"env_name": "coinrun", "chans": (2048,) * 4}, "lower hidden_sizes, chans"),
        ({"eval_every": 64, "eval_episodes": 10**9}, "Lower eval_episodes"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_made(settings, fix, tmp_path):
    code = "import resource, ppg_mpi; resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9,) * 2); "
    code += f"ppg_mpi.train_fn(**{CARTPOLE | settings})"
    stderr = support.run(None, "-c", code, status=1, cwd=tmp_path, timeout=60).stderr
    assert "InputError: This run needs about" in stderr and fix in stderr


def test_plot_does_not_hold_a_whole_log(tmp_path):
    header = "Misc/InteractCount,EpRewMean" + "".join(f",c{n}" for n in range(30))
    (tmp_path / "progress.csv").write_text(
        "\n".join([header, *(f"{n},1.5" + ",0.123456789" * 30 for n in range(20_000)), ""])
    )
    cli.main(["plot", str(tmp_path), "--until=1"])
    tracemalloc.start()
    try:
        assert cli.main(["plot", str(tmp_path)]) == 0
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "progress.csv").stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_caller_may_have_set_torchs_precision():
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        assert trained(PART).finished
    finally:
        conv.fp32_precision = before


def test_compile_does_not_fall_back_on_eager_code():
    compiled = []

    class Noting(torch.nn.Linear):
        def forward(self, obs):
            return super().forward(obs) + (
                0 if torch.compiler.is_compiling() else compiled.append(False) or 0
            )

    with (
        torch._dynamo.config.patch(recompile_limit=1),
        mock.patch.object(
            Noting,
            "compile",
            lambda self, **options: torch.nn.Module.compile(self, backend="eager", **options),
        ),
    ):
        trained(PART | {"compile": True, "arch": "shared"}, encoder=lambda shape: Noting(shape[0], 4))
    assert len(compiled) == 1  # The trial that finds the encoder's size.


def test_the_mode_may_come_second_as_in_openais_train_fn(tmp_path):
    settings = {name: value for name, value in PROCGEN.items() if name != "env_name"} | {"interacts_total": 1}
    train_fn("coinrun", "easy", **settings, log_dir=tmp_path)
    assert load_policy(tmp_path).config.distribution_mode == "easy"


def test_a_killed_jobs_temporary_files_are_removed(tmp_path):
    train_fn(**PART, log_dir=tmp_path)
    for name in (".progress.csv.partial", ".tmpAb3dE9", ".notes"):
        (tmp_path / name).touch()
    (tmp_path / "checkpoints" / ".partial-0000").mkdir()
    train_fn(log_dir=tmp_path, resume=True)
    assert sorted(path.name for path in tmp_path.rglob(".*")) == [".lock", ".notes"]


def test_a_full_disk_under_tensorboard_is_one_message(tmp_path):
    def fill(row):
        for path in tmp_path.glob("tensorboard/*"):
            path.unlink()
            path.symlink_to("/dev/full")

    with pytest.raises(SharedError, match="No space left"):
        train_fn(**CARTPOLE, log_dir=tmp_path, tensorboard=True, callback=fill)


def test_a_reader_that_goes_away_stops_the_run_with_a_checkpoint(tmp_path):
    job = support.start(None, *command(CARTPOLE | {"log_dir": tmp_path, "interacts_total": 10**9}))
    job.stdout.readline()
    job.stdout.close()
    assert (job.stderr.read(), job.wait(60)) == ("", 75) and (tmp_path / "checkpoints" / "000001").exists()
    read_end, write_end = os.pipe()
    os.close(read_end)
    words = [sys.executable, "-m", "ppg_mpi", "doctor", "--help"]
    assert subprocess.run(words, stdout=write_end, stderr=subprocess.PIPE, env=os.environ).stderr == b""
    os.close(write_end)


def test_new_episodes_can_be_logged_from_a_resume_on(tmp_path):
    train_fn(**PART, log_dir=tmp_path)
    train_fn(**CARTPOLE, log_dir=tmp_path, resume=True, log_new_eps=True)
    assert [row["NewEpNum"] != "" for row in rows(tmp_path)] == [False] * 3 + [True] * 2


def test_a_label_that_the_locale_lacks_ends_no_run():
    words = command(PART | {"log_dir": "none", "label": "Zo\xeb"})
    assert "Finished" in support.run(None, *words, env={"PYTHONIOENCODING": "ascii"}).stdout
