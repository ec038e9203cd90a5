"""The check "z predictable": each state's noise must be independent of z, given the history with z's effect removed.

That history holds the rebuilt states, the earlier noise, the other states' noise of the same step, the actions, the
covariates and the time. By the chain rule this covers a person's whole sequence of noises. A pattern in the noise that
all levels share passes, unless it follows a state that z shifts: it then differs by level at the same rebuilt state.
"""

from collections.abc import Iterator

import numpy as np
lazy from scipy.special import ndtri

from cfstat import tuning
from cfstat.core.checks import Check, Deviation, grade_check
from cfstat.core.random import create_rng
from cfstat.data.binning import compute_midranks
from cfstat.data.trajectories import MISSING_CODE, Array
from cfstat.transitions import recursion
from cfstat.transitions.checks.standardised import ModelResiduals, ResponseResiduals
from cfstat.transitions.checks.witness import build_partitions, measure_group_difference

INDEPENDENCE_CHECK = "z predictable"


def check_independence(model_residuals: ModelResiduals, responses: list[ResponseResiduals]) -> Check:
    """Return the check for `responses`, the rebuilt initial and next states of `model_residuals`."""
    remedy = 'Use "auto" for the formulas and the noise.'
    if all(
        response.specification.is_auto_selected and response.specification.requested_noise != "additive"
        for response in responses
    ):
        remedy = (
            "Follow the advice of any other check that failed, or else look for a state or covariate that is missing."
        )
    sample = _NoiseSample(model_residuals, responses)
    return grade_check(
        INDEPENDENCE_CHECK,
        [deviation for response in responses for deviation in sample.measure_deviations(response)],
        tuning.NOISE_DIFFERENCE_LIMIT,
        "Given the history, the noise of held-out people differs between groups by {:.2f} SD",
        f"What is left after preprocessing still carries z. {remedy}",
        fail_level=tuning.NOISE_TEST_LEVEL,
    )


def _compute_moment_basis(noise: Array, weights: Array) -> Array:
    """Return orthonormal polynomials of the noise's normal scores, of shape (`tuning.NOISE_MOMENTS`, rows).

    They measure location, spread, skew and tails. The scores are clipped, so that no row dominates a statistic.
    """
    normal_scores = ndtri(compute_midranks(noise, weights)).clip(
        -tuning.NOISE_TEST_MAX_SCORE, tuning.NOISE_TEST_MAX_SCORE
    )
    sqrt_weights = np.sqrt(weights / weights.sum())
    powers = np.vander(normal_scores, tuning.NOISE_MOMENTS + 1, increasing=True)
    return np.linalg.qr(powers * sqrt_weights[:, None]).Q[:, 1:].T / sqrt_weights


