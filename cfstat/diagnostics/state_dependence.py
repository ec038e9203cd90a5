"""Which policies a failed model of some states can affect: those that read these states, or states that they cause."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cfstat import tuning
from cfstat.core.checks import Check
from cfstat.core.random import create_rng
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.world_tables import compute_world_probabilities
from cfstat.transitions.worlds import sample_worlds


def restrict_to_dependent_policies(
    check: Check, evaluation_model: EvaluationModel, audited: Mapping[str, AuditedPolicy]
) -> Check:
    """Return the failed `check`, blocking only the policies that depend on one of `check.failed_columns`.

    A policy depends on a state if an error of 1 noise SD in z's effect on that state, at every step, changes more than
    `tuning.MAX_DEPENDENT_SHARE` of its decisions in some world, or `tuning.MAX_DEPENDENT_RATE_CHANGE` of those for one
    action. A policy with its own transition model is always blocked.
    """
    rows = evaluation_model.rows.sample_people(tuning.SAMPLE_ROWS / 4, create_rng(0, "dependence rows"))
    weights = rows.sampling_design.weights[rows.person[rows.decision_points]]
    actors = {name: policy.actor for name, policy in audited.items() if policy.transitions is None}

    def predict_with_error(column: str | None) -> dict[str, np.ndarray]:
        is_shifted = [name == column for name in evaluation_model.schema.state_names]
        shifts = np.outer(np.arange(len(evaluation_model.schema.levels)), is_shifted)
        model = evaluation_model.model
        model = replace(model, initial=replace(model.initial, shifts=shifts), state=replace(model.state, shifts=shifts))
        tables = sample_worlds(model, rows, create_rng(0, "dependence"))
        return {
            name: compute_world_probabilities(actor, tables)[..., rows.decision_points]
            for name, actor in actors.items()
        }

    baseline = predict_with_error(None)
    dependence = dict.fromkeys(actors, 0.0)  # as a multiple of the limit
    for column in check.failed_columns:
        for name, probabilities in predict_with_error(column).items():
            changes = np.average(np.abs(probabilities - baseline[name]), axis=2, weights=weights)  # (worlds, actions)
            rates = np.average(baseline[name], axis=2, weights=weights)
            share_ratio = changes.sum(axis=1).max() / 2 / tuning.MAX_DEPENDENT_SHARE
            rate_ratio = (changes / (rates + 1e-9)).max() / tuning.MAX_DEPENDENT_RATE_CHANGE
            dependence[name] += max(share_ratio, rate_ratio)
    blocked = tuple(name for name in audited if name not in actors or dependence[name] > 1)
    return replace(check, policies=blocked, decisive=bool(blocked))
