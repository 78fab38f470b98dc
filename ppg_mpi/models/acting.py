"""Choosing actions for NumPy observations, as evaluation and loaded policies do."""

import numpy as np
import torch

from ppg_mpi.models.phasic import POLICY, Inputs, PhasicValueModel, required


@torch.no_grad()
def choose_actions(
    model: PhasicValueModel,
    obs: np.ndarray,
    noise: np.ndarray | None,
    mask: np.ndarray | None = None,
    state: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Choose an action for each of N observations.

    Args:
        model: The policy.
        obs: (N, ...) observations, encoded as the model takes them.
        noise: The result of `model.distribution.noise` for sampling, or None for the most likely actions.
        mask: (N, choices), true for the legal actions, if the task has action masks.
        state: (N, state_size), the model's recurrent state and last action, if the model has a state.

    Returns:
        The actions, and the state for the next step, which is None if the model has no state.
    """
    device = model.policy_head.weight.device

    def as_one_step(array: np.ndarray) -> torch.Tensor:
        # The array is copied to get torch's memory alignment, on which a matrix
        # product's rounding can depend.
        return torch.tensor(np.ascontiguousarray(array[:, None]), device=device)

    inputs = Inputs(
        as_one_step(obs),
        None if mask is None else as_one_step(mask),
        None if state is None else as_one_step(state),
    )
    outputs = model.run(inputs, POLICY)
    params = required(outputs.policy)[:, 0].cpu()
    distribution = model.distribution
    actions = (
        distribution.mode(params) if noise is None else distribution.sample(params, torch.from_numpy(noise))
    )
    after = model.next_state(outputs, actions)
    return actions.numpy(), None if after is None else after[:, 0].cpu().numpy()
