"""The audit's page, its JSON, its tables and its figures."""

import base64
import html
import io
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from pathlib import Path

import matplotlib as mpl
import numpy as np
import plotnine as p9
import pytest
import statsmodels.api as sm

import cfstat
from cfstat import tuning
from cfstat.core.parallel import Executor
from cfstat.data.binning import compute_binned_means
from cfstat.plots.figure import to_categorical
from cfstat.plots.page_panel import render_panel
from cfstat.plots.palette import METHOD_NAMES, assign_marker_styles
from cfstat.plots.svg import embed_figure
from cfstat.report import provenance
from cfstat.report.groups import find_reportable_levels
from cfstat.report.rendering import format_cell, format_number

pytestmark = pytest.mark.filterwarnings("error", "ignore::cfstat.CfstatWarning")
OUTLIER_VALUE = 7.654321


@pytest.fixture(scope="module")
def df():
    """Return a table with two large groups, a group of three people, a discrete state and one outlier."""
    table = cfstat.simulate(cfstat.linear_design(), people=160, horizon=4, seed=1)
    table["z"] = np.where(table["id"] < 3, "rare", table["z"].map({0: "F", 1: "M"}))
    table["test"] = np.random.default_rng(0).integers(2, size=len(table))
    table.loc[(table["id"] == 50) & (table["t"] == 2), "state"] = OUTLIER_VALUE
    return table.assign(id=[f"patient-{person_id:04}" for person_id in table["id"]])


@pytest.fixture(scope="module")
def audit(df):
    panel = cfstat.Panel(df, state=["state", "test"])
    formulas = ["lead(state) ~ state + I(2 * state) + action + z", "reward ~ state + action + z"]
    return cfstat.audit(panel, transitions=cfstat.fit_transitions(formulas, panel), draws=10, seed=3)


