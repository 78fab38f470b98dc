"""Rollouts that end early."""

import numpy as np
import pytest
import torch

from ppg_mpi import Config, Trainer
from ppg_mpi.errors import InputError
from tests.support import run
from tests.tasks import CARTPOLE, PROCGEN, SCHEDULE, Witness, command, outcome, rows, train_fn, trained

pytestmark = pytest.mark.slow


def record(folder, *lengths):
    (folder / "progress.csv").write_text("\n".join(["Rollout/steps_0,Rollout/steps_1", *lengths]))
    return {"preempt": 0.5, "preempt_from": folder}


def real_steps(batch):
    return batch.steps if batch.real is None else batch.real.sum()


def test_a_straggler_is_cut_short_and_the_record_repeats_the_run(tmp_path):
    settings = SCHEDULE | {
        "env_name": "tests.tasks:Straggler",
        "preempt": 0.5,
        "num_envs": 1,
        "lr_decay": True,
    }
    settings |= {"interacts_total": 50}
    said = run(2, *command(settings, f"--log_dir={tmp_path}/timed")).stdout
    log = rows(tmp_path / "timed")
    lengths = np.array([[int(row[f"Rollout/steps_{worker}"]) for worker in (0, 1)] for row in log])
    assert "reproducing this run needs --preempt_from" in said
    assert 2 <= lengths.min() < 8 == lengths.max(1).min()
    assert [int(row["Misc/InteractCount"]) for row in log] == lengths.sum(1).cumsum().tolist()
    with Trainer(Config(**settings, preempt_from=tmp_path / "timed")) as first:
        first.step()
        first.save(tmp_path / "again")
    train_fn(log_dir=tmp_path / "again", resume=True)
    assert outcome(tmp_path / "again")[1] == outcome(tmp_path / "timed")[1]


def test_a_short_rollout_gives_the_update_of_a_whole_one_of_that_length(tmp_path):
    settings = CARTPOLE | {
        "interacts_total": 24,
        "nminibatch": 1,
        "n_pi": 1,
        "n_aux_epochs": 1,
        "aux_mbsize": 4,
    }
    settings |= {"adam_eps": 1e-2}  # Or Adam would magnify a gradient that is all rounding error.
    short, whole = trained(settings | record(tmp_path, "3,3")), trained(settings | {"nstep": 3})
    for trainer in (short, whole):
        while trainer.phase:  # The auxiliary one, which reads padded rollouts.
            trainer.advance()
    assert short.interacts == whole.interacts == 24
    torch.testing.assert_close(short.model.state_dict(), whole.model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        CARTPOLE | {"recurrent": "gru", "recurrent_size": 4, "aux_mbsize": 0.25, "staleness": 1},
        CARTPOLE | {"objective": "vtrace", "env_name": "tests.envs.toys:Picky", "action_mask": True},
        CARTPOLE | {"nminibatch": 16, "extension": "tests.lessons:Copier"},
        PROCGEN | {"aux_store": "replay", "n_aux_epochs": 1},
    ],
)
def test_every_phase_reads_just_the_steps_that_were_played(settings, tmp_path):
    settings = {"extension": Witness} | settings | record(tmp_path, "2,8", "8,6", "4,4", "8,8")
    trainer = trained(settings | {"interacts_total": 128, "extension": None}, extension=settings["extension"])
    assert (trainer.iteration, trainer.interacts) == (3, 4 * 32)
    if isinstance(trainer.extension, Witness):
        seen = {name: sum(map(real_steps, own)) for name, own in trainer.extension.pieces.items()}
        assert seen == {"policy": 4 * 32, "auxiliary": 4 * 24 * settings["n_aux_epochs"]}


@pytest.mark.parametrize("lengths", [["1,8"], ["8,9"], ["8"], ["a,b"], []])
def test_a_record_that_does_not_fit_is_refused(lengths, tmp_path):
    with pytest.raises(InputError, match="lacks rollouts' lengths"):
        Trainer(Config(**CARTPOLE | record(tmp_path, *lengths)))
