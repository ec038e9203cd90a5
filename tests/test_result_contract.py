"""The contract that every result type satisfies: tidy table, text, notebook HTML, pickling and plots."""

import pickle
from html import escape

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import cfstat
from cfstat.core.results import TIDY_COLUMNS, Result
from tests.contracts import MARKUP, make_contract_table

PLOTTED_TYPES = ["Audit", "Disagreement", "Effects", "Fairness", "Frontier", "Policy", "TransitionFit", "Value"]
RESULT_TYPES = [*PLOTTED_TYPES, "Estimate", "Monitoring", "Panel"]
ESTIMATE_TYPES = ["Disagreement", "Effects", "Estimate", "Fairness", "TransitionFit", "Value"]


@pytest.fixture(scope="session")
def results(contract_panel, contract_policies):
    """Return a dict from each name in RESULT_TYPES to an instance of that type."""
    policy = contract_policies["fair"]
    name = f"{MARKUP}policy"
    audit = cfstat.audit(contract_panel, policies={name: policy}, draws=10)
    return {
        "Audit": audit,
        "Disagreement": audit.fairness[name].cumulative,
        "Effects": cfstat.estimate_effects("~ .", contract_panel),
        "Estimate": contract_policies["bounded"].bound,
        "Fairness": audit.fairness[name],
        "Frontier": cfstat.frontier(contract_panel, transitions=policy.transitions, tolerance=0.2, draws=10),
        "Monitoring": cfstat.monitor(policy, make_contract_table(seed=2), draws=10),
        "Panel": contract_panel,
        "Policy": contract_policies["tree"],
        "TransitionFit": policy.transitions,
        "Value": audit.values[name],
    }


@pytest.fixture(params=RESULT_TYPES)
def result(request, results):
    return results[request.param]


def test_suite_covers_every_public_result_type(results):
    public_types = {name: value for name in cfstat.__all__ if isinstance(value := getattr(cfstat, name), type)}
    expected = {name: cls for name, cls in public_types.items() if issubclass(cls, Result) or hasattr(cls, "tidy")}
    assert {name: type(result) for name, result in results.items()} == expected
    assert {name for name, cls in expected.items() if hasattr(cls, "plot")} == set(PLOTTED_TYPES)


def test_tidy_returns_an_independent_table(result):
    table = result.tidy()
    assert isinstance(table, pd.DataFrame)
    assert not table.empty
    expected = table.copy()
    del table[table.columns[0]]
    assert_frame_equal(result.tidy(), expected)


@pytest.mark.parametrize("type_name", ESTIMATE_TYPES)
def test_tidy_estimates_have_the_standard_columns(results, type_name):
    table = results[type_name].tidy()
    assert list(table.columns[-5:]) == TIDY_COLUMNS
    assert (table["conf_low"] < table["conf_high"]).all()
    assert table["estimate"].between(table["conf_low"], table["conf_high"]).all()


def test_summary_and_repr_are_readable_text(result):
    summary = result.summary()
    assert repr(summary) == str(summary)
    assert len(summary.splitlines()) > 2
    assert " at 0x" not in summary + repr(result)
    assert "array(" not in summary + repr(result)


def test_notebook_html_escapes_user_text(result):
    assert "<table" in result._repr_html_()
    for html in (result._repr_html_(), result.summary()._repr_html_()):
        assert MARKUP not in html
        assert "mathjax_ignore" in html
    assert (escape(MARKUP) in result._repr_html_()) == (MARKUP in result.summary())


def test_pickle_round_trip_preserves_the_output(result):
    clone = pickle.loads(pickle.dumps(result))
    assert_frame_equal(clone.tidy(), result.tidy(), check_exact=True)
    assert clone.summary() == result.summary()


@pytest.mark.parametrize("type_name", PLOTTED_TYPES)
def test_default_plot_draws(results, type_name):
    figure = results[type_name].plot().draw()
    assert any(axes.has_data() or axes.texts for axes in figure.axes)
