"""The adjustment covariates of a drift test, which keep a change of actions from counting as drift."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from cfstat.data.history_features import HistoryFeatures
from cfstat.data.schema import Schema, Variable
from cfstat.data.trajectories import Array, Trajectories
from cfstat.formula import find_history_terms, quote_name

# Saved coefficients belong to these columns, so a change in them is a change of the saved format.
MAX_COLUMNS = 80  # excluding intercepts; bounds run time and file size by dropping the last terms
KNOTS = (-1.0, 0.0, 1.0)  # in standard deviations, so that no observed value is stored


@dataclass(frozen=True, eq=False)
class CovariateAdjustment:
    """The `centre` and `scale` that standardise the states, the covariates and the history features, in that order."""

    history_features: HistoryFeatures
    centre: Array
    scale: Array

    @classmethod
    def from_trajectories(cls, rows: Trajectories, schema: Schema) -> CovariateAdjustment:
        """Estimate the weighted means and standard deviations of the inputs in the training `rows`."""
        memory = HistoryFeatures()
        if rows.lengths.max() > 1:
            names = map(quote_name, (schema.action, *schema.state_names[:MAX_COLUMNS]))
            memory = HistoryFeatures.from_terms(
                feature for name in names for feature in find_history_terms(f"lag({name}) + cummean({name})", schema)
            )
        inputs = np.vstack(_collect_inputs(memory, rows, schema))
        weights = ~np.isnan(inputs) * rows.sampling_design.weights[rows.person]
        inputs = np.nan_to_num(inputs)
        total_weight = np.maximum(weights.sum(axis=1), 1e-300)
        centre = (weights * inputs).sum(axis=1) / total_weight
        scale = np.sqrt((weights * (inputs - centre[:, None]) ** 2).sum(axis=1) / total_weight)
        return cls(memory, centre, np.where(scale > 1e-12 * np.abs(centre), scale, np.inf))

    def build_design_matrix(self, rows: Trajectories, schema: Schema) -> tuple[Array, Array]:
        """Return the (rows, columns) design matrix, and a mask of its flexible (hinge and history) columns."""
        parts = _collect_inputs(self.history_features, rows, schema)
        standardised = np.nan_to_num((np.vstack(parts) - self.centre[:, None]) / self.scale[:, None])
        states, covariates, history = np.split(standardised, np.cumsum([len(part) for part in parts[:2]]))
        action_indicators = 1.0 * (rows.observations.action == np.arange(len(schema.actions))[:, None])

        def generate_terms() -> Iterator[tuple[Array, bool]]:
            yield from ((column, False) for column in (*states, *covariates))
            yield from ((action * state, False) for state in states for action in action_indicators[1:])
            yield from ((column, True) for column in (1.0 * (rows.step == 0), 1 / (1 + rows.step), *history))
            hinges = (np.abs(state - knot) for state in states for knot in KNOTS)
            yield from ((action * hinge, True) for hinge in hinges for action in action_indicators)
            yield from ((action * column, True) for column in covariates for action in action_indicators[1:])

        columns, is_flexible = zip(*islice(generate_terms(), MAX_COLUMNS))
        return np.vstack([action_indicators, *columns]).T, np.array(
            [False] * len(action_indicators) + list(is_flexible)
        )


def expand_indicators(variable: Variable, values: Array) -> list[tuple[str, Array]]:
    """Return (label, column) pairs: an indicator for each label of a nominal `variable`, or else `values` itself."""
    if not variable.is_nominal:
        return [("", values)]
    return [(str(label), (values == code) + 0 * values) for code, label in enumerate(variable.labels or ())]


def _collect_inputs(memory: HistoryFeatures, rows: Trajectories, schema: Schema) -> list[Array]:
    """Return the states, the covariates and the history features, each of shape (columns, rows)."""
    pairs = zip(schema.states, rows.observations.state.T), zip(schema.covariates, rows.observations.covariates.T)
    parts = [[column for pair in role_pairs for _, column in expand_indicators(*pair)] for role_pairs in pairs]
    history = np.asarray(memory.attach_to_trajectories(rows).observations.history_values).T if memory else np.empty(0)
    return [np.reshape(part, (-1, len(rows))) for part in (*parts, history)]
