"""The scripted game of the golden cases, played through the real trainer. Run as a script, it checks all."""

import json
import sys
from unittest import mock

import numpy as np
import torch

from ppg_mpi import Config, Trainer
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import Step, make_envs
from tests.support import GOLDEN

EXPECTED = json.loads((GOLDEN / "ppg_expected.json").read_text())
INPUTS = dict(np.load(GOLDEN / "ppg_inputs.npz"))
TOLERANCE = 1e-4


def spaces_only():
    import gymnasium

    env = gymnasium.make("CartPole-v1").unwrapped
    env.observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)
    env.action_space = gymnasium.spaces.Discrete(5)
    env.reset = lambda **_: (INPUTS["probe"][0], {})
    return env


class ScriptedEnvs:
    def __init__(self, worker, num_envs):
        specs = make_envs("custom", 1, 0, env_fn=spaces_only)
        self.observation_spec, self.action_spec = specs.observation_spec, specs.action_spec
        self.num_envs, self.columns, self.t = num_envs, slice(worker * num_envs, (worker + 1) * num_envs), 0

    def observe(self):
        return INPUTS["obs"][self.t, self.columns]

    def step(self, action):
        now = (self.t, self.columns)
        assert np.array_equal(action, INPUTS["action"][now])
        self.t += 1
        done = INPUTS["done"][now]
        return Step(INPUTS["reward"][now], done, np.zeros_like(done), np.ones_like(done))


def forcing_noise(worker, distribution, rollout):
    """Noise so large that sampling picks the script's actions."""
    envs = worker.envs
    actions = INPUTS["action"][envs.t : envs.t + worker.config.nstep, envs.columns]
    return 1e4 * np.eye(distribution.size, dtype=np.float32)[actions]


def check_case(name, workers=1, **machine):
    """Returns the largest error."""
    case = EXPECTED["cases"][name]
    settings = EXPECTED["base_settings"] | case["settings"]
    settings |= {key: settings[key] // workers for key in ("num_envs", "aux_mbsize")}
    config = Config(
        **settings, workers=workers, chans=(4, 4), outsize=8, seed=0, **{"device": "cpu"} | machine
    )
    with (
        mock.patch.object(Trainer, "_make_envs", lambda _, worker: ScriptedEnvs(worker, config.num_envs)),
        mock.patch.object(Worker, "action_noise", forcing_noise),
    ):
        trainer = Trainer(config)
        model = trainer.model
        model.load_state_dict({key: torch.tensor(INPUTS[f"weights/{key}"]) for key in model.state_dict()})
        trace = [observed(trainer, "start", {})]
        while not trainer.finished:
            after = "aux_epoch" if trainer.aux_phase_due else "policy_iteration"
            trace.append(observed(trainer, after, trainer.advance()))

    assert [entry["after"] for entry in trace] == [entry["after"] for entry in case["trace"]]
    errors = {}
    for i, (ours, theirs) in enumerate(zip(trace, case["trace"], strict=True)):
        wanted = {key: theirs[key] for key in ("log_probs", "value", "aux_value")} | theirs.get("logged", {})
        if config.n_epoch_pi != config.n_epoch_vf:
            # The reference pays an extra pass to log this in the policy epochs; ours is the value epochs'.
            wanted.pop("Opt/loss_vf", None)
        errors |= {(i, key): np.abs(np.subtract(ours[key], wanted[key])).max() for key in wanted}
    assert not {place: error for place, error in errors.items() if not error <= TOLERANCE}, name
    return max(errors.values())


def observed(trainer, after, row):
    with trainer.runtime.active(), torch.no_grad():
        policy, value, aux_value = (
            x.cpu() for x in trainer.model(trainer.runtime.tensor(INPUTS["probe"].copy()))
        )
    outputs = {"log_probs": policy.log_softmax(-1), "value": value, "aux_value": aux_value}
    return {"after": after} | {key: output.numpy() for key, output in outputs.items()} | row


if __name__ == "__main__":
    errors = {name: check_case(name, **json.loads(sys.argv[1])) for name in EXPECTED["cases"]}
    print(f"checked {len(errors)} cases; largest error {max(errors.values()):.1e}\n", end="")
