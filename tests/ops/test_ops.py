import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions, tensor

from ppg_mpi.ops.distributions import Categorical, DiagonalGaussian, Mixed, MultiCategorical
from ppg_mpi.ops.gae import gae
from ppg_mpi.parallel.moments import Moments


def test_gae_by_hand():
    value, reward = tensor([[1.0], [2], [4], [8]]), tensor([[1.0], [1], [1]])
    done = tensor([[False], [True], [False]])
    assert gae(value, reward, done, gamma=0.5, lambda_=0.5).flatten().tolist() == [0.75, -1, 1]


def in_torch(distribution, params):
    """The same distribution from torch, as one object for each part of the action."""
    if isinstance(distribution, DiagonalGaussian):
        means, log_stds = params.chunk(2, -1)
        return [distributions.Normal(mean, std) for mean, std in zip(means.T, log_stds.exp().T, strict=True)]
    sizes = getattr(distribution, "sizes", [distribution.size])
    return [distributions.Categorical(logits=logits) for logits in params.split(list(sizes), -1)]


KINDS = [(Categorical(5), 5), (MultiCategorical((2, 4, 1)), 7), (DiagonalGaussian(3), 6)]


@pytest.mark.parametrize(("distribution", "width"), KINDS)
@given(seed=st.integers(0, 2**31))
def test_distributions_agree_with_torchs(distribution, width, seed):
    rng = np.random.default_rng(seed)
    old, new = tensor(rng.normal(size=(2, 6, width)))
    action = distribution.sample(old, tensor(distribution.noise(rng, 6)).double())
    log_prob, entropy = distribution.log_prob_and_entropy(new, action)
    olds, news, parts = in_torch(distribution, old), in_torch(distribution, new), action.reshape(6, -1).T
    torch.testing.assert_close(log_prob, sum(d.log_prob(a) for d, a in zip(news, parts, strict=True)))
    assert distribution.log_prob(new, action).equal(log_prob)
    torch.testing.assert_close(entropy, sum(d.entropy() for d in news))
    torch.testing.assert_close(distribution.kl(old, new), sum(map(distributions.kl_divergence, olds, news)))


@pytest.mark.parametrize(("distribution", "width"), KINDS)
def test_samples_follow_the_distribution(distribution, width):
    """The mean of -log p over samples is the entropy only if they come from p."""
    rng = np.random.default_rng(0)
    params = tensor(rng.normal(size=width)).float().expand(40_000, -1)
    action = distribution.sample(params, tensor(distribution.noise(rng, 40_000)))
    log_prob, entropy = distribution.log_prob_and_entropy(params, action)
    assert -log_prob.mean().item() == pytest.approx(entropy[0].item(), abs=0.02)


@given(st.lists(st.lists(st.floats(-100, 100), max_size=5), min_size=1, max_size=4).filter(any))
def test_pooled_moments_are_those_of_the_whole(parts):
    pooled, whole = sum(map(Moments.of, parts), Moments()), np.concatenate(parts)
    assert (pooled.mean, pooled.variance) == pytest.approx((whole.mean(), whole.var()), abs=1e-8)


def test_a_logit_of_minus_infinity_gives_no_nan():
    logits = torch.tensor([[0, -torch.inf, 0]], requires_grad=True)
    _, entropy = Categorical(3).log_prob_and_entropy(logits, torch.tensor([0]))
    kl = Categorical(3).kl(logits.detach(), logits)
    (entropy + kl).backward()
    assert (entropy.item(), kl.item()) == (pytest.approx(np.log(2)), 0) and logits.grad.isfinite().all()


def test_mixed_actions_are_a_product_of_distributions():
    generator, mixed = torch.Generator().manual_seed(0), Mixed(MultiCategorical((3,)), DiagonalGaussian(2))
    old, new = torch.randn(2, 6, 7, generator=generator)
    action = mixed.sample(new, torch.from_numpy(mixed.noise(np.random.default_rng(0), 6)))
    theirs = torch.distributions
    (old_choice, old_normal), (choice, normal) = (
        (theirs.Categorical(logits=p[:, :3]), theirs.Normal(p[:, 3:5], p[:, 5:].exp())) for p in (old, new)
    )
    log_prob = choice.log_prob(action[:, 0]) + normal.log_prob(action[:, 1:]).sum(1)
    torch.testing.assert_close(
        mixed.log_prob_and_entropy(new, action), (log_prob, choice.entropy() + normal.entropy().sum(1))
    )
    torch.testing.assert_close(
        mixed.kl(old, new),
        theirs.kl_divergence(old_choice, choice) + theirs.kl_divergence(old_normal, normal).sum(1),
    )
