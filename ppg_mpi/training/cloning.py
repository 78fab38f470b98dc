"""Behaviour cloning: before the first rollout, the policy learns to take the demonstrations' actions."""

import math
import sys
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.data.demonstrations import Shown
from ppg_mpi.data.randomness import Purpose, seed_globals, stream
from ppg_mpi.data.ring import Ring
from ppg_mpi.envs import ActionSpec
from ppg_mpi.errors import InputError
from ppg_mpi.machine.inference import Inference
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import POLICY, Outputs, PhasicValueModel, required
from ppg_mpi.ops.distributions import Mixed
from ppg_mpi.parallel.moments import Moments
from ppg_mpi.training.base_phase import BACKWARD_COST, BasePhase, Row
from ppg_mpi.training.health import bounds_of
from ppg_mpi.training.learner import Learner
from ppg_mpi.training.objectives import Objective, Terms, mean
from ppg_mpi.training.obs_statistics import ObsStatistics

STEPS_PER_UPDATE = 256  # STEPS_PER_UPDATE is behaviour cloning's minibatch size, over all workers.
EPOCHS = 20
FEWEST_UPDATES = 2000
LR = 2e-3
BETAS = (0.9, 0.99)
SHARE_HELD_OUT = 0.1
REPORTS = 10
STEPS_PER_REPORT = 4096
# FIRST_NOISE and LEAST_NOISE are the initial and the smallest standard deviation of cloned continuous
# actions, as a share of half their range. With less noise, RL could hardly explore afterwards.
FIRST_NOISE = 0.3
LEAST_NOISE = 0.1
WRONG_CHOICES = "WrongChoices"
ACTION_ERROR = "ActionError"


