"""A sample of policy inputs with cached features, on which many rules can be evaluated cheaply."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.learners.linear_algebra import multiply_matrices
from cfstat.policies.constants import Constant
from cfstat.policies.features import QFeatures
from cfstat.policies.rules import GreedyRule, ScoreRule, select_best_actions
from cfstat.policies.support import ActionSupport

_MAX_INDICATOR_ACTIONS = 4  # up to this count, an indicator product is faster than bincount


class DecisionSample:
    """Policy inputs with rows in the order (refits, worlds, decisions), and caches shared between rules.

    `weights` has shape (decisions,) and sums to 1.
    """

    def __init__(
        self, states: Array, observations: ObservationBatch, allowed: Array | None, weights: Array, world_count: int = 1
    ) -> None:
        self.states = states
        self.observations = observations
        self.allowed = allowed
        self.weights = weights
        self.world_count = world_count
        self._supported_actions: dict[bytes, Array | None] = {}
        self._feature_matrices: dict[QFeatures, Array] = {}
        self._offset: tuple[GreedyRule, Array | float] | None = None
        self._cached_slope_scores: tuple[tuple[QFeatures, bytes] | None, Array] = None, np.empty(0)

    def draw_subsample(self, decision_count: int, rng: np.random.Generator) -> DecisionSample:
        """Return a systematic sample of `decision_count` decisions, proportional to weight and equal in all worlds."""
        decision_index = np.searchsorted(
            np.cumsum(self.weights)[:-1], (np.arange(decision_count) + rng.random()) / decision_count
        )
        index = (len(self.weights) * np.arange(self.world_count)[:, None] + decision_index).ravel()
        return self._take_rows(index, np.full(decision_count, 1 / decision_count), self.world_count)

    @staticmethod
    def stack_refits(refits: Sequence[DecisionSample]) -> DecisionSample:
        """Return `refits`, which are samples of equal size, concatenated along the refit axis."""
        first_sample = refits[0]
        observations = ObservationBatch.concatenate([sample.observations for sample in refits])
        allowed = None if first_sample.allowed is None else np.hstack([np.asarray(sample.allowed) for sample in refits])
        states = np.concatenate([sample.states for sample in refits], axis=1)
        return DecisionSample(states, observations, allowed, first_sample.weights, first_sample.world_count)

    @staticmethod
    def pool_samples(samples: Sequence[DecisionSample]) -> DecisionSample:
        """Return `samples`, which have equal size and one world, as a single equally weighted sample."""
        stacked = DecisionSample.stack_refits(samples)
        return DecisionSample(
            stacked.states, stacked.observations, stacked.allowed, np.tile(stacked.weights, len(samples)) / len(samples)
        )

    def get_supported_actions(self, support: ActionSupport) -> Array | None:
        """Return the cached (actions, rows) mask of `support`, or None if it excludes nothing."""
        support_model = support.model
        key = support.is_logged.tobytes() + (
            b"" if support_model is None else support_model.min_probability.tobytes() + support_model.logits.tobytes()
        )
        if key not in self._supported_actions:
            self._supported_actions[key] = support.get_supported_actions(self.states, self.observations, self.allowed)
        return self._supported_actions[key]

    def select_constant_actions(self, constant: Constant) -> Array:
        """Return the action code that `constant` takes in each row."""
        if self.allowed is None:
            return np.full(len(self.observations), constant[0])
        return np.array(constant)[self.allowed[list(constant)].argmax(axis=0)]

    def get_feature_matrix(self, features: QFeatures) -> Array:
        if features not in self._feature_matrices:
            self._feature_matrices[features] = features(self.states, self.observations)
        return self._feature_matrices[features]

    def compute_scores(self, rule: ScoreRule) -> Array:
        """Return the scores of `rule`, shape (actions, rows), up to a constant per row.

        The product with the slopes is cached, since consecutive candidates often differ only in their intercepts.
        """
        if not isinstance(rule, GreedyRule):
            return rule.compute_scores(self.states, self.observations)
        feature_matrix = self.get_feature_matrix(rule.features)
        slopes = rule.coefficients[:, 1:]
        cached_scores = self._cached_slope_scores  # read once, since another thread may replace it
        if (key := (rule.features, slopes.tobytes())) != cached_scores[0]:
            self._cached_slope_scores = cached_scores = key, compute_relative_scores(slopes, feature_matrix[1:])
        scores = cached_scores[1] + rule.coefficients[:, :1]
        if rule.stage_coefficients is None and rule.ensemble is None:
            return scores
        cached_offset = self._offset
        if (
            cached_offset is None
            or cached_offset[0].stage_coefficients is not rule.stage_coefficients
            or cached_offset[0].ensemble is not rule.ensemble
        ):
            self._offset = cached_offset = rule, rule.compute_offset(feature_matrix, self.states)
        return scores + cached_offset[1]

    def select_actions(self, rule: ScoreRule) -> Array:
        return select_best_actions(self.compute_scores(rule), self.get_supported_actions(rule.support))

    def compute_cf_metric(self, rule: ScoreRule, world_index: Array | slice = slice(None)) -> Array:
        """Return the CF metric of `rule` among the worlds `world_index`, of shape (refits,)."""
        return np.asarray(
            self._compute_disagreement(self.reshape_by_world(self.select_actions(rule))[world_index]).max(axis=0)
        )

    def compute_metric_and_rates(self, rule: ScoreRule) -> tuple[float, Array]:
        """Return the CF metric of `rule` and its action rates, shape (worlds, actions), for a single refit."""
        actions = self.reshape_by_world(self.select_actions(rule))
        action_count = len(rule.support.is_logged)
        if action_count > _MAX_INDICATOR_ACTIONS:
            rates = np.array([np.bincount(world_actions[0], self.weights, action_count) for world_actions in actions])
        else:
            rates = (actions == np.arange(action_count, dtype=actions.dtype)[:, None]).astype(float) @ self.weights
        return float(self._compute_disagreement(actions).max()), rates

    def select_worst_worlds(self, rule: ScoreRule, max_worlds: int) -> DecisionSample:
        """Return, for each refit, only the `max_worlds` worlds in whose pairs `rule` disagrees most."""
        if self.world_count <= max_worlds:
            return self
        disagreement = self._compute_disagreement(self.reshape_by_world(self.select_actions(rule)))
        max_disagreement = np.zeros((self.world_count, self.refit_count))
        for pair_worlds in list_world_pairs(self.world_count):
            np.maximum.at(max_disagreement, pair_worlds, disagreement)
        selected_worlds = (
            np.argsort(-max_disagreement.T, kind="stable")[:, :max_worlds]
            + self.world_count * np.arange(self.refit_count)[:, None]
        )
        return self._take_rows(
            (len(self.weights) * selected_worlds[..., None] + np.arange(len(self.weights))).ravel(),
            self.weights,
            max_worlds,
        )

    @property
    def refit_count(self) -> int:
        return len(self.observations) // (self.world_count * len(self.weights))

    def _take_rows(self, index: Array, weights: Array, world_count: int) -> DecisionSample:
        allowed = None if self.allowed is None else self.allowed[:, index]
        return DecisionSample(
            self.states.take(index, axis=1), self.observations.take(index), allowed, weights, world_count
        )

    def _compute_disagreement(self, actions: Array) -> Array:
        """Return the weighted share of `actions` that differ in each pair of worlds, shape (pairs, refits)."""
        by_world = (
            (world_actions != actions[world + 1 :]).astype(float) @ self.weights
            for world, world_actions in enumerate(actions[:-1])
        )
        return np.concatenate(list(by_world))

    def reshape_by_world(self, values: Array) -> Array:
        """Return `values`, one per row, with shape (worlds, refits, decisions)."""
        return values.reshape(-1, self.world_count, len(self.weights)).swapaxes(0, 1)


@cache
def list_world_pairs(world_count: int) -> tuple[Array, ...]:
    return np.triu_indices(world_count, 1)


def compute_relative_scores(coefficients: Array, feature_matrix: Array) -> Array:
    """Return each action's score minus the first action's, which saves one pass over `feature_matrix`."""
    scores = np.zeros((len(coefficients), feature_matrix.shape[1]), dtype=feature_matrix.dtype)
    scores[1:] = multiply_matrices(coefficients[1:] - coefficients[0], feature_matrix)
    return scores
