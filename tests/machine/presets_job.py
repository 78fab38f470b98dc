"""A job that trains every preset briefly, leaving all machine settings automatic, and prints the outcomes."""

import json

from ppg_mpi.config.presets import PRESETS
from tests.tasks import fingerprint, trained

# A minibatch has 64 steps: enough for the fused encoder to split, and for torch to use several threads.
SHRUNK = {
    "seed": 1,
    "device": "cpu",
    "workers": 2,
    "num_envs": 2,
    "nstep": 32,
    "nminibatch": 1,
    "n_pi": 1,
    "aux_mbsize": 2,
    "chans": (8, 8, 8),
    "outsize": 32,
    "interacts_total": 256,
}
EPOCHS = ("n_epoch_pi", "n_epoch_vf", "n_aux_epochs")
RUNS = {
    name: preset | SHRUNK | {key: min(preset.get(key, 1), 1) for key in EPOCHS}
    for name, preset in PRESETS.items()
}
RUNS["rapid on torch"] = RUNS["rapid"] | {"kernel": "torch"}

if __name__ == "__main__":
    outcomes = {}
    for name, settings in RUNS.items():
        trainer = trained(settings)
        outcomes[name] = fingerprint(trainer.model)
        trainer.close()
    if trainer.world.rank == 0:
        print(json.dumps(outcomes))
