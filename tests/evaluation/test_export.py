import json
import sysconfig

import numpy as np
import pytest
import torch

from ppg_mpi import cli, load_policy
from ppg_mpi.errors import SharedError
from ppg_mpi.evaluation import export
from ppg_mpi.runs.sources import load_model
from tests.support import ROOT, run
from tests.tasks import CARTPOLE, PROCGEN, first_observation, train_fn

pytestmark = pytest.mark.slow
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
VECTOR = CARTPOLE | {"normalize_obs": True, "lr": 0.02}
# tests/test_properties.py exports the features. These runs have what is hardest to feed to the file.
RUNS = {
    "continuous, lstm": VECTOR | {"env_name": "Pendulum-v1", "recurrent": "lstm"},
    "dict, gru": VECTOR | {"env_name": "tests.envs.toys:robot", "chans": (4,), "recurrent": "gru"},
    "masked": VECTOR
    | {"env_name": "tests.envs.toys:Picky", "env_kwargs": {"sizes": [2, 4]}, "action_mask": True},
}
WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["ppg_mpi"] = None
import numpy as np, onnxruntime
session, inputs = onnxruntime.InferenceSession(sys.argv[1]), dict(np.load(sys.argv[2]))
names, results = [one.name for one in session.get_outputs()], []
for one in session.get_inputs():
    if one.name == "state":
        inputs["state"] = np.zeros((7, one.shape[1]), np.float32)
for _ in range(2):
    outputs = dict(zip(names, session.run(None, inputs)))
    inputs |= {"state": outputs.pop("next_state")} if "state" in inputs else {}
    results.append({name: array.tolist() for name, array in outputs.items()})
print(json.dumps(results))
"""


def flattened(name, value):
    if not isinstance(value, dict | tuple):
        return {
            name: np.asarray(
                value, np.int64 if name == "obs/arm/1" else np.float32 if name == "obs/x" else None
            )
        }
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: array for key, part in parts for path, array in flattened(f"{name}/{key}", part).items()}


@pytest.mark.parametrize("name", RUNS)
def test_onnxruntime_without_torch_gives_the_policys_actions(name, tmp_path):
    train_fn(**RUNS[name], log_dir=tmp_path)
    assert cli.main(["export", str(tmp_path), f"--out={tmp_path}/policy.onnx"]) == 0
    data = (tmp_path / "policy.onnx").read_bytes()
    private = [str(ROOT), str(tmp_path), sysconfig.get_path("purelib"), '.py", line']
    assert [text for text in private if text.encode() in data] == []
    policy = load_policy(tmp_path)
    obs = [first_observation(policy.config, seed) for seed in range(7)]
    inputs = {key: np.stack([flattened("obs", one)[key] for one in obs]) for key in flattened("obs", obs[0])}
    inputs |= {"mask": inputs["obs/x"] > 0} if policy.config.action_mask else {}
    np.savez(tmp_path / "inputs.npz", **inputs)
    for theirs in json.loads(
        run(None, "-c", WITHOUT_TORCH, tmp_path / "policy.onnx", tmp_path / "inputs.npz").stdout
    ):
        ours = flattened("action", policy.act(obs, deterministic=True, mask=inputs.get("mask")))
        assert ours.keys() == theirs.keys()
        for key in ours:
            np.testing.assert_allclose(theirs[key], ours[key], atol=1e-4)


def test_a_file_that_disagrees_with_the_policy_is_not_written(tmp_path, capsys):
    train_fn(**VECTOR | {"env_name": "Pendulum-v1", "encoder": "tests.tasks:NoisyEncoder"}, log_dir=tmp_path)
    assert cli.main(["export", str(tmp_path), f"--out={tmp_path}/policy.onnx"]) == 1
    assert "disagrees with the policy" in capsys.readouterr().err and not (tmp_path / "policy.onnx").exists()


def test_one_near_tie_is_forgiven_even_if_later_actions_follow_from_it(tmp_path, monkeypatch):
    train_fn(**PROCGEN | {"chans": (4,), "interacts_total": 1}, last_action=True, log_dir=tmp_path)
    saved, session_run, ties = load_model(tmp_path), onnxruntime.InferenceSession.run, []
    with torch.no_grad():
        saved.model.policy_encoder.of_last_action.mul_(1000)

    def run_with_ties(session, names, inputs):
        action, state = session_run(session, names, inputs)
        if ties and ties.pop(0):
            action[0], state[0] = (action[0] + 1) % 15, np.roll(state[0], 1)
        return [action, state]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_with_ties)
    ties[:] = [True]
    export.export(saved, tmp_path / "one.onnx")
    ties[:] = [False, True, False, True]
    with pytest.raises(SharedError, match="disagrees with the policy on 2"):
        export.export(saved, tmp_path / "two.onnx")
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["one.onnx"]
