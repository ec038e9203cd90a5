"""Tests of an audit's verdicts, comparisons, checks and sensitivity analyses."""

import re
from dataclasses import replace

import numpy as np
import pytest

import cfstat
from cfstat.core.results import TIDY_COLUMNS
from tests.tables import LINEAR_DESIGN, TRUE_FORMULA, simulate_linear_table, simulate_with_true_states, treat_everyone


@pytest.fixture(scope="module")
def audit():
    return cfstat.audit(simulate_linear_table(2000), draws=40)


def get_statuses(checks):
    return dict(zip(checks["check"], checks["status"]))


def alternate_actions(history):
    """Return actions that depend only on the time, so that the true CF metric is 0."""
    return history["t"] % 2


def test_verdicts_when_the_assumptions_hold(audit):
    assert audit.verdicts == {
        "fair": "fair",
        "full": "unfair",
        "unaware": "unfair",
        "random": "fair",
        "logged": "unfair",
    }
    assert set(audit.checks["status"]) == {"pass"}
    assert "constant" in audit.reasons["random"]
    assert list(audit.tidy()) == ["policy", "metric", *TIDY_COLUMNS[1:]]


def test_value_differences_are_paired(audit):
    price = audit.comparisons.set_index("comparison").loc["price of fairness"]
    assert price["estimate"] == pytest.approx(audit.values["full"].estimate - audit.values["fair"].estimate)
    unpaired_error = np.hypot(audit.values["full"].std_error, audit.values["fair"].std_error)
    assert price["std_error"] < 0.6 * unpaired_error
    assert set(audit.comparisons["against"]) == {"fair", "logged", "always 1"}


def test_group_differences_equal_observed_action_rates(audit):
    rates = audit.group_differences.query("policy == 'logged' and measure == 'rate of 1'")
    np.testing.assert_allclose(rates["estimate"], audit.panel.table.groupby("z")["action"].mean())


def test_error_curve_matches_true_metric_under_shifted_effect(audit):
    def compute_true_metric(error):
        shifted_design = replace(
            LINEAR_DESIGN,
            initial=lambda z, u: LINEAR_DESIGN.initial(z, u) + error * z,
            transition=lambda s, a, z, u: LINEAR_DESIGN.transition(s, a, z, u) + error * z,
        )
        table, truth = simulate_with_true_states(shifted_design, 2000)
        actions_z0, actions_z1 = (
            audit.policies["fair"].predict(table.assign(z=z, state=truth[:, z, 0])) for z in (0, 1)
        )
        return (actions_z0 != actions_z1).mean()

    curve = audit.error_curve.query("policy == 'fair'").set_index("error")["greatest"]
    assert curve[0.4] == pytest.approx(max(compute_true_metric(-0.4), compute_true_metric(0.4)), rel=0.25)
    error = audit.tipping_points.set_index("policy")["error"]
    assert error["random"] == np.inf
    margin = 0.05 - max(audit.fairness["fair"].conf_high, audit.fairness["fair"].cumulative.conf_high)
    assert np.interp(error["fair"], curve.index, curve) - curve[0] == pytest.approx(margin)
    assert audit.sensitivity.query("policy == 'unaware'")["estimate"].between(0.3, 0.42).all()
    assert audit.sensitivity["judge"].nunique() == 4


def test_small_sample_is_inconclusive_and_reports_required_size():
    table = simulate_linear_table(100)
    audit = cfstat.audit(table, policies=[cfstat.fit_policy(table, tolerance=None), treat_everyone], draws=40)
    assert audit.verdicts == {"fair": "inconclusive", "treat_everyone": "fair"}
    assert 200 < int(re.search(r"Roughly ([\d,]+) people", audit.reasons["fair"])[1].replace(",", "")) < 3000
    assert "constant" in audit.reasons["treat_everyone"]
    assert get_statuses(audit.checks)["constant policy"] == "warn"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cfstat.CfstatWarning")
@pytest.mark.parametrize(
    ("design", "formula"),
    [
        (cfstat.root_design(), "~ state + action + z"),
        (LINEAR_DESIGN, "~ state * action"),
        (cfstat.spread_design(), "auto"),
    ],
)
def test_misspecified_policy_is_evaluated_under_independent_model(design, formula):
    table = cfstat.simulate(design, 600)
    policy = cfstat.fit_policy(
        table, transitions=cfstat.fit_transitions(formula, table, noise="additive"), tolerance=None
    )
    audit = cfstat.audit(table, policies=policy, draws=20)
    assert audit.verdicts["fair"] == "unfair"
    assert "fail" in set(audit.checks.query("check.str.endswith('(fair)')")["status"])


