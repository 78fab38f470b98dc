"""Starting from demonstrations."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting


@dataclass(frozen=True, kw_only=True)
class CloningSettings(Group):
    title = "Demonstrations"

    demonstrations: str | None = setting(
        None, "episodes to clone before RL begins: an .npz as from eval --record, or a Minari data set's id"
    )
    clone_updates: int | None = setting(
        None,
        "updates of cloning, on 256 steps each; none is 20 epochs, and at least 2,000",
        ge=1,
        needs="demonstrations",
    )
    value_warmup: int = setting(
        10, "iterations after cloning in which only the value learns", ge=0, needs="demonstrations objective"
    )

    @property
    def warmup_iterations(self) -> int:
        return self.value_warmup if self.demonstrations else 0
