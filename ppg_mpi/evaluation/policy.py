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

# After this many observations, a loaded policy checks whether its caller has normalised them already.
INPUTS_TO_JUDGE = 100


class Policy:
    """A trained policy, as `load_policy` returns it. Call `act` to get actions.

    Attributes:
        model: The torch module. It is loaded on the CPU, and may be moved to a GPU.
        config: The `Config` of the run that trained it.
        file: The path of the file that the weights came from.
        steps: The environment steps that the weights were trained for, or None if the file does not say.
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

        From then on, `act` takes observations exactly as `env` returns them. Reset `env` after this call.

        Args:
            env: An environment with the same wrappers as in training.

        Raises:
            ValueError: `env` lacks a wrapper whose state was saved with the policy.
        """
        if self._wrappers and (lacking := adopt(env, self._wrappers, frozen=True)):
            raise ValueError(
                f"The policy was trained with the wrapper {lacking[0]}, which this environment lacks. "
                "Create the environment with the same function as in training."
            )
        self._scaling = None
        self._first_inputs = None

    def act(self, obs: Any, deterministic: bool = False, *, mask: Any = None) -> Any:
        """Return the action for one observation, or the actions for a batch of observations.

        A recurrent policy keeps a state for each row of the batch, so call `reset` when an episode ends. If
        the run's environment had Gymnasium's NormalizeObservation wrapper, the policy applies that
        normalisation itself, so pass raw observations (or call `restore_wrappers` first).

        Args:
            obs: One observation as the environment returns it, or a batch with an extra leading dimension.
                Parts that only the value function sees may be left out. For an OpenSpiel game, `obs` may be
                the game's state, which also provides the mask.
            deterministic: Take the most likely action instead of sampling one.
            mask: True for each legal action, with shape (choices,) or (batch, choices). A policy that was
                trained with action masks needs it, unless `obs` is a dict with an "action_mask" entry.

        Returns:
            An action in the form that the environment's `step` takes. For a batch, the actions have a leading
            batch dimension.

        Raises:
            ValueError: The observation is not finite, a required mask is missing, or a recurrent policy gets
                another batch size without a `reset`.
        """
        if openspiel.is_state(obs):
            mask = obs.legal_actions_mask() if mask is None else mask
            obs = openspiel.observation_of(obs)
        spec = self._observation_spec
        encoded = spec.encode(obs)
        batch = encoded.reshape(-1, *spec.shape)
        if not len(batch):
            raise ValueError("The batch of observations is empty. Give act at least one observation.")
        if spec.non_finite_rows(batch):
            raise ValueError("The observation holds NaN or infinity. Check the environment that gave it.")
        if self._state is not None and len(self._state) != len(batch):
            raise ValueError(
                f"The policy has a recurrent state for {len(self._state)} environment(s), and got "
                f"{len(batch)}. Call reset() first."
            )
        self._check_the_wrappers(batch)
        if self._scaling:
            batch = self._scaling(batch)
        # The model takes whole observations, so zeros stand in for the parts that only the critic sees.
        if self._columns is not None:
            seen = batch
            batch = np.zeros((len(batch), *self._whole_shape), spec.dtype)
            batch[:, self._columns] = seen
        legal = self._legal(obs, mask, len(batch))
        noise = None if deterministic else self.model.distribution.noise(self._rng, len(batch))
        with torch.random.fork_rng([], enabled=self._seed is not None):
            # A seeded policy seeds torch's generator too, in case the encoder draws random numbers.
            if self._seed is not None:
                torch.default_generator.manual_seed(int(self._torch_seeds.integers(2**31)))
            actions, self._state = choose_actions(self.model, batch, noise, legal, self._state)
        return self._action_spec.decode(actions[0] if encoded.shape == spec.shape else actions)

    def reset(self, which: Any = None) -> None:
        """Clear the recurrent state at the start of an episode. A policy that has no state ignores this.

        Args:
            which: The rows of the batch to clear: their indices, or one bool for each row, such as
                `terminated | truncated`. None clears all rows, and allows a new batch size.
        """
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
    """Return the row indices that `which` selects, whether it holds indices or one flag for each row.

    An array of 0s and 1s with one entry for each row counts as flags, unless it could also be a list of all
    indices.
    """
    if len(which) == count and np.isin(which, (0, 1)).all():
        has_index_type = which.dtype.kind in "iu" and which.dtype.itemsize > 1
        if has_index_type and sorted(which) == list(range(count)):
            raise ValueError(
                f"reset({which.tolist()}) could be flags or indices. Give one bool for each environment, "
                "or no argument to reset all."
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
    """Load a trained policy on the CPU. This needs neither MPI nor an environment.

    Args:
        run_folder: A run folder, whose newest weights are loaded; one of its weight files or checkpoints; or
            a model.jd from OpenAI's trainer.
        encoder: The run's custom encoder function, if that cannot be imported by its name.
        seed: A seed that makes the sampled actions reproducible.
        trust: Allow the run to import an encoder that you have not trained with on this machine.

    Returns:
        A `Policy`, whose `act(obs)` returns actions for the environment's `step`.

    Raises:
        ValueError: The path holds no readable weights, or the run needs code that is not trusted.
    """
    return Policy(load_model(Path(run_folder).expanduser(), encoder, trust), seed)
