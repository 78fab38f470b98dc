#!/usr/bin/env bash
# Installs the committed tree as users do, in a clean environment outside the checkout, and trains the demo:
# from a wheel, from an sdist, from a git URL, and without a C compiler. STEPS shortens the demo.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv env
export PATH=$scratch/env/bin:$PATH
git clone --quiet "$root" source
pip install --quiet build
python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source

check() { # description, what to install, the kernel that the run must report
    pip uninstall --quiet --yes ppg_mpi 2>/dev/null
    pip install --quiet --no-cache-dir --constraint "$root/constraints.txt" "$2"
    mpirun -np 2 ppg-mpi train --preset demo ${STEPS:+--interacts_total "$STEPS"} >train.log
    grep -q "^kernel *$3" train.log || { cat train.log; exit 1; }
    echo "$1: $(grep '^kernel' train.log); $(tail -n 1 train.log)"
}

check wheel dist/*.whl fused
check sdist dist/*.tar.gz fused
check "git URL" "git+file://$root" fused
CC=no-such-compiler check "no compiler" dist/*.tar.gz torch
