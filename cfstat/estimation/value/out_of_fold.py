"""Relearning a policy without each fold of people, so that nobody is scored by a rule that was fitted to them."""

from typing import Protocol

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.core.random import create_rng
from cfstat.data import Panel, encode_panel
from cfstat.data.trajectories import Array
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.policies import Policy
from cfstat.policies.adapters import Actor, as_actor
from cfstat.policies.rules import ScoreRule

_HELD_OUT_WEIGHT = 1e-6  # positive, so that a level or an action that is only in one fold keeps a defined fit


class PolicyLearner(Protocol):
    def refit_policy(self, policy: Policy, person_weights: Array) -> Policy:
        """Return what the procedure behind `policy` gives under `person_weights`, of shape (people,)."""


class FoldPolicies:
    """The procedure behind `policy`, repeated by `learner` on `panel` without each of `POLICY_FOLDS` folds."""

    def __init__(self, policy: Policy, panel: Panel, learner: PolicyLearner, seed: int) -> None:
        self._rows = panel.rows
        fold = panel.rows.sampling_design.assign_folds(tuning.POLICY_FOLDS, create_rng(seed, "policy folds"))
        self.masks = [fold == number for number in np.unique(fold)]
        relearned = (
            learner.refit_policy(policy, np.where(mask, _HELD_OUT_WEIGHT, 1 / (1 - mask.mean()))) for mask in self.masks
        )
        self.actors: list[Actor] = [as_actor(fold_policy, panel.schema, seed) for fold_policy in relearned]

    def predict_probabilities(self) -> Array:
        """Return probabilities of shape (actions, rows), each from the policy that was learned without that person."""
        rows = self._rows
        people = [np.flatnonzero(mask) for mask in self.masks]
        fold_probabilities = np.hstack(
            [actor.compute_probabilities(rows.select_people(index)) for actor, index in zip(self.actors, people)]
        )
        probabilities = np.empty(fold_probabilities.shape)
        probabilities[:, rows.get_row_indices(np.concatenate(people))] = fold_probabilities
        return probabilities


def estimate_training_share(audited: AuditedPolicy, panel: Panel) -> float:
    """Return the policy's optimism on `panel`, as a share of that of a policy that was learned from all of `panel`.

    Let it have been learned from n decisions, of which m are among the n' of `panel`. The share is m / n if it found a
    signal and m / sqrt(n n') if it fitted noise, and the greater is returned.
    """
    policy = audited.policy
    if policy is None or not isinstance(policy.rule, ScoreRule):
        return 0.0
    if audited.is_in_sample or policy.sketch is None:
        return float(audited.is_in_sample)
    try:
        rows = encode_panel(panel, policy.schema).rows
    except DataError:  # a table that the policy's schema cannot encode is not its training table
        return 0.0
    size = policy.sketch.squared_norm
    return float(policy.sketch.estimate_shared_decisions(rows) / np.sqrt(size * min(size, rows.has_action.sum())))
