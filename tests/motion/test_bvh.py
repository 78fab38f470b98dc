"""BVH files, written here from known poses, come back as those poses."""

import json
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ppg_mpi import cli
from ppg_mpi.envs.mimic.files import Table
from ppg_mpi.motion import biped, rotations
from ppg_mpi.motion.clip import read_character, read_motion
from ppg_mpi.motion.deepmimic import DeepMimicCharacter
from ppg_mpi.motion.motion import turned
from ppg_mpi.motion.physics import survey
from ppg_mpi.motion.retargeting import conversion
from ppg_mpi.motion.retargeting.bvh import read_recording
from tests.motion.creatures import clip_of, quadruped, write
from tests.motion.recordings import BIPED, TRAITS, WALK, Y_UP, Z_UP, as_bvh

pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")
CHARACTER, PLAIN = BIPED.character, as_bvh()
MAP = {f"rig:{index}": name for index, name in enumerate(CHARACTER.names)}
FROM_THE_ORIGIN = WALK - np.eye(len(WALK[0]))[2] * WALK[0, 2]


def gap(poses, expected=FROM_THE_ORIGIN, character=CHARACTER):
    """The largest difference, in metres or radians."""
    assert len(poses) == len(expected)
    return np.abs(character.change(poses, expected)).max()


@pytest.fixture
def command(tmp_path):
    def call(text, *flags, names=None):
        (tmp_path / "a.bvh").write_bytes(text.encode())
        if names is not None:
            (tmp_path / "map.json").write_text(names if isinstance(names, str) else json.dumps(names))
            flags += (f"--map={tmp_path}/map.json",)
        return cli.main(["motion", "convert", f"{tmp_path}/a.bvh", f"--out={tmp_path}/a.txt", *flags])

    return call


@pytest.fixture
def convert(command, tmp_path):
    def call(text, *flags, names=None, character=None):
        assert command(text, *flags, *[f"--character={character}"] * bool(character), names=names) == 0
        return read_motion(f"{tmp_path}/a.txt", read_character(character))

    return call


@settings(max_examples=12)
@example(traits=TRAITS, rest="along X", axes=Z_UP, unit=1, floor=-3, heading=2, channels="YZXP")
@given(
    traits=st.sets(st.sampled_from(TRAITS)),
    rest=st.sampled_from(["T", "own", "along X"]),
    axes=st.sampled_from([Y_UP, Z_UP, Z_UP * [-1, -1, 1], np.eye(3)]),
    unit=st.sampled_from([0.001, 0.0564, 1]),
    floor=st.floats(-1, 1),
    heading=st.floats(-3, 3),
    channels=st.sampled_from(["pZYX", "PYXZ", "XZYp"]),
)
def test_any_rig_converts_with_no_flags(tmp_path_factory, heading, **rig):
    path = tmp_path_factory.mktemp("bvh") / "a.bvh"
    path.write_text(as_bvh(turned(WALK, np.array([heading])), **rig))
    done = conversion.convert(str(path), CHARACTER, conversion.Choices())
    assert done.sources == {ours: theirs for theirs, ours in MAP.items()}
    assert done.scale == pytest.approx(rig["unit"], rel=1e-4)
    assert gap(done.poses) < 0.01


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode(),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: text.replace("End Site", "End site").replace(" ", "\t").encode(),
        lambda text: text.replace("\n{", " {").replace("rig:", "Bip01 L é ").encode("latin-1"),
        lambda text: text.lower().encode(),
    ],
)
def test_a_file_as_exporters_write_it_gives_the_same_recording(saved, tmp_path):
    (tmp_path / "clean").write_text(PLAIN)
    (tmp_path / "other").write_bytes(saved(PLAIN))
    (clean, _), (other, seconds) = (read_recording(f"{tmp_path}/{name}") for name in ("clean", "other"))
    np.testing.assert_array_equal(other.positions, clean.positions)
    assert seconds == 0.1 and other.parents == clean.parents


def test_position_channels_that_add_to_the_offsets(convert):
    head, rows = as_bvh(channels="PZYX").split("Frame Time: 0.1\n")
    frames = np.loadtxt(rows.splitlines()).reshape(len(WALK), -1, 6)
    frames[:, 1:, :3] = 0
    rows = "\n".join(" ".join(map(str, frame.flat)) for frame in frames)
    assert gap(convert(f"{head}Frame Time: 0.1\n{rows}").poses) < 0.01


