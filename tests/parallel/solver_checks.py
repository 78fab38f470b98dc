"""Checks of MPISolver that every rank of a job runs, each against plain torch in the same process.

test_solver.py starts them, and sets SOLVER_DEVICE.
"""

import copy
import io
import os
import socket

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.kernels import sums
from ppg_mpi.parallel import adam_step
from ppg_mpi.parallel.exchange import SHARD
from ppg_mpi.parallel.launcher import start_mpi
from ppg_mpi.parallel.resources import pick_device
from ppg_mpi.parallel.shared_vector import SharedVector
from ppg_mpi.parallel.solver import DesyncError, MPISolver, NonFiniteGradientError
from ppg_mpi.parallel.world import Stopped, World
from ppg_mpi.training import adam
from ppg_mpi.training.soap import Soap

torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
MPI = start_mpi()
WORLD = World(timeout=60)
RANK, SIZE, LAST = WORLD.rank, WORLD.size, WORLD.size - 1
DEVICE = pick_device(os.environ.get("SOLVER_DEVICE", "cpu"), WORLD)
GPU_EACH = DEVICE.type == "cuda" and torch.cuda.device_count() >= SIZE
BACKENDS = ["mpi", "gloo", "nccl"] if GPU_EACH else ["mpi", "gloo"]
OPTIMIZERS = {
    "adam": lambda weights: torch.optim.Adam(weights, lr=0.01),
    "momentum": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, weight_decay=0.1),
    "sgd": lambda weights: torch.optim.SGD(weights, lr=1.0),
}
several_ranks = pytest.mark.skipif(SIZE == 1, reason="needs two ranks")


@several_ranks
def test_different_step_sizes_are_refused_before_any_weight_moves():
    model = mlp()
    solver = MPISolver(model, torch.optim.SGD(model.parameters(), lr=0.1))
    solver.optimizer.param_groups[0]["lr"] *= 1 + (RANK == LAST)
    model(torch.ones(1, 5, device=DEVICE)).sum().backward()
    with pytest.raises(DesyncError, match=r"different step sizes, by rank: \[\[0.1\].*\[0.2\]\]"):
        solver.step()
    assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)


def mlp(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)).to(DEVICE, dtype)


def solver_for(model, optimizer="momentum", comm=WORLD, **options):
    return MPISolver(model, OPTIMIZERS[optimizer](model.parameters()), comm, **options)


def batch(*shape, seed=1, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def backward(model, inputs):
    (model(inputs) - 1).square().mean().backward()


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def assert_trains_like_one_process(model, inputs, sizes, optimizer="momentum", tolerance=1e-5, **options):
    """Deal parts of these sizes out to the ranks, and compare with the whole batch."""
    plain = copy.deepcopy(model)
    plain_optimizer = OPTIMIZERS[optimizer](plain.parameters())
    solver = solver_for(model, optimizer, **options)
    for _ in range(3):
        for part in inputs.split(sizes)[RANK::SIZE]:
            backward(model, part)
            solver.accumulate(len(part))
        solver.step()
        backward(plain, inputs)
        plain_optimizer.step()
        plain.zero_grad()
        assert_close(model.state_dict(), plain.state_dict(), rtol=tolerance, atol=tolerance)
    assert all(weight.grad is None for weight in model.parameters())
    assert solver.iter == 3
    assert solver.check_synced()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("optimizer", ["adam", "momentum"])
@pytest.mark.parametrize("sizes", [[1, 7, 2, 0, 6], [16], [0, 16]])
def test_uneven_and_empty_parts(backend, optimizer, sizes):
    assert_trains_like_one_process(mlp(), batch(16, 5), sizes, optimizer, backend=backend)
    assert not dist.is_initialized()


def test_float64():
    model, inputs = mlp(dtype=torch.float64), batch(9, 5, dtype=torch.float64)
    assert_trains_like_one_process(model, inputs, [2, 3, 4], tolerance=1e-13)


def test_mixed_dtypes():
    dtypes = (torch.bfloat16, torch.float32, torch.float64)
    model = nn.ParameterList(torch.zeros(2, dtype=dtype) for dtype in dtypes).to(DEVICE)
    solver_for(model, "sgd").update([torch.full_like(weight, RANK) for weight in model])
    assert [weight.tolist() for weight in model] == [[-LAST / 2] * 2] * 3


def test_a_huge_gradient_is_still_finite():
    model = nn.ParameterList([torch.zeros(8)]).to(DEVICE)
    solver_for(model, "sgd").update_flatgrad(torch.full((8,), 2.0**127))
    assert model[0].tolist() == [-(2.0**127)] * 8


def test_a_wholly_frozen_model_stays_put():
    solver = solver_for(mlp().requires_grad_(False))
    solver.update()
    assert torch.equal(weights(solver.model), weights(mlp()))


def test_frozen_and_tied_weights():
    model = mlp()
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    assert_trains_like_one_process(model, batch(9, 5), [2, 3, 4])


def test_channels_last():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 3).to(DEVICE, memory_format=torch.channels_last)
    assert_trains_like_one_process(model, batch(9, 3, 5, 5), [2, 3, 4])


