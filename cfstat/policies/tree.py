"""A decision tree policy over a person's counterfactual states."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cfstat.data.schema import Schema, Variable
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.policies.features import expand_indicators
from cfstat.policies.rules import ScoreRule
from cfstat.policies.support import ActionSupport

NO_SPLIT = -1


@dataclass(frozen=True, eq=False)
class TreeFeatures:
    """The split features of a tree: each state's weighted mean over the worlds, the covariates, and z if it is read.

    An unordered variable gives an indicator for each of its labels.
    """

    world_weights: Array  # the weight of each world
    category_counts: tuple[int, ...]
    covariate_category_counts: tuple[int, ...]
    level_count: int = 0

    def __call__(self, worlds: Array, observations: ObservationBatch) -> Array:
        """Return the split features, shape (columns, rows), for the states `worlds`."""
        states = np.tensordot(self.world_weights, expand_indicators(worlds, self.category_counts), 1)
        covariates = expand_indicators(observations.covariates, self.covariate_category_counts)
        return np.vstack([states, covariates, observations.z == np.arange(self.level_count)[:, None]])

    @property
    def variable_indices(self) -> Array:
        """For each column, the index of its variable in the sequence of states, covariates and z."""
        widths = np.maximum([*self.category_counts, *self.covariate_category_counts], 1)
        return np.repeat(np.arange(len(widths) + 1), [*widths, self.level_count])

    def format_conditions(self, schema: Schema, column: int, threshold: float) -> tuple[str, str]:
        """Format the conditions `column` <= `threshold` and `column` > `threshold` in the user's units and labels."""
        variable_index = int(self.variable_indices[column])
        z_variable = Variable(" and ".join(schema.z), schema.world_labels)
        variable = (*schema.states, *schema.covariates, z_variable)[variable_index]
        code = column - self.variable_indices.tolist().index(variable_index)
        name = variable.name
        labels = variable.labels
        is_mean = variable_index < len(schema.states) and np.count_nonzero(self.world_weights) > 1
        if labels is None:
            return f"{name} <= {threshold:.12g}", f"{name} > {threshold:.12g}"
        if variable.is_nominal or variable is z_variable or len(labels) == 2:
            label = labels[code if (self.variable_indices == variable_index).sum() > 1 else 1]
            if is_mean:
                worlds = f"{100 * threshold:.12g}% of the worlds"
                return f"{name} is {label!r} in at most {worlds}", f"{name} is {label!r} in over {worlds}"
            return f"{name} is not {label!r}", f"{name} is {label!r}"
        lower_code = int(np.clip(threshold, 0, len(labels) - 2))
        threshold_text = repr(labels[lower_code])
        if is_mean:
            threshold_text = (
                f"{100 * (threshold - lower_code):.3g}% of the way from {threshold_text} to {labels[lower_code + 1]!r}"
            )
        return f"{name} <= {threshold_text}", f"{name} > {threshold_text}"


@dataclass(frozen=True, eq=False)
class TreeRule(ScoreRule):
    """A full binary tree. Node i routes a row to node 2i + 2 if its column exceeds the threshold, else to 2i + 1.

    A NO_SPLIT node routes every row to 2i + 1. Each leaf ranks all actions, since its best one may be unavailable.
    """

    columns: TreeFeatures
    splits: Array  # (nodes,)
    thresholds: Array  # (nodes,)
    scores: Array  # (actions, nodes + 1)
    support: ActionSupport

    def assign_leaves(self, table: Array) -> Array:
        """Return each row's leaf index for the split features `table`, shape (columns, rows)."""
        node = np.zeros(table.shape[1], dtype=np.intp)
        row = np.arange(table.shape[1])
        thresholds = np.where(self.splits == NO_SPLIT, np.inf, self.thresholds)
        for _ in range(len(self.splits).bit_length()):
            node = 2 * node + 1 + (table[self.splits[node], row] > thresholds[node])
        return node - len(self.splits)

    def compute_scores(self, states: Array, observations: ObservationBatch) -> Array:
        return self.scores[:, self.assign_leaves(self.columns(states, observations))]

    def iterate_paths(
        self, schema: Schema, node: int = 0, path_conditions: tuple[str, ...] = ()
    ) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Yield the index of each reachable leaf under `node`, with the conditions on the path to it."""
        if node >= len(self.splits):
            yield node - len(self.splits), path_conditions
        elif self.splits[node] == NO_SPLIT:
            yield from self.iterate_paths(schema, 2 * node + 1, path_conditions)
        else:
            for side, condition in enumerate(
                self.columns.format_conditions(schema, self.splits[node], self.thresholds[node])
            ):
                yield from self.iterate_paths(schema, 2 * node + 1 + side, (*path_conditions, condition))

    def build_outline(self, schema: Schema) -> list[tuple[int, str, str | None]]:
        """Return (depth, condition, action) for each branch; the action is None unless the branch ends in a leaf."""
        lines: list[tuple[int, str, str | None]] = []
        previous_path: tuple[str, ...] = ()
        for leaf, path in self.iterate_paths(schema):
            action = str(schema.actions[self.scores[:, leaf].argmax()])
            for depth, condition in enumerate(path or ("always",)):
                if not path or path[: depth + 1] != previous_path[: depth + 1]:
                    lines.append((depth, condition, action if depth >= len(path) - 1 else None))
            previous_path = path
        return lines
