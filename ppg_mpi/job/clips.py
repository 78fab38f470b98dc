"""Recording videos of the policy during training, for `video_every`."""

import itertools
from pathlib import Path
from tempfile import TemporaryDirectory

from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.evaluation.episodes import TRAINING_SEED, Player, held_out_levels, plan_episodes
from ppg_mpi.evaluation.video import check_video_file, filming, record_video
from ppg_mpi.models.build import frozen_copy
from ppg_mpi.state.generators import borrowed_generators
from ppg_mpi.training.loop import TrainingLoop

SECONDS = 10.0
MOST_EPISODES = 8
# GIFs are kept small, because TensorBoard holds every one in memory.
GIF_SIDE = 256  # GIF_SIDE is in pixels.
GIF_FPS = 10


class Camera:
    """Records the videos of a run. All show the same episodes, so they differ only by what was learned."""

    def __init__(self, trainer: TrainingLoop) -> None:
        self._trainer = trainer
        self._task = trainer.setup.task.for_evaluation()
        self._episodes = plan_episodes(self._task, held_out_levels(self._task), MOST_EPISODES, TRAINING_SEED)
        check_video_file(Path("clip.mp4"))
        try:
            # Record one frame now, so that a rendering problem shows before training starts.
            with TemporaryDirectory() as folder:
                self._record(Path(folder, "clip.mp4"), seconds=0)
        except InputError as error:
            raise InputError(f"video_every cannot record this task. {error}") from None
        except Exception as error:
            if not self._task.is_batched or isinstance(error, SharedError):
                raise
            raise InputError(
                f"video_every needs a second simulator, and making or drawing it failed: {error!r:.200}. "
                "If a process can hold only one, use snapshot_every, and then eval --video."
            ) from error

    def film(self, path: Path, with_gif: bool) -> None:
        """Record an MP4 video of the current policy at `path`. `with_gif` also writes a small GIF of it."""
        self._record(path, SECONDS)
        if with_gif:
            _write_small_gif(path)

    def _record(self, path: Path, seconds: float) -> None:
        trainer = self._trainer
        task = self._task
        with trainer.runtime.active(), borrowed_generators():
            model = frozen_copy(trainer.model)
            player = Player(
                model,
                task,
                task.scoring.deterministic,
                wrappers=trainer.wrapper_state,
                opponents=trainer.config.opponents,
            )
            record_video(player, self._episodes, path, seconds, trainer.world.heartbeat)


def _write_small_gif(clip: Path) -> None:
    import av

    with av.open(str(clip)) as file:
        stream = file.streams.video[0]
        rate = float(stream.average_rate or 1)
        codec = stream.codec_context
        scale = min(1, GIF_SIDE / max(codec.width, codec.height))
        height = max(1, round(codec.height * scale))
        width = max(1, round(codec.width * scale))
        stride = max(1, round(rate / GIF_FPS))
        with filming(clip.with_suffix(".gif"), (height, width, 3), rate / stride) as gif:
            for frame in itertools.islice(file.decode(stream), 0, None, stride):
                gif.add(frame.to_ndarray(width=width, height=height, format="rgb24"))
