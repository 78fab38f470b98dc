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
    title = "Task"

    env_name: TaskNames = setting(  # noqa: RUF009
        "coinrun",
        "a Procgen game, mimic, a Gymnasium or gym id, module:Id, module:function, envpool:TASK or "
        "openspiel:GAME; or several, with commas between. procgen is all 16 games",
    )
    vec_env_fn: str | None = setting(
        None, "in place of env_name: module:function, which makes a batched simulator from (num_envs, seed)"
    )
    env_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "a JSON object of the environment's own options", hashable=False
    )
    action_mask: bool | None = setting(
        None, "take only the actions that the environment says are legal; none does if it offers a mask"
    )
    atari: bool = setting(
        False, "Atari's standard preprocessing: no-ops, frame skip, 84 x 84 greyscale, 4 stacked frames"
    )
    frame_stack: int | None = setting(
        None,
        "show the policy this many of an episode's last observations; none is 1, or 4 with atari",
        ge=1,
        le=256,
    )
    opponents: float = setting(
        0.0, "in self-play, the share of games against earlier snapshots of the policy", ge=0, le=1
    )
    distribution_mode: str = setting(
        "hard",
        "Procgen's difficulty",
        choices=("easy", "hard", "extreme", "memory", "exploration"),
        needs="procgen",
    )
    num_levels: int = setting(0, "Procgen levels to train on; 0 is all", ge=0, lt=2**31, needs="procgen")
    start_level: int = setting(0, "the first of those levels", ge=0, lt=2**31, needs="procgen")
    interacts_total: int = setting(
        100_000_000,
        "environment steps to train on, over all workers; 0 only clones demonstrations",
        ge=0,
        may_rise=True,
    )
    stop_at_return: float | None = setting(
        None, "finish early, once EpRewRecent is confidently at or above this", bookkeeping=True
    )
    seed: int | None = setting(None, "the source of all randomness; none draws a seed and logs it", ge=0)
    env_version: int = setting(
        2, "how environments' episodes, masks and spaces are read; a stored run keeps its own", ge=1, le=2
    )

    def env_options(self) -> dict[str, Any]:
        """The keywords of `make_envs` that are settings."""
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
        """Also puts the name and the options into the form in which a run records them."""
        object.__setattr__(self, "env_name", UNNAMED if self.vec_env_fn else canonical_name(self.env_name))
        check_list(self.env_name)
        for name in filter(is_procgen, names_in(self.env_name)):
            check_procgen_settings(name, self.distribution_mode, self.num_levels, self.start_level)
        object.__setattr__(self, "env_kwargs", complete_options(self.env_name, self.env_kwargs))
