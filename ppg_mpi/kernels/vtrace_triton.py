"""The V-trace passes for CUDA, which need Triton. The docstring of vtrace.py describes them."""
# mypy: allow-untyped-defs
# Triton interprets a kernel's type annotations, so only the compile-time constants are annotated.

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # TILE is the number of logits that one Triton program holds at a time.
SCAN_STEPS = 128
SCAN_COLUMNS = 8


def forward(
    target_logits: Tensor,
    behaviour_logits: Tensor,
    action: Tensor,
    value: Tensor,
    reward: Tensor,
    weight: Tensor | None,
    done: Tensor | None,
    settings: tuple[float, ...],
    notes: Tensor,
) -> tuple[Tensor, ...]:
    """Return the policy, value and entropy losses, and fill `notes`, (5, T, B), for `backward`."""
    steps, batch, choices = target_logits.shape
    rows = steps * batch
    tile_rows, tile_choices = _tile(choices)
    scans = triton.cdiv(batch, SCAN_COLUMNS)
    log_prob, ratio = value.new_empty(2, rows)
    parts = value.new_empty(3, scans)
    top, log_sum, entropy, policy_slope, value_slope = notes
    with torch.cuda.device_of(value):
        _softmax_rows[(triton.cdiv(rows, tile_rows),)](
            *(target_logits, behaviour_logits, action, top, log_sum, entropy, log_prob, ratio),
            *(rows, choices, tile_rows, tile_choices),
        )
        _scan_columns[(scans,)](
            *(log_prob, ratio, entropy, value, reward, weight, done, policy_slope, value_slope, parts),
            *(*settings, 1 / rows, steps, batch, SCAN_STEPS, SCAN_COLUMNS),
        )
    return tuple(part.sum() for part in parts)


def backward(
    target_logits: Tensor,
    action: Tensor,
    weight: Tensor | None,
    notes: Tensor,
    upstream: tuple[Tensor, ...],
    logits_grad: Tensor,
    value_grad: Tensor,
) -> None:
    """Fill `logits_grad`, (T, B, N), and `value_grad`, (T + 1, B). `upstream` has the losses' gradients."""
    steps, batch, choices = target_logits.shape
    rows = steps * batch
    tile_rows, tile_choices = _tile(choices)
    with torch.cuda.device_of(notes):
        _gradient_rows[(triton.cdiv(rows + batch, tile_rows),)](
            *(target_logits, action, weight, *notes, *upstream, logits_grad, value_grad),
            *(1 / rows, rows, batch, choices, tile_rows, tile_choices),
        )


def _tile(choices: int) -> tuple[int, int]:
    width = min(triton.next_power_of_2(choices), TILE)
    return TILE // width, width


@triton.jit
def _softmax(logits, row, live, action, choices, ROWS: tl.constexpr, CHOICES: tl.constexpr):
    """Per row: the top logit, log sum exp(logit - top), the entropy and the action's log-probability."""
    start = logits + row * choices
    tops = tl.full((ROWS, CHOICES), -float("inf"), tl.float32)
    for first in range(0, choices, CHOICES):
        choice = first + tl.arange(0, CHOICES)[None, :]
        tile = tl.load(start[:, None] + choice, live[:, None] & (choice < choices), other=-float("inf"))
        tops = tl.maximum(tops, tile)
    top = tl.where(live, tl.max(tops, 1), 0.0)
    sums = tl.zeros((ROWS, CHOICES), tl.float32)
    moments = tl.zeros((ROWS, CHOICES), tl.float32)
    for first in range(0, choices, CHOICES):
        choice = first + tl.arange(0, CHOICES)[None, :]
        tile = tl.load(start[:, None] + choice, live[:, None] & (choice < choices), other=-float("inf"))
        shifted = tile - top[:, None]
        odds = tl.exp(shifted)
        sums += odds
        moments += odds * tl.where(odds > 0, shifted, 0.0)
    total = tl.where(live, tl.sum(sums, 1), 1.0)
    log_sum = tl.log(total)
    taken = tl.load(start + action, live, other=0.0)
    return top, log_sum, log_sum - tl.sum(moments, 1) / total, (taken - top) - log_sum


