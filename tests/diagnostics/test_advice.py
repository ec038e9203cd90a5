"""Following the advice in a failed check's message makes the check pass."""

from dataclasses import replace

import numpy as np
import pytest

import cfstat
from reports.real_tables import load_star

pytestmark = pytest.mark.filterwarnings("ignore::cfstat.CfstatWarning")
LINEAR_DESIGN = cfstat.Environment(
    lambda z, u: z / 2 + u, lambda s, a, z, u: 0.5 * s + 0.3 * z + u, lambda s, a, z, u: a * s + u, horizon=4
)
SKEWED_DESIGN = replace(
    LINEAR_DESIGN, transition=lambda s, a, z, u: 0.5 * s + np.where(z == 1, (np.exp(0.8 * u) - 1.38) * 0.9, u)
)


def simulate_table(design, people=600):
    return cfstat.simulate(design, people, seed=0)


def simulate_drifting_table():
    table = simulate_table(replace(LINEAR_DESIGN, horizon=6))
    return table.assign(state=table["state"] + table["z"] * (table["t"] % 2))


def run_model_check(table, name, formula="auto", **options):
    fit = cfstat.fit_transitions(formula, table, **options)
    return cfstat.check_transitions(fit, table).set_index("check").loc[name]


def run_audit_check(table, name, policy=lambda rows: 1 * (rows["state"] > 0), **roles):
    panel = table if isinstance(table, cfstat.Panel) else cfstat.Panel(table, reward=None, **roles)
    return cfstat.audit(panel, policies=[policy], draws=10).checks.set_index("check").loc[name]


def assert_advice_resolves_check(before, advice, after):
    assert before["status"] == "fail" and advice in before["message"]
    assert after["status"] != "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "table", "fit_options", "advice"),
    [
        (
            "residual mean",
            lambda: simulate_table(cfstat.root_design(), 400),
            {"formula": "~ state + action + z"},
            'use "auto"',
        ),
        (
            "reward model",
            lambda: simulate_table(LINEAR_DESIGN),
            {"formula": "reward ~ state + action + z"},
            'use "auto"',
        ),
        ("residual spread", lambda: simulate_table(cfstat.spread_design(), 400), {"noise": "additive"}, 'noise="auto"'),
        ("residual distribution", lambda: simulate_table(SKEWED_DESIGN, 1000), {"noise": "additive"}, 'noise="auto"'),
        ("z predictable", lambda: simulate_table(cfstat.spread_design(), 400), {"noise": "additive"}, '"auto" for the'),
        (
            "serial dependence",
            lambda: simulate_table(cfstat.trait_design(), 400),
            {"history": "none"},
            'history="auto"',
        ),
        ("drift over time", simulate_drifting_table, {"history": "none"}, 'history="auto"'),
        ("drift over time", lambda: load_star(None), {"history": "none", "noise": "additive"}, 'history="auto"'),
    ],
)
def test_advice_resolves_model_check(name, table, fit_options, advice):
    table = table()
    assert_advice_resolves_check(run_model_check(table, name, **fit_options), advice, run_model_check(table, name))


def test_advice_omits_options_already_in_use():
    table = simulate_table(LINEAR_DESIGN, 800)
    rescaled_table = table.assign(state=table["state"] * (1 + table["z"]))
    checks = cfstat.check_transitions(cfstat.fit_transitions("auto", table), rescaled_table)
    failed = checks[checks["status"] == "fail"]
    assert len(failed) and not failed["message"].str.contains('[Uu]se (?:noise=)?"auto"').any()


@pytest.mark.slow
def test_merging_levels_resolves_small_groups_check():
    table = simulate_table(LINEAR_DESIGN, 200)
    panel = cfstat.Panel(table.assign(z=table["z"].where(table["id"] >= 6, 2)), reward=None)
    assert_advice_resolves_check(
        run_audit_check(panel, "small groups"), "merge levels", run_audit_check(panel.merge_levels(), "small groups")
    )


