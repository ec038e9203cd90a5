"""A test that the `propensity` column can be the probability of the logged action."""

import numpy as np
lazy from scipy.special import ndtri

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories

_ADVICE = (
    "propensity= takes the probability of the action that was logged in each row. If the column holds P(treated), "
    "use it where the action is the treatment and 1 minus it elsewhere. If the probabilities are unknown, omit "
    "propensity= and they are estimated."
)


def require_calibrated_propensity(rows: Trajectories, schema: Schema, propensity: Array, name: str) -> None:
    """Raise DataError if the logged actions contradict `propensity`, of shape (rows,), from the column `name`.

    With p the probability of the logged action A, two inequalities hold for each action a under any logging policy,
    including one that adapts or that excludes some actions:

        E[1{A = a} / p] <= 1,    E[(1 - p) (1{A = a, p > 1/2} - 1{A != a, p < 1/2})] <= 0.

    With two actions the second is an equality, and is tested in both directions.
    """
    action = rows.observations.action[rows.decision_rows]
    probability = propensity[rows.decision_rows]
    person = rows.person[rows.decision_rows]
    action_count = len(schema.actions)
    if action_count == 1:
        return
    if (probability == 1).all():
        raise DataError(f"Column {name!r} is 1 in every row, so no other action could have been logged. {_ADVICE}")
    weights = rows.sampling_design.weights[person]
    z_threshold = -ndtri(tuning.PROPENSITY_FALSE_ALARM_RATE / (3 * action_count))

    def is_positive(terms: Array, variances: Array, margin: float) -> bool:
        """Return True if the mean of `terms`, whose null `variances` are given, exceeds `margin` and sampling error."""
        total = weights @ terms
        if total <= margin * weights.sum():
            return False
        unit_variance = np.square(rows.sampling_design.sum_by_unit(person, terms)).sum()
        # The null variance covers rare actions that the sample lacks; the design effect covers assignment by unit.
        design_effect = max(1.0, unit_variance / np.square(weights * terms).sum())
        return bool(total > z_threshold * np.sqrt(max(unit_variance, design_effect * weights**2 @ variances)))

    for code, label in enumerate(schema.actions):
        is_logged = action == code
        inverse = is_logged / np.maximum(probability, 1e-100)
        if is_positive(inverse - 1, inverse**2 * (1 - probability), tuning.PROPENSITY_WEIGHT_MARGIN):
            raise DataError(
                f"Action {label!r} is logged more often than column {name!r} allows: its inverse-probability weights "
                f"average {np.average(inverse, weights=weights):.3g} over all decisions; expected at most 1. {_ADVICE}"
            )
        signs = 1.0 * (is_logged & (probability > 1 / 2)) - (~is_logged & (probability < 1 / 2))
        variances = np.abs(signs) * probability * (1 - probability)
        for direction in (1, -1) if action_count == 2 else (1,):
            if is_positive(direction * signs * (1 - probability), variances, tuning.PROPENSITY_SHARE_MARGIN):
                raise DataError(
                    f"Action {label!r} is logged {'more' if direction == 1 else 'less'} often than column {name!r} "
                    f"implies in the rows where its probability exceeds 0.5. {_ADVICE}"
                )
