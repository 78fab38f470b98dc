import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import MPISolver
from ppg_mpi.training.adam import Adam


@given(st.sampled_from([None, 0.1, 100.0]), st.lists(st.sets(st.integers(0, 2)), min_size=1, max_size=6))
def test_adam_behind_a_clipping_solver_matches_plain_torch(max_norm, weights_reached):
    generator = torch.Generator().manual_seed(0)
    ours = [torch.randn(shape, generator=generator) for shape in [(3, 37), (5,), (1,)]]
    ours = torch.nn.ParameterList(ours)
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    adam = Adam(dict(zip("abc", ours, strict=True)), 0.1, (0.8, 0.9), 1e-2)
    fast = MPISolver(ours, adam, max_grad_norm=max_norm)
    plain = torch.optim.Adam(theirs, 0.1, (0.8, 0.9), 1e-2)
    for reached in weights_reached:
        for index in reached:
            ours[index].grad = torch.randn(ours[index].shape, generator=generator)
            theirs[index].grad = ours[index].grad.clone()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(theirs, max_norm)
        fast.step()
        plain.step()
        for weight in theirs:
            weight.grad = None
        torch.testing.assert_close(list(ours), theirs, atol=1e-6, rtol=0)