def shift_state(table, amount):
    return table.assign(state=table["state"] + amount)


def simulate_with_noise(noise):
    return simulate_linear_table(800, transition=lambda s, a, z, u: LINEAR_DESIGN.transition(s, a, z, noise(s, z, u)))


VIOLATING_TABLES = {
    "residual mean": lambda: simulate_with_noise(lambda s, z, u: u + 0.5 * np.sin(2 * s)),
    "residual spread": lambda: simulate_with_noise(lambda s, z, u: u * (1 + 0.6 * z)),
    "residual distribution": lambda: simulate_with_noise(lambda s, z, u: np.where(z == 1, (u**2 - 1) / 2**0.5, u)),
    "serial dependence": lambda: shift_state(table := simulate_linear_table(800), 1.5 * np.sin(table["id"])),
    "drift over time": lambda: shift_state(table := simulate_linear_table(800), 0.03 * table["t"] ** 2 * table["z"]),
    "z predictable": lambda: simulate_with_noise(lambda s, z, u: u * (1 + z)),
    "counterfactual range": lambda: simulate_linear_table(
        800, initial=lambda z, u: u * (0.1 + z), transition=lambda s, a, z, u: u * (0.1 + z)
    ),
    "reward model": lambda: simulate_linear_table(800, reward=lambda s, a, z, u: s**2 + u),
}


@pytest.mark.parametrize("name", VIOLATING_TABLES)
def test_model_check_fails_when_assumption_is_violated(name):
    table = VIOLATING_TABLES[name]()
    checks = cfstat.check_transitions(cfstat.fit_transitions(TRUE_FORMULA, table, noise="additive"), table)
    assert get_statuses(checks)[name] == "fail"


def test_small_deviation_passes_checks_in_large_table():
    table = simulate_linear_table(
        30_000,
        transition=lambda s, a, z, u: LINEAR_DESIGN.transition(s, a, z, u * (1 + 0.05 * z) + 0.04 * np.sin(2 * s)),
    )
    checks = cfstat.check_transitions(cfstat.fit_transitions(TRUE_FORMULA, table, noise="additive"), table)
    assert "fail" not in set(checks["status"])


@pytest.mark.filterwarnings("ignore::cfstat.CfstatWarning")
@pytest.mark.parametrize(
    ("name", "make_table", "expected_verdict"),
    [
        ("overlap", lambda: simulate_linear_table(behaviour=lambda s, z: 0.7 * z), "inconclusive"),
        ("small groups", lambda: simulate_linear_table().query("z == 0 or id < 12"), "inconclusive"),
        (
            "dropout by group",
            lambda: simulate_linear_table().query("z == 0 or t == 0 or (t + id) % 3 > 0"),
            "inconclusive",
        ),
        ("dropout by group", lambda: simulate_linear_table().query("z == 0 or t <= id % 10"), "fair"),
        ("effective sample size", lambda: simulate_linear_table(behaviour=lambda s, z: 0.5 * (s < 0)), "fair"),
    ],
)
def test_only_a_decisive_failed_check_prevents_a_fair_verdict(name, make_table, expected_verdict):
    """The policy's CF metric is 0, so only a check can prevent the verdict "fair"."""
    audit = cfstat.audit(make_table(), policies={"p": alternate_actions}, draws=10)
    assert get_statuses(audit.checks)[name] == "fail"
    assert audit.fairness["p"].conf_high == 0
    assert audit.verdicts["p"] == expected_verdict
    assert (name in audit.reasons["p"]) == (expected_verdict == "inconclusive")


def test_convergence_check_fails_without_changing_the_verdict():
    table = simulate_linear_table()
    with pytest.warns(cfstat.CfstatWarning, match="did not converge"):
        policy = cfstat.fit_policy(table, tolerance=None, model=cfstat.LM(iterations=2))
    audit = cfstat.audit(table, policies=policy, tolerance=0.2, draws=10)
    assert get_statuses(audit.checks)["convergence"] == "fail"
    assert audit.verdicts == {"fair": "fair"}


@pytest.mark.parametrize(
    "options",
    [{"tolerance": 5}, {"level": 95}, {"draws": 3}, {"policies": {}}, {"seed": -1}, {"gamma": 2}, {"n_jobs": 0}],
)
def test_invalid_argument_error_names_parameter(options):
    with pytest.raises(cfstat.DataError, match=next(iter(options))):
        cfstat.audit(simulate_linear_table(30), **options)
