"""Fitted objects refuse truncated histories and extrapolated trends, and accept first visits and stationary models."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat import DataError, Panel
from cfstat.cli import main
from cfstat.data import encode_panel
from cfstat.data.validation.domain import TrainingDomain

FORMULA = "~ state + action + z"
CLOCKS = {
    "visits": (lambda table: table.assign(t=30 * table.t + table.id % 5), {"step": "visit"}),
    "dated visits": (
        lambda table: table.assign(t=pd.to_datetime(table.t + table.id % 50, unit="D")),
        {"step": "visit"},
    ),
    "rolling entry": (lambda table: table.assign(t=table.t + table.id % 40), {}),
}


def simulate_table(root=0.8, person_count=400, horizon=6, seed=0):
    """Return a table in which the gap between groups is multiplied by `root` and raised by 0.5 at each step."""
    design = cfstat.Environment(
        lambda z, u: u,
        lambda state, action, z, u: root * state + 0.5 * z + 0.6 * u,
        lambda state, action, z, u: action * (state - 0.6) + 0.5 * u,
    )
    table = cfstat.simulate(design, people=person_count, horizon=horizon, seed=seed)
    return table.assign(visit=table.t)


@cache
def fit_cached_policy(clock, root=0.8):
    convert_times, options = CLOCKS[clock]
    panel = Panel(convert_times(simulate_table(root)), **options)
    return cfstat.fit_policy(panel, transitions=FORMULA, tolerance=None)


@pytest.mark.parametrize("clock", CLOCKS)
def test_interfaces_refuse_later_visits_and_accept_first_visits(clock, tmp_path):
    cfstat.save(fit_cached_policy(clock), tmp_path / "policy.cfstat")
    policy = cfstat.load(tmp_path / "policy.cfstat")
    logs = CLOCKS[clock][0](simulate_table(person_count=80, seed=1))
    step_rows = logs[logs.visit == 5]
    for function in (policy.predict, policy.step, policy.transitions.transform, lambda x: cfstat.monitor(policy, x)):
        with pytest.raises(DataError, match=r"first rows.*earlier rows.*new=True"):
            function(step_rows)
    with pytest.raises(DataError, match="first rows"):
        policy.predict(logs[logs.visit >= 4])
    step_rows.to_csv(tmp_path / "today.csv", index=False)
    assert main(["predict", *(str(tmp_path / x) for x in ("policy.cfstat", "today.csv")), "-o", f"{tmp_path}/a.csv"])
    assert len(policy.predict(step_rows, new=True)) == 80
    first = logs[logs.visit == 0]
    expected = policy.predict(logs)[first.index]
    assert policy.predict(first).equals(expected)
    assert policy.step(first[:1])[0].equals(expected[:1])


def test_visit_times_identify_one_later_visit():
    logs = CLOCKS["visits"][0](simulate_table(person_count=1))
    with pytest.raises(DataError, match="later than any first visit"):
        fit_cached_policy("visits").predict(logs[logs.visit == 1])


def test_policy_without_history_accepts_later_visits():
    table = simulate_table()
    policy = cfstat.fit_policy(Panel(table, step="visit"), method="unaware", history="none")
    step_rows = table[table.visit == 5]
    assert policy.predict(step_rows).equals(policy.predict(table)[step_rows.index])


@pytest.mark.parametrize("training_count", [150, 600])
def test_entry_test_has_no_false_alarms(training_count):
    rng = np.random.default_rng(0)
    for seed in range(10):
        training = Panel(CLOCKS["rolling entry"][0](simulate_table(person_count=training_count, seed=seed)))
        domain = TrainingDomain.from_trajectories(training.rows, training.schema)
        for size in (1, 5, 30, 300, 5000):
            first = pd.DataFrame({"id": range(size), "t": 0, "z": rng.integers(2, size=size)})
            domain.validate_panel(encode_panel(first.assign(state=rng.normal(size=size)), training.schema), False)
    assert domain.entry_contrasts


@pytest.mark.parametrize("clock", CLOCKS)
def test_interfaces_refuse_extrapolated_trend(clock):
    policy = fit_cached_policy(clock, root=1.0)
    logs = CLOCKS[clock][0](simulate_table(root=1.0, person_count=20, horizon=9, seed=1))
    for function in (policy.predict, policy.transitions.transform, lambda table: cfstat.monitor(policy, table)):
        with pytest.raises(DataError, match=r"gap in 'state'.*trend.*fit again"):
            function(logs)
    history = previous_action = None
    for visit in range(7):
        rows = logs[logs.visit == visit]
        _, history = policy.step(rows, history, previous_action=previous_action)
        previous_action = rows.action.tolist()
    with pytest.raises(DataError, match="trend"):
        policy.step(logs[logs.visit == 7], history, previous_action=previous_action)


@pytest.mark.parametrize("root", [0.5, 0.9])
def test_stationary_model_applies_beyond_follow_up(root):
    logs = simulate_table(root, person_count=5, horizon=60, seed=1)
    assert fit_cached_policy("rolling entry", root).predict(logs).notna().all()


def test_later_cohort_is_refused_only_if_gap_depends_on_time():
    table = CLOCKS["rolling entry"][0](simulate_table())
    later = table.assign(t=table.t + 500)
    assert len(cfstat.fit_transitions(FORMULA, table).transform(later)) == len(later)
    drifting = table.assign(state=table.state + 0.03 * table.t * table.z)
    with pytest.raises(DataError, match="after its last time"):
        cfstat.fit_transitions(f"{FORMULA} + t * z", drifting).transform(later, new=True)
