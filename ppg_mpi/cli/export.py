"""`ppg-mpi export RUN --out policy.onnx`: the policy for any ONNX runtime, checked against the original."""

import os

from ppg_mpi.cli.flags import TRUST_HELP, Parser, user_path
from ppg_mpi.config.functions import import_function
from ppg_mpi.errors import InputError
from ppg_mpi.runs.printing import print_result


def main(argv: list[str]) -> int:
    parser = Parser(prog="ppg-mpi export", description=__doc__)
    add = parser.add_argument
    add("run", metavar="RUN", type=user_path, help="a run folder, one of its files of weights, or a model.jd")
    add("--out", metavar="FILE", type=user_path, required=True, help="the .onnx file to write")
    add("--encoder", metavar="NAME", help="module:function, in place of the run's own custom encoder")
    add("--trust", action="store_true", help=TRUST_HELP)
    flags = parser.parse_args(argv)
    if flags.out.suffix.lower() != ".onnx" or os.path.isdir(flags.out) or not os.path.isdir(flags.out.parent):
        raise InputError(
            f"Cannot write {flags.out}. Give --out a name that ends in .onnx, in a folder that exists."
        )

    from ppg_mpi.evaluation.export import export
    from ppg_mpi.evaluation.stored_task import check_wrappers
    from ppg_mpi.runs.sources import load_model

    saved = load_model(flags.run, flags.encoder and import_function("encoder", flags.encoder), flags.trust)
    lines = check_wrappers(saved.source, flags.trust) + export(saved, flags.out)
    ending = f"Wrote {flags.out}, which gives the policy's actions."
    print_result("\n".join([f"Weights: {saved.describe()}", *lines, ending]))
    return 0
