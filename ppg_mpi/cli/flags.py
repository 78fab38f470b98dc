"""Flags and config files, read into settings. Config checks the values."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, get_origin

from ppg_mpi.config import Config
from ppg_mpi.config.presets import PRESETS
from ppg_mpi.errors import InputError, did_you_mean

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LARGEST_CONFIG_BYTES = 1_000_000
# What other trainers call our settings. The nearest spelling would be a wrong guess.
USUAL_NAMES = {
    "--env": "--env_name",
    "--env-id": "--env_name",
    "--game": "--env_name",
    "--learning-rate": "--lr",
    "--steps": "--interacts_total",
    "--timesteps": "--interacts_total",
    "--total-timesteps": "--interacts_total",
}


class Parser(argparse.ArgumentParser):
    """Raises InputError instead of exiting, takes `_` and `-` alike, and suggests the nearest flag."""

    def __init__(self, *args: Any, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a similar flag.
        super().__init__(*args, **{"allow_abbrev": False, **options})
        # argparse would take -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf$)")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        known = {_plain(flag): flag for flag in self._option_string_actions}
        words = []
        for word in sys.argv[1:] if args is None else args:
            flag, equals, value = word.partition("=")
            if flag.startswith("--"):
                if _plain(flag) not in known:
                    usual = USUAL_NAMES.get(_plain(flag), "")
                    hint = did_you_mean(usual if usual in known.values() else flag, known.values())
                    raise InputError(f"There is no flag {flag}.{hint or f' See {self.prog} --help.'}")
                word = known[_plain(flag)] + equals + value
            words.append(word)
        return super().parse_args(words, namespace)


def _plain(flag: str) -> str:
    return flag.replace("_", "-").rstrip("-")


def show(value: Any) -> str:
    """A value as one would type it in a flag."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def train_parser() -> Parser:
    parser = Parser(
        prog="ppg-mpi train",
        usage="[mpirun -np N] ppg-mpi train [flags]",
        description="Train a policy. Later sources win: defaults, --preset, --config, flags.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--preset", metavar="NAME", help=", ".join(PRESETS))
    parser.add_argument("--config", metavar="FILE", help="settings in JSON or TOML, such as a config.json")
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in --log_dir, if there is one"
    )
    group = parser.add_argument_group()
    for item in fields(Config):
        rule = item.metadata["rule"]
        if item.metadata["section"]:
            group = parser.add_argument_group(item.metadata["section"])
        options: dict[str, Any] = {"metavar": "|".join(rule.choices) or "X"}
        if item.type is bool:
            options = {"nargs": "?", "const": True, "metavar": "true|false"}
            group.add_argument(
                f"--no_{item.name}", dest=item.name, action="store_false", help=argparse.SUPPRESS
            )
        elif get_origin(item.type) is tuple:
            options = {"nargs": "+", "metavar": "N"}
        group.add_argument(f"--{item.name}", help=f"{rule.help} (default: {show(item.default)})", **options)
    return parser


def read_flags(argv: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments of `train_fn` that these flags stand for."""
    for word, after in pairwise(argv):
        if word == "--resume" and not after.startswith("-"):
            raise InputError(f"--resume takes no value. Write --resume --log_dir {after}")
    flags = vars(train_parser().parse_args(argv))
    flags = {name: " ".join(value) if isinstance(value, list) else value for name, value in flags.items()}
    from_file = read_config_file(Path(flags.pop("config")).expanduser()) if "config" in flags else {}
    return from_file | flags


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    if len(data) > LARGEST_CONFIG_BYTES:
        raise InputError(f"{path} is over 1 MB, so it is no config file. Check the path.")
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
    settings = _flat_settings(path, pairs)
    if path.name == "config.json" and path.with_name("run.json").exists():
        # A run's own settings are read to repeat it, and the repeat needs a folder of its own.
        settings.pop("log_dir", None)
    return settings


def _parse_toml(data: bytes) -> tuple[tuple[str, Any], ...]:
    text = data.decode("utf-8-sig")
    # The parser's time and memory grow with the square of a dotted key's length.
    if any(line.count(".") > 200 for line in text.splitlines()):
        raise RecursionError
    return tuple(tomllib.loads(text).items())


def _flat_settings(path: Path, pairs: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    known = [item.name for item in fields(Config)] + ["preset", "resume"]
    settings = {}
    for key, value in pairs:
        name = key.strip().replace("-", "_")
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | tuple | dict) for item in items):
            raise InputError(f"{key!r:.60} in {path} is nested. Write one flat table of settings.")
        if name not in known:
            raise InputError(f"There is no setting {key!r:.60} (in {path}).{did_you_mean(name, known)}")
        if name in settings:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        settings[name] = value
    return settings
