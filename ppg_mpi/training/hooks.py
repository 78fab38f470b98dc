"""Calling a user's Extension for one worker at a time, and checking what it returns."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ppg_mpi.config.functions import import_function
from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import OBSERVATIONS, Batch
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.data.ring import Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs.protocol import TakesOptions
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import EVERYTHING, Outputs, PhasicValueModel
from ppg_mpi.state.known import Unsavable
from ppg_mpi.state.values import encode
from ppg_mpi.training.extension import Extension, Phase
from ppg_mpi.training.extension_tensors import CHANGED_A_WEIGHT, ExtensionTensors
from ppg_mpi.training.objectives import Objective, Terms
from ppg_mpi.training.optimizers import require_a_plain_step
from ppg_mpi.training.worker_attributes import WorkerAttributes


class Hooks(Objective):
    """An extension, as the trainer sees it. Its `loss` is one more objective."""

    def __init__(
        self, setup: Setup, runtime: Runtime, model: PhasicValueModel, workers: list[Worker]
    ) -> None:
        self._seed = setup.seed
        self._model = model
        self._runtime = runtime
        self._has_other_workers = setup.workers > 1
        # Whether all that a method has returned was finite, by the method and the words that name the result.
        self._finite: dict[tuple[str, str], Tensor] = {}
        seed_globals(setup.seed, Purpose.EXTENSION)
        model.channel_sizes = dict(workers[0].channel_sizes)
        extension = self.extension = _make(setup, model).to(runtime.device).eval()
        self.with_model = nn.ModuleDict({"model": model, "extension": extension})
        self.needs = EVERYTHING if self._overrides("loss") else frozenset()
        self.whole_trajectories = extension.whole_trajectories
        # Without these two, the built-in phases go on as if there were no extension, fused kernel and all.
        self.changes_updates = self._overrides("loss") or self._overrides("augment")
        self.tensors = ExtensionTensors(self.with_model, setup.workers)
        self.phases = self._checked_phases()
        if setup.config.objective == "none" and not (self._overrides("loss") or self.phases):
            raise self._error(
                "loss", "or phases must be there under objective=none, or nothing would learn", InputError
            )
        held = {id(weight) for phase in self.phases for weight in _weights(phase)}
        self.main_weights = {  # those that the built-in phases train
            name: weight
            for name, weight in self.with_model.named_parameters()
            if name.startswith("model.") or id(weight) not in held
        }
        constants = [*self.phases, *(phase.optimizer for phase in self.phases), *self.with_model.buffers()]
        indices = [worker.index for worker in workers]
        self.attributes = WorkerAttributes(self.with_model, indices, setup.workers, constants, runtime.device)
        # A phase's loss may be a method of an attribute, and then it is that of each worker's copy.
        self._attribute_names = {id(value): name for name, value in vars(extension).items()}
        for worker in workers:
            self._connect(worker)

    def _checked_phases(self) -> list[Phase]:
        phases, own = self.extension.phases(), set(map(id, self.with_model.parameters()))
        if not isinstance(phases, list | tuple) or not all(isinstance(phase, Phase) for phase in phases):
            raise self._error(
                "phases", f"must return a list of ppg_mpi.Phase, not {phases!r:.60}", InputError
            )
        if len({phase.name for phase in phases}) < len(phases):
            raise self._error("phases", "gives two phases one name. Rename one", InputError)
        for phase in phases:
            require_a_plain_step(phase.optimizer, f"The optimizer of the Phase {phase.name}")
            if not own.issuperset(map(id, _weights(phase))):
                problem = f"gives {phase.name} weights that the extension lacks. Make them its attributes"
                raise self._error("phases", problem, InputError)
        return list(phases)

    def _connect(self, worker: Worker) -> None:
        """Have the worker record the extension's `info_keys`, and ask it for each episode's options."""
        keys = self.extension.info_keys
        if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
            raise self._error("info_keys", f'must be names, such as ("level",), not {keys!r:.60}', InputError)
        worker.info_keys = tuple(keys)
        if not self._overrides("episode_options"):
            return
        if not isinstance(worker.envs, TakesOptions):
            problem = "needs Procgen or single Gymnasium environments, and this task resets by itself"
            raise self._error("episode_options", problem, InputError)
        seed_globals(self._seed, Purpose.FIRST_EPISODES, worker.index)
        worker.restarts.choose_episodes(partial(self._episode_options, worker.index))

    def _episode_options(self, worker: int) -> dict[str, Any] | None:
        with self._as_worker(worker, "episode_options"), torch.no_grad():
            options = self.extension.episode_options()
        try:
            if options is None or isinstance(options, dict):
                encode(options)  # A resume needs them again.
                return options
        except Unsavable:
            pass
        raise self._error(
            "episode_options", f"must return None, or a dict of numbers, text and arrays, not {options!r:.60}"
        )

    @contextmanager
    def _as_worker(self, worker: int, method: str) -> Iterator[None]:
        rates = self._rates()
        with self.tensors.guarding_weights(method), self.attributes.of(worker):
            yield
        if self._has_other_workers and self._rates() != rates:
            raise self._error(method, CHANGED_A_WEIGHT)

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for phase in self.phases for group in phase.optimizer.param_groups]

    def write_rewards(self, ring: Ring, workers: Iterable[int]) -> None:
        """Add the extension's rewards to the rollout that has just been collected. Collective."""
        if not self._overrides("reward"):
            return
        number = ring.collected
        buffers = []
        with self._runtime.world.sharing_errors(), torch.no_grad():
            self.tensors.require_unchanged_buffers()
            for worker in workers:
                # A copy, since the extension may keep it, and the ring is overwritten.
                rollout = ring.batch_of(number, worker).replace(extension_reward=None).map(Tensor.clone)
                seed_globals(self._seed, Purpose.REWARD, worker, number)
                with self._as_worker(worker, "reward"):
                    reward = self.extension.reward(self._for_user(rollout))
                reward = self._checked("reward", reward, rollout.reward.shape)
                self.require_finite()
                ring.write("extension_reward", number, ring.rows(worker), reward.detach().float())
                buffers.append(self.tensors.take_buffers())
        self.with_model.zero_grad()  # In case it has called backward().
        self.tensors.agree_on_mean(buffers, self._runtime.world)

    def require_finite(self) -> None:
        """Raise if a method has returned NaN or infinity since the last call. This waits for the device."""
        self.tensors.require_kept_weights()
        flags, self._finite = self._finite, {}
        for (method, which), is_finite in flags.items():
            if not is_finite:
                problem = f"returned NaN or infinity{which}. Check it for division by 0 and overflow"
                raise self._error(method, problem)

    def augment(self, batch: Batch) -> Batch:
        if not self._overrides("augment"):
            return batch
        with self._as_worker(batch.worker, "augment"):
            return self._augment(batch)

    def _augment(self, batch: Batch) -> Batch:
        # A copy, so that the losses still get the true observations if it works in place.
        obs, named = batch.obs.flatten(0, 1).clone(), self._model.named
        if named:
            given = named.unpack(obs)
            result = self.extension.augment(dict(given))
            if not isinstance(result, Mapping):
                raise self._error(
                    "augment", f"must return a dict, as it was given, not a {type(result).__name__}"
                )
            changed = named.pack(
                {name: self._augmented(result.get(name), given[name], f" for {name!r}") for name in given}
            )
        else:
            changed = self._augmented(self.extension.augment(obs), obs)
        return batch.replace(obs=changed.unflatten(0, batch.obs.shape[:2]))

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        return self.terms(self.extension.loss, "Extra/", batch, outputs)

    def terms(
        self, loss: Callable[..., Any], prefix: str, batch: Batch, outputs: Outputs | None = None
    ) -> Terms:
        """Call the extension's `loss`, or without `outputs` a Phase's, and check what it returns."""
        zero = torch.zeros((), device=self._runtime.device)
        if not batch.all_real:
            # A user's plain mean cannot be weighted afterwards, so here the shape does depend on the data.
            real = batch.real.flatten().nonzero()[:, 0]
            if not len(real):
                return Terms(zero, {})
            # A user's loss may run a recurrent model again, which needs the sequences.
            is_whole = batch.state is not None or (outputs is not None and self.whole_trajectories)
            if len(real) < batch.steps and not is_whole:
                batch = batch.as_steps().rows(real)
                outputs = outputs and _at_steps(outputs, real)
        unnamed = f"phases()'s {batch.phase} loss"
        method = "loss" if outputs else getattr(loss, "__name__", unnamed).replace("<lambda>", unnamed)
        with self._as_worker(batch.worker, method):
            if name := self._attribute_names.get(id(getattr(loss, "__self__", loss))):
                own = getattr(self.extension, name)
                loss = getattr(own, loss.__name__) if hasattr(loss, "__self__") else own
            terms = loss(self._model, self._for_user(batch), *([outputs] if outputs else []))
        if not isinstance(terms, Mapping) or not all(isinstance(n, str) and n.isprintable() for n in terms):
            raise self._error(method, f'must return a dict such as {{"name": tensor}}, not {terms!r:.60}')
        logged = {}
        for name, term in terms.items():
            term = zero + term if isinstance(term, numbers.Real) else term
            logged[prefix + name] = self._checked(method, term, torch.Size(), f" for {name!r}").to(zero)
        return Terms(sum(logged.values(), zero), logged)

    def _for_user(self, batch: Batch) -> Batch:
        """As the manual describes it: `real` is None if all steps are, and named observations are dicts."""
        if batch.all_real or batch.real.all():
            batch = batch.replace(real=None)
        if not (named := self._model.named):
            return batch
        return batch.replace(
            **{name: named.unpack(one) for name, one in batch.tensors().items() if name in OBSERVATIONS}
        )

    def _augmented(self, result: Any, given: Tensor, which: str = "") -> Tensor:
        if self._checked("augment", result, given.shape, which).dtype != given.dtype:
            raise self._error(
                "augment", f"must return {given.dtype}{which}, as it was given, not {result.dtype}"
            )
        return result

    def _checked(self, method: str, result: Any, shape: torch.Size, which: str = "") -> Tensor:
        if not isinstance(result, Tensor) or result.shape != shape:
            wanted = f"a tensor of shape {tuple(shape)}" if shape else "a scalar, such as a mean,"
            got = (
                f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            )
            raise self._error(method, f"must return {wanted}{which}, not {got}")
        if result.is_floating_point():
            is_finite = result.detach().isfinite().all()
            self._finite[method, which] = is_finite & self._finite.get((method, which), True)
        return result

    def _error(self, method: str, problem: str, kind: type[Exception] = SharedError) -> Exception:
        return kind(f"{type(self.extension).__name__}.{method} {problem}.")

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self.extension, method), "__func__", None) is not getattr(Extension, method)


def _at_steps(outputs: Outputs, steps: Tensor) -> Outputs:
    """Those steps of each output, as sequences of one."""
    by_step = {name: one for name, one in outputs._asdict().items() if one is not None and name != "state"}
    return Outputs(**{name: one.flatten(0, 1)[steps].unsqueeze(1) for name, one in by_step.items()})


def _weights(phase: Phase) -> list[Tensor]:
    return [weight for group in phase.optimizer.param_groups for weight in group["params"]]


def _make(setup: Setup, model: PhasicValueModel) -> Extension:
    name = str(setup.config.extension)
    function = setup.functions.get("extension") or import_function("extension", name)
    if isinstance(function, Extension):
        raise InputError(f"Pass the class {type(function).__name__} as extension, not an object of it.")
    contract = f"The extension {name} must take the model and return a ppg_mpi.Extension"
    try:
        extension = function(model)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{contract}: {error!r}") from error
    if not isinstance(extension, Extension):
        raise InputError(f"{contract}, not a {type(extension).__name__}.")
    return extension
