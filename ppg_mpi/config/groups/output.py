"""What a run writes and prints."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError

NEED_A_FOLDER = ("tensorboard", "wandb", "eval_every", "snapshot_every", "video_every")


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Group):
    title = "Output"

    log_dir: str | None = setting(
        "auto", "the run folder; auto is a new one under runs/, and none writes nothing", bookkeeping=True
    )
    label: str | None = setting(None, "the run's group in plots and tables", bookkeeping=True)
    checkpoint_minutes: float = setting(10.0, "minutes between checkpoints", ge=0, bookkeeping=True)
    lossy_resume: bool = setting(
        False, "resume although the checkpoint lacks something that your objects held", bookkeeping=True
    )
    fresh_episodes: bool = setting(
        False, "at this resume, start new episodes on new seeds, to get past a failure", bookkeeping=True
    )
    env_restarts: int = setting(
        0, "how many failures of an environment the run survives, by making it anew", ge=0, bookkeeping=True
    )
    log_new_eps: bool = setting(
        False, "also log the episodes that ended since the last row", bookkeeping=True
    )
    log_wrapped_rewards: bool = setting(
        False, "log and evaluate the rewards as wrappers give them, and not the task's own", bookkeeping=True
    )
    log_info: tuple[str, ...] | None = setting(
        None, "entries of `info` at an episode's last step, to log as Info/<name>", bookkeeping=True
    )
    tensorboard: bool = setting(False, "also write the logs for TensorBoard", bookkeeping=True)
    wandb: str | None = setting(None, "also log to this Weights & Biases [ENTITY/]PROJECT", bookkeeping=True)
    quiet: bool = setting(False, "print no progress lines", bookkeeping=True)
    video_every: int | None = setting(None, "steps between the clips in videos/", ge=1, bookkeeping=True)
    snapshot_every: int | None = setting(
        None, "steps between the weights kept in snapshots/", ge=1, bookkeeping=True
    )
    eval_every: int | None = setting(
        None, "steps between held-out scores in eval.csv", ge=1, bookkeeping=True
    )
    eval_episodes: int = setting(128, "episodes in each of those scores", ge=1, bookkeeping=True)

    def _check(self) -> None:
        if self.log_dir is None and (unmet := [name for name in NEED_A_FOLDER if getattr(self, name)]):
            raise InputError(f"{unmet[0]} writes to the run folder. Give a log_dir.")
