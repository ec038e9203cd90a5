from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import cfstat
from tests.tables import LINEAR_DESIGN, simulate_linear_table, simulate_panel, treat_everyone, treat_positive_state


@pytest.fixture(scope="module")
def fair_policy():
    return cfstat.fit_policy(simulate_linear_table(500), tolerance=None)


def test_four_methods_match_published_metrics_and_values(fair_policy):
    policies = {"fair": fair_policy} | {
        method: cfstat.fit_policy(simulate_linear_table(500), method=method, tolerance=None)
        for method in ("full", "unaware", "random")
    }
    metric = {name: cfstat.cf_metric(policy, LINEAR_DESIGN, people=3000).estimate for name, policy in policies.items()}
    value = {
        name: cfstat.policy_value(policy, LINEAR_DESIGN, people=30_000).estimate for name, policy in policies.items()
    }
    assert metric == pytest.approx({"fair": 0.02, "full": 0.5, "unaware": 0.39, "random": 0}, abs=0.045)
    assert metric["random"] == 0
    assert value == pytest.approx({"fair": 3.3, "full": 4.27, "unaware": 4.12, "random": -0.77}, abs=0.2)
    assert all(policy.converged for policy in policies.values())


@pytest.mark.parametrize("model", ["lm", "nn"])
def test_q_iteration_accounts_for_delayed_reward(model):
    """Action 1 costs 1 and adds 2 to the next reward, so it is optimal exactly when gamma > 0.5."""
    design = cfstat.Environment(lambda z, u: u, lambda s, a, z, u: 2 * a + 0.3 * u, lambda s, a, z, u: s - a + 0.1 * u)
    table = cfstat.simulate(design, 200)
    for gamma, action in ((0.3, 0), (0.7, 1)):
        assert (cfstat.fit_policy(table, gamma=gamma, model=model, tolerance=None).predict(table) == action).all()


def test_q_network_outperforms_linear_features_on_periodic_reward():
    design = cfstat.Environment(lambda z, u: u, lambda s, a, z, u: u, lambda s, a, z, u: a * np.sin(4 * s) + 0.2 * u)
    policies = (
        cfstat.fit_policy(cfstat.simulate(design, 500), method="unaware", model=model) for model in ("nn", "lm")
    )
    assert cfstat.value_difference(*policies, design).conf_low > 0


def test_terminal_event_differs_from_censoring():
    """Action 1 has a higher reward, but is terminal and so forfeits all later rewards."""
    table = simulate_linear_table(400, behaviour=lambda s, z: np.full(len(z), 0.2)).assign(
        reward=lambda rows: 1 + rows["action"]
    )
    table = table[table.groupby("id")["action"].transform(lambda a: a.shift().fillna(0).cumsum()) == 0]
    table = table.assign(died=table["action"] == 1)
    assert (cfstat.fit_policy(cfstat.Panel(table, terminal="died"), method="full").predict(table) == 0).all()
    assert (cfstat.fit_policy(table, method="full").predict(table) == 1).all()


def test_unlogged_action_is_never_recommended():
    design = cfstat.clinic_design()
    data = simulate_panel(design, 100)
    table = data.table.assign(reward=lambda rows: rows["reward"] - 100)
    table.loc[table["action"] == "therapy", ["action", "reward"]] = np.nan
    fit = cfstat.fit_transitions("auto", data)
    for method in ("fair", "random"):
        assert set(cfstat.fit_policy(table, method=method, transitions=fit, tolerance=None).predict(data)) <= {
            "medicine",
            "wait",
        }


def test_unsupported_action_is_not_selected():
    design = replace(LINEAR_DESIGN, behaviour=lambda s, z: 0.5 * (s < 1), reward=lambda s, a, z, u: a + u)
    table = cfstat.simulate(design, 500)
    policy = cfstat.fit_policy(table, tolerance=None)
    assert policy.predict(table)[table["state"] > 1.5].mean() == 0
    assert policy.predict(table)[table["state"] < -2].mean() > 0.95
    assert cfstat.cf_metric(policy, design, people=2000).estimate < 0.06


