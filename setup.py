"""Builds the native library. The rest of the packaging is in pyproject.toml."""

import os
import platform
import shlex
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

SOURCES = Path("ppg_mpi/kernels/csrc")
CPU_PROBE = str(SOURCES / "cpu.c")
# No -ffast-math: NaN must stay NaN. No -march=native: one build serves a cluster's mixed CPUs.
FLAGS = [
    "-std=gnu11",
    "-O3",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-wrapv",
    "-fvisibility=hidden",
    "-Wall",
]
# Not CFLAGS, which clusters and conda set for every build, often to -O2 or -march=native.
FLAGS += shlex.split(os.environ.get("PPG_MPI_CFLAGS", ""))
INSTRUCTION_SETS = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {
        "avx2": ["-mavx2", "-mfma"],
        "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"],
    }


class BuildKernels(build_ext):
    """Compiles each kernel once per instruction set, and links them all into one library."""

    def build_extension(self, ext):
        threads = ["-fopenmp" if self.has_openmp() else "-pthread"]
        sources = [source for source in ext.sources if source != CPU_PROBE]

        def compile_for(name):
            folder = os.path.join(self.build_temp, name)
            flags = FLAGS + threads + INSTRUCTION_SETS[name]
            return self.compiler.compile(sources, folder, [("INSTRUCTION_SET", name)], extra_postargs=flags)

        objects = self.compiler.compile([CPU_PROBE], self.build_temp, extra_postargs=FLAGS)
        with ThreadPoolExecutor() as pool:
            objects += chain.from_iterable(pool.map(compile_for, INSTRUCTION_SETS))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), libraries=["m"], extra_postargs=threads
        )

    def has_openmp(self):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint probe(void) { return omp_get_thread_num(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(objects, "probe.so", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True

    def copy_file(self, source, target, **options):
        """Replace the library in one step, since running jobs may be loading it."""
        shutil.copy(source, f"{target}.new")
        os.replace(f"{target}.new", target)
        return target, True


setup(
    ext_modules=[
        Extension(
            "ppg_mpi.kernels._native",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.rglob("*.h"))),
            optional=True,  # Without a compiler the install succeeds, and torch does the work.
            py_limited_api=True,  # It uses nothing of Python's, so its name carries no Python version.
        )
    ],
    cmdclass={"build_ext": BuildKernels},
)
