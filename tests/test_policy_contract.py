"""The contract that every kind of policy satisfies, on people who are not in its training table."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import cfstat
from tests.contracts import ACTIONS, POLICY_FACTORIES, STATE, STEP_COUNT, TREATMENT, make_contract_table

TABLE = make_contract_table(person_count=60, seed=1)


@pytest.fixture(params=POLICY_FACTORIES)
def policy(request, contract_policies):
    return contract_policies[request.param]


def test_each_fixture_is_of_its_declared_kind(contract_policies):
    assert [kind for kind, policy in contract_policies.items() if policy.is_constant] == ["constant"]
    assert contract_policies["fair"].bound is None
    assert 0 < contract_policies["bounded"].bound.conf_high <= 0.05
    assert "fairness bound" in set(contract_policies["bounded"].explain(TABLE)["decided_by"])
    assert "budget" in set(contract_policies["budget"].explain(TABLE)["decided_by"])
    assert contract_policies["tree"].explain(TABLE)["decided_by"].str.contains(STATE).any()
    assert contract_policies["staged"].horizon == STEP_COUNT


def test_predictions_align_with_the_input_index(policy):
    actions = policy.predict(TABLE)
    assert actions.index.equals(TABLE.index)
    sorted_table = TABLE.sort_values(["id", "t"])
    assert_series_equal(policy.predict(sorted_table), actions[sorted_table.index])
    assert_frame_equal(policy.predict_proba(sorted_table), policy.predict_proba(TABLE).loc[sorted_table.index])


def test_probabilities_sum_to_one_and_support_the_predicted_action(policy):
    probabilities = policy.predict_proba(TABLE)
    assert sorted(probabilities.columns) == sorted(ACTIONS)
    assert (probabilities >= 0).all(axis=None)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert all(probabilities.loc[row, action] > 0 for row, action in policy.predict(TABLE).items())


def test_step_equals_predict(policy):
    table = TABLE.assign(previous_action=TABLE.sort_values("t").groupby("id")["action"].shift())
    history = None
    step_actions = []
    # Entry is staggered, so that a call mixes new people with people at various steps.
    for _, rows in table.groupby(table["t"] + table["id"] % 3):
        actions, history = policy.step(rows, history, previous_action="previous_action")
        step_actions.append(actions)
    assert_series_equal(pd.concat(step_actions)[TABLE.index], policy.predict(TABLE))


def test_decision_ignores_later_rows_its_own_action_and_rewards(policy):
    early_rows = TABLE[TABLE["t"] <= 1].drop(columns="reward")
    early_rows["action"] = early_rows["action"].mask(early_rows["t"] == 1)
    assert_frame_equal(policy.predict_proba(early_rows), policy.predict_proba(TABLE).loc[early_rows.index])


def test_decision_ignores_other_people(policy):
    subset = TABLE[TABLE["id"] % 7 == 3]
    assert_series_equal(policy.predict(subset), policy.predict(TABLE)[subset.index])


def test_disallowed_action_has_zero_probability(policy):
    probability = policy.predict_proba(TABLE)[TREATMENT]
    assert probability[~TABLE["is_open"]].max() == 0
    assert policy.is_constant or probability[TABLE["is_open"]].max() > 0


def test_saved_pickled_and_copied_policies_predict_identically(policy, tmp_path):
    cfstat.save(policy, tmp_path / "policy.cfstat")
    for clone in (cfstat.load(tmp_path / "policy.cfstat"), pickle.loads(pickle.dumps(policy)), copy.deepcopy(policy)):
        assert_frame_equal(clone.predict_proba(TABLE), policy.predict_proba(TABLE), check_exact=True)
        assert_series_equal(clone.predict(TABLE), policy.predict(TABLE))
        assert clone.summary() == policy.summary()


def test_loaded_policy_continues_the_history_of_the_original(policy, tmp_path):
    first_rows, second_rows = (TABLE[TABLE["t"] == t] for t in (0, 1))
    cfstat.save(policy, tmp_path / "policy.cfstat")
    cfstat.save(policy.step(first_rows)[1], tmp_path / "history.cfstat")
    actions, _ = cfstat.load(tmp_path / "policy.cfstat").step(
        second_rows, cfstat.load(tmp_path / "history.cfstat"), previous_action=first_rows.set_index("id")["action"]
    )
    assert_series_equal(actions, policy.predict(TABLE)[second_rows.index])