@pytest.fixture(scope="module")
def page_path(audit, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "audit.html"
    audit.to_html(path)
    return path


@pytest.fixture(scope="module")
def page(page_path):
    return page_path.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def function_audit():
    """Policies that are plain functions, so that there is no transition model but the evaluation model."""
    trial = cfstat.simulate(cfstat.linear_design(), people=120, horizon=3, seed=0)
    policies = {"threshold": lambda rows: (rows["state"] > 0).astype(int), "never": lambda rows: np.zeros(len(rows))}
    return cfstat.audit(trial.assign(id=trial["id"] + 70_000), policies=policies, draws=10)


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", "", markup, flags=re.S)).split())


def decode_svg(source):
    return base64.b64decode(source.partition(",")[2]).decode()


def test_page_shows_verdicts_values_and_price_only_if_fair(audit, page):
    section = page[page.index('id="policies"') : page.index('id="data"')]
    for name, row in zip(audit.policies, section.split('<div class="policy" ')[1:], strict=True):
        assert f'class="badge {audit.verdicts[name]}"' in row and METHOD_NAMES[name] in row
        assert format_number(audit.values[name].estimate) in extract_text(row)
        assert ("About" in row) == (audit.fairness[name].conf_low > 0)
    assert "No decision would have been different" in extract_text(section)
    assert ("What fairness costs" in page) == (audit.verdicts["fair"] == "fair")


def test_summary_section_has_four_cards_in_order(audit, page):
    cards = [
        extract_text(f"<{fragment}")
        for fragment in page[page.index('id="summary"') : page.index("<nav")].split('<div class="card')[1:]
    ]
    assert [card[: card.index("?")] for card in cards] == [
        "1. Is what we do now unfair",
        "2. To whom",
        "3. What should we do instead",
        "4. How sure is that",
    ]
    assert audit.verdicts["logged"] == "unfair" and "? Yes" in cards[0]
    assert re.search(r"= (1(\.0)?” goes more often to “z = M|0(\.0)?” goes more often to “z = F)”", cards[1])
    assert format_number(audit.value_comparisons.best_constant[1].estimate) in cards[2] and "rare" not in cards[1]
    assert "Not sure" in cards[3] and "checks passed" not in page[: page.index("<nav")]


@pytest.mark.slow
def test_page_rejects_unfair_proposal_and_applies_labels(tmp_path):
    trial = cfstat.simulate(cfstat.linear_design(), people=400, horizon=5, seed=0)
    audit = cfstat.audit(trial, policies=cfstat.fit_policy(trial, method="unaware", form="tree", depth=1), draws=10)
    labels = {"state": "Pain", "z": {0: "Men", 1: "Women"}, ("action", 1): "Call", ("action", 0): "Wait"}
    audit.to_html(tmp_path / "a.html", labels=labels)
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    summary_text = extract_text(page[: page.index("<nav")])
    assert "Do not adopt the group-blind rule: it is unfair." in summary_text and re.search(
        r"Pain > \S+: (Call|Wait)", summary_text
    )
    assert re.search("“(Call” goes more often to “Women|Wait” goes more often to “Men)”", summary_text)
    assert "What fairness costs" not in page and "<td>Women</td>" in page and list(audit.verdicts) == ["unaware"]
    for invalid_labels, message in (
        ({"pain": "Pain"}, "names 'pain'"),
        ({1: "One"}, "Name its column"),
        ({"z": {0: "1", 1: "1"}}, "more than one key"),
    ):
        with pytest.raises(cfstat.DataError, match=message):
            audit.to_html(tmp_path / "b.html", labels=invalid_labels)


def test_page_has_every_figure_with_a_caption_and_alt_text(audit, page):
    figures = dict(re.findall(r'data-figure="(.*?)">(.*?)</figure>', page, flags=re.S))
    assert set(figures) == set(audit.figures)
    for markup in figures.values():
        assert "How to read it" in markup and "Trouble looks like" in markup
        assert markup.count("<img") == len(re.findall(r'alt="[^"]{20,}"', markup)) > 0
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(re.findall(r' id="(.*?)"', page))


def test_page_defines_metrics_and_contains_no_nan(page):
    text = extract_text(page)
    assert "follows the actions that were logged" in text
    assert "a different thing from the CF metric" in text
    assert "For test, a person keeps their rank, which is taken to be uniform within the interval" in text
    assert set(re.findall(r"\[T.rare\]</code></td><td[^>]*>(.*?)<", page)) == {"omitted"}
    page_and_svg_text = re.sub("<[^>]*>", " ", page) + "".join(map(decode_svg, re.findall(r'src="(.*?)"', page)))
    assert not re.search(r"\b(nan|NaN|inf|None)\b", page_and_svg_text)


def test_page_and_json_hold_no_id_no_row_and_no_path(audit, page, page_path):
    for text in (page, audit.to_json()):
        assert "patient-" not in text and str(OUTLIER_VALUE) not in text
        assert str(page_path.parent) not in text and sys.prefix not in text
    assert len(page.encode()) < 3_000_000


def test_tables_omit_small_groups_and_outliers(audit):
    for name in audit.tables:
        table = audit.table(name)
        assert "rare" not in set(table.get("group", [])), name
    for name in ("coefficients", "coefficients (fair)"):
        estimates = audit.table(name).set_index("term")["estimate"]
        assert estimates["z[T.rare]"].isna().all() and estimates["z[T.M]"].notna().all()
    content = json.loads(audit.to_json())
    assert content["hidden_groups"] == ["rare"] and [row["group"] for row in content["data"]] == ["F", "M"]
    for name in ("state_distributions", "action_curves", "paths"):
        assert audit.table(name)["value"].max() < OUTLIER_VALUE - 2
    assert audit.table("residuals")["people"].min() >= tuning.MIN_CELL_SIZE


def test_group_size_excludes_people_without_decisions(df):
    has_no_decision = df["id"].between("patient-0003", "patient-0009")
    rows = cfstat.Panel(
        df.assign(z=df["z"].mask(has_no_decision, "rare"), action=df["action"].mask(has_no_decision))
    ).rows
    assert np.bincount(rows.level)[2] == 10 and find_reportable_levels(rows).tolist() == [0, 1]


@pytest.mark.slow
def test_page_marks_aliased_coefficients(df, tmp_path, monkeypatch):
    monkeypatch.setattr("cfstat.report.page._render_figure", lambda figure: None)
    table = df[df["z"] != "rare"]
    fit = cfstat.fit_transitions("~ state + I(2 * state) + action + z", table)
    policy = cfstat.fit_policy(table, transitions=fit, tolerance=None)
    cfstat.audit(table, policies=policy, draws=10).to_html(tmp_path / "a.html")
    assert re.search(r"<code>I\(2 ?\* ?state\)</code></td><td[^>]*>omitted<", (tmp_path / "a.html").read_text("utf-8"))


@pytest.mark.slow
def test_threaded_rendering_is_identical_and_preserves_rcparams(audit):
    def render_figure(name):
        return embed_figure(audit.plot(name))

    names = ["tradeoff", "cf_by_time", "value_by_group"] * 2
    serial = list(map(render_figure, names))
    settings = dict(mpl.rcParams)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(render_figure, names)) == serial
    assert dict(mpl.rcParams) == settings


