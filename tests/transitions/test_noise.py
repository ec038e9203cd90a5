from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.miscmodels.ordinal_model import OrderedModel

import cfstat
from cfstat.formula import build_design
from cfstat.learners.likelihood import fit_multinomial, fit_ordered_probit
from cfstat.learners.linear import FactoredRegression, OrthonormalDesign, PredictionInputs
from cfstat.learners.newton import DenseDesign
from cfstat.transitions.noise.ordered import _count_cuts_below
from tests.tables import (
    LINEAR_DESIGN,
    compute_state_error,
    simulate_linear_table,
    simulate_panel,
    simulate_with_true_states,
)

DISCRETE = cfstat.discrete_design()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lm", "nn"])
@pytest.mark.parametrize("design", [cfstat.spread_design(), cfstat.bent_design()], ids=["spread", "bent"])
def test_quantile_noise_outperforms_additive_on_non_additive_design(design, model):
    data = simulate_panel(design, 500)
    (table, truth) = simulate_with_true_states(design, 300)
    auto_fit = cfstat.fit_transitions("auto", data, model=model)
    additive_fit = cfstat.fit_transitions("auto", data, noise="additive")
    assert auto_fit.glance()["noise"][0] == "quantile"
    assert "log-likelihood" in auto_fit.summary()
    assert compute_state_error(auto_fit, table, truth) < 0.35 * compute_state_error(additive_fit, table, truth)


@pytest.mark.parametrize("skewed", [False, True])
def test_auto_selects_additive_model_for_additive_noise(skewed):
    transform_noise = np.exp if skewed else np.positive
    table = simulate_linear_table(
        500, transition=lambda s, a, z, u: LINEAR_DESIGN.transition(s, a, z, 2 * transform_noise(u / 2))
    )
    assert set(cfstat.fit_transitions("auto", table).glance()["noise"]) == {"additive"}


def test_quantile_counterfactuals_are_monotone_with_bounded_tails():
    fit = cfstat.fit_transitions("auto", simulate_panel(cfstat.spread_design(), 400), noise="quantile")
    next_states = np.concatenate([[-1000], np.linspace(-30, 30, 201), [1000]])
    for start in (-20, 0, 20):
        rows = {"id": np.arange(203).repeat(2), "t": [0, 1] * 203, "z": 0, "action": 1, "reward": 0.0}
        table = pd.DataFrame(rows | {"state": np.column_stack([np.full(203, start), next_states]).ravel()})
        rebuilt = (
            fit.transform(cfstat.Panel(table, real={"state": [-1000, 1000]})).query("t == 1")["state[1]"].to_numpy()
        )
        assert (np.diff(rebuilt) > 0).all()
        assert np.abs(rebuilt - next_states).max() < 30


def fit_probit(x, y, scale, weights):
    table = pd.DataFrame({"z": np.arange(len(y)) % 2, "a": x[:, 0], "b": x[:, 1], "action": y % 2, "reward": 0.0})
    data = cfstat.Panel(table, id=None, t=None, state=["a", "b"])
    observations = data.rows.observations.replace_fields(state=x)
    columns = OrthonormalDesign(
        FactoredRegression(build_design("0 + a + b", data.schema, observations), observations, weights)
    )
    return columns, fit_ordered_probit(columns, scale, np.zeros(len(y)), (y, y), np.zeros(2))


def test_ordered_probit_matches_statsmodels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 2))
    y = np.searchsorted([-1, 0, 0.4, 2], x @ [1, -0.5] + rng.normal(size=4000))
    columns, actual = fit_probit(x, y, x[:, :0], np.ones(4000))
    model = OrderedModel(y, x, distr="probit")
    expected = model.fit(method="bfgs", disp=False)
    cuts = model.transform_threshold_params(expected.params)[1:-1]
    slopes = np.array([columns.build_predictor(basis_vector).coefficients for basis_vector in np.eye(2)]).T
    np.testing.assert_allclose(
        [*slopes @ actual.parameters[:2], *actual.parameters[2:]], [*expected.params[:2], *cuts], atol=2e-3
    )
    errors = np.sqrt(np.diag(slopes @ actual.covariance[:2, :2] @ slopes.T))
    np.testing.assert_allclose(errors, expected.bse[:2], rtol=0.01)


def test_one_step_estimate_approximates_heteroscedastic_probit_refit():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(20_000, 2))
    bootstrap_weights = rng.exponential(size=20_000)
    y = np.searchsorted([-1, 0, 0.4, 2], x @ [1, -0.5] + np.exp(0.4 * x[:, 0]) * rng.normal(size=20_000))

    def extract_coefficients(columns, parameters):
        return np.r_[columns.build_predictor(parameters[:2]).coefficients, parameters[2:]]

    (columns, full_fit), (refit_columns, refit) = (
        fit_probit(x, y, x[:, :1], w / w.mean()) for w in (np.ones(20_000), bootstrap_weights)
    )
    full_estimate = extract_coefficients(columns, full_fit.parameters)
    refit_estimate = extract_coefficients(refit_columns, refit.parameters)
    np.testing.assert_allclose(full_estimate, [1, -0.5, 0.4, -1, 0, 0.4, 2], atol=0.06)
    one_step = extract_coefficients(columns, full_fit.compute_one_step_estimate(bootstrap_weights, np.arange(20_000)))
    assert np.linalg.norm(one_step - refit_estimate) < 0.1 * np.linalg.norm(full_estimate - refit_estimate)


