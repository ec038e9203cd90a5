"""Trials with fixed arms, and trials with a separate action set for each stage, against known truths."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import cfstat

STAGE_ACTIONS = {0: {"drug", "talk"}, 1: {"augment", "switch"}}


def simulate_parallel_trial(person_count, seed, dropout=0.0):
    """The drug adds 0.2 + 0.8 * the first state's noise to each of 5 rewards. Later states have lost that signal."""
    rng = np.random.default_rng(seed)
    z = rng.choice(["F", "M"], person_count)
    is_treated = rng.random(person_count) < 0.5
    noise = rng.normal(size=person_count)
    state = noise + 0.3 * (z == "M")
    is_present = np.ones(person_count, dtype=bool)
    visits = []
    for t in range(5):
        reward = noise + is_treated * (0.2 + 0.8 * noise) + rng.normal(size=person_count)
        columns = {"id": range(person_count), "t": t, "z": z, "state": state, "reward": reward, "noise": noise}
        visits.append(pd.DataFrame(columns | {"action": np.where(is_treated, "drug", "placebo")})[is_present])
        state = 0.2 * state + rng.normal(size=person_count)
        is_present = is_present & (rng.random(person_count) > dropout * (reward < 0))
    return pd.concat(visits, ignore_index=True)


def simulate_staged_trial(person_count, seed, interaction=1.5):
    """The best constant is talk, then switch."""
    rng = np.random.default_rng(seed)
    z = rng.choice(["F", "M"], person_count)
    visits = []
    for t, (better, worse) in enumerate([("talk", "drug"), ("switch", "augment")]):
        state = rng.normal(size=person_count)
        is_better = rng.random(person_count) < 0.5
        reward = is_better * (0.5 + interaction * state) + 0.5 * rng.normal(size=person_count)
        columns = {"id": range(person_count), "t": t, "z": z, "state": state, "reward": reward}
        visits.append(pd.DataFrame(columns | {"action": np.where(is_better, better, worse)}))
    return pd.concat(visits, ignore_index=True)


def predict_by_step(policy, table):
    history = None
    parts = []
    for _, visit in table.groupby("t"):
        previous = table[table["t"] == visit["t"].iloc[0] - 1].set_index("id")["action"]
        previous_action = None if history is None else previous.to_dict()
        actions, history = policy.step(visit.iloc[::-1], history, previous_action=previous_action)
        parts.append(actions)
    return pd.concat(parts).sort_index(), history


def test_fixed_arms_need_enough_people_and_no_switch():
    table = simulate_parallel_trial(100, seed=0)
    assert "one decision at entry" in cfstat.Panel(table).notes[0]
    assert not cfstat.Panel(table[table["id"] < 19].assign(z="F")).schema.has_fixed_arms
    assert not cfstat.Panel(table, allowed={"drug": "state < 9"}).schema.has_fixed_arms
    table.loc[400, "action"] = "drug" if table.loc[400, "action"] == "placebo" else "placebo"
    assert not cfstat.Panel(table).notes


@pytest.mark.parametrize("options", [{"tolerance": None}, {"horizon": 5, "gamma": 1}, {"form": "tree"}])
def test_policy_decides_from_entry_state_and_keeps_arm(options, tmp_path):
    table = simulate_parallel_trial(600, seed=1, dropout=0.3)
    cfstat.save(cfstat.fit_policy(table, **{"tolerance": 0.15} | options), tmp_path / "policy.cfstat")
    policy = cfstat.load(tmp_path / "policy.cfstat")
    actions = policy.predict(table)
    assert (actions.groupby(table["id"]).nunique() == 1).all()
    assert ((actions == "drug") == (table["noise"] > -0.25))[table["t"] == 0].mean() > 0.88
    stepped, history = predict_by_step(policy, table)
    assert stepped.tolist() == actions.tolist()
    explanation = policy.explain(table)
    assert explanation["action"].tolist() == actions.tolist()
    assert (explanation["decided_by"] == "arm at entry").equals(table["t"] > 0)
    assert len(history.arms) == 600


