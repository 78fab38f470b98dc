import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import PhasicValueModel
from ppg_mpi.models.mlp import MlpEncoder
from ppg_mpi.models.phasic import Inputs
from ppg_mpi.models.recurrent import RecurrentCore


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize("arch", ["dual", "shared", "detach"])
@given(st.integers(1, 4), st.integers(2, 9), st.sampled_from([0, 0.3, 1]), st.integers(0, 99))
def test_an_unrolled_pass_is_stepping_one_at_a_time(kind, arch, sequences, length, end_rate, seed):
    torch.manual_seed(seed)
    model = PhasicValueModel(
        lambda: MlpEncoder((3,), (4,)), 2, arch, make_core=lambda inputs: RecurrentCore(kind, 5, inputs)
    )
    obs, done = torch.randn(sequences, length, 3), torch.rand(sequences, length) < end_rate
    state, scale = torch.randn(sequences, 1, model.state_size), torch.randn(sequences, length, 1)

    def with_gradients(policy, value, aux_value):
        outputs = torch.cat([policy, value[..., None], aux_value[..., None]], 2)
        return outputs, torch.autograd.grad((outputs * scale).sum(), list(model.parameters()))

    unrolled, steps = model.run(Inputs(obs, state=state, done=done)), []
    for t in range(length):
        steps.append(model.run(Inputs(obs[:, t, None], state=state)))
        state = steps[-1].state * ~done[:, t, None, None]
    stepped = [torch.cat(column, 1) for column in list(zip(*steps, strict=True))[:3]]
    torch.testing.assert_close(with_gradients(*unrolled[:3]), with_gradients(*stepped), atol=1e-5, rtol=1e-4)
