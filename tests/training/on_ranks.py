"""Run under mpirun: trains each scenario with 4 workers, and prints what came of it as JSON."""

import json

from mpi4py import MPI

from tests.tasks import CARTPOLE, PROCGEN, STALE_EWMA, fingerprint, trained, without_costs

CONTROL = {"normalize_obs": True, "minibatch_unit": "step", "max_grad_norm": 0.5, "lr_decay": True}
SCENARIOS = {
    "fused": PROCGEN | {"kernel": "fused", "chans": (16, 32, 32), "outsize": 256, "interacts_total": 384},
    "torch": PROCGEN | {"kernel": "torch", "chans": (16, 32, 32), "outsize": 256, "interacts_total": 384},
    "stale ewma": PROCGEN | STALE_EWMA | {"n_epoch_vf": 2, "aux_store": "replay", "aux_fraction": 0.5},
    "cartpole": CARTPOLE | CONTROL,
    "cartpole over gloo": CARTPOLE | CONTROL | {"backend": "gloo"},
    "pendulum": CARTPOLE | CONTROL | {"env_name": "Pendulum-v1", "nstep": 64, "interacts_total": 4096},
    "cheetah": CARTPOLE | CONTROL | {"env_name": "HalfCheetah-v5"},
    "vtrace": CARTPOLE | {"objective": "vtrace", "staleness": 2},
    "custom encoder": CARTPOLE | {"encoder": "tests.tasks:dropout_encoder"},
}

if __name__ == "__main__":
    results = {}
    for name, settings in SCENARIOS.items():
        trainer = trained(settings | {"workers": 4, "interacts_total": max(settings["interacts_total"], 384)})
        results[name] = {"weights": fingerprint(trainer.model), "row": without_costs(trainer.stats())}
        assert trainer.policy_phase.stages["policy"].learner.solver._backend.name == trainer.config.backend
    alone = trained(SCENARIOS["cartpole"] | {"workers": 4, "interacts_total": 384}, MPI.COMM_SELF)
    assert fingerprint(alone.model) == results["cartpole"]["weights"]
    everyone = MPI.COMM_WORLD.gather(results)
    if everyone:
        print(json.dumps(everyone))
