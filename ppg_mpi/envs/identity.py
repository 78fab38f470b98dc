"""A task's identity, which a run records so that a resume can detect that the task has changed."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from ppg_mpi.envs.credentials import HIDDEN, hidden
from ppg_mpi.errors import InputError

# Arguments of a user's environment function that may differ between runs without making it another task.
INCIDENTAL = ("seed", "rank", "device", "port", "num_envs", "render_mode")
# An environment argument with one of these words in its name may be the path of an output file, not of an
# input. `Identity.with_outputs` checks whether the file has changed.
OUTPUT_NAME = re.compile(r"(?<![a-z])(log|logfile|out|output|save|monitor|record)(?![a-z])", re.IGNORECASE)
# Replaces the checksum of a file that changed during a job, marking the file as the environment's output.
WRITTEN = "written"


@dataclass(frozen=True)
class Identity:
    """What makes a task, with which arguments and input files, as plain data.

    A "place" is the dotted path of a value within `arguments`, such as "env_kwargs.motion.0".

    Attributes:
        maker: The `env_name`, or the name of the user's function. Empty if the run did not record it.
        given_as: "env_name", "env_fn" or "vec_env_fn".
        arguments: Values by name, such as "atari", "env_kwargs.g", or "env_fn.size" for a value that is bound
            into the function.
        files: The SHA-256 of each file that the arguments name, by place.
        makes: For a user's code, the id, arguments, time limit and wrappers of the environment it returns.
    """

    maker: str
    given_as: str
    arguments: dict[str, Any]
    files: dict[str, str] = field(default_factory=dict)
    makes: str = ""

    def __post_init__(self) -> None:
        if self.given_as not in ("env_name", "env_fn", "vec_env_fn"):
            raise InputError(
                f"A run's task cannot be given as {self.given_as!r:.60}. Its record of the task is damaged. "
                "Restore its files from a backup."
            )
        # Hide keys and passwords in the task's arguments, because they may be renewed and this record is
        # written to files.
        arguments = {name: hidden(value, name) for name, value in self.arguments.items()}
        secret = {place for place, text in texts_in_all(arguments) if HIDDEN in text}
        object.__setattr__(self, "arguments", arguments)
        object.__setattr__(self, "files", {k: sha for k, sha in self.files.items() if k not in secret})
        object.__setattr__(self, "maker", hidden(self.maker))
        object.__setattr__(self, "makes", hidden(self.makes))

    @property
    def is_function(self) -> bool:
        """Whether the task was given as a user's function, and not by `env_name`."""
        return self.given_as != "env_name"

    @property
    def function_name(self) -> str:
        """The maker without a partial's arguments."""
        return re.sub(r"\(.*\)", "", self.maker)

    def with_files(self) -> "Identity":
        """Return a copy with the current checksums of the files that the arguments name."""
        texts = texts_in_all(self.arguments)
        return replace(self, files={place: sha for place, text in texts if (sha := _checksum(place, text))})

    def with_outputs(self, known: "Identity | None" = None) -> "Identity":
        """Return a copy in which output files are marked as WRITTEN.

        A file is an output if its argument's name matches OUTPUT_NAME, and it has either changed since
        `with_files` or is already marked in `known`.
        """
        files = dict(self.files)
        for place, text in texts_in_all(self.arguments):
            if OUTPUT_NAME.search(place) and files.get(place) != WRITTEN:
                is_known = known is not None and known.files.get(place) == WRITTEN
                if is_known or _checksum(place, text) not in (None, files.get(place)):
                    files[place] = WRITTEN
        return self if files == self.files else replace(self, files=files)

    @property
    def inputs(self) -> dict[str, str]:
        """The checksums of the files that are not known to be outputs."""
        return {place: sha for place, sha in self.files.items() if sha != WRITTEN}

    def by_contents(self) -> dict[str, Any]:
        """The arguments, with each input file's checksum in place of its path."""
        return {name: _substituted(value, name, self.inputs) for name, value in self.arguments.items()}

    def for_comparison_with(self, now: "Identity") -> "Identity":
        """Return this identity as it should be compared with `now`.

        A subclass for an old run, whose task is only partly recorded, overrides this to fill the gaps.
        """
        return self

    def changes_since(self, before: "Identity") -> dict[str, str]:
        """Describe how this task differs from a stored run's, with one phrase for each argument that differs.

        A file that has only been moved does not count as a change.
        """
        now = self
        before = before.for_comparison_with(now)
        changes = {}
        if before.function_name != now.function_name or before.given_as != now.given_as != "env_name":
            changes["maker"] = f"{now.given_as} (from {before.maker or 'a function'} to {now.maker})"
        elif before.makes and now.makes and before.makes != now.makes:
            changes["maker"] = f"what {now.maker} makes (from {before.makes} to {now.makes})"
        # Compare files by content only if they existed for the stored run. Others, such as the environment's
        # log, are compared by path.
        known = {place: sha for place, sha in before.inputs.items() if now.files.get(place) != WRITTEN}
        found = {place: sha for place, sha in now.files.items() if place in known}
        old = replace(before, files=known).by_contents()
        new = replace(now, files=found).by_contents()
        for name in old | new:
            if old.get(name) == new.get(name) or HIDDEN in (old.get(name), new.get(name)):
                continue
            values = (json.dumps(one.arguments.get(name), ensure_ascii=False) for one in (before, now))
            how = "from {} to {}".format(*values)
            for place, path in texts_in(now.arguments.get(name), name):
                if place in known and place not in found:
                    how = f"there is no file {path}; if it has moved, give the new path"
                elif found.get(place) != known.get(place):
                    how = f"the file {path} is not the one that this run trained on"
            changes[name] = f"{name} ({how})"
        return changes


def without_incidentals(description: str, arguments: Mapping[str, Any]) -> str:
    """Remove from an environment's description the arguments that a resume should not compare there.

    These are the INCIDENTAL arguments, paths of files, and those that `arguments` already records.
    """
    dropped = {*INCIDENTAL, *(name.rpartition(".")[2] for name in arguments)}

    def kept(found: re.Match[str]) -> str:
        return "" if found[1] in dropped or os.path.isfile(found[2]) else found[0]

    return re.sub(r" (\w+)=(.*?)(?= \w+=| [A-Z]\w*(?:\(\d+\))?(?: |$)|$)", kept, description)


def texts_in(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """Yield (place, string) for each string in nested lists and dicts. A place is a dotted path."""
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts_in(item, f"{place}.{key}")


def texts_in_all(arguments: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield (place, string) for each string in any of the arguments."""
    for name, value in arguments.items():
        yield from texts_in(value, name)


def _substituted(value: Any, place: str, files: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _substituted(item, f"{place}.{key}", files) for key, item in value.items()}
    if isinstance(value, list):
        return [_substituted(item, f"{place}.{at}", files) for at, item in enumerate(value)]
    return f"sha256:{files[place]}" if place in files else value


def _checksum(place: str, text: str) -> str | None:
    """Return the checksum of the file that an argument names, or None.

    A place without a dot is one of the trainer's own settings, which never name a file.
    """
    return checksum_of(text) if "." in place else None


def checksum_of(text: str) -> str | None:
    """Return the SHA-256 of the file at this path, or None if the text is not the path of a readable file."""
    path = os.path.expanduser(text)
    if not os.path.isfile(path):
        return None
    try:
        status = os.stat(path)
        return _sha256(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError:
        return None


@lru_cache(maxsize=1024)
def _sha256(path: str, version: tuple[int, ...]) -> str:
    """Hash a file. The result is cached by the file's `version`, since a sweep's runs name the same files."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
