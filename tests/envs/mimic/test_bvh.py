"""BVH files, written here from known poses, come back as those poses."""

import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from ppg_mpi import cli
from ppg_mpi.envs.mimic.clip import Clip, read_motion

CLIP = Clip(None, None, None)
JOINTS = CLIP.character.joints
# The rows are our forward, up and right, in the file's axes.
Y_UP, Z_UP = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]]), np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]])


def world_turns(pose):
    turns, character = {-1: Rotation.identity()}, CLIP.character
    for index, joint in enumerate(JOINTS):
        own = Rotation.identity()
        if index in character.balls:
            own = Rotation.from_quat(
                pose[character.quaternions[character.balls == index][0]], scalar_first=True
            )
        elif index in character.hinges:
            own = Rotation.from_rotvec([0, 0, pose[character.angles[character.hinges == index][0]]])
        turns[index] = turns[joint.parent] * own
    return turns


def as_bvh(axes, order, six_channels):
    """The built-in walk in centimetres, on a skeleton that has other names and rests in a T."""
    rest = {-1: Rotation.identity()}
    for index, joint in enumerate(JOINTS):
        raised = -np.sign(joint.offset[2]) * np.pi / 2 * joint.name.endswith("shoulder")
        rest[index] = rest[joint.parent] * Rotation.from_rotvec([raised, 0, 0])
    offsets = [100 * rest[joint.parent].apply(joint.offset) @ axes for joint in JOINTS]

    depth_first = []

    def hierarchy(index):
        depth_first.append(index)
        channels = [f"{a}position" for a in "XYZ" if six_channels or not index] + [
            f"{a}rotation" for a in order
        ]
        children = [hierarchy(i) for i, joint in enumerate(JOINTS) if joint.parent == index]
        return "\n".join(
            [
                f"{'JOINT' if index else 'ROOT'} rig:{index}",
                f"{{\n\tOFFSET {' '.join(map(str, offsets[index]))}",
                f"\tCHANNELS {len(channels)} {' '.join(channels)}",
                *(children or ["End Site\n{\nOFFSET 0 1 0\n}"]),
                "}",
            ]
        )

    lines = ["HIERARCHY", hierarchy(0), "MOTION", "Frames: 31", "Frame Time: 0.033333"]
    for pose in CLIP.motion.poses:
        turns, row = {i: turn * rest[i].inv() for i, turn in world_turns(pose).items()}, []
        for index in depth_first:
            row += list(offsets[index] if index else 100 * pose[:3] @ axes) * (six_channels or not index)
            local = (turns[JOINTS[index].parent].inv() * turns[index]).as_rotvec() @ axes
            row += list(Rotation.from_rotvec(local).as_euler(order, degrees=True))
        lines.append(" ".join(map(str, row)))
    return "\n".join(lines) + "\n"


@pytest.fixture
def convert(tmp_path):
    def call(text, *flags, names=None):
        names = {f"rig:{i}": joint.name for i, joint in enumerate(JOINTS)} if names is None else names
        (tmp_path / "a.bvh").write_bytes(text.encode())
        (tmp_path / "map.json").write_text(json.dumps(names))
        files = [f"{tmp_path}/a.bvh", f"--map={tmp_path}/map.json", f"--out={tmp_path}/a.txt"]
        return cli.main(["motion", "convert", *files, *flags])

    return call


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (as_bvh(Y_UP, "ZYX", False), []),
        (as_bvh(Z_UP, "YZX", True), ["--up=z", "--scale=0.01"]),
        ("\ufeff" + as_bvh(np.eye(3), "ZYX", False).replace("\n", "\r\n\r\n"), ["--forward=x"]),
    ],
    ids=["y up", "z up", "saved on Windows"],
)
def test_a_round_trip(text, flags, convert, tmp_path):
    assert convert(text, "--loop", *flags) == 0
    motion = read_motion(f"{tmp_path}/a.txt", CLIP.character)
    assert np.abs(CLIP.character.change(motion.poses, CLIP.motion.poses)).max() < 1e-5
    assert motion.loops and motion.duration == pytest.approx(1, abs=1e-4)


def test_a_cut_and_a_joint_that_the_map_leaves_out(convert, tmp_path, capsys):
    names = {f"rig:{i}": joint.name for i, joint in enumerate(JOINTS) if joint.name != "torso"}
    assert convert(as_bvh(Y_UP, "ZYX", False), "--start=0.1", "--end=0.5", names=names) == 0
    motion = read_motion(f"{tmp_path}/a.txt", CLIP.character)
    assert "held straight: torso." in capsys.readouterr().out and not motion.loops
    np.testing.assert_allclose(motion.poses[:, 1], CLIP.motion.poses[3:16, 1], atol=1e-5)
    np.testing.assert_allclose(motion.poses[:, 7], 1)


@pytest.mark.parametrize(
    ("cut", "flags", "names", "message"),
    [
        (-2000, [], None, "declares 31 frames, but has"),
        (-99, [], None, "frame 30 has"),
        (0, [], None, "no line with Frames"),
        (None, [], {}, "moves the character's root"),
        (None, [], {"rig0": "pelvis"}, "Did you mean rig:0"),
        (None, [], {"rig:0": "pelvs"}, "Did you mean pelvis"),
        (None, [], {"rig:0": "pelvis"}, "Give --scale"),
        (None, ["--forward=y"], None, "one axis"),
        (None, ["--start=5"], None, "lasts 1.00 s"),
    ],
)
def test_refusals(cut, flags, names, message, convert, tmp_path, capsys):
    assert convert(as_bvh(Y_UP, "ZYX", False)[:cut], *flags, names=names) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "a.txt").exists()
