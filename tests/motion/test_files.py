"""Reading DeepMimic's files, and the poses and velocities that come out."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp

from ppg_mpi import Config
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.mimic.files import Table
from ppg_mpi.errors import InputError
from ppg_mpi.motion.deepmimic import DeepMimicCharacter
from ppg_mpi.motion.motion import deepmimic_motion, turned
from ppg_mpi.runs.migration import FORMAT_1_MIMIC_OPTIONS
from tests.motion.creatures import clip_of, local_turns, quadruped, write

TIMES = [0, 0.2, 0.55, 0.65, 0.9]


def motion_of(tables, loop_turns=False):
    return deepmimic_motion(
        Table(tables["motion"], "m"), DeepMimicCharacter(Table(tables["character"], "c")), loop_turns
    )


@given(seed=st.integers(0, 99), within=st.floats(0.001, 0.899), cycles=st.integers(0, 3))
def test_poses_are_slerped_and_cycles_add_their_offset(seed, within, cycles):
    tables = quadruped(seed)
    frames = np.array(tables["motion"]["Frames"])[:, 1:]
    (pose,), _ = motion_of(tables).at(np.array([within + 0.9 * cycles]))
    linear = np.array([np.interp(within, TIMES, column) for column in frames.T])
    np.testing.assert_allclose(
        pose[:3], linear[:3] - [2, 0, 1] + cycles * np.array([4 / 9, 0, -0.2]), atol=1e-9
    )
    np.testing.assert_allclose(pose[27:], linear[27:], atol=1e-9)
    for joint, turn in enumerate(local_turns(pose)[:6]):
        keys = Rotation.concatenate([local_turns(frame)[joint] for frame in frames])
        assert (Slerp(TIMES, keys)(within).inv() * turn).magnitude() < 1e-9


@given(turn=st.floats(0.2, 3) | st.floats(-3, -0.2), within=st.floats(0.001, 0.899), cycles=st.integers(1, 9))
def test_each_cycle_of_a_turning_loop_starts_where_the_last_one_ended(turn, within, cycles):
    tables = quadruped()
    frames = tables["motion"]["Frames"]
    frames[-1][2], frames[-1][4:] = frames[0][2], turned(np.array(frames)[:1, 1:], np.array([turn]))[0, 3:]
    motion = motion_of(tables, loop_turns=True)
    times = np.array([-1e-9, 1e-9, within, within - 0.9 * cycles]) + 0.9 * cycles
    (before, after, pose, first), velocities = motion.at(times)
    np.testing.assert_allclose(after[:3], before[:3], atol=1e-6)
    assert (local_turns(after)[0] * local_turns(before)[0].inv()).magnitude() < 1e-6
    so_far = Rotation.from_rotvec([0, cycles * turn, 0])
    np.testing.assert_allclose(pose[:3] - after[:3], so_far.apply(first[:3] - motion.poses[0, :3]), atol=1e-6)
    np.testing.assert_allclose(
        velocities[2, :6], so_far.apply(velocities[3, :6].reshape(2, 3)).flat, atol=1e-6
    )


def test_a_rough_seam_does_not_bend_a_straight_walk():
    tables = quadruped()
    frames = tables["motion"]["Frames"]
    frames[-1][4:] = turned(np.array(frames)[:1, 1:], np.radians([7]))[0, 3:]
    (pose,), _ = motion_of(tables, loop_turns=True).at(np.array([9 + 1e-9]))
    np.testing.assert_allclose(pose[[0, 2]], [40 / 9, -2], atol=1e-6)


def respelled(node, spell):
    if isinstance(node, dict):
        return {spell(key): respelled(value, spell) for key, value in node.items()}
    return [respelled(item, spell) for item in node] if isinstance(node, list) else node


def rewards(files, **options):
    envs = make_envs("mimic", 2, 0, env_kwargs=files | options)
    return [envs.step(np.ones((2, 19))).reward.tolist() for _ in range(30)]


@pytest.mark.parametrize("spell", [str.lower, lambda key: re.sub("(?<=[a-z])(?=[A-Z])", "_", key).upper()])
def test_keys_are_read_in_any_case(spell, tmp_path):
    tables = quadruped()
    expected = rewards(write(tmp_path, tables))
    assert rewards(write(tmp_path, {name: respelled(one, spell) for name, one in tables.items()})) == expected


@given(data=st.data())
def test_no_misspelled_key_is_ignored(data, tmp_path_factory):
    tables = quadruped()
    keys = set(re.findall(r'"([A-Z]\w+)":', json.dumps(tables))) - {"ID"}
    key = data.draw(st.sampled_from(sorted(keys)))
    wrong = data.draw(st.sampled_from([key[:-1], f"{key}s", key[1] + key[0] + key[2:], "Repeat"]))
    files = write(
        tmp_path_factory.mktemp("keys"), respelled(tables, lambda one: wrong if one == key else one)
    )
    with pytest.raises(InputError, match=f"unknown key '{wrong}'"):
        clip_of(**files)


def test_a_run_from_before_keys_were_checked_still_ignores_a_lower_case_loop(tmp_path):
    tables = quadruped()
    tables["motion"]["loop"] = tables["motion"].pop("Loop")
    files = write(tmp_path, tables)
    assert make_envs("mimic", 1, 0, env_kwargs=files).clip.motions.each[0].loops
    assert not make_envs("mimic", 1, 0, env_kwargs=files | FORMAT_1_MIMIC_OPTIONS).clip.motions.each[0].loops


def test_environments_share_a_clip_until_its_file_changes(tmp_path):
    files = write(tmp_path, quadruped())
    first, second = (make_envs("mimic", 1, seed, env_kwargs=files).clip for seed in (0, 1))
    assert first is second
    path = Path(files["motion"])
    stamps = path.stat()
    path.write_text(path.read_text().replace("0.35,", "0.45,"))
    os.utime(path, ns=(stamps.st_atime_ns, stamps.st_mtime_ns))
    assert make_envs("mimic", 1, 0, env_kwargs=files).clip.motions.each[0].duration == pytest.approx(1)


def test_velocities_are_forward_differences_and_a_clip_that_ends_stands_still():
    tables = quadruped(loop="none")
    frames, expected = np.array(tables["motion"]["Frames"])[:, 1:], []
    for start, end, seconds in zip(frames, frames[1:], np.diff(TIMES), strict=False):
        (root, *before), (later, *after) = local_turns(start), local_turns(end)
        spins = [later * root.inv(), *(a.inv() * b for a, b in zip(before[:5], after, strict=False))]
        change = [end[:3] - start[:3], *(spin.as_rotvec() for spin in spins), end[27:] - start[27:]]
        expected.append(np.concatenate(change) / seconds)
    poses, velocities = motion_of(tables).at(np.array([0, 0.05, 0.8, 0.9, 5]))
    np.testing.assert_allclose(
        velocities[:3], [expected[0], 0.75 * expected[0] + 0.25 * expected[1], expected[3]]
    )
    assert not velocities[4].any()
    np.testing.assert_allclose(poses[4], poses[3])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"Frames"', '// a "walk", café\n/* b\n c */ "Frames"').encode("latin-1"),
        lambda text: text.replace('"Loop"', '"Source": "a//b/*", "RightJoints": [3], "Loop"').encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_motion(saved, tmp_path):
    files = write(tmp_path, quadruped())
    clean, path = clip_of(**files).motions.each[0].poses, Path(files["motion"])
    path.write_bytes(saved(path.read_text()))
    np.testing.assert_array_equal(clip_of(**files).motions.each[0].poses, clean)


@pytest.mark.parametrize(
    ("file", "place", "value", "message"),
    [
        ("motion", ["Frames", 2], [1, 2], "frame 2: the frame has 2 numbers.* needs 32. Correct that frame"),
        ("motion", ["Frames"], [[1] * 44] * 2, "frame 0: the frame has 44 numbers.*another character"),
        ("motion", ["Frames", 3, 5], "0,5", "frame 3: write a list of finite numbers"),
        ("motion", ["Frames", 1, 5], float("nan"), "frame 1: write a list of finite numbers"),
        ("motion", ["Frames", 1, 0], 0, "frame 1: the duration must be above 0"),
        ("motion", ["Frames", 1, slice(8, 12)], [0] * 4, "frame 1: the quaternion of j1 is zero"),
        ("motion", ["Frames", slice(1, 9)], [], "has one frame"),
        ("motion", ["loop"], "none", "has both Loop and loop"),
        ("motion", ["Loops"], "none", "unknown key 'Loops'. Did you mean Loop"),
        ("character", ["Skeleton", "Joints", 3, "TorqueLimit"], 5, "Did you mean TorqueLim"),
        ("controller", ["PDControllers", 4, "UseWorldCoord"], 1, "only a UseWorldCoord of 0"),
        ("controller", ["QueryRate"], 60, "only a QueryRate of 30"),
        ("motion", ["Loop"], "warp", "Did you mean wrap"),
        ("character", ["Skeleton", "Joints", 3, "Type"], "prismatic", r"Joints\[3\]: Type must be one of"),
        ("character", ["Skeleton", "Joints", 3, "Parent"], 7, "Parent must be an earlier"),
        ("character", ["Skeleton", "Joints", 3, "ID"], 7, "ID must be 3"),
        ("character", ["Skeleton", "Joints", 0, "AttachThetaY"], 1, "root cannot have"),
        ("character", ["BodyDefs", 2, "Mass"], 0, r"BodyDefs\[2\]: Mass must be a number of at least"),
        ("character", ["BodyDefs", slice(0, 1)], [], "11 joints and 10 bodies"),
        ("controller", ["PDControllers", slice(0, 1)], [], "10 PD controllers"),
        ("controller", ["PDControllers", 4, "Kp"], -1, "Kp must be"),
    ],
)
def test_a_wrong_entry_is_named_with_its_file(file, place, value, message, tmp_path):
    tables = quadruped()
    node = tables[file]
    for key in place[:-1]:
        node = node[key]
    node[place[-1]] = value
    with pytest.raises(InputError, match=f"{file}.txt.*{message}"):
        clip_of(**write(tmp_path, tables))


def test_broken_swapped_missing_and_endless_files(tmp_path):
    files = write(tmp_path, tables := quadruped())
    rows = [json.dumps(row) for row in tables["motion"]["Frames"]]
    rows[3] = rows[3].replace(",", "", 1)
    (tmp_path / "broken").write_text('{/* [\n */ "Frames": [\n' + ",\n".join(rows) + "]}")
    (tmp_path / "a.bvh").write_text("HIERARCHY\nROOT Hips")
    (tmp_path / "binary").write_bytes(b"\x80\xff" * 9)
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 10**8)
    os.mkfifo(tmp_path / "pipe")
    for name, message in {
        "broken": "line 6, in or after frame 3",
        "character.txt": "has no Frames",
        "a.bvh": "motion convert",
        "binary": "is not JSON",
        "huge": "over 64 MB",
        "pipe": "There is no file",
    }.items():
        with pytest.raises(InputError, match=message):
            clip_of(**files | {"motion": str(tmp_path / name)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"motions": "a"}, "Did you mean motion"),
        ({"physics_hz": 100}, "a multiple of 30"),
        ({"armature": -1}, "from 0 to 10"),
        ({"random_start": "no"}, "true or false"),
        ({"character": "a"}, "Give all three"),
        ({"fall_bodies": ["tors"]}, "Did you mean torso"),
        ({"fall_bodies": [15]}, "no joint"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(InputError, match=message):
        make_envs("mimic", 1, 0, env_kwargs=Config(env_name="mimic", env_kwargs=options).env_kwargs)
