"""Execute each vignette without Quarto, and assert that its results support the conclusions in its text."""

import ast
import re
from pathlib import Path

import numpy as np
import plotnine as p9
import pytest

pytestmark = pytest.mark.slow

VIGNETTE_DIRECTORY = Path(__file__).parents[1] / "vignettes"
CHUNK = re.compile(r"^```\{python\}\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TOLERANCE = 0.05


def render_value(value):
    if isinstance(value, p9.ggplot):
        value.draw()
    elif hasattr(value, "_repr_html_"):
        value._repr_html_()


def run_vignette(page):
    """Execute the chunks of `page` and return its global namespace. Chunks with `eval: false` are only parsed."""
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for chunk in CHUNK.finditer(text):
        tree = ast.parse("\n" * text.count("\n", 0, chunk.start(1)) + chunk[1], str(page))
        if "#| eval: false" in chunk[1]:
            continue
        last_expression = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, str(page), "exec"), namespace)
        if last_expression:
            render_value(eval(compile(ast.Expression(last_expression.value), str(page), "eval"), namespace))
    for link in re.findall(r"\]\((?!https:)(.+?)\)", CHUNK.sub("", text)):
        assert (VIGNETTE_DIRECTORY / link if link.endswith(".qmd") else Path(link)).is_file(), link
    return namespace


def check_first_audit(audit, gains, truth, tree, schools, **_):
    assert (
        tree.bound.conf_high <= 0.1 and tree.stability < 0.9 and 0.1 < (tree.predict(schools) == "small").mean() <= 0.3
    )
    assert audit.verdicts["fair"] == "fair"
    assert audit.verdicts["unaware"] == audit.verdicts["full"] == "unfair"
    assert audit.fairness["unaware"].conf_low > 4 * TOLERANCE
    assert (truth.loc["fair"] < TOLERANCE).all() and (truth.drop("fair") > TOLERANCE).all(axis=None)
    gains = gains.set_index("comparison")["estimate"]
    assert 0 < gains["price of fairness"] < gains["gain over logged"] / 2  # so two thirds of the gain is kept


def check_formulas(coefficients, by_hand, checks, scores, caught, **_):
    np.testing.assert_allclose(coefficients["estimate"], by_hand.params, rtol=1e-6)
    np.testing.assert_allclose(coefficients["std_error"], by_hand.bse, rtol=1e-6)
    assert (by_hand.tvalues.abs() > 3).all()
    assert checks.set_index("check").loc["residual mean", "status"] == "fail"
    main_effects = scores.loc["main effects"]
    interactions = scores.loc["interactions"]
    splines = scores.loc[["spline", "auto"]]
    assert (
        main_effects["r_squared"] > 0.5
        and main_effects["true_cf_metric"] > 4 * TOLERANCE
        and caught.conf_low > TOLERANCE
    )
    assert interactions["failed_checks"] > 0 and interactions["true_cf_metric"] < main_effects["true_cf_metric"] / 3
    assert (splines["failed_checks"] == 0).all() and (splines["true_cf_metric"] < TOLERANCE).all()


def check_wage_study(first_checks, audit, gains, switches, **_):
    assert first_checks.set_index("check").loc["serial dependence", "status"] == "fail"
    assert "fail" not in set(audit.checks["status"])
    assert audit.verdicts["full"] == "unfair" and audit.fairness["full"].conf_low > 4 * TOLERANCE
    assert audit.verdicts["fair"] == "fair" and audit.policies["fair"].is_constant
    values = audit.tidy().query("metric == 'value'")
    assert values["conf_low"].max() < values["conf_high"].min()
    assert len(gains) == 4 and (gains["conf_low"] <= 0).all()
    assert (np.diag(switches) > 0.7).all()


