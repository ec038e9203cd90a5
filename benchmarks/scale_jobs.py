"""Measure how the time and memory of a fit, its transform and an unbounded policy scale with table size."""

import pandas as pd
from hard_jobs import simulate_table
from measure import Metrics, sum_timings, time_call
from shape_jobs import warm_up_caches

import cfstat


def time_auto_formula(person_count: int, states: int, horizon: int) -> Metrics:
    return _time_stages("auto", *simulate_table(person_count, 2, states=states, horizon=horizon))


def time_spline_formula(row_count: int) -> Metrics:
    data = cfstat.simulate(cfstat.linear_design(), row_count // 10, horizon=9, seed=2)
    return _time_stages("~ bs(state, 5) * action * z + lag(state) + cummean(state)", data, ["state"])


def _time_stages(formula: str, data: pd.DataFrame, states: list[str]) -> Metrics:
    """Time the fit of `formula`, its transform and policy learning; return the total and each stage's wall time."""
    warm_up_caches("lm")
    panel = cfstat.Panel(data, state=states)
    fit, fit_timing = time_call(lambda: cfstat.fit_transitions(formula, panel))
    transform_timing = time_call(lambda: len(fit.transform(panel)))[1]
    policy_timing = time_call(lambda: cfstat.fit_policy(panel, transitions=fit, tolerance=None))[1]
    timings = {"fit": fit_timing, "transform": transform_timing, "policy": policy_timing}
    return sum_timings(*timings.values()) | {name: timing["wall"] for name, timing in timings.items()}
