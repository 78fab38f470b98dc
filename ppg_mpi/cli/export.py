"""`ppg-mpi export RUN --out policy.onnx`: write a policy as ONNX, and check it against the original."""

import os
from typing import Any

from ppg_mpi.cli.flags import TRUST_HELP, Parser, user_path
from ppg_mpi.config import read_settings
from ppg_mpi.config.functions import import_function
from ppg_mpi.envs.mimic import options as mimic
from ppg_mpi.errors import InputError
from ppg_mpi.runs.printing import print_result


def main(argv: list[str]) -> int:
    """Run `ppg-mpi export` with these flags, and return the exit status."""
    parser = Parser(prog="ppg-mpi export", description=__doc__)
    add = parser.add_argument
    add(
        "run",
        metavar="RUN",
        type=user_path,
        help="a run folder, one of its weight files, or OpenAI's model.jd",
    )
    add("--out", metavar="FILE", type=user_path, required=True, help="the .onnx file to write")
    add("--encoder", metavar="NAME", help="module:function, in place of the run's own custom encoder")
    add("--trust", action="store_true", help=TRUST_HELP)
    add("--env_kwargs", metavar="JSON", help="the new paths of a robot's files, if they have moved")
    flags = parser.parse_args(argv)
    given = read_settings({"env_kwargs": flags.env_kwargs}) if flags.env_kwargs else {}
    if flags.out.suffix.lower() != ".onnx" or os.path.isdir(flags.out) or not os.path.isdir(flags.out.parent):
        raise InputError(
            f"Cannot write {flags.out}. Give --out a name that ends in .onnx, in a folder that exists."
        )

    from ppg_mpi.evaluation.export import export
    from ppg_mpi.evaluation.stored_task import check_wrappers
    from ppg_mpi.runs.sources import load_model

    saved = load_model(flags.run, flags.encoder and import_function("encoder", flags.encoder), flags.trust)
    lines = check_wrappers(saved.source, flags.trust)
    is_a_robot = saved.config.env_name == mimic.NAME and (saved.config.env_kwargs or {})["physics"]
    if given and not is_a_robot:
        raise InputError(
            "--env_kwargs says where a robot's files have moved, and this run has no robot. Leave it out."
        )
    notes = []

    def metadata_for(input_names: list[str]) -> dict[str, str]:
        if not is_a_robot:
            return {}
        try:
            metadata = _robots_metadata(saved.source, given, flags.trust, input_names)
        except InputError as error:
            if given:
                raise
            notes.append(f"The file has no metadata for ppg-mpi deploy: {str(error).rstrip('.')}.")
            return {}
        notes.append("Its metadata describes the robot's controller, for ppg-mpi deploy or your own.")
        return metadata

    lines += export(saved, flags.out, metadata_for) + notes
    ending = f"Wrote {flags.out}, which gives the policy's actions."
    print_result("\n".join([f"Weights: {saved.describe()}", *lines, ending]))
    return 0


def _robots_metadata(
    source: Any, given: dict[str, Any], trust: bool, input_names: list[str]
) -> dict[str, str]:
    from ppg_mpi.evaluation.stored_task import task_to_play

    task, changes = task_to_play(source, given, trust)  # `task_to_play` also checks that MuJoCo is installed.
    if changes:
        raise InputError(
            f"--env_kwargs may only move the run's files, and it changes {', '.join(changes)}. "
            "Give only the files' new paths."
        )
    from ppg_mpi.motion.metadata import controller_metadata

    return controller_metadata(mimic.Options.read(task.env_kwargs or {}), input_names)
