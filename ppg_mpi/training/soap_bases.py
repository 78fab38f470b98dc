"""The eigenbases of SOAP's covariances: found exactly at first, and then refined by orthogonal iteration."""

from typing import Any

import torch

# A Side is a weight's state in the optimiser, and the number of one of that weight's rotated sides.
Side = tuple[dict[str, Any], int]
# DAMPING, as a share of a covariance's trace, is added to all of its eigenvalues, which moves no eigenvector.
# It exceeds float32's rounding errors, and keeps the squared condition number within the reach of float64.
DAMPING = 1e-6


def find_basis(state: dict[str, Any], side: int) -> None:
    """Add a side's first basis to the state, with the eigenvectors in the order of falling eigenvalues."""
    covariance = state[f"covariance{side}"]
    # `eigh` runs in float64, since in float32 it can fail on the low-rank covariance of a single gradient.
    eigenvectors = torch.linalg.eigh(covariance.double()).eigenvectors
    state[f"basis{side}"] = eigenvectors.flip(1).to(covariance.dtype).contiguous()


def refine_bases(sides: list[Side]) -> None:
    """Make one step of orthogonal iteration on each basis, in place."""
    for state, side in sides:
        basis = state[f"basis{side}"]
        product = state[f"covariance{side}"] @ basis
        # The basis vectors are sorted by falling eigenvalue, as QR iteration needs, and the
        # second moments with them.
        order = (basis * product).sum(0).argsort(descending=True, stable=True)
        state["square"].copy_(state["square"].index_select(side, order))
        basis.copy_(torch.linalg.qr(product[:, order]).Q)


def refine_bases_together(sides: list[Side]) -> None:
    """Do the work of `refine_bases` in one batch, since a GPU is slow at many small QR decompositions.

    Each matrix is padded to the largest size, and orthonormalised through the Cholesky factor of its Gram
    matrix. The results differ in the vectors' signs, which SOAP's step does not depend on, and in that
    directions with eigenvalues below the damping converge more slowly.
    """
    own_bases = [state[f"basis{side}"] for state, side in sides]
    sizes = [len(basis) for basis in own_bases]
    identity = torch.eye(max(sizes), dtype=torch.float64, device=own_bases[0].device)
    bases = identity.repeat(len(sides), 1, 1)
    # The padding gets a negative eigenvalue, so that it is sorted last.
    covariances = -bases
    for index, ((state, side), size) in enumerate(zip(sides, sizes, strict=True)):
        bases[index, :size, :size] = own_bases[index]
        covariances[index, :size, :size] = state[f"covariance{side}"]
    diagonals = covariances.diagonal(dim1=1, dim2=2)
    traces = diagonals.clamp(min=0).sum(1, keepdim=True)
    diagonals += DAMPING * traces * (diagonals >= 0) + (traces == 0) * (diagonals >= 0)

    products = covariances @ bases
    orders = (bases * products).sum(1).argsort(dim=1, descending=True, stable=True)
    products = products.take_along_dim(orders.unsqueeze(1), 2)
    products /= products.norm(dim=1, keepdim=True)
    factors, failures = torch.linalg.cholesky_ex(products.mT @ products)
    refined = torch.linalg.solve_triangular(factors.mT, products, upper=True, left=False)
    # A basis whose decomposition has failed is only sorted.
    refined = refined.where(failures.view(-1, 1, 1) == 0, bases.take_along_dim(orders.unsqueeze(1), 2))
    for index, ((state, side), size) in enumerate(zip(sides, sizes, strict=True)):
        state["square"].copy_(state["square"].index_select(side, orders[index, :size]))
        own_bases[index].copy_(refined[index, :size, :size])
