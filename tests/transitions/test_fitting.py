import copy
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import cfstat
from cfstat.transitions.fit import assign_folds
from tests.tables import (
    LINEAR_DESIGN,
    TRUE_FORMULA,
    compute_state_error,
    simulate_linear_table,
    simulate_panel,
    simulate_with_true_states,
)

CLINIC = cfstat.clinic_design()


def add_lead_columns(table, *states):
    return table.assign(**{f"next_{name}": table.groupby("id")[name].shift(-1) for name in states}).dropna()


def test_coefficients_and_clustered_errors_match_statsmodels():
    table = cfstat.simulate(CLINIC, 120, seed=3)
    data = cfstat.Panel(table, state=CLINIC.states)
    fit = cfstat.fit_transitions("~ pain * action * z + I(sleep^2)", data)
    rows = add_lead_columns(table, "pain")
    for response, column in (("pain", "next_pain"), ("reward", "reward")):
        model = smf.ols(f"{column} ~ pain * action * z + I(sleep**2)", rows)
        expected = model.fit(cov_type="cluster", cov_kwds={"groups": rows["id"]}, use_t=True)
        expected = pd.concat([expected.params, expected.bse, expected.conf_int()], axis=1)
        actual = fit.tidy().query("response == @response").set_index("term").drop(columns="response")
        actual = actual.rename(lambda term: term.replace("^2", " ** 2"))
        np.testing.assert_allclose(actual.loc[expected.index], expected, rtol=1e-8, atol=1e-10)
        np.testing.assert_allclose(fit.ols(response).bse, actual["std_error"], rtol=1e-8)
    reference_fit = smf.ols("reward ~ pain * action * z + I(sleep**2)", rows).fit()
    assert fit.glance().set_index("response").loc["reward", "r_squared"] == pytest.approx(reference_fit.rsquared)
    np.testing.assert_allclose(fit.augment()["residual[reward]"].dropna(), reference_fit.resid, atol=1e-9)


def test_recursion_matches_per_person_loop():
    table = simulate_linear_table(25).query("t <= 3 + id % 5")
    fit = cfstat.fit_transitions("~ state * action * z + I(state^2)", table, noise="additive")
    terms = "state * action * z + I(state**2)"
    transition_coefficients = smf.ols(f"next_state ~ {terms}", add_lead_columns(table, "state")).fit().params.to_dict()
    reward_coefficients = smf.ols(f"reward ~ {terms}", table).fit().params.to_dict()

    def predict_mean(coefficients, state, action, z):
        values = {"Intercept": 1, "state": state, "action": action, "z": z, "I(state ** 2)": state**2}
        return sum(beta * np.prod([values[part] for part in term.split(":")]) for term, beta in coefficients.items())

    initial_means = table.query("t == 0").groupby("z")["state"].mean()
    expected = {}
    for person, rows in table.groupby("id"):
        z = rows["z"].iloc[0]
        rows = list(rows.itertuples())
        for world in (0, 1):
            state = rows[0].state - initial_means[z] + initial_means[world]
            for row, next_row in zip(rows, [*rows[1:], None]):
                reward = (
                    row.reward
                    - predict_mean(reward_coefficients, row.state, row.action, z)
                    + predict_mean(reward_coefficients, state, row.action, world)
                )
                expected[person, row.t, world] = state, reward
                if next_row:
                    noise = next_row.state - predict_mean(transition_coefficients, row.state, row.action, z)
                    state = noise + predict_mean(transition_coefficients, state, row.action, world)
    actual = fit.counterfactuals(table).set_index(["id", "t", "world"])
    np.testing.assert_allclose(actual.loc[list(expected)], list(expected.values()), atol=1e-10, rtol=0)
    shares = table.groupby("id")["z"].first().value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(
        fit.transform(table)["reward"], actual["reward"].unstack() @ shares.to_numpy(), atol=1e-10
    )