def test_sparse_gradients():
    torch.manual_seed(0)
    model = nn.Embedding(7, 3, sparse=True).to(DEVICE)
    assert_trains_like_one_process(model, torch.tensor([1, 1, 5, 2], device=DEVICE), [1, 3], "sgd")


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    parts=st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 2)), min_size=1, max_size=7),
    backend=st.sampled_from(BACKENDS),
    width=st.integers(1, 500),
)
@example(parts=[(3, rank) for rank in range(SIZE)], backend="mpi", width=SIZE * SHARD + 7)  # One part each.
@example(parts=[(3, 0), (5, 0), (7, 1)], backend="mpi", width=SIZE * SHARD + 7)
def test_the_bits_do_not_depend_on_who_has_which_part(parts, backend, width):
    model = nn.Linear(width, 1, bias=False).to(DEVICE)
    solver, seen = solver_for(model, backend=backend), []
    solver.optimizer.register_step_pre_hook(lambda *_: seen.append(model.weight.grad.clone()))
    total = 0
    for index, (count, owner) in enumerate(parts):
        grad = batch(1, width, seed=index)
        total += count * grad.double()
        if owner % SIZE == RANK:
            model.weight.grad = grad
            solver.accumulate(count)
    solver.step()
    assert torch.equal(seen[0].cpu(), (total.cpu() / sum(count for count, _ in parts)).float())


@several_ranks
@pytest.mark.parametrize(
    "obstacle", [None, "no memory to share", "another container", "no library", "staged"]
)
def test_every_way_between_ranks_gives_the_same_bits(obstacle, monkeypatch):
    def refuse(*_):
        raise OSError

    if obstacle == "no memory to share" and RANK == LAST:
        monkeypatch.setattr(os, "memfd_create", refuse)
    if obstacle == "no library" and RANK == LAST:
        monkeypatch.setattr(sums, "covers", lambda _: False)
    model = nn.Linear(SIZE * SHARD + 7, 1, bias=False).to(DEVICE)
    solver, seen = solver_for(model), []
    solver.optimizer.register_step_pre_hook(lambda *_: seen.append(model.weight.grad.cpu().clone()))
    gradient = solver._gradient
    if obstacle == "another container" and RANK == LAST:
        memory = gradient._shared._memory
        memory._address = (f"/proc/{os.getpid()}/fd/0", *memory._address[1:])
    if obstacle == "staged":  # As on a GPU, the vector that travels is not the one that is filled.
        gradient._is_staged, gradient._shared = True, SharedVector(gradient._flat.cpu().clone(), WORLD)
    for counts in [4] * SIZE, range(1, SIZE + 1):
        grads = [batch(*model.weight.shape, seed=rank + sum(counts)) for rank in range(SIZE)]
        model.weight.grad = grads[RANK]
        solver.accumulate(counts[RANK])
        solver.step()
        total = sum(count * grad.cpu().double() for count, grad in zip(counts, grads, strict=True))
        assert torch.equal(seen[-1], (total / sum(counts)).float())
    assert gradient._shared.is_connected == (obstacle in (None, "staged"))