@triton.jit
def _softmax_rows(
    target_logits,
    behaviour_logits,
    actions,
    tops,
    log_sums,
    entropies,
    log_probs,
    ratios,
    rows,
    choices,
    ROWS: tl.constexpr,
    CHOICES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    action = tl.load(actions + row, live, other=0)
    top, log_sum, entropy, log_prob = _softmax(target_logits, row, live, action, choices, ROWS, CHOICES)
    _, _, _, behaviour_log_prob = _softmax(behaviour_logits, row, live, action, choices, ROWS, CHOICES)
    impossible = log_prob == -float("inf")
    log_prob = tl.where(impossible, 0.0, log_prob)
    tl.store(tops + row, top, live)
    tl.store(log_sums + row, log_sum, live)
    tl.store(entropies + row, entropy, live)
    tl.store(log_probs + row, log_prob, live)
    tl.store(ratios + row, tl.where(impossible, 0.0, tl.exp(log_prob - behaviour_log_prob)), live)


@triton.jit
def _cap(ratio, clip_ratio):
    # tl.where keeps a NaN ratio, which tl.minimum would hide.
    return tl.where(ratio > clip_ratio, clip_ratio, ratio)


@triton.jit
def _step(ratios, values, rewards, dones, at, live, gamma, batch):
    """Return the importance ratio, the discount g and the TD error r + g V' - V. Masked ratios are 0."""
    discount = tl.full(at.shape, 1.0, tl.float32) * gamma
    if dones is not None:
        discount *= 1 - tl.load(dones + at, live, other=0.0)
    ahead = tl.load(rewards + at, live, other=0.0) + discount * tl.load(values + at + batch, live, other=0.0)
    return tl.load(ratios + at, live, other=0.0), discount, ahead - tl.load(values + at, live, other=0.0)


@triton.jit
def _compose(first_scale, first_shift, scale, shift):
    return scale * first_scale, scale * first_shift + shift


@triton.jit
def _scan_columns(
    log_probs,
    ratios,
    entropies,
    values,
    rewards,
    weights,
    dones,
    policy_slopes,
    value_slopes,
    parts,
    gamma,
    lambda_,
    rho_clip,
    c_clip,
    rho_pg_clip,
    per_row,
    steps,
    batch,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Compute the V-trace recursion for D_t, the value target minus the value, and the losses.

    Each step maps D_{t+1} to D_t by a scale and a shift. Such maps compose, so a parallel scan over time
    works.
    """
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    back = tl.arange(0, STEPS)[:, None]
    carried = tl.zeros((COLUMNS,), tl.float32)
    policy_loss = tl.zeros((STEPS, COLUMNS), tl.float32)
    value_loss = tl.zeros((STEPS, COLUMNS), tl.float32)
    entropy_loss = tl.zeros((STEPS, COLUMNS), tl.float32)
    for finished in range(0, steps, STEPS):
        t = steps - 1 - finished - back
        at = t.to(tl.int64) * batch + column
        live = (t >= 0) & (column < batch)
        # The scan is offset by one step, because the advantage at t needs V-trace's correction to the value
        # at t+1. The correction at t is derived from that.
        ratio, discount, error = _step(
            ratios, values, rewards, dones, at + batch, live & (t + 1 < steps), gamma, batch
        )
        scale, shift = tl.associative_scan(
            (discount * lambda_ * _cap(ratio, c_clip), _cap(ratio, rho_clip) * error), 0, _compose
        )
        later = scale * carried[None, :] + shift
        carried = tl.sum(tl.where(back == STEPS - 1, later, 0.0), 0)

        ratio, discount, error = _step(ratios, values, rewards, dones, at, live, gamma, batch)
        correction = _cap(ratio, rho_clip) * error + discount * lambda_ * _cap(ratio, c_clip) * later
        advantage = _cap(ratio, rho_pg_clip) * (error + discount * later)
        share = tl.where(live, per_row, 0.0)
        if weights is not None:
            share *= tl.load(weights + at, live, other=0.0)
        tl.store(policy_slopes + at, -share * advantage, live)
        tl.store(value_slopes + at, -2 * share * correction, live)
        policy_loss -= share * advantage * tl.load(log_probs + at, live, other=0.0)
        value_loss += share * correction * correction
        entropy_loss += share * tl.load(entropies + at, live, other=0.0)
    part = parts + tl.program_id(0)
    tl.store(part, tl.sum(policy_loss))
    tl.store(part + tl.num_programs(0), tl.sum(value_loss))
    tl.store(part + 2 * tl.num_programs(0), tl.sum(entropy_loss))


@triton.jit
def _gradient_rows(
    logits,
    actions,
    weights,
    tops,
    log_sums,
    entropies,
    policy_slopes,
    value_slopes,
    policy_upstream,
    value_upstream,
    entropy_upstream,
    logits_grad,
    value_grad,
    per_row,
    rows,
    batch,
    choices,
    ROWS: tl.constexpr,
    CHOICES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    value_slope = tl.load(value_slopes + row, row < rows, other=0.0)
    tl.store(value_grad + row, tl.load(value_upstream) * value_slope, row < rows + batch)

    row = row[:, None]
    live = row < rows
    action = tl.load(actions + row, live, other=0)
    top = tl.load(tops + row, live, other=0.0)
    log_sum = tl.load(log_sums + row, live, other=0.0)
    entropy = tl.load(entropies + row, live, other=0.0)
    by_log_prob = tl.load(policy_upstream) * tl.load(policy_slopes + row, live, other=0.0)
    by_entropy = tl.where(live, tl.load(entropy_upstream) * per_row, 0.0)
    if weights is not None:
        by_entropy *= tl.load(weights + row, live, other=0.0)
    for first in range(0, choices, CHOICES):
        choice = first + tl.arange(0, CHOICES)[None, :]
        inside = live & (choice < choices)
        log_prob = (tl.load(logits + row * choices + choice, inside, other=-float("inf")) - top) - log_sum
        prob = tl.exp(log_prob)
        grad = by_log_prob * (tl.where(choice == action, 1.0, 0.0) - prob)
        grad -= by_entropy * prob * (tl.where(prob > 0, log_prob, 0.0) + entropy)
        tl.store(logits_grad + row * choices + choice, grad, inside)
