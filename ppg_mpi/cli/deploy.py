"""`ppg-mpi deploy POLICY.onnx --scene SCENE.xml`: test a robot's exported policy in its original scene."""

import argparse
import json
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from ppg_mpi.cli.flags import Parser, user_path
from ppg_mpi.config.values import read_value
from ppg_mpi.envs.imports import installed, require_mujoco
from ppg_mpi.envs.mimic.options import TEST_SECONDS
from ppg_mpi.errors import InputError, install_hint
from ppg_mpi.runs.printing import print_note, print_result

# The sentence that is printed for each optional measurement in the report.
MEASURES = {
    "joint_error": "The joints were {:.3f} rad from the reference on average.",
    "speed_error": "Its velocity was {:.2f} m/s from the command on average.",
    "turn_error": "Its rate of turning was {:.2f} rad/s from the command on average.",
    "foot_lift": "In a typical stride, every foot lifted by {:.3f} m or more.",
}


def main(argv: list[str]) -> int:
    """Run `ppg-mpi deploy` with these flags, and return the exit status."""
    flags = _read_flags(argv)
    require_mujoco()
    if not installed("onnxruntime"):
        raise InputError(f"deploy needs ONNX Runtime. {install_hint('onnx')}")
    from ppg_mpi.motion.deployment import Deployment

    deployment = Deployment(flags.policy, flags.scene)
    if flags.command:
        deployment.steer(np.array(flags.command))
    for note in deployment.notes():
        print_note(note)
    with ExitStack() as stack:
        film = None
        if flags.video:
            from ppg_mpi.evaluation.video import filming
            from ppg_mpi.motion.picture import HEIGHT, WIDTH, SceneCamera

            camera = stack.enter_context(closing(SceneCamera(deployment.scene, deployment.scene.model)))
            writer = stack.enter_context(
                filming(flags.video, (HEIGHT, WIDTH, 3), deployment.metadata["control_hz"])
            )

            def film(data: Any) -> None:
                writer.add(camera.take(data.qpos))

        report = deployment.play(flags.episodes, flags.seconds, flags.seed, flags.push, film)
    if flags.video:
        print_note(f"Wrote {flags.video}")
    if flags.json:
        print_result(json.dumps(report, indent=2))
        return 0
    count = report["episodes"]
    print_result(
        f"The robot fell in {round(report['fell'] * count)} of {count} episodes, which lasted "
        f"{report['seconds']:.1f} s on average."
    )
    for name, value in report.items():
        if name == "foot_lift" and value == 0:
            print_result("At least one foot stayed on the ground.")
        elif name in MEASURES:
            print_result(MEASURES[name].format(value))
        elif name.startswith("fell/"):
            print_result(f"In {name.removeprefix('fell/')} it fell in {value:.0%} of the episodes.")
    return 0


def _read_flags(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="ppg-mpi deploy", description=__doc__)
    add = parser.add_argument
    add("policy", metavar="POLICY", type=user_path, help="the .onnx file that export has written")
    add("--scene", metavar="FILE", type=user_path, required=True, help="the robot's MJCF or URDF file")
    add(
        "--episodes",
        metavar="N",
        default=20,
        help="number of episodes; every clip gets at least one (default: %(default)s)",
    )
    add(
        "--seconds", metavar="S", default=TEST_SECONDS, help="time limit of an episode (default: %(default)s)"
    )
    add("--seed", metavar="N", default=0, help="seed for the starting states (default: %(default)s)")
    add(
        "--command",
        metavar="X,Y,TURN",
        help="for locomotion: m/s forward, m/s to the left, and rad/s (default: a random one every 5 s). "
        "To go backward, write --command=-0.5,0,0",
    )
    add("--push", metavar="V", default=0, help="push the robot once a second, by this many m/s")
    add(
        "--video", metavar="FILE", type=user_path, help="record a video of the first episode, as .mp4 or .gif"
    )
    add("--json", action="store_true", help="print JSON instead of sentences")
    flags = parser.parse_args(argv)
    flags.episodes = read_value("--episodes", flags.episodes, int, ge=1, le=10**6)
    flags.seconds = read_value("--seconds", flags.seconds, float, gt=0, le=86400)
    flags.seed = read_value("--seed", flags.seed, int, ge=0)
    flags.push = read_value("--push", flags.push, float, ge=0, le=100)
    if flags.command is not None:
        flags.command = [
            read_value("--command", one, float, ge=-100, le=100) for one in flags.command.split(",")
        ]
        if len(flags.command) != 3:
            raise InputError("--command needs three numbers: forward, left and turning, such as 0.5,0,0.")
    if flags.video:
        from ppg_mpi.evaluation.video import check_video_file

        check_video_file(flags.video)
    return flags
