#!/bin/sh
# Runs the native kernels' tests under AddressSanitizer and UBSan. Needs Linux and gcc.
# It works on a copy of the tree, so the installed library stays as it is. Arguments go to pytest.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
case $python in */*) python=$(cd "$(dirname "$python")" && pwd)/$(basename "$python") ;; esac
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

cd "$root"
cp -R setup.py pyproject.toml README.md ppg_mpi tests "$copy"
cd "$copy"
library=ppg_mpi/kernels/_native.abi3.so
rm -f $library
flags="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
CC=gcc PPG_MPI_CFLAGS=$flags LDFLAGS=$flags "$python" setup.py --quiet build_ext --inplace
# The build is optional, so its failure alone would not stop this script.
grep -q __asan_report $library || { echo "The instrumented library did not build." >&2; exit 1; }

# Python is not instrumented, so the runtime is preloaded, with the C++ library that torch's exceptions need.
# The interpreter leaks by design, and the kernels allocate nothing. Reports go to the real stderr.
# Procgen is loaded with RTLD_DEEPBIND, which AddressSanitizer refuses, so its frames are left out.
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 PYTHONPATH=$copy \
    "$python" -m pytest --quiet --capture=sys -k "not procgen" tests/kernels tests/ops/test_vtrace.py "$@"
