"""Log columns from which watch/hints.py tells that a task or a job is set up wrongly."""

import numpy as np
from torch import Tensor

from ppg_mpi.data.batch import Batch
from ppg_mpi.envs import ActionSpec, VecEnv
from ppg_mpi.models.phasic import required
from ppg_mpi.parallel.moments import gather_parts
from ppg_mpi.parallel.world import World

# The health statistics examine only SAMPLED_STEPS steps of each worker's rollout, since examining all would
# noticeably slow a small model.
SAMPLED_STEPS = 32
# Constant entries are reported only for observations of up to SHORT_VECTOR entries. Longer ones often have
# entries that are rightly constant, such as contact forces.
SHORT_VECTOR = 32
# Sampling steps at multiples of GOLDEN_RATIO covers a rollout evenly, and lines up with no episode length.
GOLDEN_RATIO = 0.618034


class Health:
    """Samples each rollout for constant or huge observations, and for actions outside their bounds."""

    def __init__(self, envs: VecEnv, world: World) -> None:
        self._world = world
        spec = envs.observation_spec
        self._places = np.arange(1, SAMPLED_STEPS + 1) * GOLDEN_RATIO % 1
        self._low, self._high = np.reshape(bounds_of(envs.action_spec), (-1, 2)).T
        self._is_vector = spec.kind == "vector"
        # `_numbers` flags a short observation's continuous entries, which are checked for being constant. A
        # one-hot entry is rightly constant until its value comes up.
        self._numbers = None
        if self._is_vector and spec.shape[0] <= SHORT_VECTOR:
            numbers = [not (part.choices or part.sizes) for part in spec.parts for _ in range(part.size)]
            self._numbers = np.array(numbers or True)

    def columns(self, batches: list[Batch]) -> dict[str, float]:
        """Return the log columns for all workers' rollouts. All ranks must call this together."""
        lows, highs, clipped = zip(*gather_parts(self._world, map(self._sample, batches)), strict=True)
        low = np.minimum.reduce(lows)
        high = np.maximum.reduce(highs)
        constant = low == high
        columns = {"Obs/ConstantShare": np.count_nonzero(constant) / len(constant)}
        if self._numbers is not None:
            indices = np.flatnonzero(constant & self._numbers).tolist()
            columns["Obs/FirstConstant"] = indices[0] if indices else -1
        if self._is_vector:
            columns["Obs/Largest"] = float(np.maximum(-low, high).max())
        if len(self._low):
            columns["Act/ClippedShare"] = sum(clipped) / len(clipped)
        return columns

    def _sample(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, float]:
        """Return each observation entry's minimum and maximum, and the share of actions out of bounds."""
        steps = np.arange(batch.steps)
        real = required(batch.real)
        if not batch.all_real and real.any():
            steps = steps[real.cpu().numpy().ravel()]
        steps = steps[(self._places * len(steps)).astype(int)]
        obs = _rows(batch.obs, steps)
        clipped = 0.0
        if len(self._low):
            numbers = _rows(batch.action, steps)[:, -len(self._low) :]
            clipped = np.count_nonzero((numbers < self._low) | (numbers > self._high)) / numbers.size
        return obs.min(0), obs.max(0), clipped


def waiting_columns(ranks: list[dict[str, float]]) -> dict[str, float]:
    """Return the time that the ranks spent waiting for the slowest one, from each rank's time columns.

    The slowest rank waits for nobody, so its communication time is the pure cost of communicating. Whatever
    the other ranks spend beyond that is waiting.
    """
    if len(ranks) == 1:
        return {}
    seconds = [rank["Time/communication"] for rank in ranks]
    waiting = (sum(seconds) - len(ranks) * min(seconds)) / (len(ranks) - 1)
    return {"Time/waiting": waiting, "Time/slowest_rank": seconds.index(min(seconds))}


def _rows(tensor: Tensor, steps: np.ndarray) -> np.ndarray:
    """Return a flat row for each of these steps. On a CPU, NumPy indexes several times faster than torch."""
    places = np.divmod(steps, tensor.shape[1])
    return (tensor.numpy()[places] if tensor.is_cpu else tensor[places].cpu().numpy()).reshape(len(steps), -1)


def bounds_of(spec: ActionSpec) -> list[tuple[float, float]]:
    """Return the (low, high) bounds of each continuous action, in the order that the model uses."""
    if spec.kind == "box":
        return (
            list(zip(spec.low, spec.high, strict=True)) if spec.high else [(-np.inf, np.inf)] * spec.numbers
        )
    return [pair for part in spec.parts for pair in bounds_of(part)]
