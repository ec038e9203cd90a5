"""Cross-fitted ridge regression with a coefficient vector for each action, computed from Gram matrices."""

from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array, Trajectories
from cfstat.learners.base import LM
from cfstat.learners.ridge import ActionRidge
from cfstat.limits import BLOCK_ROWS


class RowBlock(NamedTuple):
    """The positions of some decisions that share a cross-fitting fold and a logged action."""

    fold: int
    action: int
    positions: Array


class CrossFitting:
    """The partition of a table's people into `fold_count` folds, and of its decisions into blocks."""

    def __init__(self, rows: Trajectories, action_count: int, fold_count: int, rng: np.random.Generator) -> None:
        self.rows = rows
        self.action_count = action_count
        self.person_fold = np.unique(rows.sampling_design.assign_folds(fold_count, rng), return_inverse=True)[1]
        self.fold_count = int(self.person_fold.max()) + 1
        self.row_fold = self.person_fold[rows.person]
        self.row_weights = rows.sampling_design.weights[rows.person]
        self.training_weight = self.sum_training_folds(np.bincount(self.person_fold, rows.sampling_design.weights))
        decisions = np.flatnonzero(rows.has_action & rows.has_known_state)
        cell = self.row_fold[decisions] * action_count + rows.observations.action[decisions]
        cells = np.split(decisions[np.argsort(cell, kind="stable")], np.cumsum(np.bincount(cell))[:-1])
        self._blocks = [
            RowBlock(*divmod(number, action_count), index[start : start + BLOCK_ROWS])
            for number, index in enumerate(cells)
            for start in range(0, len(index), BLOCK_ROWS)
        ]

    def iterate_blocks(self, mask: Array) -> Iterator[RowBlock]:
        """Yield the non-empty blocks of the decisions at which `mask` is true."""
        for fold, action, positions in self._blocks:
            if len(selected := positions[mask[positions]]):
                yield RowBlock(fold, action, selected)

    def sum_training_folds(self, by_fold: Array) -> Array:
        """For each fold along axis 0, return the sum over the other folds; with a single fold, that fold itself."""
        return by_fold.sum(axis=0) - by_fold if len(by_fold) > 1 else by_fold


def gather_rows(features: Array, positions: Array) -> Array:
    """Return the rows of `features` at `positions`, in double precision."""
    return features.take(positions, axis=0).astype(float, copy=False)


def build_action_penalty(shared: Array, deviation: Array, action_count: int) -> Array:
    """Return the penalty matrix on all actions' coefficients, each of which is a shared vector plus a deviation.

    `shared` and `deviation` are their penalties, of shape (features,). The shared vector is eliminated.
    """
    coupling = np.diag(deviation**2 / (action_count * deviation + shared))
    return np.diag(np.tile(deviation, action_count)) - np.tile(coupling, (action_count, action_count))


class CrossFittedRidge:
    """The model of `ActionRidge`, fitted once without each fold.

    `features` has shape (rows, features). A row whose entry in `weights` is 0 is left out.
    """

    def __init__(self, folds: CrossFitting, features: Array, groups: Array, weights: Array) -> None:
        self.weights = weights * folds.row_weights
        self._folds = folds
        self._features = features
        grams = np.zeros((folds.fold_count, folds.action_count, len(groups), len(groups)))
        for fold, action, positions in folds.iterate_blocks(weights > 0):
            block = gather_rows(features, positions) * np.sqrt(self.weights[positions, None])
            grams[fold, action] += block.T @ block
        self._grams = folds.sum_training_folds(grams)
        # The penalties are tuned on the rows of the first people in an order that does not depend on the ids.
        rows = folds.rows
        index = np.flatnonzero(weights > 0)
        self._row_count = max(len(index), 1)
        if len(index) > tuning.SAMPLE_ROWS:
            stride = -(-len(index) // tuning.SAMPLE_ROWS)
            index = index[(rows.sampling_design.person_rank[rows.person[index]] + rows.step[index]) % stride == 0]
        self.tuning_positions = index
        sample = gather_rows(features, index).T
        actions = rows.observations.action[index]
        self._tuner = ActionRidge(sample, groups, actions, folds.action_count, self.weights[index], LM.ridge)
        self.weak_penalties = np.full((2, len(groups)), 1 / self._row_count)

    def tune_penalties(self, target: Array) -> Array:
        """Return the shared and per-action penalties, of shape (2, features), for `target` at `tuning_positions`."""
        if not len(target) or not np.ptp(target):
            return np.ones(self.weak_penalties.shape)
        tuner = copy(self._tuner)  # tuning replaces its factorisation, and threads share this regression
        return tuner.tune_penalties(target) * len(target) / self._row_count

    def invert_grams(self, penalties: Array) -> Array:
        """Return each fold's map from moments to coefficients, of shape (folds, actions * features, the same)."""
        fold_count, action_count, width, _ = self._grams.shape
        shared, deviation = penalties * max(self.weights.sum(), 1.0)
        shared[0], deviation[0] = 1e-9, 1e-3  # an action without training rows gets the mean intercept
        system = np.tile(build_action_penalty(shared, deviation, action_count), (fold_count, 1, 1))
        for action in range(action_count):
            block = slice(action * width, (action + 1) * width)
            system[:, block, block] += self._grams[:, action]
        return np.linalg.inv(system)

    def fit_coefficients(self, target: Array, inverse_grams: Array) -> Array:
        """Return coefficients of shape (folds, actions, features) for `target`, which has one entry for each row."""
        moments = np.zeros(self._grams.shape[:3])
        for fold, action, positions in self._folds.iterate_blocks(self.weights > 0):
            moments[fold, action] += (target[positions] * self.weights[positions]) @ self._features[positions]
        training_moments = self._folds.sum_training_folds(moments).reshape(len(moments), -1)
        return np.matvec(inverse_grams, training_moments).reshape(moments.shape)
