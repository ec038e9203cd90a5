"""The bounded policy, compared with the true values in the environment that generated its data."""

import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat.cli import main


def build_two_state_design(reward, record=lambda s, z: s):
    return cfstat.Environment(
        lambda z, u: record(z[:, None] - 0.5 + u, z),
        lambda s, a, z, u: record(0.4 * s + 0.6 * (z[:, None] - 0.5) + u, z),
        reward,
        states=("first", "second"),
        horizon=5,
    )


def is_above_both_thresholds(s, z):
    return (s[:, 0] - (z - 0.5) > -0.3) & (s[:, 1] - (z - 0.5) > 0.2)


COARSE_DESIGN = build_two_state_design(
    lambda s, a, z, u: a * (0.6 * s[:, 0] + 0.5 * s[:, 1]) + u,
    lambda s, z: np.column_stack([np.sign(s[:, 0]), s[:, 1]]),
)
STEP_DESIGN = build_two_state_design(lambda s, a, z, u: a * np.where(is_above_both_thresholds(s, z), 1.0, -0.7) + u)


def simulate_panel(design, person_count, seed=0):
    return cfstat.Panel(cfstat.simulate(design, person_count, seed=seed), state=design.states)


def estimate_gain(policy, design):
    """Return the value of `policy` in `design` minus that of the best constant policy."""

    def create_constant_policy(action):
        return lambda history: np.full(len(history), action)

    policy_value, *constant_values = (
        cfstat.policy_value(candidate, design, people=4000).estimate
        for candidate in (policy, create_constant_policy(0), create_constant_policy(1))
    )
    return policy_value - max(constant_values)


@pytest.fixture(scope="module")
def coarse_fits():
    panel = simulate_panel(COARSE_DESIGN, 1200)
    return panel, cfstat.fit_policy(panel), cfstat.fit_policy(panel, tolerance=None)


@pytest.fixture(scope="module")
def tree_fit():
    panel = simulate_panel(STEP_DESIGN, 2500)
    return panel, cfstat.fit_policy(panel, form="tree")


def test_bounded_policy_meets_tolerance_and_outperforms_mixing(coarse_fits):
    _, policy, published = coarse_fits
    metric, unbounded_metric = (
        cfstat.cf_metric(candidate, COARSE_DESIGN, people=4000).estimate for candidate in (policy, published)
    )
    assert metric <= policy.bound.conf_high <= 0.05
    assert unbounded_metric > 0.1
    assert estimate_gain(policy, COARSE_DESIGN) > 1.8 * 0.05 / unbounded_metric * estimate_gain(
        published, COARSE_DESIGN
    )
    assert "Discrete values ('first')" in str(policy.summary())
    assert 0.8 < policy.stability < 1
    assert published.bound is None


@pytest.mark.slow
def test_audit_with_other_seed_confirms_bound_and_estimates_its_cost(coarse_fits):
    panel, policy, published = coarse_fits
    audit = cfstat.audit(panel, policies={"ours": policy}, seed=5)
    assert audit.verdicts == {"ours": "fair"}
    price = audit.comparisons.set_index("comparison").loc["price of the bound"]
    assert price["conf_low"] > 0
    assert price["estimate"] == pytest.approx(
        estimate_gain(published, COARSE_DESIGN) - estimate_gain(policy, COARSE_DESIGN), abs=0.15
    )


@pytest.mark.slow
def test_notes_name_small_group_and_merging_removes_constraint():
    table = cfstat.simulate(cfstat.linear_design(), 800, horizon=3, seed=0)
    small_group_ids = table.loc[table["z"] == 1, "id"].unique()[:20]
    panel = cfstat.Panel(table.assign(z=table["z"].map({0: "a", 1: "b"}).mask(table["id"].isin(small_group_ids), "c")))
    assert "the smallest group, 'c'" in " ".join(cfstat.fit_policy(panel).certificate.notes)
    merged = cfstat.fit_policy(panel.merge_levels({"c": "b"}))
    assert merged.rule is merged.q_function


