"""Behaviour cloning from demonstrations, before RL begins."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting


@dataclass(frozen=True, kw_only=True)
class CloningSettings(Group):
    """The settings for behaviour cloning."""

    title = "Demonstrations"

    demonstrations: str | None = setting(
        None,
        "episodes for behaviour cloning before RL begins: an .npz file as eval --record writes, or the "
        "id of a Minari data set",
    )
    clone_updates: int | None = setting(
        None,
        "number of behaviour cloning updates, of 256 steps each; none is 20 epochs, but at least 2,000 "
        "updates",
        ge=1,
        needs="demonstrations",
    )
    value_warmup: int = setting(
        10,
        "iterations after behaviour cloning in which only the value function is trained",
        ge=0,
        needs="demonstrations objective",
    )

    @property
    def warmup_iterations(self) -> int:
        """The number of initial iterations that train only the value function; 0 without demonstrations."""
        return self.value_warmup if self.demonstrations else 0
