"""Sensitivity of a policy's gain in value to unobserved causes of actions, dropout and missing rewards."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.errors import require_proportion
from cfstat.core.progress import show_progress
from cfstat.core.random import create_rng
from cfstat.data import Panel
from cfstat.data.trajectories import Array
from cfstat.diagnostics.bias_sources import (
    BIAS_SOURCES,
    CONFOUNDING,
    DROPOUT,
    MISSING_REWARDS,
    BiasAnalysis,
    BiasSensitivity,
)
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.policies import Policy
from cfstat.policies.adapters import ConstantActor, as_actor
from cfstat.policies.constants import Constant

_OVER_LOGGED = "gain over logged"
_OVER_CONSTANT = "gain over best constant"
_JOINT_SOURCE = "dropout and blank rewards"
_KEY_COLUMNS = ["policy", "comparison", "against", "threat", "estimate", "conf_low"]
COLUMNS = [
    *_KEY_COLUMNS,
    *("status", "strength", "strength_interval", "strength_one_way", "shift"),
    *("benchmark", "benchmark_r2_outcome", "benchmark_r2_selection", "benchmark_strength", "benchmark_bias"),
    *("unit_bias", "unit_bias_one_way", "sentence"),
]
_EVENT_DESCRIPTIONS = {
    CONFOUNDING: "the logged action",
    DROPOUT: "who misses the next visit",
    MISSING_REWARDS: "which rewards are blank",
    _JOINT_SOURCE: "who misses a visit or has a blank reward",
}
_RULED_OUT_MESSAGES = {
    CONFOUNDING: "The logged probabilities are known by design, so confounding of the action is ruled out.",
    DROPOUT: "No visit within the horizon was missed{sample_note}.",
    MISSING_REWARDS: "No reward within the horizon is blank{sample_note}.",
}


@show_progress("Assessing hidden bias")
def build_hidden_bias_table(
    panel: Panel,
    audited: Mapping[str, AuditedPolicy],
    logged: Policy,
    comparisons: pd.DataFrame,
    constant: Constant,
    gamma: float,
    horizon: int,
    seed: int,
) -> pd.DataFrame:
    """Return one row for each gain in `comparisons` and each source of bias; docs/hidden-bias.md defines the columns.

    `constant` holds the action codes of the best constant, and `logged` is the model of the logged behaviour.
    """
    rows = panel.rows.sample_people(tuning.HIDDEN_BIAS_ROWS, create_rng(seed, "hidden bias"))
    schema = panel.schema
    behaviour = as_actor(logged, schema, seed)
    analysis = BiasAnalysis(rows, schema, behaviour, gamma, horizon, seed)
    sources = [name for name in analysis.applicable_sources if name != CONFOUNDING or panel.propensity is None]
    gains = comparisons[comparisons["comparison"].isin([_OVER_LOGGED, _OVER_CONSTANT])]
    comparators = {
        _OVER_LOGGED: analysis.build_profile(behaviour, is_logged=True),
        _OVER_CONSTANT: analysis.build_profile(ConstantActor(schema, constant)),
    }
    records = []
    for name, policy_gains in gains.groupby("policy", sort=False):
        is_logged = audited[name].behaviour is not None
        profile = comparators[_OVER_LOGGED] if is_logged else analysis.build_profile(audited[name].actor)
        benchmarks = {source: analysis.compute_benchmarks(source, profile) for source in sources}
        for gain in policy_gains.to_dict("records"):
            comparator = comparators[gain["comparison"]]
            # identical policies have a gain of exactly 0
            if np.array_equal(profile.probabilities, comparator.probabilities):
                gain |= {"estimate": 0.0, "conf_low": 0.0}
            sensitivities = {source: analysis.compute_sensitivity(source, profile, comparator) for source in sources}
            for source in BIAS_SOURCES:
                row = gain | {"threat": source}
                if source in sources:
                    records.append(_assess_source(row, sensitivities[source], benchmarks[source], schema.state_names))
                else:
                    records.append(row | {"status": "ruled out", "unit_bias": 0.0, "unit_bias_one_way": 0.0})
            if DROPOUT in sources and MISSING_REWARDS in sources:  # one cause can drive both events
                joint_sensitivity = BiasSensitivity(*np.add(sensitivities[DROPOUT], sensitivities[MISSING_REWARDS]))
                joint_benchmarks = np.maximum(benchmarks[DROPOUT], benchmarks[MISSING_REWARDS])
                records.append(
                    _assess_source(
                        gain | {"threat": _JOINT_SOURCE}, joint_sensitivity, joint_benchmarks, schema.state_names
                    )
                )
    sample_note = "" if rows is panel.rows else f", among {rows.people:,} people drawn at random"
    return pd.DataFrame([row | {"sentence": _format_sentence(row, sample_note)} for row in records], columns=COLUMNS)


@show_progress("Assessing hidden bias")
def bias_at(table: pd.DataFrame, r2_outcome: float, r2_selection: float | None = None) -> pd.DataFrame:
    """The bias of each gain in a table of hidden bias, under an unrecorded cause of a stated strength.

    Parameters
    ----------
    table : DataFrame
        `Audit.hidden_bias`, or some of its rows.
    r2_outcome : float
        The share that the cause explains of the outcome's variance, beyond the recorded past and the action.
    r2_selection : float, optional
        The same for the action, for missing a visit, or for a blank. By default it is `r2_outcome`.

    Returns
    -------
    DataFrame
        `bias` is for a cause that favours the policy wherever it can, and `adjusted` and `adjusted_low` are the gain
        and the lower end of its interval less that. `bias_one_way` is for a cause that pushes everyone the same way.
    """
    r2_selection = r2_outcome if r2_selection is None else r2_selection
    require_proportion("r2_outcome", r2_outcome, zero=True, one=True)
    require_proportion("r2_selection", r2_selection, zero=True)
    factor = _compute_bias_factor(r2_outcome, r2_selection)
    bias = factor * table["unit_bias"]
    return table[_KEY_COLUMNS].assign(
        bias=bias,
        bias_one_way=factor * table["unit_bias_one_way"],
        adjusted=table["estimate"] - bias,
        adjusted_low=table["conf_low"] - bias,
    )


def _compute_bias_factor(r2_outcome: Any, r2_selection: Any) -> Any:
    """Return the omitted-variable bias per unit of `unit_bias` for a cause with these partial R^2."""
    return np.sqrt(r2_outcome * r2_selection / (1 - r2_selection))


def _compute_robustness_value(bias: float, unit_bias: float) -> float:
    """Return Cinelli and Hazlett's robustness value: the r at which `bias` = `unit_bias` * sqrt(r * r / (1 - r))."""
    return float(2 / (1 + np.hypot(1, 2 * unit_bias / bias))) if bias > 0 else 0.0


