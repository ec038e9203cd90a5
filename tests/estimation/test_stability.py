"""Approximations for large tables agree with the small-table computation, at any trajectory length."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cfstat
from cfstat.transitions.checks.statistics import assign_quantile_bins

# Each size threshold that selects another code path, with a value that a table of 10,000 rows exceeds.
THRESHOLDS = {
    ("cfstat.tuning", "SAMPLE_ROWS"): 5000,
    ("cfstat.tuning", "RESIDUAL_CHECK_ROWS"): 6000,
    ("cfstat.tuning", "POLICY_CHECK_ROWS"): 4000,
    ("cfstat.tuning", "SENSITIVITY_FIT_ROWS"): 4000,
    ("cfstat.tuning", "REPLICATE_ROWS"): (700, 700),
    ("cfstat.estimation.fairness.world_tables", "MAX_STACKED_ROWS"): 100,
    ("cfstat.policies.features", "_MAX_FLOAT64_ELEMENTS"): 0,
    ("cfstat.estimation.value.rollout_estimator", "_BLOCK_SIZE"): 3001,
    ("cfstat.learners.linear", "_MAX_DENSE_CELLS"): 1,
    ("cfstat.learners.newton", "_MAX_NEWTON_PARAMETERS"): 1,
}
# The initial state is constant, so a sample of only initial rows would have no variation in the states.
ZERO_START_DESIGN = cfstat.Environment(
    lambda z, u: 0 * u, lambda s, a, z, u: 0.5 * s + 0.6 * z - 0.3 + u, lambda s, a, z, u: a * s + u
)


def lower_thresholds(patch):
    for (module, name), value in THRESHOLDS.items():
        patch.setattr(sys.modules[module], name, value)
    for name, module in list(sys.modules.items()):
        if name.startswith("cfstat.") and "BLOCK_ROWS" in vars(module):
            patch.setattr(module, "BLOCK_ROWS", 1999)


def summarise_audit(table, design):
    """Return the failed checks, the verdicts, and the fair policy's true and estimated values."""
    policies = {method: cfstat.fit_policy(table, method=method, tolerance=None) for method in ("fair", "unaware")}
    audit = cfstat.audit(table, policies=policies, tolerance=0.1, draws=12)
    failed_checks = set(audit.checks.query("status == 'fail'")["check"])
    true_value = cfstat.policy_value(policies["fair"], design, people=3000).estimate
    return failed_checks, audit.verdicts, true_value, audit.values["fair"]


@pytest.mark.slow
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(steps=st.integers(4, 36), seed=st.integers(0, 1000))
def test_audit_agrees_across_size_thresholds(steps, seed):
    design = replace(ZERO_START_DESIGN, horizon=steps)
    table = cfstat.simulate(design, 10_000 // (steps + 1), seed=seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cfstat.tuning.REPLICATE_ROWS", (20_000, 20_000))
        below = summarise_audit(table, design)
        lower_thresholds(patch)
        above = summarise_audit(table, design)
    assert below[:2] == above[:2] == (set(), {"fair": "fair", "unaware": "unfair"})
    assert above[2] == pytest.approx(below[2], rel=0.03)
    assert above[3].estimate == pytest.approx(below[3].estimate, abs=below[3].std_error)


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(length=st.integers(3, 14), multiple=st.sampled_from([1, 2]))
def test_subsampling_does_not_alias_with_trajectory_length(length, multiple):
    design = replace(ZERO_START_DESIGN, horizon=length - 1)
    optimal_value = cfstat.policy_value(lambda h: (h["state"] > 0).astype(int), design, people=3000).estimate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cfstat.tuning.SAMPLE_ROWS", 1000)
        policy = cfstat.fit_policy(cfstat.simulate(design, 1000 * multiple), method="unaware")
    assert cfstat.policy_value(policy, design, people=3000).estimate > 0.97 * optimal_value


def simulate_seasonal_table(people, steps, seed):
    """Simulate a table in which the effect of z varies sinusoidally with time."""
    rng = np.random.default_rng(seed)
    z = np.repeat(np.arange(people) % 2, steps)
    t = np.tile(np.arange(steps), people)
    state = z * (0.5 + 0.4 * np.sin(t)) + rng.normal(size=len(t))
    action = rng.integers(2, size=len(t))
    columns = {"id": np.arange(people).repeat(steps), "t": t, "z": z, "state": state, "action": action}
    return pd.DataFrame(columns | {"reward": state * action + rng.normal(size=len(t))})


@pytest.mark.slow
@pytest.mark.parametrize(("people", "steps"), [(1000, 15), (2500, 30), (2400, 31), (1300, 33)])
def test_drift_is_detected_at_any_size_and_length(people, steps):
    table = simulate_seasonal_table(people, steps, seed=people)
    stationary_fit = cfstat.fit_transitions("~ state * z + action", table, noise="additive")
    assert cfstat.check_transitions(stationary_fit, table).set_index("check").loc["drift over time", "status"] == "fail"


@given(steps=st.integers(5, 40), people=st.integers(100, 6000))
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
def test_time_bins_are_balanced_at_any_size(steps, people):
    counts = np.bincount(assign_quantile_bins(np.tile(np.arange(steps), people), 5)) / people
    assert len(counts) == 5 and np.ptp(counts) <= 1
