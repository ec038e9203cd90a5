"""Sensitivity of the CF metric to the choice of evaluation model, and to errors in the effect of z."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.core.parallel import Executor, map_tasks
from cfstat.core.progress import show_progress
from cfstat.core.random import create_rng
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Trajectories
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.evaluation_model import EVALUATION_CONFIG, EvaluationModel
from cfstat.estimation.fairness.on_data import estimate_published_metrics
from cfstat.estimation.fairness.result import Fairness
from cfstat.estimation.fairness.simulation import Replicate, get_batch_size, simulate_decisions
from cfstat.formula import format_group_term, quote_name
from cfstat.transitions.metric import compute_pair_distances
from cfstat.transitions.specification import SelectionConfig


@show_progress("Comparing evaluation models")
def compare_evaluation_models(
    evaluation_model: EvaluationModel,
    audited: Mapping[str, AuditedPolicy],
    fairness: Mapping[str, Fairness],
    level: float,
    executor: Executor,
) -> pd.DataFrame:
    """Return each policy's CF metric under `evaluation_model` and under simpler and richer models.

    The alternative models use only `tuning.SENSITIVITY_REPLICATES` bootstrap replicates.
    """
    records = [{"judge": "chosen", "policy": name, **metric.numbers()} for name, metric in fairness.items()]
    rows = evaluation_model.rows.sample_people(
        tuning.SENSITIVITY_FIT_ROWS, create_rng(evaluation_model.seed, "other judges")
    )
    # Refits of the behaviour model need weights for all people, so on a subsample that model is held fixed.
    policies = [
        policy if rows is evaluation_model.rows else replace(policy, behaviour=None) for policy in audited.values()
    ]
    configs = _build_alternative_configs(evaluation_model)
    estimate_intervals = partial(
        _estimate_under_config, rows, evaluation_model.schema, evaluation_model.seed, policies, level
    )
    for label, intervals in zip(configs, map_tasks(estimate_intervals, list(configs.values()), executor)):
        records += [{"judge": label, "policy": name, **interval} for name, interval in zip(audited, intervals)]
    return pd.DataFrame(records)


def _estimate_under_config(
    rows: Trajectories, schema: Schema, seed: int, policies: list[AuditedPolicy], level: float, config: SelectionConfig
) -> list[dict[str, float]]:
    """Return each policy's CF metric and interval under the model of `config`, or [] if it cannot be fitted."""
    try:
        evaluation_model = EvaluationModel(rows, schema, [], seed, rewards=False, config=config)
    except DataError:  # too many columns for these data
        return []
    results = estimate_published_metrics(
        evaluation_model, policies, tuning.SENSITIVITY_REPLICATES, level, max_rows=tuning.SENSITIVITY_REFIT_ROWS
    )
    return [metric.numbers() for metric in results]


