import gymnasium
import numpy as np
import pytest
import torch

from ppg_mpi import Config, Extension, Trainer, load_policy
from ppg_mpi.errors import InputError
from ppg_mpi.models.impala import ImpalaEncoder
from tests.kernels.encoders import noise
from tests.tasks import train_fn

SMALL = {"chans": (4,), "blocks": (0,), "outsize": 16, "workers": 1, "num_envs": 16, "nstep": 8, "seed": 0}
SMALL |= {"nminibatch": 2, "last_action": True, "log_dir": None}


class Stride(gymnasium.Env):
    """Left, right, left: only a change of foot pays, and the picture shows nothing."""

    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    frame = np.full((8, 8, 1), 99, np.uint8)

    def reset(self, seed=None, options=None):
        self.foot, self.steps = 0, 0
        return self.frame, {}

    def step(self, action):
        reward, self.foot, self.steps = (action != self.foot) / 5, action, self.steps + 1
        return self.frame, reward, False, self.steps == 5, {}


@pytest.mark.parametrize("frozen", [False, True])
def test_the_fused_encoder_reads_it_as_torch_does(frozen):
    def outcome(kernel):
        torch.manual_seed(0)
        encoder = ImpalaEncoder((9, 8, 3), (5, 6), 8, actions=3, kernel=kernel).requires_grad_(not frozen)
        encoder.of_last_action.requires_grad_()
        features = encoder(noise(3, (9, 8, 3)), last_action=torch.eye(3))
        (features * torch.randn(3, 8)).sum().backward()
        assert encoder.of_last_action.grad.any()
        return [features, *(weight.grad for weight in encoder.parameters() if weight.requires_grad)]

    torch.testing.assert_close(outcome("fused"), outcome("torch"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"minibatch_unit": "step", "arch": "shared"},
        {"nminibatch": 32, "arch": "detach"},
        {"objective": "vtrace", "micro_batch": 16},
        {"recurrent": "lstm", "recurrent_size": 3, "nminibatch": 32},
    ],
)
def test_every_phase_sees_what_the_player_saw(settings):
    class Check(Extension):
        def reward(self, batch):
            expected = torch.eye(2)[batch.action] * ~batch.done[..., None]
            assert torch.equal(torch.cat([batch.state[:, 1:], batch.after.state], 1)[..., -2:], expected)
            return batch.reward

        def loss(self, model, batch, outputs):
            if batch.phase == "policy":
                torch.testing.assert_close(outputs.policy, batch.policy)
                torch.testing.assert_close(outputs.value, batch.value)
            else:
                torch.testing.assert_close(outputs.policy, batch.old_policy)
                assert batch.state.shape == ((1, 8, 14) if model.recurrent_size else (8, 1, 2))
            phases.add(batch.phase)
            return {}

    phases, still = set(), {"lr": 0, "aux_lr": 0, "n_pi": 2, "n_aux_epochs": 1, "interacts_total": 384}
    still |= {"aux_fraction": 0.25}
    train_fn(**SMALL | still | settings, env_fn=Stride, extension=Check)
    assert phases == {"policy", "auxiliary"}


def test_it_learns_what_the_picture_cannot_show_and_a_loaded_policy_remembers(tmp_path):
    task = SMALL | {"env_fn": Stride, "n_pi": 0, "lr": 0.02, "gamma": 0.5, "interacts_total": 25 * 128}
    assert train_fn(**task | {"last_action": False}).stats["EpRewMean"] < 0.7
    assert train_fn(**task | {"log_dir": tmp_path}).stats["EpRewMean"] > 0.9
    policy = load_policy(tmp_path)
    for _ in range(2):
        assert [policy.act(Stride.frame, deterministic=True) for _ in range(3)] == [1, 0, 1]
        policy.reset()


def test_init_from_keeps_its_weights_only_for_the_same_actions(tmp_path):
    class Wider(Stride):
        action_space = gymnasium.spaces.Discrete(3)

    task, name = SMALL | {"interacts_total": 1, "arch": "shared"}, "policy_encoder.of_last_action"
    source = train_fn(**task | {"log_dir": tmp_path}, env_fn=Stride).model.state_dict()
    for env_fn, new in (Stride, set()), (Wider, {name, "policy_head.weight", "policy_head.bias"}):
        ours = train_fn(**task, env_fn=env_fn, init_from=tmp_path, lr=0).model.state_dict()
        assert {key for key in ours if not torch.equal(ours[key], source[key])} == new


@pytest.mark.parametrize("settings", [{"encoder": "mlp"}, {"env_name": "CartPole-v1"}])
def test_it_is_refused_where_it_cannot_work(settings):
    with pytest.raises(InputError, match="last_action=0"):
        Trainer(Config(**SMALL | settings))
