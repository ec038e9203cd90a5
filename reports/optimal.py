"""Study of the gap between the "full" policy and the optimal stationary policy, on designs with one state.

python reports/optimal.py [--replications 20] [--jobs 2] prints the table that accuracy.py includes.
"""

import argparse
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import ndtri

import cfstat
from cfstat.experiments import run_tasks

PERSON_COUNT = 1000


def build_window_design() -> cfstat.Environment:
    """Return a design in which treatment helps within an interval of the state that differs by group."""
    return cfstat.Environment(
        lambda z, u: 0.5 * z + u,
        lambda s, a, z, u: 0.6 * s - 0.3 * a + 0.4 * z + 0.8 * u,
        lambda s, a, z, u: 0.1 * s + a * (2 * np.exp(-((s - 1.2 * z + 0.4) ** 2)) - 0.9) + 0.5 * u,
    )


def build_investment_design() -> cfstat.Environment:
    """Return a design in which treatment has an immediate cost and a delayed benefit that saturates earlier in one
    group.
    """
    return cfstat.Environment(
        lambda z, u: u,
        lambda s, a, z, u: 0.75 * s + a * (0.9 - 0.3 * z) - 0.3 + 0.5 * u,
        lambda s, a, z, u: np.tanh(s + 0.8 * z) - 0.6 * a + 0.5 * u,
        behaviour=lambda s, z: 1 / (1 + np.exp(0.4 * s)),
    )


def build_periodic_design() -> cfstat.Environment:
    """Return a design with three groups and three actions, whose effects are non-monotonic in the state."""
    return cfstat.Environment(
        lambda z, u: 0.4 * (z - 1) + u,
        lambda s, a, z, u: 0.5 * s + 0.3 * (a - 1) + 0.2 * (z - 1) + u,
        lambda s, a, z, u: (a == 1) * np.sin(1.3 * s + z) + (a == 2) * (0.5 * np.abs(s) - 0.2 * z - 0.3) + 0.5 * u,
        levels=(0, 1, 2),
        actions=(0, 1, 2),
    )


DESIGNS: dict[str, Callable[[], cfstat.Environment]] = {
    "root": cfstat.root_design,
    "window": build_window_design,
    "investment": build_investment_design,
    "waves": build_periodic_design,
}


def solve_optimal_policy(design: cfstat.Environment, gamma: float = 0.9) -> Callable[[pd.DataFrame], np.ndarray]:
    """Return the optimal stationary policy, by value iteration on a grid. Levels and actions must be 0, 1, ..."""
    grid = np.linspace(-8, 8, 801)
    noise = ndtri((np.arange(101) + 0.5) / 101)
    optimal_actions = []
    for z in design.levels:
        rewards = np.array([design.reward(grid, a, z, 0.0) for a in design.actions])
        next_states = np.array([design.transition(grid[:, None], a, z, noise) for a in design.actions])
        q = rewards
        for _ in range(100):
            q = rewards + gamma * np.interp(next_states, grid, q.max(axis=0)).mean(axis=2)
        optimal_actions.append(q.argmax(axis=0))
    table = np.array(optimal_actions)
    return lambda history: table[history["z"], np.searchsorted(grid[:-1] + 0.01, history["state"])]


def compute_true_value(policy: object, design: cfstat.Environment) -> float:
    return cfstat.policy_value(policy, design, people=20_000, seed=1).estimate


def run_replication(task: tuple[str, int]) -> dict[str, object]:
    name, seed = task
    design = DESIGNS[name]()
    table = cfstat.simulate(design, PERSON_COUNT, seed=seed)
    full, fair = (cfstat.fit_policy(table, method=method, seed=seed, tolerance=None) for method in ("full", "fair"))
    values = {"full": compute_true_value(full, design), "fair": compute_true_value(fair, design)}
    return {"design": name, **values, "CF metric of fair": cfstat.cf_metric(fair, design, seed=1).estimate}


def compare_with_optimum(replications: int, job_count: int, first_seed: int = 70_000) -> pd.DataFrame:
    """Return the mean values of the random, optimal, "full" and "fair" policies for each design."""
    tasks = [(name, first_seed + i) for name in DESIGNS for i in range(replications)]
    results = pd.DataFrame(run_tasks(run_replication, tasks, n_jobs=job_count)).groupby("design", sort=False).mean()
    for name, factory in DESIGNS.items():
        design = factory()
        random_policy = cfstat.fit_policy(cfstat.simulate(design, 50), method="random")
        results.loc[name, ["random", "best"]] = (
            compute_true_value(random_policy, design),
            compute_true_value(solve_optimal_policy(design), design),
        )
    results["% short of the best"] = (results["best"] - results["full"]) / (results["best"] - results["random"])
    return results[["random", "best", "full", "% short of the best", "fair", "CF metric of fair"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    print(compare_with_optimum(arguments.replications, arguments.jobs).to_string())
