"""Calling a user's extensions for one worker at a time, and checking what they return."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import OBSERVATIONS, Batch
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.data.ring import Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs.protocol import TakesOptions
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import EVERYTHING, Outputs, PhasicValueModel, required
from ppg_mpi.models.users_modules import require_registered_weights, to_eval_mode
from ppg_mpi.state.known import Unsavable
from ppg_mpi.state.values import encode
from ppg_mpi.training.extension import Extension, Phase
from ppg_mpi.training.extension_list import recipes_of
from ppg_mpi.training.extension_tensors import CHANGED_A_WEIGHT, ExtensionTensors
from ppg_mpi.training.info_keys import InfoKeys
from ppg_mpi.training.objectives import Objective, Terms
from ppg_mpi.training.optimizers import require_a_plain_step
from ppg_mpi.training.training_mode import training
from ppg_mpi.training.worker_attributes import WorkerAttributes


class Hooks(Objective):
    """Makes a run's extensions and calls their methods. Their `loss` counts as one more objective."""

    def __init__(
        self, setup: Setup, runtime: Runtime, model: PhasicValueModel, workers: list[Worker]
    ) -> None:
        config = setup.config
        self._seed = setup.seed
        self._model = model
        self._runtime = runtime
        self._has_other_workers = setup.workers > 1
        # `_finite` says whether all results of an extension's method have been finite. Its keys are the
        # method's name and the words that identify the result in an error message.
        self._finite: dict[tuple[str, str], Tensor] = {}
        recipes = recipes_of(config, setup.functions.get("extension"))
        seed_globals(setup.seed, Purpose.EXTENSION)
        model.channel_sizes = dict(workers[0].channel_sizes)
        self.extensions = [recipe.make(model) for recipe in recipes]
        self.extension: Any = self.extensions[0] if len(recipes) == 1 else nn.ModuleList(self.extensions)
        self.with_model = nn.ModuleDict({"model": model, "extension": self.extension})
        if config.train_mode:
            require_registered_weights(self.extension, self.with_model)
        trained = to_eval_mode(self.extension.to(runtime.device))
        self.training_modules = list(dict.fromkeys([*model.training_modules, *trained]))
        if not config.train_mode:
            self.training_modules = []
        self.needs = EVERYTHING if self._overriding("loss") else frozenset()
        self.whole_trajectories = any(one.whole_trajectories for one in self.extensions)
        # If no extension overrides `loss` or `augment`, the built-in updates run as they would without
        # extensions, and can use the fused kernels.
        self.changes_updates = bool(self._overriding("loss") or self._overriding("augment"))
        self.tensors = ExtensionTensors(self.with_model, setup.workers)
        # `_owners` maps each Phase's name to the extension that it belongs to.
        self._owners: dict[str, Extension] = {}
        self.phases = [phase for one in self.extensions for phase in self._checked_phases(one)]
        if config.objective == "none" and not (self._overriding("loss") or self.phases):
            raise InputError(
                f"{_name(self.extensions[-1], 'loss')} or phases must be defined under objective=none, or "
                "nothing would learn."
            )
        held = {id(weight) for phase in self.phases for weight in _weights(phase)}
        self.main_weights = {  # `main_weights` are the weights that the built-in phases train.
            name: weight
            for name, weight in self.with_model.named_parameters()
            if name.startswith("model.") or id(weight) not in held
        }
        constants = [*self.phases, *(phase.optimizer for phase in self.phases), *self.with_model.buffers()]
        indices = [worker.index for worker in workers]
        self.attributes = WorkerAttributes(self.with_model, indices, setup.workers, constants, runtime.device)
        # A Phase's loss may be a method of an extension's attribute. Each worker has its own copy of that
        # attribute, so `_attribute_names` keeps the name by which to look it up.
        self._attribute_names = {
            one: {id(value): name for name, value in vars(one).items()} for one in self.extensions
        }
        self.info_keys = InfoKeys(self.extensions, workers, runtime.device)
        for worker in workers:
            self._connect(worker)

    def _checked_phases(self, extension: Extension) -> list[Phase]:
        phases = extension.phases()
        method = _name(extension, "phases")
        own = set(map(id, self.with_model.parameters()))
        if not isinstance(phases, list | tuple) or not all(isinstance(phase, Phase) for phase in phases):
            raise InputError(f"{method} must return a list of ppg_mpi.Phase, not {phases!r:.60}.")
        for phase in phases:
            if phase.name in self._owners:
                raise InputError(f"{method} gives two phases one name, {phase.name}. Rename one.")
            self._owners[phase.name] = extension
            require_a_plain_step(phase.optimizer, f"The optimizer of the Phase {phase.name}")
            if not own.issuperset(map(id, _weights(phase))):
                raise InputError(
                    f"{method} gives {phase.name} weights that the extension lacks. Make all weights of the "
                    "Phase's optimizer attributes of the extension."
                )
        return list(phases)

    def _connect(self, worker: Worker) -> None:
        """Make the worker's environments ask the extensions for each episode's options."""
        if not (choosers := self._overriding("episode_options")):
            return
        if not isinstance(worker.envs, TakesOptions):
            problem = "needs Procgen or single Gymnasium environments, and this task resets by itself"
            raise InputError(f"{_name(choosers[0], 'episode_options')} {problem}.")
        seed_globals(self._seed, Purpose.FIRST_EPISODES, worker.index)
        worker.restarts.choose_episodes(partial(self._episode_options, worker.index))

    def note_progress(self, share: float) -> None:
        """Set every extension's `progress` to this share of the run."""
        for extension in self.extensions:
            extension._share_of_run = min(1.0, share)

    def _episode_options(self, worker: int) -> dict[str, Any] | None:
        joined = None
        for extension in self._overriding("episode_options"):
            method = _name(extension, "episode_options")
            with self._as_worker(worker, method), torch.no_grad():
                options = extension.episode_options()
            if options is None:
                continue
            # Episode options must fit in a checkpoint, because a resume replays the episode with them.
            if not isinstance(options, dict) or not _can_be_saved(options):
                raise SharedError(
                    f"{method} must return None, or a dict of numbers, text and arrays, not {options!r:.60}."
                )
            if joined and (both := joined.keys() & options.keys()):
                raise SharedError(
                    f"{method} chooses {both.pop()!r}, as an earlier extension does. Let only one "
                    "extension set that option."
                )
            joined = options if joined is None else joined | options
        return joined

    @contextmanager
    def _as_worker(self, worker: int, method: str) -> Iterator[None]:
        """Run the block with this worker's attributes, and refuse changes to weights or learning rates."""
        learning_rates = self._learning_rates()
        with self.tensors.guarding_weights(method), self.attributes.of(worker):
            yield
        if self._has_other_workers and self._learning_rates() != learning_rates:
            raise SharedError(f"{method} {CHANGED_A_WEIGHT}.")

    def _learning_rates(self) -> list[float]:
        return [float(group["lr"]) for phase in self.phases for group in phase.optimizer.param_groups]

    def write_rewards(self, ring: Ring, workers: Iterable[int]) -> None:
        """Store the extensions' rewards in the rollout just collected. All ranks must call this together."""
        self.info_keys.check(ring, self._runtime.world)
        if not self._overriding("reward"):
            return
        ring.begin_as_copy("extension_reward", "reward")
        number = ring.collected
        buffers = []
        with self._runtime.world.sharing_errors(), torch.no_grad():
            self.tensors.require_unchanged_buffers()
            for worker in workers:
                rollout = ring.batch_of(number, worker).replace(extension_reward=None)
                seed_globals(self._seed, Purpose.REWARD, worker, number)
                for extension in self._overriding("reward"):
                    method = _name(extension, "reward")
                    with self._as_worker(worker, method):
                        # An extension's `reward` gets a copy of the rollout, which it may keep after the ring
                        # buffer is overwritten.
                        reward = extension.reward(self._for_user(extension, rollout.map(Tensor.clone)))
                    reward = self._checked(method, reward, required(rollout.reward).shape)
                    rollout = rollout.replace(reward=reward.detach().float())
                self.require_finite()
                ring.write("extension_reward", number, ring.rows(worker), required(rollout.reward))
                buffers.append(self.tensors.take_buffers())
        # The gradients are cleared, since an extension's `reward` may have called backward().
        self.with_model.zero_grad()
        self.tensors.agree_on_mean(buffers, self._runtime.world)

    def require_finite(self) -> None:
        """Raise if a method has returned NaN or infinity since the last call. This waits for the device."""
        self.tensors.require_unchanged_weights()
        flags = self._finite
        self._finite = {}
        for (method, which), is_finite in flags.items():
            if not is_finite:
                advice = "Check it for division by 0 and overflow"
                if unseen := self.info_keys.unseen:
                    advice = f"No info has had {unseen[0]!r} yet, so batch.info has NaN for it"
                raise SharedError(f"{method} returned NaN or infinity{which}. {advice}.")

    def augment(self, batch: Batch) -> Batch:
        """Return the batch with its observations passed through each extension's `augment`, in order."""
        for extension in self._overriding("augment"):
            method = _name(extension, "augment")
            with self._as_worker(batch.worker, method), training(self.training_modules):
                batch = self._augment(extension, method, batch)
        return batch

    def _augment(self, extension: Extension, method: str, batch: Batch) -> Batch:
        # `augment` gets a copy of the observations, so that the losses still see the true
        # ones if it works in place.
        obs = batch.obs.flatten(0, 1).clone()
        named = self._model.named
        if named:
            given = named.unpack(obs)
            result = extension.augment(dict(given))
            if not isinstance(result, Mapping):
                raise SharedError(
                    f"{method} must return a dict, as it was given, not a {type(result).__name__}."
                )
            changed = named.pack(
                {
                    name: self._augmented(method, result.get(name), given[name], f" for {name!r}")
                    for name in given
                }
            )
        else:
            changed = self._augmented(method, extension.augment(obs), obs)
        return batch.replace(obs=changed.unflatten(0, batch.obs.shape[:2]))

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        logged: dict[str, Tensor] = {}
        for extension in self._overriding("loss"):
            for name, term in self._terms(extension, extension.loss, batch, outputs).items():
                column = f"Extra/{name}"
                # If an earlier extension logs a loss term of the same name, the column gets
                # this one's class name too.
                while column in logged:
                    column = column.replace("/", f"/{type(extension).__name__}/", 1)
                logged[column] = term
        return self._summed(logged)

    def terms_of_phase(self, phase: Phase, batch: Batch) -> Terms:
        """Call a Phase's loss on the batch, and return its checked terms."""
        terms = self._terms(self._owners[phase.name], phase.loss, batch)
        return self._summed({f"Extra/{phase.name}/{name}": term for name, term in terms.items()})

    def _summed(self, logged: dict[str, Tensor]) -> Terms:
        return Terms(sum(logged.values(), torch.zeros((), device=self._runtime.device)), logged)

    def _terms(
        self, extension: Extension, loss: Callable[..., Any], batch: Batch, outputs: Outputs | None = None
    ) -> dict[str, Tensor]:
        """Call an extension's `loss`, or without `outputs` a Phase's, and check what it returns."""
        zero = torch.zeros((), device=self._runtime.device)
        if not batch.all_real:
            # A user's loss returns plain means, from which padding steps cannot be masked afterwards. So
            # those steps are removed first, although that makes the batch's shape depend on the data.
            real = required(batch.real).flatten().nonzero()[:, 0]
            if not len(real):
                return {}
            # A recurrent model's batch keeps its padding and whole sequences, since a user's loss
            # may run the model again.
            is_whole = batch.state is not None or (outputs is not None and extension.whole_trajectories)
            if len(real) < batch.steps and not is_whole:
                batch = batch.as_steps().rows(real)
                outputs = outputs and _at_steps(outputs, real)
        unnamed = f"phases()'s {batch.phase} loss"
        method = "loss" if outputs else getattr(loss, "__name__", unnamed).replace("<lambda>", unnamed)
        method = _name(extension, method)
        with self._as_worker(batch.worker, method), training(self.training_modules):
            if name := self._attribute_names[extension].get(id(getattr(loss, "__self__", loss))):
                own = getattr(extension, name)
                loss = getattr(own, loss.__name__) if hasattr(loss, "__self__") else own
            terms = loss(self._model, self._for_user(extension, batch), *([outputs] if outputs else []))
        if not isinstance(terms, Mapping) or not all(isinstance(n, str) and n.isprintable() for n in terms):
            raise SharedError(f'{method} must return a dict such as {{"name": tensor}}, not {terms!r:.60}.')
        checked = {}
        for name, term in terms.items():
            term = zero + term if isinstance(term, numbers.Real) else term
            checked[name] = self._checked(method, term, torch.Size(), f" for {name!r}").to(zero)
        return checked

    def _for_user(self, extension: Extension, batch: Batch) -> Batch:
        """Return the batch as extensions get it: `real` is None if all true, and named parts are dicts."""
        batch = self.info_keys.with_defaults(extension, batch)
        if batch.all_real or required(batch.real).all():
            batch = batch.replace(real=None)
        if not (named := self._model.named):
            return batch
        return batch.replace(
            **{name: named.unpack(one) for name, one in batch.tensors().items() if name in OBSERVATIONS}
        )

    def _augmented(self, method: str, result: Any, given: Tensor, which: str = "") -> Tensor:
        if self._checked(method, result, given.shape, which).dtype != given.dtype:
            raise SharedError(
                f"{method} must return {given.dtype}{which}, as it was given, not {result.dtype}."
            )
        return result

    def _checked(self, method: str, result: Any, shape: torch.Size, which: str = "") -> Tensor:
        """Check the type and shape of a method's result, and record for later whether it is finite."""
        if not isinstance(result, Tensor) or result.shape != shape:
            wanted = f"a tensor of shape {tuple(shape)}" if shape else "a scalar, such as a mean,"
            got = (
                f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            )
            raise SharedError(f"{method} must return {wanted}{which}, not {got}.")
        if result.is_floating_point():
            is_finite = result.detach().isfinite().all()
            self._finite[method, which] = is_finite & self._finite.get((method, which), True)
        return result

    def _overriding(self, method: str) -> list[Extension]:
        """Return the extensions that override this method of Extension."""
        plain = getattr(Extension, method)
        return [
            one for one in self.extensions if getattr(getattr(one, method), "__func__", None) is not plain
        ]


def _at_steps(outputs: Outputs, steps: Tensor) -> Outputs:
    """Select these steps of each output, as sequences of one step."""
    by_step = {name: one for name, one in outputs._asdict().items() if one is not None and name != "state"}
    return Outputs(**{name: one.flatten(0, 1)[steps].unsqueeze(1) for name, one in by_step.items()})


def _weights(phase: Phase) -> list[Tensor]:
    return [weight for group in phase.optimizer.param_groups for weight in group["params"]]


def _name(extension: Extension, method: str) -> str:
    return f"{type(extension).__name__}.{method}"


def _can_be_saved(value: Any) -> bool:
    try:
        encode(value)
    except Unsavable:
        return False
    return True
