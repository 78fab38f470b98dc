from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import PhasicValueModel
from ppg_mpi.data.batch import Batch
from ppg_mpi.machine.inference import infer
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.mlp import MlpEncoder
from ppg_mpi.models.phasic import EVERYTHING

SIZES = st.integers(1, 7)


def numbered(sequences, length):
    number = torch.arange(sequences * length, dtype=torch.float32).view(sequences, length)
    obs = torch.stack([number] * 3, 2)
    return Batch(obs, done=number < 0, worker=5, action=number, reward=number, last_obs=obs[:, -1:] + 0.5)


def runtime_with(micro_batch):
    runtime = object.__new__(Runtime)
    vars(runtime).update(
        micro_batch=micro_batch, fused_mlp=None, device=torch.device("cpu"), world=SimpleNamespace(tick=list)
    )
    return runtime


@given(SIZES, SIZES, st.data())
def test_taken_steps_keep_their_fields_together(sequences, length, data):
    batch = numbered(sequences, length)
    rows = torch.tensor(data.draw(st.permutations(range(sequences))))
    for steps in (whole := rows[:, None] * length + torch.arange(length)), whole.view(-1, 1):
        taken = batch.take(steps)
        assert taken.reward.tolist() == taken.obs[..., 2].tolist() == steps.tolist() and taken.worker == 5
    assert batch.take(whole).next_obs[:, -1, 0].tolist() == (whole[:, -1] + 0.5).tolist()


@given(SIZES, SIZES, st.integers(1, 50))
def test_micro_batches_hold_whole_sequences_in_order_and_aligned(sequences, length, size):
    batch = numbered(sequences, length)
    pieces = list(batch.micro_batches(runtime_with(size)))
    assert torch.cat([piece.reward for piece in pieces]).equal(batch.reward)
    assert all(piece.steps <= max(size, length) and piece.obs.data_ptr() % 64 == 0 for piece in pieces)


@given(SIZES, SIZES, st.integers(1, 50))
def test_inference_in_pieces_is_one_pass(sequences, length, size):
    model, batch = PhasicValueModel(lambda: MlpEncoder((3,), (4,)), 2), numbered(sequences, length)
    torch.testing.assert_close(infer(model, batch, EVERYTHING, runtime_with(size)), model.run(batch))
