"""Writes TensorBoard event files in the caller's thread, so that a full disk raises an ordinary OSError."""

import importlib.util
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from ppg_mpi.errors import InputError

SUFFIX = ".ppg_mpi"


def require_tensorboard() -> None:
    """Raise InputError unless TensorBoard is installed."""
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("tensorboard is not installed. Run: pip install tensorboard")


class EventFile:
    """A new TensorBoard event file in `folder`.

    Event files that this package wrote there earlier are deleted.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for old in folder.glob(f"events.*{SUFFIX}"):
            old.unlink()
        self._path = folder / f"events.out.tfevents.{time.time():.6f}{SUFFIX}"
        self._write(file_version="brain.Event:2")

    def add(self, scalars: Mapping[str, float], step: int) -> None:
        """Log scalars, by tag, at this step."""
        self._write(
            step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in scalars.items()]}
        )

    def add_gif(self, gif: bytes, step: int) -> None:
        """Log an animated GIF under the tag "video"."""
        width, height = struct.unpack_from("<HH", gif, 6)
        image = {"width": width, "height": height, "colorspace": 3, "encoded_image_string": gif}
        self._write(step=step, summary={"value": [{"tag": "video", "image": image}]})

    def _write(self, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