def check_other_policies(audit, truth, arrays, trial, **_):
    assert audit.verdicts["vendor"] == audit.verdicts["normed"] == "unfair"
    by_week = audit.fairness["normed"].by_time["estimate"]
    assert by_week.iloc[0] > by_week.iloc[-3:].max()
    metric = truth["cf_metric"]
    assert metric["greedy"] < TOLERANCE < metric["normed"] < metric["vendor"]
    assert all(len(array) == len(trial) and np.isfinite(array).all() for array in arrays.values())
    assert arrays["timeouts"].sum() == trial.tidy()["people"].sum() and set(arrays["actions"]) == {0, 1, 2}


def check_flexible_models(means, sds, noises, chosen, worlds, **_):
    metric = means["true_cf_metric"]
    assert means.loc["linear", "first_failed_checks"].startswith("residual mean")
    assert means.loc["MLP", "first_failed_checks"] == noises.loc["quantile", "first_failed_checks"] == "none"
    assert metric["MLP"] < metric["linear"] / 2 and metric["MLP, 3 folds"] == pytest.approx(metric["MLP"], abs=0.02)
    assert sds["one fit, its training people"] < min(0.5, 0.7 * sds["one fit, new people"])
    assert sds["three folds, new people"] < sds["one fit, new people"]
    metric = noises["true_cf_metric"]
    assert noises.loc["additive", "first_failed_checks"].startswith("residual spread")
    assert metric["quantile"] < TOLERANCE < 0.8 * metric["additive"] < metric["additive, MLP"]
    assert chosen.loc["state", "noise"] == "quantile"
    assert set(worlds["test"]) == {0, 1} and set(worlds["score"]) <= set(range(11))


def check_sample_size(study, averages, power, **_):
    assert averages.loc["fair", "cf_metric"].is_monotonic_decreasing
    assert study.query("method == 'unaware'")["cf_metric"].min() > TOLERANCE
    assert (power["is fair"] >= power["is shown to be fair"]).all()
    assert power["is fair"].iloc[0] >= 0.4 and power["is shown to be fair"].iloc[0] <= 0.1
    assert power["is shown to be fair"].iloc[-1] >= 0.9


def check_mortgages(audit, lending, paths, models, **_):
    assert audit.verdicts == {"logged": "unfair"} and "fail" not in set(audit.checks["status"])
    assert lending.shortfalls[["action", "world", "against"]].to_numpy().tolist() == [["yes", "no", "yes"]]
    assert (paths.set_index("path").loc[["direct", "chist"], "conf_low"] > 0).all()
    assert models.verdicts["blind"] == "unfair" and models.verdicts["adjusted"] != "fair"
    assert models.fairness["adjusted"].estimate < 0.7 * models.fairness["blind"].estimate


def check_accepted_paths(worlds, metrics, audit, gain, **_):
    gaps = {name: table.xs("rural", level="world") - table.xs("urban", level="world") for name, table in worlds.items()}
    assert (gaps["strict"]["need"] > 0.4).all() and (gaps["lenient"]["need"] == 0).all()
    np.testing.assert_allclose(gaps["lenient"]["score"], -1, atol=0.15)
    assert metrics.loc["by need", "lenient"] == 0 and metrics.loc["by need", "strict"] > 4 * TOLERANCE
    assert metrics.loc["by score", "lenient"] > 2 * metrics.loc["by score", "strict"]
    assert audit.verdicts == {"strict": "unfair", "lenient": "fair"} and gain.conf_low > 0


CONCLUSION_CHECKS = {
    "1-first-audit": check_first_audit,
    "2-formulas": check_formulas,
    "3-wage-study": check_wage_study,
    "4-other-policies": check_other_policies,
    "5-flexible-models": check_flexible_models,
    "6-sample-size": check_sample_size,
    "7-mortgages": check_mortgages,
    "8-accepted-paths": check_accepted_paths,
}


@pytest.mark.filterwarnings("error::cfstat.CfstatWarning", "ignore:Discrete values.*features:cfstat.CfstatWarning")
@pytest.mark.parametrize("page", sorted(VIGNETTE_DIRECTORY.glob("*.qmd")), ids=lambda page: page.stem)
def test_vignette_runs_and_supports_its_conclusions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CONCLUSION_CHECKS[page.stem](**run_vignette(page))
