"""Acting and updating read no value from a tensor, and make no shape that depends on the data."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from ppg_mpi import Config, Trainer
from ppg_mpi.config.presets import PRESETS
from ppg_mpi.config.task_defaults import DISCRETE_ACTIONS, VECTORS
from ppg_mpi.data.collect import Collection
from ppg_mpi.errors import SharedError
from ppg_mpi.kernels import sums
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.ewma import EwmaModel
from ppg_mpi.motion.amp import AMP
from ppg_mpi.training.update import Update
from tests.lessons import TorchQuiz
from tests.tasks import CARTPOLE
from tests.training.no_waiting import Guard

pytestmark = pytest.mark.slow

SMALL = {"seed": 0, "device": "cpu", "workers": 2, "num_envs": 2, "nstep": 4, "nminibatch": 2}
SMALL |= {"hidden_sizes": (8,), "outsize": 8, "micro_batch": 4, "n_pi": 2, "aux_mbsize": 2}
# One stack with one block has every kind of layer. Presets that choose their own stacks keep them.
ONE_STACK = {"chans": (4,), "blocks": (1,)}
RUNS = {name: ONE_STACK | settings | SMALL for name, settings in PRESETS.items()}
for name, settings in RUNS.items():
    settings |= {
        epochs: min(settings.get(epochs, 1), 1) for epochs in ("n_epoch_pi", "n_epoch_vf", "n_aux_epochs")
    }
    # Episodes must reach their time limit within the test.
    if name in ("control", "memory"):
        settings["env_kwargs"] = {"max_episode_steps": 3}
    # At a spherical joint's torque limit, the last bit of an action can change the whole step.
    if name in ("mimic", "amp", "robot"):
        settings["env_kwargs"] = settings.get("env_kwargs", {}) | {"torque_limits": False}
RUNS["amp"]["extension"] = "tests.training.test_no_waiting:BriefAMP"
RUNS |= {
    "chosen for vectors": VECTORS
    | DISCRETE_ACTIONS
    | {name: VECTORS[name] for name in ("gamma", "lambda_", "horizon_growth")}  # The horizon must grow here.
    | SMALL
    | {"env_name": "CartPole-v1", "n_epoch_pi": 1, "replay_epochs": 1, "weight_decay": 0.1},
    "absent agents": CARTPOLE | {"env_name": "tests.lessons:Relay", "num_envs": 1, "recurrent": "lstm"},
    "masks and stale rollouts": CARTPOLE
    | {"env_name": "tests.envs.toys:Picky", "action_mask": True, "staleness": 1, "clip_value": 0.1},
    "torch simulator": CARTPOLE
    | {"env_name": "custom", "vec_env_fn": "tests.training.test_no_waiting:SavedQuiz"},
}


class BriefAMP(AMP):
    """Each of its phases makes two updates of two micro-batches, where AMP's own make hundreds of passes."""

    def phases(self):
        return [replace(phase, updates=2, steps=2 * SMALL["micro_batch"]) for phase in super().phases()]


class SavedQuiz(TorchQuiz):
    """On a GPU, a simulator without these two methods starts new episodes at a resume."""

    def state_dict(self):
        return {"cue": self.cue.clone()}

    def load_state_dict(self, state):
        self.cue = state["cue"]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """No C, and all of a rank's workers in one batch."""
    monkeypatch.setattr(sums, "covers", lambda vector: False)
    monkeypatch.setattr(Runtime, "on_gpu", True)
    return {"kernel": "torch"}


@contextmanager
def guarded_calls():
    """Guard each step of acting and each update, apart from the environments' own side of a step."""
    guard = Guard()
    calls = Counter()

    def within(block, method):
        def wrapper(*args, **kwargs):
            calls[method.__qualname__] += 1
            with block():
                return method(*args, **kwargs)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (Collection, "advance"), (Update, "step"), (EwmaModel, "update"):
            patch.setattr(owner, name, within(guard.watching, getattr(owner, name)))
        patch.setattr(Collection, "step_environments", within(guard.paused, Collection.step_environments))
        yield guard
    assert calls["Collection.advance"] and calls["Update.step"] and guard.operators


def waits_in(settings):
    with Trainer(Config(**settings)) as trainer:
        trainer.step()  # The first step of SOAP finds its bases, with a solver that checks its result.
        with guarded_calls() as guard:
            trainer.step()  # An auxiliary phase follows this one.
    return guard.found


@pytest.mark.parametrize("name", RUNS)
def test_nothing_waits_on_the_path_that_a_gpu_takes(name, as_on_a_gpu):
    assert waits_in(RUNS[name] | as_on_a_gpu) == []


@pytest.mark.parametrize("name", PRESETS)
def test_nothing_waits_beside_the_kernels(name):
    assert waits_in(RUNS[name]) == []


@pytest.mark.parametrize(
    ("mistake", "name"),
    [
        (lambda x: bool(x.any()), "_local_scalar_dense"),
        (lambda x: float(x.sum()), "_local_scalar_dense"),
        (lambda x: x[x > 0], "index"),
        (lambda x: x.nonzero(), "nonzero"),
        (lambda x: x.equal(x), "equal"),
        (lambda x: x.tolist(), "tolist"),
        (lambda x: x.numpy(), "numpy"),
    ],
)
@pytest.mark.parametrize("while_learning", [False, True])
def test_the_guard_notices_a_mistake(mistake, name, while_learning):
    def look(layer, inputs):
        if torch.is_grad_enabled() == while_learning:
            mistake(inputs[0].detach())

    with Trainer(Config(**CARTPOLE)) as trainer, guarded_calls() as guard:
        trainer.model.policy_head.register_forward_pre_hook(look)
        trainer.step()
    assert set(guard.found) == {name}


def test_a_gradient_that_is_not_finite_reaches_no_weight_and_stops_the_run_at_the_next_read(as_on_a_gpu):
    with Trainer(Config(**CARTPOLE | as_on_a_gpu)) as trainer:
        trainer.model.value_head.weight.register_hook(lambda gradient: gradient * torch.nan)
        with pytest.raises(SharedError, match="gradient before update 2 held NaN"):
            trainer.step()
        assert all(weight.isfinite().all() for weight in trainer.model.parameters())