@pytest.mark.parametrize(("before", "after"), [(1, 0), (3, 1)])
def test_calibration_frames_are_left_out(before, after, convert, capsys):
    still = WALK[:1].copy()
    still[:, CHARACTER.quaternions[[4, 7]]] = rotations.from_vector(np.array([[-1.6, 0, 0], [1.6, 0, 0]]))
    slow = BIPED.motions.each[0].at(np.arange(11) / 100)[0]
    far_from_its_root = np.vstack([*[still] * before, slow, *[still] * after]) + 20 * np.eye(len(WALK[0]))[0]
    motion = convert(as_bvh(far_from_its_root, traits=["root above"]))
    assert gap(motion.poses, slow) < 0.02
    assert f"Calibration frames left out: {before + after}." in capsys.readouterr().out


def test_other_proportions_stand_on_the_floor_and_the_error_is_printed(convert, tmp_path, capsys):
    tall = biped.character()
    for joint, body in zip(tall["Skeleton"]["Joints"], tall["BodyDefs"], strict=True):
        joint["AttachY"] *= 1.6 if "knee" in joint["Name"] else 1.2
        body["AttachY"] -= 0.04 * ("ankle" in joint["Name"])
    character = DeepMimicCharacter(Table(tall, "tall"))
    sloping = WALK + np.outer(np.linspace(0, 0.04, len(WALK)), np.eye(len(WALK[0]))[1])
    poses = convert(as_bvh(sloping, floor=0.2), **write(tmp_path, {"character": tall})).poses
    clearances, centers = survey(character, poses)
    np.testing.assert_allclose(clearances.min(1), 0, atol=0.002)
    assert np.ptp(centers[:6, 5], axis=0).max() < 0.01  # The right foot stands for six frames.
    assert 0 < float(re.search(r"error is (\S+) cm on average", capsys.readouterr().out)[1]) < 2


def test_a_floor_that_drifts_far_is_levelled(convert):
    poses = np.tile(FROM_THE_ORIGIN[0], (60, 1))
    drifting = poses + np.outer(np.linspace(0, 0.3, 60), np.eye(len(WALK[0]))[1])
    assert gap(convert(as_bvh(drifting)).poses, poses) < 0.01


def test_a_jump_keeps_its_height(convert):
    poses = np.tile(FROM_THE_ORIGIN[0], (21, 1))
    times = np.arange(21) / 30
    poses[:, 1] += np.maximum(0.2 - 4.9 * (times - times[10]) ** 2, 0)
    assert gap(convert(as_bvh(poses).replace("Time: 0.1", "Time: 0.033333")).poses, poses) < 0.01


@pytest.mark.parametrize("axes", [Y_UP, Z_UP])
def test_a_crawl_is_not_stood_upright(axes, convert):
    poses = WALK.copy()
    poses[:, 1], poses[:, 3:7] = 0.3, rotations.from_euler(0, 0, -np.pi / 2)
    root = convert(as_bvh(poses, axes=axes)).poses[:, 3:7]
    assert rotations.angle_between(root, poses[:, 3:7]).max() < 0.01


@pytest.mark.parametrize("turn", [0, 1.5])
def test_a_loop_is_closed_and_keeps_its_turn(turn, convert):
    motion = convert(as_bvh(turned(WALK, np.linspace(0, turn / 0.9, 11))), "--loop", "--end=0.9")
    before, after = motion.at(motion.duration + np.array([-1e-7, 1e-7]))[0]
    assert gap(before[None], after[None]) < 1e-4 and motion.cycle_turn == pytest.approx(turn, abs=0.01)


@pytest.mark.parametrize(
    ("rig", "flags", "names"),
    [
        ({"axes": Z_UP, "channels": "PYZX"}, ["--up=z", "--scale=0.01"], MAP),
        ({"axes": np.eye(3)}, ["--forward=x"], {key[4:]: name.upper() for key, name in MAP.items()}),
    ],
)
def test_a_map_and_flags(rig, flags, names, convert):
    motion = convert(as_bvh(**rig), "--loop", *flags, names=names)
    assert gap(motion.poses) < 0.01 and motion.loops and motion.duration == pytest.approx(1)


