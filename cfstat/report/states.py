"""Tables by state: the policies' action shares, and the effect of preprocessing."""

import numpy as np
import pandas as pd

from cfstat.core.random import create_rng
from cfstat.data.binning import (
    assign_equal_weight_bins,
    compute_binned_means,
    compute_quantiles,
    compute_standard_deviation,
    concatenate_tables,
    get_sampling_weights,
)
from cfstat.data.disclosure import pool_small_cells
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.diagnostics.policies import ActionDiagnostics
from cfstat.report.groups import find_reportable_levels
from cfstat.transitions import recursion
from cfstat.transitions.model import StructuralModel

_MAX_ROWS = 40_000
_MAX_DISCRETE_VALUES = 16
_MAX_CURVES = 60


def compute_action_curves(action_diagnostics: ActionDiagnostics) -> pd.DataFrame:
    """Return the share of logged decisions that each policy gives to each action, in bins of each state."""
    rows = action_diagnostics.rows
    schema = action_diagnostics.schema
    tables = []
    for state_index, name in enumerate(schema.state_names[:_MAX_CURVES]):
        values = rows.observations.state[action_diagnostics.index, state_index]
        known_index = np.flatnonzero(~np.isnan(values))
        if not len(known_index):
            continue
        values = values[known_index]
        person = rows.person[action_diagnostics.index[known_index]]
        weights = get_sampling_weights(rows, person)
        distinct, cell = np.unique(values, return_inverse=True)
        cell = cell if len(distinct) <= _MAX_DISCRETE_VALUES else assign_equal_weight_bins(values, 12, weights)
        centres = compute_binned_means(values, cell, person, rows)["estimate"]
        bin_weights = np.bincount(cell, weights)
        for policy, probabilities in action_diagnostics.probabilities.items():
            shares = np.array([np.bincount(cell, weights * row[known_index])[centres.index] for row in probabilities])
            shares = shares / bin_weights[centres.index]
            columns = {
                "action": pd.Series(schema.actions, dtype=object).repeat(len(centres)).to_numpy(),
                "value": np.tile(centres, len(shares)),
                "share": shares.ravel(),
            }
            tables.append(pd.DataFrame(columns).assign(state=name, policy=policy))
    return concatenate_tables(tables, ["state", "policy", "action", "value", "share"])


def compute_propensity_distributions(action_diagnostics: ActionDiagnostics) -> pd.DataFrame:
    """Return the histogram of the modelled probability of each logged action, by group."""
    rows = action_diagnostics.rows
    schema = action_diagnostics.schema
    index = action_diagnostics.index
    centres = np.arange(10) / 10 + 0.05
    tables = (
        _compute_histogram(centres, np.minimum(probabilities * 10, 9).astype(int), index, rows, schema).assign(
            action=action
        )
        for action, probabilities in zip(schema.actions, action_diagnostics.logged)
    )
    return concatenate_tables(tables, ["action", "group", "value", "share"])


