"""V-trace (Espeholt et al., arXiv 1802.01561): the definition in plain torch, and the choice of kernel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import threshold

from ppg_mpi.kernels import vtrace as fused

_KERNELS = ("auto", "fused", "torch")


class VTraceLoss(NamedTuple):
    """The three V-trace losses, each a scalar mean over all T x B steps.

    Minimise `policy_loss + a * value_loss - b * entropy_loss`, with coefficients a and b of your choice.
    """

    policy_loss: Tensor
    value_loss: Tensor
    entropy_loss: Tensor


def vtrace_loss(
    target_logits: Tensor,
    behaviour_logits: Tensor,
    action: Tensor,
    value: Tensor,
    reward: Tensor,
    weight: Tensor | None = None,
    done: Tensor | None = None,
    *,
    gamma: float = 0.99,
    lambda_: float = 0.95,
    rho_clip_ratio: float = 1.0,
    c_clip_ratio: float = 1.0,
    rho_pg_clip_ratio: float = 1.0,
    kernel: str = "auto",
    # The trainer sets `_trust_actions` to skip the range check of the actions, which would wait for the GPU.
    _trust_actions: bool = False,
) -> VTraceLoss:
    """Compute the V-trace losses (arXiv 1802.01561) of a categorical policy.

    Tensors have T steps, B trajectories and N actions, with time first. Gradients reach only `target_logits`
    and `value`.

    Args:
        target_logits: (T, B, N), the logits of the policy that is trained. A logit of -inf masks its action.
        behaviour_logits: (T, B, N), the logits of the policy that chose the actions.
        action: (T, B), the actions taken, as integers from 0 to N - 1.
        value: (T + 1, B), the value estimates. The last row is the value after the last step.
        reward: (T, B), the rewards.
        weight: (T, B), a factor on each step's terms in all three losses. The default is 1.
        done: (T, B), true on an episode's last step. By default no episode ends.
        gamma: The discount factor.
        lambda_: The decay of the eligibility trace.
        rho_clip_ratio: The cap on the importance ratio that weights each temporal-difference error.
        c_clip_ratio: The cap on the importance ratio in the trace.
        rho_pg_clip_ratio: The cap on the importance ratio in the policy gradient.
        kernel: "torch" is the plain definition, for any dtype and device. "fused" is C on a CPU and Triton on
            CUDA, for float32. "auto" is "fused" where that can run, and otherwise "torch".

    Returns:
        A named tuple of the scalars `policy_loss`, `value_loss` and `entropy_loss`. The last is the mean
        entropy, so minimise `policy_loss + a * value_loss - b * entropy_loss`.

    Raises:
        ValueError: An argument has the wrong shape, device or range, or `kernel="fused"` cannot run.
    """
    settings = dict(
        gamma=gamma,
        lambda_=lambda_,
        rho_clip_ratio=rho_clip_ratio,
        c_clip_ratio=c_clip_ratio,
        rho_pg_clip_ratio=rho_pg_clip_ratio,
    )
    if kernel not in _KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(_KERNELS)}, not {kernel!r}.")
    _check_settings(settings)
    _check_layout("target_logits", target_logits, "T, B, N")
    steps, batch, choices = target_logits.shape
    device = target_logits.device
    _check_tensors((steps, batch, choices), device, behaviour_logits=behaviour_logits)
    _check_tensors((steps + 1, batch), device, value=value)
    _check_tensors((steps, batch), device, action=action, reward=reward, weight=weight, done=done)
    if not _trust_actions:
        _check_actions(action, choices)

    if kernel != "torch":
        obstacle = fused.why_unavailable(target_logits, behaviour_logits, value)
        if obstacle is None:
            return VTraceLoss(
                *fused.losses(
                    target_logits, behaviour_logits, action, value, reward, weight, done, **settings
                )
            )
        if kernel == "fused":
            raise ValueError(f'kernel="fused" cannot run: {obstacle}. Or use kernel="auto".')

    dtype = _working_dtype(target_logits, value)
    taken = action.long().unsqueeze(-1)
    log_probs = target_logits.log_softmax(-1, dtype=dtype)
    # A masked action must add 0 to the entropy, and 0 * -inf is NaN. `threshold` replaces the -inf much
    # faster than `masked_fill` does.
    entropy = -(log_probs.exp() * threshold(log_probs, -math.inf, 0)).sum(-1)
    log_prob = log_probs.gather(-1, taken).squeeze(-1)
    behaviour_log_prob = behaviour_logits.detach().log_softmax(-1, dtype=dtype).gather(-1, taken).squeeze(-1)
    return vtrace_loss_from_log_probs(
        log_prob, behaviour_log_prob, entropy, value, reward, weight, done, **settings
    )


def vtrace_loss_from_log_probs(
    log_prob: Tensor,
    behaviour_log_prob: Tensor,
    entropy: Tensor,
    value: Tensor,
    reward: Tensor,
    weight: Tensor | None = None,
    done: Tensor | None = None,
    *,
    gamma: float = 0.99,
    lambda_: float = 0.95,
    rho_clip_ratio: float = 1.0,
    c_clip_ratio: float = 1.0,
    rho_pg_clip_ratio: float = 1.0,
) -> VTraceLoss:
    """Compute the V-trace losses of any policy, from the log-probabilities of the actions taken.

    `value` is (T + 1, B), and all other tensors are (T, B). `vtrace_loss` describes the shared arguments.

    With v and A from `vtrace_targets`, and w the weight (default 1):

        policy_loss = -mean(w A log_prob);  value_loss = mean(w (V - v)^2);  entropy_loss = mean(w entropy)
    """
    _check_layout("log_prob", log_prob, "T, B")
    _check_tensors(
        log_prob.shape, log_prob.device, behaviour_log_prob=behaviour_log_prob, entropy=entropy, weight=weight
    )
    # An action that the target policy cannot take has a ratio of 0, and so an advantage of 0. Its
    # log-probability of -inf is masked, because it would turn the loss into NaN.
    impossible = log_prob.isneginf()
    log_ratio = (log_prob - behaviour_log_prob).masked_fill(impossible, -math.inf)
    target, advantage = vtrace_targets(
        log_ratio,
        value,
        reward,
        done,
        gamma=gamma,
        lambda_=lambda_,
        rho_clip_ratio=rho_clip_ratio,
        c_clip_ratio=c_clip_ratio,
        rho_pg_clip_ratio=rho_pg_clip_ratio,
    )
    weight = torch.ones_like(target) if weight is None else weight.detach().to(target.dtype)
    return VTraceLoss(
        policy_loss=-(weight * advantage * log_prob.masked_fill(impossible, 0)).mean(),
        value_loss=(weight * (value[:-1] - target).square()).mean(),
        entropy_loss=(weight * entropy).mean(),
    )


@torch.no_grad()
def vtrace_targets(
    log_ratio: Tensor,
    value: Tensor,
    reward: Tensor,
    done: Tensor | None = None,
    *,
    gamma: float = 0.99,
    lambda_: float = 0.95,
    rho_clip_ratio: float = 1.0,
    c_clip_ratio: float = 1.0,
    rho_pg_clip_ratio: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return V-trace's value targets v and advantages A, both of shape (T, B) and without gradient.

    `value`, called V below, is (T + 1, B). The other tensors are (T, B). `log_ratio` is the log of each
    action's probability under the target policy over that under the behaviour policy. rho, c and rho_pg are
    exp(log_ratio), each capped at its clip ratio. `done` marks an episode's last step, and with
    g_t = gamma (1 - done_t):

        D_t = rho_t (r_t + g_t V_{t+1} - V_t) + g_t lambda c_t D_{t+1},  D_T = 0
        v_t = V_t + D_t
        A_t = rho_pg_t (r_t + g_t v_{t+1} - V_t)
    """
    _check_settings(
        dict(
            gamma=gamma,
            lambda_=lambda_,
            rho_clip_ratio=rho_clip_ratio,
            c_clip_ratio=c_clip_ratio,
            rho_pg_clip_ratio=rho_pg_clip_ratio,
        )
    )
    _check_layout("log_ratio", log_ratio, "T, B")
    steps, batch = log_ratio.shape
    _check_tensors((steps + 1, batch), log_ratio.device, value=value)
    _check_tensors((steps, batch), log_ratio.device, reward=reward, done=done)

    dtype = _working_dtype(log_ratio, value)
    ratio = log_ratio.to(dtype).exp()
    value = value.to(dtype)
    reward = reward.to(dtype)
    discount = gamma if done is None else gamma * (1 - done.to(dtype))
    error = ratio.clamp(max=rho_clip_ratio) * (reward + discount * value[1:] - value[:-1])
    trace = discount * lambda_ * ratio.clamp(max=c_clip_ratio)
    corrections = [torch.zeros_like(value[0])]
    for own_error, own_trace in zip(error.flip(0), trace.flip(0), strict=True):
        corrections.append(own_error + own_trace * corrections[-1])
    target = value + torch.stack(corrections[::-1])
    advantage = ratio.clamp(max=rho_pg_clip_ratio) * (reward + discount * target[1:] - value[:-1])
    return target[:-1], advantage