def test_explain_attributes_overridden_decisions_to_bound(coarse_fits):
    panel, policy, published = coarse_fits
    table = panel.table.sample(frac=1, random_state=0)
    explanation = policy.explain(table)
    assert explanation.index.equals(table.index)
    assert explanation["action"].equals(policy.predict(table))
    assert ((explanation["advantage[1]"] == 0) == (published.predict(table) == 1)).all()
    assert (
        (explanation["decided_by"] == "fairness bound") == (explanation["action"] != published.predict(table))
    ).all()
    assert explanation["second[1]"].equals(policy.transitions.transform(table)["second[1]"])


@pytest.mark.slow
def test_unbounded_policy_is_returned_if_within_tolerance():
    panel = simulate_panel(cfstat.linear_design(), 1500)
    policy = cfstat.fit_policy(panel)
    assert policy.predict(panel).equals(cfstat.fit_policy(panel, tolerance=None).predict(panel))
    assert 0 < policy.bound.conf_high < 0.05


@pytest.mark.parametrize(("effect", "expected_action"), [(0.0, 0), (0.5, 1)])
def test_constant_policy_uses_modal_action_unless_another_is_better(effect, expected_action):
    design = build_two_state_design(lambda s, a, z, u: s[:, 0] + effect * a + u)
    panel = simulate_panel(replace(design, behaviour=lambda s, z: np.full(len(z), 0.3)), 400)
    policy = cfstat.fit_policy(panel)
    assert set(policy.predict(panel)) == {expected_action}
    assert policy.bound.conf_high == 0
    assert "no gain from personalising" in str(policy.summary())
    assert set(policy.explain(panel)["decided_by"]) == {"constant"}


@pytest.mark.slow
def test_constant_policy_is_fair_despite_failed_check_and_allowed_rule():
    table = cfstat.simulate(build_two_state_design(lambda s, a, z, u: a * s[:, 0] + u), 300, seed=0)
    table["z"] = table["z"].where(table["id"] >= 6, 2)
    with pytest.warns(cfstat.CfstatWarning, match="fewer"):
        panel = cfstat.Panel(table, state=["first", "second"], allowed={1: "first > -10"})
    policy = cfstat.fit_policy(panel)
    audit = cfstat.audit(panel, policies=policy, draws=10)
    assert policy.is_constant
    assert "failed" in str(policy.summary())
    assert audit.blockers["fair"]
    assert audit.verdicts["fair"] == "fair"


@pytest.mark.slow
def test_policy_and_audit_exclude_state_with_failed_check():
    table = cfstat.simulate(build_two_state_design(lambda s, a, z, u: a * s[:, 0] + u), 1500, seed=0)
    # The second state's noise correlates with the first's, with opposite signs in the two groups.
    table["second"] += (2 * table["z"] - 1) * (table["first"] - table["z"] + 0.5)
    panel = cfstat.Panel(table, state=["first", "second"])
    policy = cfstat.fit_policy(panel)
    published = cfstat.fit_policy(panel, tolerance=None)
    assert policy.ignored == ["second"]
    assert not policy.is_constant
    assert policy.predict(table).equals(policy.predict(table.drop(columns="second")))
    audit = cfstat.audit(panel, policies={"ours": policy, "published": published}, draws=40, seed=3)
    assert audit.verdicts == {"ours": "fair", "published": "inconclusive"}


@pytest.mark.slow
def test_covariate_is_not_excluded_to_pass_check():
    table = cfstat.simulate(build_two_state_design(lambda s, a, z, u: u), 600, seed=0)
    rng = np.random.default_rng(0)
    table["age"] = 2.5 * (table["z"] - 0.5) + rng.normal(size=600)[table["id"]]
    table["first"] = 0.5 * table["age"] + rng.normal(size=len(table))  # z has no effect on it, given age
    table["reward"] += 1.5 * table["action"] * table["first"]
    panel = cfstat.Panel(table, state="first", covariates="age")
    policy = cfstat.fit_policy(panel)
    assert policy.is_constant
    assert "'covariates by group' failed" in str(policy.summary())
    with pytest.raises(cfstat.DataError, match="'age', which the transition fit lacks"):
        cfstat.fit_policy(panel, transitions=cfstat.fit_transitions("~ first * z", cfstat.Panel(table, state="first")))


