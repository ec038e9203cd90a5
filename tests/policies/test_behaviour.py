"""The model of the logged behaviour learns z's interactions, or its check fails."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import cfstat
from cfstat.diagnostics.behaviour import check_behaviour_model
from cfstat.diagnostics.policies import ActionDiagnostics
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.policies.behaviour import BehaviourModel


def simulate_table(get_probability, person_count=1000, step_count=6, site_count=20, seed=0):
    """Return a table whose column `probability` is the true P(action = 1), which is `get_probability(history)`."""
    rng = np.random.default_rng(seed)
    history = SimpleNamespace(
        z=rng.integers(2, size=person_count),
        site=rng.integers(site_count, size=person_count),
        states=[np.zeros(person_count)] * 2,
        actions=[np.zeros(person_count, dtype=int)] * 2,
        reward=np.zeros(person_count),
    )
    steps = []
    for history.t in range(step_count):
        history.states.append(0.3 * history.states[-1] + rng.normal(size=person_count))
        probability = get_probability(history)
        history.actions.append(1 * (rng.random(person_count) < probability))
        history.reward = rng.normal(size=person_count)
        columns = {"id": range(person_count), "t": history.t, "z": history.z, "site": history.site}
        columns |= {"state": history.states[-1], "action": history.actions[-1], "reward": history.reward}
        steps.append(pd.DataFrame(columns | {"probability": probability}))
    return pd.concat(steps, ignore_index=True)


def compute_errors(table, **roles):
    panel = cfstat.Panel(table, **roles)
    return (cfstat.fit_behaviour(panel).predict_proba(panel)[1] - table["probability"]).abs()


def check_model(table, **roles):
    panel = cfstat.Panel(table, **roles)
    logged = cfstat.fit_behaviour(panel)
    actions = ActionDiagnostics(panel.rows, panel.schema, {"logged": AuditedPolicy(logged)}, logged, 0)
    return check_behaviour_model(actions, ("logged",))


def cross_with_z(history, condition):
    return np.where(history.z == condition, 0.8, 0.2)


@pytest.mark.parametrize(
    "get_entry_probability",
    [lambda h: 0.3 + 0.4 * h.z, lambda h: expit((2 * h.z - 1) * h.states[-1])],
    ids=["z", "z by state"],
)
def test_behaviour_model_repeats_persistent_action(get_entry_probability):
    table = simulate_table(lambda h: h.actions[-1] if h.t else get_entry_probability(h), step_count=16)
    errors = compute_errors(table)
    assert errors[table["t"] == 0].mean() < 0.035
    assert errors[table["t"] > 0].mean() < 5e-4


def test_behaviour_model_keeps_absorbing_action():
    table = simulate_table(lambda h: np.maximum(h.actions[-1], expit(h.z + 0.5 * h.states[-1] - 3)), step_count=12)
    errors = compute_errors(table)
    assert errors[table["probability"] == 1].mean() < 1e-3
    assert errors[table["probability"] < 1].mean() < 0.02


@pytest.mark.parametrize(
    "get_probability",
    [
        lambda h: cross_with_z(h, h.actions[-1]),
        lambda h: cross_with_z(h, h.actions[-2]) if h.t > 1 else 0.5,
        lambda h: expit((2 * h.z - 1) * h.states[-2]),
        lambda h: expit((2 * h.z - 1) * (2 * h.actions[-1] - 1) * h.states[-1]),
        lambda h: cross_with_z(h, h.t % 2),
    ],
    ids=["last action", "second last action", "last state", "last action by state", "step"],
)
def test_behaviour_model_learns_interaction_that_cancels_on_average(get_probability):
    assert compute_errors(simulate_table(get_probability)).mean() < 0.05


@pytest.mark.parametrize("site_count", [10, 150])
def test_check_fails_for_z_by_cluster(site_count):
    table = simulate_table(lambda h: cross_with_z(h, h.site % 2), 2000, 1, site_count)
    check = check_model(table, cluster="site")
    assert check.status == "fail"
    assert "within clusters" in check.message
    assert check.size == pytest.approx(0.6, abs=0.08)


def test_cluster_as_covariate_gives_true_probabilities():
    table = simulate_table(lambda h: cross_with_z(h, h.site % 2), site_count=10)
    table["site"] = "site " + table["site"].astype(str)
    assert compute_errors(table, cluster="site", covariates="site").mean() < 0.03


def test_check_fails_for_z_by_last_reward():
    check = check_model(simulate_table(lambda h: cross_with_z(h, h.reward > 0)))
    assert check.status == "fail"
    assert "the last reward" in check.message


@pytest.mark.parametrize("site_count", [10, 300])
def test_check_passes_when_cluster_and_last_reward_affect_groups_alike(site_count):
    table = simulate_table(lambda h: expit(h.reward + 2 * (h.site % 2) - 1), site_count=site_count)
    assert check_model(table, cluster="site").status != "fail"


def test_audit_fits_given_behaviour_formula_once(monkeypatch):
    formulas = []
    initialize = BehaviourModel.__init__

    def record_formula(self, panel, formula, *arguments):
        formulas.append(formula)
        initialize(self, panel, formula, *arguments)

    monkeypatch.setattr(BehaviourModel, "__init__", record_formula)
    table = cfstat.simulate(cfstat.linear_design(), people=150, horizon=3, seed=0)
    cfstat.audit(table, behaviour="~ z", method="dr", draws=10)
    assert formulas == ["~ z"]
