"""A sweep's runs without their processes, each of which would take seconds to start."""

import types
from contextlib import redirect_stderr, redirect_stdout

from ppg_mpi import cli
from ppg_mpi.sweeps import sweep


class InlineProcess:
    """Trains before it returns."""

    def __init__(self, words, stdout, **_):
        with redirect_stdout(stdout), redirect_stderr(stdout):
            self.status = cli.main(words[3:])

    def poll(self):
        return self.status

    def terminate(self):
        pass

    wait = poll


def start_runs_with(process, monkeypatch):
    monkeypatch.setattr(sweep, "subprocess", types.SimpleNamespace(Popen=process, DEVNULL=None))
    monkeypatch.setattr(sweep.Sweep, "poll_seconds", 0)
