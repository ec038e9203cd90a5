"""A design with known counterfactuals and a causal order within each step: need, then score, then rank.

z shifts all three states and multiplies the effect of need on score. With `bent`, score and rank are nonlinear in
their parents.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

STATES = ["need", "score", "rank"]


@dataclass(frozen=True)
class Chain:
    people: int
    steps: int
    seed: int
    bent: bool = False

    def simulate_table(self) -> pd.DataFrame:
        z, action, _, reward_noise = self._draw_noise()
        states = self._simulate_states(z, {})
        columns = {"id": np.arange(self.people)[:, None], "t": np.arange(self.steps), "z": z[:, None]}
        columns |= dict(zip(STATES, states)) | {
            "action": action,
            "reward": compute_mean_reward(states, action) + reward_noise,
        }
        return pd.DataFrame({name: np.broadcast_to(values, action.shape).ravel() for name, values in columns.items()})

    def compute_worlds(self, resolving: Collection[str] = ()) -> np.ndarray:
        """Return the true states, shape (levels, rows, states); the `resolving` states keep their factual values."""
        factual = self._simulate_states(self._draw_noise()[0], {})
        fixed_states = {j: factual[j] for j, name in enumerate(STATES) if name in resolving}
        return np.array([self._simulate_states(np.full(self.people, z), fixed_states).reshape(3, -1).T for z in (0, 1)])

    def compute_rmse(self, counterfactuals: np.ndarray, resolving: Collection[str] = ()) -> float:
        """Return the RMSE of `counterfactuals` over all states that are not `resolving`, in SDs."""
        return float(np.sqrt(np.mean(self.compute_state_rmses(counterfactuals, resolving) ** 2)))

    def compute_state_rmses(self, counterfactuals: np.ndarray, resolving: Collection[str] = ()) -> np.ndarray:
        """Return the RMSE in the counterfactual world of each state that is not `resolving`, in SDs."""
        table = self.simulate_table()
        errors = (counterfactuals - self.compute_worlds(resolving))[1 - table["z"], np.arange(len(table))]
        return (np.sqrt((errors**2).mean(axis=0)) / table[STATES].std().to_numpy())[~np.isin(STATES, list(resolving))]

    def _draw_noise(self) -> tuple[np.ndarray, ...]:
        """Return z, the actions, the state noise and the reward noise, which are determined by the seed."""
        rng = np.random.default_rng(self.seed)
        shape = (self.people, self.steps)
        z = rng.integers(2, size=self.people)
        return z, 1 * (rng.random(shape) < 0.4 + 0.2 * z[:, None]), rng.normal(size=(3, *shape)), rng.normal(size=shape)

    def _simulate_states(self, z: np.ndarray, fixed_states: dict[int, np.ndarray]) -> np.ndarray:
        """Return the states under `z`, shape (states, people, steps); `fixed_states` overrides states by index."""
        _, action, noise, _ = self._draw_noise()
        states = np.zeros(noise.shape)
        curve: Callable[[Any], Any] = (lambda x: 1.5 * np.tanh(x) + 0.1 * x**2) if self.bent else lambda x: x
        for t in range(self.steps):
            current = states[:, :, t]
            previous = states[:, :, t - 1] * (t > 0)
            treated = action[:, t - 1] * (t > 0)
            for j in range(3):
                mean = (
                    0.7 * z - 0.4 * treated,
                    (0.4 + 0.6 * z) * curve(current[0]) + 0.3 * z,
                    0.5 * curve(current[1]) - 0.3 * z,
                )[j]
                current[j] = fixed_states[j][:, t] if j in fixed_states else 0.4 * previous[j] + mean + noise[j, :, t]
        return states


def compute_mean_reward(states: np.ndarray, action: np.ndarray) -> np.ndarray:
    return action * (states[1] - 0.5) + 0.3 * states[0]


@dataclass(frozen=True)
class ThresholdRule:
    """A policy that takes action 1 if the state at index `state` exceeds `cut`."""

    state: int
    cut: float

    def act(self, xt: np.ndarray, **unused: Any) -> np.ndarray:
        return 1 * (xt[:, self.state] > self.cut)

    def compute_cf_metric(self, worlds: np.ndarray) -> float:
        return float((self.act(worlds[0]) != self.act(worlds[1])).mean())
