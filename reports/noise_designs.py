"""Designs whose noise depends on the history, either alike in both groups or differently."""

from collections.abc import Callable

import numpy as np

import cfstat

Noise = Callable[..., np.ndarray]


def build_design(compute_noise: Noise, shift: float = 0.0) -> cfstat.Environment:
    """Return a design in which x' = 0.4 x + shift z + compute_noise(...), and y is autoregressive with normal noise.

    `compute_noise` takes by name: `u` and `v`, the normal draws of x and y; `sign`, -1 or 1 by group; `x`; `y`; `action`;
    a normal `trait`; and `last`, the previous `u`. The logged action depends on z and on x.
    """

    def compute_next_state(state, action, z, u):
        x, y, trait, last = state.T
        noise = compute_noise(u=u[:, 0], v=u[:, 1], sign=2 * z - 1, x=x, y=y, action=action, trait=trait, last=last)
        return np.column_stack([0.4 * x + shift * z + noise, 0.4 * y + u[:, 1], trait, u[:, 0]])

    return cfstat.Environment(
        lambda z, u: np.column_stack([u[:, 0] + shift * z, u[:, 1:3], u[:, 0]]),
        compute_next_state,
        lambda state, action, z, u: action * state[:, 0] + u,
        behaviour=lambda state, z: 1 / (1 + np.exp(1 - 2 * z - 0.5 * state[:, 0])),
        states=["x", "y"],
        hidden=["trait", "last"],
        horizon=8,
    )


def compute_volatility(trait: np.ndarray, log_sd: np.ndarray | float) -> np.ndarray:
    """Return a log-normal scale whose mean square is 1."""
    return np.exp(log_sd * trait - log_sd**2)


# The additive model's counterfactuals are correct, although the noise is not identically distributed.
HARMLESS = {
    "shared volatility mixture": build_design(lambda u, trait, **_: u * compute_volatility(trait, 0.5), shift=1),
    "spread by action": build_design(lambda u, action, **_: u * (1 + action), shift=1),
    "correlated states": build_design(lambda u, v, **_: 0.9 * v + 0.4 * u, shift=1),
    "shared fine effect": build_design(lambda u, x, **_: u + 0.7 * np.sin(12 * x)),
}
HARMFUL = {
    "volatility mixture in one group": build_design(
        lambda u, trait, sign, **_: u * compute_volatility(trait, 0.3 * (sign > 0))
    ),
    "fine effect of z": build_design(lambda u, x, sign, **_: u + 0.5 * sign * np.sin(15 * x)),
    "shared fine effect of a shifted state": build_design(lambda u, x, **_: u + 0.7 * np.sin(12 * x), shift=0.25),
    "fine effect of another state": build_design(lambda u, y, sign, **_: u + 0.4 * sign * np.sin(10 * y)),
    "checkerboard of two states": build_design(
        lambda u, x, y, sign, **_: u + 0.6 * sign * np.sin(3 * x) * np.sin(3 * y)
    ),
    "volatility clustering in one group": build_design(
        lambda u, last, sign, **_: u * np.where(sign > 0, np.sqrt(0.6 + 0.4 * last**2), 1)
    ),
    "skew by group and action": build_design(
        lambda u, sign, action, **_: 0.95 * u + 0.2 * sign * (2 * action - 1) * (u**2 - 1)
    ),
    "uncorrelated dependence between states": build_design(lambda u, v, sign, **_: 0.9 * u + 0.3 * sign * (v**2 - 1)),
}
