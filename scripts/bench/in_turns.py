"""A rank of one side of against_release.py. It trains when it is told to, and answers with the time taken."""

import json
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Client

if __name__ == "__main__":
    # It connects first, so that a failure below closes the connection and ends the benchmark.
    with Client(sys.argv[1]) as connection, suppress(EOFError):
        from ppg_mpi import Config, Trainer
        from scripts.bench.batched_trainers import TASKS

        settings = json.loads(sys.argv[2]) | {"seed": 0, "threads": 1, "device": "cpu", "log_dir": None}
        settings["interacts_total"] = 10**9
        make_envs = TASKS.get(settings.pop("task", None))
        config = Config.from_preset(settings.pop("preset", None), **settings)
        with Trainer(config, vec_env_fn=make_envs) as trainer:
            while iterations := connection.recv():
                start = time.perf_counter()
                for _ in range(iterations):
                    trainer.step()
                connection.send(time.perf_counter() - start)
