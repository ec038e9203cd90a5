"""Goodness-of-fit check of the behaviour model, through which the logged decisions are audited."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
lazy from scipy.special import chdtrc

from cfstat import tuning
from cfstat.core.checks import Check, Deviation, grade_check
from cfstat.data.trajectories import MISSING_CODE, Array, Trajectories
from cfstat.diagnostics.policies import ActionDiagnostics
from cfstat.transitions.checks.statistics import ScoreTests, assign_quantile_bins

_LAST_REWARD = "the last reward"
# The tolerance applies to each step and period, so these strata are also tested one at a time.
_SINGLE_STRATUM_LOCATIONS = {"at each step": "at one step", "at each time": "at one time"}
_ADVICE = (
    "Its CF metric may be too low or too high. Give that pattern in behaviour=, or make a state of it. An earlier "
    "reward must be copied to a column in state=, and the cluster named in covariates=, before the model can read it."
)


def check_behaviour_model(diagnostics: ActionDiagnostics, policy_names: tuple[str, ...]) -> Check:
    """Test the behaviour model's residuals. A failure blocks only the policies in `policy_names`.

    The CF metric cannot detect a dependence that the model omits. Against the current columns, any nonzero residual
    mean is a deviation. The earlier history and the cluster may affect all groups equally without biasing the metric,
    so against those only a difference between the groups' residuals is a deviation.
    """
    rows = diagnostics.rows
    index = diagnostics.index
    deviations = []
    logged_actions = rows.observations.action[index]
    tests = ScoreTests(rows.observations.z[index], rows.person[index], rows.sampling_design)
    tested_actions = np.argsort(-np.bincount(logged_actions), kind="stable")
    tested_actions = tested_actions[: 1 if len(tested_actions) == 2 else tuning.BEHAVIOUR_TESTED_ACTIONS]
    probabilities = diagnostics.probabilities[policy_names[0]][tested_actions]
    residuals = (logged_actions == tested_actions[:, None]) - probabilities
    labels = [repr(diagnostics.schema.actions[code]) for code in tested_actions]
    columns = _get_current_columns(diagnostics)
    for location, bins in _iterate_binnings(columns):
        for label, action_residuals in zip(labels, residuals):
            deviations.append(Deviation(*tests.test_bin_means(action_residuals, bins), f"{label}, {location}"))
    for location, strata, unit in _iterate_strata(diagnostics, columns):
        contrast = _StratifiedContrast(rows, index, strata, unit)
        for label, action_residuals, fitted in zip(labels, residuals, probabilities):
            overall, worst = contrast.test_residuals(action_residuals, fitted)
            deviations.append(Deviation(*overall, f"{label}, {location}"))
            # The largest of many contrasts is mostly noise, so it is reported only if it is significant.
            if location in _SINGLE_STRATUM_LOCATIONS and worst[1] < tuning.CHECK_WARNING_LEVEL:
                deviations.append(Deviation(*worst, f"{label}, {_SINGLE_STRATUM_LOCATIONS[location]}"))
    message_template = "The model of the logged decisions is off by {:.2f} in one group's chance of an action"
    return replace(
        grade_check("logged behaviour", deviations, tuning.BEHAVIOUR_MAX_ERROR, message_template, _ADVICE),
        policies=policy_names,
    )


class _StratifiedContrast:
    """Compares each group's mean residual with that of the other groups, within strata of the decisions at `index`.

    `unit` gives each decision's independent unit. Contrasts are squared before they are summed over the strata, so
    those of opposite signs do not cancel.
    """

    def __init__(self, rows: Trajectories, index: Array, strata: Array, unit: Array) -> None:
        self._strata = pd.factorize(strata)[0]
        self._shape = int(self._strata.max()) + 1, int(rows.level.max()) + 1
        self._is_compared = np.bincount(rows.level) >= tuning.MIN_GROUP_SIZE
        self._weights = rows.sampling_design.weights[rows.person[index]]
        cell_count = self._shape[0] * self._shape[1]
        cell = self._strata * self._shape[1] + rows.observations.z[index]
        self._member, members = pd.factorize(unit * cell_count + cell)  # one unit's decisions in one cell
        self._cell = members % cell_count
        member_weights = np.bincount(self._member, self._weights)
        cell_weights = self._sum_by_cell(member_weights)
        self._stratum_weights = cell_weights.sum(axis=1) + 1e-300
        self._shares = cell_weights / self._stratum_weights[:, None]
        self._leverage = member_weights / self._stratum_weights[self._cell // self._shape[1]]

    def test_residuals(self, residuals: Array, probabilities: Array) -> tuple[tuple[float, float], tuple[float, float]]:
        """Return two contrasts, each as its size and its Bonferroni p-value.

        The first is the worst group's root mean square over the strata, less its sampling error. The second is the most
        significant contrast of one group in one stratum.
        The variance is the greater of the HC2 sandwich estimate and the binomial variance under `probabilities`.
        """
        means = np.bincount(self._strata, self._weights * residuals) / self._stratum_weights
        scores = np.bincount(self._member, self._weights * (residuals - means[self._strata]))
        sandwich = self._combine_variances(scores**2 / np.maximum(1 - self._leverage, 1e-9))
        binomial = self._combine_variances(
            np.bincount(self._member, self._weights**2 * probabilities * (1 - probabilities))
        )
        variances = np.maximum(sandwich, binomial) + 1e-12
        squares = self._sum_by_cell(scores) ** 2
        information = self._stratum_weights[:, None] * self._shares * (1 - self._shares)
        is_mixed = (information > 1e-9) & self._is_compared
        excess = (is_mixed * (squares - sandwich) / (information + 1e-12)).sum(axis=0)
        sizes = np.sqrt(np.maximum(excess, 0) / (information.sum(axis=0) + 1e-12))
        p_values = chdtrc(np.maximum(is_mixed.sum(axis=0), 1), (is_mixed * squares / variances).sum(axis=0))
        is_credible = p_values <= max(p_values.min(), 0.01 / len(p_values))
        contrast_count = max(len(p_values) - 1, 1)
        statistics = is_mixed * squares / variances
        cell = np.unravel_index(statistics.argmax(), statistics.shape)
        cell_size = np.sqrt(squares[cell]) / (information[cell] + 1e-12) * is_mixed[cell]
        return (
            (float(sizes[is_credible].max()), min(1.0, float(p_values.min()) * contrast_count)),
            (float(cell_size), min(1.0, float(chdtrc(1, statistics[cell])) * contrast_count * len(statistics))),
        )

    def _sum_by_cell(self, member_values: Array) -> Array:
        return np.bincount(self._cell, member_values, self._shape[0] * self._shape[1]).reshape(self._shape)

    def _combine_variances(self, member_variances: Array) -> Array:
        """Return the variance of each cell's sum of stratum-centred residuals, of shape (strata, levels)."""
        cell_variances = self._sum_by_cell(member_variances)
        return (1 - self._shares) ** 2 * cell_variances + self._shares**2 * (
            cell_variances.sum(axis=1, keepdims=True) - cell_variances
        )


