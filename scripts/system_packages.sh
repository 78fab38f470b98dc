#!/bin/sh
# Installs the system packages that a make target needs and this machine lacks. Without apt, or without the right
# to use it, it stops with the line to run. Usage: system_packages.sh venv|demo|demo-mimic|test
set -eu
exec >&2
target=$1 python=${PYTHON:-python3}

has() { command -v "$1"; }
loads() { "$python" -c "import ctypes; ctypes.CDLL('$1')"; }
compiles() { echo '#include <math.h>' | "$@" -fsyntax-only -; }
has_headers() { test -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"; }

# need PACKAGE CHECK...: asking for the ability, not the package, also accepts a cluster's modules or conda.
need() {
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}

find_missing() {
    missing=
    prefix=python$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null || echo 3)
    need "$prefix-venv" "$python" -c 'import ensurepip'
    # CC may hold flags, so it is split into words.
    need build-essential compiles ${CC:-cc} -x c
    if [ "$target" = demo ] || [ "$target" = test ]; then # Procgen loads these.
        need libgl1 loads libGL.so.1
        need libglib2.0-0 loads libglib-2.0.so.0
    fi
    if [ "$target" = demo-mimic ] || [ "$target" = test ]; then # It draws characters without a display.
        need libosmesa6 "$python" -c 'import ctypes.util; assert ctypes.util.find_library("OSMesa")'
    fi
    if [ "$target" = test ]; then
        need g++ compiles ${CXX:-g++} -x c++ # torch.compile builds C++ against Python's headers.
        need "$prefix-dev" has_headers
        need iproute2 has ip # Two hosts are tested as network namespaces.
    fi
}

stop() {
    echo "$1"
    exit 1
}

find_missing
[ -n "$missing" ] || exit 0
has apt-get >/dev/null || stop "Install your system's equivalents of these Debian packages, then run make again:$missing"

sudo=
if [ "$(id -u)" != 0 ]; then
    sudo -n true 2>/dev/null ||
        stop "System packages are missing. Run this, then make again: sudo apt-get update && sudo apt-get install$missing"
    sudo="sudo -n"
fi
echo "Installing system packages:$missing"
$sudo apt-get update -qq || true # One unreachable source need not stop the install.
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing ||
    stop "apt could not install them. Fix what it says above, then run: ${sudo:+sudo }apt-get install$missing"
find_missing
[ -z "$missing" ] || stop "Even after the install, $python and the compiler do not find:$missing. Check PYTHON and CC."
