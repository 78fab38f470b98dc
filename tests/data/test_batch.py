from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.machine.inference import Inference
from ppg_mpi.models.fused import OUTPUTS
from ppg_mpi.models.phasic import EVERYTHING
from tests.training import made_up

SIZES = st.integers(1, 7)


def numbered(sequences, length):
    number = torch.arange(sequences * length, dtype=torch.float32).view(sequences, length)
    obs = torch.stack([number] * 3, 2)
    return Batch(obs, done=number < 0, worker=5, action=number, reward=number, last_obs=obs[:, -1:] + 0.5)


@given(SIZES, SIZES, st.data())
def test_taken_steps_keep_their_fields_together(sequences, length, data):
    batch = numbered(sequences, length)
    rows = torch.tensor(data.draw(st.permutations(range(sequences))))
    for steps in (whole := rows[:, None] * length + torch.arange(length)), whole.view(-1, 1):
        taken = batch.take(steps)
        assert taken.reward.tolist() == taken.obs[..., 2].tolist() == steps.tolist() and taken.worker == 5
    assert batch.take(whole).next_obs[:, -1, 0].tolist() == (whole[:, -1] + 0.5).tolist()


def test_weights_make_a_mean_over_the_real_steps_and_a_return_stops_before_the_others():
    batch = numbered(1, 5).replace(real=torch.tensor([[True, True, True, False, False]]))
    assert (batch.reward * batch.weights()).sum() == 1
    assert batch.stops()[0, :3].tolist() == [False, False, True]
    assert batch.replace(real=batch.done).weights().tolist() == [[0] * 5]


@given(SIZES, st.integers(1, 50), st.booleans(), st.booleans(), st.sampled_from(["dual", "shared", "detach"]))
def test_inference_in_pieces_is_one_pass_of_torch(length, size, is_image, in_c, arch):
    spec = made_up.FRAMES if is_image else made_up.vectors(3)
    config = Config(**made_up.SMALL_IMPALA, micro_batch=size, last_action=is_image, arch=arch, kernel="torch")
    model = made_up.make_model(config, spec)
    batch = made_up.make_batch(model, spec, length, masked=True)
    wanted = OUTPUTS if in_c else EVERYTHING
    with torch.no_grad():
        made_up.make_runtime(config, model, spec)
        expected = model.run(batch, wanted)
    inference = Inference(model, made_up.make_runtime(replace(config, kernel="auto"), model, spec))
    torch.testing.assert_close(inference(batch, wanted), expected)
    some = torch.rand(3, length) < 0.5
    torch.testing.assert_close(inference.value_where(batch, some), expected.value * some)


def test_an_extensions_batch_without_real_flags_weighs_every_step_alike():
    batch = numbered(2, 4).replace(real=None)
    assert batch.weights().tolist() == [[1 / 8] * 4] * 2
    assert not batch.stops().any()
