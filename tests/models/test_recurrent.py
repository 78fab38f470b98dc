import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import PhasicValueModel
from ppg_mpi.kernels import library
from ppg_mpi.models.mlp import MlpEncoder
from ppg_mpi.models.phasic import Inputs
from ppg_mpi.models.recurrent import RecurrentCore
from tests.training.made_up import perturbed


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize("isa", [None, *library.instruction_sets()])
@given(
    arch=st.sampled_from(["dual", "shared", "detach"]),
    sequences=st.integers(1, 6),
    length=st.integers(2, 9),
    size=st.integers(1, 37),
    end_rate=st.sampled_from([0, 0.3, 1]),
)
def test_an_unrolled_pass_is_stepping_one_at_a_time(kind, isa, **case):
    def make_core(inputs):
        core = RecurrentCore(kind, case["size"], inputs)
        core.kernel = "fused" if isa else "torch"
        return core

    torch.manual_seed(case["size"])
    model = perturbed(PhasicValueModel(lambda: MlpEncoder((3,), (4,)), 2, case["arch"], make_core=make_core))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPG_MPI_ISA", isa or "")
        compare(model, case["sequences"], case["length"], case["end_rate"])


def compare(model, sequences, length, end_rate):
    obs, done = torch.randn(sequences, length, 3), torch.rand(sequences, length) < end_rate
    state, scale = torch.randn(sequences, 1, model.state_size), torch.randn(sequences, length, 1)
    first_state = state.requires_grad_()

    def with_gradients(policy, value, aux_value):
        outputs = torch.cat([policy, value[..., None], aux_value[..., None]], 2)
        return outputs, torch.autograd.grad((outputs * scale).sum(), [first_state, *model.parameters()])

    unrolled, steps = model.run(Inputs(obs, state=state, done=done)), []
    for t in range(length):
        steps.append(model.run(Inputs(obs[:, t, None], state=state)))
        state = steps[-1].state * ~done[:, t, None, None]
    stepped = [torch.cat(column, 1) for column in list(zip(*steps, strict=True))[:3]]
    torch.testing.assert_close(with_gradients(*unrolled[:3]), with_gradients(*stepped), atol=1e-5, rtol=1e-4)
