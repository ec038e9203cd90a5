"""Action support: the states in which each action was logged often enough to estimate its Q value."""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.special import chdtri

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.learners.likelihood import compute_multinomial_coefficients, fit_multinomial, softmax
from cfstat.learners.newton import DenseDesign
from cfstat.learners.ridge import build_preconditioner
from cfstat.policies.allowed_actions import compute_allowed_actions
from cfstat.policies.features import QFeatures, fit_features


@dataclass(frozen=True, eq=False)
class SupportModel:
    """A multinomial model of the logged action given one copy of the states."""

    features: QFeatures
    logits: Array  # (actions, features)
    min_probability: Array  # (actions, 1): the probability below which an action is unsupported
    worlds: Array  # indices of the worlds whose states are checked

    def restrict_actions(self, is_supported: Array, states: Array, observations: ObservationBatch) -> Array:
        """Restrict the mask `is_supported`, shape (actions, rows), to the actions that are supported in every world.

        The rule is symmetric in the worlds. In a row with no supported option, the best supported one is kept.
        """
        logits = (self.features.compute_scores(self.logits, states[world, None], observations) for world in self.worlds)
        support = (
            np.min([softmax(np.where(is_supported, class_logits, -np.inf)) for class_logits in logits], axis=0)
            / self.min_probability
        )
        return is_supported & (support >= np.minimum(support.max(axis=0), 1))


@dataclass(frozen=True, eq=False)
class ActionSupport:
    """The actions that a policy may select, given how often each was logged in similar states."""

    is_logged: Array  # (actions,): True if the action was ever logged
    model: SupportModel | None = None  # None if every action is supported in all observed states

    def get_supported_actions(
        self, states: Array, observations: ObservationBatch, allowed: Array | None
    ) -> Array | None:
        """Return the mask of allowed and supported actions, shape (actions, rows), or None if unrestricted."""
        if allowed is None and self.model is None and self.is_logged.all():
            return None
        is_supported = np.ones((len(self.is_logged), len(observations)), dtype=bool) if allowed is None else allowed
        is_supported = is_supported & self.is_logged[:, None]
        if not is_supported.any(axis=0).all():
            raise DataError(
                f"In {np.count_nonzero(~is_supported.any(axis=0)):,} rows none of the allowed actions was ever logged; "
                "expected allowed= to permit at least one logged action in every row."
            )
        return is_supported if self.model is None else self.model.restrict_actions(is_supported, states, observations)

    def with_unrestricted_actions(self, actions: tuple[int, ...]) -> ActionSupport:
        """Return a copy that never excludes `actions`, which are supported as a constant policy."""
        if self.model is None:
            return self
        min_probability = np.where(
            np.isin(np.arange(len(self.is_logged)), actions)[:, None], 1e-300, self.model.min_probability
        )
        return replace(self, model=replace(self.model, min_probability=min_probability))


def fit_support(
    rows: Trajectories,
    schema: Schema,
    states: Array,
    world_weights: Array,
    category_counts: tuple[tuple[int, ...], tuple[int, ...]],
    level_count: int,
    is_logged: Array,
    decision_count: int,
) -> ActionSupport:
    """Fit the support model; an action is unsupported where it is rare both relative to its share and in count.

    `rows` may be a sample from a table with `decision_count` decisions.
    """
    action = rows.observations.action
    support = ActionSupport(is_logged)
    allowed = compute_allowed_actions(schema, rows.observations)
    usable = rows.has_known_state & rows.has_action & is_logged[action]
    index = np.flatnonzero(usable if allowed is None else usable & allowed[action, np.arange(len(action))])
    if is_logged.sum() < 2 or not len(index):
        return support
    observations = rows.observations.take(index)
    states = states[:, index]
    allowed = None if allowed is None else allowed[:, index]
    factual_states = states if len(states) == 1 else states[observations.z, np.arange(len(index))][None]
    weights = rows.sampling_design.weights[rows.person[index]]
    features, groups = fit_features(factual_states, observations, weights, np.ones(1), category_counts, level_count)
    table = features.build_matrix(factual_states, observations)
    is_supported = support.get_supported_actions(states, observations, allowed)
    transform = build_preconditioner((table * weights) @ table.T / weights.sum(), groups >= 0)
    fit = fit_multinomial(
        DenseDesign((transform @ table).T, weights),
        observations.action,
        len(is_logged),
        is_supported,
        1.0 * (groups < 0),
    )
    action_shares = np.bincount(observations.action, weights, len(is_logged)) / weights.sum()
    min_probability = np.clip(
        action_shares / 3, 1e-9, min(tuning.MIN_SUPPORT_PROBABILITY, tuning.MIN_SUPPORT_ROWS / decision_count)
    )[:, None]
    logits = compute_multinomial_coefficients(fit.parameters, len(is_logged)) @ transform
    if not _is_better_than_constant(
        logits @ table, action_shares, is_supported, observations.action, weights, len(fit.parameters)
    ):
        return support
    guarded = ActionSupport(is_logged, SupportModel(features, logits, min_probability, np.flatnonzero(world_weights)))
    is_guard_inactive = np.all(
        guarded.get_supported_actions(states, observations, allowed) == (True if is_supported is None else is_supported)
    )
    return support if is_guard_inactive else guarded


def _is_better_than_constant(
    logits: Array, world_weights: Array, is_supported: Array | None, action: Array, weights: Array, parameter_count: int
) -> bool:
    """Return True if a likelihood ratio test at the 5% level prefers `logits` to the constant `world_weights`.

    Without this test, nonlinear terms fitted to randomised actions would report spurious lack of support in the
    tails.
    """

    def compute_log_likelihood(class_logits: Array) -> float:
        probabilities = softmax(class_logits if is_supported is None else np.where(is_supported, class_logits, -np.inf))
        return float(weights @ np.log(probabilities[action, np.arange(len(action))] + 1e-300) / weights.mean())

    constant_logits = np.log(world_weights + 1e-300)[:, None] + np.zeros(logits.shape)
    return bool(
        2 * (compute_log_likelihood(logits) - compute_log_likelihood(constant_logits))
        > chdtri(parameter_count - len(world_weights) + 1, 0.05)
    )
