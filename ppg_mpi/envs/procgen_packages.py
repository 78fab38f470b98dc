"""One interface to the three packages that ship Procgen's C library.

`procgen` and `procgen-mirror` install the module `procgen`, and `procgen-gym` installs `procgen_gym`. Their
Python layers copy every buffer at every step, so they are used only to build the games. Stepping calls the C
library directly, and reads its buffers.
"""

import ctypes
import functools
from importlib import metadata
from typing import Any

import numpy as np

from ppg_mpi.envs.imports import import_quietly, installed
from ppg_mpi.errors import InputError

MODULES = {"procgen-mirror": "procgen", "procgen": "procgen", "procgen-gym": "procgen_gym"}
MAX_STATE_BYTES = 2**20


@functools.cache
def procgen_package() -> tuple[str, str] | None:
    """The name and version of the Procgen package in use, or None if there is none."""
    for package, module in MODULES.items():
        if installed(module):
            for distribution in metadata.distributions(name=package):
                return package, distribution.version
    return None


class Games:
    """`count` instances of a Procgen game, stepped in the calling thread.

    The caller must have checked the settings, because a bad value aborts the process.
    """

    # `frames`, `actions`, `rewards` and `ended` are Procgen's own C buffers, which each step reads or
    # overwrites.
    frames: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray

    def __init__(self, package: str, count: int, **settings: Any) -> None:
        try:
            module = import_quietly(MODULES[package])
            if package == "procgen-gym":
                self._owner = env = module.ProcgenVecEnv(count, num_threads=0, **settings)._clib
                buffers = env._ob_bufs, env._ac_bufs, env._info_bufs, env._rew_buf, env._first_buf
            else:
                self._owner = env = module.ProcgenGym3Env(count, num_threads=0, **settings)
                buffers = env._ob, env._ac, env._info, env._rew, env._first
                # Make cffi look up `libenv_close` now. Lookups take a lock that all games share, so one made
                # by the garbage collector while closing a game could deadlock.
                _ = env._c_lib.libenv_close
        except (ImportError, OSError) as error:
            fix = f"Reinstall it: pip install --force-reinstall {package}"
            if any(library in str(error) for library in ("libGL", "libglib", "libgthread")):
                fix = "It needs libGL and glib. On Debian or Ubuntu: apt install libgl1 libglib2.0-0"
            raise InputError(f"The package {package} does not load ({error}). {fix}") from error
        observations, actions, self._info, self.rewards, self.ended = buffers
        self.frames = observations["rgb"]
        self.actions = actions["action"]
        self._takes_ctypes = package == "procgen-gym"
        self._call = env.call_c_func
        # A buffer for serialising a game. Its size is cheap, since only the pages that get written take
        # memory.
        self._scratch = np.empty(MAX_STATE_BYTES, np.uint8)

    def advance(self) -> None:
        """Step every game with its entry of `actions`. The other buffers are up to date when this returns."""
        self._call("libenv_act")

    def addresses(self) -> tuple[int, int]:
        """Return the address of the C function that `advance` calls, and the address of its argument."""
        env = self._owner
        if self._takes_ctypes:
            return ctypes.cast(env._lib.libenv_act, ctypes.c_void_p).value or 0, env._handle
        function = env._ffi.cast("uintptr_t", env._c_lib.libenv_act)
        argument = env._ffi.cast("uintptr_t", env._c_env)
        return int(function), int(argument)

    def info(self, index: int) -> dict[str, int]:
        """Return the level in which one game took its last step, and whether that step completed it."""
        info = {name: int(self._info[name][index]) for name in ("prev_level_complete", "prev_level_seed")}
        return info | {"level": info["prev_level_seed"]}

    def picture(self) -> np.ndarray:
        """Draw the first game at full resolution."""
        self._call("libenv_observe")
        return self._info["rgb"][0].copy()

    def get_state(self, index: int) -> bytes:
        """Return one game's state, uncompressed."""
        scratch = self._scratch
        pointer = (
            scratch.ctypes.data_as(ctypes.c_char_p)
            if self._takes_ctypes
            else self._owner._ffi.from_buffer(scratch)
        )
        return scratch[: self._call("get_state", index, pointer, MAX_STATE_BYTES)].tobytes()

    def set_state(self, index: int, state: bytes) -> None:
        """Restore one game and draw its frame. The state of a different game aborts the process."""
        self._call("set_state", index, state, len(state))

    def close(self) -> None:
        """Free the games. Stepping them afterwards raises ValueError."""
        # Make later calls raise, because Procgen's C library would follow a dangling pointer.
        self._call = _closed
        self._owner.close()


def _closed(*_: Any) -> Any:
    raise ValueError("These environments are closed. Make new ones to play again.")
