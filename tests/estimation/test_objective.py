"""Policies are valued at the discount factor and horizon for which they were optimized."""

import pytest

import cfstat
from cfstat.cli import main

DESIGN = cfstat.linear_design()


@pytest.fixture(scope="module")
def table():
    return cfstat.simulate(DESIGN, people=80, horizon=4, seed=0)


@pytest.fixture(scope="module")
def staged_policy(table):
    return cfstat.fit_policy(table, method="unaware", gamma=1, horizon=2)


def test_policy_value_defaults_to_policy_objective(staged_policy):
    def estimate_value(**options):
        return cfstat.policy_value(staged_policy, DESIGN, people=200, **options).estimate

    assert estimate_value() == estimate_value(gamma=1, horizon=2)
    assert estimate_value() not in (estimate_value(gamma=0.9), estimate_value(horizon=4))


def test_conflicting_objectives_fall_back_to_default_gamma(table, staged_policy):
    other_policy = cfstat.fit_policy(table, method="unaware", gamma=0.5)
    with pytest.warns(UserWarning, match=r"gamma: 0\.5, 1\.0.*gamma=0\.9"):
        assert "gamma = 0.9" in cfstat.value_difference(staged_policy, other_policy, DESIGN, people=200).method
    difference = cfstat.value_difference(staged_policy, other_policy, DESIGN, gamma=0.7, people=200)
    assert "2 steps, gamma = 0.7" in difference.method


def test_audit_command_uses_saved_objective(table, staged_policy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cfstat.Audit, "to_html", lambda *args, **options: None)
    table.to_csv("trial.csv", index=False)
    cfstat.save(staged_policy, "policy.cfstat")
    assert main(["audit", "trial.csv", "--policy", "policy.cfstat", "--draws", "10", "-o", "page.html"]) == 0
    assert "horizon of 2 (as specified) and a discount of 1." in capsys.readouterr().out
