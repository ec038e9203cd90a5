"""Coefficient tables and `fit.ols`, compared with statsmodels on synthetic tables."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pandas.testing import assert_series_equal
from statsmodels.stats.anova import anova_lm

import cfstat
from tests.tables import add_next_state, simulate_randomised_table

ADDITIVE_FORMULA = "~ state + action + z"
INTERACTION_FORMULA = "~ state * action + z"


@pytest.fixture(scope="module")
def table():
    table = simulate_randomised_table(300).sample(frac=1, random_state=0)
    return table.set_axis([f"row {index}" for index in table.index])


def fit_ols(formula, table, response):
    return cfstat.fit_transitions(formula, table, noise="additive").ols(response)


def test_ols_uses_index_of_predictor_rows(table):
    expected = smf.ols("after" + INTERACTION_FORMULA, add_next_state(table.sort_values(["id", "t"]))).fit()
    assert_series_equal(
        fit_ols(INTERACTION_FORMULA, table, "state").resid.sort_index(), expected.resid.sort_index(), check_names=False
    )


def test_ols_predicts_from_a_data_frame(table):
    new_rows = pd.DataFrame({"state": [-1.0, 0.5, 2.0], "action": [1, 0, 1], "z": [0, 1, 1]}, index=[7, 3, 5])
    assert_series_equal(
        fit_ols(INTERACTION_FORMULA, table, "reward").predict(new_rows),
        smf.ols("reward" + INTERACTION_FORMULA, table).fit().predict(new_rows),
    )


@pytest.mark.filterwarnings("ignore:F test for comparison")
def test_anova_compares_nested_fits_and_tests_terms(table):
    actual = [fit_ols(formula, table, "reward") for formula in (ADDITIVE_FORMULA, INTERACTION_FORMULA)]
    options = {"cov_type": "cluster", "cov_kwds": {"groups": table["id"]}, "use_t": True}
    expected = [
        smf.ols("reward" + formula, table).fit(**options) for formula in (ADDITIVE_FORMULA, INTERACTION_FORMULA)
    ]
    np.testing.assert_allclose(anova_lm(*actual), anova_lm(*expected))
    by_term = anova_lm(actual[1], typ=2)
    reference = anova_lm(expected[1], typ=2)
    np.testing.assert_allclose(by_term.loc[reference.index, "F"], reference["F"])


def test_binary_state_coefficients_match_probit():
    table = simulate_randomised_table(800)
    table["state"] = (table["state"] > 0.5).astype(int)
    fit = cfstat.fit_transitions(ADDITIVE_FORMULA, table)
    rows = add_next_state(table)
    expected = smf.probit("after" + ADDITIVE_FORMULA, rows).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": rows["id"]}
    )
    actual = fit.tidy().query("response == 'state'")
    actual = actual.set_index(actual["term"].str.replace(r"\[.*", "", regex=True)).loc[expected.params.index]
    np.testing.assert_allclose(actual["estimate"], expected.params, atol=0.005)
    np.testing.assert_allclose(actual["std_error"], expected.bse, rtol=0.25)
    assert "probit" in fit.glance().set_index("response").loc["state", "regression"]


@pytest.mark.parametrize("weights", [None, "weight"])
def test_ols_results_predict_after_pickling_and_robust_refit(table, weights):
    table = table.assign(weight=1 + table["id"] % 3 if weights else 1)
    results = pickle.loads(pickle.dumps(fit_ols(INTERACTION_FORMULA, cfstat.Panel(table, weights=weights), "reward")))
    expected = smf.wls("reward" + INTERACTION_FORMULA, table, weights=table["weight"]).fit(cov_type="HC1")
    robust_results = results.get_robustcov_results("HC1")
    assert_series_equal(results.predict(table.head()), expected.predict(table.head()))
    np.testing.assert_allclose(
        robust_results.get_prediction(table.head()).se_mean, expected.get_prediction(table.head()).se_mean
    )
    assert "z" in anova_lm(results, typ=2).index


@pytest.mark.parametrize(
    "term", ["z", "site", "C(z, Sum)", "C(site, Helmert)", "C(site, Treatment('q'))", "C(z, Treatment('c'))", "0 + z"]
)
@pytest.mark.filterwarnings("ignore:.*has no term in 'z'")
def test_ols_pairwise_tests_match_statsmodels(table, term):
    table = table.assign(z=np.array(list("abc"))[table["id"] % 3], site=np.array(list("pqrs"))[table["id"] % 4])
    formula = f"~ {term} + state"
    results = fit_ols(formula, cfstat.Panel(table, covariates="site"), "reward")
    rows = table.dropna(subset="reward")
    expected = smf.ols("reward" + formula, rows).fit(cov_type="cluster", cov_kwds={"groups": rows["id"]}, use_t=True)
    term_name = term.removeprefix("0 + ")
    pd.testing.assert_frame_equal(
        results.t_test_pairwise(term_name).result_frame, expected.t_test_pairwise(term_name).result_frame
    )
    with pytest.raises(cfstat.DataError, match="categorical main effect"):
        results.t_test_pairwise("state")
