from collections import deque

import pytest
import torch

from ppg_mpi import Config, Trainer
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.runs.trees import read_tree, write_tree
from ppg_mpi.state.values import decode
from ppg_mpi.training.optimizers import TORCH_OPTIMIZERS
from tests.tasks import CARTPOLE, Curious, fingerprint, trained

pytestmark = pytest.mark.slow


class Awkward(torch.optim.Optimizer):
    """Keeps state of the kinds that JSON, safetensors or torch's own loading would change."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr, "pair": (1, 2), "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["pair"] == (1, 2)
            group["count"] += 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(wide=weight.double().t().contiguous().t(), last=deque(maxlen=2), by={3: 0.5})
                    state["narrow"] = weight.bfloat16()
                assert state["wide"].t().is_contiguous() and state["narrow"].dtype == torch.bfloat16
                state["wide"] -= group["lr"] * (weight.grad + 0.1 * torch.randn_like(weight)) / group["count"]
                state["last"].append(weight.grad.sum().item())
                state["narrow"] += weight.grad
                weight.copy_(state["wide"] + 1e-3 * state["by"][3] * (sum(state["last"]) + state["narrow"]))


def muon_on_matrices(weights, lr):
    return torch.optim.Muon([weight for weight in weights if weight.ndim == 2], lr)


def two_groups(weights, lr):
    return torch.optim.AdamW([{"params": weights[:2], "lr": 10 * lr}, {"params": weights[2:]}], lr)


@pytest.mark.parametrize(
    "optimizer",
    [
        *sorted(set(TORCH_OPTIMIZERS) - {"lbfgs", "sparseadam", "muon"}),
        "soap",
        muon_on_matrices,
        two_groups,
        Awkward,
    ],
)
def test_any_optimiser_trains_and_resumes_exactly(optimizer, tmp_path):
    settings = CARTPOLE | {"lr_decay": True, "hidden_sizes": (8,)}
    first, second = (Trainer(Config(**settings), optimizer=optimizer) for _ in range(2))
    untrained = fingerprint(first.model)
    for _ in range(4):
        first.advance()
    write_tree(tmp_path / "state", first.state_dict())
    while not first.finished:
        first.step()
    state = read_tree(tmp_path / "state")
    second.load_state_dict(state | {"workers": {int(index): own for index, own in state["workers"].items()}})
    while not second.finished:
        second.step()
    assert fingerprint(second.model) == fingerprint(first.model) != untrained


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer": "rmspop"}, "Did you mean rmsprop"),
        ({"optimizer": "lbfgs"}, "cannot step from one dense gradient"),
        ({"optimizer": "muon"}, "2D"),
        ({"optimizer": lambda weights: None}, r"must take \(weights, lr\)"),
        ({"optimizer": lambda weights, lr: None}, "not None"),
        ({"lr_schedule": "cosine"}, "package.module:function"),
        ({"lr_schedule": lambda progress: -1}, "it gave -1"),
        ({"lr_schedule": lambda: 1}, "must take the progress"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(given, message):
    with pytest.raises(InputError, match=message):
        Trainer(Config(**CARTPOLE), **given)


def test_a_schedule_that_goes_wrong_later_is_named():
    with pytest.raises(SharedError, match=r"lr_schedule .* At 0.4 it gave nan"):
        trained(CARTPOLE, lr_schedule=lambda progress: float("nan") if progress > 0.3 else 1)


def test_state_that_needs_a_pickle_is_named():
    with pytest.raises(SharedError, match="holds a object"):
        Trainer(
            Config(**CARTPOLE), optimizer=lambda w, lr: torch.optim.SGD([{"params": w, "a": object()}], lr)
        ).state_dict()


@pytest.mark.parametrize("optimizer", ["adamw", "NAdam", torch.optim.RAdam])
def test_torchs_kinds_of_adam_get_adams_settings(optimizer):
    settings = {"beta1": 0.1, "beta2": 0.5, "aux_beta1": 0.2, "aux_beta2": 0.6, "adam_eps": 1.0}
    learners = Trainer(Config(**CARTPOLE, **settings), optimizer=optimizer).state_dict()["shared"]["learners"]
    groups = [decode(own["optimizer"])["param_groups"][0] for own in learners.values()]
    assert [(*group["betas"], group["eps"]) for group in groups] == [(0.1, 0.5, 1), (0.2, 0.6, 1)]


def test_a_users_optimiser_tells_the_weights_apart_by_name():
    def only_heads(weights, lr):
        assert [id(weight) for _, weight in weights.named_parameters()] == list(map(id, weights))
        names = ("policy_head.bias", "extension.guess.bias")
        return torch.optim.SGD([weight for name, weight in weights.named_parameters() if name in names], lr)

    trainer = Trainer(Config(**CARTPOLE), optimizer=only_heads, extension=Curious)
    weights = dict(trainer.extension.named_parameters())
    before = {name: weight.clone() for name, weight in weights.items()}
    trainer.step()
    moved = {name for name, weight in weights.items() if not weight.equal(before[name])}
    assert moved == {"model.policy_head.bias", "guess.bias"}
