"""Invariances of decisions, on seeded random tables with ragged lengths, missing values and every noise model."""

import warnings

import numpy as np
import pandas as pd
import pytest

import cfstat

DESIGNS = [
    cfstat.linear_design(),
    cfstat.root_design(),
    cfstat.clinic_design(),
    cfstat.spread_design(),
    cfstat.discrete_design(),
]


@pytest.fixture(scope="module", params=range(len(DESIGNS)))
def case(request):
    design = DESIGNS[request.param]
    rng = np.random.default_rng(request.param)
    table = cfstat.simulate(design, 150, horizon=6, seed=request.param)
    table = table[table["t"] <= table["id"].map(pd.Series(rng.integers(0, 12, 150)))].copy()
    states = list(design.states)
    table[states] = table[states].mask(rng.random(table[states].shape) < 0.04)
    table.loc[rng.random(len(table)) < 0.03, ["action", "reward"]] = np.nan
    policy = fit_unbounded_policy(table, states)
    return table, states, policy, policy.predict(table), rng


def fit_unbounded_policy(table, states):
    return cfstat.fit_policy(cfstat.Panel(table, state=states), tolerance=None)


def test_factual_world_equals_observed_values(case):
    table, states, policy, _, _ = case
    worlds = policy.transitions.counterfactuals(table)
    factual = table.merge(worlds, left_on=["id", "t", "z"], right_on=["id", "t", "world"], suffixes=("", "*"))
    assert len(factual) == len(table)
    assert worlds[states].notna().all(axis=None)
    for name in (*states, "reward"):
        is_observed = factual[name].notna()
        assert (factual.loc[is_observed, name] == factual.loc[is_observed, f"{name}*"]).all()


@pytest.mark.slow
def test_decisions_are_invariant_to_row_order(case):
    table, states, _, decisions, _ = case
    shuffled = table.sample(frac=1, random_state=1)
    assert fit_unbounded_policy(shuffled, states).predict(shuffled).sort_index().equals(decisions)


@pytest.mark.slow
def test_decisions_are_invariant_to_relabelling(case):
    table, states, _, decisions, rng = case
    label_maps = {name: dict(zip(sorted(set(table[name].dropna())), "zyx")) for name in ("z", "action")}
    label_maps["id"] = dict(enumerate(f"p{number}" for number in rng.permutation(150)))
    relabelled = table.assign(**{name: table[name].map(labels) for name, labels in label_maps.items()})
    assert (fit_unbounded_policy(relabelled, states).predict(relabelled) == decisions.map(label_maps["action"])).all()


@pytest.mark.slow
def test_decisions_are_invariant_to_affine_rescaling(case):
    table, states, _, decisions, _ = case
    rescaled = table.assign(**{states[-1]: 5000 + 2.54 * table[states[-1]], "reward": table["reward"] / 1000 - 7})
    assert fit_unbounded_policy(rescaled, states).predict(rescaled).equals(decisions)


def test_decisions_do_not_depend_on_later_rows(case):
    table, _, policy, decisions, _ = case
    early_rows = table[table["t"] <= 2].copy()
    early_rows.loc[early_rows["t"] == 2, ["action", "reward"]] = np.nan
    assert policy.predict(early_rows).equals(decisions[early_rows.index])


@pytest.mark.parametrize("method", ["fair", "unaware", "random"])
def test_online_steps_match_batch_prediction(case, method):
    table, states, policy, _, _ = case
    if method != "fair":
        policy = cfstat.fit_policy(cfstat.Panel(table, state=states), method=method, tolerance=None)
    table = table.assign(before=table.groupby("id")["action"].shift())
    history = None
    actions_by_call = []
    # People enter on different days, so each call mixes new people with those at various steps.
    for _, rows in table.groupby(table["t"] + table["id"] % 3):
        actions, history = policy.step(rows.sample(frac=1, random_state=0), history, previous_action="before")
        actions_by_call.append(actions)
    assert pd.concat(actions_by_call).sort_index().equals(policy.predict(table))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_small_incomplete_table_gives_finite_estimates_or_data_error(seed):
    rng = np.random.default_rng(seed)
    design = DESIGNS[seed % len(DESIGNS)]
    table = cfstat.simulate(design, int(rng.integers(6, 40)), horizon=int(rng.integers(1, 5)), seed=seed)
    for name in (*design.states, "action", "reward"):
        table[name] = table[name].mask(rng.random(len(table)) < rng.choice([0, 0.1, 0.3]))
    table = table[rng.random(len(table)) > 0.1]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", cfstat.CfstatWarning)
        try:
            audit = cfstat.audit(cfstat.Panel(table, state=design.states), draws=10)
        except cfstat.DataError as error:
            assert table["id"].nunique() < 15  # only the smallest tables may raise
            assert any(f"{name!r}" in str(error) for name in table.columns)
            return
    assert np.isfinite(audit.tidy().iloc[:, 2:]).all(axis=None)
    assert audit.policies["fair"].is_constant
    assert audit.verdicts["unaware"] != "fair"
