"""Parsing command-line flags into settings. Config checks the values."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import Field, asdict, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from ppg_mpi.config import SETTINGS, read_settings
from ppg_mpi.config.files import TABLES, layered, read_config_file
from ppg_mpi.config.groups import GROUPS
from ppg_mpi.config.other_libraries import suggestion
from ppg_mpi.config.presets import DESCRIPTIONS, PRESETS
from ppg_mpi.config.values import show
from ppg_mpi.errors import InputError
from ppg_mpi.runs.folder import SavedRun, read_run
from ppg_mpi.runs.trust import NAMING_CODE, option_names, require_trust

TRUST_HELP = "allow the run to import code that you have not trained with on this machine"


class Parser(argparse.ArgumentParser):
    """An argument parser that raises InputError instead of exiting, and suggests the nearest flag.

    It treats `_` and `-` in a flag's name as the same.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        # Abbreviated flags are refused, since one that works today would break when a similar flag is added.
        super().__init__(*args, **{"allow_abbrev": False, **options})
        # By default, argparse would mistake a value such as -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf$)")

    def error(self, message: str) -> NoReturn:
        """Raise argparse's message as an InputError that points to --help."""
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse the arguments, after matching each flag to a known one regardless of `_` and `-`."""
        known = {_plain(flag): flag for flag in self._option_string_actions}
        words = []
        for word in sys.argv[1:] if args is None else args:
            flag, equals, value = word.partition("=")
            if flag.startswith("--"):
                if _plain(flag) not in known:
                    hint = suggestion(flag, known.values())
                    raise InputError(f"There is no flag {flag}.{hint or f' See {self.prog} --help.'}")
                word = known[_plain(flag)] + equals + value
            words.append(word)
        return super().parse_args(words, namespace)


def user_path(text: str) -> Path:
    """Convert a command-line argument to a path, expanding `~`."""
    return Path(os.path.expanduser(text))


def _plain(flag: str) -> str:
    return flag.replace("_", "-").rstrip("-")


def train_parser() -> Parser:
    """Return the parser of `ppg-mpi train`, which has a flag for every setting."""
    parser = Parser(
        prog="ppg-mpi train",
        usage="[mpirun -np N] ppg-mpi train [flags]",
        description="Train a policy. Each of these overrides the one before: defaults, --preset, --config, "
        "flags.\n"
        "Without a preset, the settings that you leave out are chosen to suit the task, except on Procgen.",
        argument_default=argparse.SUPPRESS,
        # The raw formatter keeps each preset on its own line in --help.
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--preset", metavar="NAME", help="a bundle of settings, from the list below")
    parser.add_argument("--config", metavar="FILE", help="settings in JSON or TOML, such as a config.json")
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in --log_dir, if there is one"
    )
    parser.add_argument("--trust", action="store_true", help=TRUST_HELP)
    presets = [f"{name:<11}{DESCRIPTIONS[name]}" for name in PRESETS]
    parser.add_argument_group("Presets", "\n".join(presets))
    for group in GROUPS:
        section = parser.add_argument_group(group.title)
        for item in fields(group):
            _add_flag(section, item)
    return parser


def _add_flag(section: argparse._ArgumentGroup, item: Field[Any]) -> None:
    about = SETTINGS[item.name]
    options: dict[str, Any] = {"metavar": "|".join(about.choices) or "X"}
    if item.type in (bool, bool | None):
        options = {"nargs": "?", "const": True, "metavar": "true|false"}
        section.add_argument(
            f"--no_{item.name}", dest=item.name, action="store_false", help=argparse.SUPPRESS
        )
    elif item.name in TABLES:
        options["action"] = "append"
    elif item.name == "extension":
        options = {"nargs": "+", "action": "extend", "metavar": "X"}
    elif tuple in map(get_origin, (item.type, *get_args(item.type))):
        options = {"nargs": "+", "metavar": "X"}
    section.add_argument(f"--{item.name}", help=f"{about.help} (default: {show(item.default)})", **options)


def read_flags(argv: Sequence[str], parser: Parser | None = None) -> dict[str, Any]:
    """Parse the flags, and any --config file, into keyword arguments for `train_fn`."""
    for word, after in pairwise(argv):
        if word == "--resume" and not after.startswith("-"):
            raise InputError(f"--resume takes no value. Write --resume --log_dir {after}")
    flags = vars((parser or train_parser()).parse_args(argv))
    flags = {
        name: " ".join(value) if isinstance(value, list) and name in SETTINGS.keys() - TABLES else value
        for name, value in flags.items()
    }
    tables = [{name: table} for name in TABLES for table in flags.pop(name, ())]
    from_file = {}
    if "config" in flags:
        path = Path(flags.pop("config")).expanduser()
        if path.name != "config.json" and os.path.islink(path):
            target = Path(os.path.realpath(path))
            path = target if target.name == "config.json" else path
        run = read_run(path.parent) if path.name == "config.json" else None
        from_file = _settings_to_repeat(run, path, flags) if run else read_config_file(path)
        if run and not flags.get("trust"):
            _require_trust_to_repeat(run, path.parent, flags, tables)
    return layered(from_file, flags, *tables)


def _require_trust_to_repeat(
    run: SavedRun, folder: Path, flags: dict[str, Any], tables: list[dict[str, Any]]
) -> None:
    """Refuse to reuse a run's config.json if it names untrusted code that the user's flags do not replace."""
    given = layered({name: getattr(run.config, name) for name in TABLES}, *tables)
    needed = {*NAMING_CODE, *option_names(given)} - flags.keys()
    for table in tables:
        needed -= option_names(table)
    # Compute the checksums of the task's files again, since whoever sent the run could have forged them.
    files = {place: sha for place, sha in run.task.with_files().files.items() if place in run.task.inputs}
    require_trust(folder, replace(run, task=replace(run.task, files=files)), needed)
    names = read_settings({name: flags[name] for name in ("env_name", "vec_env_fn") if name in flags})
    if not any(names.values()):
        # Check trust for the environment that config.json names. The repeated run imports that one, even if
        # run.json says that the old run used another function.
        is_named = run.config.vec_env_fn and "vec_env_fn" not in names
        task = run.task if is_named else replace(run.task, maker=run.config.env_name, given_as="env_name")
        require_trust(folder, replace(run, task=task), ["maker"])


def _settings_to_repeat(run: SavedRun, path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that repeat a saved run, under their current names, whichever release wrote it."""
    names_a_task = {"env_name", "vec_env_fn", "resume"} & flags.keys()
    if run.task.is_function and not run.config.vec_env_fn and not names_a_task:
        flag = "vec_env_fn" if run.task.given_as == "vec_env_fn" else "env_name"
        raise InputError(
            f"The run of {path} made its environments with {run.task.maker or 'a function'}, which "
            f"config.json does not record. Give that as --{flag} module:function."
        )
    settings = asdict(run.config)
    del settings["log_dir"]  # A repeated run needs a folder of its own, so the old `log_dir` is dropped.
    return settings
