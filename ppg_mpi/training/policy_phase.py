"""The policy phase: epochs of PPO or V-trace on each worker's next rollout."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.data.preemption import LENGTH_COLUMN
from ppg_mpi.data.randomness import Purpose, seed_globals, stream
from ppg_mpi.data.ring import Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.errors import InputError
from ppg_mpi.machine.inference import Inference
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.ewma import EwmaModel
from ppg_mpi.models.phasic import VALUE, PhasicValueModel, required
from ppg_mpi.parallel.moments import Moments, gather_parts, pool
from ppg_mpi.training.base_phase import BACKWARD_COST, BasePhase, Row
from ppg_mpi.training.health import Health
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.learner import Learner
from ppg_mpi.training.lr_schedule import AdaptiveRate
from ppg_mpi.training.objectives import PPO, ChangePrediction, Objective, PolicyLoss, ValueRegression, VTrace
from ppg_mpi.training.obs_statistics import ObsStatistics
from ppg_mpi.training.picture_change import change_targets
from ppg_mpi.training.returns import Returns, real_moments
from ppg_mpi.training.update import Update

# Scripts written for OpenAI's trainer read the columns Opt/<name> of the STANDARD_TERMS, so every run logs
# all of them, in this order.
STANDARD_TERMS = "entropy negent pg pi_kl clipfrac approxkl imp_samp_clipfrac loss_pi loss_vf"


class PolicyPhase(BasePhase):
    """Trains the policy and the value function on the oldest waiting rollout.

    One learner minimises both losses. If `n_epoch_pi` and `n_epoch_vf` differ, the value function has a
    learner of its own, which runs before the policy's.
    """

    name = "policy"

    def __init__(
        self,
        setup: Setup,
        runtime: Runtime,
        model: PhasicValueModel,
        hooks: Hooks | None,
        workers: list[Worker],
    ) -> None:
        config = self._config = setup.config
        self._seed = setup.seed
        self._runtime = runtime
        self._workers = workers
        self._inference = Inference(model, runtime)
        # The policy phase's cost, in forward passes, includes 1 for collecting the rollout.
        self.cost = 1 + BACKWARD_COST * (config.n_epoch_pi + config.n_epoch_vf) / 2
        self.returns = Returns(setup, runtime, model)
        self._health = Health(workers[0].envs, runtime.world)
        steps = setup.workers * config.num_envs * config.nstep
        self._smooth_iterations = config.smooth_noise_steps / steps
        self.obs_statistics = ObsStatistics(
            model, runtime.world, (config.normalize_obs_steps or np.inf) / steps
        )
        self.ewma = None if config.kl_ewma_decay is None else EwmaModel(model, config.kl_ewma_decay)
        self._first_log_std = 0.0 if model.log_std is None else float(model.log_std.detach().min())
        # `_first_kl` holds the KL estimates from before this iteration's first update.
        self._first_kl: dict[str, float] = {}
        self._adaptive = AdaptiveRate(config.lr, config.desired_kl) if config.adapts_lr else None

        policy: list[Objective] = []
        value: list[Objective] = []
        if config.objective == "ppo":
            policy = [PPO(config, model, runtime.prepare(self.ewma.model) if self.ewma else None)]
            value = [ValueRegression(config)]
        elif config.objective == "vtrace":
            policy = [VTrace(config, model, runtime, self.returns.horizons)]
        self._policy_losses = [loss for loss in policy if isinstance(loss, PolicyLoss)]
        if config.change_coef:
            policy.append(ChangePrediction(config, model))
        extra: list[Objective] = [hooks] if hooks and hooks.changes_updates else []
        if config.n_epoch_pi == config.n_epoch_vf:
            plan = {"policy": [*policy, *value, *extra]}
        else:
            plan = {"value": value if config.n_epoch_vf else [], "policy": [*policy, *extra]}
        # `_names` lists the learners that run once the value function's warm-up is over.
        self._names = list(plan)
        self._warmup_iterations = config.warmup_iterations if policy else 0
        if self._warmup_iterations:
            plan = {"value": [ValueRegression(config)], **plan}
        optimizer = config.lr, (config.beta1, config.beta2)
        self.learners = [
            Learner(name, objectives, optimizer, setup, runtime, model, hooks)
            for name, objectives in plan.items()
            if objectives
        ]
        if (
            any(learner.whole_trajectories for learner in self.learners)
            and not config.keeps_trajectories_whole
        ):
            raise InputError(
                "The extension needs whole trajectories. "
                "Set minibatch_unit=trajectory, and nminibatch to num_envs or less."
            )

    def train(self, ring: Ring, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        with self._runtime.stopwatch.measure("policy"):
            notes = [ring.notes(ring.trained, worker.index) for worker in self._workers]
            batches, columns = self.returns.compute(ring, self._workers, iteration)
            # The rollouts now count as trained on, so `due` is cleared before the updates. After a Ctrl-C
            # during them, a Trainer goes on with the next phase.
            columns |= {f"Opt/{name}": 0.0 for name in STANDARD_TERMS.split()}
            self.columns = columns
            self.due = False
            columns |= self._health.columns(batches)
            if self._config.preempt:
                lengths = gather_parts(self._runtime.world, (own.length for own in notes))
                columns |= {LENGTH_COLUMN.format(worker): length for worker, length in enumerate(lengths)}
            if self.ewma and iteration == 0:
                # The EWMA model starts from the current weights, since the user may have loaded
                # others after it was made.
                self.ewma.reset()
            rngs = [stream(self._seed, Purpose.POLICY_SHUFFLE, batch.worker, iteration) for batch in batches]
            if self._config.change_coef:
                in_c = self._runtime.kernels.change_targets.fused
                batches = [one.replace(change=change_targets(one, self._config, in_c)) for one in batches]
            if self._adaptive:
                batches = [
                    batch.replace(old_policy=self._first_policy(batch, iteration)) for batch in batches
                ]
                lr_factor = self._adaptive.rate / self._config.lr
            elif iteration + 1 < self._smooth_iterations:
                # The learning rate is lowered while the action noise is correlated over time. The policy can
                # infer such noise from the observations, and would soon learn to cancel it.
                lr_factor *= ((iteration + 1) / self._smooth_iterations) ** 2
            for loss in self._policy_losses:
                loss.note_progress(self.returns.progress)
            if iteration < self._warmup_iterations:
                columns |= self._warm_up_the_value(batches, [own.real for own in notes], rngs, lr_factor)
                return
            for learner in (one for one in self.learners if one.name in self._names):
                learner.scale_lr(lr_factor)
                first_update = learner.solver.iter
                update = learner.make_update(self._runtime.kernels.policy_update)
                batches = self._run_epochs(learner, update, batches, [own.real for own in notes], rngs)
                columns |= update.metrics()
                if self._config.target_kl and learner.name == "policy":
                    columns["Opt/updates"] = learner.solver.iter - first_update
            if self._adaptive:
                columns["Opt/lr"] = self._adaptive.rate
            self._limit_log_std_fall()
            # The observation statistics change only after the updates, which must normalise as the
            # collecting policy did.
            self.obs_statistics.update(batches, iteration)
            if self.ewma:
                self.ewma.copy_buffers()
        # `yield from ()` makes `train` a generator, although a run cannot be saved in the
        # middle of the policy phase.
        yield from ()

    def _warm_up_the_value(
        self, batches: list[Batch], reals: list[np.ndarray], rngs: list[np.random.Generator], lr_factor: float
    ) -> Row:
        """Train only the value function, since an untrained one's advantages would ruin a cloned policy."""
        model = self._inference.model
        parts = []
        for batch in batches:
            if self._runtime.has_users_model:
                seed_globals(self._seed, Purpose.OLD_POLICY, batch.worker, self.learners[0].solver.iter)
            policy = self._inference.policy(batch)
            _, entropy = model.distribution.log_prob_and_entropy(policy, batch.action)
            parts.append({"entropy": real_moments(entropy, batch)})
        columns = {"Opt/entropy": float(pool(self._runtime.world, parts)["entropy"].mean)}
        learner = self.learners[0]
        if learner.name != "value":  # With n_epoch_vf=0 there may be no value learner to warm up.
            return columns
        # With arch=shared, the value loss also trains the policy's encoder, so the policy's weights are
        # restored after each warm-up update.
        shared = {name: one for name, one in model.state_dict().items() if name.startswith("policy_")}
        held = [(one, one.clone()) for one in shared.values() if model.arch != "dual"]

        def put_back() -> None:
            for tensor, original in held:
                tensor.copy_(original)

        learner.scale_lr(lr_factor)
        update = learner.make_update(self._runtime.kernels.policy_update)
        self._run_epochs(learner, update, batches, reals, rngs, put_back)
        return columns | update.metrics()

    @torch.no_grad()
    def _limit_log_std_fall(self) -> None:
        """Keep the log standard deviation from falling faster than `log_std_fall` allows.

        With accurate advantages, less noise always looks better, and the policy would soon stop exploring.
        """
        config = self._config
        log_std = self._inference.model.log_std
        if log_std is not None and config.log_std_fall is not None:
            log_std.clamp_(min=self._first_log_std - config.log_std_fall * self.returns.progress)

    def _first_policy(self, batch: Batch, iteration: int) -> Tensor:
        """Return the policy's output on the batch before this iteration's updates.

        With `staleness`, an older policy has collected the batch, so the output must be computed again.
        """
        if not self._config.staleness:
            return required(batch.policy)
        if self._runtime.has_users_model:
            seed_globals(self._seed, Purpose.OLD_POLICY, batch.worker, iteration)
        return self._inference.policy(batch)

    def _kl_moved(self, update: Update, name: str, is_first_update: bool) -> float:
        """Return the latest minibatch's KL term `name`, less the part that the model's own noise causes.

        A user's model may draw random numbers even in eval mode. Its KL is then above 0 before any update,
        which would stop the epochs at once, or drive an adaptive learning rate to its minimum.
        """
        kl = update.last_mean(name)
        if not (self._config.train_mode and self._runtime.has_users_model):
            return kl
        if is_first_update:
            self._first_kl[name] = kl
        return kl - self._first_kl[name]

    def _adapt(self, learner: Learner, update: Update, adaptive: AdaptiveRate, first_update: int) -> None:
        is_first_update = learner.solver.iter == first_update
        kl = self._kl_moved(update, "Opt/kl", is_first_update)
        # The learning rate does not adapt to the first update's KL, which is measured
        # before the policy has moved.
        if not is_first_update:
            adaptive.follow(kl)
            learner.scale_lr(adaptive.rate / self._config.lr)

    def _run_epochs(
        self,
        learner: Learner,
        update: Update,
        batches: list[Batch],
        reals: list[np.ndarray],
        rngs: list[np.random.Generator],
        after_update: Callable[[], None] = lambda: None,
    ) -> list[Batch]:
        """Run one learner's epochs, and return the batches, whose advantages may have been recomputed."""
        config = self._config
        is_policy = learner.name == "policy"
        target_kl = config.target_kl if is_policy else None
        as_sequences = learner.whole_trajectories or config.recurrent != "none"
        first_update = learner.solver.iter
        adapt = None
        if self._adaptive and is_policy:
            adapt = partial(self._adapt, learner, update, self._adaptive, first_update)
        for epochs_left in reversed(range(config.n_epoch_pi if is_policy else config.n_epoch_vf)):
            # With `target_kl` any epoch may turn out to be the last, whose losses the log
            # reports, so each is measured.
            learner.sums.clear()
            log = epochs_left == 0 or bool(target_kl or adapt)
            epoch = [
                shuffled(batch, real, config, rng, self._runtime, as_sequences)
                for batch, real, rng in zip(batches, reals, rngs, strict=True)
            ]
            for minibatches in zip(*epoch, strict=True):
                is_first_update = learner.solver.iter == first_update
                update.step(minibatches, log, adapt)
                after_update()
                if self.ewma and is_policy:
                    self.ewma.update()
                if target_kl and self._kl_moved(update, "Opt/approxkl", is_first_update) > target_kl:
                    return batches
            # The value function's last epoch is still followed by the policy's epochs.
            has_more_epochs = epochs_left or not is_policy
            if config.recompute_advantages and has_more_epochs and learner.needs >= VALUE:
                batches = self.returns.recompute(batches, learner.solver.iter)
        return batches

    def state_dict(self) -> dict[str, Any]:
        own: dict[str, Any] = {
            "returns": self.returns.state_dict(),
            "ewma": self.ewma and self.ewma.state_dict(),
        }
        own |= {"rate": self._adaptive.rate} if self._adaptive else {}
        return super().state_dict() | own | {"obs_moments": self.obs_statistics.moments.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.returns.load_state_dict(state["returns"])
        self.obs_statistics.moments = Moments.from_state_dict(state["obs_moments"])
        if self.ewma:
            self.ewma.load_state_dict(state["ewma"])
        if self._adaptive:
            self._adaptive.rate = state["rate"]


def shuffled(
    batch: Batch,
    real: np.ndarray,
    config: Config,
    rng: np.random.Generator,
    runtime: Runtime,
    as_sequences: bool = False,
) -> list[Minibatch]:
    """Shuffle one worker's rollout into the minibatches of one epoch.

    Args:
        batch: The rollout.
        real: The rollout's `real` flags as a NumPy array, so that counting them does not wait for the device.
        config: The run's settings.
        rng: The stream that decides the order.
        runtime: Sends all indices to the device in one transfer.
        as_sequences: Whether steps that are shuffled together stay one sequence. Otherwise every step becomes
            a sequence of its own.
    """
    order, sizes = shuffle(config, rng)
    minibatches = []
    start = 0
    for steps in runtime.tensor(order).split(sizes):
        rows = order[start : start + steps.shape[0]]
        start += len(rows)
        count = rows.size if batch.all_real else int(np.count_nonzero(real.ravel()[rows]))
        is_flat = not as_sequences and order.shape[1] > 1
        minibatches.append(Minibatch(batch, steps.view(-1, 1) if is_flat else steps, count))
    return minibatches


def shuffle(config: Config, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
    """Put a worker's trajectories, spans or single steps into a random order.

    Returns:
        An array with one row of indices for each of them, as `Batch.take` expects, and the number of those
        rows that each minibatch gets.
    """
    length = config.shuffled_length
    order = rng.permutation(config.num_envs * config.nstep // length)[:, None]
    if length > 1:
        order = order * length + np.arange(length)
    each, larger = divmod(len(order), config.nminibatch)
    return order, [each + 1 if index < larger else each for index in range(config.nminibatch)]
