"""Models with history terms, and the repair of models that fail a check."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pandas.testing import assert_frame_equal, assert_series_equal

import cfstat
from tests.tables import (
    add_next_state,
    compute_state_error,
    get_check,
    simulate_randomised_table,
    simulate_with_true_states,
    treat_everyone,
    treat_positive_state,
)

HISTORY_FORMULA = "~ state + action + z + lag(state) + cummean(state) + ewm(state, 2) + lag(action) + cumsum(action)"
HISTORY_TERM_PATTERN = re.compile(r"\b(lag|cummean|cumsum|cumcount|ewm)\(")


def test_history_terms_match_pandas_columns():
    table = simulate_randomised_table(150, 7)
    states, actions = (table.groupby("id")[name] for name in ("state", "action"))
    reference_table = table.assign(
        last=states.shift().fillna(table["state"]),
        mean=states.transform(lambda x: x.expanding().mean()),
        recent=states.transform(lambda x: x.ewm(halflife=2).mean()),
        taken=actions.shift().fillna(0),
        doses=actions.cumsum() - table["action"],
    )
    expected = smf.ols(
        "after ~ state + action + z + last + mean + recent + taken + doses", add_next_state(reference_table)
    ).fit()
    fit = cfstat.fit_transitions(HISTORY_FORMULA, table, noise="additive")
    np.testing.assert_allclose(np.sort(fit.tidy().query("response == 'state'")["estimate"]), np.sort(expected.params))
    assert_series_equal(fit.augment()["fitted[state]"].dropna(), expected.fittedvalues, check_names=False)


def test_history_terms_use_counterfactual_history():
    table = simulate_randomised_table(100, 6)
    formula = "~ state + z + cummean(state)"
    fit = cfstat.fit_transitions(formula, table, noise="additive")
    coefficients = fit.ols("state").params
    direction = 1 - 2 * table.groupby("id")["z"].first().to_numpy()
    gaps = [direction * np.diff(table.query("t == 0").groupby("z")["state"].mean())]
    for _ in range(5):
        effect = coefficients.filter(regex="^z").item() * direction
        gaps.append(effect + coefficients["state"] * gaps[-1] + coefficients["cummean(state)"] * np.mean(gaps, axis=0))
    worlds = fit.transform(table)
    actual_gaps = np.where(table["z"] == 0, worlds["state[1]"], worlds["state[0]"]) - table["state"]
    np.testing.assert_allclose(actual_gaps, np.column_stack(gaps).ravel(), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("design", [cfstat.trait_design(), cfstat.delay_design()], ids=["trait", "delay"])
def test_history_terms_halve_counterfactual_error(design):
    table = cfstat.simulate(design, 3000)
    truth = simulate_with_true_states(design, 500)
    history_fit, markov_fit = (cfstat.fit_transitions("auto", table, history=history) for history in ("auto", "none"))
    assert HISTORY_TERM_PATTERN.search(history_fit.formulas[0])
    assert not HISTORY_TERM_PATTERN.search(" ".join(markov_fit.formulas))
    assert compute_state_error(history_fit, *truth) < compute_state_error(markov_fit, *truth) / 2


def test_policy_without_history_ignores_earlier_rows():
    table = cfstat.simulate(cfstat.trait_design(), 600)
    history_policy, markov_policy = (
        cfstat.fit_policy(table, method="full", history=history) for history in ("auto", "none")
    )
    perturbed = table.assign(state=table["state"].mask(table["t"] < 9, -table["state"]))
    is_last_step = table["t"] == 9
    assert (history_policy.predict(perturbed) != history_policy.predict(table))[is_last_step].any()
    assert (markov_policy.predict(perturbed) == markov_policy.predict(table))[is_last_step].all()


def add_noise_state(table, noise):
    """Return `table` with a second state, `mark`, that requires the noise model `noise`."""
    rng = np.random.default_rng(1)
    state = table["state"]
    noisy = state + rng.normal(size=len(table))
    increments = (np.where(noisy > 0, 8, -16) * table["action"].fillna(0)).groupby(table["id"]).shift(fill_value=0)
    columns_by_noise = {
        "additive": noisy,
        "quantile": np.exp(noisy / 2),
        "ordered": noisy.round().clip(-1, 2),
        "categorical": pd.Series(np.array(["a", "b", "c"])[noisy.round().clip(-1, 1).astype(int) + 1]),
        "jumps": 200 + table["id"] % 50 + increments.groupby(table["id"]).cumsum(),
    }
    return table.assign(mark=columns_by_noise[noise])


@pytest.mark.filterwarnings("ignore::cfstat.CfstatWarning")
@pytest.mark.parametrize("has_gaps", [False, True], ids=["complete", "gaps"])
@pytest.mark.parametrize("noise", ["additive", "quantile", "ordered", "categorical", "jumps"])
def test_online_steps_match_batch_prediction_without_lookahead(noise, has_gaps):
    table = add_noise_state(cfstat.simulate(cfstat.trait_design(), 200, horizon=5), noise)
    if has_gaps:
        is_missed = (np.random.default_rng(2).random(len(table)) < 0.15) & (table["t"] > 0)
        table = table.assign(**{name: table[name].mask(is_missed) for name in ("state", "mark", "action", "reward")})
    panel = cfstat.Panel(table, state=["state", "mark"])
    requested_noise = noise if noise in ("additive", "quantile") else "auto"
    fit = cfstat.fit_transitions(HISTORY_FORMULA + " + lag(mark)", panel, noise=requested_noise)
    assert fit.specification.state[1].noise == noise
    policy = cfstat.fit_policy(panel, transitions=fit, ignore=[], tolerance=None)
    expected = policy.predict(table)
    history = None
    previous_actions = None
    assert expected.nunique() == 2
    for _, step_rows in table.groupby("t"):
        actions, history = policy.step(step_rows, history, previous_action=previous_actions)
        assert_series_equal(actions, expected[step_rows.index])
        previous_actions = step_rows["action"].tolist()
    early_rows = table[table["t"] < 3]
    states = ["state[0]", "state[1]", "mark[0]", "mark[1]"]
    assert_series_equal(policy.predict(early_rows), expected[early_rows.index])
    assert_frame_equal(fit.transform(early_rows)[states], fit.transform(table).loc[early_rows.index, states])


@pytest.mark.slow
def test_evaluation_model_adds_history_if_markov_model_fails():
    table = cfstat.simulate(cfstat.trait_design(), 600)
    first_order = cfstat.check_transitions(cfstat.fit_transitions("auto", table, history="none"), table)
    assert first_order.set_index("check").loc["serial dependence", "status"] == "fail"
    audit = cfstat.audit(table, policies=treat_positive_state, draws=10)
    assert get_check(audit, "serial dependence")["status"] != "fail"
    assert any("'state' reads the person's past" in sentence for sentence in audit.repairs)
    assert all(sentence in audit.summary() for sentence in audit.repairs)
    assert audit.values["treat_positive_state"].doubts == ()


@pytest.mark.slow
def test_failed_check_extends_underfitted_formula(monkeypatch):
    # forward selection then rejects every history term
    monkeypatch.setattr(cfstat.tuning, "STRUCTURE_T_THRESHOLD", 1e6)
    audit = cfstat.audit(cfstat.simulate(cfstat.trait_design(), 600), policies=treat_positive_state, draws=10)
    assert any("widened after failing 'serial dependence'" in sentence for sentence in audit.repairs)
    assert get_check(audit, "serial dependence")["status"] != "fail"


@pytest.mark.slow
def test_unrepairable_check_blocks_fair_verdict_and_flags_values(monkeypatch):
    # Remove the history extensions, so that the repair cannot succeed.
    monkeypatch.setattr(
        "cfstat.transitions.candidates.FormulaCandidates._generate_history_extensions", lambda *arguments: ()
    )
    audit = cfstat.audit(cfstat.simulate(cfstat.trait_design(), 600), policies=treat_everyone, draws=10)
    assert get_check(audit, "serial dependence")["status"] == "fail"
    assert audit.verdicts["treat_everyone"] == "inconclusive"
    rollout_value = cfstat.policy_value(treat_everyone, audit.panel, method="rollout", draws=10)
    assert "serial dependence" in rollout_value.doubts
    assert "serial dependence" not in audit.values["treat_everyone"].doubts  # the default uses no transition model
    assert "IN DOUBT" in rollout_value.summary()
