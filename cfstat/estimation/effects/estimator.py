"""The best linear projection of each action's effect: select the decisions, then regress their pseudo-effects."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.errors import DataError, format_list
from cfstat.core.random import create_rng
from cfstat.core.results import TIDY_COLUMNS
from cfstat.data.disclosure import format_count
from cfstat.data.history_features import HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.effects.projection import (
    EffectSample,
    Projection,
    compute_modification_test,
    compute_slope_scores,
    project_effects,
)
from cfstat.estimation.effects.pseudo_outcomes import compute_pseudo_outcomes
from cfstat.estimation.effects.result import Effects
from cfstat.estimation.intervals import compute_symmetric_interval
from cfstat.estimation.value.constants import list_logged_actions
from cfstat.estimation.value.nuisance import NuisanceModels
from cfstat.formula import build_design, find_history_terms, mark_complete_rows
from cfstat.learners.linear import FactoredRegression
from cfstat.policies.allowed_actions import compute_allowed_actions


@dataclass(frozen=True)
class EffectsConfig:
    """`reference` is an action's code. A table with more than `max_rows` rows is projected on a sample of people."""

    formula: str
    reference: int
    gamma: float
    horizon: int
    level: float
    seed: int
    max_rows: float = np.inf


def resolve_reference_action(rows: Trajectories, schema: Schema, reference: Any = None) -> int:
    """Return the code of the logged action `reference`, matched as text; by default the first that is unrestricted."""
    codes = sorted(list_logged_actions(rows))
    if reference is None:
        return min(codes, key=lambda code: code in schema.restricted_actions)
    for code in codes:
        if np.isscalar(reference) and (
            schema.actions[code] == reference or str(schema.actions[code]) == str(reference)
        ):
            return code
    labels = format_list((schema.actions[code] for code in codes), 10)
    raise DataError(f"reference={reference!r} is not one of the logged actions {labels}.")


def estimate_projected_effects(models: NuisanceModels, config: EffectsConfig) -> Effects:
    """Return the effects on the table of `models`, which must be fitted for the gamma and horizon of `config`."""
    rows = models.rows
    schema = models.schema
    history_features = HistoryFeatures.from_terms(find_history_terms(config.formula, schema))
    observations = history_features.attach_to_trajectories(rows).observations
    people, sampled = rows.sampling_design.sample_people(config.max_rows, create_rng(config.seed, "effects"))
    weights = np.bincount(people, sampled.sampling_design.weights, rows.people)[rows.person]
    propensities = models.compute_propensities()
    is_complete = mark_complete_rows(config.formula, schema, observations)
    indices, notes = _select_decisions(models, propensities, weights > 0, is_complete, config)
    pooled_index = np.unique(np.concatenate(list(indices.values())))
    if not len(pooled_index):
        raise DataError(" ".join(["No decision allows a comparison of an action with the reference.", *notes]))
    design = build_design(
        config.formula, schema, observations.take(pooled_index), with_action=False, weights=weights[pooled_index]
    )
    pseudo_outcomes = compute_pseudo_outcomes(models, propensities, config.gamma, config.horizon)

    coefficients = {}
    averages = {}
    scores = [np.empty((0, rows.sampling_design.unit_count))]
    for code, index in indices.items():
        frame = observations.take(index)
        is_rewarded = models.reward_weights[index] > 0
        sample = EffectSample(
            pseudo_outcomes[code, index] - pseudo_outcomes[config.reference, index],
            weights[index],
            rows.person[index],
            rows.sampling_design.unit_index[rows.person[index]],
            (is_rewarded & (frame.action == code), is_rewarded & (frame.action == config.reference)),
        )
        averages[code] = project_effects(sample, np.ones((len(index), 1)), np.ones(1, dtype=bool))
        matrix = design.build_matrix(frame)
        is_estimable = np.zeros(len(design.names), dtype=bool)
        if np.isfinite(averages[code].estimate[0]):
            is_estimable[FactoredRegression(design, frame, sample.weights, smoothing=0).estimable_columns] = True
            scores.append(compute_slope_scores(sample, matrix[:, is_estimable], rows.sampling_design.unit_count))
        coefficients[code] = project_effects(sample, matrix, is_estimable)
    if len(people) < rows.people:
        notes.append(f"The projection uses a random {len(people):,} of the people.")
    return Effects(
        f"~ {design.formula}",
        schema.actions[config.reference],
        _tabulate_projections(averages, ("Intercept",), schema, config.level).drop(columns="term"),
        compute_modification_test(np.vstack(scores)),
        config.level,
        _describe_method(rows, schema, config),
        tuple(notes),
        _tabulate_projections(coefficients, design.names, schema, config.level),
    )


