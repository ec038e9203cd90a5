"""Example trajectories in every group's world. The people are simulated unless real ones are requested."""

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data.binning import compute_midranks, compute_quantiles, concatenate_tables, get_sampling_weights
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.estimation.fairness.world_tables import compute_world_probabilities
from cfstat.policies.adapters import as_actor
from cfstat.report.groups import find_plotted_levels
from cfstat.report.protocols import AuditView
from cfstat.simulation.learned import LearnedSimulator, ResidualSampler
from cfstat.simulation.rollout import build_next_observations, collect_trajectories, run_rollout
from cfstat.transitions.problems import RegressionProblems
from cfstat.transitions.worlds import sample_worlds

_PERSON_COUNT = 3
_MAX_STEPS = 12
_DRAW_COUNT = 200


class ExampleTrajectories:
    """Three people from the largest groups of `audit`, who are real if `real` and otherwise simulated."""

    def __init__(self, audit: AuditView, real: bool) -> None:
        self._audit = audit
        self._schema = audit.panel.schema
        rng = create_rng(audit.options.seed, "examples")
        self._plotted_levels = find_plotted_levels(audit.panel.rows)
        largest = self._plotted_levels[
            np.argsort(-np.bincount(audit.panel.rows.level)[self._plotted_levels], kind="stable")
        ]
        self._worlds: list[Trajectories] = []
        self._names: list[str] = []
        if len(largest):
            levels = np.resize(largest, _PERSON_COUNT)
            self._rows = (
                _select_real_people(audit.panel.rows, levels, rng) if real else _simulate_people(audit, levels, rng)
            )
            self._names = (
                [f"{self._schema.id} {person_id}" for person_id in self._rows.ids] if real else ["A", "B", "C"]
            )
            self._worlds = sample_worlds(audit.evaluation_model.model, self._rows, rng)

    def build_path_table(self) -> pd.DataFrame:
        """Return each person's states in each world, with one row per step, state and world."""
        tables = (
            pd.DataFrame(
                {
                    "person": np.array(self._names)[self._rows.person],
                    "group": [self._schema.world_labels[level] for level in self._rows.observations.z],
                    "factual": self._rows.observations.z == code,
                    "step": self._rows.step,
                    "value": self._worlds[code].observations.state[:, state_index],
                }
            )
            .assign(state=name, world=self._schema.world_labels[code])
            .dropna()
            for state_index, name in enumerate(self._schema.state_names)
            for code in self._plotted_levels
        )
        return concatenate_tables(tables, ["person", "group", "state", "world", "factual", "step", "value"])

    def count_changed_decisions(self) -> pd.DataFrame:
        """Return the number of each person's decisions that each policy would change, maximised over worlds."""
        columns = ["person", "group", "decisions", "policy", "changed"]
        if not self._worlds:
            return pd.DataFrame(columns=columns)
        rows = self._rows
        index = self._rows.decision_rows
        tables = []
        person = rows.person[index]
        groups = [self._schema.world_labels[level] for level in rows.level]
        for name, policy in self._audit.policies.items():
            probabilities = compute_world_probabilities(
                as_actor(policy, self._schema, self._audit.options.seed), self._worlds
            )[:, :, index]
            factual_probabilities = probabilities[rows.observations.z[index], :, np.arange(len(index))].T
            distances = np.abs(probabilities[self._plotted_levels] - factual_probabilities).sum(axis=1) / 2
            changed_counts = np.max([np.bincount(person, row, rows.people) for row in distances], axis=0)
            column_values = self._names, groups, np.bincount(person, minlength=rows.people), name, changed_counts
            tables.append(pd.DataFrame(dict(zip(columns, column_values))))
        return concatenate_tables(tables, columns)


def _select_real_people(rows: Trajectories, levels: Array, rng: np.random.Generator) -> Trajectories:
    """Select one person for each of `levels`, at random among those with the most decisions."""
    order = np.lexsort((rng.random(rows.people), -np.bincount(rows.person, rows.has_action & rows.is_complete)))
    ranks = [int((levels[:index] == level).sum()) for index, level in enumerate(levels)]
    return rows.select_people(np.array([order[rows.level[order] == level][rank] for level, rank in zip(levels, ranks)]))


