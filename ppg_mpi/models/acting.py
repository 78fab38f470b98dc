"""Acting on arrays, outside training."""

import numpy as np
import torch

from ppg_mpi.models.phasic import ABSENT, POLICY, Inputs, PhasicValueModel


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
    # A copy has torch's own alignment, on which a matrix product's rounding can depend.
    tensors = (
        ABSENT if one is None else torch.tensor(np.ascontiguousarray(one[:, None]), device=device)
        for one in (obs, mask, state)
    )
    outputs = model.run(Inputs(*tensors), POLICY)
    params = outputs.policy[:, 0].cpu()
    distribution = model.distribution
    actions = (
        distribution.mode(params) if noise is None else distribution.sample(params, torch.from_numpy(noise))
    )
    after = model.next_state(outputs, actions)
    return actions.numpy(), None if after is None else after[:, 0].cpu().numpy()
