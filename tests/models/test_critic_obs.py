"""Parts of an observation that only the value function sees."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from ppg_mpi import Config, Trainer, cli, load_policy
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError
from ppg_mpi.models.build import build_model
from ppg_mpi.models.phasic import Inputs
from tests.tasks import CARTPOLE, train_fn

PARTS = {
    "a": spaces.Box(-1, 1, (3,)),
    "b": spaces.Discrete(50),
    "c": spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,))]),
    "d": spaces.Box(0, 255, (4, 4, 1), np.uint8),
}
HINTED = CARTPOLE | {"env_name": "tests.lessons:Quiz", "env_kwargs": {"hint": True}, "critic_obs": "hint"}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.permutations(list(PARTS)), st.integers(1, 2), st.integers(1, 2), st.sampled_from(["none", "gru"]))
def test_the_critics_parts_reach_the_value_and_never_the_action(names, hidden, seen, recurrent):
    space = spaces.Dict({name: PARTS[name] for name in names[: hidden + seen]}, seed=0)
    spec = ObservationSpec.from_space(space)
    config = Config(critic_obs=names[:hidden], recurrent=recurrent, normalize_obs=True, encoder="mlp")
    model = build_model(config, spec, ActionSpec("discrete", (3,)))
    steps = [space.sample() for _ in range(4)]

    def outputs(changed):
        others = [step | {name: space[name].sample() for name in changed} for step in steps]
        return model.run(Inputs(torch.tensor(spec.encode(others))[None]))

    before, after = outputs([]), outputs(names[:hidden])
    assert before.policy.equal(after.policy) and not before.value.equal(after.value)
    for name in names[hidden : hidden + seen]:
        assert not before.policy.equal(outputs([name]).policy)


@pytest.mark.slow
def test_act_and_the_onnx_file_go_without_them(tmp_path):
    task = {"env_kwargs": {"hint": True, "view": "image", "bounds": [0, 1]}, "encoder": "mlp", "n_pi": 0}
    model = train_fn(**HINTED | task, hidden_sizes=4, normalize_obs=True, log_dir=tmp_path).model
    assert cli.main(["export", str(tmp_path), "--out", str(tmp_path / "a.onnx")]) == 0
    seen, policy = np.full((1, 8, 8, 3), 99, np.uint8), load_policy(tmp_path)
    expected = model({"hint": torch.tensor([[0.0, 1.0]]), "seen": torch.tensor(seen)}).policy[:, :2].detach()
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert [one.name for one in session.get_inputs()] == ["obs/seen"]
    np.testing.assert_allclose(session.run(None, {"obs/seen": seen})[0], expected, atol=1e-5)
    for more in ({}, {"hint": "never read"}):
        np.testing.assert_allclose(policy.act({"seen": seen} | more, True), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"critic_obs": "hnt"}, "'hnt', which the observation lacks.*parts are hint, seen"),
        ({"critic_obs": "hint,seen"}, "Leave the policy some part"),
        ({"env_kwargs": None}, "Make it a Dict"),
        ({"arch": "shared"}, "Set arch=dual"),
    ],
)
def test_bad_parts_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        Trainer(Config(**HINTED | change))


@pytest.mark.slow
def test_weights_are_not_taken_for_a_policy_that_sees_other_parts_of_the_same_size(tmp_path):
    train_fn(**HINTED, log_dir=tmp_path)
    with pytest.raises(InputError, match="Add --critic_obs hint"):
        Trainer(Config(**HINTED | {"critic_obs": "seen", "init_from": tmp_path}))
