"""Tables of a transition model: its choices and its coefficients."""

import pandas as pd

from cfstat.core.results import TIDY_COLUMNS
from cfstat.data.binning import concatenate_tables
from cfstat.data.schema import Schema
from cfstat.formula import format_formula
from cfstat.transitions.checks.standardised import ModelResiduals
from cfstat.transitions.coefficients import estimate_coefficients as coefficients_of
from cfstat.transitions.specification import ModelSpecification


def build_specification_table(specification: ModelSpecification, schema: Schema) -> pd.DataFrame:
    """Return the formula and noise model of each response in `specification`."""
    initial_rows = [
        (f"first {response.name}", f"~ {response.formula}", response)
        for response in specification.initial
        if not schema.is_single_decision
    ]
    transition_rows = [
        (response.name, format_formula(response.name, response.formula, schema), response)
        for response in specification.reported
    ]
    rows = [(name, formula, response.describe_model()) for name, formula, response in (*transition_rows, *initial_rows)]
    return pd.DataFrame(rows, columns=["response", "formula", "noise"])


def build_coefficient_table(scores: ModelResiduals, level: float) -> pd.DataFrame:
    """Return the coefficients of the model behind `scores`, on the scored rows, with intervals at `level`."""
    tables = (coefficients_of(scored.specification, scored.problem, scores.seed) for scored in scores.reported)
    return concatenate_tables((table.tidy(level) for table in tables), ["response", *TIDY_COLUMNS])
