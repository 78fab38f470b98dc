"""`ppg-mpi motion`: play a clip, convert one from BVH, or write out the built-in biped's files."""

import json
import os
from contextlib import closing
from pathlib import Path

import numpy as np

from ppg_mpi.cli.flags import Parser, user_path
from ppg_mpi.config.values import read_value
from ppg_mpi.envs.imports import installed, require_mujoco
from ppg_mpi.envs.mimic.files import as_text, read_table
from ppg_mpi.envs.mimic.options import DEFAULT_FPS, Options
from ppg_mpi.envs.mimic.sources import is_robot_file
from ppg_mpi.errors import InputError, install_hint
from ppg_mpi.motion import biped
from ppg_mpi.motion.retargeting.skeleton import AXES
from ppg_mpi.runs.printing import print_result

VIDEO_FPS = 30
CHARACTER_HELP = "an MJCF or URDF file, or DeepMimic's character file (default: the built-in biped)"


def main(argv: list[str]) -> int:
    """Run `ppg-mpi motion` with these arguments, and return the exit status."""
    commands = {"play": _play, "convert": _convert, "example": _example}
    parser = Parser(prog="ppg-mpi motion", description=__doc__)
    parser.add_argument("command", choices=commands, help="each command has its own --help")
    command = parser.parse_args(argv[:1]).command
    commands[command](
        Parser(prog=f"ppg-mpi motion {command}", description=commands[command].__doc__), argv[1:]
    )
    return 0


def _play(parser: Parser, argv: list[str]) -> None:
    """Record a video of a motion clip, without simulating physics."""
    add = parser.add_argument
    add(
        "motion",
        nargs="?",
        type=user_path,
        help="a motion file, or a robot's .csv or .npz (default: the built-in walk)",
    )
    add("--character", metavar="FILE", type=user_path, help=CHARACTER_HELP)
    add("--fps", metavar="N", default=DEFAULT_FPS, help="a CSV's frames a second (default: %(default)s)")
    add(
        "--quaternion",
        choices=("wxyz", "xyzw"),
        help="the order of a CSV's quaternions (default: the order in which the character is upright)",
    )
    add("--video", metavar="FILE", type=user_path, required=True, help="the .mp4 or .gif to write")
    add(
        "--seconds",
        metavar="S",
        help="length of the video (default: the clip once, or a looping clip three times)",
    )
    flags = parser.parse_args(argv)
    from ppg_mpi.evaluation.video import check_video_file, filming

    seconds = read_value("--seconds", flags.seconds, float | None, gt=0, le=3600)
    fps = read_value("--fps", flags.fps, float, ge=1, le=10_000)
    check_video_file(flags.video)
    require_mujoco()
    from ppg_mpi.motion.clip import read_character, read_motion
    from ppg_mpi.motion.picture import COLORS, HEIGHT, WIDTH, Camera

    character = read_character(flags.character and str(flags.character))
    motion = read_motion(
        flags.motion and str(flags.motion), character, Options(fps=fps, quaternion=flags.quaternion)
    )
    seconds = seconds or min(motion.duration * (3 if motion.loops else 1), 3600)
    with (
        closing(Camera(character, COLORS[1:])) as camera,
        filming(flags.video, (HEIGHT, WIDTH, 3), VIDEO_FPS) as writer,
    ):
        for frame in range(max(1, round(seconds * VIDEO_FPS))):
            writer.add(camera.take(list(motion.at(np.array([frame / VIDEO_FPS]))[0])))
    print_result(
        f"Wrote {flags.video}. The clip has {len(motion.poses):,} frames, and lasts {motion.duration:.2f} s."
    )


