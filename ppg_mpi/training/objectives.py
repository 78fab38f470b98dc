"""The losses. Each is an object that says which outputs it needs, and returns named terms."""

from abc import ABC, abstractmethod
from collections.abc import Set
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ppg_mpi.config import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.machine.inference import infer
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import AUX_VALUE, POLICY, VALUE, Outputs, PhasicValueModel
from ppg_mpi.ops.losses import approximate_kl, capped_behaviour, clip_log_ratio, surrogate_loss
from ppg_mpi.ops.vtrace import vtrace_loss, vtrace_loss_from_log_probs


class Terms(NamedTuple):
    """Means over one micro-batch."""

    loss: Tensor
    logged: dict[str, Tensor]


class Objective(ABC):
    """One part of the loss of an update."""

    needs: Set[str]  # the fields of Outputs that it reads
    whole_trajectories = False
    is_users = False  # whether it calls an extension's code

    @abstractmethod
    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        """Without `log`, nobody reads the logged terms, and those that take time can be left out."""

    def reads_sequences(self, batch: Batch) -> bool:
        """Then it must heed `batch.real` itself. Otherwise it gets the real steps alone."""
        # A user's loss may run a recurrent model again.
        return self.whole_trajectories or (self.is_users and batch.state is not None)


def only_real_steps(batch: Batch, outputs: Outputs) -> tuple[Batch, Outputs]:
    """Of both, only the steps that a loss may count."""
    if batch.real is None:
        return batch, outputs
    steps: Any = (one if one is None else batch.only_real(one).unsqueeze(1) for one in outputs[:-1])
    return batch.as_steps(), Outputs(*steps)


class PPO(Objective):
    """The decoupled clipped loss (arXiv 2110.00641), with its entropy bonus and KL penalty.

    For a plain model on a CPU this code does not run: C computes the same, with ValueRegression and the
    gradient. `FusedLosses.covering` says when. `kernel=torch` always runs this.
    """

    needs = POLICY

    def __init__(self, config: Config, model: PhasicValueModel, ewma: PhasicValueModel | None = None) -> None:
        """`ewma` is the proximal policy, if that is a moving average of the weights."""
        self._config, self._model, self.ewma = config, model, ewma

    def reads_sequences(self, batch: Batch) -> bool:
        return self.ewma is not None and batch.state is not None  # The average needs its memory too.

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        config, distribution = self._config, self._model.distribution
        if self.ewma is not None:
            with torch.no_grad():
                average = self.ewma.run(batch, POLICY).policy
                batch = batch.replace(proximal=distribution.log_prob(average, batch.action))
        batch, outputs = only_real_steps(batch, outputs)
        if config.entcoef or log:
            log_prob, entropy = distribution.log_prob_and_entropy(outputs.policy, batch.action)
        else:
            log_prob = distribution.log_prob(outputs.policy, batch.action)
        proximal = batch.log_prob if batch.proximal is None else batch.proximal
        behaviour = capped_behaviour(log_prob, batch.log_prob, config.imp_samp_max)

        loss = pg = surrogate_loss(log_prob, behaviour, proximal, batch.advantage, config.clip_param)
        if config.entcoef:
            loss = loss - config.entcoef * entropy.mean()
        if config.kl_penalty:
            loss = loss + config.kl_penalty * approximate_kl(log_prob, proximal)
        if not log:
            return Terms(loss, {})
        with torch.no_grad():
            log_ratio, kl = log_prob - proximal, approximate_kl(log_prob, proximal)
            logged = {
                "Opt/entropy": entropy.mean(),
                "Opt/negent": -config.entcoef * entropy.mean(),
                "Opt/pg": pg,
                "Opt/pi_kl": config.kl_penalty * kl,
                "Opt/clipfrac": (clip_log_ratio(log_ratio, config.clip_param) != log_ratio).float().mean(),
                "Opt/approxkl": kl,
                "Opt/imp_samp_clipfrac": (behaviour != batch.log_prob).float().mean(),
                "Opt/loss_pi": loss,
            }
            if batch.old_policy is not None:
                logged["Opt/kl"] = distribution.kl(batch.old_policy, outputs.policy).mean()
        return Terms(loss, logged)


class ValueRegression(Objective):
    """`vfcoef` mean (V - target)^2. With `clip_value`, the larger of that and its like for a clipped V."""

    needs = VALUE

    def __init__(self, config: Config) -> None:
        self._vfcoef, self._clip = config.vfcoef, config.clip_value

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        if self._clip is None:
            loss = self._vfcoef * mse_loss(outputs.value, batch.target)
        else:
            clipped = batch.value + (outputs.value - batch.value).clamp(-self._clip, self._clip)
            loss = (
                self._vfcoef
                * torch.maximum((outputs.value - batch.target) ** 2, (clipped - batch.target) ** 2).mean()
            )
        return Terms(loss, {"Opt/loss_vf": loss})