def world_on(hosts, monkeypatch):
    """A World in which each rank believes itself on the host of its letter."""
    monkeypatch.setattr(socket, "gethostname", lambda: hosts[RANK])
    return World(timeout=60)


@several_ranks
@pytest.mark.parametrize("hosts", ["aaaa", "abcd", "abab", "abbb"])
@pytest.mark.parametrize("width", [1, 2501])
def test_any_grouping_into_hosts_gives_the_same_bits(hosts, width, monkeypatch):
    world = world_on(hosts, monkeypatch)
    model = nn.Linear(width, 1, bias=False).to(DEVICE)
    solver, seen = solver_for(model, comm=world), []
    solver.optimizer.register_step_pre_hook(lambda *_: seen.append(model.weight.grad.cpu().clone()))
    for owners in range(SIZE), [0, 0, 1], [LAST], [1, 1, LAST, 0]:
        grads = [batch(1, width, seed=len(seen) + index) for index in range(len(owners))]
        for index in [index for index, owner in enumerate(owners) if owner == RANK]:
            model.weight.grad = grads[index]
            solver.accumulate(3 + index)
        solver.step()
        total = sum((3 + index) * grad.cpu().double() for index, grad in enumerate(grads))
        assert torch.equal(seen[-1], (total / sum(range(3, 3 + len(grads)))).float())
    world.close()


@pytest.mark.skipif(SIZE < 3 or DEVICE.type != "cpu", reason="needs a host with two ranks, and another")
def test_a_host_sends_one_gradient_whatever_its_ranks(monkeypatch):
    world, sent, send = world_on("abab", monkeypatch), [], World.send_pieces

    def counting(world, array, to, *more):
        sent.extend(
            array.itemsize * length for rank, (_, length) in to.items() if rank not in world.local_ranks
        )
        send(world, array, to, *more)

    monkeypatch.setattr(World, "send_pieces", counting)
    solver_for(nn.Linear(1000, 6, bias=False), comm=world).update()
    assert sum(world.allgather(sum(sent))) == 2 * 6 * 6000  # Half of a float64 sum, and half of the mean.
    world.close()


@several_ranks
@pytest.mark.skipif(DEVICE.type != "cpu", reason="steps are shared on CPUs")
@pytest.mark.parametrize(
    ("kind", "hosts"),
    [("soap", "aaaa"), ("soap", "abab"), ("own", "aaaa"), ("momentum", "abbb")],
)
def test_a_shared_step_gives_the_weights_and_state_of_one_process(kind, hosts, monkeypatch):
    monkeypatch.setattr(adam_step, "FEWEST_SHARED", 0)
    world = world_on(hosts, monkeypatch)

    def optimizer_for(model):
        own = {"soap": Soap, "own": adam.Adam}.get(kind)
        return (
            own(dict(model.named_parameters()), 0.01, (0.9, 0.99), 1e-8)
            if own
            else OPTIMIZERS[kind](model.parameters())
        )

    def saved(optimizer):
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    model, plain = mlp(), mlp()
    solver = MPISolver(model, optimizer_for(model), world, share_step=kind in OPTIMIZERS)
    alone = optimizer_for(plain)
    for step in range(24):
        for each in model, plain:  # The first layer joins late, and then the second sits a step out.
            backward(each[2] if step < 3 else each[0] if step == 5 else each, batch(8, 5, seed=step))
        solver.step()
        alone.step()
        plain.zero_grad()
        if step == 12 or (step == 16 and RANK == 0):
            solver.optimizer.load_state_dict(saved(solver.optimizer))
        if step in (16, 19):
            solver.sync()
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    ours, expected = (state.get("state", state) for state in map(saved, (solver.optimizer, alone)))
    assert_close(ours, expected, rtol=0, atol=0)
    if len(world.hosts) < SIZE:
        assert sum(world.allgather(len(solver._shared._own))) == 4 * len(world.hosts)
    world.close()


