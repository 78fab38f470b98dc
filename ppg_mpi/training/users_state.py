"""Telling a user, at a checkpoint, which state of their objects a resume would not bring back."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from ppg_mpi.data.worker import Worker
from ppg_mpi.state.module_globals import ModuleGlobals
from ppg_mpi.training.optimizers import OptimizerState
from ppg_mpi.training.worker_attributes import WorkerAttributes

UNSAVED = (
    "Checkpoints cannot hold {}. If replaying the episodes does not restore it, a resume stops unless it is "
    "given --lossy_resume. Give the object that holds it the methods state_dict and load_state_dict."
)
GLOBAL = (
    "Checkpoints do not hold the global variable {}, which has changed. If the run depends on it, a resume "
    "will differ. Keep it in an attribute instead."
)
RANDOM = (
    "{} draws from a global random generator, so a resume may not be able to replay its episodes, and "
    "then starts new ones. Draw from self.np_random, or from another generator among its attributes."
)
SHARED = (
    "All workers of a rank share {}, which has changed. It is saved, but a run that depends on it gives "
    "other weights on another rank count. Keep it in an attribute of the object instead."
)
IN_THE_MODEL = (
    "Checkpoints and files of weights do not hold {}, which has changed. If the policy depends on it, then "
    "eval, a resume and another rank count will differ. Keep it in a buffer instead."
)


class UsersState:
    """Finds the state in a rank's environments, encoder, extensions and optimisers that a resume loses.

    The findings are those of each object's last `state_dict` call.
    """

    def __init__(
        self,
        workers: list[Worker],
        extension: WorkerAttributes | None,
        optimizers: Iterable[OptimizerState],
        encoder_modules: Sequence[nn.Module],
    ) -> None:
        self._first_numbers = {
            (module, name): value
            for module in encoder_modules
            for name, value in vars(module).items()
            if isinstance(value, int | float)
        }
        self._workers = workers
        self._extension = [extension] if extension else []
        self._optimizers = list(optimizers)
        self._globals = ModuleGlobals(
            (reach for part in self._sharing() for reach in part.reaches),
            (one for part in self._sharing() for one in part.objects),
        )

    @property
    def unsaved(self) -> list[str]:
        """The names of the things that the last snapshot could not save."""
        parts = [*(worker.envs for worker in self._workers), *self._extension, *self._optimizers]
        return list(dict.fromkeys(name for part in parts for name in getattr(part, "unsaved", ())))

    @property
    def not_restored(self) -> list[str]:
        """The names of the things in the environments and optimisers that the last load did not restore."""
        parts = [*self._carryovers(), *(worker.envs for worker in self._workers), *self._optimizers]
        return [name for part in parts for name in getattr(part, "not_restored", ())]

    @property
    def made_differently(self) -> list[str]:
        """The extension's constant attributes that had other values in the job that wrote the checkpoint."""
        return [name for part in self._extension for name in part.made_differently]

    def warnings(self, workers: int) -> dict[str, list[str]]:
        """Return, for each of this module's warning texts, the names that it applies to.

        `workers` is the number of workers in the whole run.
        """
        shared = [name for part in self._sharing() for name in part.shared] if workers > 1 else []
        drawing = [
            "The environment"
            for worker in self._workers
            if worker.draws_globally
            and worker.envs.on_resume
            and not getattr(worker.envs, "needs_no_replay", False)
        ]
        counters = [
            f"{type(module).__name__}.{name}"
            for (module, name), first in self._first_numbers.items()
            if repr(getattr(module, name, None)) != repr(first)
        ]
        return {
            UNSAVED: self.unsaved,
            GLOBAL: self._globals.changed,
            RANDOM: drawing,
            SHARED: shared,
            IN_THE_MODEL: counters,
        }

    def read_all_next(self) -> None:
        """Make the next snapshot read all of the environments' state, as a written checkpoint needs.

        The snapshots that a job takes in every iteration, in case it is stopped, use a quicker reading.
        """
        for carryover in self._carryovers():
            carryover.owes_a_full_read = True

    def _carryovers(self) -> list[Any]:
        return [carryover for one in self._workers for carryover in getattr(one.envs, "carryovers", ())]

    def _sharing(self) -> list[Any]:
        return [*self._carryovers(), *self._extension]
