"""The check that a policy decides for each person independently of the others.

Each world changes z for all people at once, which gives individual counterfactuals only without interference.
"""

from dataclasses import replace

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.core.random import create_rng
from cfstat.data.trajectories import Trajectories
from cfstat.policies import Policy
from cfstat.policies.adapters import Actor
from cfstat.policies.views import PreprocessedView


def require_no_interference(actor: Actor, rows: Trajectories, max_rows: int = 3000) -> None:
    """Raise DataError if `actor` is nondeterministic, or if its decisions for some people depend on other rows."""
    if isinstance(actor, Policy) and not isinstance(actor.view, PreprocessedView):
        return
    rng = create_rng(0, "isolation")
    rows = rows.sample_people(max_rows, rng)
    is_unchanged = (rng.random(rows.people) < 0.5)[rows.person]
    complete_rows = np.flatnonzero(rows.is_complete)
    if not is_unchanged.any() or not len(complete_rows):
        return
    baseline = actor.compute_probabilities(rows)[:, is_unchanged]

    def has_changed_decisions(table: Trajectories) -> bool:
        return bool(
            np.abs(actor.compute_probabilities(table)[:, is_unchanged] - baseline).sum(axis=0).mean() / 2
            > tuning.INTERFERENCE_TOLERANCE
        )

    if has_changed_decisions(rows):
        raise DataError(
            "The policy returned different actions for identical input, so its randomness would count as unfairness. "
            "Return probabilities, one column for each action; in act(), use `uat` for any random draw."
        )
    state = rows.observations.state[complete_rows]
    standardised_sum = ((state - state.mean(axis=0)) / (state.std(axis=0) + 1e-300)).sum(axis=1)
    for donor in complete_rows[
        [standardised_sum.argmin(), standardised_sum.argmax(), *rng.integers(len(complete_rows), size=2)]
    ]:
        replaced = rows.observations.take(np.where(is_unchanged | ~rows.has_known_state, np.arange(len(rows)), donor))
        replaced = replace(
            replaced, time=rows.observations.time, action=rows.observations.action, person=rows.observations.person
        )
        if has_changed_decisions(rows.with_observations(replaced)):
            raise DataError(
                "The policy's decision for one person depends on the others in the table, as with a rank, a quota, a "
                "mean or a median. Its CF metric is undefined. Replace that threshold or scale with a constant."
            )
