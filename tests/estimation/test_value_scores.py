"""Cross-fitted doubly robust values, against designs whose effects are known."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import cfstat
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.optimization.gain_test import estimate_gain
from cfstat.optimization.search import ConstrainedPolicySearch, get_value_evaluator
from cfstat.policies.adapters import ConstantActor
from tests.tables import simulate_randomised_table, treat_everyone


def always_zero(history):
    return 0


def simulate_trait_table(person_count, seed, *, has_dropout):
    """Return 6 steps in which a trait drives rewards, and rewards drive dropout or else actions. Action 1 costs 0.3."""
    rng = np.random.default_rng(seed)
    trait, state = rng.normal(size=(2, person_count))
    reward = np.zeros(person_count)
    is_present = np.ones(person_count, dtype=bool)
    tables = []
    for step in range(6):
        action = 1 * (rng.random(person_count) < (0.5 if has_dropout else expit(reward)))
        loading = 0.6 + 0.6 * action * has_dropout
        reward = 0.4 * state - 0.3 * action + loading * trait + 0.7 * rng.normal(size=person_count)
        columns = {"id": np.arange(person_count), "t": step, "state": state, "action": action, "reward": reward}
        tables.append(pd.DataFrame(columns)[is_present])
        is_present = is_present & (rng.random(person_count) > has_dropout * 0.6 * expit(-2 * reward - 1))
        state = 0.6 * state + rng.normal(size=person_count)
    return pd.concat(tables, ignore_index=True).eval("z = id % 2")


@pytest.mark.parametrize("has_dropout", [True, False])
def test_value_difference_adjusts_for_earlier_rewards(has_dropout):
    table = simulate_trait_table(4000, 0, has_dropout=has_dropout)
    difference = cfstat.value_difference(treat_everyone, always_zero, table, level=0.99)
    assert difference.conf_low < -0.3 * sum(0.9**step for step in range(6)) < difference.conf_high < -0.7
    assert difference.doubts == ()


@pytest.mark.slow
def test_rollout_that_disagrees_with_scores_is_in_doubt():
    table = simulate_trait_table(2000, 0, has_dropout=False)
    assert "estimator agreement" in cfstat.policy_value(treat_everyone, table, method="rollout", draws=10).doubts


def test_single_decision_contrast_matches_ancova():
    table = simulate_randomised_table(2000, 1).dropna()
    table["reward"] += 2 * table["state"] + 0.5 * table["action"]
    panel = cfstat.Panel(table.assign(p=0.5), id=None, t=None, propensity="p")
    difference = cfstat.value_difference(treat_everyone, always_zero, panel)
    ancova = smf.ols("reward ~ action + state + z", table).fit()
    assert difference.estimate == pytest.approx(ancova.params["action"], abs=0.2 * ancova.bse["action"])
    assert difference.std_error == pytest.approx(ancova.bse["action"], rel=0.05)


def test_constant_is_chosen_with_known_propensities():
    """The stratum that sets the propensity is not in the table, and action 1 costs 0.5."""
    rng = np.random.default_rng(0)
    stratum = rng.integers(2, size=2000)
    probability = 0.25 + 0.55 * stratum
    action = 1 * (rng.random(2000) < probability)
    table = pd.DataFrame({"z": rng.integers(2, size=2000), "state": rng.normal(size=2000), "action": action})
    table["p"] = np.where(action, probability, 1 - probability)
    table["reward"] = 2 * stratum - 0.5 * action + rng.normal(size=2000)
    assert cfstat.fit_policy(cfstat.Panel(table, id=None, t=None, propensity="p")).action_shares.tolist() == [1, 0]


def test_difference_is_bounded_by_disagreement():
    rng = np.random.default_rng(0)
    table = (
        simulate_randomised_table(300, 1)
        .dropna()
        .assign(reward=lambda rows: 1.0 * (rng.random(len(rows)) < expit(rows["state"])))
    )
    panel = cfstat.Panel(table, id=None, t=None)
    cut = np.sort(table["state"])[-3]
    difference = cfstat.value_difference(lambda history: 1 * (history["state"] >= cut), always_zero, panel, level=0.999)
    assert -0.0101 < difference.conf_low < difference.conf_high < 0.0101


def test_identical_rules_have_identical_values():
    table = cfstat.simulate(cfstat.linear_design(), 150, horizon=3, seed=0)
    policy = cfstat.fit_policy(table, method="unaware", history="none")
    difference = cfstat.value_difference(policy, lambda history: policy.predict(history), table)
    assert cfstat.policy_value(policy, table).optimism != 0
    assert (difference.estimate, difference.std_error) == (0, 0)


def test_value_of_unlogged_action_is_in_doubt():
    table = simulate_randomised_table(1000, 2)
    table["action"] = table["action"].mask(table["state"] > table["state"].median(), 0).where(table["reward"].notna())
    assert "action support" in cfstat.policy_value(treat_everyone, table).doubts
    assert cfstat.policy_value(always_zero, table).doubts == ()


def test_action_label_is_a_constant_policy():
    table = simulate_randomised_table(100, 2)
    assert cfstat.policy_value(1, table).numbers() == cfstat.policy_value(treat_everyone, table).numbers()
    assert cfstat.audit(table, policies=[0], draws=10).verdicts == {"always 0": "fair"}
    with pytest.raises(cfstat.DataError, match="one of the actions 0, 1"):
        cfstat.policy_value("placebo", table)


@pytest.mark.parametrize(("reference", "label"), [(0, "always 0"), ("control", "control")])
def test_audit_reports_gain_over_reference(reference, label):
    table = simulate_randomised_table(400, 1)
    table["reward"] += 2 * table["action"]
    audit = cfstat.audit(table, policies={"treat": 1, "control": 0}, reference=reference, draws=10)
    gain = audit.comparisons.query("comparison == 'gain over reference' and policy == 'treat'").iloc[0]
    assert gain["against"] == label
    assert gain["estimate"] == pytest.approx(2, abs=0.3)
    with pytest.raises(cfstat.DataError, match="reference='placebo'"):
        cfstat.audit(table, reference="placebo")


def test_advantage_matches_known_effect():
    """Action 1 adds the state to the reward and has no later effect, so each step's advantage is E[max(state, 0)]."""
    design = cfstat.Environment(
        lambda z, noise: noise,
        lambda state, action, z, noise: noise,
        lambda state, action, z, noise: action * state + noise,
        behaviour=lambda state, z: 0.2 + 0.6 * z,
        horizon=4,
    )
    context = AnalysisContext(cfstat.Panel(cfstat.simulate(design, 2000, seed=0)), 0)
    policy = cfstat.fit_policy(context.panel, method="unaware", history="none")
    evaluator = get_value_evaluator(context, EvaluationConfig())
    advantage, error = evaluator.estimate_advantage(policy, ConstantActor(context.panel.schema, 0))
    assert error < 0.1
    assert advantage == pytest.approx(sum(0.9**step for step in range(4)) / np.sqrt(2 * np.pi), abs=3 * error)


