"""Checkpoints: numbered folders, each with the shared state, one file per worker, and their checksums."""

import json
import secrets
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ppg_mpi.errors import InputError
from ppg_mpi.parallel.world import World
from ppg_mpi.runs import files, migration
from ppg_mpi.runs.folder import checkpoints_of
from ppg_mpi.runs.trees import read_tree, write_tree

KEPT = 2  # The number of checkpoints that a run keeps.
MANIFEST = "manifest.json"
SHARED = "shared.safetensors"
PARTIAL = ".partial"


class Checkpoints:
    """Saves and loads a run's checkpoints.

    Every rank must call `save` and `load` together, since they communicate. Each rank reads and writes the
    files of its own workers.
    """

    def __init__(self, run_folder: Path, world: World) -> None:
        self._folder = run_folder / "checkpoints"
        self._world = world

    def save(self, state: dict[str, Any]) -> None:
        """Write a result of `Trainer.state_dict()`.

        The files go into a temporary folder, which becomes a checkpoint in one rename once all are on disk.
        """
        world = self._world
        trees = {_worker_file(index): own for index, own in state["workers"].items()}
        if world.rank == 0:
            trees[SHARED] = state["shared"]
        # Write each checkpoint under a new temporary name. NFS caches names, so on another host a reused one
        # may still lead to the previous checkpoint, which writing would damage.
        partial = self._folder / world.broadcast(f"{PARTIAL}-{secrets.token_hex(4)}")
        try:
            with world.sharing_errors(), files.reporting_write_errors(self._folder):
                if world.rank == 0:
                    self._remove_partials()
                    self._folder.mkdir(exist_ok=True)
                    partial.mkdir()
            with world.sharing_errors(), files.reporting_write_errors(self._folder):
                files.appears(partial, world.heartbeat)
                checksums = {name: self._write(partial / name, tree) for name, tree in trees.items()}
            checksums = {name: sha for part in world.allgather(checksums) for name, sha in part.items()}
            with world.sharing_errors(), files.reporting_write_errors(self._folder):
                if world.rank == 0:
                    self._commit(partial, checksums)
        finally:
            if world.rank == 0:
                self._remove_partials()

    def load(self, workers: Iterable[int], warn: Callable[[str], None]) -> dict[str, Any] | None:
        """Return the state in the newest undamaged checkpoint, or None if none has been written yet.

        Args:
            workers: The indices of the workers that this rank holds.
            warn: Called with a message for each damaged checkpoint that is skipped, and for any problem in
                migrating an old one.
        """
        world = self._world
        names = {index: _worker_file(index) for index in workers}
        damaged: dict[Path, str] = {}
        for folder in reversed(world.broadcast(checkpoints_of(self._folder.parent))):
            # Wait for every checkpoint file that rank 0 sees, since another host's NFS cache may not show it
            # yet.
            seen = world.broadcast([path.name for path in folder.glob("*")])
            with world.sharing_errors():
                for name in {MANIFEST, SHARED, *names.values()}.intersection(seen):
                    if not files.appears(folder / name, world.heartbeat):
                        raise InputError(
                            f"Rank {world.rank} cannot see {folder / name}. Check that its host has mounted "
                            "the run folder."
                        )
                fault = self._fault(folder, [SHARED, *names.values()])
            if fault := next(filter(None, world.allgather(fault)), None):
                damaged[folder] = fault
                continue
            for bad, why in damaged.items():
                warn(f"Checkpoint {bad} is damaged ({why}). Going back to {folder.name}.")
                if world.rank == 0:
                    # Rename a damaged checkpoint, so that it does not count among the newest ones, which are
                    # the only ones kept.
                    bad.rename(bad.with_suffix(".damaged"))
            with world.sharing_errors():
                return read_checkpoint(folder, names, warn)
        if damaged:
            faults = "; ".join(f"{folder.name}: {fault}" for folder, fault in damaged.items())
            raise InputError(
                f"Every checkpoint in {self._folder} is damaged ({faults}). "
                "Restore one from a backup, or start again with another log_dir."
            )
        return None

    def _remove_partials(self) -> None:
        for partial in self._folder.glob(f"{PARTIAL}*"):
            shutil.rmtree(partial, ignore_errors=True)

    def _write(self, path: Path, tree: Any) -> str:
        write_tree(path, tree)
        self._world.heartbeat()
        files.flush_to_disk(path)
        return files.checksum(path, self._world.heartbeat)

    def _commit(self, partial: Path, checksums: dict[str, str]) -> None:
        files.write_json(partial / MANIFEST, {"format": migration.FORMAT_VERSION, "sha256": checksums})
        taken = [int(path.stem) for path in self._folder.iterdir() if path.stem.isdecimal()]
        partial.rename(self._folder / f"{max(taken, default=0) + 1:06d}")
        files.flush_to_disk(self._folder)
        for old in checkpoints_of(self._folder.parent)[:-KEPT]:
            # Rename an old checkpoint before deleting it, so that a crash cannot leave a half-deleted one
            # under a valid name.
            shutil.rmtree(old.rename(partial))

    def _fault(self, folder: Path, names: list[str]) -> str | None:
        """Describe what is wrong with these files of a checkpoint, or return None if they are intact."""
        name = MANIFEST
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            version = manifest["format"]
        except (OSError, ValueError, LookupError, TypeError):
            return f"{name} is missing or unreadable"
        migration.check_format(version, folder)
        try:
            for name in names:
                if files.checksum(folder / name, self._world.heartbeat) != manifest["sha256"][name]:
                    return f"{name} fails its checksum"
        except (OSError, LookupError, TypeError):
            return f"{name} is missing or unreadable"
        return None


def read_checkpoint(folder: Path, workers: Iterable[int], warn: Callable[[str], None]) -> dict[str, Any]:
    """Read a checkpoint's shared state and these workers' states, migrated to the current format.

    The caller must have verified the checksums.
    """
    version = json.loads((folder / MANIFEST).read_bytes())["format"]
    own = {index: read_tree(folder / _worker_file(index)) for index in workers}
    state = {"shared": read_tree(folder / SHARED), "workers": own}
    return migration.checkpoint(folder.absolute().parent.parent, state, version, warn)


def _worker_file(index: int) -> str:
    return f"worker-{index}.safetensors"
