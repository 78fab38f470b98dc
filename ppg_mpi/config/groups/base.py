"""How a setting, and a group of settings, is declared."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from ppg_mpi.config.values import read_value


@dataclass(frozen=True)
class Setting:
    """A setting's description and rules. Its type and default are those of the dataclass field."""

    help: str
    choices: tuple[str, ...]
    limits: dict[str, float]  # `limits` holds the setting's bounds, under msgspec's keys ge, gt, le and lt.
    needs: tuple[str, ...]  # `needs` names the features of a run without which the setting has no effect.
    # A `bookkeeping` setting does not change the experiment, though it may change floating-point rounding.
    bookkeeping: bool
    may_rise: bool  # `may_rise` is true if a resumed run may increase the setting.

    @property
    def may_change(self) -> bool:
        """Whether the setting may change when a run is resumed."""
        return self.bookkeeping or self.may_rise

    def read(self, name: str, value: Any, annotation: Any) -> Any:
        """Convert a value to the annotated type, and check it against this setting's choices and limits."""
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
    """Declare a setting, as a dataclass field of a Group.

    Args:
        default: The default value.
        help: The description in --help and docs/settings.md.
        choices: The allowed words, if only some are allowed.
        needs: The features without which the setting has no effect, separated by spaces. job/effects.py and
            job/summary.py define them.
        bookkeeping: Whether the setting leaves the experiment unchanged, apart from rounding.
        may_rise: Whether a resumed run may increase the setting.
        hashable: False for a dict, which must be left out of Config's hash.
        **limits: msgspec's bounds `ge`, `gt`, `le` and `lt`.
    """
    about = Setting(help, choices, limits, tuple(needs.split()), bookkeeping, may_rise)
    return field(default=default, hash=hashable, metadata={"about": about})


@dataclass(frozen=True, kw_only=True)
class Group:
    """Some settings that belong together. Config inherits the fields and the checks of every group."""

    title: ClassVar[str]  # `title` heads this group of settings in --help and in docs/settings.md.

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if value is not item.default:
                object.__setattr__(self, item.name, item.metadata["about"].read(item.name, value, item.type))
        for group in reversed(type(self).__mro__):
            if "_check" in vars(group):
                vars(group)["_check"](self)

    def _check(self) -> None:
        """Reject values that are valid alone but not together. `__post_init__` calls this for each group."""
