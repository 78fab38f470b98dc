"""Recording videos of a policy, as MP4 or GIF."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ppg_mpi.envs import VecEnv
from ppg_mpi.errors import InputError, install_hint
from ppg_mpi.evaluation.episodes import Episode, Player
from ppg_mpi.runs.files import replacing


def check_video_file(path: Path) -> None:
    """Raise an InputError unless `path` ends in .mp4 or .gif and PyAV is installed."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"A video's name must end in .mp4 or .gif, not {path.name!r}.")
    try:
        import av  # noqa: F401
    except ImportError as error:
        raise InputError(f"Video needs PyAV ({error}). {install_hint('video')}") from None


def record_video(
    player: Player, episodes: Sequence[Episode], path: Path, seconds: float, heartbeat: Callable[[], None]
) -> None:
    """Record the episodes one after another, until they are over or the video is `seconds` long.

    `heartbeat` is called at every step to show that this rank is not stuck.
    """
    # SDL gets dummy drivers, or pygame would look for a display and speakers and print errors.
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    with ExitStack() as stack:
        # The VideoWriter is created at the first frame, when the video's size and frame rate are known.
        writers: list[VideoWriter] = []

        def film(envs: VecEnv) -> None:
            picture = envs.render()
            rate = envs.frames_per_second
            if not writers:
                writers.append(stack.enter_context(filming(path, picture.shape, rate)))
            writers[0].add(picture)
            if writers[0].count >= round(seconds * rate):
                raise _LongEnough

        with suppress(_LongEnough):
            for group in [episodes] if player.task.is_batched else [[episode] for episode in episodes]:
                replace(player, batch_size=1).play(group, heartbeat, film)


class _LongEnough(Exception):
    """Raised to end the episodes once the video has reached its length."""


@contextmanager
def filming(path: Path, shape: tuple[int, ...], frames_per_second: float) -> Iterator["VideoWriter"]:
    """Yield a VideoWriter for frames of shape (height, width, 3).

    The file appears when the block succeeds.
    """
    try:
        with (
            replacing(path) as partial,
            closing(VideoWriter(partial, path.suffix.lower()[1:], shape, frames_per_second)) as writer,
        ):
            yield writer
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Check that its folder is writable."
        ) from None


class VideoWriter:
    """Encodes RGB pictures as they come, so that a long video takes no more memory than a short one."""

    def __init__(self, path: Path, kind: str, shape: tuple[int, ...], frames_per_second: float) -> None:
        import av

        self._av: Any = av
        self.count = 0
        rate = Fraction(frames_per_second).limit_denominator(1000)
        height, width, _ = shape
        self._size = width, height
        gif = kind == "gif"
        self._file = self._av.open(str(path.absolute()), "w", format=kind)
        self._stream = self._file.add_stream("gif" if gif else "libx264", rate=rate)
        self._filters = filters = self._av.filter.Graph()
        source = filters.add_buffer(width=width, height=height, format="rgb24", time_base=1 / rate)
        if gif:
            # Each GIF frame gets its own 256 colours, since one palette for the whole video
            # would show colour banding.
            split = filters.add("split")
            palette = filters.add("palettegen", "stats_mode=single")
            last = filters.add("paletteuse", "new=1:dither=none")
            filters.link_nodes(source, split, last)
            split.link_to(palette, 1, 0)
            palette.link_to(last, 0, 1)
        else:
            # Video players expect yuv420p, which needs an even width and height, with the limited (TV)
            # brightness range. The encoder's own conversion would use the full range, and dark scenes would
            # turn black.
            height = height + height % 2
            width = width + width % 2
            pad = filters.add("pad", f"{width}:{height}")
            scale = filters.add("scale", "out_range=tv")
            last = filters.add("format", "yuv420p")
            filters.link_nodes(source, pad, scale, last)
        last.link_to(filters.add("buffersink"))
        filters.configure()
        codec = self._stream.codec_context
        codec.width = width
        codec.height = height
        codec.pix_fmt = "pal8" if gif else "yuv420p"

    def add(self, picture: np.ndarray) -> None:
        """Append a frame: a uint8 RGB array of shape (height, width, 3)."""
        frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
        # Every frame is resized to the video's size, since the tasks of one run may
        # render at different sizes.
        frame = frame.reformat(*self._size)
        frame.pts = self.count
        self.count += 1
        self._filter_and_encode(frame)

    def close(self) -> None:
        """Encode the remaining frames, and close the file."""
        with self._file:
            self._filter_and_encode(None)
            self._file.mux(self._stream.encode(None))

    def _filter_and_encode(self, frame: Any) -> None:
        self._filters.push(frame)
        while True:
            try:
                filtered = self._filters.pull()
            except (BlockingIOError, EOFError):
                # PyAV raises these errors when its filter graph has no frame ready, or has ended.
                return
            self._file.mux(self._stream.encode(filtered))