def test_action_available_after_first_step_is_valued_and_explained():
    table = cfstat.simulate(build_two_state_design(lambda s, a, z, u: u), 600, horizon=3, seed=0).dropna()
    table = table.assign(open=table["t"] > 0, action=table["action"] * (table["t"] > 0))
    table["reward"] += table["action"]
    panel = cfstat.Panel(table, state=["first", "second"], allowed={1: "open"})
    policy = cfstat.fit_policy(panel, tolerance=None)
    assert cfstat.policy_value(policy, panel, draws=10).estimate == pytest.approx(0.9 + 0.81, abs=0.25)
    assert ((policy.explain(panel)["decided_by"] == "allowed actions") == ~table["open"]).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.0, -9.0])
def test_tree_uses_budget_when_effect_is_constant(threshold):
    design = build_two_state_design(lambda s, a, z, u: a * np.where(s[:, 1] > threshold, 1, -1) + u)
    policy = cfstat.fit_policy(simulate_panel(design, 600), method="unaware", form="tree", budget={1: 0.2})
    assert 0.14 < cfstat.simulate(design, 2000, policy=policy, seed=1)["action"].mean() < 0.22


def test_zero_budget_excludes_action():
    design = cfstat.linear_design()
    policy = cfstat.fit_policy(simulate_panel(design, 100), method="full", budget={1: 0})
    assert not policy.predict(cfstat.simulate(design, 3000, seed=1)).any()


def test_tree_recovers_optimal_rule_and_summary_matches_branches(tree_fit):
    panel, policy = tree_fit

    def select_optimal_action(history):
        return is_above_both_thresholds(history[["first", "second"]].to_numpy(), history["z"].to_numpy()).astype(int)

    assert estimate_gain(policy, STEP_DESIGN) > 0.93 * estimate_gain(select_optimal_action, STEP_DESIGN)
    assert policy.bound.conf_high <= 0.05
    explanation = policy.explain(panel).rename(columns={"mean(first)": "first", "mean(second)": "second"})
    assert explanation["decided_by"].nunique() == 3
    for branch, rows in explanation.groupby("decided_by"):
        assert explanation.query(branch).index.equals(rows.index)
        assert rows["action"].nunique() == 1
        assert f"{branch.split(' and ')[-1]}: {rows['action'].iloc[0]}" in str(policy.summary())
    policy.plot().draw()


def test_tree_summary_uses_original_labels():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.arange(1500).repeat(2), "t": [0, 1] * 1500, "z": np.arange(3000) // 2 % 2})
    table["ward"] = rng.choice(["east", "north", "west"], 3000)
    table["action"] = rng.choice(["call", "wait"], 3000)
    table["reward"] = (table["action"] == "call") * np.where(table["ward"] == "north", 1, -1) + rng.normal(size=3000)
    policy = cfstat.fit_policy(cfstat.Panel(table, state="ward"), method="unaware", form="tree")
    assert "    ward is not 'north': wait\n    ward is 'north': call\n" in str(policy.summary())


@pytest.mark.parametrize("form", ["auto", "tree"])
def test_budget_is_binding_and_holds_for_new_people(form):
    design = cfstat.linear_design()  # treatment raises the state, so more people benefit under the policy
    policy = cfstat.fit_policy(simulate_panel(design, 800), budget={1: 0.2}, form=form, tolerance=None)
    logged, on_policy = (
        cfstat.simulate(design, 3000, policy=candidate, seed=1).dropna() for candidate in (None, policy)
    )
    assert 0.15 < max(policy.predict(logged).mean(), on_policy["action"].mean()) < 0.22


def test_finite_horizon_policy_treats_until_last_stage():
    design = cfstat.Environment(
        lambda z, u: 0.3 * z + u, lambda s, a, z, u: 0.5 * s + a + u, lambda s, a, z, u: s - 0.5 * a + u, horizon=3
    )
    table = cfstat.simulate(design, 1000, seed=0).dropna()
    shares = cfstat.fit_policy(table, horizon=3, gamma=1, tolerance=None).predict(table).groupby(table["t"]).mean()
    np.testing.assert_allclose(shares, [1, 1, 0], atol=0.03)


