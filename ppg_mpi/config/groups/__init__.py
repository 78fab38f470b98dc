"""Every setting of a run, with its default, its meaning and its limits, in one small class for each topic."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from ppg_mpi.config.groups.aux_phase import AuxPhaseSettings
from ppg_mpi.config.groups.base import Group, Setting
from ppg_mpi.config.groups.batch import BatchSettings
from ppg_mpi.config.groups.cloning import CloningSettings
from ppg_mpi.config.groups.losses import LossSettings
from ppg_mpi.config.groups.machine import MachineSettings
from ppg_mpi.config.groups.model import ModelSettings
from ppg_mpi.config.groups.optimizer import OptimizerSettings
from ppg_mpi.config.groups.output import OutputSettings
from ppg_mpi.config.groups.returns import ReturnSettings
from ppg_mpi.config.groups.staleness import StalenessSettings
from ppg_mpi.config.groups.task import TaskSettings
from ppg_mpi.config.other_libraries import suggestion
from ppg_mpi.envs import canonical_name
from ppg_mpi.errors import InputError


class AllGroups(
    OutputSettings,
    MachineSettings,
    CloningSettings,
    StalenessSettings,
    AuxPhaseSettings,
    ReturnSettings,
    LossSettings,
    OptimizerSettings,
    ModelSettings,
    BatchSettings,
    TaskSettings,
):
    """The base of Config. A dataclass lists its last base's fields first, so the task comes first."""


GROUPS: tuple[type[Group], ...] = AllGroups.__bases__[::-1]
_FIELDS = {item.name: item for group in GROUPS for item in fields(group)}
DEFAULTS: dict[str, Any] = {name: item.default for name, item in _FIELDS.items()}
SETTINGS: dict[str, Setting] = {name: item.metadata["about"] for name, item in _FIELDS.items()}


def check_names(names: Iterable[str]) -> None:
    """Raise an InputError, with a suggestion, if any of the names is not a setting."""
    for name in names:
        if name not in DEFAULTS:
            raise InputError(f"There is no setting {name!r:.60}.{suggestion(name, DEFAULTS)}")


def read_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Convert and check some settings one by one, as Config would. Their combination is not checked."""
    check_names(settings)
    typed = {name: SETTINGS[name].read(name, value, _FIELDS[name].type) for name, value in settings.items()}
    if "env_name" in typed:
        typed["env_name"] = canonical_name(typed["env_name"])
    return typed
