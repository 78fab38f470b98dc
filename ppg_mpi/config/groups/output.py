"""What a run writes and prints."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError

NEED_A_FOLDER = ("tensorboard", "wandb", "eval_every", "snapshot_every", "video_every")


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Group):
    """The settings for logs, checkpoints, videos and evaluation during training."""

    title = "Output"

    log_dir: str | None = setting(
        "auto",
        "the run folder; auto creates a new folder under runs/, and none writes no files",
        bookkeeping=True,
    )
    label: str | None = setting(
        None, "a name for the run in plots and tables; runs with the same label are grouped", bookkeeping=True
    )
    checkpoint_minutes: float = setting(10.0, "minutes between checkpoints", ge=0, bookkeeping=True)
    lossy_resume: bool = setting(
        False,
        "resume even if the checkpoint lacks some state of your own objects, such as an extension",
        bookkeeping=True,
    )
    fresh_episodes: bool = setting(
        False,
        "when resuming, start new episodes with new seeds, to get past an environment's failure",
        bookkeeping=True,
    )
    env_restarts: int = setting(
        0,
        "how many environment failures the run survives by creating the environment again",
        ge=0,
        bookkeeping=True,
    )
    log_new_eps: bool = setting(
        False,
        "also log statistics of only the episodes that ended since the previous log row",
        bookkeeping=True,
    )
    log_wrapped_rewards: bool = setting(
        False,
        "log and evaluate the rewards after the environment's wrappers, instead of the task's raw rewards",
        bookkeeping=True,
    )
    log_info: tuple[str, ...] | None = setting(
        None, "entries of `info` at an episode's last step, to log as Info/<name>", bookkeeping=True
    )
    tensorboard: bool = setting(False, "also write the logs for TensorBoard", bookkeeping=True)
    wandb: str | None = setting(None, "also log to this Weights & Biases [ENTITY/]PROJECT", bookkeeping=True)
    quiet: bool = setting(False, "print no progress lines", bookkeeping=True)
    video_every: int | None = setting(
        None, "record a video of the policy in videos/ every this many steps", ge=1, bookkeeping=True
    )
    snapshot_every: int | None = setting(
        None, "save the weights in snapshots/ every this many steps", ge=1, bookkeeping=True
    )
    eval_every: int | None = setting(
        None,
        "evaluate the policy on held-out episodes every this many steps, and log the score in eval.csv",
        ge=1,
        bookkeeping=True,
    )
    eval_episodes: int = setting(128, "episodes in each evaluation", ge=1, bookkeeping=True)

    def _check(self) -> None:
        if self.log_dir is None and (unmet := [name for name in NEED_A_FOLDER if getattr(self, name)]):
            raise InputError(f"{unmet[0]} writes to the run folder. Give a log_dir.")