def test_large_multinomial_solver_matches_newton(monkeypatch):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(3000), rng.normal(size=(3000, 5))])
    y = (x @ rng.normal(size=(6, 8)) + rng.gumbel(size=(3000, 8))).argmax(axis=1)
    newton_fit = fit_multinomial(DenseDesign(x, np.ones(3000)), y, 8)
    monkeypatch.setattr("cfstat.learners.newton._MAX_NEWTON_PARAMETERS", 1)
    large_solver_fit = fit_multinomial(DenseDesign(x, np.ones(3000)), y, 8)
    assert (
        np.abs(large_solver_fit.parameters - newton_fit.parameters) < 0.02 * np.sqrt(np.diag(newton_fit.covariance))
    ).all()


def test_count_cuts_below_matches_searchsorted():
    cuts = np.array([-1.0, 0, 2])
    values = np.tile([np.nan, -np.inf, -1, -0.5, 0, 2, 3, np.inf], 500)
    np.testing.assert_array_equal(_count_cuts_below(cuts, values), np.searchsorted(cuts, values))


def test_behaviour_model_matches_multinomial_logit():
    table = cfstat.simulate(cfstat.clinic_design(), 300, seed=0)
    actual = cfstat.fit_behaviour(cfstat.Panel(table, state=["pain", "sleep"]), formula="~ pain + z")
    rows = table.dropna()
    columns = pd.get_dummies(rows[["pain", "z"]], dtype=float)
    expected = sm.MNLogit(pd.Categorical(rows["action"]).codes, columns).fit(disp=False)
    np.testing.assert_allclose(actual.predict_proba(rows), expected.predict(columns), atol=1e-3)


@pytest.mark.slow
def test_discrete_counterfactuals_stay_in_support_and_lower_cf_metric():
    data = simulate_panel(DISCRETE, 600)
    fit = cfstat.fit_transitions("auto", data)
    for seed in (None, 1):
        worlds = fit.counterfactuals(data, seed=seed)
        assert set(worlds["test"]) == {0, 1}
        assert set(worlds["score"]) == set(range(11))
        assert worlds.equals(fit.counterfactuals(data, seed=seed))
    additive_fit = cfstat.fit_transitions("auto", data, noise="additive")
    discrete_metric, additive_metric = (
        cfstat.cf_metric(cfstat.fit_policy(data, transitions=transitions, tolerance=None), DISCRETE, people=2000)
        for transitions in (fit, additive_fit)
    )
    assert discrete_metric.conf_high < additive_metric.conf_low


@pytest.mark.slow
def test_sampled_counterfactuals_match_true_means():
    table, truth = simulate_with_true_states(DISCRETE, 2000)
    fit = cfstat.fit_transitions("auto", cfstat.Panel(table, state=DISCRETE.states))
    drawn = fit.counterfactuals(table, seed=0)[["test", "score"]].to_numpy().reshape(truth.shape)
    np.testing.assert_allclose(drawn.mean(axis=0), truth.mean(axis=0), rtol=0.06)


@pytest.mark.slow
def test_ordered_probit_recovers_scale_ratio():
    def compute_score(s, a, z, u):
        return np.clip(np.round(2.5 + 0.5 * s + (0.8 + 1.2 * z) * u), 0, 10)

    data = simulate_panel(
        replace(LINEAR_DESIGN, initial=lambda z, u: compute_score(5, 0, z, u), transition=compute_score), 400
    )
    fit = cfstat.fit_transitions("auto", data)
    scale = (
        fit.models[0]
        .state.equations[0]
        .scale.predict(PredictionInputs(data.rows.observations.take(data.rows.first_rows)))
    )
    assert scale[data.rows.level == 1].mean() / scale[data.rows.level == 0].mean() == pytest.approx(2.5, rel=0.12)


@pytest.mark.parametrize(
    ("recode", "kinds"),
    [
        (lambda s: np.floor(np.exp(1 + s / 1.5)), None),
        (lambda s: s.clip(-1, 1), None),
        (lambda s: 40 / (1 + np.exp(-s)), {"state": (0, 40)}),
    ],
    ids=["count", "piled", "declared"],
)
def test_counts_and_bounded_states_stay_in_support(recode, kinds):
    table = simulate_linear_table(300).assign(state=lambda rows: recode(rows["state"]))
    rebuilt = cfstat.fit_transitions("auto", table, kinds=kinds).counterfactuals(table)["state"]
    low, high = kinds["state"] if kinds else (table["state"].min(), table["state"].max())
    assert rebuilt.between(low, high).all()
    assert (rebuilt % 1 == 0).all() == (table["state"] % 1 == 0).all()


@pytest.mark.slow
def test_nominal_counterfactuals_keep_labels_and_match_target_shares():
    rng = np.random.default_rng(0)
    labels = np.array(["home", "ward", "clinic"])
    table = simulate_linear_table(600)
    shares = np.array([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]])
    table["state"] = labels[(rng.random(len(table))[:, None] > shares.cumsum(axis=1)[table["z"]]).sum(axis=1)]
    fit = cfstat.fit_transitions("auto", table)
    drawn = fit.counterfactuals(table, seed=0).query("world == 1")["state"].to_numpy()[table["z"] == 0]
    np.testing.assert_allclose([(drawn == label).mean() for label in labels], shares[1], atol=0.04)
    assert (drawn == table.loc[table["z"] == 0, "state"]).mean() == pytest.approx(0.6, abs=0.05)
    assert set(fit.transform(table)["state[1]"]) == set(labels)
    assert np.isfinite(cfstat.audit(table, draws=10).tidy()["conf_high"]).all()
