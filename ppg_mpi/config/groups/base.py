"""How a setting, and a group of settings, is declared."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from ppg_mpi.config.values import read_value


@dataclass(frozen=True)
class Setting:
    """All that is known about a setting, beside its type and default."""

    help: str
    choices: tuple[str, ...]
    limits: dict[str, float]  # msgspec's ge, gt, le and lt
    needs: tuple[str, ...]  # It has no effect on a run that lacks one of these parts.
    bookkeeping: bool  # It leaves the experiment as it is, though it may change floating-point rounding.
    may_rise: bool  # A resumed run may raise it.

    @property
    def may_change(self) -> bool:
        """Whether it may change when a run is resumed."""
        return self.bookkeeping or self.may_rise

    def read(self, name: str, value: Any, annotation: Any) -> Any:
        return read_value(name, value, annotation, self.choices, **self.limits)


def setting(
    default: Any,
    help: str,
    *,
    choices: tuple[str, ...] = (),
    needs: str = "",
    bookkeeping: bool = False,
    may_rise: bool = False,
    hashable: bool = True,
    **limits: float,
) -> Any:
    """A field of a group. `needs` is a list of words that job/summary.py knows, separated by spaces."""
    about = Setting(help, choices, limits, tuple(needs.split()), bookkeeping, may_rise)
    return field(default=default, hash=hashable, metadata={"about": about})


@dataclass(frozen=True, kw_only=True)
class Group:
    """Some settings that belong together. Config inherits the fields and the checks of every group."""

    title: ClassVar[str]  # its heading in --help and in docs/settings.md

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if value is not item.default:
                object.__setattr__(self, item.name, item.metadata["about"].read(item.name, value, item.type))
        for group in reversed(type(self).__mro__):
            if "_check" in vars(group):
                vars(group)["_check"](self)

    def _check(self) -> None:
        """Refuse values that are valid alone, but not together. Each group's own method is called."""