def _build_alternative_configs(evaluation_model: EvaluationModel) -> dict[str, SelectionConfig]:
    """Return the alternative evaluation models' configurations, by label.

    They vary the transition formulas, or the initial-state formulas if there is one decision per person.
    """
    schema = evaluation_model.schema
    responses = evaluation_model.specification.counterfactual_responses
    action = quote_name(schema.action)
    group = format_group_term(schema)
    distinct_counts = evaluation_model.problems.steps.distinct_counts
    selected_formulas = {response.name: response.formula for response in responses}
    linear_formulas = {}
    spline_formulas = {}

    # As in model selection, a spline gets the full interaction of action and z only if there are enough rows per
    # column.
    cell_count = len(schema.actions) * len(schema.levels)
    decision_count = len(evaluation_model.rows.decision_rows)
    has_enough_rows = decision_count >= tuning.ROWS_PER_COLUMN * (tuning.SENSITIVITY_SPLINE_DF + 1) * cell_count
    interaction = f"{action} * {group}" if has_enough_rows else f"({action} + {group})"

    def format_spline_term(state_index: int, term: str) -> str:
        return (
            f"ns({term}, {tuning.SENSITIVITY_SPLINE_DF})"
            if distinct_counts[state_index] > 6 and schema.states[state_index].labels is None
            else term
        )

    for state_index, name in enumerate(schema.state_names):
        parents = {
            parent_index: quote_name(schema.state_names[parent_index])
            for parent_index in schema.get_parent_indices(name)
        }
        if schema.is_single_decision:
            predictors = [*parents.values(), *(quote_name(variable.name) for variable in schema.covariates)]
            linear_formulas[name] = f"({' + '.join(predictors)}) * {group}" if predictors else group
            spline_terms = [
                f"{format_spline_term(parent_index, term)} * {group}" for parent_index, term in parents.items()
            ]
        else:
            predictors = [quote_name(variable.name) for variable in (*schema.states, *schema.covariates)]
            predictors += [f"lead({term})" for term in (*parents.values(), *map(quote_name, schema.context))]
            linear_formulas[name] = (
                f"({' + '.join([*predictors, action])}) * {group} + ({' + '.join(predictors)}) * {action}"
            )
            spline_terms = [f"{format_spline_term(state_index, quote_name(name))} * {interaction}"]
        spline_formulas[name] = " + ".join([f"({selected_formulas[name]})", *spline_terms])

    # The evaluation model's initial-state formulas and additive noise are reused, not selected again.
    is_additive = all(
        response.noise == "additive" and not response.rules
        for response in (*evaluation_model.specification.initial, *responses)
    )
    initial = {response.name: response.formula for response in evaluation_model.specification.initial}
    base_config = replace(EVALUATION_CONFIG, initial=initial, noise="additive" if is_additive else "auto")

    def build_config(formulas: dict[str, str]) -> SelectionConfig:
        return (
            replace(base_config, initial=formulas)
            if schema.is_single_decision
            else replace(base_config, formulas=formulas)
        )

    noise = "quantile" if all(response.noise == "additive" for response in responses) else "additive"
    configs = {"straight lines": build_config(linear_formulas), "richer splines": build_config(spline_formulas)}
    if noise == "quantile" or all(variable.labels is None for variable in schema.states):
        configs[f"{noise} noise"] = replace(build_config(selected_formulas), noise=noise)
    return configs


