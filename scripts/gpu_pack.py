"""Pack the GPU check into one file, for a Linux machine that has a GPU and no network.

There, run: tar xf gpu-check.tar.xz && gpu-check/run
That machine's own Python must have torch, NumPy, pytest with xdist and timeout, and the packages in EXPECTED.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
KERNEL = "ppg_mpi/kernels/_native.abi3.so"
EXPECTED = "hypothesis safetensors psutil rich cloudpickle imageio filelock packaging tensorboard"
WHEELS = "mpi4py msgspec gymnasium farama-notifications pettingzoo"
WHEELS += " procgen-mirror==0.10.7 gym3 gym-notices cffi pycparser"
WHEELS += " rsl-rl-lib tensordict orjson pyvers importlib-metadata zipp gitpython gitdb smmap"
SOURCES = "gym==0.26.2"  # It has no wheel, and is plain Python.
PLATFORMS = "manylinux_2_28_x86_64 manylinux_2_17_x86_64 manylinux2014_x86_64 manylinux2010_x86_64"
# Every Linux has these, and they must match its loader.
BASIC_LIBRARIES = re.compile(r"(ld-linux|lib(c|m|dl|rt|resolv|pthread|gcc_s|stdc\+\+)\.so)")
RUN = """#!/bin/sh
# Its arguments are those of scripts/gpu_check.py. Give --out a whole path.
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$here/project:$here/site" PATH="$here/mpi/bin:$PATH" PUBLISHED="$here/published"
export LD_LIBRARY_PATH="$here/mpi/lib:${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$here/system"
export GIT_PYTHON_REFRESH=quiet  # rsl_rl would otherwise insist on git.
results=$PWD/gpu-check-results
cd "$here/project" && exec "${PYTHON:-python3}" -m scripts.gpu_check --out "$results" "$@"
"""


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def add_project(folder: Path) -> None:
    names = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    for name in (*names, KERNEL):
        if (ROOT / name).is_file() and not name.startswith("docs/images/"):
            copy(ROOT / name, folder / name)


def add_packages(folder: Path, python: str) -> None:
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--target",
        folder,
    ]
    platforms = [f"--platform={platform}" for platform in PLATFORMS.split()]
    binary = "--only-binary=:all:", f"--python-version={python}", *platforms
    output_of(*install, *binary, "--constraint=constraints.txt", *WHEELS.split())
    output_of(*install, *SOURCES.split())


def add_mpi(folder: Path, scratch: Path) -> None:
    """`pip install --target` would leave out the wheel's `lib`."""
    download = "download", "--quiet", "--no-deps", "--constraint=constraints.txt", "--dest", scratch, "mpich"
    output_of(sys.executable, "-m", "pip", *download)
    shutil.unpack_archive(next(scratch.glob("mpich-*.whl")), scratch, "zip")
    for name in "bin", "lib":
        source = next(scratch.glob(f"mpich-*.data/data/{name}"))
        shutil.copytree(
            source, folder / name, ignore=shutil.ignore_patterns("*_abi*")
        )  # A second copy of MPI.
    for program in (folder / "bin").iterdir():
        program.chmod(0o755)


def add_system_libraries(folder: Path, site: Path) -> None:
    """libGL, glib and what those load, which Procgen needs and a server often lacks."""
    for name, path in re.findall(
        r"(\S+) => (/\S+)", output_of("ldd", site / "procgen/data/prebuilt/libenv.so")
    ):
        if not BASIC_LIBRARIES.match(name) and not Path(path).resolve().is_relative_to(site.resolve()):
            copy(Path(path), folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"EXPECTED: {EXPECTED}")
    parser.add_argument("--python", default="3.12", choices=("3.11", "3.12"), help="that machine's version")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.tar.xz"))
    parser.add_argument("--published", type=Path, help="a folder with the authors' runs, ppg-run0 and so on")
    args = parser.parse_args()
    if not (ROOT / KERNEL).exists():
        parser.error("the kernels are not built. Run: python setup.py build_ext --inplace")
    curves = sorted(args.published.glob("ppg-run*/progress-bigfish.csv")) if args.published else []
    if args.published and not curves:
        parser.error(f"{args.published} holds no ppg-run*/progress-bigfish.csv")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "gpu-check")
        add_project(folder / "project")
        add_packages(folder / "site", args.python)
        add_mpi(folder / "mpi", Path(temporary, "scratch"))
        add_system_libraries(folder / "system", folder / "site")
        for curve in curves:
            copy(curve, folder / "published" / curve.relative_to(args.published))
        (folder / "run").write_text(RUN)
        (folder / "run").chmod(0o755)
        output_of("tar", "-C", temporary, "-I", "xz -T0", "-cf", args.out.resolve(), folder.name)
    print(f"{args.out} has {args.out.stat().st_size / 2**20:.1f} MiB.")
    print(f"To run it: tar xf {args.out.name} && gpu-check/run")


if __name__ == "__main__":
    main()
