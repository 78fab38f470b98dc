"""The entries of each step's info that extensions ask for, and noticing a name that the task lacks."""

import difflib
import math
import numbers
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ppg_mpi.data.batch import Batch
from ppg_mpi.data.ring import Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.errors import InputError, did_you_mean
from ppg_mpi.models.phasic import required
from ppg_mpi.parallel.moments import gather_parts
from ppg_mpi.parallel.world import World
from ppg_mpi.training.extension import Extension

# A missing info key counts as misspelt if difflib's ratio to an existing key is at least MISSPELT. That is
# the ratio for a word of four letters with two of them swapped.
MISSPELT = 0.75


class InfoKeys:
    """Makes the workers record the extensions' `info_keys`, and checks that the task provides them."""

    def __init__(self, extensions: Sequence[Extension], workers: list[Worker], device: torch.device) -> None:
        asked = [_checked(extension) for extension in extensions]
        keys = tuple(dict.fromkeys(key for own in asked for key in own))
        self._workers = workers
        for worker in workers:
            worker.info_keys = keys
        self._defaults: dict[Extension, Tensor] = {}
        # `unseen` lists the `info_keys` that have no default, and that no step's info has had yet.
        self.unseen: list[str] = []
        for extension, own in zip(extensions, asked, strict=True):
            if isinstance(own, Mapping):
                defaults = [own.get(key, math.nan) for key in keys]
                self._defaults[extension] = torch.tensor(defaults, dtype=torch.float64, device=device)
            else:
                self.unseen += own

    def with_defaults(self, extension: Extension, batch: Batch) -> Batch:
        """Return the batch with this extension's defaults in place of missing info values."""
        if extension not in self._defaults or batch.info_values is None:
            return batch
        values = batch.info_values
        return batch.replace(info_values=torch.where(values.isnan(), self._defaults[extension], values))

    def check(self, ring: Ring, world: World) -> None:
        """Raise InputError for a key that the task lacks. All ranks must call this after each rollout.

        A key may be missing until the first episode has ended, unless it looks like a misspelling.
        """
        if not self.unseen:
            return
        rollouts = [ring.batch_of(ring.collected, worker.index) for worker in self._workers]
        ends = [bool((required(rollout.done) & required(rollout.real)).any()) for rollout in rollouts]
        everyone = gather_parts(world, zip((one.info_names for one in self._workers), ends, strict=True))
        names = sorted({str(name) for own, _ in everyone for name in own})
        has_ended = any(end for _, end in everyone)
        self.unseen = [key for key in self.unseen if key not in names]
        for key in self.unseen:
            others = sorted(set(names) - set(self._workers[0].info_keys))
            if has_ended or difflib.get_close_matches(key, others, cutoff=MISSPELT):
                hint = did_you_mean(key, others)
                raise InputError(
                    f"info_keys has {key!r}, which no step's info has had.{hint} The infos had: "
                    f"{', '.join(names) or 'nothing':.500}. If the entry is only rare, give a default for "
                    f"the steps that lack it, as in info_keys = {{{key!r}: 0}}."
                )


def _checked(extension: Extension) -> Sequence[str] | Mapping[str, float]:
    keys = extension.info_keys
    has_names = isinstance(keys, list | tuple | dict) and all(isinstance(key, str) for key in keys)
    defaults = keys.values() if isinstance(keys, dict) else ()
    if not has_names or not all(isinstance(value, numbers.Real) for value in defaults):
        raise InputError(
            f'{type(extension).__name__}.info_keys must be names, such as ("level",), or a dict of names and '
            f"defaults, not {keys!r:.60}."
        )
    return keys
