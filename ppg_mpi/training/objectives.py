"""The losses in plain torch. fused_update.py computes the same losses in C, for runs that can use it.

Each loss is an object that declares which of the model's outputs it needs, and returns named terms. Every
term is a mean over the real steps, weighted by `Batch.weights`. So no shape depends on the data, and nothing
is read from the device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ppg_mpi.config import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.machine.inference import Inference
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import AUX_VALUE, LAST_MAP, POLICY, VALUE, Outputs, PhasicValueModel, required
from ppg_mpi.ops.vtrace import vtrace_loss, vtrace_loss_from_log_probs

# The pixel-change loss is divided by its targets' variance plus LEAST_VARIANCE, since a still image has none.
LEAST_VARIANCE = 1e-4


class Terms(NamedTuple):
    """An objective's loss and its logged terms, all of which are scalar means over one micro-batch."""

    loss: Tensor
    logged: dict[str, Tensor]


class Objective(ABC):
    """One part of the loss of an update."""

    needs: Set[str]  # `needs` names the fields of the model's Outputs that the objective reads.
    whole_trajectories = False

    @abstractmethod
    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        """Compute the loss. If `log` is false, logged terms that take time to compute may be left out."""


class PolicyLoss(Objective):
    """A loss with an entropy bonus, whose weight moves from `entcoef` to `entcoef_final` over the run."""

    def __init__(self, config: Config, model: PhasicValueModel) -> None:
        self._config = config
        self._distribution = model.distribution
        self.entcoef = config.entcoef
        # A scheduled entropy coefficient is a tensor, because a CUDA graph would keep a
        # Python number's first value.
        self._entcoef: Tensor | float = config.entcoef
        if config.entcoef_final is not None:
            self._entcoef = model.policy_head.weight.new_full((), config.entcoef)

    def note_progress(self, progress: float) -> None:
        """Update the entropy coefficient for `progress`, the share of the run that is done."""
        config = self._config
        if isinstance(self._entcoef, Tensor) and config.entcoef_final is not None:
            self.entcoef = config.entcoef + progress * (config.entcoef_final - config.entcoef)
            self._entcoef.fill_(self.entcoef)


class PPO(PolicyLoss):
    """The decoupled clipped loss (arXiv 2110.00641), with its entropy bonus and KL penalty.

    Let l be the action's log-probability now, m the behaviour policy's, and p the proximal policy's. With
    b = max(m, l - log imp_samp_max), through which no gradient flows, the loss is the mean of

        -min(A exp(l - b), A exp(clip(l - p) + p - b)) - entcoef entropy + kl_penalty (l - p)^2 / 2

    With p = m this is ordinary PPO.
    """

    needs = POLICY

    def __init__(self, config: Config, model: PhasicValueModel, ewma: PhasicValueModel | None = None) -> None:
        """`ewma` is the proximal policy, if that is a moving average of the weights."""
        super().__init__(config, model)
        self.ewma = ewma

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        config = self._config
        distribution = self._distribution
        weights = batch.weights()
        policy = required(outputs.policy)
        advantage = required(batch.advantage)
        collected_log_prob = required(batch.log_prob)
        has_bonus = config.entcoef or config.entcoef_final
        if has_bonus or log:
            log_prob, entropies = distribution.log_prob_and_entropy(policy, batch.action)
            entropy = mean(entropies, weights)
        else:
            log_prob = distribution.log_prob(policy, batch.action)
        proximal = self._proximal(batch)
        behaviour = collected_log_prob
        if config.imp_samp_max > 0:
            behaviour = torch.maximum(behaviour, log_prob.detach() - math.log(config.imp_samp_max))

        gain = advantage * (log_prob - behaviour).exp()
        log_ratio = clipped = log_prob - proximal
        if config.clip_param:
            clipped = log_ratio.clamp(math.log1p(-config.clip_param), math.log1p(config.clip_param))
            gain = torch.minimum(gain, advantage * (clipped + (proximal - behaviour)).exp())
        loss = pg = -mean(gain, weights)
        if has_bonus:
            loss = loss - self._entcoef * entropy
        if config.kl_penalty or log:
            kl = approximate_kl(log_ratio, weights)
        if config.kl_penalty:
            loss = loss + config.kl_penalty * kl
        if not log:
            return Terms(loss, {})
        with torch.no_grad():
            logged = {
                "Opt/entropy": entropy,
                "Opt/negent": -self._entcoef * entropy,
                "Opt/pg": pg,
                "Opt/pi_kl": config.kl_penalty * kl,
                "Opt/clipfrac": mean(clipped != log_ratio, weights),
                "Opt/approxkl": kl,
                "Opt/imp_samp_clipfrac": mean(behaviour != collected_log_prob, weights),
                "Opt/loss_pi": loss,
            }
            if batch.old_policy is not None:
                logged["Opt/kl"] = mean(distribution.kl(batch.old_policy, policy), weights)
        return Terms(loss, logged)

    def _proximal(self, batch: Batch) -> Tensor:
        if self.ewma is None:
            return required(batch.log_prob) if batch.proximal is None else batch.proximal
        with torch.no_grad():
            return self._distribution.log_prob(required(self.ewma.run(batch, POLICY).policy), batch.action)