@several_ranks
@pytest.mark.skipif(DEVICE.type != "cpu", reason="steps are shared on CPUs")
@pytest.mark.parametrize(
    ("hosts", "max_norm"), [("aaaa", None), ("aaaa", 0.1), ("abab", None), ("abbb", None)]
)
def test_adam_shared_in_c_gives_the_weights_and_state_of_one_process(hosts, max_norm, monkeypatch):
    monkeypatch.setattr(adam_step, "FEWEST_SHARED", 100)
    world = world_on(hosts, monkeypatch)

    def train(comm, own_parts):
        torch.manual_seed(0)
        # The ranks' shares end inside the tensors, and not where their pieces do.
        model = nn.ParameterList(torch.randn(size) for size in (3001, 7, 2500))
        optimizer = torch.optim.Adam(model, 0.01)
        solver = MPISolver(model, optimizer, comm, max_grad_norm=max_norm, share_step=True)
        for step in range(12):
            for part in own_parts:  # The first weight joins late, and then the last sits a step out.
                torch.manual_seed(100 * step + part)
                for weight in model[1:] if step < 2 else model[:2] if step == 4 else model:
                    weight.grad = torch.randn_like(weight) if weight.requires_grad else None
                solver.accumulate(1 + part)
            solver.step()
            if step == 5:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            if step == 6:
                solver.sync()
            if step == 10:
                del optimizer.state[model[1]]
            if step == 8:  # What is left is too small to be worth sharing.
                model[0].requires_grad_(False), model[2].requires_grad_(False)
                optimizer.add_param_group({"params": [model.append(torch.ones(2))[3]]})
            if step == 9:
                model.requires_grad_()
            if step == 10:
                optimizer.state[model[0]]["exp_avg"] = torch.ones(3001)
        return model.state_dict(), optimizer.state_dict()["state"], solver._adam._state.slots

    *shared, slots = train(world, range(RANK, SIZE + 1, SIZE))
    assert_close(shared, train(MPI.COMM_SELF, range(SIZE + 1))[:2], rtol=0, atol=0)
    assert len(slots) == 4 * (len(world.hosts) < SIZE)
    world.close()


def test_a_weight_used_on_one_rank_moves_and_one_used_nowhere_does_not():
    model = nn.ParameterList(torch.ones(3) for _ in range(3)).to(DEVICE)
    solver = solver_for(model)
    (model[0].sum() + (model[1].sum() if RANK == LAST else 0)).backward()
    solver.step()
    assert_close(model[0], torch.full_like(model[0], 1 - 0.1 * (1 + 0.1)))
    assert_close(model[1], torch.full_like(model[1], 1 - 0.1 * (1 / SIZE + 0.1)))
    before = weights(model)
    solver.step()  # With no part anywhere, neither momentum nor decay may act.
    assert torch.equal(weights(model), before)
    assert model[2].tolist() == [1, 1, 1]
    assert model[2] not in solver.optimizer.state


def test_a_rank_with_no_gradient_does_not_count_in_step():
    model = nn.ParameterList([torch.zeros(2)]).to(DEVICE)
    solver = solver_for(model, "sgd")
    if RANK == LAST:
        model[0].sum().backward()
    solver.step()
    assert model[0].tolist() == [-1, -1]


def test_a_weight_unfrozen_later_is_averaged():
    model = nn.ParameterList([torch.zeros(2), torch.zeros(2)]).to(DEVICE)
    model[1].requires_grad_(False)
    solver = solver_for(model, "sgd")
    model[1].requires_grad_(True)
    (model[1].sum() * RANK).backward()
    solver.step()
    assert model[1].tolist() == [-LAST / 2] * 2