def test_finite_horizon_policy_fits_stage_specific_rewards():
    table = cfstat.simulate(build_two_state_design(lambda s, a, z, u: u), 1000, horizon=2, seed=0).dropna()
    effect = np.where(table["t"] == 0, table["first"], -table["first"])
    table["reward"] += table["action"] * effect
    policy = cfstat.fit_policy(cfstat.Panel(table, state=["first", "second"]), method="unaware", horizon=2)
    assert (policy.predict(table) == (effect > 0)).mean() > 0.9


@pytest.mark.slow
def test_optimism_is_positive_for_tree_fitted_to_noise():
    design = build_two_state_design(lambda s, a, z, u: 3 * u)
    optimism_estimates = []
    for seed in range(6):
        panel = simulate_panel(design, 200, seed)
        policy = cfstat.fit_policy(panel, method="unaware", form="tree", depth=3)
        optimism_estimates.append(cfstat.policy_value(policy, panel, method="fqe", draws=10).optimism)
    assert np.mean(optimism_estimates) > 0.05


@pytest.mark.slow
def test_frontier_increases_from_constant_to_unbounded_policy(coarse_fits):
    panel, policy, published = coarse_fits
    frontier = cfstat.frontier(panel, draws=20)
    table = frontier.tidy()
    assert table["policy"].iloc[[0, -1]].tolist() == ["constant", "unbounded"]
    assert "chosen" in set(table["policy"])
    assert table["tolerance"].is_monotonic_increasing
    assert table.set_index("policy").loc["chosen", "tolerance"] <= 0.05 < table["tolerance"].iloc[-1]
    for row, candidate in ((table.iloc[-1], published), (table.set_index("policy").loc["chosen"], policy)):
        assert row["value"] - table["value"].iloc[0] == pytest.approx(estimate_gain(candidate, COARSE_DESIGN), abs=0.15)
        assert row["cf_low"] <= cfstat.cf_metric(candidate, COARSE_DESIGN, people=4000).estimate <= row["cf_high"]
    assert table["value"].is_monotonic_increasing
    assert (frontier.references["cf_low"] > table["cf_high"].max()).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tolerance": 5}, "tolerance=5 must lie"),
        ({"depth": 3}, 'needs form="tree"'),
        ({"form": "tree", "depth": 4}, "from 1 to 3"),
        ({"budget": {"visit": 0.2}}, "budget names 'visit'"),
        ({"budget": {1: 20}}, r"budget\[1\]=20 must lie"),
        ({"budget": {0: 0.6, 1: 0.6}}, "an action to fall back on"),
        ({"horizon": 11}, "10 is as many as the data follow"),
        ({"horizon": 2, "form": "tree"}, "not both"),
        ({"gamma": 1}, "gamma=1 must lie"),
    ],
)
def test_invalid_arguments_raise_with_name(arguments, message):
    with pytest.raises(cfstat.DataError, match=message):
        cfstat.fit_policy(cfstat.simulate(cfstat.linear_design(), 50), **arguments)


@pytest.mark.slow
def test_cli_fits_and_explains_budgeted_tree_and_writes_frontier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = cfstat.simulate(cfstat.linear_design(), 200, horizon=3)
    table.to_csv("trial.csv", index=False)
    assert main(shlex.split("fit trial.csv --tolerance none --form tree --depth 1 --budget 1 0.1 -o tree")) == 0
    assert main(shlex.split("predict tree trial.csv --explain -o why.csv")) == 0
    explanation = pd.read_csv("why.csv")
    assert explanation["decided_by"].str.startswith("state ").all()
    assert 0 < explanation["action"].mean() < 0.12
    assert main(shlex.split("frontier trial.csv --tolerance 0.2 -o frontier.csv")) == 0
    assert pd.read_csv("frontier.csv")["policy"].tolist()[-2:] == ["unaware", "full"]
