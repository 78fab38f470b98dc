import logging

import pytest
import torch

from ppg_mpi import DDPPO, Config, DesyncError
from tests.support import run
from tests.tasks import CARTPOLE, Spy, fingerprint, trained

pytestmark = pytest.mark.slow

CONFIG = Config(**CARTPOLE)


def test_ddppo_is_the_trainer_with_other_settings():
    ddppo = DDPPO(CONFIG, 32, num_sgd_iter=3, sgd_minibatch_size=8, standardize_fields={"advantages"})
    for _ in range(5):
        learner = ddppo.step()
    same = {"n_epoch_pi": 3, "n_epoch_vf": 3, "nminibatch": 4, "minibatch_unit": "step", "n_aux_epochs": 0}
    assert fingerprint(ddppo.local_model) == fingerprint(trained(CARTPOLE | same).model)
    stats = ddppo.stats()
    assert (stats["num_steps_sampled"], stats["num_steps_trained"], stats["learner"]) == (320, 320, learner)
    assert (
        min(stats[name] for name in ("sync_weights_up_time", "sync_weights_down_time", "learn_time_ms")) > 0
    )


def test_by_default_there_is_one_update_on_raw_advantages():
    ddppo = DDPPO(CARTPOLE, 32, optimizer=Spy)
    row = ddppo.step()
    assert len(Spy.made[-1].seen) == 1
    assert row["Opt/pg"] == pytest.approx(-row["VFStats/AdvMean"], rel=1e-4)


def test_without_syncing_the_local_model_is_left_alone():
    ddppo = DDPPO(CONFIG, 32, keep_local_weights_in_sync=False)
    torch.nn.init.constant_(ddppo.local_model.value_head.bias, 50)
    before = fingerprint(ddppo.local_model)
    assert abs(ddppo.step()["VFStats/VpredMean"]) < 1
    assert fingerprint(ddppo.local_model) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"expected_batch_size": 30}, "4 x 8 = 32"),
        ({"num_sgd_iter": 0}, "num_sgd_iter"),
        ({"sgd_minibatch_size": 33}, "sgd_minibatch_size"),
        ({"standardize_fields": {"rewards"}}, "rewards"),
        ({"backend": "glo"}, "Did you mean gloo"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        DDPPO(CONFIG, **{"expected_batch_size": 32} | arguments)


def test_on_two_ranks_edits_reach_everyone_and_debug_finds_a_desync():
    assert run(2, __file__).stdout.count("checked") == 2


if __name__ == "__main__":
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    ddppo = DDPPO(CONFIG, 32)
    if comm.rank == 0:
        torch.nn.init.constant_(ddppo.local_model.value_head.bias, 50)
    assert ddppo.step()["VFStats/VpredMean"] == pytest.approx(50, abs=1)
    assert len(set(comm.allgather(fingerprint(ddppo.local_model)))) == 1

    ddppo = DDPPO(CONFIG, 32, keep_local_weights_in_sync=False)
    ddppo.step()
    ddppo.model.value_head.bias.data += comm.rank
    ddppo.step()
    logging.getLogger("ppg_mpi").setLevel(logging.DEBUG if comm.rank else logging.INFO)
    with pytest.raises(DesyncError):
        ddppo.step()
    print("checked")


def test_stepping_on_after_the_learning_rate_has_run_out_is_refused():
    ddppo = DDPPO(CARTPOLE | {"lr_decay": True, "interacts_total": 64}, 32)
    ddppo.step()
    with pytest.raises(ValueError, match="learning rate to 0"):
        ddppo.step()