def test_solvers_on_parts_of_one_model_leave_each_others_gradients():
    model, plain = mlp(), mlp()
    solvers = [MPISolver(model, OPTIMIZERS["sgd"](model[i].parameters()), WORLD) for i in (0, 2)]
    for each in (model, plain):
        backward(each, batch(4, 5))
    for solver in solvers:
        solver.step()
    OPTIMIZERS["sgd"](plain.parameters()).step()
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("form", ["tensor", "array", "float64", "list"])
def test_deepmimics_forms(form):
    model = mlp()
    solver, before, unit = solver_for(model, "sgd"), weights(model), batch(60)
    flat = unit * (RANK + 1)
    if form == "list":
        pieces = zip(flat.split([25, 5, 25, 5]), model.parameters(), strict=True)
        solver.update([piece.view_as(weight) for piece, weight in pieces], grad_scale=0.5)
    else:
        array = flat.cpu().numpy()
        forms = {"tensor": flat, "array": array, "float64": array.astype(np.float64)}
        solver.update_flatgrad(forms[form], grad_scale=0.5)
    assert_close(weights(model), before - 0.5 * unit * (SIZE + 1) / 2)
    assert torch.equal(flat, unit * (RANK + 1))
    assert (solver.iter, solver.get_stepsize()) == (1, 1.0)


def test_update_without_gradients_sends_zeros_and_counts():
    model = mlp()
    solver, before = solver_for(model, "sgd"), weights(model)
    solver.update([torch.ones_like(weight) for weight in model.parameters()] if RANK == 0 else None)
    assert_close(weights(model), before - 1 / SIZE)


def test_sync_copies_weights_buffers_optimizer_state_and_iter():
    def trained(seed):
        model = nn.Sequential(mlp(seed), nn.BatchNorm1d(5)).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * (seed + 1))
        backward(model, batch(8, 5, seed=seed))
        optimizer.step()
        return model, optimizer

    (model, optimizer), (first_model, first_optimizer) = trained(RANK), trained(0)
    solver = MPISolver(model, optimizer, WORLD)
    assert_close(model.state_dict(), first_model.state_dict())
    assert_close(optimizer.state_dict()["state"], first_optimizer.state_dict()["state"])
    assert solver.get_stepsize() == 0.01
    solver.iter = 7 + RANK
    model[1].running_mean.fill_(RANK)
    assert solver.check_synced()  # Batch statistics differ between ranks by nature.
    solver.sync()
    assert (solver.iter, model[1].running_mean.tolist()) == (7, [0] * 5)


@several_ranks
@pytest.mark.parametrize("odd", [0, LAST])
def test_the_periodic_check_catches_one_flipped_bit(odd):
    model = mlp()
    solver = solver_for(model, check_sync_iters=3)
    solver.step()
    if odd == RANK:
        model[2].weight.data.view(torch.int32)[4, 4] ^= 1
    solver.step()
    solver.step()
    assert not solver.check_synced()
    named = odd if SIZE > 2 else 1  # Two ranks make no majority.
    with pytest.raises(DesyncError, match=rf"update 3: the weights of rank {named} differ .* in 2\.weight"):
        solver.step()
    solver.sync()
    solver.step()
    assert solver.iter == 4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("value", "more_parts"), [(float("nan"), 0), (float("-inf"), 1)])
def test_a_non_finite_gradient_changes_nothing(backend, value, more_parts):
    model = mlp()
    solver, before = solver_for(model, "adam", backend=backend), weights(model)
    backward(model, batch(4, 5))
    if RANK == LAST:
        model[2].bias.grad[3] = value
    for _ in range(1 + more_parts):
        solver.accumulate(4)
    with pytest.raises(NonFiniteGradientError, match=rf"on rank {LAST}, first in 2\.bias"):
        solver.step()
    assert torch.equal(weights(model), before)
    assert (solver.iter, len(solver.optimizer.state)) == (0, 0)
    backward(model, batch(4, 5))
    solver.step()
    assert weights(model).isfinite().all()
    assert not torch.equal(weights(model), before)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stop_falls_before_a_step_or_after_it(backend):
    model = mlp()
    solver, before = solver_for(model, "adam", backend=backend), None
    with pytest.raises(Stopped), WORLD.stoppable():
        if RANK == LAST:
            solver.optimizer.register_step_pre_hook(lambda *_: WORLD.request_stop())
        for _ in range(2):
            before = weights(model)
            backward(model, batch(4, 5))
            solver.step()
    assert solver.iter == 1
    assert torch.equal(weights(model), before)
    assert solver.check_synced()