@show_progress("Perturbing the effect of z")
def compute_error_curve(
    evaluation_model: EvaluationModel, audited: Mapping[str, AuditedPolicy], fairness: Mapping[str, Fairness]
) -> pd.DataFrame:
    """Return the range of each policy's CF metric when one level's effect on the states is shifted at each step.

    The shifts are `tuning.EFFECT_ERRORS`, with both signs, in one state or in all. The level is the smaller one of the
    policy's worst pair. The metric is the greater of the published and the cumulative one.
    """
    schema = evaluation_model.schema
    model = evaluation_model.model
    level_sizes = np.bincount(evaluation_model.rows.level)
    state_count = len(schema.states)
    level_count = len(schema.levels)
    directions = [np.ones(state_count), *(np.eye(state_count) if 1 < state_count <= 3 else [])]
    perturbed_levels = {
        name: min(map(schema.world_labels.index, result.pair), key=level_sizes.__getitem__)
        for name, result in fairness.items()
    }
    dependent_policies = [name for name, result in audited.items() if not result.is_input_independent]
    metrics = {name: np.zeros((len(tuning.EFFECT_ERRORS), len(directions), 2)) for name in audited}
    rows = evaluation_model.rows.sample_people(tuning.EFFECT_ERROR_ROWS, create_rng(evaluation_model.seed, "errors"))
    # An error of size 0 has no direction.
    cases = [case for case in np.ndindex(len(tuning.EFFECT_ERRORS), len(directions), 2) if case[0] or not any(case)]

    def build_replicate(level_code: int, error_index: int, direction_index: int, sign_index: int) -> Replicate:
        shifts = np.outer(
            np.arange(level_count) == level_code,
            (2 * sign_index - 1) * tuning.EFFECT_ERRORS[error_index] * directions[direction_index],
        )
        initial, state = (replace(stage, shifts=shifts) for stage in (model.initial, model.state))
        shifted = replace(model, initial=initial, state=state)
        return Replicate(shifted, rows, None, create_rng(evaluation_model.seed, "errors"))

    for code in sorted({perturbed_levels[name] for name in dependent_policies}):
        names = [name for name in dependent_policies if perturbed_levels[name] == code]
        policies = [replace(audited[name], behaviour=None) for name in names]
        for batch in batched(
            cases, get_batch_size(evaluation_model.rows, schema, tuning.EFFECT_ERROR_ROWS, len(names)), strict=False
        ):
            simulated = simulate_decisions([build_replicate(code, *case) for case in batch], policies)
            for name, probabilities in zip(names, simulated):
                row_distances = np.concatenate([compute_pair_distances(values) for values in probabilities])
                row_distances = row_distances.reshape(len(row_distances), len(batch), -1)[:, :, rows.decision_points]
                shares = np.average(
                    row_distances, axis=2, weights=rows.sampling_design.weights[rows.person[rows.decision_points]]
                )
                metrics[name][tuple(np.transpose(batch))] = shares.max(axis=0)
    tables = []
    for name, estimates in metrics.items():
        # The small sample estimates only the change in the metric; the baseline is the full-sample plug-in estimate.
        estimates[0] = estimates[0, 0, 0]
        estimates = np.clip(estimates - estimates[0] + _get_plug_in(fairness[name]), 0, 1)
        minimum = np.minimum.accumulate(estimates.min((1, 2)))
        maximum = np.maximum.accumulate(estimates.max((1, 2)))
        tables.append(
            pd.DataFrame({"policy": name, "error": tuning.EFFECT_ERRORS, "least": minimum, "greatest": maximum})
        )
    return pd.concat(tables, ignore_index=True)


def find_tipping_points(
    curve: pd.DataFrame, fairness: Mapping[str, Fairness], verdicts: Mapping[str, str], tolerance: float
) -> pd.DataFrame:
    """Return, by policy, the smallest error in `curve` at which the verdict's confidence limit crosses `tolerance`."""
    records = []
    for name, metric in fairness.items():
        policy_curve = curve[curve["policy"] == name]
        verdict = verdicts[name]
        conf_low = max(metric.conf_low, metric.cumulative.conf_low)
        conf_high = max(metric.conf_high, metric.cumulative.conf_high)
        excess = policy_curve["greatest"].to_numpy() - _get_plug_in(metric) + conf_high - tolerance
        if verdict == "unfair":
            excess = tolerance - (policy_curve["least"].to_numpy() - _get_plug_in(metric) + conf_low)
        crossing_indices = np.flatnonzero(excess > 0)
        if verdict == "unfair" and conf_low <= tolerance:
            error = np.nan
            message = "This analysis does not cover unfairness in action rates or at one step."
        elif verdict == "inconclusive":
            error = 0.0
            message = "It is inconclusive as it is, so there is nothing to overturn."
        elif not len(crossing_indices):
            error = np.inf
            message = (
                f"No error in the effect of z that was tried, up to {tuning.EFFECT_ERRORS[-1]:g} SD of the noise, "
                f"overturns it."
            )
        else:
            bracket = slice(max(int(crossing_indices[0]) - 1, 0), int(crossing_indices[0]) + 1)
            error = float(np.interp(0, excess[bracket], tuning.EFFECT_ERRORS[bracket]))
            message = f'An error in the effect of z of {error:.2g} SD of the noise in each row would undo "{verdict}".'
        records.append({"policy": name, "error": error, "message": message})
    return pd.DataFrame(records)


def _get_plug_in(fairness: Fairness) -> float:
    return max(fairness.plug_in, fairness.cumulative.plug_in)
