"""Comparing the encoder's Triton kernels with torch, on this GPU, before a run relies on them."""

import copy

import torch
from torch import Tensor

from ppg_mpi.kernels import gpu_encoder
from ppg_mpi.models.impala import ImpalaEncoder

FRAMES = 16
# TOLERANCES holds each precision's largest relative error, for the last feature map and for a gradient. The
# second is wider, since rounding can flip a maximum or a ReLU, which moves a gradient by much more.
TOLERANCES = {"float32": (1e-4, 2e-2), "tf32": (2e-2, 0.15), "bf16": (5e-2, 0.4)}


def why_the_kernels_fail(encoder: ImpalaEncoder, precision: str) -> str | None:
    """Run the kernels on random frames. Return how they failed or differed from torch, or None."""
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(256, (FRAMES, *encoder.obs_shape), generator=generator, dtype=torch.uint8)
    try:
        of_map, *of_gradients = relative_errors(encoder, frames.to(encoder.dense.weight.device), precision)
    # Triton compiles at the first call, which needs a C compiler, a writable cache and enough shared memory.
    except Exception as error:
        return f"Triton cannot run here: {error!r:.200}"
    map_limit, gradient_limit = TOLERANCES[precision]
    if of_map <= map_limit and all(error <= gradient_limit for error in of_gradients):
        return None
    return "the Triton kernels differ from torch on this GPU"


def relative_errors(encoder: ImpalaEncoder, frames: Tensor, precision: str) -> list[float]:
    """Return the kernels' errors against torch in float64: in the last map, and then in each gradient."""
    encoder = copy.deepcopy(encoder).requires_grad_()
    with gpu_encoder.using(precision):
        found = _map_and_gradients(encoder, frames)
    with gpu_encoder.using(None):
        expected = _map_and_gradients(encoder.double(), frames)
    pairs = zip(found, expected, strict=True)
    return [float((ours - exact).norm() / exact.norm().clamp(min=1e-30)) for ours, exact in pairs]


@torch.enable_grad()
def _map_and_gradients(encoder: ImpalaEncoder, frames: Tensor) -> list[Tensor]:
    last_map = encoder.last_map(frames).double()
    upstream = torch.randn(last_map.shape, generator=torch.Generator().manual_seed(0))
    weights = [weight for name, weight in encoder.named_parameters() if name.startswith("stack")]
    return [last_map.detach(), *torch.autograd.grad(last_map, weights, upstream.to(last_map))]