class PreprocessingComparison:
    """The observed states and those rebuilt in the largest group's world, on a subsample if the table is large."""

    def __init__(self, all_rows: Trajectories, schema: Schema, models: tuple[StructuralModel, ...], seed: int) -> None:
        self._schema = schema
        reference = int(np.bincount(all_rows.level, all_rows.weights).argmax())
        self.reference = schema.world_labels[reference]
        self._rows = rows = all_rows.sample_people(_MAX_ROWS, create_rng(seed, "preprocessing"))
        rebuilt = models[0].state.clip_to_support(recursion.compute_counterfactual_states(models, rows)[reference])
        self._stages = {
            "before": rows.observations.state,
            "after": np.where(np.isnan(rows.observations.state), np.nan, rebuilt),
        }

    def compute_gaps(self) -> pd.DataFrame:
        """Return the range of the group means of each state, in SDs of the observed state, largest first."""
        rows = self._rows
        records = []
        for state_index, name in enumerate(self._schema.state_names):
            known_index = np.flatnonzero(~np.isnan(rows.observations.state[:, state_index]))
            person = rows.person[known_index]
            state_sd = (
                compute_standard_deviation(
                    rows.observations.state[known_index, state_index], get_sampling_weights(rows, person)
                )
                or 1.0
            )
            row: dict[str, object] = {"state": name}
            for stage, states in self._stages.items():
                means = compute_binned_means(
                    states[known_index, state_index], rows.observations.z[known_index], person, rows
                )["estimate"]
                row[f"gap_{stage}"] = np.ptp(means) / state_sd if len(means) else 0.0
            records.append(row)
        return pd.DataFrame(records).sort_values("gap_before", ascending=False, kind="stable", ignore_index=True)

    def compute_distributions(self) -> pd.DataFrame:
        """Return the share of each group's rows in bins of each state, on a rounded grid that omits the tails."""
        tables = []
        for state_index, name in enumerate(self._schema.state_names):
            known_index = np.flatnonzero(~np.isnan(self._rows.observations.state[:, state_index]))
            strata = self._rows.observations.z[known_index], self._rows.person[known_index]
            values = {
                stage: pool_small_cells(states[known_index, state_index], self._schema.states[state_index], *strata)
                for stage, states in self._stages.items()
            }
            distinct = np.unique(self._rows.observations.state[known_index, state_index])
            is_continuous = len(distinct) > _MAX_DISCRETE_VALUES
            weights = np.tile(get_sampling_weights(self._rows, self._rows.person[known_index]), len(values))
            centres = _create_grid(np.concatenate(list(values.values())), weights) if is_continuous else distinct
            table = pd.concat(
                _compute_histogram(
                    centres, _find_nearest_bins(stage_values, centres), known_index, self._rows, self._schema
                ).assign(stage=stage)
                for stage, stage_values in values.items()
            )
            # The position of an empty bin could disclose a rare value, the minimum or the maximum.
            filled = table.loc[table["share"] > 0, "value"]
            is_kept = (
                table["value"].between(filled.min(), filled.max()) if is_continuous else table["value"].isin(filled)
            )
            tables.append(table[is_kept].assign(state=name))
        return concatenate_tables(tables, ["state", "stage", "group", "value", "share"])


def _create_grid(values: Array, weights: Array) -> Array:
    """Return equally spaced, rounded bin centres that cover the central 99% of `values`."""
    low, high = compute_quantiles(values, [0.005, 0.995], weights)
    raw_width = (high - low or np.ptp(values)) / _MAX_DISCRETE_VALUES
    power = 10.0 ** np.floor(np.log10(raw_width))
    width = power * min((1, 2, 2.5, 4, 5, 10), key=lambda step: abs(np.log(step * power / raw_width)))
    width = np.ceil(width) if (values % 1 == 0).all() else width
    return np.arange(np.floor(low / width), np.ceil(high / width) + 1) * width


def _find_nearest_bins(values: Array, centres: Array) -> Array:
    """Return the index of the nearest of `centres` for each value, or `len(centres)` beyond the outer bins."""
    steps = np.diff(centres) if len(centres) > 1 else np.ones(1)
    edges = np.r_[centres[0] - steps[0] / 2, (centres[1:] + centres[:-1]) / 2, centres[-1] + steps[-1] / 2]
    return (np.searchsorted(edges, values, side="right") - 1) % (len(centres) + 1)


def _compute_histogram(
    centres: Array, bin_index: Array, index: Array, rows: Trajectories, schema: Schema
) -> pd.DataFrame:
    """Return each group's share in each bin, for the rows at `index`. A small cell has the share 0."""
    z = rows.observations.z[index]
    bin_count = len(centres) + 1
    levels = find_reportable_levels(rows)
    cell = z * bin_count + bin_index
    counts = np.zeros(len(schema.levels) * bin_count)
    weights = get_sampling_weights(rows, rows.person[index])
    shown_cells = compute_binned_means(np.zeros(len(cell)), cell, rows.person[index], rows).index
    counts[shown_cells] = np.bincount(cell, weights)[shown_cells]
    totals = np.bincount(z, weights, len(schema.levels))
    shares = counts.reshape(-1, bin_count)[:, :-1] / np.where(totals > 0, totals, 1)[:, None]
    return pd.DataFrame(
        {
            "group": [schema.world_labels[code] for code in levels for _ in centres],
            "value": np.tile(centres, len(levels)),
            "share": shares[levels].ravel(),
        }
    )
