"""Tests of causal order, resolving states, context and path effects, against known counterfactuals."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import cfstat
from cfstat import DataError, FormulaError
from reports.chain import STATES, Chain, ThresholdRule


def compute_counterfactual_states(fit, data, states=STATES):
    """Return the counterfactual `states` under `fit`, of shape (2 worlds, rows, states)."""
    return fit.counterfactuals(data)[states].to_numpy(float).reshape(-1, 2, len(states)).swapaxes(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("resolving", [(), ("need",), ("score",)])
def test_ordered_counterfactuals_match_the_truth(steps, resolving):
    chain = Chain(3000, steps, 0)
    panel = cfstat.Panel(chain.simulate_table(), state=STATES, order=STATES, resolving=resolving)
    estimated_states = compute_counterfactual_states(cfstat.fit_transitions("auto", panel), panel)
    assert chain.compute_state_rmses(estimated_states, resolving).max() < 0.09
    assert all((estimated_states[:, :, STATES.index(name)] == panel.table[name].to_numpy()).all() for name in resolving)


@pytest.mark.slow
def test_declaring_order_resolves_noise_correlation_check():
    chain = Chain(3000, 3, 1)
    checks = {}
    for name, order in (("without", None), ("with", STATES)):
        panel = cfstat.Panel(chain.simulate_table(), state=STATES, order=order)
        checks[name] = cfstat.check_transitions(cfstat.fit_transitions("auto", panel), panel).set_index("check")
    assert checks["without"].loc["noise correlation", "status"] == "fail"
    assert "order=" in checks["without"].loc["noise correlation", "message"]
    assert "fail" not in set(checks["with"]["status"])


def test_lead_formula_matches_ols_and_sets_order():
    table = Chain(300, 3, 2).simulate_table()
    panel = cfstat.Panel(table, state=["score", "need"])
    fit = cfstat.fit_transitions(
        ["lead(score) ~ score + lead(need) * z", "~ need + action + z"], panel, noise="additive"
    )
    next_rows = table.groupby("id").shift(-1)
    reference = smf.ols("y ~ score + x * C(z)", table.assign(y=next_rows["score"], x=next_rows["need"])).fit()
    coefficients = fit.tidy().query("response == 'score'")["estimate"]
    assert sorted(coefficients) == pytest.approx(sorted(reference.params))
    assert fit.ols("score").predict(table).dropna().to_numpy() == pytest.approx(reference.fittedvalues.to_numpy())
    assert "need" in fit.specification.initial[0].formula


@pytest.mark.parametrize(
    ("order", "formula", "message"),
    [
        ({"need": "rank", "rank": "score", "score": "need"}, "auto", "cycle: '.*' -> '.*' -> '.*' -> '"),
        (["need", "score", "need"], "auto", "'need' twice"),
        (["need", "scor"], "auto", "order= names 'scor'"),
        (STATES, "lead(need) ~ lead(rank)", "cycle.*'rank'"),
        (None, "lead(need) ~ lead(need)", "cycle: 'need' -> 'need'"),
        (None, "reward ~ lead(need)", "cannot read lead"),
        (None, "lead(need) ~ lead(action)", "takes the name of a state"),
    ],
)
def test_invalid_order_error_names_states(order, formula, message):
    with pytest.raises((DataError, FormulaError), match=message):
        cfstat.fit_transitions(formula, cfstat.Panel(Chain(50, 2, 0).simulate_table(), state=STATES, order=order))


@pytest.mark.slow
def test_rule_on_state_is_fair_only_if_state_is_resolving(tmp_path):
    table = Chain(600, 2, 3).simulate_table()
    rule = {"rule": ThresholdRule(0, 0.5)}
    strict, lenient = (
        cfstat.audit(cfstat.Panel(table, state=STATES, order=STATES, resolving=resolving), policies=rule, draws=20)
        for resolving in (None, "need")
    )
    assert (strict.verdicts["rule"], lenient.verdicts["rule"]) == ("unfair", "fair")
    assert lenient.fairness["rule"].conf_high == 0
    assert lenient.values["rule"].estimate == pytest.approx(strict.values["rule"].estimate)
    for text in (lenient.summary(), lenient.fairness["rule"].summary(), lenient._repr_html_()):
        assert "are accepted as fair" in text
    assert "accepted" not in strict.summary()


@pytest.mark.slow
def test_saved_policy_preserves_order_and_resolving_states(tmp_path):
    table = Chain(400, 3, 4).simulate_table()
    table.loc[table.index % 17 == 4, "need"] = np.nan
    panel = cfstat.Panel(table, state=STATES, order=STATES, resolving="need")
    policy = cfstat.fit_policy(panel, tolerance=None)
    cfstat.save(policy, tmp_path / "policy.cfstat")
    loaded = cfstat.load(tmp_path / "policy.cfstat")
    history = None
    previous_actions = None
    assert "'need' are accepted" in loaded.summary()
    for _, rows in table.groupby("t"):
        actions, history = loaded.step(rows, history, previous_action=previous_actions)
        assert actions.equals(policy.predict(table)[rows.index])
        previous_actions = rows["action"].tolist()
    assert "'need' are accepted" in cfstat.monitor(loaded, table).summary()
    with pytest.raises(DataError, match="fitted with resolving"):
        cfstat.fit_policy(cfstat.Panel(table, state=STATES), transitions=policy.transitions)


def test_resolving_state_does_not_change_value():
    panel = cfstat.Panel(Chain(2000, 3, 5).simulate_table(), state=STATES, order=STATES, resolving="score")
    observed_returns = (
        panel.table.assign(worth=lambda rows: rows["reward"] * 0.9 ** rows["t"]).groupby("id")["worth"].sum()
    )
    value = cfstat.policy_value(lambda h: np.column_stack([0.6 - 0.2 * h["z"], 0.4 + 0.2 * h["z"]]), panel, draws=10)
    assert value.estimate == pytest.approx(observed_returns.mean(), abs=0.12)


@pytest.mark.slow
def test_path_effects_match_true_mediation():
    chain = Chain(3000, 1, 6)
    panel = cfstat.Panel(chain.simulate_table(), state=STATES, order=STATES)
    score_metric = cfstat.cf_metric(ThresholdRule(1, 0.5), panel, draws=20)
    paths = score_metric.by_path.set_index("path")
    assert paths.loc[["direct", "rank"], "conf_high"].tolist() == [0, 0]
    assert paths.loc["score", "estimate"] == pytest.approx(score_metric.estimate, abs=0.02)
    # Need moves by 0.7, and score by that times 0.4 in one world and times 1 in the other.
    score = chain.compute_worlds()[:, :, 1]
    through_need = np.mean([(score[z] > 0.5) != (score[z] + shift > 0.5) for z, shift in ((0, 0.28), (1, -0.7))])
    assert paths.loc["need", "conf_low"] < through_need < paths.loc["need", "conf_high"] < score_metric.conf_low
    direct_paths = cfstat.cf_metric(lambda rows: rows["z"], panel, draws=10).by_path
    assert direct_paths["estimate"].tolist() == pytest.approx([1, 0, 0, 0])


def simulate_weather_table(people, seed, group_shift=0.0):
    """Simulate a context, weather, that affects the state and the action's reward. A quarter of the people drop out."""
    rng = np.random.default_rng(seed)
    shape = (people, 4)
    z = rng.integers(2, size=(people, 1))
    action = rng.integers(2, size=shape)
    weather = rng.normal(size=shape) + group_shift * z + np.arange(4) / 2
    state = np.zeros(shape)
    for t in range(4):
        state[:, t] = 0.5 * state[:, t - 1] * (t > 0) + (1 + z[:, 0]) * weather[:, t] + 0.3 * rng.normal(size=people)
    columns = {"id": np.arange(people)[:, None], "t": np.arange(4), "z": z, "weather": weather, "state": state}
    columns |= {"action": action, "reward": action * weather + 0.1 * rng.normal(size=shape)}
    table = pd.DataFrame({name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()})
    return table[(table["t"] < 2) | (table["id"] % 4 > 0)]