def test_random_policy_draws_one_arm():
    table = simulate_parallel_trial(100, seed=0)
    policy = cfstat.fit_policy(table, method="random")
    actions = policy.predict(table)
    assert actions.nunique() == 2 and (actions.groupby(table["id"]).nunique() == 1).all()
    assert predict_by_step(policy, table)[0].tolist() == actions.tolist()


def test_contrast_of_arms_matches_baseline_adjusted_regression(tmp_path):
    table = simulate_parallel_trial(400, seed=2)
    table["p"] = np.where(table["t"] == 0, 0.5, np.nan)
    panel = cfstat.Panel(table, propensity="p")
    np.testing.assert_array_equal(panel.propensity, cfstat.Panel(table.assign(p=0.5), propensity="p").propensity)
    policies = {"drug": "drug", "logged": cfstat.fit_behaviour(panel)}
    result = cfstat.audit(panel, policies=policies, reference="placebo", gamma=1, draws=10)
    gain = result.comparisons.query("comparison == 'gain over reference' and policy == 'drug'").iloc[0]
    entry = table[table["t"] == 0].assign(total=table.groupby("id")["reward"].sum())
    fit = smf.ols("total ~ I(1 * (action == 'drug')) + state + z", entry).fit(cov_type="HC1")
    term = "I(1 * (action == 'drug'))"
    assert gain["estimate"] == pytest.approx(fit.params[term], abs=fit.bse[term] / 2)
    assert gain["std_error"] == pytest.approx(fit.bse[term], rel=0.1)
    assert result.verdicts["logged"] == "fair"
    assert result.checks.set_index("check").loc["overlap", "status"] == "pass"
    result.to_html(tmp_path / "audit.html")


def test_external_policy_that_switches_arms_is_flagged():
    def discriminate_after_entry(rows):
        return np.where((rows["t"] > 0) & (rows["z"] == "M"), "drug", "placebo")

    def repeat_logged_arm(rows):
        return rows.groupby("id")["action"].shift().astype(object).fillna("placebo")

    panel = cfstat.Panel(simulate_parallel_trial(200, seed=3))
    result = cfstat.audit(panel, policies={"late": discriminate_after_entry, "kept": repeat_logged_arm}, draws=10)
    assert (result.verdicts["late"], result.verdicts["kept"]) == ("inconclusive", "fair")
    assert "would change the arm" in result.reasons["late"]
    assert "would change the arm" in result.fairness["late"].method
    assert "design" in cfstat.policy_value(discriminate_after_entry, panel).doubts
    assert not result.values["kept"].doubts


def test_policy_with_fixed_arms_is_valued_on_table_with_switches():
    table = simulate_parallel_trial(200, seed=4)
    policy = cfstat.fit_policy(table, method="unaware")
    switched = table.assign(action=np.random.default_rng(0).choice(["drug", "placebo"], len(table)))
    result = cfstat.audit(switched, policies=policy, draws=10)
    assert not result.panel.schema.has_fixed_arms
    assert len(result.fairness["unaware"].by_time) == 5


@pytest.mark.parametrize("entry_spacing", [0, 3])
@pytest.mark.parametrize("options", [{}, {"method": "random"}, {"form": "tree", "tolerance": 0.2}])
def test_policies_keep_to_stage_actions(options, entry_spacing, tmp_path):
    table = simulate_staged_trial(300, seed=0)
    staggered = table.assign(t=table["t"] + entry_spacing * (table["id"] % 4))
    cfstat.save(cfstat.fit_policy(staggered, **options), tmp_path / "policy.cfstat")
    policy = cfstat.load(tmp_path / "policy.cfstat")
    actions = policy.predict(staggered)
    assert all(set(actions[table["t"] == t]) <= expected for t, expected in STAGE_ACTIONS.items())
    assert entry_spacing or predict_by_step(policy, table)[0].tolist() == actions.tolist()


