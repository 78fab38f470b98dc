"""Student's t, for the 95% interval of a mean. It needs no torch."""

import numpy as np


def t_95(count: int) -> float:
    """How many standard errors the interval reaches from the mean of `count` values, 2 or more."""
    # With t = sqrt(freedom) tan(angle), the angle's density is cos(angle) ** (freedom - 1).
    freedom = count - 1
    edges = np.linspace(0, np.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))