def _working_dtype(policy: Tensor, value: Tensor) -> torch.dtype:
    """Return a dtype of at least float32, since a long recursion in 16 bits would lose most digits."""
    return torch.promote_types(torch.promote_types(policy.dtype, value.dtype), torch.float32)


def _check_settings(settings: dict[str, float]) -> None:
    for name, number in settings.items():
        most = math.inf if name.endswith("clip_ratio") else 1
        if not 0 <= number <= most:
            raise ValueError(f"{name} must be between 0 and {most}, not {number}.")


def _check_layout(name: str, tensor: Tensor, axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.ndim != axes.count(",") + 1 or tensor.numel() == 0:
        raise ValueError(f"{name} must have shape ({axes}) with no empty axis, not {tuple(tensor.shape)}.")


def _check_tensors(shape: tuple[int, ...], device: torch.device, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None and name in ("weight", "done"):
            continue
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
        if tensor.shape != shape:
            hint = " Its last row is the value after the last step." if name == "value" else ""
            raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}.{hint}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; move it to {device}, where the policy is.")


def _check_actions(action: Tensor, choices: int) -> None:
    if action.is_floating_point() or action.is_complex():
        raise ValueError(f"action must hold integers, not {action.dtype}.")
    # The smallest and largest action are read in one transfer, which is the loss's only wait for a GPU.
    low, high = torch.stack(action.long().aminmax()).tolist()
    if low < 0 or high >= choices:
        raise ValueError(f"action must be between 0 and {choices - 1}, but holds {low if low < 0 else high}.")