def test_true_model_gives_exact_counterfactuals_and_zero_metric():
    noiseless = simulate_linear_table(
        200, transition=lambda s, a, z, u: LINEAR_DESIGN.transition(s, a, z, 0 * u), initial=lambda z, u: 3 * u
    )
    # Centre each level's initial states on its true mean, then recompute the later states without noise.
    state = noiseless.query("t == 0").set_index("id")
    state = state["state"] - state.groupby("z")["state"].transform("mean") - 0.3 + state["z"]
    for t in range(11):
        is_current_step = noiseless["t"] == t
        noiseless.loc[is_current_step, "state"] = state = np.asarray(state)
        state = LINEAR_DESIGN.transition(
            state,
            noiseless.loc[is_current_step, "action"].to_numpy(),
            noiseless.loc[is_current_step, "z"].to_numpy(),
            0,
        )
    fit = cfstat.fit_transitions(TRUE_FORMULA, noiseless, noise="additive")
    assert compute_state_error(fit, *simulate_with_true_states(LINEAR_DESIGN, 200)) < 1e-10
    policy = cfstat.fit_policy(simulate_linear_table(), transitions=fit, tolerance=None)
    assert cfstat.cf_metric(policy, LINEAR_DESIGN, people=2000).estimate == 0
    assert 0.1 < policy.action_shares[0] < 0.9


@pytest.mark.parametrize("design", [LINEAR_DESIGN, cfstat.root_design(), CLINIC], ids=["linear", "root", "clinic"])
def test_auto_formula_is_accurate_keeps_z_and_round_trips(design):
    data = simulate_panel(design, 500)
    fit = cfstat.fit_transitions("auto", data)
    assert compute_state_error(fit, *simulate_with_true_states(design, 300)) < 0.13
    assert all(formula in fit.summary() for formula in fit.formulas)
    terms = fit.tidy().query("response == @design.states[0]")["term"]
    assert terms.str.contains("z").sum() >= 3
    pd.testing.assert_frame_equal(cfstat.fit_transitions(fit.formulas, data).transform(data), fit.transform(data))


@pytest.mark.slow
def test_auto_selects_single_spline_among_twenty_states():
    def compute_next_state(s, a, z, u):
        means = 0.4 * s + 0.3 * z[:, None]
        means[:, 0] += np.sin(2 * s[:, 7])
        return means + u

    names = [f"x{j}" for j in range(20)]
    design = cfstat.Environment(lambda z, u: u, compute_next_state, lambda s, a, z, u: a * s[:, 0] + u, states=names)
    fit = cfstat.fit_transitions("auto", simulate_panel(design, 200), noise="additive")
    assert "bend(x7" in fit.formulas[0]


def test_high_degree_polynomial_does_not_diverge():
    design = cfstat.root_design()
    fit = cfstat.fit_transitions("~ poly(state, 6) * action * z", simulate_panel(design, 60), noise="additive")
    table, _ = simulate_with_true_states(design, 300)
    assert fit.counterfactuals(table)["state"].abs().max() < 5 * table["state"].abs().max()


def test_polynomial_of_large_values_keeps_precision():
    table = simulate_linear_table(50).assign(
        state=lambda rows: 5000 + rows["state"], reward=lambda rows: rows["action"] * 0 + (rows["state"] - 5000) ** 2
    )
    fit = cfstat.fit_transitions("~ state + I(state^2) + z", table)
    assert fit.augment()["residual[reward]"].abs().max() < 1e-5


def test_aliased_terms_and_formula_without_z_warn():
    with pytest.warns(cfstat.CfstatWarning, match=r"aliased.*I\(2 ?\* ?state\)"):
        fit = cfstat.fit_transitions("~ state + I(2*state) + z", simulate_linear_table(40))
    assert fit.tidy()["estimate"].isna().sum() == 2
    with pytest.warns(cfstat.CfstatWarning, match="no term in 'z'"):
        cfstat.fit_transitions("~ state * action", simulate_linear_table(40))


def test_lagged_state_missing_initially_raises_with_remedy():
    table = simulate_linear_table(40).assign(before=lambda rows: rows.groupby("id")["state"].shift())
    with pytest.raises(cfstat.DataError, match="leave out the first rows"):
        cfstat.fit_transitions("auto", cfstat.Panel(table, state=["state", "before"]))
    fit = cfstat.fit_transitions("auto", cfstat.Panel(table[table["t"] > 0], state=["state", "before"]))
    worlds = fit.transform(table[table["t"] > 0])
    is_later_step = table.loc[worlds.index, "t"] > 1
    np.testing.assert_allclose(worlds["before[0]"][is_later_step], worlds["state[0]"].shift()[is_later_step], atol=1e-8)


def test_sensitive_mode_fits_one_regression_per_level():
    table = simulate_linear_table(80)
    fit = cfstat.fit_transitions("~ state + action", table, mode="sensitive", noise="additive")
    fitted = fit.augment()["fitted[reward]"]
    for _, rows in table.dropna().groupby("z"):
        np.testing.assert_allclose(fitted[rows.index], smf.ols("reward ~ state + action", rows).fit().fittedvalues)