def _get_current_columns(diagnostics: ActionDiagnostics) -> dict[str, Array]:
    """Return the states, covariates, last action and step of each decision, by display name."""
    rows = diagnostics.rows
    schema = diagnostics.schema
    index = diagnostics.index
    observations = rows.observations.take(index)
    columns = {
        repr(variable.name): column
        for variable, column in zip(
            (*schema.states, *schema.covariates), (*observations.state.T, *observations.covariates.T)
        )
    }
    if not schema.is_single_decision:
        last_action = np.where(rows.step[index] > 0, rows.observations.action[index - 1], MISSING_CODE)
        columns = {"the last action": 1.0 * last_action, "the step": 1.0 * rows.step[index]} | columns
    return columns


def _compute_history_columns(diagnostics: ActionDiagnostics) -> dict[str, Array]:
    """Return two lags and the earlier mean of the reward, the action and the states, for each decision; NaN if none."""
    rows = diagnostics.rows
    action = np.where(rows.has_action, rows.observations.action, np.nan)
    states = dict(
        zip(map(repr, diagnostics.schema.state_names[: tuning.BEHAVIOUR_PAIRED_COLUMNS]), rows.observations.state.T)
    )
    table = pd.DataFrame({"reward": rows.reward, "action": action} | states)
    lagged = table.groupby(rows.person).shift()
    summaries = {
        "the last": lagged,
        "the last but one": table.groupby(rows.person).shift(2),
        "the earlier mean of": lagged.fillna(0).groupby(rows.person).cumsum()
        / lagged.notna().groupby(rows.person).cumsum(),
    }
    return {
        f"{prefix} {name}": summary[name].to_numpy()[diagnostics.index]
        for prefix, summary in summaries.items()
        for name in table.columns[lagged.notna().any()]
    }


def _iterate_strata(diagnostics: ActionDiagnostics, columns: dict[str, Array]) -> Iterator[tuple[str, Array, Array]]:
    """Yield a description, each decision's stratum and each decision's independent unit, for each stratification."""
    rows = diagnostics.rows
    index = diagnostics.index
    person = rows.person[index]
    unit = rows.sampling_design.unit_index[person]
    if rows.sampling_design.is_clustered:
        yield "within clusters", unit, person
    for variable, column in zip(diagnostics.schema.covariates, rows.observations.covariates[index].T):
        if variable.is_nominal or len(np.unique(column)) <= tuning.MAX_DISCRETE_VALUES:
            yield f"at each value of {variable.name!r}", column, unit
    if diagnostics.schema.is_single_decision:
        return
    yield "at each step", rows.step[index], unit
    yield "at each time", _assign_bins(rows.observations.time[index], tuning.MAX_DISCRETE_VALUES), unit
    history = _compute_history_columns(diagnostics)
    for name, column in history.items():
        yield f"against {name}", _assign_bins(column, 6), unit
    if _LAST_REWARD in history:
        reward_bins = _assign_bins(history[_LAST_REWARD], 3)
        for name in list(columns)[: tuning.BEHAVIOUR_REWARD_PAIRS]:
            yield f"against {_LAST_REWARD} and {name}", 4 * reward_bins + _assign_bins(columns[name], 3), unit


def _iterate_binnings(columns: dict[str, Array]) -> Iterator[tuple[str, Array]]:
    """Yield a description and each decision's bin index, for each of `columns` and for pairs of them."""
    for name, column in columns.items():
        yield f"against {name}", _assign_bins(column, 6)
    tertiles = {name: _assign_bins(columns[name], 3) for name in list(columns)[: tuning.BEHAVIOUR_PAIRED_COLUMNS]}
    for first, second in combinations(tertiles, 2):
        yield f"against {first} and {second}", 4 * tertiles[first] + tertiles[second]


def _assign_bins(column: Array, bin_count: int) -> Array:
    """Return each value's bin index: one bin per distinct value if there are at most `bin_count`, else quantiles.

    Missing values get the index `bin_count`.
    """
    bins = np.full(len(column), bin_count)
    is_observed = ~np.isnan(column)
    codes, values = pd.factorize(column[is_observed], sort=True)
    bins[is_observed] = codes if len(values) <= bin_count else assign_quantile_bins(column[is_observed], bin_count)
    return bins
