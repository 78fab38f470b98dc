"""The runs behind docs/robots.md: real robots learn with the presets, and are judged in their own scenes.

python -m scripts.robot_trials FOLDER --robots MENAGERIE --walk WALK.bvh --clips G1_CLIPS

It trains each trial that has no result in FOLDER yet, on 2 ranks, and prints a table. A trial that was
stopped is resumed. The status is 1 if any misses its goal. Each also leaves a film of its first episode.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from ppg_mpi.config.presets import PRESETS

HUMANOIDS = ("unitree_g1", "unitree_h1", "booster_t1", "apptronik_apollo")
G1_CLIPS = ("walk", "wave", "jumpjack")
MOST_FALLS = 0.1  # while following a clip. Under commands, there must be none.
LARGEST_ERROR = 0.2  # m/s and rad/s
LEAST_FOOT_LIFT = 0.03
COMMAND = (sys.executable, "-m", "ppg_mpi")


class Trial(NamedTuple):
    robot: str
    clip: str | None  # None follows commands.
    minutes: float  # that training may take
    samples: int | None = None  # None is the preset's.

    @property
    def name(self) -> str:
        return f"{self.robot}-{self.clip or 'commands'}"


TRIALS = [
    Trial("unitree_go2", None, 10),
    *(Trial(robot, "recording", 20) for robot in HUMANOIDS),
    *(Trial("unitree_g1", clip, 20) for clip in G1_CLIPS),
    Trial("unitree_g1", None, 45, 16_000_000),
]


def run(*command: Any) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def make(trial: Trial, flags: argparse.Namespace) -> dict[str, Any]:
    place = flags.folder / trial.name
    place.mkdir(parents=True, exist_ok=True)
    scene = flags.robots / trial.robot / "scene.xml"
    options = {"character": str(scene)}
    if trial.clip == "recording":
        options["motion"] = str(place / "walk.csv")
        if not (place / "walk.csv").exists():
            print(
                run(
                    *COMMAND,
                    "motion",
                    "convert",
                    flags.walk,
                    "--character",
                    scene,
                    "--out",
                    options["motion"],
                )
            )
    elif trial.clip:
        options["motion"] = str(flags.clips / f"{trial.clip}.csv")
    preset = "robot" if trial.clip else "locomotion"
    samples = round(flags.share * (trial.samples or PRESETS[preset]["interacts_total"]))
    settings = [
        "--preset",
        preset,
        "--env_kwargs",
        json.dumps(options),
        "--interacts_total",
        samples,
        "--seed",
        0,
    ]
    is_resumed = (place / "run" / "checkpoints").exists()
    start = time.monotonic()
    run("mpirun", "-np", 2, *COMMAND, "train", *settings, "--log_dir", place / "run", "--resume")
    # The time before a stop is not known.
    minutes = None if is_resumed else (time.monotonic() - start) / 60
    run(*COMMAND, "export", place / "run", "--out", place / "policy.onnx")
    deploy = [*COMMAND, "deploy", place / "policy.onnx", "--scene", scene]
    report = json.loads(run(*deploy, "--json"))
    run(*deploy, "--episodes", 1, "--seconds", flags.film_seconds, "--video", place / "film.mp4")
    return {"samples": samples, "minutes": minutes} | report


def meets_its_goal(trial: Trial, result: dict[str, Any]) -> bool:
    if result["minutes"] is None or result["minutes"] > trial.minutes:
        return False
    if trial.clip:
        return result["fell"] <= MOST_FALLS
    follows = max(result["speed_error"], result["turn_error"]) <= LARGEST_ERROR
    return follows and not result["fell"] and result.get("foot_lift", 0) >= LEAST_FOOT_LIFT


def row(trial: Trial, result: dict[str, Any]) -> str:
    minutes = result["minutes"]
    measures = ("joint_error", "speed_error", "turn_error", "foot_lift")
    cells = [
        trial.name,
        f"{result['samples']:,}",
        f"{minutes:.1f}" if minutes else "unknown",
        f"{result['samples'] / minutes / 60:,.0f}" if minutes else "unknown",
        f"{round(result['fell'] * result['episodes'])} of {result['episodes']}",
        ", ".join(f"{name} {result[name]:.3f}" for name in measures if name in result),
        "yes" if meets_its_goal(trial, result) else "no",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path)
    add("--robots", type=Path, required=True, help="MuJoCo Menagerie's folder")
    add("--walk", type=Path, required=True, help="a BVH recording of a walk")
    add("--clips", type=Path, required=True, help=f"the folder of the G1's {', '.join(G1_CLIPS)}.csv")
    add("--only", default="", metavar="PATTERN", help="of trials' names, such as go2 or commands")
    add("--share", type=float, default=1, help="train on this share of the samples")
    add("--film_seconds", type=float, default=6)
    flags = parser.parse_args()
    results = {}
    for trial in (one for one in TRIALS if re.search(flags.only, one.name)):
        file = flags.folder / trial.name / "result.json"
        if not file.exists():
            file.write_text(json.dumps(make(trial, flags), indent=2))
        results[trial] = json.loads(file.read_text())
        print(row(trial, results[trial]), file=sys.stderr, flush=True)
    if not results:
        parser.error(f"--only fits none of {', '.join(trial.name for trial in TRIALS)}")
    print("| trial | samples | minutes | samples a second | fell | measures | meets its goal |")
    print("|---" * 7 + "|")
    for trial, result in results.items():
        print(row(trial, result))
    return int(not all(meets_its_goal(*pair) for pair in results.items()))


if __name__ == "__main__":
    sys.exit(main())
