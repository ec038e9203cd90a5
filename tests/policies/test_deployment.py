"""The behaviour of a fitted policy on new rows."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import cfstat
from tests.tables import TRUE_FORMULA, simulate_linear_table


@pytest.fixture(scope="module")
def table():
    return simulate_linear_table(200).assign(id=lambda rows: rows["id"] + 1000)


@pytest.fixture(scope="module")
def policy(table):
    return cfstat.fit_policy(table, transitions=TRUE_FORMULA, tolerance=None)


CALLS = {
    "predict": lambda policy, rows, **options: policy.predict(rows, **options),
    "predict_proba": lambda policy, rows, **options: policy.predict_proba(rows, **options),
    "step": lambda policy, rows, **options: policy.step(rows, **options)[0],
    "transform": lambda policy, rows, **options: policy.transitions.transform(rows, **options).drop(columns="t"),
    "counterfactuals": lambda policy, rows, **options: policy.transitions.counterfactuals(rows, **options)["state"],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_truncated_history_raises_unless_people_are_new(table, policy, call):
    step_rows = table[table["t"] == 3]
    with pytest.raises(cfstat.DataError, match=r"nobody entered.*new=True"):
        call(policy, step_rows)
    with pytest.raises(cfstat.DataError, match="first row of id 1000 "):
        call(policy, step_rows, new=step_rows["id"].tolist()[1:])
    expected = call(policy, step_rows.assign(t=0))
    assert call(policy, step_rows, new=True).equals(expected)
    assert call(policy, step_rows, new=step_rows["id"].tolist()).equals(expected)


def test_policy_without_history_accepts_single_step(table):
    policy = cfstat.fit_policy(table, method="unaware", history="none")
    step_rows = table[table["t"] == 3]
    assert_series_equal(policy.predict(step_rows), policy.predict(table)[step_rows.index])


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
@pytest.mark.parametrize("value", [1600, -99])
def test_out_of_range_value_raises_with_column_and_id(table, policy, call, value):
    first_rows = table[table["t"] == 0]
    with pytest.raises(cfstat.DataError, match=rf"(?s)'state' holds {value}.*1007"):
        call(policy, first_rows.assign(state=first_rows["state"].mask(first_rows["id"] == 1007, value)))
    call(policy, first_rows.assign(state=first_rows["state"].mask(first_rows["id"] == 1007, table["state"].max() + 2)))


def test_previous_actions_are_matched_by_id(table, policy):
    first_rows, second_rows = (table[table["t"] == t] for t in (0, 1))
    history = policy.step(first_rows)[1]
    expected = policy.predict(table)[second_rows.index]
    logged_actions = first_rows.set_index("id")["action"]
    for previous_action in (
        logged_actions,
        logged_actions[::-1],
        logged_actions[::-1].to_dict(),
        logged_actions.tolist(),
    ):
        assert_series_equal(policy.step(second_rows, history, previous_action=previous_action)[0], expected)
    assert (policy.step(second_rows, history, previous_action=logged_actions.tolist()[::-1])[0] != expected).any()


def test_behaviour_policy_is_not_refitted_on_new_actions(table):
    logged = cfstat.fit_behaviour(table, formula="~ z")
    random_actions = np.where(table["action"].isna(), np.nan, np.random.default_rng(0).integers(2, size=len(table)))
    expected_metric = np.ptp(table.groupby("z")["action"].mean())
    assert cfstat.cf_metric(logged, table.assign(action=random_actions), draws=10).estimate == pytest.approx(
        expected_metric, abs=0.005
    )


def test_declared_bounds_hold_under_additive_noise(table):
    bounded = table.assign(state=10 / (1 + np.exp(-table["state"])))
    unclipped, clipped = (
        cfstat.fit_transitions(TRUE_FORMULA, bounded, noise="additive", kinds=kinds).counterfactuals(bounded)["state"]
        for kinds in (None, {"state": (0, 10)})
    )
    assert not unclipped.between(0, 10).all()
    assert clipped.between(0, 10).all()


@pytest.mark.parametrize("term", ["center(state)", "standardize(state)", "I(2 * state + 1)"])
def test_equivalent_linear_terms_extrapolate_equally(term):
    design = cfstat.Environment(
        lambda z, u: 3 * z + u, lambda s, a, z, u: 0.9 * s + z + 0.3 * a + u, lambda s, a, z, u: a * s + u
    )
    table = cfstat.simulate(design, 200)
    long_table = cfstat.simulate(design, 100, horizon=30, seed=1)
    expected, actual = (
        cfstat.fit_transitions(f"~ {state_term} * z + action", table, noise="additive").counterfactuals(long_table)
        for state_term in ("state", term)
    )
    assert_frame_equal(expected, actual, atol=1e-7)