def test_allowed_actions_are_enforced_and_state_rule_is_unfair():
    table = simulate_linear_table(400, reward=lambda s, a, z, u: a + u, behaviour=lambda s, z: 0.5 * (s < 1) + 0.1)
    table["open"] = table["t"] % 2 == 0
    with pytest.warns(cfstat.CfstatWarning):
        column_policy = cfstat.fit_policy(cfstat.Panel(table, allowed={1: "open"}), tolerance=None)
    assert column_policy.predict(table)[~table["open"]].max() == 0
    assert column_policy.predict(table)[table["open"]].mean() > 0.95
    data = cfstat.Panel(table, allowed={1: "state < 0"})
    for method in ("fair", "random"):
        policy = cfstat.fit_policy(data, method=method, tolerance=None)
        assert (policy.predict(table)[table["state"] >= 0] == 0).all()
        assert cfstat.audit(data, policies=policy, draws=10).verdicts == {method: "unfair"}


def test_predict_requires_only_states(fair_policy):
    single_row = pd.DataFrame({"id": ["x"], "t": [4], "z": [1], "state": [3.0]}, index=["row"])
    assert fair_policy.predict(single_row, new=True).to_dict() == {"row": 1}
    assert fair_policy.predict_proba(single_row, new=True).to_dict("index") == {"row": {0: 0.0, 1: 1.0}}
    with pytest.raises(cfstat.DataError, match="7"):
        fair_policy.predict(single_row.assign(z=7), new=True)


def test_non_convergence_warns_and_appears_in_summary():
    with pytest.warns(cfstat.CfstatWarning, match="did not converge"):
        policy = cfstat.fit_policy(simulate_linear_table(50), model=cfstat.LM(iterations=2), tolerance=None)
    assert not policy.converged
    assert "DID NOT CONVERGE" in policy.summary()


def test_constant_action_raises():
    with pytest.raises(cfstat.DataError, match="'action' never varies"):
        cfstat.fit_policy(simulate_linear_table(40).assign(action=1), tolerance=None)


def test_constant_state_does_not_change_decisions():
    table = simulate_linear_table(100)
    with_constant = cfstat.Panel(table.assign(same=3.7), state=["state", "same"])
    assert (
        cfstat.fit_policy(with_constant, tolerance=None).predict(with_constant)
        == cfstat.fit_policy(table, tolerance=None).predict(table)
    ).all()


@pytest.mark.parametrize(
    ("change", "previous", "message"),
    [
        ({"t": 0}, [0, 1], "skipped or repeated"),
        ({"t": 2}, [0, 1], "skipped or repeated"),
        ({"z": 1}, [0, 1], "has changed"),
        ({"id": ["a", "c"]}, [0, 1], "no history"),
        ({"id": "a", "t": [1, 2], "z": 0}, [0, 1], "one row a person"),
        ({}, None, "previous_action"),
        ({}, [0, 5], "the actions are"),
    ],
)
def test_invalid_step_raises(fair_policy, change, previous, message):
    step_rows = pd.DataFrame({"id": ["a", "b"], "t": 0, "z": [0, 1], "state": [0.1, 0.2]})
    _, history = fair_policy.step(step_rows)
    with pytest.raises(cfstat.DataError, match=message):
        fair_policy.step(step_rows.assign(t=1).assign(**change), history, previous_action=previous)
    with pytest.raises(cfstat.DataError, match="another policy"):
        cfstat.fit_policy(simulate_linear_table(40), method="full").step(step_rows.assign(t=1), history)


class ThresholdAgent:
    def act(self, z, xt, xtm1=None, atm1=None, uat=None):
        return (xt[:, 0] > 0).astype(int)


@cache
def compute_estimates(policy):
    """Return the CF metric and the value of `policy` in an environment, and its CF metric on an unbalanced table."""
    unbalanced_table = simulate_linear_table(60).query("t <= 3 + id % 6")
    return (
        cfstat.cf_metric(policy, LINEAR_DESIGN, people=200).estimate,
        cfstat.policy_value(policy, LINEAR_DESIGN, people=200).estimate,
        cfstat.cf_metric(policy, unbalanced_table, draws=10).estimate,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        ThresholdAgent(),
        lambda h: (h.groupby("id")["state"].last() > 0).astype(int).iloc[::-1],
        lambda h: (h.groupby("id").tail(1)["state"] > 0).to_numpy() * 1,
        lambda h: pd.DataFrame({1: 1.0 * (h["state"] > 0), 0: 1.0 * (h["state"] <= 0)}),
    ],
)
def test_external_policy_forms_give_equal_estimates(policy):
    assert compute_estimates(policy) == compute_estimates(treat_positive_state)


