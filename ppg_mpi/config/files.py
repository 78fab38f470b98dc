"""Reading JSON and TOML config files, and merging several sources of settings. Config checks the values."""

import json
import sys
from pathlib import Path
from typing import Any

from ppg_mpi.config.functions import listed
from ppg_mpi.config.groups import DEFAULTS, read_settings
from ppg_mpi.config.motion_presets import AMP
from ppg_mpi.config.other_libraries import suggestion
from ppg_mpi.envs.task import UNNAMED
from ppg_mpi.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LARGEST_CONFIG_BYTES = 1_000_000
# TABLES names the settings whose values are dicts of a user's own options.
TABLES = ("env_kwargs", "extension_kwargs")


def layered(*sources: dict[str, Any]) -> dict[str, Any]:
    """Merge dicts of settings, so that a later source overrides an earlier one.

    Three cases are special:

    - `env_kwargs` and `extension_kwargs` are merged key by key. Only the value `none` empties them.
    - `env_name` and `vec_env_fn` both name the task, so a later one replaces an earlier one of either kind.
    - A later `extension` is added after the AMP extension, because AMP provides the task's reward.
    """
    settings: dict[str, Any] = {}
    for source in sources:
        below = settings
        settings = below | source
        is_named = source.get("env_name") not in (None, UNNAMED)
        if read_settings({"vec_env_fn": source.get("vec_env_fn")})["vec_env_fn"]:
            if is_named:
                raise InputError("env_name and vec_env_fn both name the task. Give one of them.")
            settings["env_name"] = UNNAMED
        elif is_named and settings.get("vec_env_fn"):
            settings["vec_env_fn"] = None
        for name in TABLES:
            if below.get(name) and name in source:
                old, new = (read_settings({name: one[name]})[name] for one in (below, source))
                settings[name] = None if new is None else (old or {}) | new
        if "extension" in source:
            settings["extension"] = over_extension(below.get("extension"), source["extension"])
    return settings


def over_extension(below: Any, given: Any) -> str | None:
    """Return the value of the setting `extension` when `given` overrides the earlier value `below`.

    A leading AMP extension in `below` is kept, unless `given` is empty or names AMP itself.
    """
    old, new = (listed(read_settings({"extension": one})["extension"]) for one in (below, given))
    keeps_amp = old[:1] == [AMP] and new and AMP not in new
    return ",".join([AMP, *new] if keeps_amp else new) or None


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the settings in a JSON or TOML file, by name. The names are checked, and the values are not."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    if len(data) > LARGEST_CONFIG_BYTES:
        raise InputError(f"{path} is over 1 MB, which is too large for a config file. Check the path.")
    kind = "TOML" if path.suffix.lower() == ".toml" else "JSON"
    try:
        pairs = _parse_toml(data) if kind == "TOML" else json.loads(data, object_pairs_hook=tuple)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Write one flat table of settings.") from None
    except ValueError as error:
        is_yaml = path.suffix.lower() in (".yaml", ".yml")
        fix = "YAML is not read: write JSON or TOML." if is_yaml else "Correct it, and save it as UTF-8."
        raise InputError(f"{path} is not valid {kind}: {error}. {fix}") from None
    if not isinstance(pairs, tuple):
        raise InputError(f'{path} must hold one table of settings, such as {{"lr": 0.001}}.')
    return _flat_settings(path, pairs)


def _parse_toml(data: bytes) -> tuple[tuple[str, Any], ...]:
    text = data.decode("utf-8-sig")
    # Reject very long dotted keys: the TOML parser's time and memory grow with the square of their length.
    if any(line.count(".") > 200 for line in text.splitlines()):
        raise RecursionError
    return tuple(tomllib.loads(text).items())


def _flat_settings(path: Path, pairs: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    known = [*DEFAULTS, "preset", "resume"]
    settings = {}
    for key, value in pairs:
        name = key.strip().replace("-", "_")
        items = value if isinstance(value, list) else [value]
        if name in TABLES:
            value = _with_tables(value)
        elif any(isinstance(item, list | tuple | dict) for item in items):
            raise InputError(f"{key!r:.60} in {path} is nested. Write one flat table of settings.")
        if name not in known:
            raise InputError(f"There is no setting {key!r:.60} (in {path}).{suggestion(name, known)}")
        if name in settings:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        settings[name] = value
    return settings


def _with_tables(value: Any, depth: int = 0) -> Any:
    """Turn JSON objects back into dicts. They were parsed as tuples of pairs, to detect repeated keys."""
    if depth > 50:
        raise InputError(
            "env_kwargs or extension_kwargs is nested too deeply. Build the environment or extension in a "
            "function, and name that as module:function."
        )
    if isinstance(value, tuple):
        return {key: _with_tables(item, depth + 1) for key, item in value}
    return [_with_tables(item, depth + 1) for item in value] if isinstance(value, list) else value
