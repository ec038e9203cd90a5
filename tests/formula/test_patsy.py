"""Compare patsy's functions with patsy itself, and regressions with statsmodels' formula interface."""

import numpy as np
import patsy
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.anova import anova_lm

from cfstat.formula import build_design
from cfstat.formula.ols import fit_statsmodels_ols
from tests.formula_batches import BATCH, SCHEMA, TABLE, assert_close, build_matrix, replace_states

CONTRASTS = ["Treatment(1)", "Sum", "Sum(omit=0)", "Helmert", "Diff()", "Poly"]


@pytest.mark.parametrize(
    "rhs",
    [
        "bs(pain, df=6) * sex + bs(dose, 4)",
        "bs(sleep, knots=[3, 5.5], degree=2) + bs(age, knots=(40,), degree=1, include_intercept=True)",
        "bs(pain, df=3, degree=0) + bs(sleep, df=5, lower_bound=0, upper_bound=10)",
        "cr(pain, df=4, constraints='center') + cr(dose, df=3) + cr(sleep, knots=[3, 6], constraints=\"center\")",
        "C(care, Treatment('some')) * pain + C(ward, Treatment(reference=\"c\")) * C(smokes, Treatment('yes'))",
        "C(week, Treatment(3)) + C(site, Sum, levels=['west', 'east', 'north']) + C(sex, levels=['M', 'F'])",
        *(
            f"C(care, {contrast}) * C(ward, {contrast}) + pain:C(race, {contrast}) + age:C(site, {contrast})"
            for contrast in CONTRASTS
        ),
        "standardize(pain) + standardize(age, ddof=1, center=False) + np.tanh(pain) + np.clip(pain, -1, 1)",
    ],
)
def test_splines_and_contrasts_match_patsy(rhs):
    design = build_design(rhs, SCHEMA, BATCH)
    expected = patsy.dmatrix(rhs, TABLE)
    design.validate()
    design_info = expected.design_info
    assert list(design.names) == design_info.column_names
    assert {
        ":".join(term) or "Intercept": column_slice for term, column_slice in design.term_slices.items()
    } == design_info.term_name_slices
    assert_close(design.build_matrix(BATCH), expected, 1e-8)


@pytest.mark.parametrize("term", ["bs(pain, df=5)", "cr(pain, df=4)"])
def test_splines_extrapolate_linearly(term):
    actual = build_matrix(f"0 + {term}", test_frame=replace_states(pain=[5, 6, 7, -5, -6, -7, 1e9, np.nan]))
    assert_close(np.diff(actual[:6].reshape(2, 3, -1), 2, axis=1), 0)
    assert abs(actual[6]).max() < 100 and np.isnan(actual[7]).all()


REGRESSION_TABLE = TABLE.assign(y=np.sin(np.arange(300)) + TABLE.pain, site_id=np.arange(300) % 25).set_index(
    1000 + np.arange(300)
)


def fit_regression(rhs, weights=None, observations=BATCH, y=REGRESSION_TABLE.y.to_numpy(), aliased=()):  # noqa: B008
    """Fit `y` on `rhs` by least squares, clustered by site, without the columns named in `aliased`."""
    design = build_design(rhs, SCHEMA, observations)
    is_estimable = np.array([name not in aliased for name in design.names])
    options = {
        "name": "y",
        "index": REGRESSION_TABLE.index,
        "groups": REGRESSION_TABLE.site_id.to_numpy() - 9,
        "weights": weights,
        "kept": is_estimable,
    }
    return fit_statsmodels_ols(
        design, observations, y, **options, encode_table=lambda df: observations.take(df.index.to_numpy() - 1000)
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("weights", [None, np.linspace(0.5, 1.5, 300)])
def test_ols_equals_statsmodels(weights):
    def fit_reference(rhs):
        model = (
            smf.ols(f"y ~ {rhs}", REGRESSION_TABLE)
            if weights is None
            else smf.wls(f"y ~ {rhs}", REGRESSION_TABLE, weights=weights)
        )
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": REGRESSION_TABLE.site_id}, use_t=True)
        fit._results.effects = np.linalg.qr(model.wexog)[0].T @ model.wendog  # anova_lm would ignore the weights
        return fit

    rhs = "pain * care + bs(sleep, df=4) + sex"
    new_rows = REGRESSION_TABLE.iloc[[7, 3, 9]]
    actual_fits = (
        fit_regression(f"{rhs} + I(2 * pain)", weights, aliased=["I(2 * pain)"]),
        fit_regression("pain", weights),
    )
    for get_result in (
        lambda fit, reduced_fit: fit.params,
        lambda fit, reduced_fit: fit.conf_int(),
        lambda fit, reduced_fit: fit.resid,
        lambda fit, reduced_fit: fit.predict(new_rows),
        lambda fit, reduced_fit: fit.get_prediction(new_rows).summary_frame().set_axis(new_rows.index),
        lambda fit, reduced_fit: anova_lm(fit),
        lambda fit, reduced_fit: anova_lm(fit, typ=2),
        lambda fit, reduced_fit: anova_lm(reduced_fit, fit),
        lambda fit, reduced_fit: fit.wald_test_terms(scalar=True).table,
    ):
        actual = get_result(*actual_fits)
        expected = get_result(fit_reference(rhs), fit_reference("pain"))
        assert list(actual.index) == list(expected.index)
        assert_close(actual.to_numpy(float), expected.to_numpy(float), 1e-8)
    assert "cluster" in str(actual_fits[0].summary()) and actual_fits[0].df_resid_inference == 24


def test_ols_is_stable_for_polynomials_of_large_values():
    x = BATCH.state[:, 0]
    observations = replace_states(pain=5000 + 100 * x)
    y = x**3 + np.sin(np.arange(300))
    raw, stable = (
        fit_regression(rhs, observations=observations, y=y) for rhs in ("poly(pain, 3, raw=TRUE)", "poly(pain, 3)")
    )
    assert_close(raw.fittedvalues, stable.fittedvalues, 1e-7)
    assert_close(raw.tvalues.iloc[-1], stable.tvalues.iloc[-1], 1e-7)