@pytest.mark.slow
def test_page_from_parallel_workers_is_identical(function_audit, tmp_path):
    function_audit.to_html(tmp_path / "serial.html")
    parallel = copy(function_audit)
    object.__setattr__(parallel, "workers", Executor(2))
    parallel.to_html(tmp_path / "parallel.html")
    assert (tmp_path / "parallel.html").read_bytes() == (tmp_path / "serial.html").read_bytes()


def test_page_panel_has_labels_of_general_plot(function_audit):
    def find_labels(image):
        return sorted(re.findall(r"<text[^>]*>(.*?)</text>", decode_svg(image.src)))

    for name in ("tradeoff", "cf_by_pair", "error_curve"):
        expected = find_labels(embed_figure(function_audit.plot(name) + p9.theme(legend_position="none")))
        assert len(expected) > 3 and find_labels(render_panel(function_audit.plot(name), 4.7)) == expected


def test_outputs_include_notes_without_small_group_sizes(audit, page):
    assert len(audit.panel.notes) >= 1 and json.loads(audit.to_json())["notes"] == list(audit.panel.notes)
    for text in (audit.summary(), extract_text(page), extract_text(audit._repr_html_())):
        assert all(note in text for note in audit.panel.notes)
    assert not re.search(r"\b3\b", " ".join(audit.panel.notes))


def test_summary_and_json_name_the_horizon(function_audit):
    assert (
        "horizon of 3 (as in the data)" in function_audit.summary()
        and json.loads(function_audit.to_json())["horizon"] == 3
    )
    assert (
        "horizon of 7 (as specified)"
        in replace(function_audit, options=replace(function_audit.options, horizon=7)).summary()
    )


def test_numpy_scalars_are_serialised_as_python_scalars(function_audit):
    numpy_audit = replace(
        function_audit, options=replace(function_audit.options, seed=np.int64(0), tolerance=np.float64(0.05))
    )
    assert (
        provenance.format_audit_call(numpy_audit) == provenance.format_audit_call(function_audit)
        and numpy_audit.to_json() == function_audit.to_json()
    )


def test_example_people_are_simulated_by_default(audit, df):
    simulated = audit.table("paths").query("state == 'state'")
    assert set(simulated["person"]) == {"A", "B", "C"}
    assert not np.isclose(simulated["value"].to_numpy()[:, None], df["state"].to_numpy(), rtol=0, atol=1e-9).any()
    assert set(audit.table("paths").query("state == 'test'")["value"]) <= {0, 1}
    real = audit.table("paths", people=True).query("factual and state == 'state'")
    assert real["person"].nunique() == 3
    for person, path in real.groupby("person"):
        assert path["value"].tolist() == df.loc[df["id"] == person.removeprefix("id "), "state"].tolist()