def _bound_bias_factor(r2_outcome: float, r2_selection: float) -> float:
    """Return the largest bias factor of an unobserved cause that is as strong as a state with these partial R^2.

    This is the bound of Cinelli and Hazlett (2020) with k_D = k_Y = 1, as in sensemakr's `ovb_partial_r2_bound`. The
    raw partial R^2 understate that cause, since conditioning on the action correlates it with the state. From
    `r2_selection` = 0.5 the cause can determine the event, and the factor is infinite.
    """
    if r2_outcome == 0:
        return 0.0
    if r2_selection >= 0.5:
        return np.inf
    selection_bound = r2_selection / (1 - r2_selection)
    # `selection_bound` is also the partial correlation of the cause with the state, given the event.
    inflation = (1 + selection_bound) / (1 - selection_bound)
    outcome_bound = inflation * r2_outcome / max(1 - r2_outcome, inflation * r2_outcome)  # at most 1
    return float(_compute_bias_factor(outcome_bound, selection_bound))


def _assess_source(
    row: dict[str, Any], sensitivity: BiasSensitivity, benchmarks: Array, state_names: tuple[str, ...]
) -> dict[str, Any]:
    """Return `row` with its sensitivity columns. `benchmarks` has shape (2, states): outcome and selection R^2."""
    gain = max(row["estimate"], 0.0)
    factors = [_bound_bias_factor(*partial_r2) for partial_r2 in benchmarks.T]
    best_index = int(np.argmax(factors))
    return row | {
        "status": "no gain" if not gain else "gain" if row["conf_low"] > 0 else "unsure gain",
        "strength": _compute_robustness_value(gain, sensitivity.worst_case),
        "strength_interval": _compute_robustness_value(row["conf_low"], sensitivity.worst_case),
        "strength_one_way": _compute_robustness_value(gain, sensitivity.one_directional),
        "shift": gain / sensitivity.per_shift if sensitivity.per_shift else np.inf if gain else 0.0,
        "benchmark": state_names[best_index] if factors[best_index] else None,
        "benchmark_r2_outcome": benchmarks[0, best_index],
        "benchmark_r2_selection": benchmarks[1, best_index],
        "benchmark_strength": _compute_robustness_value(factors[best_index], 1.0),
        "benchmark_bias": factors[best_index] * sensitivity.worst_case if sensitivity.worst_case else 0.0,
        "unit_bias": sensitivity.worst_case,
        "unit_bias_one_way": sensitivity.one_directional,
    }


def _format_percent(share: float) -> str:
    return "under 0.1%" if share < 0.001 else f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def _format_sentence(row: dict[str, Any], sample_note: str) -> str:
    """Return the `sentence` column of `row`. `sample_note` describes the subsample, if one was drawn."""
    if row["status"] == "ruled out":
        return _RULED_OUT_MESSAGES[row["threat"]].format(sample_note=sample_note)
    if row["status"] == "no gain":
        return "There is no gain to erase."
    text = (
        f"To erase the gain, something unrecorded would have to explain {_format_percent(row['strength'])} of what the "
        f"record leaves unexplained, both in {_EVENT_DESCRIPTIONS[row['threat']]} and in the outcome"
    )
    if row["status"] == "gain":
        text += f"; {_format_percent(row['strength_interval'])} would leave it in doubt."
    else:
        text += "; but chance alone could explain the gain."
    if row["threat"] != CONFOUNDING and np.isfinite(row["shift"]):
        text += f" The unseen outcomes would be {row['shift']:,.2f} SD from what the record predicts."
    if row["benchmark"] is None:
        return f"{text} No recorded state bears on both, so none gives a benchmark."
    if row["benchmark_bias"] >= row["estimate"]:
        effect = "could erase the gain"
    else:
        effect = f"could take away {_format_percent(row['benchmark_bias'] / row['estimate'])} of the gain"
    return f"{text} A cause as strong as {row['benchmark']!r}, the strongest recorded state, {effect}."
