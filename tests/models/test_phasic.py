import pytest
import torch

from ppg_mpi import Config, ImpalaEncoder, PhasicValueModel, Trainer
from ppg_mpi.models.ewma import EwmaModel
from ppg_mpi.models.mlp import MlpEncoder
from ppg_mpi.models.phasic import VALUE, Inputs
from tests.tasks import PROCGEN


def small(arch):
    return PhasicValueModel(lambda: MlpEncoder((3,), (4,)), 2, arch)


def test_the_papers_model():
    model = PhasicValueModel(ImpalaEncoder, 15)
    assert sum(weight.numel() for weight in model.parameters()) == 1_248_657
    for head in (model.policy_head, model.value_head, model.aux_value_head):
        torch.testing.assert_close(head.weight.norm(dim=1), torch.full((len(head.weight),), 0.1))
        assert not head.bias.any()


@pytest.mark.parametrize(
    ("arch", "reached"), [("dual", {"value_encoder"}), ("shared", {"policy_encoder"}), ("detach", set())]
)
@pytest.mark.parametrize(
    "value_of",
    [lambda m, obs: m(obs).value, lambda m, obs: m.run(Inputs(obs[None]), VALUE).value],
)
def test_what_the_value_loss_reaches(arch, reached, value_of):
    model = small(arch)
    value_of(model, torch.ones(2, 3)).sum().backward()
    with_gradient = {
        name.split(".")[0] for name, weight in model.named_parameters() if weight.grad is not None
    }
    assert with_gradient == reached | {"value_head"}


def test_the_ewma_is_the_weighted_mean_since_its_reset():
    model = small("shared")
    ewma = EwmaModel(model, 0.5)
    for bias, action in [(100, ewma.update), (4, ewma.reset), (2, ewma.update), (1, ewma.update)]:
        torch.nn.init.constant_(model.value_head.bias, bias)
        action()
    assert ewma.model.value_head.bias.item() == pytest.approx((0.25 * 4 + 0.5 * 2 + 1) / 1.75)


@pytest.mark.parametrize(
    ("encoder", "weight", "shape"),
    [
        ("impala", "dense", (8, 256)),
        ("impala-gap", "dense", (8, 4)),
        ("mlp", "layers.0", (64, 12288)),
    ],
)
@pytest.mark.slow
def test_each_built_in_encoder_trains_on_images(encoder, weight, shape):
    trainer = Trainer(Config(**PROCGEN, encoder=encoder))
    layer = trainer.model.policy_encoder.get_submodule(weight)
    before = layer.weight.clone()
    trainer.step()
    assert layer.weight.shape == shape and not layer.weight.equal(before)
