import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppg_mpi import load_policy
from tests.support import run
from tests.tasks import train_fn

pytestmark = pytest.mark.slow

SHORT = {"preset": "control", "workers": 1, "num_envs": 2, "nstep": 8, "interacts_total": 32, "seed": 0}
SHORT["threads"] = 1  # a second thread would spin while other tests hold the cores


class Anything(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 1.0, False, False, {}


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return train_fn(log_dir=tmp_path_factory.mktemp("cartpole"), **SHORT)


def test_actions_follow_the_trained_model(cartpole):
    obs = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    logits = cartpole.model(torch.from_numpy(obs)).policy.detach()
    policy = load_policy(cartpole.log_dir, seed=0)
    assert set(logits.argmax(1).tolist()) == {0, 1}
    assert policy.act(obs, deterministic=True).tolist() == logits.argmax(1).tolist()
    assert policy.act(obs[::-1], deterministic=True).tolist() == logits.argmax(1).tolist()[::-1]
    assert policy.act(obs[3].tolist(), deterministic=True) == logits[3].argmax()

    with torch.no_grad():
        policy.model.policy_head.weight.zero_()
        policy.model.policy_head.bias.copy_(torch.tensor([0.2, 0.8]).log())
    assert policy.act(np.zeros((4000, 4))).mean() == pytest.approx(0.8, abs=0.02)


def test_a_seed_repeats_the_sampled_actions(cartpole):
    first, second, other = (load_policy(cartpole.log_dir, seed=s).act(np.zeros((64, 4))) for s in (1, 1, 2))
    assert first.tolist() == second.tolist() != other.tolist()


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Dict(at=spaces.Box(0, 1, (2,)), has=spaces.Discrete(3)), spaces.Box(-0.1, 0.1, (2, 2))),
        (spaces.Box(0, 255, (2, 16, 16), np.uint8), spaces.MultiDiscrete([2, 3], start=[5, -1])),
        (spaces.Discrete(4), spaces.MultiBinary(3)),
        (spaces.Box(0, 1, (1,)), spaces.Discrete(3, start=10)),
    ],
)
def test_raw_observations_in_and_valid_actions_out(observations, actions, tmp_path):
    train_fn(env_fn=lambda: Anything(observations, actions), log_dir=tmp_path, chans=(4,), **SHORT)
    policy = load_policy(str(tmp_path), seed=0)
    assert policy.act(observations.sample()) in actions
    for count in 1, 3:
        batch = gymnasium.vector.utils.batch_space(observations, count).sample()
        assert policy.act(batch) in gymnasium.vector.utils.batch_space(actions, count)


def test_an_encoder_that_cannot_be_imported_is_passed_in(tmp_path):
    def encoder(shape):
        return torch.nn.Linear(shape[0], 5)

    trained = train_fn(encoder=encoder, log_dir=tmp_path, **SHORT).model
    with pytest.raises(ValueError, match="Pass it again in Python, as encoder="):
        load_policy(tmp_path)
    torch.testing.assert_close(
        load_policy(tmp_path, encoder=encoder).model.state_dict(), trained.state_dict()
    )


@pytest.mark.parametrize(
    ("obs", "message"), [(np.zeros(5), "shape"), (np.full(4, np.nan), "NaN"), (np.zeros((0, 4)), "empty")]
)
def test_a_bad_observation_is_refused(cartpole, obs, message):
    with pytest.raises(ValueError, match=message):
        load_policy(cartpole.log_dir).act(obs)


def test_it_needs_neither_mpi_nor_an_environment(cartpole):
    code = (
        "import sys; sys.modules.update(mpi4py=None, gymnasium=None); from ppg_mpi import load_policy; "
        "print(load_policy(sys.argv[1]).act([0, 0, 1, 1], deterministic=True))"
    )
    expected = load_policy(cartpole.log_dir).act([0, 0, 1, 1], deterministic=True)
    assert run(None, "-c", code, cartpole.log_dir).stdout == f"{expected}\n"


def test_reset_reads_flags_of_any_type(tmp_path):
    policy = load_policy(train_fn("CartPole-v1", log_dir=tmp_path, recurrent="gru", **SHORT).log_dir)

    def cleared(which, count=3):
        policy.reset()
        policy.act(np.ones((count, 4)))
        policy.reset(which)
        return np.flatnonzero(~policy._state.any(1)).tolist()

    for kind in (bool, np.uint8, np.int64, np.float32):
        assert cleared(np.array([0, 0, 1], kind)) == [2]
    assert cleared(np.uint8([0, 1]), 2) == [1] and cleared(np.uint8([2])) == [2] and cleared([0, 1]) == [0, 1]
    with pytest.raises(ValueError, match="could be flags or indices"):
        cleared([0, 1], 2)
    with pytest.raises(ValueError, match="one flag for each of the 3 rows"):
        cleared([0, 0, 1, 0])
