"""The small-cell rule, in every output that summarises people."""

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat.data.disclosure import find_small_splits, pool_small_cells
from cfstat.data.schema import Variable

pytestmark = pytest.mark.filterwarnings("ignore::cfstat.CfstatWarning")


def create_table(label="rare", holder_count=1, first_holder=0, person_count=300):
    """Return one decision per person. `holder_count` people of the same group have the diagnosis `label`."""
    rng = np.random.default_rng(0)
    index = np.arange(person_count)
    is_holder = np.isin(index, first_holder + 2 * np.arange(holder_count))
    score = 50 + 5 * rng.normal(size=person_count)
    return pd.DataFrame(
        {
            "z": np.where(index % 2, "M", "F"),
            "diagnosis": np.where(is_holder, label, np.where(index < 200, "copd", "gout")),
            "flag": 1.0 * is_holder,
            "score": score,
            "action": rng.integers(2, size=person_count),
            "reward": rng.normal(size=person_count),
        }
    )


def create_panel(table, state="score", covariates="diagnosis"):
    return cfstat.Panel(table, id=None, t=None, state=state, covariates=covariates)


@pytest.mark.parametrize("holder_count", [1, 4, 5])
@pytest.mark.parametrize(
    ("label", "term", "suppressed_count"),
    [("rare", "diagnosis", 1), ("a reference", "diagnosis", 3), ("rare", "C(diagnosis, Sum)", 3), ("rare", "flag", 1)],
)
def test_coefficients_of_small_cell_are_suppressed(label, term, suppressed_count, holder_count):
    panel = create_panel(create_table(label, holder_count), covariates=["diagnosis", "flag"])
    fit = cfstat.fit_transitions([f"score ~ {term} + z", "reward ~ action"], panel, noise="additive")
    table = fit.tidy().query("response == 'score'").set_index("term")
    assert table["estimate"].isna().sum() == table["std_error"].isna().sum() == suppressed_count * (holder_count < 5)
    reference = fit.ols("score")
    assert table.loc["z[T.M]", "estimate"] == pytest.approx(reference.params["z[T.M]"])
    assert table.loc["z[T.M]", "std_error"] == pytest.approx(reference.bse["z[T.M]"])


def test_coefficients_count_people_and_not_rows():
    table = cfstat.simulate(cfstat.linear_design(), people=100, horizon=8, seed=0)
    panel = cfstat.Panel(table.assign(flag=1.0 * (table["id"] < 3)), covariates="flag")
    coefficients = cfstat.fit_transitions("~ state + action + z + flag", panel).tidy()
    assert coefficients["estimate"].isna().tolist() == (coefficients["term"] == "flag").tolist()


@pytest.mark.parametrize("covariate", ["diagnosis", "flag"])
def test_monitoring_summaries_do_not_depend_on_group_of_rare_person(covariate):
    baselines = []
    results = []
    for first_holder in (0, 1):
        table = create_table(first_holder=first_holder)
        policy = cfstat.fit_policy(create_panel(table, covariates=covariate), method="unaware")
        baselines.append(policy.drift_baseline)
        results.append(cfstat.monitor(policy, table, draws=10).tidy().query("check == 'inputs'"))
    pd.testing.assert_frame_equal(*results)
    np.testing.assert_array_equal(baselines[0].information, baselines[1].information)
    for first, second in zip(baselines[0].references, baselines[1].references, strict=True):
        np.testing.assert_array_equal(first.coefficients, second.coefficients)


def test_monitor_detects_rare_label_that_becomes_common():
    policy = cfstat.fit_policy(create_panel(create_table()), method="unaware")
    result = cfstat.monitor(policy, create_table(holder_count=40), draws=10)
    assert result.checks.set_index("check").loc["inputs", "status"] == "fail"


def test_rare_labels_are_pooled_if_pool_is_large():
    values = np.repeat([0.0, 1, 2, 0, 1, 2], [10, 3, 3, 10, 2, 2])
    stratum = np.repeat([0, 1], [16, 14])
    pooled = pool_small_cells(values, Variable("x", ("a", "b", "c")), stratum, np.arange(30))
    assert pooled.tolist() == [0] * 10 + [3] * 6 + [0] * 14


def test_small_splits_count_people():
    person = np.r_[np.zeros(9, dtype=int), np.arange(1, 13)]
    bin_index = np.repeat([0, 1, 2, 3], [9, 4, 4, 4])
    assert find_small_splits(bin_index, person, 3).tolist() == [True, False, True]


@pytest.mark.parametrize(("holder_count", "is_split"), [(3, False), (40, True)])
def test_tree_has_no_leaf_for_small_cell(holder_count, is_split):
    table = create_table(holder_count=holder_count)
    table["reward"] += (table["action"] - 0.5) * np.where(table["flag"] == 1, 60, -3)
    policy = cfstat.fit_policy(create_panel(table), method="unaware", form="tree", depth=2)
    assert ("'rare'" in policy.summary()) == is_split


def test_audit_tables_hide_rare_state_label_and_rare_action():
    table = create_table()
    table["action"] = np.where(table.index.isin([2, 4]) | (table.index % 6 == 1), 2, table["action"])
    audit = cfstat.audit(
        create_panel(table, ["score", "diagnosis"], None), policies={"zero": lambda rows: np.zeros(len(rows))}, draws=10
    )
    decisions = audit.table("overlap").set_index("group")["decisions"]
    assert decisions["F"].isna().sum() == 2 and decisions["M"].sum() == 150
    assert "the action 2 fewer than 5 times" in audit.summary()
    shares = audit.table("state_distributions").query("state == 'diagnosis' and stage == 'before'")
    assert shares.groupby("group")["share"].sum().tolist() == pytest.approx([1, 1])
    assert set(shares["value"]) == {0, 1}
    coefficients = audit.table("coefficients").query("response == 'diagnosis'")
    assert coefficients["estimate"].isna().tolist() == coefficients["term"].str.startswith("rare:").tolist()