class Cloning(BasePhase, Objective):
    """Behaviour cloning, as a phase that runs once before the first rollout.

    The loss is the negative mean log-probability of the demonstrated actions. The training loop reads no
    files, so the Trainer must call `load` before this phase runs.
    """

    name = log = "cloning"
    every = sys.maxsize
    due = True
    resumable = True
    needs = POLICY

    def __init__(
        self,
        obs_statistics: ObsStatistics,
        action: ActionSpec,
        setup: Setup,
        runtime: Runtime,
        model: PhasicValueModel,
    ) -> None:
        self._obs_statistics = obs_statistics
        self._action_spec = action
        self._setup = setup
        self._runtime = runtime
        self._model = model
        self._inference = Inference(model, runtime)
        # Cloning always uses SOAP and its own learning rate, because the run's optimiser settings are chosen
        # for RL.
        with_soap = replace(setup, config=replace(setup.config, optimizer="soap"), functions={})
        self.learners = [Learner(self.name, [self], (LR, BETAS), with_soap, runtime, model, None)]
        self._low, self._high = runtime.tensor(torch.tensor(bounds_of(action)).float().reshape(-1, 2)).T
        self._scale = runtime.tensor(torch.ones(action.numbers))
        if model.action_scale:
            self._scale = model.action_scale.factor[sum(action.choices) :][: action.numbers]
        # `_noise` is the actions' standard deviation. Each log row estimates it again
        # from the policy's errors.
        self._noise = torch.full_like(self._scale, FIRST_NOISE)
        # `load` fills `description` with a text about the demonstrations, for the run's summary.
        self.description = ""
        self._checksum: int | None = None
        self._updates = 1
        self._updates_done = 0
        self._reported_at = 0

    def load(self, shown: Shown) -> None:
        """Take the demonstrations, and hold some episodes out. All ranks must call this together."""
        config = self._setup.config
        checksum = 0
        for array in shown:
            checksum = checksum if array is None else zlib.crc32(np.ascontiguousarray(array).data, checksum)
        if len({*self._runtime.world.allgather(checksum), self._checksum} - {None}) > 1:
            raise InputError(
                f"{config.demonstrations} differs between the ranks, or from what the run began to clone. "
                "Restore the original demonstrations."
            )
        self._checksum = checksum
        self._shown = shown
        self._starts = np.cumsum(shown.lengths) - shown.lengths
        self._episode_of_step = np.arange(len(shown.lengths)).repeat(shown.lengths)
        # Whole episodes are held out, because neighbouring steps are too alike to test generalisation.
        episodes = stream(self._setup.seed, Purpose.CLONING).permutation(len(shown.lengths))
        aside = min(math.ceil(SHARE_HELD_OUT * len(episodes)), len(episodes) - 1)
        is_aside = np.isin(self._episode_of_step, episodes[:aside])
        self._held_out_steps = np.flatnonzero(is_aside)
        self._training_steps = np.flatnonzero(~is_aside)
        enough = math.ceil(EPOCHS * len(self._training_steps) / STEPS_PER_UPDATE)
        self._updates = config.clone_updates or max(enough, FEWEST_UPDATES)
        steps_per_iteration = self._setup.workers * config.num_envs * config.nstep
        self.cost = BACKWARD_COST * self._updates * STEPS_PER_UPDATE / steps_per_iteration
        self.description = f"{len(episodes):,} episodes with {len(shown.obs):,} steps, {aside:,} kept aside"

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        spec = self._action_spec
        distribution = self._model.distribution
        policy = required(outputs.policy)
        if not spec.numbers:
            return Terms(-mean(distribution.log_prob(policy, batch.action), batch.weights()), {})
        logits, means, _ = policy.split([sum(spec.choices), spec.numbers, spec.numbers], -1)
        choices, numbers = batch.action.split([len(spec.choices), spec.numbers], -1)
        distance = (numbers - means) / (self._noise * self._scale)
        # An action at a bound may have been clipped, so its likelihood is all of the Gaussian's mass beyond
        # that bound.
        log_probs = torch.where(numbers >= self._high, log_ndtr(-distance), -distance.square() / 2)
        log_prob = torch.where(numbers <= self._low, log_ndtr(distance), log_probs).sum(-1)
        if isinstance(distribution, Mixed):
            log_prob = log_prob + distribution.choices.log_prob(logits, choices.long())
        return Terms(-mean(log_prob, batch.weights()), {})

    def train(self, ring: Ring, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        (learner,) = self.learners
        update = learner.make_update(None)
        self._fit_the_normalizer()
        while self.due:
            done = self._updates_done
            row = None
            if done * REPORTS // self._updates > self._reported_at * REPORTS // self._updates:
                # `metrics` is called only because it raises an error if a gradient was not finite.
                update.metrics()
                row = self._report()
                self._reported_at = done
                self.due = done < self._updates
            else:
                learner.scale_lr(1 - done / self._updates)
                update.step(map(self._draw, self._setup.own_workers), log=False)
                self._updates_done += 1
            yield row

    def _fit_the_normalizer(self) -> None:
        """Fit the observation normaliser to the demonstrations, unless loaded weights already rely on it.

        The statistics get a large weight, so that RL changes them only slowly afterwards.
        """
        normalizer = self._model.normalizer
        named = self._model.named
        if normalizer is None or normalizer.is_fitted or self._obs_statistics.moments.count:
            return
        obs = torch.from_numpy(self._shown.obs)
        moments = Moments.of((named.vector(obs) if named else obs).numpy()[self._training_steps])
        normalizer.set(torch.tensor(moments.mean), torch.tensor(moments.std))
        self._obs_statistics.adopt(None)

    def _draw(self, worker: int) -> Minibatch:
        rng = stream(self._setup.seed, Purpose.CLONING, worker, self._updates_done)
        batch, real = self._sample(
            self._training_steps, math.ceil(STEPS_PER_UPDATE / self._setup.workers), rng, worker
        )
        steps = torch.arange(batch.steps, device=self._runtime.device).view(real.shape)
        return Minibatch(batch, steps, int(np.count_nonzero(real)))

    def _sample(
        self, among: np.ndarray, count: int, rng: np.random.Generator, worker: int
    ) -> tuple[Batch, np.ndarray]:
        """Draw about `count` of the steps in `among`. Return a batch, and its `real` flags as an array.

        A recurrent model gets whole episodes, padded to the same length.
        """
        shown = self._shown
        model = self._model
        if model.recurrent_size:
            episodes = np.unique(self._episode_of_step[among])
            wanted = math.ceil(count * len(episodes) / len(among))
            chosen = rng.choice(episodes, min(wanted, len(episodes)), replace=False)
            time = np.arange(shown.lengths[chosen].max())
            real = time < shown.lengths[chosen, None]
            steps = self._starts[chosen, None] + time * real
        else:
            steps = rng.choice(among, (min(count, len(among)), 1), replace=False)
            real = np.ones(steps.shape, bool)
        state = None
        if model.reads_last_action:
            state = np.zeros((*steps.shape, model.state_size), np.float32)
            follows_one = steps > self._starts[self._episode_of_step[steps]]
            state[follows_one, model.recurrent_size + shown.action[steps[follows_one] - 1]] = 1
        arrays = {
            "obs": shown.obs[steps],
            "action": shown.action[steps],
            "mask": None if shown.mask is None else shown.mask[steps],
            "state": state,
            "done": np.zeros_like(real),
            "real": real,
        }
        # The arrays are copied to get torch's memory alignment, on which a matrix
        # product's rounding can depend.
        tensors: dict[str, Any] = {
            name: None if array is None else self._runtime.tensor(torch.tensor(array))
            for name, array in arrays.items()
        }
        return Batch(worker=worker, phase=self.name, **tensors), real

    @torch.no_grad()
    def _report(self) -> Row:
        """Return a log row with the training and held-out errors, and set the action noise from them."""
        row: Row = {"Iter": 0, "Update": self._updates_done}
        for title, among in {"Train": self._training_steps, "Aside": self._held_out_steps}.items():
            if len(among):
                # All ranks use rank 0's cloning errors, which set the action noise and on GPUs
                # could differ by rounding.
                wrong, errors = self._runtime.world.broadcast(self._errors(among))
                if self._action_spec.choices:
                    row[f"{title}/{WRONG_CHOICES}"] = float(wrong)
                if self._action_spec.numbers:
                    row[f"{title}/{ACTION_ERROR}"] = float(errors.square().mean().sqrt())
        self._noise = self._runtime.tensor(errors.clamp(min=LEAST_NOISE).float())
        if self._model.log_std is not None and self._setup.config.log_std_init is None:
            self._model.log_std.copy_(self._noise.log())
        return row

    def _errors(self, among: np.ndarray) -> tuple[Tensor, Tensor]:
        """Compare the policy's most likely actions with the demonstrated ones, on a sample of `among`.

        Returns:
            The share of steps with a wrong discrete choice, and each continuous action's root mean square
            error, in the units of `log_std`.
        """
        seed = self._setup.seed
        batch, _ = self._sample(among, STEPS_PER_REPORT, stream(seed, Purpose.CLONING, 0), 0)
        seed_globals(seed, Purpose.CLONING, self._updates_done)
        likeliest = self._model.distribution.mode(self._inference.policy(batch))
        real = required(batch.real)
        chosen, shown = (one.reshape(*real.shape, -1)[real] for one in (likeliest, batch.action))
        count = len(self._action_spec.choices)
        is_wrong = (chosen[:, :count] != shown[:, :count]).any(1)
        errors = (chosen[:, count:].float().clamp(self._low, self._high) - shown[:, count:]) / self._scale
        return is_wrong.cpu().double().mean(), errors.cpu().double().square().mean(0).sqrt()

    @property
    def share_done(self) -> float:
        return self._updates_done / self._updates

    def describe(self, row: Row | None) -> str | None:
        words = [f"cloning, update {self._updates_done:,}/{self._updates:,}"]
        for name, label, form in (
            (WRONG_CHOICES, "wrong choices", ".1%"),
            (ACTION_ERROR, "action error", ".3f"),
        ):
            if row and f"Train/{name}" in row:
                aside = (
                    f", on episodes kept aside {row[f'Aside/{name}']:{form}}"
                    if len(self._held_out_steps)
                    else ""
                )
                words.append(f"{label} {row[f'Train/{name}']:{form}}{aside}")
        return " | ".join(words)

    def state_dict(self) -> dict[str, Any]:
        own = {
            "updates_done": self._updates_done,
            "reported_at": self._reported_at,
            "checksum": self._checksum,
        }
        return super().state_dict() | own | {"noise": self._noise}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._updates_done = state["updates_done"]
        self._reported_at = state["reported_at"]
        self._checksum = state["checksum"]
        self._noise = state["noise"].to(self._noise.device)
