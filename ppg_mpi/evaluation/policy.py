"""A trained policy for users' own code. It needs no MPI and no environment."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppg_mpi.envs import openspiel
from ppg_mpi.envs.masks import MASK_KEY, as_masks, require_a_legal_action
from ppg_mpi.envs.wrapper_state import Scaling, adopt
from ppg_mpi.models.acting import choose_actions
from ppg_mpi.models.build import EncoderFunction
from ppg_mpi.runs.sources import SavedModel, load_model

INPUTS_TO_JUDGE = 100


class Policy:
    """`model` is the torch module, which may be moved to a GPU; `config` holds the run's settings. `file`
    is where the weights came from, and `steps` how long they had trained.
    """

    def __init__(self, saved: SavedModel, seed: int | None = None, checks_wrappers: bool = True) -> None:
        self.model = saved.model
        self.config = saved.config
        self.file = saved.source.file
        self.steps = saved.source.steps
        self._whole_shape = saved.source.observation.shape
        self._action_spec = saved.source.action
        self._observation_spec, self._columns = saved.config.policy_view(saved.source.observation)
        self._seed = seed
        self._rng = np.random.default_rng(seed)
        (self._torch_seeds,) = self._rng.spawn(1)
        self._state: np.ndarray | None = None
        self._wrappers = saved.source.wrappers
        self._scaling = Scaling.of(self._wrappers, saved.source.observation)
        self._first_inputs: list[np.ndarray] | None = [] if checks_wrappers else None

    def restore_wrappers(self, env: Any) -> None:
        """Give the wrappers of `env` the state that they had in training, such as running statistics.

        From then on `act` takes observations as `env` gives them. Reset `env` afterwards.
        """
        if self._wrappers and (lacking := adopt(env, self._wrappers, frozen=True)):
            raise ValueError(
                f"The policy was trained behind the wrapper {lacking[0]}, which this environment lacks. Make "
                "it with the run's own function."
            )
        self._scaling = None
        self._first_inputs = None

    def act(self, obs: Any, deterministic: bool = False, *, mask: Any = None) -> Any:
        """The action for one observation as the environment gives it, or the actions for a batch.

        They are ready for the environment's `step`. `deterministic` takes the likeliest action. `mask` says
        which are legal. A policy with memory remembers each row of the batch until `reset`. The
        parts that the policy does not see may be left out, and are never read. If the run's environment had
        Gymnasium's NormalizeObservation, that is part of the policy, and `obs` must come without it.
        For a game of OpenSpiel, `obs` may be its state, which has the mask too.
        """
        if openspiel.is_state(obs):
            mask = obs.legal_actions_mask() if mask is None else mask
            obs = openspiel.observation_of(obs)
        spec = self._observation_spec
        encoded = spec.encode(obs)
        batch = encoded.reshape(-1, *spec.shape)
        if not len(batch):
            raise ValueError("The batch of observations is empty.")
        if spec.non_finite_rows(batch):
            raise ValueError("The observation holds NaN or infinity.")
        if self._state is not None and len(self._state) != len(batch):
            raise ValueError(
                f"The policy remembers {len(self._state)} environment(s), and got {len(batch)}. Call reset() "
                "first."
            )
        self._check_the_wrappers(batch)
        if self._scaling:
            batch = self._scaling(batch)
        if self._columns is not None:  # The model takes whole rows.
            seen = batch
            batch = np.zeros((len(batch), *self._whole_shape), spec.dtype)
            batch[:, self._columns] = seen
        legal = self._legal(obs, mask, len(batch))
        noise = None if deterministic else self.model.distribution.noise(self._rng, len(batch))
        with torch.random.fork_rng([], enabled=self._seed is not None):
            if self._seed is not None:  # For an encoder that draws random numbers.
                torch.default_generator.manual_seed(int(self._torch_seeds.integers(2**31)))
            actions, self._state = choose_actions(self.model, batch, noise, legal, self._state)
        return self._action_spec.decode(actions[0] if encoded.shape == spec.shape else actions)

    def reset(self, which: Any = None) -> None:
        """Clear the policy's memory: of all environments, or of those that these indices or flags pick."""
        if which is None:
            self._state = None
        elif self._state is not None and np.size(which):
            self._state[_rows(np.ravel(which), len(self._state))] = 0

    def _check_the_wrappers(self, batch: np.ndarray) -> None:
        """Warn once if the observations seem to come through wrappers that have not been restored."""
        if self._first_inputs is None or self._wrappers is None:
            return
        advice = "Call policy.restore_wrappers(env) first."
        if self._scaling is None:
            names = " and ".join(self._wrappers["layers"])
            problem = f"{names} had a state in training. If a reset does not clear that, the policy needs it."
            warnings.warn(f"{problem} {advice}", stacklevel=3)
            self._first_inputs = None
            return
        self._first_inputs.append(batch.copy())
        if sum(map(len, self._first_inputs)) >= INPUTS_TO_JUDGE:
            if self._scaling.seems_applied(np.concatenate(self._first_inputs)):
                problem = "The observations seem to be normalised already, and the policy does that again."
                warnings.warn(f"{problem} {advice} Or leave out NormalizeObservation.", stacklevel=3)
            self._first_inputs = None

    def _legal(self, obs: Any, mask: Any, count: int) -> np.ndarray | None:
        if mask is None and (self.config.action_mask or self._action_spec.masked):
            tables = obs if isinstance(obs, list) else [obs]
            if not all(isinstance(table, Mapping) and MASK_KEY in table for table in tables):
                raise ValueError("This run trained with action_mask. Give act the legal actions, as mask=.")
            mask = [table[MASK_KEY] for table in obs] if isinstance(obs, list) else obs[MASK_KEY]
        if mask is None:
            return None
        legal = as_masks(mask, self._action_spec, count)
        require_a_legal_action(legal, self._action_spec, "of the batch", ValueError)
        return legal


def _rows(which: np.ndarray, count: int) -> np.ndarray:
    """The rows that these flags or indices pick. Indices do not repeat, so most 0s and 1s are flags."""
    if len(which) == count and np.isin(which, (0, 1)).all():
        has_index_type = which.dtype.kind in "iu" and which.dtype.itemsize > 1
        if has_index_type and sorted(which) == list(range(count)):
            raise ValueError(
                f"reset({which.tolist()}) could be flags or indices. Give bools, or nothing for all rows."
            )
        return np.flatnonzero(which)
    if which.dtype.kind not in "iu" or (np.isin(which, (0, 1)).all() and len(set(which)) < len(which)):
        raise ValueError(f"reset takes indices, or one flag for each of the {count} rows, not {which}.")
    return which


def load_policy(
    run_folder: str | os.PathLike[str],
    *,
    encoder: EncoderFunction | None = None,
    seed: int | None = None,
    trust: bool = False,
) -> Policy:
    """The newest policy of a run, on the CPU; or that in one of its files or checkpoints, or in a model.jd.

    `encoder` is the run's own encoder function, if that cannot be imported by name.
    `seed` makes the sampled actions repeatable. `trust` lets the run import an encoder that you have not
    trained with on this machine.
    """
    return Policy(load_model(Path(run_folder).expanduser(), encoder, trust), seed)
