"""`from ppg_mpi.train import train_fn` and `python -m ppg_mpi.train`, as in OpenAI's trainer."""

import sys

from ppg_mpi.job.launch import Result, train_fn

__all__ = ["Result", "train_fn"]

if __name__ == "__main__":
    from ppg_mpi.cli import main

    sys.argv.insert(1, "train")
    sys.exit(main())