def test_constant_takes_best_action_of_each_stage(tmp_path):
    table = simulate_staged_trial(300, seed=1, interaction=0)
    allowed = {action: f"t == {t}" for t, actions in STAGE_ACTIONS.items() for action in actions}
    result = cfstat.audit(cfstat.Panel(table, allowed=allowed), gamma=1, draws=10)
    cfstat.save(result.policies["fair"], tmp_path / "policy.cfstat")
    policy = cfstat.load(tmp_path / "policy.cfstat")
    assert policy.is_constant and result.verdicts["fair"] == "fair"
    assert policy.predict(table).tolist() == ["talk"] * 300 + ["switch"] * 300
    label, value = result.value_comparisons.best_constant
    assert label == "talk, then switch" and value.conf_low < 1 < value.conf_high
    result.to_html(tmp_path / "audit.html")


def test_action_label_must_determine_every_stage():
    table = simulate_staged_trial(200, seed=2)
    with pytest.raises(cfstat.DataError, match="not a complete policy"):
        cfstat.policy_value("drug", table)
    with pytest.raises(cfstat.DataError, match="not a complete policy"):
        cfstat.audit(table, reference="drug")
    assert "design" in cfstat.policy_value(lambda rows: "drug", table).doubts
    run_in = table.assign(action=table["action"].mask(table["t"] == 0, "wait"))
    assert not cfstat.policy_value("switch", run_in).doubts


def test_rare_action_absent_at_thin_steps_is_not_a_design():
    rng = np.random.default_rng(0)
    for _ in range(20):
        table = pd.DataFrame({"id": np.repeat(range(200), 12), "t": np.tile(range(12), 200), "state": rng.random(2400)})
        table = table.assign(z=table["id"] % 2, action=rng.choice(3, 2400, p=[0.5, 0.47, 0.03]))
        table = table[table["t"] <= rng.geometric(0.3, 200)[table["id"]]]
        assert not cfstat.Panel(table, reward=None).schema.stage_actions


def test_policy_keeps_its_stage_actions_on_table_without_design():
    table = simulate_staged_trial(200, seed=3).assign(t=lambda rows: rows["t"] + 1)
    policy = cfstat.fit_policy(table, method="unaware")
    shuffled = table.assign(action=np.random.default_rng(0).permutation(table["action"]))
    assert set(policy.predict(shuffled)[table["t"] == 1]) == STAGE_ACTIONS[0]
    assert not cfstat.audit(shuffled, policies=policy, draws=10).panel.schema.has_design


def test_contrast_is_adjusted_for_first_state_that_later_states_lose():
    table = simulate_parallel_trial(400, seed=5)
    table["reward"] += 3 * table["noise"]
    entry = table[table["t"] == 0].assign(total=table.groupby("id")["reward"].sum())
    fit = smf.ols("total ~ action + state + z", entry).fit(cov_type="HC1")
    difference = cfstat.value_difference("placebo", "drug", table, gamma=1)
    assert difference.std_error == pytest.approx(fit.bse["action[T.placebo]"], rel=0.1)


@pytest.mark.parametrize("entry_spread", [1, 2])
def test_action_introduced_on_a_date_is_available_to_later_entrants(entry_spread):
    rng = np.random.default_rng(0)
    table = pd.MultiIndex.from_product([range(300), range(2010, 2016)], names=["id", "t"]).to_frame(index=False)
    table = table[table["t"] >= 2010 + table["id"] % entry_spread]
    table = table.assign(z=table["id"] // 2 % 2, state=rng.normal(size=len(table)))
    table["action"] = rng.integers(2, size=len(table)) * (table["t"] >= 2012)
    table["reward"] = table["action"] + rng.normal(size=len(table))
    policy = cfstat.fit_policy(cfstat.Panel(table), tolerance=None)
    entrants = table.loc[table["t"] == 2015, ["id", "t", "z", "state"]]
    assert policy.predict(entrants, new=True).mean() == 1