def test_training_table_is_transformed_out_of_fold():
    table = simulate_linear_table(24)
    fit = cfstat.fit_transitions(TRUE_FORMULA, table, folds=3, noise="additive")
    fold = table["id"].map(pd.Series(assign_folds(cfstat.Panel(table).rows, fit.schema, 3, 0)))
    assert (table.groupby([fold, "z"])["id"].nunique().unstack().agg(np.ptp) <= 1).all()
    with pytest.warns(cfstat.CfstatWarning, match="fewer than 10"):
        fold_fits = [cfstat.fit_transitions(TRUE_FORMULA, table[fold != k], noise="additive") for k in range(3)]
    columns = ["state[0]", "state[1]"]
    for k, fold_fit in enumerate(fold_fits):
        np.testing.assert_allclose(
            fit.transform(table).loc[fold == k, columns], fold_fit.transform(table[fold == k])[columns]
        )
    new_rows = simulate_linear_table(30, seed=5).query("t == 0")
    np.testing.assert_allclose(
        fit.transform(new_rows)[columns], sum(fold_fit.transform(new_rows)[columns] for fold_fit in fold_fits) / 3
    )
    parallel = cfstat.fit_transitions(TRUE_FORMULA, table, folds=3, noise="additive", n_jobs=2)
    pd.testing.assert_frame_equal(parallel.transform(table), fit.transform(table))


def test_both_timings_give_equal_counterfactuals():
    table = simulate_linear_table(60)
    shifted = table.assign(**table.groupby("id")[["action", "reward"]].shift())
    data = cfstat.Panel(shifted, timing="previous")
    same_timing, previous_timing = (
        cfstat.fit_transitions(TRUE_FORMULA, input_data).transform(input_data) for input_data in (table, data)
    )
    pd.testing.assert_frame_equal(
        previous_timing, same_timing.assign(**same_timing.groupby("id")[["action", "reward"]].shift())
    )


def test_counterfactuals_propagate_across_gaps():
    table, truth = simulate_with_true_states(LINEAR_DESIGN, 2000)
    is_kept = (np.random.default_rng(0).random(len(table)) > 0.1) | (table["t"] == 0)
    assert compute_state_error(cfstat.fit_transitions("auto", table[is_kept]), table[is_kept], truth[is_kept]) < 0.15


def test_initial_model_depends_on_entry_time():
    table, truth = simulate_with_true_states(LINEAR_DESIGN, 1500)
    is_kept = (table["id"] % 2 == 0) | (table["t"] >= 5)
    assert compute_state_error(cfstat.fit_transitions("auto", table[is_kept]), table[is_kept], truth[is_kept]) < 0.2
    pooled = cfstat.fit_transitions("auto", table[is_kept], initial="~ z")
    assert compute_state_error(pooled, table[is_kept], truth[is_kept]) > 0.1


def test_covariate_correlated_with_z_is_adjusted_for():
    table = simulate_linear_table(600, initial=lambda z, u: u, transition=lambda s, a, z, u: 0.5 * s + u)
    age = table["z"] + table["id"].map(pd.Series(np.random.default_rng(0).normal(size=600)))
    data = cfstat.Panel(table.assign(age=age, state=table["state"] + 2 * age), covariates="age")
    worlds = cfstat.fit_transitions("auto", data).transform(data)
    assert (worlds["state[1]"] - worlds["state[0]"]).abs().mean() < 0.2
    np.testing.assert_array_equal(worlds["age"], age)


def test_network_fits_residual_nonlinearity_reproducibly():
    design = replace(LINEAR_DESIGN, transition=lambda s, a, z, u: 0.4 * np.sin(2 * s) * (2 * z - 1) + u)
    table, truth = simulate_with_true_states(design, 200)
    data = simulate_panel(design, 400)
    formula = "~ state + action + z"
    linear_fit = cfstat.fit_transitions(formula, data, noise="additive")
    network_fit, same_seed_fit, other_seed_fit = (
        cfstat.fit_transitions(formula, data, model="nn", noise="additive", seed=s) for s in (0, 0, 1)
    )
    assert compute_state_error(network_fit, table, truth) < 0.65 * compute_state_error(linear_fit, table, truth)
    assert network_fit.transform(table).equals(same_seed_fit.transform(table))
    assert not network_fit.transform(table).equals(other_seed_fit.transform(table))
    assert network_fit.losses()["validation"].min() < 0.99 * network_fit.losses()["validation"].iloc[0]