@pytest.mark.slow
def test_merging_actions_resolves_overlap_check():
    table = simulate_table(LINEAR_DESIGN, 300)
    split_actions = table["action"].where((table["z"] == 0) | (table["action"] != 1) | (table["id"] % 2 == 0), 2)
    assert_advice_resolves_check(
        run_audit_check(table.assign(action=split_actions), "overlap"),
        "Merge actions",
        run_audit_check(table, "overlap"),
    )


@pytest.mark.slow
def test_declaring_proxy_as_state_resolves_covariates_check():
    table = simulate_table(LINEAR_DESIGN, 300)
    table["height"] = 3 * table["z"] + np.random.default_rng(0).normal(size=300)[table["id"]]
    name = "covariates by group"
    after = run_audit_check(table, name, state=["state", "height"])
    assert_advice_resolves_check(run_audit_check(table, name, covariates="height"), "make it a state", after)


@pytest.mark.slow
def test_state_rule_resolves_availability_check():
    table = simulate_table(LINEAR_DESIGN)
    name = "availability by group"
    table = table.assign(open=table["state"] > 0, action=table["action"] * (table["state"] > 0))
    after = run_audit_check(table, name, allowed={1: "state > 0"})
    assert_advice_resolves_check(run_audit_check(table, name, allowed={1: "open"}), "as a rule on the state", after)


@pytest.mark.slow
def test_missing_indicator_resolves_missing_states_check():
    table = simulate_table(LINEAR_DESIGN)
    rng = np.random.default_rng(0)
    table["other"] = rng.normal(size=len(table))
    unmeasured = rng.random(len(table)) < 0.05 + 0.4 * table["z"]
    before = run_audit_check(
        table.assign(state=table["state"].mask(unmeasured)), "blanks by group", state=["state", "other"]
    )
    filled = table.assign(state=table["state"].mask(unmeasured, 0.0), unmeasured=unmeasured)
    after = run_audit_check(
        filled, "blanks by group", state=["state", "other", "unmeasured"], order=["unmeasured", "state"]
    )
    assert_advice_resolves_check(before, "fill its blanks with one value", after)


def test_truncating_follow_up_resolves_dropout_check():
    table = simulate_table(replace(LINEAR_DESIGN, horizon=8), 300)
    table = table[(table["z"] == 0) | (table["id"] % 4 == 0) | (table["t"] < 3)]
    after = run_audit_check(table[table["t"] < 3], "dropout by group")
    assert_advice_resolves_check(run_audit_check(table, "dropout by group"), "only the early steps", after)


@pytest.mark.slow
def test_restricting_actions_resolves_effective_sample_size_check():
    table = simulate_table(LINEAR_DESIGN)
    name = "effective sample size"
    table["action"] = table["action"] * (table["state"] < 0.5)
    before, after = (
        run_audit_check(table, name, lambda rows: 1, allowed=allowed) for allowed in (None, {1: "state < 0.5"})
    )
    assert_advice_resolves_check(before, "allowed=", after)
    assert before["message"].count("'<lambda>'") == 1 and "'logged'" not in before["message"]


def test_restricting_to_common_support_resolves_range_check():
    table = simulate_table(LINEAR_DESIGN, 1500).query("t == 0")
    rng = np.random.default_rng(0)
    age = rng.uniform(20, np.where(table["z"] == 1, 40, 70))
    table = table.assign(age=age, state=table["state"] + age / 3)
    before, after = (
        run_audit_check(subset, "counterfactual range", covariates="age")
        for subset in (table, table[table["age"] < 40])
    )
    assert_advice_resolves_check(before, "people whose states overlap", after)


def test_lower_discount_resolves_convergence_check():
    table = simulate_table(LINEAR_DESIGN, 200)
    model = cfstat.LM(iterations=3)
    policies = (cfstat.fit_policy(table, method="unaware", model=model, gamma=gamma) for gamma in (0.95, 0.01))
    before, after = (run_audit_check(table, "convergence", policy) for policy in policies)
    assert_advice_resolves_check(before, "Lower gamma", after)