def test_forward_keeps_the_files_heading_and_scale_sets_the_stride(convert):
    poses = convert(PLAIN, "--forward=x", "--scale=0.02").poses
    np.testing.assert_allclose(poses[-1, [0, 2]], [0, 1.4], atol=0.01)


def test_a_cut_and_a_joint_that_the_map_leaves_out(convert, capsys):
    motion = convert(PLAIN, "--start=0.1", "--end=0.5", names={k: v for k, v in MAP.items() if v != "torso"})
    assert "held straight: torso." in capsys.readouterr().out and not motion.loops
    np.testing.assert_allclose(motion.poses[:, 1], WALK[1:6, 1], atol=0.003)
    np.testing.assert_allclose(motion.poses[:, 7], 1)


def test_a_creature_that_is_no_humanoid_follows_its_map(convert, tmp_path):
    files = write(tmp_path, quadruped())
    clip = clip_of(**files)
    text, names = (
        as_bvh(clip.motions.each[0].poses, clip.character, rest="own"),
        {f"rig:{i}": i for i in range(11)},
    )
    poses = convert(text, "--up=y", "--forward=z", names=names, character=files["character"]).poses
    ours, theirs = (survey(clip.character, one)[1] for one in (poses, clip.motions.each[0].poses))
    np.testing.assert_allclose(ours - ours[:, :1], theirs - theirs[:, :1], atol=1e-4)


def test_a_character_that_cannot_take_the_poses_is_refused(command, tmp_path, capsys):
    stiff = biped.character()
    for joint in stiff["Skeleton"]["Joints"]:
        joint["LimLow0"] = joint["LimHigh0"] = 2.5
    assert command(PLAIN, "--character", write(tmp_path, {"character": stiff})["character"]) == 2
    assert "cannot take the poses" in capsys.readouterr().err


_ARMLESS = re.sub(r"(JOINT rig:(7|13)\n\{\n\tOFFSET)[^\n]*", r"\1 0 0 0", PLAIN)
_LYING_STILL = np.tile(np.r_[5, 5, 5, rotations.from_euler(0, 0, -np.pi / 2), WALK[0, 7:]], (2, 1))
REFUSALS = {
    "declares 11 frames, but has": (PLAIN[:-2000], [], None),
    "frame 10 has": (PLAIN[:-99], [], None),
    "frame 10 has a number that is not finite": (PLAIN.rpartition(" ")[0] + " nan", [], None),
    "no lines with MOTION": ("", [], None),
    "line 4 has 'OFSET": (PLAIN.replace("OFFSET", "OFSET"), [], None),
    "rig:0 must list 6 different": (PLAIN.replace("Yposition", "Xposition"), [], None),
    "a { without its }": (PLAIN.replace("}", "", 1), [], None),
    "does not show two arms and legs": (_ARMLESS, [], None),
    "bones have no length": (re.sub("OFFSET.*", "OFFSET 0 0 0", PLAIN), [], MAP),
    "two arms and legs, and": (
        PLAIN.replace("OFFSET 23.0", "OFFSET 33.0").replace("OFFSET 22.0", "OFFSET 12.0"),
        [],
        None,
    ),
    "Give --up=y or --up=z": (as_bvh(_LYING_STILL), [], None),
    "no joint that moves the root": (PLAIN, [], {}),
    "Did you mean rig:0": (PLAIN, [], {"rig0": "pelvis"}),
    "Did you mean pelvis": (PLAIN, [], {"rig:0": "pelvs"}),
    "has rig:1 and rig:1": (PLAIN.replace("rig:2", "rig:1"), [], {"rig:1": "torso"}),
    "has rig:1 and other:1": (PLAIN.replace("rig:2", "other:1"), [], {"1": "torso"}),
    "gives torso both rig:1 and rig:2": (PLAIN, [], {"rig:1": "torso", "rig:2": "torso"}),
    "gives 'rig:0' twice": (PLAIN, [], '{"rig:0": "pelvis", "rig:0": "torso"}'),
    "right shoulder and the right elbow in one place": (_ARMLESS, [], MAP),
    "Give --scale": (_ARMLESS, ["--up=y"], {"rig:0": "pelvis"}),
    "the same axis": (PLAIN, ["--forward=y"], None),
    "lasts 1.00 s": (PLAIN, ["--start=5"], None),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, command, tmp_path, capsys):
    text, flags, names = REFUSALS[message]
    assert command(text, *flags, names=names) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "a.txt").exists()