class VTrace(Objective):
    """IMPALA's policy, value and entropy losses (arXiv 1802.01561), whose targets follow the current
    weights.
    """

    needs = POLICY | VALUE
    whole_trajectories = True

    def __init__(self, config: Config, model: PhasicValueModel, runtime: Runtime) -> None:
        self._config, self._model, self._runtime = config, model, runtime

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        config, distribution = self._config, self._model.distribution
        policy, action, behaviour, reward, done = (
            tensor.transpose(0, 1)
            for tensor in (outputs.policy, batch.action, batch.log_prob, batch.reward, batch.done)
        )
        value = with_last_value(outputs.value, batch, self._model, self._runtime)
        settings: dict[str, Any] = vtrace_settings(config) | {"done": done}
        if batch.real is not None:
            settings["weight"] = batch.real.T * (batch.steps / batch.real_steps)
        if self._runtime.vtrace_kernel == "fused":
            logits = logits_giving(behaviour, action, distribution.size)
            losses = vtrace_loss(
                policy,
                logits,
                action,
                value,
                reward,
                kernel="fused",
                _trust_actions=action.is_cuda,
                **settings,
            )
        else:
            log_prob, entropy = distribution.log_prob_and_entropy(policy, action)
            losses = vtrace_loss_from_log_probs(log_prob, behaviour, entropy, value, reward, **settings)
        negent = -config.entcoef * losses.entropy_loss
        loss_pi, loss_vf = losses.policy_loss + negent, config.vfcoef * losses.value_loss
        if not log:
            return Terms(loss_pi + loss_vf, {})
        log_prob = batch.only_real(distribution.log_prob(outputs.policy.detach(), batch.action))
        behaviour = batch.only_real(batch.log_prob)
        logged = {
            "Opt/entropy": losses.entropy_loss,
            "Opt/negent": negent,
            "Opt/pg": losses.policy_loss,
            "Opt/approxkl": approximate_kl(log_prob, behaviour),
            "Opt/imp_samp_clipfrac": ((log_prob - behaviour).exp() > config.rho_pg_clip_ratio).float().mean(),
            "Opt/loss_pi": loss_pi,
            "Opt/loss_vf": loss_vf,
        }
        return Terms(loss_pi + loss_vf, logged)


class Distillation(Objective):
    """The auxiliary phase's loss (arXiv 2009.04416): both value heads learn, and the policy is held in
    place.
    """

    needs = POLICY | VALUE | AUX_VALUE

    def __init__(self, config: Config, model: PhasicValueModel) -> None:
        self._distribution = model.distribution
        # These names are also keys of a checkpoint.
        self.weights = {"pol_distance": config.beta_clone, "vf_aux": 1.0, "vf_true": config.vf_true_weight}

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        terms = {
            "pol_distance": self._distribution.kl(batch.old_policy, outputs.policy).mean(),
            "vf_aux": 0.5 * mse_loss(outputs.aux_value, batch.target),
            "vf_true": 0.5 * mse_loss(outputs.value, batch.target),
        }
        return Terms(
            torch.stack([weight * terms[name] for name, weight in self.weights.items()]).sum(), terms
        )


def logits_giving(log_prob: Tensor, action: Tensor, size: int) -> Tensor:
    """Logits under which `action` has `log_prob`. The fused V-trace takes logits, and reads only that from
    them.

    Rollouts keep no logits. With these made up, the kernel still takes half of plain torch's time, on one
    core and the impala preset's micro-batch.
    """
    others = (-torch.expm1(log_prob) / max(size - 1, 1)).log()
    return others.unsqueeze(-1).repeat(1, 1, size).scatter_(-1, action.unsqueeze(-1), log_prob.unsqueeze(-1))


def with_last_value(value: Tensor, batch: Batch, model: PhasicValueModel, runtime: Runtime) -> Tensor:
    """Time first, (T + 1, sequence), ending with the current value of what follows the last step."""
    last = infer(model, batch.after, VALUE, runtime).value
    return torch.cat([value.T, last.to(value.device).T]).contiguous()


def vtrace_settings(config: Config) -> dict[str, Any]:
    names = ("gamma", "lambda_", "rho_clip_ratio", "c_clip_ratio", "rho_pg_clip_ratio")
    return {name: getattr(config, name) for name in names}