@pytest.mark.slow
def test_to_html_applies_title_template_call_and_people(function_audit, tmp_path):
    template = tmp_path / "ours.html"
    template.write_text(
        '{% extends "audit.html" %}{% block notes %}<p>Protocol {{ options.seed + 17 }}</p>{% endblock %}'
        "{% block residuals %}{% endblock %}"
    )
    function_audit.to_html(
        tmp_path / "a.html", title="<i>{{ 7 * 7 }}", template=template, people=True, call="make <it>"
    )
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "<h1>&lt;i&gt;{{ 7 * 7 }}</h1>" in page and "<p>Protocol 17</p>" in page and "make &lt;it&gt;" in page
    assert 'id="residuals"' not in page and 'id="overlap"' in page
    assert "What fairness costs" not in page and "It is constant" in page
    assert "holds real people’s ids" in page and re.search(r"<td>70\d\d\d</td>", page)


def test_invalid_path_or_template_raises_before_computation(function_audit, tmp_path):
    uncomputed_audit = replace(function_audit)
    existing_path = tmp_path / "kept.html"
    invalid_template = tmp_path / "broken.html"
    existing_path.write_text("before")
    invalid_template.write_text("{% block %}")
    for write in (uncomputed_audit.to_html, uncomputed_audit.to_json):
        with pytest.raises(cfstat.DataError, match="no directory"):
            write(tmp_path / "absent" / "audit")
    for template in (invalid_template, tmp_path / "absent.html"):
        with pytest.raises(cfstat.DataError, match="template"):
            uncomputed_audit.to_html(existing_path, template=template)
    with pytest.raises(cfstat.DataError, match="overwrite the template"):
        uncomputed_audit.to_html(existing_path, template=existing_path)
    with pytest.raises(cfstat.DataError, match="contains a page"):
        uncomputed_audit.to_json(existing_path)
    assert "evaluation_model" not in vars(uncomputed_audit) and existing_path.read_text() == "before"


def test_json_is_strict_and_equals_the_audit(audit, tmp_path):
    text = audit.to_json(tmp_path / "audit.json")
    content = json.loads((tmp_path / "audit.json").read_text(), parse_constant=pytest.fail)
    assert content == json.loads(text)
    assert content["estimates"] == audit.tidy().to_dict("records")
    assert content["verdicts"] == audit.verdicts
    assert [row["status"] for row in content["checks"]] == audit.checks["status"].tolist()


@pytest.mark.slow
def test_displayed_call_reproduces_page_and_preserves_rcparams(df, page, tmp_path):
    namespace = {"cfstat": cfstat, "df": df}
    settings = dict(mpl.rcParams)
    exec(html.unescape(re.search(r'<pre id="call">(.*?)</pre>', page, flags=re.S)[1]), namespace)
    namespace["audit"].to_html(tmp_path / "again.html")
    reproduced_page = (tmp_path / "again.html").read_text(encoding="utf-8")
    assert (
        re.sub("<time>.*</time>", "", reproduced_page).splitlines() == re.sub("<time>.*</time>", "", page).splitlines()
    )
    assert dict(mpl.rcParams) == settings


@pytest.mark.slow
def test_displayed_call_includes_declared_kinds(df):
    fit = cfstat.fit_transitions("auto", df, kinds={"state": (-50, None)})
    assert "kinds={'state': (-50.0, None)}" in provenance.format_audit_call(cfstat.audit(df, transitions=fit, draws=10))


def test_data_hash_depends_on_values_and_not_row_order(df):
    original = provenance.compute_data_hash(cfstat.Panel(df))
    assert provenance.compute_data_hash(cfstat.Panel(df.sample(frac=1, random_state=0))) == original
    for column in ("state", "reward", "action"):
        changed = df.copy()
        changed.loc[20, column] = 1 - changed.loc[20, column]
        assert provenance.compute_data_hash(cfstat.Panel(changed)) != original


