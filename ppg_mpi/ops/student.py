"""Student's t distribution, for the 95% confidence interval of a mean. This module does not import torch."""

import numpy as np


def t_95(count: int) -> float:
    """Return the half-width, in standard errors, of the 95% interval of a mean of `count` >= 2 values."""
    # Student's t quantile is found by numerical integration. After the substitution t = sqrt(freedom)
    # tan(angle), the angle's density is proportional to cos(angle) ** (freedom - 1).
    freedom = count - 1
    edges = np.linspace(0, np.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))
