"""A model's standardised residuals, which the checks test and the report plots."""

from dataclasses import dataclass, field
from functools import cached_property

from cfstat import tuning
from cfstat.core.random import create_rng
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.learners.base import PredictionInputs
from cfstat.transitions.checks.statistics import ScoreTests, assign_quantile_bins
from cfstat.transitions.model import StructuralModel
from cfstat.transitions.noise.base import StructuralEquation
from cfstat.transitions.problems import RegressionProblem, RegressionProblems
from cfstat.transitions.specification import ModelSpecification, ResponseSpecification


@dataclass(frozen=True, eq=False)
class ResponseResiduals:
    """The residuals of one response. `scores` have mean 0 and variance 1; for rank-preserving noise, normal scores."""

    problem: RegressionProblem
    specification: ResponseSpecification
    scores: Array
    fitted: Array  # the location, on the scale on which the noise is added
    _bins: dict[tuple[str, int], Array] = field(default_factory=dict)

    @classmethod
    def from_equation(
        cls, equation: StructuralEquation, specification: ResponseSpecification, problem: RegressionProblem, seed: int
    ) -> list[ResponseResiduals]:
        """Return a list of the residuals of `equation` in the stochastic rows; empty if the response has no noise."""
        problem = specification.select_stochastic_rows(problem)
        if specification.is_absent or specification.is_deterministic or not len(problem.position):
            return []
        parameters = equation.predict_parameters(PredictionInputs(problem.observations))
        response = problem.response
        response_index = (*problem.source.schema.state_names, problem.name).index(problem.name)
        rng = create_rng(seed, "scores", response_index, problem.source.with_action)
        scores = equation.standardise_residuals(response.values, parameters, response.z, rng)
        return [cls(problem, specification, scores, parameters[0])] if scores.any() else []

    @property
    def label(self) -> str:
        source = self.problem.source
        return f"{'' if source.with_action or source.schema.is_single_decision else 'first '}{self.problem.name!r}"

    @property
    def row_index(self) -> Array:
        """The index in the trajectories of each predictor row."""
        return self.problem.source.index[self.problem.position]

    @cached_property
    def tests(self) -> ScoreTests:
        return ScoreTests(
            self.problem.response.z, self.problem.response.person, self.problem.source.rows.sampling_design
        )

    def assign_bins(self, name: str, column: Array, bin_count: int) -> Array:
        """Return the quantile bin of each value of `column`, cached by `name` and `bin_count`."""
        if (name, bin_count) not in self._bins:
            self._bins[name, bin_count] = assign_quantile_bins(column, bin_count)
        return self._bins[name, bin_count]


class ModelResiduals:
    """The residuals of every response, on at most `tuning.RESIDUAL_CHECK_ROWS` rows, which suffice for effect sizes."""

    def __init__(
        self,
        model: StructuralModel,
        model_specification: ModelSpecification,
        rows: Trajectories,
        schema: Schema,
        seed: int,
    ) -> None:
        self.model = model
        self.schema = schema
        self.seed = seed
        self.rows = rows.sample_people(tuning.RESIDUAL_CHECK_ROWS, create_rng(seed, "checks"))
        problems = RegressionProblems(self.rows, schema, model.history_features)
        self.initial, self.state, self.reward = (
            [
                residuals
                for arguments in zip(equation_system.equations, specifications, stage_problems)
                for residuals in ResponseResiduals.from_equation(*arguments, seed)
            ]
            for equation_system, specifications, stage_problems in (
                (model.initial, model_specification.initial, problems.initial),
                (model.state, model_specification.state, problems.state),
                (model.reward, (model_specification.reward,), [problems.reward]),
            )
        )

    @property
    def reported(self) -> list[ResponseResiduals]:
        """The residuals of the responses in `ModelSpecification.reported`."""
        return [*(self.initial if self.schema.is_single_decision else self.state), *self.reward]