def _select_decisions(
    models: NuisanceModels, propensities: Array, is_sampled: Array, is_complete: Array, config: EffectsConfig
) -> tuple[dict[int, Array], list[str]]:
    """Return the rows at which each action is compared with the reference, by code, and notes on the exclusions."""
    rows = models.rows
    notes = []
    is_decision = is_sampled & rows.has_action & rows.has_known_state
    if config.gamma:
        is_decision &= rows.step < config.horizon
    if models.schema.has_fixed_arms:
        is_decision &= rows.step == 0
        notes.append("Nobody changes action, so each person's only decision is their first.")
        if not config.gamma:
            notes.append("With gamma=0 the effect is on the first reward only. Set gamma=1 for the total reward.")
        # A late entrant's sum would have fewer terms. Entry precedes the arm, so this exclusion cannot depend on it.
        time = rows.observations.time
        remaining_steps = np.rint((time.max() - time) / models.schema.time_index.increment)
        is_truncated = is_decision & (remaining_steps < len(models.discounts) - 1)
        if truncated_count := int(np.count_nonzero(is_truncated)):
            is_decision &= ~is_truncated
            notes.append(
                f"People excluded because the table ends before their horizon: {format_count(truncated_count)}. "
                "value_difference includes them."
            )
    if incomplete_count := int(np.count_nonzero(is_decision & ~is_complete)):
        notes.append(f"Decisions excluded for a blank in the formula's columns: {format_count(incomplete_count)}.")
    allowed = compute_allowed_actions(models.schema, rows.observations)
    indices = {}
    for code in sorted(set(list_logged_actions(rows)) - {config.reference}):
        pair = [code, config.reference]
        is_eligible = is_decision & is_complete & (allowed is None or allowed[pair].all(axis=0))
        has_support = propensities[pair].min(axis=0) >= tuning.MIN_SUPPORTED_PROPENSITY
        indices[code] = np.flatnonzero(is_eligible & has_support)
        if allowed is not None and not allowed[pair].all(axis=0).any():
            notes.append(
                f"No decision allows both {models.schema.actions[code]!r} and the reference, so its effect is blank. "
                "Set reference= to an action that is allowed together with it."
            )
        if unsupported_count := int(np.count_nonzero(is_eligible & ~has_support)):
            notes.append(
                f"Decisions excluded because {models.schema.actions[code]!r} or the reference has a propensity under "
                f"{tuning.MIN_SUPPORTED_PROPENSITY:g}: {format_count(unsupported_count)} of "
                f"{format_count(int(is_eligible.sum()))}."
            )
    return indices, notes


def _tabulate_projections(
    projections: dict[int, Projection], terms: tuple[str, ...], schema: Schema, level: float
) -> pd.DataFrame:
    """Return a row for each action code in `projections` and each of `terms`, with intervals at `level`."""
    estimate, std_error, degrees_of_freedom = np.hstack(list(projections.values()))
    labels = {"action": [schema.actions[code] for code in projections for _ in terms], "term": terms * len(projections)}
    intervals = compute_symmetric_interval(estimate, std_error, level, degrees_of_freedom)
    return pd.DataFrame(labels | intervals, columns=["action", *TIDY_COLUMNS])


def _describe_method(rows: Trajectories, schema: Schema, config: EffectsConfig) -> str:
    outcome = "that decision's reward"
    if config.gamma and config.horizon > 1:
        outcome = (
            f"the sum of its own and later rewards (gamma = {config.gamma:g}, up to {config.horizon} steps from "
            "entry), with later actions as logged"
        )
    availability = ", where both actions are allowed" if schema.restricted_actions else ""
    unit = "cluster" if rows.sampling_design.is_clustered else "person"
    return (
        f"The effect of one decision on {outcome}{availability}. "
        f"Cross-fitted doubly robust scores, with errors clustered by {unit}."
    )
