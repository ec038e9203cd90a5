"""Values in an environment whose dynamics are known."""

import numpy as np

from cfstat.estimation.value.result import JointValueEstimate
from cfstat.estimation.value.rollout_estimator import compute_level_means
from cfstat.policies.adapters import Actor
from cfstat.simulation import Environment


def estimate_values_in_environment(
    environment: Environment, actors: list[Actor], person_count: int, horizon: int | None, gamma: float, seed: int
) -> JointValueEstimate:
    """Simulate `person_count` people under each of `actors`, on the same noise."""
    runs = [environment.run_policy(actor.advance, person_count, horizon, seed) for actor in actors]
    returns = np.array([sum(gamma**step * moment.reward for step, moment in enumerate(run)) for run in runs])
    level = runs[0][0].observations.z
    estimates = compute_level_means(returns, level, len(environment.levels))
    masks = [np.ones(person_count, dtype=bool), *(level == code for code in range(len(environment.levels)))]
    residuals = [returns[:, mask] - mean[:, None] for mask, mean in zip(masks, estimates.T)]
    covariance = np.array([block @ block.T / max(block.shape[1] * (block.shape[1] - 1), 1) for block in residuals])
    method = f"In an environment; {person_count:,} simulated people, {len(runs[0])} steps, gamma = {gamma:g}."
    optimism = np.zeros(len(actors))
    doubts = ((),) * len(actors)
    return JointValueEstimate(environment.schema, estimates, covariance, optimism, person_count - 1, method, doubts)