class ValueRegression(Objective):
    """The value loss, `vfcoef` x mean((V - target)^2).

    With `clip_value`, each step's error is the larger of that one and the error of a V that is clipped to
    within `clip_value` of its estimate during collection.
    """

    needs = VALUE

    def __init__(self, config: Config) -> None:
        self._vfcoef = config.vfcoef
        self._clip = config.clip_value

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        value = required(outputs.value)
        target = required(batch.target)
        errors = squared_error(value, target)
        if self._clip is not None:
            old_value = required(batch.value)
            clipped = old_value + (value - old_value).clamp(-self._clip, self._clip)
            errors = torch.maximum(errors, squared_error(clipped, target))
        loss = self._vfcoef * mean(errors, batch.weights())
        return Terms(loss, {"Opt/loss_vf": loss})


class VTrace(PolicyLoss):
    """IMPALA's policy, value and entropy losses (arXiv 1802.01561), with targets from the current weights."""

    needs = POLICY | VALUE
    whole_trajectories = True

    def __init__(
        self,
        config: Config,
        model: PhasicValueModel,
        runtime: Runtime,
        horizons: Callable[[], tuple[float, float]],
    ) -> None:
        """`horizons()` gives the present gamma and lambda."""
        super().__init__(config, model)
        self._horizons = horizons
        self._runtime = runtime
        self._inference = Inference(model, runtime)

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        config = self._config
        distribution = self._distribution
        weights = batch.weights()
        policy, action, behaviour, reward, stops = (
            required(tensor).transpose(0, 1)
            for tensor in (outputs.policy, batch.action, batch.log_prob, batch.reward, batch.stops())
        )
        value = with_last_value(required(outputs.value), batch, self._inference)
        settings: dict[str, Any] = vtrace_settings(config, *self._horizons()) | {
            "done": stops,
            "weight": weights.T * batch.steps,
        }
        choice = self._runtime.kernels.vtrace
        if choice and choice.fused:
            logits = logits_giving(behaviour, action, distribution.size)
            losses = vtrace_loss(
                policy, logits, action, value, reward, kernel="fused", _trust_actions=True, **settings
            )
        else:
            log_prob, entropy = distribution.log_prob_and_entropy(policy, action)
            losses = vtrace_loss_from_log_probs(log_prob, behaviour, entropy, value, reward, **settings)
        negent = -self._entcoef * losses.entropy_loss
        loss_pi = losses.policy_loss + negent
        loss_vf = config.vfcoef * losses.value_loss
        if not log:
            return Terms(loss_pi + loss_vf, {})
        current_log_prob = distribution.log_prob(required(outputs.policy).detach(), batch.action)
        log_ratio = current_log_prob - required(batch.log_prob)
        logged = {
            "Opt/entropy": losses.entropy_loss,
            "Opt/negent": negent,
            "Opt/pg": losses.policy_loss,
            "Opt/approxkl": approximate_kl(log_ratio, weights),
            "Opt/imp_samp_clipfrac": mean(log_ratio.exp() > config.rho_pg_clip_ratio, weights),
            "Opt/loss_pi": loss_pi,
            "Opt/loss_vf": loss_vf,
        }
        return Terms(loss_pi + loss_vf, logged)