def _simulate_people(audit: AuditView, levels: Array, rng: np.random.Generator) -> Trajectories:
    """Simulate one person for each of `levels`, who starts at its centre and follows the logged behaviour."""
    rows = audit.action_diagnostics.rows
    schema = audit.panel.schema
    model = audit.evaluation_model.model
    discrete = [
        response.response_type.family != "continuous" for response in audit.evaluation_model.specification.state
    ]
    labelled = [variable.labels is not None for variable in schema.covariates]
    first_rows = rows.observations.take(rows.first_rows)
    initial_batches = []
    weights = get_sampling_weights(rows, np.arange(rows.people))
    for level in levels:
        is_member = first_rows.z == level
        state = [
            _compute_centre(column, is_member, is_discrete, weights)
            for column, is_discrete in zip(first_rows.state.T, discrete)
        ]
        covariates = [
            _compute_centre(column, is_member, is_discrete, weights)
            for column, is_discrete in zip(first_rows.covariates.T, labelled)
        ]
        available = np.ones((1, len(schema.availability)), dtype=bool)
        time = np.array([_compute_centre(first_rows.time, is_member, True, weights)])
        action = np.array([MISSING_CODE])
        z = np.array([level])
        initial_batches.append(
            ObservationBatch(
                model.state.clip_to_support(np.array([state])),
                action,
                z,
                time,
                np.array([covariates]),
                available,
                step=np.zeros(1, np.intp),
            )
        )
    learned = LearnedSimulator(
        model,
        ResidualSampler(RegressionProblems(rows, schema, model.history_features), model, rng),
        schema.time_index.increment,
    )
    horizon = int(np.clip(compute_quantiles(rows.lengths, [0.75], weights)[0] - 1, 1, _MAX_STEPS))
    simulator = _SmoothedSimulator(learned, np.array(discrete), schema.time_index.increment)
    return collect_trajectories(
        list(
            run_rollout(
                simulator,
                model.history_features.attach_to_next_step(None, ObservationBatch.concatenate(initial_batches)),
                audit.logged.advance,
                horizon,
                rng,
            )
        ),
        include_final_state=True,
    )


def _compute_centre(column: Array, is_member: Array, is_discrete: bool, weights: Array) -> float:
    """Return the mode or interquartile mean of `column` where `is_member`. A median would disclose one person."""
    usable = ~np.isnan(column)
    index = np.flatnonzero(usable & is_member if (usable & is_member).sum() >= tuning.MIN_CELL_SIZE else usable)
    index = index[np.argsort(column[index], kind="stable")]
    sorted_values = column[index]
    weights = weights[index]
    values, value_index, counts = np.unique(sorted_values, return_inverse=True, return_counts=True)
    if is_discrete and counts.max() >= tuning.MIN_CELL_SIZE:
        return float(values[(np.bincount(value_index, weights) * (counts >= tuning.MIN_CELL_SIZE)).argmax()])
    ranks = compute_midranks(np.arange(len(sorted_values)), weights)
    distance = np.abs(ranks - 0.5)
    is_central = distance <= max(0.25, np.sort(distance)[: tuning.MIN_CELL_SIZE][-1])
    mean = float(np.average(sorted_values[is_central], weights=weights[is_central]))
    return round(mean, 0) if (values % 1 == 0).all() else mean


class _SmoothedSimulator:
    """A simulator whose noise is a mean over adjacent order statistics, so that it equals no person's residual."""

    def __init__(self, learned: LearnedSimulator, discrete: Array, increment: float) -> None:
        self._learned = learned
        self._discrete = discrete
        self._increment = increment

    def sample_transition(
        self, observations: ObservationBatch, probabilities: Array, rng: np.random.Generator
    ) -> tuple[ObservationBatch, Array]:
        copies = np.arange(len(observations)).repeat(_DRAW_COUNT)
        next_observations, _ = self._learned.sample_transition(observations.take(copies), probabilities[:, copies], rng)
        draws = np.sort(next_observations.state.reshape(len(observations), _DRAW_COUNT, -1), axis=1)
        low = rng.integers(_DRAW_COUNT // 20, _DRAW_COUNT * 3 // 4, size=(len(observations), 1, draws.shape[2]))
        band = np.take_along_axis(draws, low + np.arange(_DRAW_COUNT // 5)[:, None], axis=1)
        state = np.where(self._discrete, band[:, _DRAW_COUNT // 10], band.mean(axis=1))
        return self._learned.history_features.attach_to_next_step(
            observations, build_next_observations(observations, state, self._increment)
        ), np.zeros(len(observations))