def test_binned_means_equal_clustered_regression(audit):
    rng = np.random.default_rng(0)
    person = np.arange(60).repeat(5)
    values = rng.normal(size=60)[person] + rng.normal(size=300)
    cells = rng.integers(2, size=300)
    cells[person < tuning.MIN_CELL_SIZE - 1] = 2
    table = compute_binned_means(values, cells, person, audit.panel.rows)
    assert table.index.tolist() == [0, 1]
    for code, row in table.iterrows():
        in_cell = cells == code
        fit = sm.OLS(values[in_cell], np.ones(in_cell.sum())).fit(
            cov_type="cluster", cov_kwds={"groups": person[in_cell]}
        )
        assert (row["estimate"], row["std_error"]) == pytest.approx((fit.params[0], fit.bse[0]))


@pytest.mark.slow
def test_summary_warns_when_failed_model_gives_constant_policy(tmp_path):
    table = cfstat.simulate(cfstat.root_design(), 300, horizon=4)
    audit = cfstat.audit(table, transitions=cfstat.fit_transitions("~ state + action + z", table), draws=10)
    audit.to_html(tmp_path / "audit.html")
    assert audit.policies["fair"].is_constant and audit.verdicts["fair"] == "fair"
    assert "A better rule may have been missed" in (tmp_path / "audit.html").read_text()


def test_residual_panels_show_a_wrong_formula_and_known_autocorrelation():
    rng = np.random.default_rng(0)
    trial = cfstat.simulate(cfstat.root_design(), people=600, seed=0)

    def compute_panel_estimates(formula, table, name):
        data = cfstat.fit_transitions(formula, table, noise="additive").plot("residuals").data
        return data[(data["panel"] == name) & (data["response"] == "state")]["estimate"]

    assert compute_panel_estimates("~ state + action + z", trial, "Against the state before").abs().max() > 0.25
    linear_table = cfstat.simulate(cfstat.linear_design(), people=600, seed=0)
    assert compute_panel_estimates("~ state * action * z", linear_table, "Against the state before").abs().max() < 0.12
    random_effect_table = trial.assign(state=rng.normal(size=600)[trial["id"]] + rng.normal(size=len(trial)))
    assert compute_panel_estimates("~ z", random_effect_table, "Autocorrelation").tolist() == pytest.approx(
        [0.5] * 4, abs=0.07
    )


def test_action_curves_and_state_gaps_match_expected_values(function_audit):
    curve = function_audit.table("action_curves").query("policy == 'threshold' and action == 1")
    assert (curve["share"][curve["value"] < -0.5] == 0).all() and (curve["share"][curve["value"] > 0.5] == 1).all()
    assert set(curve["share"]) >= {0, 1}
    table = function_audit.panel.table
    gap = function_audit.table("state_gaps").iloc[0]
    assert gap["gap_before"] == pytest.approx(np.ptp(table.groupby("z")["state"].mean()) / table["state"].std(ddof=0))
    assert gap["gap_after"] < gap["gap_before"] / 2
    changes = function_audit.table("path_changes").groupby("policy")["changed"].sum()
    assert changes["never"] == 0 < changes["threshold"]


def test_plot_and_table_return_independent_objects(audit):
    assert all(isinstance(audit.plot(name), p9.ggplot) for name in audit.figures)
    assert "Person A" in decode_svg(embed_figure(audit.plot("paths")).src)
    del audit.table("checks")["status"]
    assert "status" in audit.checks
    for method in (audit.plot, audit.table, audit.fairness["full"].plot, audit.policies["full"].plot):
        with pytest.raises(cfstat.DataError, match="not known"):
            method("absent")


