"""Run under mpirun with settings as JSON: trains, and prints the speed after the first logged row."""

import json
import os
import sys
import time

from ppg_mpi import train_fn

if __name__ == "__main__":
    rows: list[dict[str, float]] = []
    train_fn(
        **{"log_dir": None, "seed": 0, "device": "cpu"} | json.loads(sys.argv[1]),
        callback=lambda row: rows.append(row | {"now": time.perf_counter()}),
    )
    if rows:
        rows = rows[int(os.environ.get("WARM_UP_ROWS", 0)) :]
        first = rows[0]
        last = rows[-1]
        seconds = last["now"] - first["now"]
        parts = {key for key in last if key.startswith("Time/")} - {"Time/waiting", "Time/slowest_rank"}
        shares = {key: sum(row[key] for row in rows[1:]) / seconds for key in sorted(parts)}
        speed = (last["Misc/InteractCount"] - first["Misc/InteractCount"]) / seconds
        print(json.dumps({"speed": speed, "peak_mb": last["CpuMaxMemory"] / 1e6, "shares": shares}))
