"""Test history features as inputs of a design."""

from dataclasses import replace

import numpy as np
import pytest

from cfstat.core.errors import FormulaError
from cfstat.data.history_features import ACTION_SOURCE, ROW_SOURCE, HistoryFeature, HistoryFeatures
from cfstat.data.trajectories import MISSING_CODE, Trajectories
from cfstat.formula import build_design, evaluate_rule, find_history_terms
from tests.formula_batches import BATCH, SCHEMA, assert_close, build_matrix


def attach_history_features(rhs, observations=BATCH, schema=SCHEMA):
    """Return `observations`, treated as 50 people with 6 rows each, with the history features that `rhs` references."""
    rows = Trajectories(observations, np.zeros(300), np.zeros(300, bool), np.full(50, 6), np.arange(50))
    return HistoryFeatures.from_terms(find_history_terms(rhs, schema)).attach_to_trajectories(rows).observations


@pytest.mark.parametrize(
    ("term", "expected_features"),
    [
        ("lag(pain)", [("lag", 0, MISSING_CODE, 1)]),
        ("lag(sleep, k=2)", [("lag", 1, MISSING_CODE, 2)]),
        ("ewm(smokes, half_life=1.5)", [("ewm", 3, MISSING_CODE, 1.5)]),
        ("lag(grade)", [("lag", 4, MISSING_CODE, 1)]),
        ("cummean(ward)", [("cummean", 5, 1), ("cummean", 5, 2)]),
        ("lag(care, 2)", [("lag", ACTION_SOURCE, 1, 2), ("lag", ACTION_SOURCE, 2, 2)]),
        ("cumsum('yes' == care)", [("cumsum", ACTION_SOURCE, 2)]),
        ("cumcount(care)", [("cumcount", ACTION_SOURCE)]),
        ("cumcount()", [("cumcount", ROW_SOURCE)]),
    ],
)
def test_history_term_columns_equal_history_features(term, expected_features):
    expected_features = tuple(HistoryFeature(*arguments) for arguments in expected_features)
    observations = attach_history_features(term)
    design = build_design(f"0 + {term}", SCHEMA, observations, with_action=False)
    design.validate()
    assert design.history_terms == find_history_terms(f"~ {term}", SCHEMA) == expected_features and not design.is_curved
    assert_close(
        design.build_matrix(observations).T,
        [observations.get_history_feature(feature) for feature in expected_features],
    )


def test_history_terms_report_names_and_variables():
    rhs = "lag(care) + cumsum(pain):week + cumcount()"
    design = build_design(rhs, SCHEMA, attach_history_features(rhs), with_action=False)
    assert design.names[1:] == ("lag(care)[T.some]", "lag(care)[T.yes]", "cumsum(pain):week", "cumcount()")
    assert design.variables == ("pain", "care", "week")
    assert find_history_terms("lag(care)", replace(SCHEMA, actions=(5, 10))) == (
        HistoryFeature("lag", ACTION_SOURCE, 1, 1),
    )


def test_history_feature_is_transformed_like_a_state():
    rhs = "# * care + ns(#, 3) + bend(#, 3):sex + I((pain - #)^2) + week"
    observations = attach_history_features("lag(sleep)")
    design = build_design(rhs.replace("#", "lag(sleep)"), SCHEMA, observations)

    def copy_lag_to_dose(observations):
        return observations.replace_fields(
            state=np.where(np.arange(6) == 2, observations.history_values[:, :1], observations.state)
        )

    extrapolation_batch = observations.replace_fields(
        history_values=observations.history_values * np.r_[np.nan, np.linspace(-50, 50, 299)][:, None]
    )
    assert_close(
        design.build_matrix(extrapolation_batch),
        build_matrix(rhs.replace("#", "dose"), copy_lag_to_dose(observations), copy_lag_to_dose(extrapolation_batch)),
    )
    assert np.isnan(design.build_matrix(extrapolation_batch)[0]).any()


def test_lag_preserves_ordinal_labels():
    schema = replace(SCHEMA, states=(*SCHEMA.states[:4], replace(SCHEMA.states[4], labels=(1, 8, 32))))
    rhs = "0 + I(grade - lag(grade))"
    observations = attach_history_features(rhs, schema=schema)
    doses = np.array([1, 8, 32])[observations.state[:6, 4].astype(int)]
    assert_close(
        build_design(rhs, schema, observations).build_matrix(observations)[:6, 0], np.diff(doses, prepend=doses[0])
    )


@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        ("lag(log(pain))", "outside it"),
        ("lag(lag(pain))", "outside it"),
        ("cumsum(pain > 0)", "outside it"),
        ("cumsum(dose == 8)", "no labels"),
        ("cumsum(care == 'x')", "no label 'x'"),
        ("cumcount(care == 'yes')", "write cumsum"),
        ("lag(age)", "neither"),
        ("lag(sex)", "neither"),
        ("lag(relief)", "reward column"),
        ("lag(pain, 0)", "from 1 to 100"),
        ("lag()", "Write lag"),
        ("cummean(pain, 2)", "Write cummean"),
        ("ewm(pain)", "half_life"),
        ("ewm(pain, 0)", "half_life"),
    ],
)
def test_invalid_history_term_raises_descriptive_error(rhs, message):
    with pytest.raises(FormulaError, match=message):
        find_history_terms(rhs, SCHEMA)


def test_evaluate_rule_rejects_history_functions():
    with pytest.raises(FormulaError, match="earlier rows"):
        evaluate_rule("lag(dose) < 8", SCHEMA, BATCH)