class Distillation(Objective):
    """The auxiliary phase's loss (arXiv 2009.04416): both value errors, plus the KL from the old policy."""

    needs = POLICY | VALUE | AUX_VALUE

    def __init__(self, config: Config, model: PhasicValueModel) -> None:
        self._distribution = model.distribution
        # Do not rename the keys of `weights`: checkpoints store the logged losses under them.
        self.weights = {"pol_distance": config.beta_clone, "vf_aux": 1.0, "vf_true": config.vf_true_weight}

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        weights = batch.weights()
        target = required(batch.target)
        kl = self._distribution.kl(required(batch.old_policy), required(outputs.policy))
        terms = {
            "pol_distance": mean(kl, weights),
            "vf_aux": 0.5 * mean(squared_error(required(outputs.aux_value), target), weights),
            "vf_true": 0.5 * mean(squared_error(required(outputs.value), target), weights),
        }
        loss = torch.stack([weight * terms[name] for name, weight in self.weights.items()]).sum()
        return Terms(loss, terms)


class ChangePrediction(Objective):
    """The loss of a head that predicts, from the last feature map, where an action changes the image.

    The loss is `change_coef` times the share of the targets' variance that the head leaves unexplained.
    picture_change.py computes the targets, and marks a step without a target by negative values.
    """

    needs = LAST_MAP

    def __init__(self, config: Config, model: PhasicValueModel) -> None:
        self._model = model
        self._coefficient = config.change_coef

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        head = self._model.change_head
        assert head is not None
        change = required(batch.change)
        known = required(batch.real) & (change[..., 0] >= 0)
        weights = known.unsqueeze(2) / (known.sum().clamp(min=1) * change.shape[2])
        # The pixel change is known only for the action that was taken, so only that action's
        # prediction is computed.
        weight, bias = (F.embedding(batch.action, one) + one[-1] for one in (head.weight, head.bias[:, None]))
        predicted = (weight.unsqueeze(2) @ required(outputs.last_map)).squeeze(2) + bias
        # Dividing the loss by the targets' variance lets one `change_coef` suit games with
        # little and much motion.
        variance = mean((change - mean(change, weights)).square(), weights)
        unexplained = mean(squared_error(predicted, change), weights) / (variance + LEAST_VARIANCE)
        return Terms(self._coefficient * unexplained, {"Opt/change_unexplained": unexplained})


def mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of the values, for weights that add up to 1."""
    return (values * weights).sum()


def squared_error(estimate: Tensor, target: Tensor) -> Tensor:
    """Return the squared difference of each element."""
    return F.mse_loss(estimate, target, reduction="none")


def approximate_kl(log_ratio: Tensor, weights: Tensor) -> Tensor:
    """Estimate the KL between two policies from the log-ratios of their action probabilities."""
    return 0.5 * mean(log_ratio.square(), weights)


def logits_giving(log_prob: Tensor, action: Tensor, size: int) -> Tensor:
    """Construct (T, B, size) logits under which each (T, B) `action` has the given `log_prob`.

    The fused V-trace takes the behaviour policy's logits but reads only that probability from them, and
    rollouts usually store no logits. Even with this extra step, the kernel takes half the time of plain
    torch, on one core with the impala preset's micro-batch.
    """
    others = (-torch.expm1(log_prob) / max(size - 1, 1)).log()
    return others.unsqueeze(-1).repeat(1, 1, size).scatter_(-1, action.unsqueeze(-1), log_prob.unsqueeze(-1))


def with_last_value(value: Tensor, batch: Batch, inference: Inference) -> Tensor:
    """Transpose (sequence, T) values to (T + 1, sequence), adding the current value after the last step."""
    last = inference.value(batch.after)
    return torch.cat([value.T, last.T]).contiguous()


def vtrace_settings(config: Config, gamma: float, lambda_: float) -> dict[str, Any]:
    """Return the keyword arguments that the functions in ops/vtrace.py take."""
    caps = {name: getattr(config, name) for name in ("rho_clip_ratio", "c_clip_ratio", "rho_pg_clip_ratio")}
    return caps | {"gamma": gamma, "lambda_": lambda_}
