"""Our own code is passed its random generators, so collecting and learning can run at the same time."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ppg_mpi import Config, Trainer
from ppg_mpi.data.collect import collect
from ppg_mpi.machine.inference import Inference
from ppg_mpi.models.build import frozen_copy
from tests.tasks import CARTPOLE, PROCGEN, STALE_EWMA, fingerprint, trained

pytestmark = pytest.mark.slow

OWN_CODE = {
    "ppg": PROCGEN | STALE_EWMA,
    "ppg on torch": PROCGEN | {"kernel": "torch", "optimizer": "soap"},
    "recurrent v-trace": CARTPOLE | {"num_envs": 6, "recurrent": "gru", "objective": "vtrace"},
    "mimic": CARTPOLE | {"env_name": "mimic"},
}


def global_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def touches_the_global_generators(settings):
    with Trainer(Config(**settings)) as trainer, trainer.runtime.active():
        before = global_states()
        while trainer.iteration < 3:
            next(trainer._running)  # `advance` would put the generators back.
        return global_states() != before


@pytest.mark.parametrize("name", OWN_CODE)
def test_our_own_code_neither_seeds_nor_draws_from_the_global_generators(name):
    assert not touches_the_global_generators(OWN_CODE[name])


@pytest.mark.parametrize(
    "settings", [{"encoder": "tests.tasks:NoisyEncoder"}, {"optimizer": "sgd"}, {"env_name": "Acrobot-v1"}]
)
def test_they_are_seeded_for_users_code(settings):
    assert touches_the_global_generators(CARTPOLE | {"num_envs": 6} | settings)


@pytest.mark.parametrize("settings", [PROCGEN, CARTPOLE | {"num_envs": 6}])
def test_collecting_on_one_thread_while_another_learns_gives_the_weights_of_a_staleness_of_one(settings):
    settings = settings | {"staleness": 1, "n_pi": 0, "nstep": 32, "n_epoch_pi": 3, "n_epoch_vf": 3}
    settings["interacts_total"] = 4 * 2 * settings["num_envs"] * 32
    with Trainer(Config(**settings)) as trainer, ThreadPoolExecutor(1) as thread, trainer.runtime.active():
        ring = trainer.ring
        runtime = trainer.runtime
        both_have_begun = threading.Barrier(2)

        def collect_with(model):
            return collect(trainer.workers, ring, Inference(model, runtime), runtime, extended=False)

        def collect_meanwhile(model):
            both_have_begun.wait(60)
            return collect_with(model)

        ring.add(collect_with(trainer.model))
        for iteration in range(4):
            pending = thread.submit(collect_meanwhile, runtime.prepare(frozen_copy(trainer.model)))
            both_have_begun.wait(60)
            list(trainer.policy_phase.train(ring, iteration, lr_factor=1))
            ring.add(pending.result())
            ring.forget_all_but(0)
    assert fingerprint(trainer.model) == fingerprint(trained(settings).model)
