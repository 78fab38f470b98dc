"""What the fused encoder's tests share."""

import torch

from ppg_mpi.models.impala import ImpalaEncoder


def encoder_with_biases(*shape, seed=0, **options):
    """A fused encoder with no bias left at zero, as after training."""
    torch.manual_seed(seed)
    encoder = ImpalaEncoder(*shape, kernel="fused", **options)
    for name, parameter in encoder.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.05)
    return encoder


def noise(count, obs_shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, *obs_shape), dtype=torch.uint8, generator=generator)


def loss_of(features):
    """Gives every feature of every frame a different gradient."""
    return (features * torch.randn(features.shape, generator=torch.Generator().manual_seed(1))).sum()


def gradients(encoder):
    return {name: parameter.grad for name, parameter in encoder.named_parameters()}


def evaluate(encoder, frames):
    """The features and every gradient, by name."""
    encoder.zero_grad()
    features = encoder(frames)
    loss_of(features).backward()
    return {"features": features.detach(), **gradients(encoder)}