def test_sub_communicators_train_apart():
    comm = MPI.COMM_WORLD.Split(RANK % 2)
    for backend in ("mpi", "gloo"):
        model = nn.ParameterList([torch.zeros(1)]).to(DEVICE)
        solver_for(model, "sgd", comm, backend=backend).update_flatgrad([float(RANK)])
        assert model[0].item() == -np.mean(range(RANK % 2, SIZE, 2))
    comm.Free()


def test_the_users_default_process_group_is_left_alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert_trains_like_one_process(mlp(), batch(9, 5), [2, 3, 4], comm=None, backend="gloo")
    assert dist.get_world_size() == 1
    dist.destroy_process_group()


@several_ranks
def test_ranks_that_differ_are_refused():
    odd = RANK == LAST
    with pytest.raises(InputError, match=rf"shape \(3, 2\).* rank {LAST} has weight of shape \(2, 3\)"):
        solver_for(nn.Linear(3, 2) if odd else nn.Linear(2, 3))
    with pytest.raises(InputError, match="check_sync_iters=5"):
        solver_for(mlp(), check_sync_iters=5 if odd else 6)
    solver = solver_for(mlp())
    solver.model[0].requires_grad_(not odd)
    with pytest.raises(SharedError, match="different numbers of weights"):
        solver.step()


def test_bad_arguments():
    model = mlp()
    with pytest.raises(ValueError, match="Did you mean gloo"):
        solver_for(model, backend="glo")
    with pytest.raises(ValueError, match="check_sync_iters"):
        solver_for(model, check_sync_iters=-1)
    with pytest.raises(ValueError, match="weights that the model lacks"):
        MPISolver(model[0], OPTIMIZERS["sgd"](model.parameters()), WORLD)
    with pytest.raises(InputError, match="share_step takes torch's Adam"):
        MPISolver(model, torch.optim.Adagrad(model.parameters()), WORLD, share_step=True)
    with pytest.raises(InputError, match="a GPU for each rank"):
        solver_for(mlp().cpu() if GPU_EACH else model, backend="nccl")
    solver = solver_for(model)
    for count in (-1, float("nan")):
        with pytest.raises(ValueError, match="count"):
            solver.accumulate(count)
    with pytest.raises(ValueError, match=r"\(60,\)"):
        solver.update_flatgrad(np.zeros(59))
    with pytest.raises(ValueError, match="4 tensors"):
        solver.update([None])
    with pytest.raises(ValueError, match=r"0\.bias"):
        solver.update([None, np.zeros(1), None, None])
    solver.accumulate(1)
    backward(model, batch(4, 5))
    with pytest.raises(ValueError, match="after the last accumulate"):
        solver.step()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="counts host memory")
@pytest.mark.parametrize("backend", ["mpi", "gloo"])
def test_a_step_allocates_nothing_model_sized(backend):
    model = nn.Linear(300, 300, bias=False)
    solver, grad = solver_for(model, "sgd", backend=backend), batch(300, 300)

    def step():
        for count in (2, 3):
            model.weight.grad = grad
            solver.accumulate(count)
        solver.step()
        solver.update_flatgrad(grad.view(-1), 0.5)

    step()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
        torch.empty(1000)  # Shows that the profiler sees allocations.
    assert max(event.cpu_memory_usage for event in profile.function_events) == 4000
