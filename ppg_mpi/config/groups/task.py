"""Which task a run trains on, and for how long."""

from dataclasses import dataclass
from typing import Any

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.config.values import TaskNames
from ppg_mpi.envs import canonical_name, check_procgen_settings, is_procgen
from ppg_mpi.envs.task import UNNAMED, complete_options
from ppg_mpi.envs.task_lists import check_list, names_in


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Group):
    """The settings that choose the environment, the seed and the length of the run."""

    title = "Task"

    env_name: TaskNames = setting(  # noqa: RUF009
        "coinrun",
        "the task: a Procgen game, mimic, a Gymnasium or gym id, module:Id, module:function, envpool:TASK "
        "or openspiel:GAME; or several, separated by commas. procgen means all 16 Procgen games",
    )
    vec_env_fn: str | None = setting(
        None,
        "in place of env_name, a module:function that takes (num_envs, seed) and returns a batched simulator",
    )
    env_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "a JSON object of options that are passed to the environment", hashable=False
    )
    action_mask: bool | None = setting(
        None,
        "take only the actions that the environment marks as legal; none turns this on if the "
        "environment offers a mask",
    )
    atari: bool = setting(
        False, "Atari's standard preprocessing: no-ops, frame skip, 84 x 84 greyscale, 4 stacked frames"
    )
    frame_stack: int | None = setting(
        None,
        "stack this many of the latest observations as the policy's input; none is 1, or 4 with atari",
        ge=1,
        le=256,
    )
    opponents: float = setting(
        0.0, "in self-play, the fraction of games played against earlier snapshots of the policy", ge=0, le=1
    )
    distribution_mode: str = setting(
        "hard",
        "Procgen's difficulty",
        choices=("easy", "hard", "extreme", "memory", "exploration"),
        needs="procgen",
    )
    num_levels: int = setting(
        0, "number of Procgen levels to train on; 0 is all levels", ge=0, lt=2**31, needs="procgen"
    )
    start_level: int = setting(0, "the first Procgen level to train on", ge=0, lt=2**31, needs="procgen")
    interacts_total: int = setting(
        100_000_000,
        "total environment steps to train for, over all workers; 0 only runs behaviour cloning on the "
        "demonstrations",
        ge=0,
        may_rise=True,
    )
    stop_at_return: float | None = setting(
        None,
        "finish early, once the recent mean return (EpRewRecent) is confidently at or above this value",
        bookkeeping=True,
    )
    seed: int | None = setting(
        None, "seed for all random numbers; none picks a random seed and logs it", ge=0
    )
    env_version: int = setting(
        2,
        "version of the rules for reading environments' episodes, masks and spaces; a saved run keeps "
        "its own",
        ge=1,
        le=2,
    )

    def env_options(self) -> dict[str, Any]:
        """Return the settings that `make_envs` takes as keyword arguments."""
        names = (
            "distribution_mode",
            "num_levels",
            "start_level",
            "env_kwargs",
            "action_mask",
            "atari",
            "frame_stack",
        )
        return {name: getattr(self, name) for name in names}

    def _check(self) -> None:
        """Check the task, and convert `env_name` and `env_kwargs` to the form in which a run stores them."""
        object.__setattr__(self, "env_name", UNNAMED if self.vec_env_fn else canonical_name(self.env_name))
        check_list(self.env_name)
        for name in filter(is_procgen, names_in(self.env_name)):
            check_procgen_settings(name, self.distribution_mode, self.num_levels, self.start_level)
        object.__setattr__(self, "env_kwargs", complete_options(self.env_name, self.env_kwargs))
