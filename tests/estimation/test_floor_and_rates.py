"""Tests of the CF metric's floor and lower limit near 0, and of the four-fifths rule."""

import numpy as np
import pytest

import cfstat
from reports.chain import ThresholdRule

PERSISTENT = cfstat.Environment(
    lambda z, u: u, lambda s, a, z, u: 0.97 * s + 0.1 * a + 0.25 * u, lambda s, a, z, u: u, horizon=15
)
SHIFTED = cfstat.Environment(lambda z, u: z + u, lambda s, a, z, u: 0.5 * (s + z) + u, lambda s, a, z, u: u, horizon=3)


@pytest.mark.slow
def test_null_effect_gives_zero_lower_limit_and_estimate_near_floor():
    tables = (cfstat.simulate(PERSISTENT, 100, seed=seed) for seed in range(12))
    results = [cfstat.cf_metric(ThresholdRule(0, 0.3), table, draws=20) for table in tables]
    assert sum(result.conf_low > 0 for result in results) <= 1
    estimate, floor = np.mean([(result.estimate, result.floor) for result in results], axis=0)
    assert estimate > 0.05 and floor == pytest.approx(estimate, rel=0.3)
    assert (
        "do not show that any decision would change"
        in next(result for result in results if not result.conf_low).summary()
    )


def test_true_effect_exceeds_floor():
    result = cfstat.cf_metric(ThresholdRule(0, 0.5), cfstat.simulate(SHIFTED, 500, seed=0), draws=30)
    assert (
        5 * result.floor
        < result.conf_low
        < cfstat.cf_metric(ThresholdRule(0, 0.5), SHIFTED).estimate
        < result.conf_high
    )


@pytest.mark.parametrize(("probabilities", "verdict"), [((0.0, 0.02), "unfair"), ((0.017, 0.02), "fair")])
def test_rare_action_below_four_fifths_is_unfair(probabilities, verdict):
    def randomise_by_group(rows):
        probability = np.take(probabilities, rows["z"])
        return np.column_stack([1 - probability, probability])

    audit = cfstat.audit(cfstat.simulate(SHIFTED, 400, seed=1), policies={"rule": randomise_by_group}, draws=20)
    rates = audit.fairness["rule"].by_action.query("action == 1")
    assert audit.verdicts["rule"] == verdict and audit.fairness["rule"].conf_high < 0.05
    assert rates["estimate"].tolist() == pytest.approx(probabilities) and rates["lower"].tolist() == [True, False]
    assert ("four fifths" in audit.reasons["rule"]) == (verdict == "unfair")


def test_action_rate_intervals_cover_true_rates():
    rule = ThresholdRule(0, 2.5)
    truth = cfstat.cf_metric(rule, SHIFTED, people=50_000).by_action
    result = cfstat.cf_metric(rule, cfstat.simulate(SHIFTED, 1500, seed=2), draws=40).by_action
    assert ((result["conf_low"] < truth["estimate"]) & (truth["estimate"] < result["conf_high"])).all()
    assert result["under_four_fifths"].tolist() == truth["under_four_fifths"].tolist() == [False, False, True, False]


def test_single_changed_decision_is_not_a_significant_shortfall():
    table = cfstat.simulate(SHIFTED, 300, seed=3)
    result = cfstat.cf_metric(lambda rows: 1 * ((rows["id"] == 7) & (rows["z"] == 1)), table, draws=40)
    assert result.estimate > 0 and result.shortfalls.empty


@pytest.mark.slow
def test_ratio_interval_containing_four_fifths_is_inconclusive():
    table = cfstat.simulate(SHIFTED, 600, seed=4)

    def rule(rows):
        return 1 * ((rows["id"] < 14) | ((rows["id"] < 24) & (rows["z"] == 1)))

    audit = cfstat.audit(table, policies=[rule], draws=100)
    assert audit.fairness["rule"].conf_high < 0.05 and audit.fairness["rule"].shortfalls.empty
    assert audit.verdicts["rule"] == "inconclusive" and "cannot tell from four fifths" in audit.reasons["rule"]
