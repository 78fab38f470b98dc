import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import MPISolver
from ppg_mpi.training.adam import Adam

SETTINGS = 0.1, (0.8, 0.9), 1e-2


@pytest.mark.parametrize("kind", ["ours", "ours in C", "torch's in C"])
@given(st.sampled_from([None, 0.1, 100.0]), st.lists(st.sets(st.integers(0, 2)), min_size=1, max_size=6))
def test_adam_behind_a_clipping_solver_matches_plain_torch(kind, max_norm, weights_reached):
    def torchs(weights):
        return torch.optim.Adam(
            [{"params": weights[:2]}, {"params": weights[2:], "lr": last_rate}], *SETTINGS
        )

    generator, last_rate = torch.Generator().manual_seed(0), 0.1 if "ours" in kind else 0.03
    ours = torch.nn.ParameterList(torch.randn(shape, generator=generator) for shape in [(30, 37), (5,), (1,)])
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    adam = Adam(dict(zip("abc", ours, strict=True)), *SETTINGS) if "ours" in kind else torchs(list(ours))
    adam.steps_in_c = kind == "ours in C"
    fast, plain = MPISolver(ours, adam, max_grad_norm=max_norm, share_step="torch" in kind), torchs(theirs)
    for step, reached in enumerate(weights_reached):
        for index in reached:
            ours[index].grad = torch.randn(ours[index].shape, generator=generator)
            theirs[index].grad = ours[index].grad.clone()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(theirs, max_norm)
        fast.step()
        plain.step()
        plain.zero_grad()
        torch.testing.assert_close(list(ours), theirs, atol=2e-6, rtol=0)
        if step == 1:
            adam.load_state_dict(adam.state_dict())
        if step == 2:
            ours[0].data = ours[0].data.clone()
        if step == 3:
            adam.state.clear(), plain.state.clear()
    torch.testing.assert_close(
        [adam.state.get(weight, {}) for weight in ours], [plain.state.get(weight, {}) for weight in theirs]
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.5}, {"maximize": True}, {"amsgrad": True}, None])
def test_a_shared_step_keeps_adams_options_hooks_and_scheduler(options):
    def train(share_step):
        weights = torch.nn.ParameterList([torch.ones(3)])
        adam = torch.optim.Adam(weights, *SETTINGS, **options or {})
        if options is None:
            adam.register_step_pre_hook(lambda *_: weights[0].grad.neg_() is None or None)
        solver = MPISolver(weights, adam, share_step=share_step)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(adam, 0.5)
        for size in 5.0, 0.1, 0.1:
            solver.update([torch.full((3,), size)])
            scheduler.step()
        return weights[0]

    torch.testing.assert_close(train(True), train(False))
