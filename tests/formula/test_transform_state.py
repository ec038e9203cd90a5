"""Test a design's fitted constants under row weights, and the extrapolation margin of each factor."""

from dataclasses import replace

import numpy as np
import pytest

from cfstat.formula import build_design
from cfstat.io.serialization.migrations.common import infer_margin
from tests.formula_batches import BATCH, SCHEMA, assert_close, build_matrix, replace_states

FITTED_TERMS = "ns(pain, 4) + bend(dose, 3) + normal(sleep) + normal(dose) + scale(age) + poly(pain, week, degree=3)"
EXTRAPOLATION_BATCH = replace_states(pain=[-1e9, -15, -5, 0, 5, 15, 1e9])


@pytest.mark.parametrize("weight_scale", [1, 1000, 0.0137])
def test_integer_weights_equal_repeated_rows(weight_scale):
    counts = np.random.default_rng(0).integers(0, 6, 300)
    repeated = BATCH.take(np.repeat(np.arange(300), counts))
    assert_close(
        build_design(FITTED_TERMS, SCHEMA, BATCH, weights=weight_scale * counts).build_matrix(BATCH),
        build_matrix(FITTED_TERMS, repeated, BATCH),
    )


def test_design_is_invariant_to_weight_scale():
    assert (
        build_design(FITTED_TERMS, SCHEMA, BATCH, weights=np.full(300, 0.3)).build_matrix(BATCH)
        == build_matrix(FITTED_TERMS)
    ).all()
    weights = np.random.default_rng(0).lognormal(0, 3, 300)
    assert_close(
        *(
            build_design(FITTED_TERMS, SCHEMA, BATCH, weights=row_weights).build_matrix(BATCH)
            for row_weights in (weights, 1000 * weights)
        ),
        1e-8,
    )


AFFINE_TERMS = ["center(pain)", "scale(pain)", "I(2 * pain)", "I(1 - pain / 3)", "I(-pain)", "as.numeric(pain)"]


@pytest.mark.parametrize(
    ("rhs", "term"),
    [("# * sex", term) for term in (*AFFINE_TERMS, "poly(pain, 1)", "ns(pain, 1)")]
    + [("ns(#, 3)", x) for x in AFFINE_TERMS],
)
def test_equivalent_formulas_extrapolate_identically(rhs, term):
    reference_design, transformed_design = (build_design(rhs.replace("#", x), SCHEMA, BATCH) for x in ("pain", term))
    y = np.sin(BATCH.state[:, 0])
    assert_close(
        *(
            design.build_matrix(EXTRAPOLATION_BATCH) @ np.linalg.lstsq(design.build_matrix(BATCH), y, rcond=None)[0]
            for design in (reference_design, transformed_design)
        )
    )
    assert reference_design.is_curved == transformed_design.is_curved


def test_nonlinearity_flags_follow_the_expression():
    for rhs in ("I(pain * sleep)", "pain:sleep", "I(1 / sleep)", "normal(pain)", "poly(pain, 2)", "I(pain > 0)"):
        assert build_design(rhs, SCHEMA, BATCH).is_curved
    for rhs in ("1", "C(ward)", "I(pain + sleep)", "pain:as.numeric(care)", "I(pain * (sex == 'F'))"):
        assert not build_design(rhs, SCHEMA, BATCH).is_curved
    assert build_design("pain + I(bend(pain, 3))", SCHEMA, BATCH).is_penalised.tolist() == [False, False, True, True]


def test_format_1_margins_are_inferred_and_applied():
    for text in ("pain", "`a (b)`", "ns(df=3, (pain))", "bend(normal(pain), 4)"):
        assert infer_margin(text) == 3
    for text in ("I(pain)", "center(pain)", "ns(scale(pain), 3)", "poly(pain, 1)"):
        assert infer_margin(text) == 0.25
    design = build_design("0 + I(pain)", SCHEMA, replace_states(pain=[1, 5]))
    tight_margin_design = replace(design, factors=(replace(design.factors[0], margin=0.25),))
    assert_close(tight_margin_design.build_matrix(EXTRAPOLATION_BATCH)[[0, -1], 0], [0, 6])
