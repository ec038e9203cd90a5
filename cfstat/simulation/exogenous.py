"""Exogenous inputs that a simulation copies from the data: each step's context and action availability."""

from collections.abc import Iterator

import numpy as np
lazy from scipy.spatial import KDTree

from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories

_TIE_BREAKING_JITTER = 1e-6  # in SDs; spreads people with equal context across donors


class ExogenousInputs:
    """Logged exogenous values. A missed decision copies the donor whose context was nearest at the previous step."""

    def __init__(self, rows: Trajectories, schema: Schema, rng: np.random.Generator) -> None:
        self._rows = rows
        self._baseline_count = len(schema.baseline_covariates)
        person_ranks = rows.sampling_design.person_rank
        step_count = int(rows.step[rows.has_action].max()) + 1 if schema.availability or schema.context else 0
        # (steps, people): the row that supplies each person's values at each step
        self._source_rows = np.tile(rows.first_rows, (step_count, 1))
        for step, (person_indices, row_indices) in zip(range(step_count), rows.iterate_steps()):
            person_indices = person_indices[rows.has_action[row_indices]]
            row_indices = row_indices[rows.has_action[row_indices]]
            if not len(row_indices):
                self._source_rows[step] = self._source_rows[max(step - 1, 0)]
                continue
            donor_rows = row_indices[np.argsort(person_ranks[person_indices])]
            donor_indices = rng.integers(len(row_indices), size=rows.people)[person_ranks]
            if schema.context and step and len(row_indices) < rows.people:
                donor_indices = self._find_nearest_donors(donor_rows - 1, self._source_rows[step - 1], rng)
            self._source_rows[step] = donor_rows[donor_indices]
            self._source_rows[step, person_indices] = row_indices

    def iterate_later_steps(self, person_indices: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the covariates and availability columns of `person_indices` at each step after the first."""
        observations = self._rows.observations
        baseline_covariates = observations.covariates[self._rows.first_rows[person_indices], : self._baseline_count]
        for row_indices in self._source_rows[1:, person_indices]:
            yield (
                np.hstack([baseline_covariates, observations.covariates[row_indices, self._baseline_count :]]),
                observations.available[row_indices],
            )

    def _find_nearest_donors(self, donor_rows: Array, recipient_rows: Array, rng: np.random.Generator) -> Array:
        """Return, for each of `recipient_rows`, the index into `donor_rows` with the nearest standardized context."""
        context = self._rows.observations.covariates[:, self._baseline_count :]
        person_ranks = self._rows.sampling_design.person_rank
        scale = context[recipient_rows].std(axis=0) + context[donor_rows].std(axis=0)
        donor_context, recipient_context = (
            context[rows] / np.where(scale > 0, scale, 1) for rows in (donor_rows, recipient_rows)
        )
        tree = KDTree(np.column_stack([donor_context, _TIE_BREAKING_JITTER * rng.random(len(donor_context))]))
        return np.asarray(
            tree.query(
                np.column_stack(
                    [recipient_context, _TIE_BREAKING_JITTER * rng.random(len(recipient_context))[person_ranks]]
                )
            )[1]
        )
