"""Acting on arrays, outside training."""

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
    """Actions for a batch of encoded observations, sampled with `noise` or else the likeliest; and the next
    state.
    """
    device = model.policy_head.weight.device

    def as_one_step(array: np.ndarray) -> torch.Tensor:
        # Copying gives torch's memory alignment, on which the rounding of a matrix product can depend.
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
