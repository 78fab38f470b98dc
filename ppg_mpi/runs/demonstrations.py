"""Reads demonstrations from an .npz file or from Minari, and writes them as an .npz file."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from ppg_mpi.data.demonstrations import Arrays, Demonstration, as_table, require_each
from ppg_mpi.envs.imports import installed
from ppg_mpi.envs.masks import MASK_KEY
from ppg_mpi.errors import InputError, did_you_mean, install_hint
from ppg_mpi.runs.files import replacing

MINARI_ID = re.compile(r"[\w-]+(/[\w-]+)*-v\d+")
ENDS = ("terminations", "truncations")
NAMES = ("observations", "actions", "rewards", *ENDS, "action_masks", "final_observations")


def read_demonstrations(source: str | os.PathLike[str]) -> list[Demonstration]:
    """Read recorded episodes, for example to use them in an extension's loss.

    Args:
        source: The path of an .npz file, such as `ppg-mpi eval --record` writes, or the id of a Minari data
            set that is already on this machine.

    Returns:
        One Demonstration per episode. For an episode of T steps it has `observations` (T + 1, ...), `actions`
        (T, ...), `rewards` (T,), `action_masks` (T, choices), and `terminated`, a bool. `rewards` and
        `action_masks` are None if the source has none. The values of a Dict or Tuple space are a dict of such
        arrays, under their keys joined by "/".

    Raises:
        ValueError: The source is missing or malformed. For a bad value, the message names its episode and
            step.
    """
    source = os.fspath(source)
    path = Path(source).expanduser()
    with naming(source):
        episodes = (
            _from_minari(source) if MINARI_ID.fullmatch(source) and not path.is_file() else _from_npz(path)
        )
        if not episodes:
            raise InputError("the data set has no steps. Record some episodes.")
        for number, episode in enumerate(episodes):
            for what in ("observations", "actions", "rewards", "action_masks"):
                _require_finite(getattr(episode, what), what, number)
    return episodes


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Add the name of the demonstrations' source to the message of any InputError in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use the demonstrations in {source}: {error}") from None


def write_demonstrations(path: Path, episodes: Sequence[Demonstration]) -> None:
    """Write episodes to an .npz file that `read_demonstrations` reads. Every episode must have rewards."""
    columns: dict[str, list[np.ndarray]] = {}
    for episode in episodes:
        assert episode.rewards is not None
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        observations = as_table(episode.observations)
        own: dict[str, Any] = {
            "observations": {name: array[:-1] for name, array in observations.items()},
            "final_observations": {name: array[-1:] for name, array in observations.items()},
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminations": is_last & episode.terminated,
            "truncations": is_last & (not episode.terminated),
            "action_masks": episode.action_masks,
        }
        for name, arrays in own.items():
            for part, array in as_table({} if arrays is None else arrays).items():
                columns.setdefault(f"{name}/{part}".removesuffix("/"), []).append(array)
    joined: dict[str, Any] = {name: np.concatenate(arrays) for name, arrays in columns.items()}
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez_compressed(file, **joined)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --record another place.") from None


def flattened(values: Any) -> Arrays:
    """Convert values of a space to an array, or for a Dict or Tuple, to a dict by keys joined with "/"."""
    if not isinstance(values, Mapping | tuple):
        return np.asarray(values)
    children = values.items() if isinstance(values, Mapping) else enumerate(values)
    return {
        f"{key}/{name}".removesuffix("/"): array
        for key, child in children
        for name, array in as_table(flattened(child)).items()
    }


def _from_npz(path: Path) -> list[Demonstration]:
    tables = _read_tables(path)
    if not ({"observations", "actions"} <= tables.keys() and tables.keys() & ENDS):
        raise InputError(
            "the file needs observations, actions, and terminations or truncations, and has "
            f"{', '.join(tables)}."
        )
    steps = len(next(iter(tables["actions"].values())))
    for name, table in tables.items():
        for array in table.values():
            if name != "final_observations" and len(array) != steps:
                raise InputError(
                    f"the file has {steps:,} actions and {len(array):,} {name}. Give one for each step."
                )
            if name in (*ENDS, "rewards") and (array.size != steps or "" not in table):
                raise InputError(
                    f"the file's {name} have the shape {array.shape}. Give one number for each step."
                )
    terminated, truncated = (tables.get(name, {"": np.zeros(steps)})[""].ravel() != 0 for name in ENDS)
    stops = sorted({*(np.flatnonzero(terminated | truncated) + 1).tolist(), steps} - {0})
    finals = tables.get("final_observations")
    shapes = {name: (len(stops), *array.shape[1:]) for name, array in tables["observations"].items()}
    if finals and {name: array.shape for name, array in finals.items()} != shapes:
        raise InputError(
            f"final_observations must be like observations, with one for each of {len(stops)} episodes. "
            "Correct that array, or leave it out."
        )

    def part(name: str, rows: slice) -> Any:
        return _plain({key: array[rows] for key, array in tables[name].items()}) if name in tables else None

    episodes = []
    for number, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        rows = slice(start, stop)
        observations = {
            name: np.concatenate([array[rows], [finals[name][number] if finals else array[stop - 1]]])
            for name, array in tables["observations"].items()
        }
        episodes.append(
            Demonstration(
                _plain(observations),
                part("actions", rows),
                part("rewards", rows),
                bool(terminated[stop - 1]),
                part("action_masks", rows),
            )
        )
    return episodes


def _read_tables(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """Return the file's arrays, by name and then by part.

    The key "observations/image" has the part "image".
    """
    if not path.is_file():
        raise InputError(
            "there is no such file. Give an .npz, or a Minari id such as mujoco/hopper/expert-v0."
        )
    try:
        with np.lib.npyio.NpzFile(cast(Any, path), allow_pickle=False) as archive:
            arrays = {key: np.asarray(archive[key]) for key in archive}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"the file is not an .npz of plain arrays ({error}). Write it with numpy.savez."
        ) from None
    tables: dict[str, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        name, _, part = key.partition("/")
        if name not in NAMES or (part and name == "action_masks"):
            raise InputError(
                f"the file's array {key!r:.60} has an unknown name.{did_you_mean(name, NAMES)} The names are "
                f"{', '.join(NAMES)}."
            )
        if not array.ndim:
            raise InputError(f"the file's {key} is a single value. Give one for each step.")
        tables.setdefault(name, {})[part] = array
    return tables


def _from_minari(name: str) -> list[Demonstration]:
    if not installed("minari"):
        raise InputError(
            f"there is no such file, and a Minari data set needs Minari. {install_hint('minari')}"
        )
    import minari

    try:
        stored = [one for one in minari.load_dataset(name).iterate_episodes() if len(one.rewards)]
    except FileNotFoundError:
        raise InputError(
            f"Minari has no such data set on this machine. Run: minari download {name}"
        ) from None
    except (ImportError, OSError, ValueError, LookupError) as error:
        raise InputError(
            f"Minari cannot read it: {error}. Check the data set, or download it again."
        ) from None
    episodes = []
    for number, one in enumerate(stored):
        steps = len(one.rewards)
        observations = flattened(one.observations)
        actions = flattened(one.actions)
        counts = [{len(array) for array in as_table(arrays).values()} for arrays in (observations, actions)]
        if counts != [{steps + 1}, {steps}]:
            raise InputError(
                f"episode {number} needs {steps} actions for its rewards, and one more observation. Correct "
                "or remove that episode."
            )
        masks = (one.infos or {}).get(MASK_KEY)
        masks = np.asarray(masks)[:steps] if masks is not None and len(masks) > steps else None
        episodes.append(Demonstration(observations, actions, one.rewards, bool(one.terminations[-1]), masks))
    return episodes


def _plain(table: dict[str, np.ndarray]) -> Arrays:
    return table[""] if list(table) == [""] else table


def _require_finite(arrays: Arrays | None, what: str, episode: int) -> None:
    for array in as_table({} if arrays is None else arrays).values():
        if array.dtype.kind not in "biuf":
            raise InputError(f"episode {episode}, step 0: the {what} are {array.dtype}. Give numbers.")
        # Check against float32's range, since a larger value would become infinite in the model.
        if array.dtype.kind == "f":
            is_finite = np.abs(array) <= np.finfo(np.float32).max
            require_each(is_finite, episode, f"the {what} hold NaN or infinity. Remove that episode.")