def test_gain_test_passes_where_best_constant_is_imprecise():
    """On the root design personalising pays, but the best constant's value has a standard error above the gain."""
    results = []
    for seed in range(4):
        context = AnalysisContext(cfstat.Panel(cfstat.simulate(cfstat.root_design(), 200, seed=seed)), seed)
        policy = cfstat.fit_policy(context.panel, tolerance=None, seed=seed)
        results.append(estimate_gain(ConstrainedPolicySearch.from_policy(policy, context)))
    assert any(result.gain.estimate < result.gain.std_error for result in results)
    assert all(result.is_significant for result in results)


def test_value_of_fair_policy_adjusts_for_its_rebuilt_states():
    """Its later decisions depend on the rebuilt states. Regressions that omit them overstate its value by 0.2."""
    design = cfstat.linear_design()
    training_table = cfstat.simulate(design, 500, seed=999)
    policies = [cfstat.fit_policy(training_table, method=method, tolerance=None) for method in ("fair", "full")]
    truth = cfstat.value_difference(*policies, design, people=50_000).estimate
    tables = (cfstat.simulate(design, 15_000, seed=seed) for seed in range(3, 7))
    estimates = [cfstat.value_difference(*policies, table).estimate for table in tables]
    assert np.mean(estimates) == pytest.approx(truth, abs=0.1)
