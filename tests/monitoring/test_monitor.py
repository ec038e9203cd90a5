"""Tests of `monitor`: drift in inputs, residuals and outcomes, overrides, and the CF metric."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat.cli import main
from cfstat.data import encode_panel
from cfstat.drift.baseline import DriftBaseline
from cfstat.monitoring.drift_checks import run_drift_checks
from tests.fixtures.make_saved import FIXTURE_DIRECTORY, make_panel, make_survey_table

pytestmark = pytest.mark.filterwarnings("ignore::cfstat.core.errors.CfstatWarning")
DESIGN = cfstat.linear_design()


@pytest.fixture(scope="module")
def trial():
    return cfstat.simulate(DESIGN, 500, seed=0)


@pytest.fixture(scope="module")
def policy(trial):
    return cfstat.fit_policy(trial, tolerance=None)


@pytest.fixture(scope="module")
def logs(policy):
    return cfstat.simulate(DESIGN, 500, policy=policy, seed=1)


def run_monitor(policy, table, **options):
    return cfstat.monitor(policy, table, draws=20, **options)


def find_checks(result, status):
    return set(result.checks.loc[result.checks["status"] == status, "check"])


def get_row(result, term, group):
    return result.tidy().set_index(["term", "group"]).loc[term, group]


def shift_transition(shift):
    return replace(DESIGN, transition=lambda s, a, z, u: DESIGN.transition(s, a, z, u) + shift * z)


def test_policy_actions_do_not_count_as_drift():
    design = replace(DESIGN, transition=lambda s, a, z, u: DESIGN.transition(s, a, z, u) + 0.7 * a)
    trial = cfstat.simulate(design, 500, seed=0)
    policy = cfstat.fit_policy(trial, tolerance=None)
    logs = cfstat.simulate(design, 500, policy=policy, seed=1)
    assert ((logs.mean() - trial.mean())[["state", "reward"]] > 0.5).all()
    result = run_monitor(policy, logs)
    assert find_checks(result, "pass") >= {"inputs", "residuals", "overrides", "outcomes"} and not result.alarm
    assert list(result.checks.columns) == ["check", "status", "message", "size", "limit", "decisive"]
    assert get_row(result, "CF metric", "everyone")["estimate"] < 0.05


def test_standard_errors_include_training_variance():
    """With the sampling variance of the logs alone, the standardised differences would have an SD of about 5."""
    ratios = []
    for seed in range(20):
        policy = cfstat.fit_policy(cfstat.simulate(DESIGN, 80, seed=seed), method="unaware", history="none")
        logs = encode_panel(cfstat.simulate(DESIGN, 1500, policy=policy, seed=100 + seed), policy.schema)
        ratios += [
            comparison.difference / comparison.contrast.std_error
            for _, comparisons in run_drift_checks(policy, logs, 0)
            for comparison in comparisons
        ]
    ratios = np.array([ratio for ratio in ratios if abs(ratio) > 1e-6])
    assert 0.75 < np.sqrt(np.mean(ratios**2)) < 1.25


@pytest.mark.parametrize(("method", "term"), [("fair", "residual of 'state'"), ("unaware", "next 'state'")])
def test_shifted_effect_is_detected_and_estimated(trial, method, term):
    policy = cfstat.fit_policy(trial, method=method, tolerance=None)
    result = run_monitor(policy, cfstat.simulate(shift_transition(0.3), 500, policy=policy, seed=2))
    assert find_checks(result, "fail") == {"residuals"}
    assert get_row(result, term, "1")["estimate"] == pytest.approx(0.3, abs=0.07)
    assert get_row(result, term, "0")["estimate"] == pytest.approx(0, abs=0.12)


@pytest.mark.parametrize(
    ("change", "check", "expected_text"),
    [
        ({"initial": lambda z, u: DESIGN.initial(z, u) + 0.6 * z}, "inputs", "first 'state'"),
        ({"level_shares": (0.75, 0.25)}, "inputs", "share of group"),
        ({"transition": lambda s, a, z, u: DESIGN.transition(s, a, z, u * (1 + z / 2))}, "residuals", "spread"),
        ({"reward": lambda s, a, z, u: DESIGN.reward(s, a, z, u) - 0.5 * z}, "outcomes", "in group 1"),
    ],
)
def test_each_change_fails_its_own_check(policy, change, check, expected_text):
    result = run_monitor(policy, cfstat.simulate(replace(DESIGN, **change), 500, policy=policy, seed=3))
    assert find_checks(result, "fail") == {check}
    assert expected_text in result.checks.set_index("check").loc[check, "message"]


def test_outcomes_pass_if_higher_and_are_inconclusive_if_missing(policy, logs):
    assert "outcomes" in find_checks(run_monitor(policy, logs.assign(reward=logs["reward"] + 1)), "pass")
    assert "outcomes" in find_checks(run_monitor(policy, logs.drop(columns="reward")), "inconclusive")


@pytest.mark.parametrize(("shares", "is_failure"), [((0.15, 0.15), False), ((0.05, 0.25), True)])
def test_overrides_fail_only_if_they_depend_on_the_group(trial, logs, shares, is_failure):
    policy = cfstat.fit_policy(trial, method="unaware", history="none")
    flipped = np.random.default_rng(0).random(len(logs)) < np.array(shares)[logs["z"]]
    result = run_monitor(policy, logs.assign(action=(policy.predict(logs) ^ flipped).where(logs["action"].notna())))
    assert ("overrides" in find_checks(result, "fail")) == is_failure
    assert [get_row(result, "share overridden", group)["observed"] for group in "01"] == pytest.approx(shares, abs=0.02)


def test_cf_metric_does_not_pass_if_covariate_has_become_a_proxy():
    rng = np.random.default_rng(0)

    def simulate_table(shift):
        z, action = rng.integers(2, size=(2, 1500))
        state, income, noise = rng.normal(size=(3, 1500))
        income += shift * z
        return pd.DataFrame(
            {"z": z, "state": state, "income": income, "action": action, "reward": 5 * action * income + noise}
        )

    panel = cfstat.Panel(simulate_table(0.0), id=None, t=None, covariates="income")
    policy = cfstat.fit_policy(panel, method="unaware")
    before, after = (run_monitor(policy, simulate_table(shift)).checks.set_index("check") for shift in (0.0, 1.0))
    assert before.loc["cf_metric", "status"] == "pass"
    assert after.loc["cf_metric", "status"] == "inconclusive"
    assert "'income'" in after.loc["cf_metric", "message"]


def test_cf_metric_fails_only_if_tolerance_is_set(policy):
    design = shift_transition(1.0)
    logs = cfstat.simulate(design, 500, policy=policy, seed=4)
    result = run_monitor(policy, logs, tolerance=0.05)
    assert "cf_metric" in find_checks(result, "fail") and "cf_metric" in find_checks(run_monitor(policy, logs), "warn")
    truth = cfstat.cf_metric(policy, design, people=4000).estimate
    assert get_row(result, "CF metric", "everyone")["estimate"] == pytest.approx(truth, abs=0.03)


@pytest.mark.parametrize("people", [1, 2, 15])
def test_small_batch_is_inconclusive(policy, people, tmp_path):
    result = run_monitor(policy, cfstat.simulate(shift_transition(2.0), people, policy=policy))
    assert set(result.checks["status"]) == {"inconclusive"} and "too few to tell" in result.summary()
    assert result.tidy().empty
    result.to_html(tmp_path / "page.html")


def test_small_group_is_not_tested_or_reported(policy, logs):
    subset = logs[(logs["z"] == 0) | logs["id"].isin(logs.loc[logs["z"] == 1, "id"].unique()[:3])]
    result = run_monitor(policy, subset)
    table = result.tidy()
    assert set(table["group"]) == {"0", "everyone"} and "In 1 there are too few to tell" in result.summary()
    assert table.loc[table["term"].str.startswith("share of group"), "observed"].isna().all()


@pytest.mark.parametrize("as_panel", [False, True])
@pytest.mark.parametrize("column", ["z", "site", "action"])
@pytest.mark.parametrize(("person_count", "status"), [(1, "warn"), (60, "fail")])
def test_unseen_label_excludes_people_and_is_reported(trial, logs, column, person_count, status, as_panel):
    def create_panel(table):
        return cfstat.Panel(table, covariates="site")

    def add_labels(table):
        actions = table["action"].map({0: "wait", 1: "treat"})
        return table.assign(site=np.where(table["id"] % 2, "north", "south"), z=table["z"].astype(str), action=actions)

    policy = cfstat.fit_policy(create_panel(add_labels(trial)), method="random")
    table = add_labels(logs)
    is_unseen = table["id"] < person_count
    expected = run_monitor(policy, table[~is_unseen])
    table[column] = table[column].mask(is_unseen & ((table["t"] == 2) | (column != "action")), "novel")
    result = run_monitor(policy, create_panel(table) if as_panel else table)
    pd.testing.assert_frame_equal(result.tidy(), expected.tidy())
    checks = result.checks.set_index("check")
    assert checks.loc["labels", "status"] == status and f"'novel' in {column!r}" in checks.loc["labels", "message"]
    assert ("fewer than 5 people" if person_count == 1 else "60 people") in checks.loc["labels", "message"]
    assert "cf_metric" in find_checks(expected, "pass") and result.alarm == (status == "fail")
    assert ("cf_metric" in find_checks(result, "pass")) == (status == "warn" and column != "z")
    assert bool(find_checks(result, "pass")) == (status == "warn")


def test_unseen_combination_of_known_labels_is_excluded(trial, logs, tmp_path):
    training = trial.assign(region=np.where((trial["z"] == 1) & (trial["id"] % 2 == 1), "east", "west"))
    policy = cfstat.fit_policy(cfstat.Panel(training, z=["z", "region"]), method="random")
    result = run_monitor(policy, logs.assign(region=np.where(logs["id"] % 2, "east", "west")))
    assert "labels" in find_checks(result, "fail") and "a combination of 'z', 'region'" in result.summary()
    result.to_html(tmp_path / "page.html")
    assert "Unseen labels" in (tmp_path / "page.html").read_text("utf-8")
    with pytest.raises(cfstat.DataError, match="'north'"):
        run_monitor(policy, logs.assign(region="north"))


def test_intervals_use_clusters_and_weights(trial):
    rng = np.random.default_rng(0)

    def assign_sites(table):
        site = table["id"] % 25
        return table.assign(site=site, reward=table["reward"] + rng.normal(0, 0.7, 25)[site], w=1.0 + 3 * table["z"])

    training = assign_sites(trial)
    unweighted_policy = cfstat.fit_policy(training, method="unaware")
    survey_policy = cfstat.fit_policy(cfstat.Panel(training, cluster="site", weights="w"), method="unaware")
    logs = assign_sites(cfstat.simulate(DESIGN, 500, policy=survey_policy, seed=5))
    results = run_monitor(unweighted_policy, logs), run_monitor(survey_policy, logs)
    errors = [get_row(result, "mean 'reward'", "everyone")["std_error"] for result in results]
    assert errors[1] == pytest.approx(0.7 * np.sqrt(2 / 25), rel=0.35) and errors[1] > 2 * errors[0]
    assert get_row(results[1], "share of group '1'", "everyone")["observed"] == pytest.approx(0.8, abs=0.04)
    assert not results[1].alarm
    with pytest.raises(cfstat.DataError, match="clustered by 'site'"):
        run_monitor(survey_policy, logs.drop(columns="site"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tolerance": 0.0}, {"form": "tree", "tolerance": None}, {"method": "full"}])
def test_constant_tree_and_full_policies_pass_without_drift(options):
    policy = cfstat.fit_policy(cfstat.simulate(DESIGN, 150, seed=6), **options)
    result = run_monitor(policy, cfstat.simulate(DESIGN, 200, policy=policy, seed=7))
    assert find_checks(result, "pass") >= {"inputs", "residuals", "overrides", "outcomes"} and not result.alarm
    assert policy.is_constant == (options == {"tolerance": 0.0})


@pytest.mark.parametrize("method", ["fair", "full"])
def test_drift_is_detected_in_labelled_states_and_covariates(method):
    states = ["pain", "sleep", "mood", "doses", "credit"]
    panel = make_panel(make_survey_table(300), states, cluster="clinic", weights="weight")
    policy = cfstat.fit_policy(panel, method=method, transitions="~ pain + site + care", tolerance=None)
    logs = make_survey_table(300, seed=1)
    changed = logs.assign(cover="plus", mood=logs["mood"].mask((logs["day"] > logs["day"].min()), "low"))
    unchanged_results, changed_results = (
        run_drift_checks(policy, encode_panel(table, policy.schema), 0) for table in (logs, changed)
    )
    assert [check.status for check, _ in unchanged_results] == ["pass"] * 3
    assert [check.status for check, _ in changed_results][:2] == ["fail"] * 2


def test_single_decision_logs_skip_residuals(trial, logs):
    policy = cfstat.fit_policy(trial[trial["t"] <= 1], method="unaware")
    result = run_monitor(policy, logs[logs["t"] == 0])
    assert "residuals" in find_checks(result, "inconclusive") and {"inputs", "outcomes"} <= find_checks(result, "pass")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["splines", "mixed", "network", "full", "random", "logged"])
def test_format_1_policy_runs_checks_without_baseline(name):
    result = run_monitor(
        cfstat.load(FIXTURE_DIRECTORY.with_name("format-1") / f"{name}.cfstat"),
        make_survey_table(person_count=120, seed=3),
    )
    assert result.checks["message"].str.contains("no summaries").tolist() == [True, True, False, True, False]
    assert "cf_metric" in set(result.tidy()["check"])


def test_saved_baseline_matches_its_training_table():
    """The fixture is the unbounded policy of simulate(linear_design(), 100, horizon=5, seed=0)."""
    result = run_monitor(
        cfstat.load(FIXTURE_DIRECTORY / "monitored.cfstat"), cfstat.simulate(DESIGN, 100, horizon=5, seed=0)
    )
    assert result.tidy().query("check in ['inputs', 'outcomes']")["estimate"].abs().max() < 1e-6


def test_baseline_is_saved_and_size_is_independent_of_table(policy, logs, tmp_path):
    cfstat.save(policy, tmp_path / "policy.cfstat")
    reloaded_result = run_monitor(cfstat.load(tmp_path / "policy.cfstat"), logs)
    pd.testing.assert_frame_equal(reloaded_result.tidy(), run_monitor(policy, logs).tidy())
    large_baseline = DriftBaseline.from_panel(cfstat.Panel(cfstat.simulate(DESIGN, 2000)), policy.transitions, 0)
    assert len(pickle.dumps(large_baseline)) == pytest.approx(len(pickle.dumps(policy.drift_baseline)), rel=0.01)


def test_invalid_input_raises_data_error(policy, logs):
    with pytest.raises(cfstat.DataError, match="takes a Policy"):
        cfstat.monitor(logs, policy)
    with pytest.raises(cfstat.DataError, match="earlier rows"):
        cfstat.monitor(policy, logs[logs["t"] > 3])
    damaged = replace(policy.drift_baseline, information=policy.drift_baseline.information[:1])
    with pytest.raises(cfstat.DataError, match="damaged"):
        cfstat.monitor(replace(policy, drift_baseline=damaged), logs)


def test_page_escapes_text_and_contains_no_id(trial, logs, tmp_path):
    def add_text_labels(table):
        return table.assign(id="person" + table["id"].astype(str), z=table["z"].map({0: "<script>a", 1: "b"}))

    run_monitor(cfstat.fit_policy(add_text_labels(trial), method="unaware"), add_text_labels(logs)).to_html(
        tmp_path / "p.html", title="<i>t"
    )
    page = (tmp_path / "p.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;a" in page and "&lt;i&gt;t" in page and "<script" not in page and "person1" not in page


def test_exit_status_distinguishes_alarm_from_invalid_input(policy, logs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cfstat.save(policy, "policy.cfstat")
    tables = [logs, logs[logs["id"] < 2], logs.drop(columns="state"), logs.assign(reward=logs["reward"] - 1)]
    statuses = []
    for table in tables:
        table.to_csv("logs.csv", index=False)
        statuses.append(main(["monitor", "policy.cfstat", "logs.csv", "--draws", "20", "-o", "page.html"]))
    assert statuses == [0, 0, 2, 3]
    assert "outcomes (fail)" in capsys.readouterr().out and "Alarm" in (tmp_path / "page.html").read_text("utf-8")
