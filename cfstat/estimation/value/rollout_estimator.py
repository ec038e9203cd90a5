"""Estimation of each person's expected return under a policy, by rollouts in the evaluation model."""

from dataclasses import replace

import numpy as np

from cfstat.core.random import create_rng
from cfstat.data.history_features import HistoryFeature, HistoryFeatures
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch, Trajectories
from cfstat.estimation.bootstrap import ReplicateId
from cfstat.estimation.evaluation_model import EVALUATION_CONFIG, EvaluationModel
from cfstat.estimation.value.follow_up import count_effective_steps, find_closed_times, is_open
from cfstat.formula import find_history_terms
from cfstat.learners.base import PredictionInputs
from cfstat.policies.adapters import Actor
from cfstat.simulation.exogenous import ExogenousInputs
from cfstat.simulation.learned import LearnedSimulator, ResidualSampler
from cfstat.simulation.rollout import collect_trajectories, run_rollout
from cfstat.transitions.candidates import build_candidate_history
from cfstat.transitions.model import StructuralModel
from cfstat.transitions.noise.categorical import CategoricalFitter
from cfstat.transitions.problems import RegressionProblems
from cfstat.transitions.search import FormulaSearch

_BLOCK_SIZE = 8192  # rollouts that are simulated together


def compute_level_means(values: Array, level: Array, level_count: int, weights: Array | None = None) -> Array:
    """Return the weighted mean of `values` over people, then that of each `level`, of shape (..., 1 + level_count)."""
    membership_weights = np.vstack([np.ones(len(level)), level == np.arange(level_count)[:, None]]) * (
        1.0 if weights is None else weights
    )
    return values @ membership_weights.T / np.maximum(membership_weights.sum(axis=1), 1e-300)


class RolloutEstimator:
    """Simulates a policy from each person's initial state in `evaluation_model`, with resampled residuals.

    The point estimate uses up to `max_runs` rollouts per person. A bootstrap replicate needs only a small sample of
    people, since it is compared with the same rollouts under the best fit, on common random numbers.
    """

    def __init__(self, evaluation_model: EvaluationModel, gamma: float, horizon: int, max_runs: int) -> None:
        rows = evaluation_model.rows
        schema = evaluation_model.schema
        if (rows.is_terminal & rows.has_next_row).any():
            # Only survivors continue, so the state after a terminal event is excluded from the fit.
            state = np.where(np.roll(rows.is_terminal & rows.has_next_row, 1)[:, None], np.nan, rows.observations.state)
            evaluation_model = EvaluationModel(
                rows.with_observations(rows.observations.replace_fields(state=state)),
                schema,
                evaluation_model.policy_fits,
                evaluation_model.seed,
                rewards=True,
            )
        self._evaluation_model = evaluation_model
        self._gamma = gamma
        self._level_count = len(schema.levels)
        self._full_horizon = horizon
        self._horizon = count_effective_steps(gamma, horizon)
        self._residuals = ResidualSampler(
            evaluation_model.problems, evaluation_model.model, create_rng(evaluation_model.seed, "residuals")
        )
        self._hazard_fitter: CategoricalFitter | None
        self._hazard_fitter, hazard_history_terms = (
            _select_hazard_model(evaluation_model)
            if rows.is_terminal.any() and not schema.is_single_decision
            else (None, ())
        )
        self._history_features = HistoryFeatures.from_terms(
            [*evaluation_model.model.history_features.history_terms, *hazard_history_terms]
        )
        self._closed_times = find_closed_times(rows)
        self._initial_observations = self._history_features.attach_to_next_step(
            None, _build_initial_observations(evaluation_model)
        )
        self._exogenous_inputs = ExogenousInputs(rows, schema, create_rng(evaluation_model.seed, "availability"))
        repeat_count = int(
            np.ceil(np.clip(max_runs * rows.people, 2000, max(2000, 500_000 / self._horizon)) / rows.people)
        )
        self._estimate_people = np.tile(np.arange(rows.people), repeat_count)
        rng = create_rng(evaluation_model.seed, "starts")
        order = np.argsort(rows.sampling_design.person_rank)
        weights = rows.sampling_design.weights[order]
        level_samples = []
        for level, share in enumerate(rows.sampling_design.level_shares):
            # A systematic sample, in proportion to the weights, from a random order of the level's people.
            members = rng.permutation(np.flatnonzero(rows.level[order] == level))
            sample_size = int(max(400 * share, 60))
            cumulative_shares = np.cumsum(weights[members]) / weights[members].sum()
            level_samples.append(
                order[
                    members[np.searchsorted(cumulative_shares, (np.arange(sample_size) + rng.random()) / sample_size)]
                ]
            )
        self._replicate_people = np.concatenate(level_samples)

    def estimate_returns(self, actors: list[Actor]) -> tuple[Array, Array]:
        """Return the mean returns, of shape (actors, people), and their simulation errors: (actors, runs, people)."""
        run_returns = self._simulate_returns(actors, self._estimate_people, self._evaluation_model.model, None).reshape(
            len(actors), -1, self._evaluation_model.rows.people
        )
        returns = run_returns.mean(axis=1)
        return returns, run_returns - returns[:, None]

    def compute_replicate(
        self, actors: list[Actor], bootstrap_weights: Array | None, replicate: ReplicateId | None = None
    ) -> Array:
        """Return each person's level mean of the returns under `bootstrap_weights`, of shape (actors, people).

        `replicate` identifies the evaluation model's refit for those weights, if any. The result has an offset that
        does not depend on the weights.
        """
        evaluation_model = self._evaluation_model
        level = self._evaluation_model.rows.level
        model = (
            evaluation_model.model
            if bootstrap_weights is None
            else evaluation_model.trainer.fit(bootstrap_weights)
            if replicate is None
            else evaluation_model.fit_replicate(replicate, bootstrap_weights)
        )
        returns = self._simulate_returns(actors, self._replicate_people, model, bootstrap_weights)
        return compute_level_means(returns, level[self._replicate_people], self._level_count)[:, 1 + level]

    def simulate_trajectories(self, actor: Actor, people: Array, rng: np.random.Generator) -> Trajectories:
        """Return simulated trajectories of `people` in which `actor` selects the actions."""
        evaluation_model = self._evaluation_model
        initial_observations = self._initial_observations.take(people)
        simulator = LearnedSimulator(
            evaluation_model.model,
            self._residuals,
            evaluation_model.schema.time_index.increment,
            self._history_features,
        )
        steps = list(
            run_rollout(
                simulator.with_exogenous_inputs(self._exogenous_inputs.iterate_later_steps(people)),
                initial_observations,
                actor.advance,
                self._full_horizon,
                rng,
            )
        )
        rows = collect_trajectories(steps, include_final_state=False)
        lengths = np.full(len(people), self._full_horizon)
        if self._hazard_fitter is not None:
            is_terminal = (
                rng.random(len(rows))
                < self._hazard_fitter.fit().predict_parameters(PredictionInputs(rows.observations))[1]
            )
            np.minimum.at(lengths, rows.person[is_terminal], rows.step[is_terminal] + 1)
        retained_index = np.flatnonzero(rows.step < lengths[rows.person])
        observations = rows.observations.take(retained_index).replace_fields(history_values=None, history_features=None)
        return replace(
            evaluation_model.rows.select_people(people),
            observations=observations,
            reward=rows.reward[retained_index],
            is_terminal=rows.is_terminal[retained_index],
            lengths=lengths,
        )

    def sample_on_policy_decisions(self, actor: Actor) -> tuple[Trajectories, Array]:
        """Return a small sample of trajectories under `actor`, and the discount of each row."""
        table = self.simulate_trajectories(
            actor, self._replicate_people, create_rng(self._evaluation_model.seed, "met")
        )
        return table, self._gamma**table.step

    def _simulate_returns(
        self, actors: list[Actor], people: Array, model: StructuralModel, bootstrap_weights: Array | None
    ) -> Array:
        """Return the sum over t of gamma^t * P(no terminal event before t) * E[reward], of shape (actors, people)."""
        evaluation_model = self._evaluation_model
        simulator = LearnedSimulator(
            model, self._residuals, evaluation_model.schema.time_index.increment, self._history_features
        )
        hazard = None if self._hazard_fitter is None else self._hazard_fitter.fit(bootstrap_weights)
        returns = np.zeros((len(actors), len(people)))
        for block_start in range(0, len(people), _BLOCK_SIZE):
            initial_observations = self._initial_observations.take(
                block := people[block_start : block_start + _BLOCK_SIZE]
            )
            for actor_returns, actor in zip(returns[:, block_start : block_start + _BLOCK_SIZE], actors):
                discounted_survival = np.ones(len(initial_observations))
                rng = create_rng(evaluation_model.seed, "rollout", block_start)
                for step in run_rollout(
                    simulator.with_exogenous_inputs(self._exogenous_inputs.iterate_later_steps(block)),
                    initial_observations,
                    actor.advance,
                    self._horizon,
                    rng,
                ):
                    has_decision = is_open(step.observations.time, self._closed_times)
                    actor_returns += discounted_survival * step.reward * has_decision
                    discounted_survival *= self._gamma
                    if hazard is not None:
                        discounted_survival *= (
                            1 - has_decision * hazard.predict_parameters(PredictionInputs(step.observations))[1]
                        )
        return returns