def _convert(parser: Parser, argv: list[str]) -> None:
    """Convert a BVH recording to a motion file for a character, or to a CSV for a robot."""
    add = parser.add_argument
    add("bvh", type=user_path, help="the BVH file to convert")
    add("--character", metavar="FILE", type=user_path, help=CHARACTER_HELP)
    add(
        "--map",
        metavar="FILE",
        type=user_path,
        help="a JSON file that maps the BVH's joint names to the character's (default: match the skeletons "
        "by shape)",
    )
    add("--out", metavar="FILE", type=user_path, required=True, help="the motion file to write")
    add("--scale", metavar="X", help="metres per unit of the file (default: match the legs' lengths)")
    add("--up", choices=AXES, help="the file's up axis (default: found from the motion)")
    add(
        "--forward",
        choices=AXES,
        help="the file's axis that becomes X (default: the direction that the clip faces at its start)",
    )
    add("--start", metavar="S", default=0, help="leave out what comes before this second")
    add("--end", metavar="S", help="leave out what comes after this second")
    add("--loop", action="store_true", help="mark the clip as one that repeats")
    flags = parser.parse_args(argv)
    scale = read_value("--scale", flags.scale, float | None, gt=0)
    start = read_value("--start", flags.start, float, ge=0)
    end = read_value("--end", flags.end, float | None, gt=start)
    is_robot = is_robot_file(flags.character)
    suffixes = (".csv", ".bvh") if is_robot else (".txt", ".json", ".bvh")
    if flags.out.suffix.lower() not in suffixes:
        kind = "A robot's clip" if is_robot else "Only a robot's clip is a CSV. Another character's"
        raise InputError(f"{kind} is written as {' or '.join(suffixes)}. End --out in one of those.")
    _require_new([flags.out])
    require_mujoco()
    if not installed("mink"):
        raise InputError(f"Converting BVH needs mink. {install_hint('mimic')}")
    from ppg_mpi.motion.clip import read_character
    from ppg_mpi.motion.retargeting.conversion import Choices, convert
    from ppg_mpi.motion.writing import motion_text

    character = read_character(flags.character and str(flags.character))
    table = flags.map and read_table(str(flags.map))
    done = convert(
        str(flags.bvh), character, Choices(table, scale, flags.up, flags.forward, start, end, flags.loop)
    )
    _write_new({flags.out: motion_text(flags.out, done.poses, character, done.frame_seconds, flags.loop)})
    if flags.out.suffix.lower() == ".csv":
        options = {"fps": DEFAULT_FPS, "quaternion": "wxyz", "loop": flags.loop}
        print_result(f"For env_kwargs: {json.dumps(options)}")
        if not flags.loop:
            print_result("Those are the defaults, so you can leave them out.")
    print_result(f"{len(done.poses):,} frames, with {done.up} up, at {done.scale:.4g} m per unit.")
    if done.calibration_frames:
        print_result(f"Calibration frames left out: {done.calibration_frames}.")
    joint_map = {theirs: ours for ours, theirs in done.sources.items()}
    print_result(f"The map: {json.dumps(joint_map, ensure_ascii=False)}")
    if done.held:
        print_result(f"Not in the map, and so held straight: {', '.join(done.held)}.")
    errors = np.array(list(done.errors.values()))
    joint, frame = np.unravel_index(errors.argmax(), errors.shape)
    print_result(
        f"The fit's error is {100 * errors.mean():.1f} cm on average, and at most "
        f"{100 * errors.max():.1f} cm ({list(done.errors)[joint]}, frame {frame})."
    )
    if done.findings:
        print_result(f"Checked: {'; '.join(done.findings)}.")


def _example(parser: Parser, argv: list[str]) -> None:
    """Write the built-in biped's character, controller and walking clip, as example files."""
    add = parser.add_argument
    add("folder", type=user_path, help="the folder to write them to")
    flags = parser.parse_args(argv)
    contents = {"character": biped.character(), "controller": biped.controller(), "walk": biped.walk()}
    _write_new({flags.folder / f"{name}.txt": as_text(content) for name, content in contents.items()})


def _require_new(paths: list[Path]) -> None:
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} exists already. Delete it, or give the output another name.")


def _write_new(contents: dict[Path, str]) -> None:
    _require_new(list(contents))
    for path, content in contents.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Give the output a writable path."
            ) from None
        print_result(f"Wrote {path}.")
