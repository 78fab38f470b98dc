"""A task's identity: its maker, its arguments and its files' contents, as plain data that a run records."""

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

# Arguments of a user's function that differ between repeats or machines, and leave the task as it is.
INCIDENTAL = ("seed", "rank", "device", "port", "num_envs", "render_mode")
# An argument with such a word in its name may be a file that the environment writes. A job watches it.
OUTPUT_NAME = re.compile(r"(?<![a-z])(log|logfile|out|output|save|monitor|record)(?![a-z])", re.IGNORECASE)
WRITTEN = "written"  # In place of a checksum: the file changed during a job, so it is an output.


@dataclass(frozen=True)
class Identity:
    maker: str  # the env_name, or the name of the user's function; empty if the run does not say
    given_as: str  # env_name, env_fn or vec_env_fn
    arguments: dict[str, Any]  # such as "atari", "env_kwargs.g", or "env_fn.size" for a value that it carries
    files: dict[str, str] = field(default_factory=dict)  # SHA-256, by place in `arguments`
    makes: str = ""  # for a user's code: the id, arguments, time limit and wrappers of what it returns

    def __post_init__(self) -> None:
        if self.given_as not in ("env_name", "env_fn", "vec_env_fn"):
            raise InputError(f"A run's task cannot be given as {self.given_as!r:.60}. Restore its files.")
        # A key or password is no part of a task: it may be renewed, and an identity is written into files.
        arguments = {name: hidden(value, name) for name, value in self.arguments.items()}
        secret = {place for place, text in texts_in_all(arguments) if HIDDEN in text}
        object.__setattr__(self, "arguments", arguments)
        object.__setattr__(self, "files", {k: sha for k, sha in self.files.items() if k not in secret})
        object.__setattr__(self, "maker", hidden(self.maker))
        object.__setattr__(self, "makes", hidden(self.makes))

    @property
    def is_function(self) -> bool:
        return self.given_as != "env_name"

    @property
    def function_name(self) -> str:
        """The maker without a partial's arguments."""
        return re.sub(r"\(.*\)", "", self.maker)

    def with_files(self) -> "Identity":
        """With the checksums of the files that the arguments name, as they are now."""
        texts = texts_in_all(self.arguments)
        return replace(self, files={place: sha for place, text in texts if (sha := _checksum(place, text))})

    def with_outputs(self, known: "Identity | None" = None) -> "Identity":
        """With a mark on each possible output that has changed since `with_files`, or has one in `known`."""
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
        """A stored task that is only partly known overrides this, to fill its gaps."""
        return self

    def changes_since(self, before: "Identity") -> dict[str, str]:
        """How this differs from a stored run's task, in words, by argument. A moved file is no change."""
        now = self
        before = before.for_comparison_with(now)
        changes = {}
        if before.function_name != now.function_name or before.given_as != now.given_as != "env_name":
            changes["maker"] = f"{now.given_as} (from {before.maker or 'a function'} to {now.maker})"
        elif before.makes and now.makes and before.makes != now.makes:
            changes["maker"] = f"what {now.maker} makes (from {before.makes} to {now.makes})"
        # A file that has appeared since, such as the environment's own log, goes by its path.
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
    """An environment's description, less the words that may differ, or that `arguments` say better."""
    dropped = {*INCIDENTAL, *(name.rpartition(".")[2] for name in arguments)}

    def kept(found: re.Match[str]) -> str:
        return "" if found[1] in dropped or os.path.isfile(found[2]) else found[0]

    return re.sub(r" (\w+)=(.*?)(?= \w+=| [A-Z]\w*(?:\(\d+\))?(?: |$)|$)", kept, description)


def texts_in(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """Each text in nested lists and tables, with its place."""
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts_in(item, f"{place}.{key}")


def texts_in_all(arguments: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in arguments.items():
        yield from texts_in(value, name)


def _substituted(value: Any, place: str, files: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _substituted(item, f"{place}.{key}", files) for key, item in value.items()}
    if isinstance(value, list):
        return [_substituted(item, f"{place}.{at}", files) for at, item in enumerate(value)]
    return f"sha256:{files[place]}" if place in files else value


def _checksum(place: str, text: str) -> str | None:
    """A place without a dot is one of our own settings, which name no file."""
    return checksum_of(text) if "." in place else None


def checksum_of(text: str) -> str | None:
    """None unless the text is the path of a file."""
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
    """Cached by the file's `version`, since each run of a sweep names the same files."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
