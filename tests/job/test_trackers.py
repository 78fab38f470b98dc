"""video_every, wandb and quiet."""

import io
import json
import os
import signal
import struct

import av
import gymnasium
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ppg_mpi import Stop, cli
from ppg_mpi.runs import tracker
from scripts.examples.hover import Hover
from tests.tasks import CARTPOLE, SCHEDULE, Constant, outcome, rows, train_fn

pytestmark = pytest.mark.slow


class Lamp(gymnasium.Env):
    """Its picture is as bright as its episode is old."""

    metadata = {"render_fps": 20}  # noqa: RUF012
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (1,)), gymnasium.spaces.Discrete(2)
    pictures_left = np.inf

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.float32([0]), {}

    def step(self, action):
        self.age += 1
        return np.float32([self.age]), float(action), self.age == 4, False, {}

    def render(self):
        Lamp.pictures_left -= 1
        assert Lamp.pictures_left >= 0, "the screen broke"
        return np.full((32, 48, 3), 60 * self.age, np.uint8)


LAMP = CARTPOLE | {"env_fn": Lamp}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return outcome(train_fn(**LAMP, log_dir=tmp_path_factory.mktemp("plain")).log_dir)


def stop_after(iteration):
    return lambda row: row["Iter"] == iteration and os.kill(os.getpid(), signal.SIGUSR1)


def test_clips_reach_the_folder_and_tensorboard_across_a_resume(tmp_path, plain):
    with pytest.raises(SystemExit, match="75"):
        train_fn(**LAMP, log_dir=tmp_path, video_every=128, tensorboard=True, callback=stop_after(2))
    train_fn(env_fn=Lamp, log_dir=tmp_path, resume=True)
    assert outcome(tmp_path) == plain
    clips = sorted(tmp_path.glob("videos/*.mp4"))
    assert [int(clip.stem) for clip in clips] == [128, 256, 320]
    with av.open(str(clips[-1])) as file:
        brightness = [frame.to_ndarray(format="rgb24").mean() for frame in file.decode(video=0)]
    assert brightness == pytest.approx([0, 60, 120, 180] * 8, abs=6)
    images = EventAccumulator(str(tmp_path / "tensorboard"), {"images": 0}).Reload().Images("video")
    assert [image.step for image in images] == [128, 256, 320]
    gif = Image.open(io.BytesIO(images[0].encoded_image_string))
    assert (gif.size, gif.n_frames) == ((images[0].width, images[0].height), 16) == ((48, 32), 16)


def test_a_run_that_finishes_early_gets_a_last_clip(tmp_path):
    def finish(row):
        raise Stop

    train_fn(**LAMP, log_dir=tmp_path, video_every=1000, callback=finish)
    assert os.listdir(tmp_path / "videos") == ["000000000064.mp4"]


def test_no_picture_is_refused_at_once_and_a_later_failure_only_warns(tmp_path, plain, monkeypatch, capsys):
    with pytest.raises(ValueError, match="video_every cannot record this task"):
        train_fn(**CARTPOLE, env_fn=lambda: Constant(False), log_dir=tmp_path / "run", video_every=1)
    assert os.listdir(tmp_path) == []
    monkeypatch.setattr(Lamp, "pictures_left", 5)
    assert outcome(train_fn(**LAMP, log_dir=tmp_path, video_every=1000).log_dir) == plain
    assert "Could not record the video at 320 steps" in capsys.readouterr().err
    assert os.listdir(tmp_path / "videos") == []


def test_a_simulator_is_filmed_unless_it_allows_no_second_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    task = SCHEDULE | {"workers": 1, "interacts_total": 64, "env_kwargs": {"steps": 3}}
    plain = train_fn(**task, vec_env_fn=Hover, log_dir="plain").log_dir
    filmed = train_fn(**task, vec_env_fn="scripts.examples.hover:Hover", video_every=32).log_dir
    assert outcome(filmed) == outcome(plain) and len(os.listdir(filmed / "videos")) == 2
    assert cli.main(["watch", str(filmed)]) == 0
    assert "hover:Hover: EpRewRecent" in capsys.readouterr().out and "hover-Hover" in filmed.name
    only_one = []
    for setting in ("video_every", "eval_every"):
        only_one.append(Hover(SCHEDULE["num_envs"], 0))
        with pytest.raises(ValueError, match=f"{setting} needs a second simulator"):
            train_fn(**task | {setting: 32}, vec_env_fn=lambda n, _, steps: only_one.pop(), log_dir=setting)


def test_quiet_prints_only_warnings(tmp_path, plain, capsys):
    assert outcome(train_fn(**LAMP, log_dir=tmp_path, quiet=True).log_dir) == plain
    train_fn(**LAMP, log_dir=None, quiet=True, log_info=["absent"])
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("warning: Info/absent is empty")


def wandb_records(path):
    """An offline run's file is a LevelDB log: blocks of 32 KiB, in which a record may have several pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""
        at += -at % 2**15 if -at % 2**15 < 7 else 0


def test_a_resumed_run_continues_its_wandb_run(tmp_path, plain, capsys):
    folder = tmp_path / "run"
    with pytest.raises(SystemExit, match="75"):
        train_fn(**LAMP, log_dir=folder, wandb="team/lamps", video_every=256, callback=stop_after(2))
    train_fn(env_fn=Lamp, log_dir=folder, resume=True)
    assert outcome(folder) == plain and "warning" not in capsys.readouterr().err
    jobs = [list(wandb_records(path)) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]
    runs = [next(record.run for record in job if record.HasField("run")) for job in jobs]
    assert [(run.entity, run.project, run.run_id) for run in runs] == [("team", "lamps", runs[0].run_id)] * 2
    history = [
        {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for job in jobs
        for record in job
        if record.HasField("history")
    ]
    assert [(row["_step"], row["Opt/entropy"]) for row in history if "Iter" in row] == [
        (int(row["Misc/InteractCount"]), float(row["Opt/entropy"])) for row in rows(folder)
    ]
    assert [row["_step"] for row in history if any(name.startswith("video") for name in row)] == [256, 320]


@pytest.mark.parametrize(
    ("library", "message"),
    [
        ("raise OSError('no network')", "OSError: no network"),
        ("import time; time.sleep(999)", "not finished"),
    ],
)
def test_a_tracker_that_fails_or_hangs_costs_one_warning(
    library, message, tmp_path, plain, monkeypatch, capsys
):
    (tmp_path / "wandb.py").write_text(library)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(tracker, "SECONDS_TO_FINISH", 0.1 if "sleep" in library else 60)
    padding = {f"{column}{'x' * 1000}": 0 for column in range(100)}  # More than a pipe holds.
    train_fn(**LAMP, log_dir=tmp_path / "run", wandb="lamps", callback=lambda row: padding)
    (warning,) = capsys.readouterr().err.splitlines()
    assert message in warning and outcome(tmp_path / "run")[1] == plain[1]
