"""Small models with made-up batches, and learners for them, for tests of updates and kernels."""

from types import SimpleNamespace

import torch

from ppg_mpi.data.batch import Batch
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.build import build_model, frozen_copy
from ppg_mpi.parallel.world import World
from ppg_mpi.training.learner import Learner
from tests.kernels.encoders import noise

FRAMES = ObservationSpec("image", (9, 6, 3), "uint8")
SMALL_IMPALA = {"chans": (5,), "blocks": (1,), "outsize": 11}


def vectors(size):
    return ObservationSpec("vector", (size,), "float32")


def perturbed(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.add_(0.2 * torch.rand_like(tensor) - 0.1)
    return model


def make_model(config, spec, kind="discrete", size=3):
    """`kind` is discrete, masked, box or bounded."""
    torch.manual_seed(spec.shape[0] + size)
    bounds = {"low": (1.0,) * size, "high": tuple(range(2, 2 + size))} if kind == "bounded" else {}
    actions = ActionSpec("box" if kind in ("box", "bounded") else "discrete", (size,), **bounds)
    return perturbed(build_model(config, spec, actions))


def make_batch(model, spec, length=5, masked=False, worker=0, share_real=1.0):
    """Three sequences, as a slightly different policy might have collected them."""
    shape = 3, length
    size = model.distribution.size
    if spec.kind == "image":
        obs = noise(6 * length, spec.shape).unflatten(0, (2, *shape))[worker]
    else:
        obs = torch.randn(*shape, *spec.shape)
    batch = Batch(obs, worker=worker, action=torch.zeros(shape), real=torch.rand(shape) < share_real)
    if masked:
        batch = batch.replace(mask=(torch.rand(*shape, size) < 0.6).index_fill(2, torch.tensor(0), True))
    if model.reads_last_action:
        batch = batch.replace(state=torch.eye(size + 1)[torch.randint(size + 1, shape), :size])
    if model.change_head is not None:
        change = torch.rand(*shape, 15)
        batch = batch.replace(change=change.where(torch.rand(*shape, 1) < 0.7, -1))
    with torch.no_grad():
        policy, value, *_ = model.run(batch)
        old_policy = perturbed(frozen_copy(model)).run(batch).policy
    action = model.distribution.sample(policy, torch.randn(*shape, size))
    log_prob = model.distribution.log_prob(policy, action)
    bases = {"log_prob": log_prob, "proximal": log_prob, "value": value, "target": value, "advantage": 0}
    fields = {name: base + 0.4 * torch.randn(shape) for name, base in bases.items()}
    return batch.replace(action=action, old_policy=old_policy, **fields)


class Keeper(torch.optim.SGD):
    """An optimiser that keeps the gradients, and changes nothing."""

    def step(self):
        weights = self.param_groups[0]["params"]
        self.gradients = {weight: weight.grad.clone() for weight in weights if weight.grad is not None}


def make_runtime(config, model, spec, cores=1, extension_changes_updates=False):
    runtime = Runtime(config, World(), spec, torch.device("cpu"), cores)
    runtime.start(runtime.prepare(model), extension_changes_updates)
    return runtime


def make_learner(config, model, spec, objectives):
    setup = SimpleNamespace(config=config, seed=0)
    optimizer = Keeper(model.parameters(), 0)
    return Learner("test", objectives, optimizer, setup, make_runtime(config, model, spec), model, None)
