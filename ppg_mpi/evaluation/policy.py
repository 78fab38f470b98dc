"""A trained policy for users' own code. It needs no MPI and no environment."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppg_mpi.models.build import EncoderFunction
from ppg_mpi.models.phasic import POLICY, Inputs, PhasicValueModel
from ppg_mpi.runs.weights import SavedModel, load_model


class Policy:
    """`model` is the torch module, which may be moved to a GPU; `config` holds the run's settings."""

    def __init__(self, saved: SavedModel, seed: int | None = None) -> None:
        self.model, self.config = saved.model, saved.config
        self._observation_spec, self._action_spec = saved.observation_spec, saved.action_spec
        self._seed, self._rng = seed, np.random.default_rng(seed)
        (self._torch_seeds,) = self._rng.spawn(1)

    def act(self, obs: Any, deterministic: bool = False) -> Any:
        """The action for one observation as the environment gives it, or the actions for a batch.

        They are ready for the environment's `step`. `deterministic` takes the likeliest action.
        """
        spec = self._observation_spec
        encoded = spec.encode(obs)
        batch = encoded.reshape(-1, *spec.shape)
        if not len(batch):
            raise ValueError("The batch of observations is empty.")
        if not np.isfinite(batch).all():
            raise ValueError("The observation holds NaN or infinity.")
        noise = None if deterministic else self.model.distribution.noise(self._rng, len(batch))
        with torch.random.fork_rng([], enabled=self._seed is not None):
            if self._seed is not None:  # For an encoder that draws random numbers.
                torch.default_generator.manual_seed(int(self._torch_seeds.integers(2**31)))
            actions = choose_actions(self.model, batch, noise)
        return self._action_spec.decode(actions[0] if encoded.shape == spec.shape else actions)


def load_policy(
    run_folder: str | os.PathLike[str], *, encoder: EncoderFunction | None = None, seed: int | None = None
) -> Policy:
    """The latest policy of a run, on the CPU.

    `encoder` is the run's own encoder function, if that cannot be imported by name.
    `seed` makes the sampled actions repeatable.
    """
    return Policy(load_model(Path(run_folder).expanduser(), encoder), seed)


@torch.no_grad()
def choose_actions(model: PhasicValueModel, obs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
    """Actions for a batch of encoded observations: sampled with `noise`, or without it the likeliest."""
    device = model.policy_head.weight.device
    # The copy has torch's own alignment, on which a matrix product's rounding can depend.
    inputs = Inputs(torch.tensor(np.ascontiguousarray(obs[:, None]), device=device))
    params = model.run(inputs, POLICY).policy[:, 0].cpu()
    if noise is None:
        return model.distribution.mode(params).numpy()
    return model.distribution.sample(params, torch.from_numpy(noise)).numpy()