def test_pickled_fit_excludes_training_rows():
    table = simulate_linear_table(2000)
    fit = cfstat.fit_transitions(TRUE_FORMULA, table, noise="additive")
    assert len(pickle.dumps(fit)) < 20_000
    with pytest.raises(cfstat.DataError, match="no training rows"):
        copy.deepcopy(fit).ols("state")
    np.testing.assert_allclose(copy.deepcopy(fit).ols("state", table).params, fit.ols("state").params)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows.assign(z=0), {}, "one level"),
        (lambda rows: rows.assign(reward=np.nan), {}, "reward"),
        (
            lambda rows: rows.query("t <= 1").assign(state=lambda rows: rows["state"].where(rows["t"] == 0)),
            {},
            "'state' cannot be",
        ),
        (lambda rows: rows.query("z == 0 or t == 0"), {}, "for the level 1"),
        (lambda rows: rows, {"folds": 25}, "folds=25 requires"),
        (lambda rows: rows, {"noise": "normal"}, "noise='normal'"),
        (lambda rows: rows, {"initial": "~ state + z"}, "no state precedes"),
        (lambda rows: rows, {"kinds": {"stat": "count"}}, "kinds names 'stat'"),
        (lambda rows: rows, {"kinds": {"state": (0, 10)}}, "outside its declared bounds"),
        (lambda rows: rows, {"model": cfstat.NN(device="abacus")}, "abacus"),
    ],
)
def test_invalid_input_raises_error_naming_cause(change, options, message):
    with pytest.raises(cfstat.DataError, match=message):
        cfstat.fit_transitions("auto", change(simulate_linear_table(40)), **options)


def test_cross_fitted_residuals_are_out_of_fold():
    table = simulate_linear_table(30)
    in_sample, cross_fitted = (
        cfstat.fit_transitions("~ ns(state, 3) * action * z", table, noise="additive", folds=k).augment()
        for k in (1, 5)
    )
    assert cross_fitted["residual[state]"].std() > 1.03 * in_sample["residual[state]"].std()


@pytest.mark.slow
def test_auto_selects_no_spline_for_large_linear_table():
    for seed in (7, 10):
        assert "bend" not in str(
            cfstat.fit_transitions("auto", cfstat.simulate(LINEAR_DESIGN, 5000, seed=seed)).formulas
        )
    assert "bend" in cfstat.fit_transitions("auto", cfstat.simulate(cfstat.root_design(), 5000, seed=0)).formulas[0]


def test_blockwise_factorisation_gives_equal_estimates(monkeypatch):
    formula = "~ (state + bend(state, 4)) * action + z"
    table = simulate_linear_table(100)
    single_block_fit = cfstat.fit_transitions(formula, table)
    coefficients = single_block_fit.tidy()
    transformed = single_block_fit.transform(table)
    monkeypatch.setattr("cfstat.learners.linear.BLOCK_ROWS", 97)
    blockwise_fit = cfstat.fit_transitions(formula, table)
    pd.testing.assert_frame_equal(blockwise_fit.tidy(), coefficients, rtol=1e-7)
    pd.testing.assert_frame_equal(blockwise_fit.transform(table), transformed, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("screening_threshold", [8, 20], ids=["screened", "all tried"])
def test_auto_selects_single_interaction_and_spline_among_many_states(screening_threshold, monkeypatch):
    monkeypatch.setattr("cfstat.tuning.SCREENING_VARIABLE_COUNT", screening_threshold)

    def compute_next_state(s, a, z, u):
        next_state = 0.3 * s + u
        next_state[:, 0] += 0.3 * s[:, 2] * s[:, 3]
        next_state[:, 1] += np.sin(2 * s[:, 4])
        return next_state

    names = [f"x{j}" for j in range(9)]
    design = cfstat.Environment(lambda z, u: u, compute_next_state, lambda s, a, z, u: u, states=names, horizon=5)
    data = cfstat.Panel(cfstat.simulate(design, 400, seed=0), state=names)
    interaction_formula, spline_formula, *other_formulas = cfstat.fit_transitions(
        "auto", data, noise="additive"
    ).formulas
    assert "x2:x3" in interaction_formula
    assert "bend(x4" in spline_formula
    assert not any(":" in formula for formula in other_formulas)