def test_policy_and_group_colours_are_stable(audit):
    assert (
        assign_marker_styles("policy", ["mine", "fair"])["fair"].colour
        == assign_marker_styles("policy", audit.policies)["fair"].colour
    )
    assert (
        len({mark.colour for mark in assign_marker_styles("policy", ["a", "fair", "b", "c", "d", "e", "f"]).values()})
        == 7
    )
    colours = assign_marker_styles("group", audit.panel.schema.world_labels)
    for plot in (audit.plot("value_by_group"), audit.values["fair"].plot()):
        fills = set(re.findall("fill: (#[0-9a-f]{6})", decode_svg(embed_figure(plot).src)))
        assert {colours[group].colour.lower() for group in "FM"} <= fills


def test_result_plots_disable_mathtext_in_labels():
    trial = cfstat.simulate(cfstat.linear_design(), people=60, horizon=3, seed=0)
    trial["z"] = trial["z"].map({0: "$10k-$20k", 1: r"$\nosuch$"})
    policy = cfstat.fit_policy(trial, transitions="~ state * action * z", tolerance=None)
    fairness = cfstat.cf_metric(policy, trial, draws=10)
    assert "$10k-$20k" in decode_svg(embed_figure(fairness.plot("group")).src)
    assert r"$\nosuch$" in decode_svg(embed_figure(policy.transitions.plot()).src)
    for plot in (fairness.plot(), fairness.plot("pair"), policy.plot()):
        plot.save(io.BytesIO(), format="png", dpi=30, verbose=False)
    with pytest.raises(cfstat.DataError, match="nothing to draw"):
        policy.plot("losses")


def test_loss_plot_matches_recorded_losses():
    trial = cfstat.simulate(cfstat.linear_design(), people=60, horizon=3, seed=0)
    fit = cfstat.fit_transitions("~ state * action * z", trial, model=cfstat.NN(epochs=3), noise="additive")
    plot = fit.plot("losses")
    assert plot.data.query("loss == 'training'")["value"].tolist() == fit.losses()["training"].tolist()
    assert "validation" in decode_svg(embed_figure(plot).src)


@pytest.mark.slow
def test_notebook_display_and_json_need_no_plotnine(function_audit):
    policies = {"<b>$x$": function_audit.policies["threshold"]}
    markup = cfstat.audit(function_audit.panel, policies=policies, draws=10)._repr_html_()
    assert "&lt;b&gt;$x$" in markup and "unfair" in markup and "mathjax_ignore" in markup
    code = "import sys, cfstat.report.page, cfstat.report.export; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.0, "0"), (0.01234, "0.0123"), (-3.14159, "−3.142"), (12345.6, "12,346"), (7, "7"), (2e-7, "2.00e-07")],
)
def test_cell_formats_numbers(value, text):
    assert format_cell(value) == text


def test_factor_distinguishes_labels_with_equal_strings():
    assert list(to_categorical([1, "1", 1])) == ["1", "'1'", "1"]


def test_sensitivity_on_subsampled_table(monkeypatch):
    monkeypatch.setattr("cfstat.tuning.SENSITIVITY_FIT_ROWS", 300)
    trial = cfstat.simulate(cfstat.linear_design(), people=400, horizon=5, seed=0)
    table = cfstat.audit(trial, policies=[cfstat.fit_behaviour(trial)], draws=10).table("sensitivity")
    assert table["judge"].nunique() == 4
    # the logged propensities are 0.2 and 0.8
    assert table["estimate"].tolist() == pytest.approx([0.6] * 4, abs=0.12)


def test_templates_keep_whitespace_between_sentences():
    """jinja drops the line break after a tag, unless the tag ends in a plus."""
    templates = list((Path(cfstat.__file__).parent / "report" / "templates").glob("*.html"))
    assert templates
    assert [
        template.name for template in templates if re.search(r"[.,]\{% endif %\}\n", template.read_text("utf-8"))
    ] == []