class _NoiseSample:
    """At most `tuning.SAMPLE_ROWS` rows, with each state's noise and its value in every world."""

    def __init__(self, model_residuals: ModelResiduals, responses: list[ResponseResiduals]) -> None:
        self._schema = schema = model_residuals.schema
        rng = create_rng(0, "independence")  # fixed, so that a bound and an audit with another seed agree
        max_rows = min(tuning.SAMPLE_ROWS, tuning.NOISE_TEST_REBUILT_ROWS / len(schema.levels))
        people, self._rows = model_residuals.rows.sampling_design.sample_people(max_rows, rng)
        noise = np.full((len(schema.states), len(model_residuals.rows)), np.nan)
        for response in responses:
            row = response.row_index + response.problem.source.with_action
            noise[schema.state_names.index(response.problem.name), row] = response.scores
        self._noise = noise[:, model_residuals.rows.get_row_indices(people)]  # (states, rows); NaN where a row has none
        self._states = model_residuals.model.state.clip_to_support(
            recursion.compute_counterfactual_states([model_residuals.model], self._rows, rng)
        )
        self._fold = self._rows.sampling_design.assign_folds(2, rng)
        self._priority = rng.random(self._rows.people)[self._rows.sampling_design.person_rank]

    def measure_deviations(self, response: ResponseResiduals) -> Iterator[Deviation]:
        """Yield one deviation for each level against the others, or a single one if there are two levels."""
        rows = self._rows
        sampling_design = self._rows.sampling_design
        state = self._schema.state_names.index(response.problem.name)
        is_transition = response.problem.source.with_action
        has_noise = ~np.isnan(self._noise[state]) & ((rows.step > 0) == is_transition)
        level_sizes = np.bincount(rows.level, minlength=len(self._schema.levels))
        levels_by_size = np.argsort(level_sizes, kind="stable")
        for level in levels_by_size[: 1 if len(level_sizes) == 2 else None].tolist():
            control_share = (
                tuning.NOISE_TEST_CONTROL_RATIO * level_sizes[level] / max(rows.people - int(level_sizes[level]), 1)
            )
            index = np.flatnonzero(has_noise & ((rows.level == level) | (self._priority < control_share))[rows.person])
            in_level = rows.observations.z[index] == level
            if min(in_level.sum(), (~in_level).sum()) < 2 * tuning.MIN_PATTERN_ROWS:
                continue
            person = rows.person[index]
            weights = sampling_design.weights[person]
            worlds = (level, int(levels_by_size[levels_by_size != level][-1]))
            inputs = self._collect_history(state, index, worlds) if is_transition else {}
            inputs |= self._collect_step_inputs(state, index, level)
            targets = _compute_moment_basis(self._noise[state, index], weights)
            difference = measure_group_difference(
                targets,
                in_level,
                build_partitions(inputs),
                weights,
                sampling_design.unit_index[person],
                self._fold[person],
            )
            location = f"{response.label} in {self._schema.world_labels[level]!r}"
            if difference.input_names:
                location += f", by {' and '.join(difference.input_names)}"
            yield Deviation(difference.size, difference.p_value, location, response.problem.name)

    def _collect_history(self, state: int, index: Array, worlds: tuple[int, int]) -> dict[str, Array]:
        """Return the inputs that precede the rows `index`, by description. `worlds` begins with the tested level."""
        rows = self._rows
        names = self._schema.state_names
        previous_index = index - 1
        noise = self._noise[state].clip(-tuning.MAX_NORMAL_SCORE, tuning.MAX_NORMAL_SCORE)
        action = rows.observations.action
        other_states = [other for other in range(len(names)) if other != state]
        rebuilt = {f"the last {names[j]!r}": self._states[worlds[0], previous_index, j] for j in (state, *other_states)}
        return {
            "the action": action[previous_index],
            **dict(list(rebuilt.items())[: tuning.RESIDUAL_PAIRED_VARIABLES // 2]),
            "the size of its earlier noise": self._compute_running_mean(np.abs(noise))[previous_index],
            "the step": rows.step[index],
            "its last noise": np.nan_to_num(noise[previous_index]),
            "the mean of its earlier noise": self._compute_running_mean(noise)[previous_index],
            f"the last {names[state]!r} in another world": self._states[worlds[1], previous_index, state],
            "the action before": np.where(rows.step[previous_index] > 0, action[previous_index - 1], MISSING_CODE),
            "the earlier actions": self._compute_running_mean(np.where(rows.has_action, action, np.nan))[
                previous_index
            ],
            **rebuilt,
        }

    def _collect_step_inputs(self, state: int, index: Array, world: int) -> dict[str, Array]:
        """Return the inputs of the rows `index` themselves that `state` does not cause, by description."""
        schema = self._schema
        observations = self._rows.observations
        names = schema.state_names
        other_states = [other for other in range(len(names)) if other != state][: tuning.RESIDUAL_PAIRED_VARIABLES]
        return {
            **{repr(names[j]): self._states[world, index, j] for j in schema.get_parent_indices(names[state])},
            **{repr(variable.name): observations.covariates[index, j] for j, variable in enumerate(schema.covariates)},
            **{f"the noise of {names[j]!r}": np.nan_to_num(self._noise[j, index]) for j in other_states},
            "the time of entry": observations.time[self._rows.first_rows][self._rows.person[index]],
        }

    def _compute_running_mean(self, values: Array) -> Array:
        """Return each person's mean of the centred `values` up to each row, skipping NaN. Two rows of 0 shrink it."""
        is_known = ~np.isnan(values)
        terms = np.array([np.where(is_known, values - values[is_known].mean(), 0), is_known])
        totals = terms.cumsum(axis=1)
        sums, counts = totals - (totals - terms)[:, self._rows.first_rows[self._rows.person]]
        return np.round(sums / (counts + 2), 8)  # equal histories must tie despite the cumulative sum's rounding error