def test_context_is_shared_by_worlds_and_used_in_fits_and_values():
    table = simulate_weather_table(800, 0)
    panel = cfstat.Panel(table, context="weather")
    policy = cfstat.fit_policy(panel, tolerance=None)
    gap = table.groupby("id")["weather"].transform(
        lambda weather: np.convolve(weather, 0.5 ** np.arange(4))[: len(weather)]
    )
    worlds = compute_counterfactual_states(policy.transitions, table, ["state"])[..., 0]
    assert np.abs(worlds[1] - worlds[0] - gap).mean() < 0.05
    assert (policy.predict(table) == (table["weather"] > 0)).mean() > 0.95
    value = cfstat.policy_value(lambda rows: 1, panel, gamma=1, method="rollout", draws=10)
    assert value.estimate == pytest.approx(0 + 0.5 + 1 + 1.5, abs=0.2)
    default_value = cfstat.policy_value(lambda rows: 1, panel, gamma=1)
    assert 2.6 < default_value.conf_low < 3 < default_value.conf_high < 3.6
    first_rows, second_rows = (table[(table["t"] == t) & (table["id"] < 9)] for t in (0, 1))
    actions, _ = policy.step(second_rows, policy.step(first_rows)[1], previous_action=first_rows["action"].tolist())
    assert actions.equals(policy.predict(table)[second_rows.index])


@pytest.mark.slow
@pytest.mark.parametrize(("group_shift", "status"), [(0.0, "pass"), (0.4, "fail"), (3.0, "fail")])
def test_proxy_check_fails_when_z_predicts_context(group_shift, status):
    panel = cfstat.Panel(simulate_weather_table(500, 1, group_shift), context="weather", reward=None)
    audit = cfstat.audit(panel, policies={"by weather": lambda rows: 1 * (rows["weather"] > 0)}, draws=10)
    assert audit.checks.set_index("check").loc["covariates by group", "status"] == status


def test_missing_context_raises_only_if_state_is_observed():
    table = simulate_weather_table(30, 2)
    table.loc[5, "weather"] = np.nan
    with pytest.raises(DataError, match="Context 'weather' is blank: id 1 at t 1"):
        cfstat.Panel(table, context="weather")
    table.loc[5, "state"] = np.nan
    assert np.isfinite(cfstat.Panel(table, context="weather").rows.observations.covariates).all()