def test_external_policy_receives_no_current_action_or_future_rows():
    def check_history(history):
        last_rows = history.groupby("id").tail(1)
        assert last_rows["action"].isna().all()
        assert history.drop(last_rows.index)["action"].notna().all()
        assert "reward" not in history
        observed_times.add(history["t"].max())
        return treat_everyone(history)

    observed_times = set()
    cfstat.cf_metric(check_history, simulate_linear_table(30, horizon=3), draws=10)
    assert observed_times == {0, 1, 2, 3}


@pytest.mark.parametrize("policy", [lambda h: h["state"], lambda h: [1, 1, 1], lambda h: np.ones((len(h), 2)), "fair"])
def test_invalid_external_policy_raises(policy):
    with pytest.raises(cfstat.DataError, match=r"policy returned|policy's probabilities must|policy must be"):
        cfstat.cf_metric(policy, LINEAR_DESIGN, people=10)


def test_policy_is_matched_to_environment_by_label():
    design = cfstat.clinic_design()
    table = cfstat.simulate(design, 150)
    reordered = table.assign(
        **{name: pd.Categorical(table[name], sorted(set(table[name].dropna()))[::-1]) for name in ("z", "action")}
    )
    original_policy = cfstat.fit_policy(cfstat.Panel(table, state=["pain", "sleep"]), method="full")
    reordered_policy = cfstat.fit_policy(cfstat.Panel(reordered, state=["sleep", "pain"]), method="full")
    assert cfstat.value_difference(original_policy, reordered_policy, design, people=500).estimate == 0


def test_q_network_is_invariant_to_reward_offset():
    table = cfstat.simulate(cfstat.root_design(), 100, seed=0)
    original_actions, offset_actions = (
        cfstat.fit_policy(rows, method="unaware", model="nn").predict(table)
        for rows in (table, table.assign(reward=table["reward"] + 1000))
    )
    assert (original_actions != offset_actions).mean() < 0.03


def test_missing_state_does_not_bypass_allowed_rule():
    table = simulate_linear_table(200)
    rows = pd.DataFrame({"id": 1, "t": [0, 1], "z": 1, "state": [3.0, np.nan], "action": 0})
    assert cfstat.fit_policy(table, tolerance=None).predict(rows).tolist() == [1, 1]
    assert cfstat.fit_policy(cfstat.Panel(table, allowed={1: "state < 2"}), tolerance=None).predict(rows).tolist() == [
        0,
        0,
    ]
    two_rule_panel = cfstat.Panel(table, allowed={1: "state < 2", 0: "state > -2"})
    probabilities = cfstat.fit_policy(two_rule_panel, tolerance=None).predict_proba(rows)
    assert probabilities.sum(axis=1).tolist() == [1, 1]
    assert probabilities.loc[0, 0] == 1


def test_history_from_other_transition_model_raises():
    table = simulate_linear_table(100)
    step_rows = pd.DataFrame({"id": [1], "t": [0], "z": [1], "state": [0.5]})
    single_fit_policy, cross_fit_policy = (
        cfstat.fit_policy(table, transitions=cfstat.fit_transitions("~ state + z", table, folds=k), tolerance=None)
        for k in (1, 2)
    )
    with pytest.raises(cfstat.DataError, match="another policy's"):
        cross_fit_policy.step(step_rows.assign(t=1), single_fit_policy.step(step_rows)[1], previous_action=[0])


def test_ignored_state_does_not_change_decisions():
    table = cfstat.simulate(cfstat.clinic_design(), 200, seed=0)
    data = cfstat.Panel(table, state=["pain", "sleep"])
    policy = cfstat.fit_policy(data, method="unaware", ignore="sleep")
    assert policy.predict(table).equals(policy.predict(table.assign(sleep=table["sleep"].to_numpy()[::-1])))
    assert policy.predict(table).nunique() > 1
    with pytest.raises(cfstat.DataError, match="ignore='slep' is not known"):
        cfstat.fit_policy(data, ignore=["slep"], tolerance=None)
