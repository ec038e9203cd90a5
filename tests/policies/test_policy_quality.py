"""The value of learned policies in the environment that generated their data."""

import numpy as np
import pytest

import cfstat

DOSE_COUNT_DESIGN = cfstat.Environment(
    lambda z, u: np.column_stack([z + u[:, 0], np.zeros(len(z))]),
    lambda s, a, z, u: np.column_stack([0.5 * s[:, 0] + 0.5 * z - 0.2 * a + 0.8 * u[:, 0], s[:, 1] + a]),
    lambda s, a, z, u: 1 + (s[:, 0] - 0.7) * a + 0.5 * u,
    states=["state", "doses"],
    horizon=4,
)


def estimate_value(policy, design):
    return cfstat.policy_value(policy, design, people=4000).estimate


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_policy_keeps_gain_with_treatment_count_state(seed):
    table = cfstat.simulate(DOSE_COUNT_DESIGN, 300, horizon=5, seed=seed).dropna()
    panel = cfstat.Panel(table, state=DOSE_COUNT_DESIGN.states)
    random_value = estimate_value(cfstat.fit_policy(panel, method="random"), DOSE_COUNT_DESIGN)
    reference_gain = (
        estimate_value(lambda history: (history["state"] > 0.8).astype(int), DOSE_COUNT_DESIGN) - random_value
    )
    for method, min_share in (("full", 0.9), ("fair", 0.7)):
        policy = cfstat.fit_policy(panel, method=method, tolerance=None)
        assert policy.converged
        assert estimate_value(policy, DOSE_COUNT_DESIGN) - random_value > min_share * reference_gain


def test_full_policy_fits_level_specific_splines():
    design = cfstat.root_design()  # with splines shared by both groups, the value is about 1.83
    policy = cfstat.fit_policy(cfstat.simulate(design, 1000, seed=0), method="full")
    assert cfstat.policy_value(policy, design, people=40_000).estimate > 2.15