def _build_initial_observations(evaluation_model: EvaluationModel) -> ObservationBatch:
    """Return each person's first row, with missing states drawn from the observed values in the same level."""
    rows = evaluation_model.rows
    rng = create_rng(evaluation_model.seed, "first rows")
    initial_observations = rows.observations.take(rows.first_rows)
    for column in initial_observations.state.T:
        for level in np.unique(initial_observations.z[np.isnan(column)]):
            missing_index, observed_index = (
                np.flatnonzero((initial_observations.z == level) & (np.isnan(column) == is_missing))
                for is_missing in (True, False)
            )
            column[missing_index] = column[rng.choice(observed_index, len(missing_index))]
    return initial_observations.replace_fields(action=np.full(len(initial_observations), MISSING_CODE), fold=None)


def _select_hazard_model(evaluation_model: EvaluationModel) -> tuple[CategoricalFitter, tuple[HistoryFeature, ...]]:
    """Return the fitter of the probability of a terminal event after a step, and the history terms that it uses."""
    rows = evaluation_model.rows
    schema = evaluation_model.schema
    source = RegressionProblems(rows, schema, build_candidate_history(schema)).steps
    # Where an event is marked on the row after the step, a person's last step has an unknown outcome.
    has_known_outcome = (
        rows.is_terminal | rows.has_next_row | (rows.is_terminal & ~rows.has_next_row & rows.has_action).any()
    )
    problem = source.create_problem("\0terminal", np.where(has_known_outcome, rows.is_terminal, np.nan)[source.index])
    fold = rows.sampling_design.assign_folds(EVALUATION_CONFIG.cv_folds, create_rng(evaluation_model.seed, "hazard"))
    formula = FormulaSearch(problem, fold, EVALUATION_CONFIG).select_hazard_formula(problem.response.values)
    return CategoricalFitter(problem.response, problem.get_regression(formula), 2), find_history_terms(formula, schema)
