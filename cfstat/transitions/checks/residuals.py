"""Checks of a transition model, from its residuals."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from cfstat import tuning
from cfstat.core.checks import Check, Deviation, Status, get_status, grade_check
from cfstat.core.random import create_rng
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array
from cfstat.learners.base import PredictionInputs
from cfstat.learners.linear import NormalEquations
from cfstat.transitions import recursion
from cfstat.transitions.checks.binnings import (
    Binnings,
    bin_by_inputs,
    bin_by_time,
    bin_for_group_variance,
    bin_for_variance,
)
from cfstat.transitions.checks.independence import check_independence
from cfstat.transitions.checks.standardised import ModelResiduals, ResponseResiduals
from cfstat.transitions.checks.statistics import ScoreTests
from cfstat.transitions.problems import compute_digest

_MEAN_ERROR_MESSAGE = "The mean residual is {:.2f} SD from 0"


def run_model_checks(model_residuals: ModelResiduals) -> list[Check]:
    """Return every residual check of the model.

    A resolving state is not rebuilt, so its model affects only value estimates and its check is not decisive. With
    fixed arms the same holds for every state after entry, which no decision reads.
    """
    schema = model_residuals.schema
    initial, state = (
        [residuals for residuals in stage_residuals if residuals.problem.name not in schema.resolving]
        for stage_residuals in (model_residuals.initial, model_residuals.state)
    )
    has_later_decisions = not (schema.is_single_decision or schema.has_fixed_arms)
    state = state if has_later_decisions else []
    mean, spread, shape, serial_dependence, drift = run_repairable_checks([*state, *initial])
    correlation = grade_check(
        "noise correlation",
        [*_test_noise_correlation(initial), *_test_noise_correlation(state)],
        0.12,
        "The correlation of two states' noise in one group is {:.2f} from that in all",
        "States are rebuilt one at a time, so this carries z. Declare their causal order with order=.",
    )
    checks = [mean, spread, shape, correlation, *[serial_dependence, drift] * has_later_decisions]
    checks += [
        check_independence(model_residuals, [*initial, *state]),
        _check_counterfactual_range(model_residuals),
        check_reward_model(model_residuals.reward),
    ]
    if unused := [residuals for residuals in model_residuals.state if residuals not in state]:
        worst = max(run_repairable_checks(unused), key=lambda check: check.status.severity)
        checks.append(
            replace(worst, check="later states" if schema.has_fixed_arms else "resolving states", decisive=False)
        )
    return checks


def check_reward_model(reward: list[ResponseResiduals]) -> Check:
    """Return the non-decisive check of the reward model's mean; `reward` is empty if the reward has no noise."""
    deviations = [deviation for residuals in reward for deviation in _test_reward_residuals(residuals)]
    return grade_check(
        "reward model",
        deviations,
        0.15,
        _MEAN_ERROR_MESSAGE,
        f"Values may be biased. {_format_formula_advice(reward)}",
        decisive=False,
    )


def run_repairable_checks(responses: list[ResponseResiduals]) -> list[Check]:
    """Return the checks that test each of `responses` separately, and that a larger model of it can satisfy."""
    transitions = [residuals for residuals in responses if residuals.problem.source.with_action]
    noise_advice = 'Use noise="auto" or "quantile".'
    primary_responses = transitions or responses
    if all(residuals.specification.requested_noise != "additive" for residuals in primary_responses):
        noise_advice = "No candidate noise model passes. Recode the column, or declare its type with kinds=."
    by_response = [_get_repairable_deviations(residuals) for residuals in responses]
    mean, spread, group_spread, distribution, serial_dependence, drift = (
        [deviation for deviations in by_response for deviation in deviations[index]] for index in range(6)
    )
    return [
        grade_check(
            "residual mean",
            mean,
            0.1,
            _MEAN_ERROR_MESSAGE,
            _format_formula_advice(primary_responses),
        ),
        grade_check(
            "residual spread",
            spread + group_spread,
            0.12,
            "The noise's spread differs from its average by a fraction of {:.2f}",
            f"Unequal spread carries z into the rebuilt states. {noise_advice}",
        ),
        grade_check(
            "residual distribution",
            distribution,
            0.07,
            "The noise's distribution function in one group is {:.2f} from that of all",
            f"People do not keep their rank from group to group under this model. {noise_advice}",
        ),
        grade_check(
            "serial dependence",
            serial_dependence,
            0.1,
            "Residuals have a correlation of {:.2f} with the step before",
            "The formula omits relevant history. "
            + _format_history_advice(transitions, "Look for a state or covariate that is missing."),
        ),
        grade_check(
            "drift over time",
            drift,
            0.1,
            _MEAN_ERROR_MESSAGE,
            "The dynamics change over time. " + _format_history_advice(transitions, "Audit each period alone."),
        ),
    ]


def _get_repairable_deviations(residuals: ResponseResiduals) -> tuple[list[Deviation], ...]:
    """Return the deviations of each repairable test, cached with the table, since a selected model is checked again."""
    source = residuals.problem.source
    responses = [residuals]
    transitions = responses * source.with_action
    digest = compute_digest(residuals.row_index, residuals.scores, residuals.fitted)
    return source.rows.cache.get_or_compute(
        ("deviations", source.schema, source.smoothing, residuals.label, residuals.specification.formula, digest),
        lambda: (
            _test_binned_means(responses, _get_scores, bin_by_inputs),
            _test_binned_means(responses, _compute_relative_spread, bin_for_variance),
            _test_binned_means(responses, _compute_relative_spread, bin_for_group_variance, between_levels=True),
            _collect_deviations(responses, _test_distribution_by_level),
            _collect_deviations(transitions, _test_serial_dependence),
            _test_binned_means(transitions, _get_scores, bin_by_time),
        ),
    )


def _format_history_advice(responses: list[ResponseResiduals], fallback_advice: str) -> str:
    """Return the advice to use "auto", or `fallback_advice` if the repair of all `responses` was already tried."""
    if all(
        residuals.specification.is_auto_selected and residuals.specification.repairs is not None
        for residuals in responses
    ):
        return f"No candidate formula passes. {fallback_advice}"
    # Adding a single term manually, such as a trend, can increase the bias: such terms often vary by group and action.
    return 'Use the formula "auto" with history="auto", which adds the terms that lower the held-out loss.'


def _format_formula_advice(responses: list[ResponseResiduals]) -> str:
    """Return the advice for a misspecified mean, which depends on whether all `responses` used "auto"."""
    if all(residuals.specification.is_auto_selected for residuals in responses):
        return 'No candidate formula fits. Specify a formula, try model="nn", or look for a missing state.'
    return 'Add the missing spline or interaction to the formula, or use "auto".'


def _collect_deviations(
    responses: list[ResponseResiduals], run_test: Callable[[ResponseResiduals], Iterator[Deviation]]
) -> list[Deviation]:
    """Return the deviations that `run_test` yields for each of `responses`, labelled with the response's column."""
    return [
        deviation._replace(column=residuals.problem.name)
        for residuals in responses
        for deviation in run_test(residuals)
    ]


def _get_scores(residuals: ResponseResiduals) -> Array:
    return residuals.scores


def _compute_relative_spread(residuals: ResponseResiduals) -> Array:
    return np.abs(residuals.scores) / np.average(np.abs(residuals.scores), weights=residuals.tests.weights) - 1


def _test_binned_means(
    responses: list[ResponseResiduals],
    compute_values: Callable[[ResponseResiduals], Array],
    generate_binnings: Callable[[ResponseResiduals], Binnings],
    between_levels: bool = False,
) -> list[Deviation]:
    """Test that `compute_values` has mean 0 in every binning of each of `responses`.

    With `between_levels`, the bin means pooled over levels are subtracted, since a shared pattern does not carry z.
    """
    deviations = []
    for residuals in responses:
        values = compute_values(residuals)
        weights = residuals.tests.weights
        for description, bins in generate_binnings(residuals):
            pooled_means = (
                np.bincount(bins, values * weights)[bins] / np.bincount(bins, weights)[bins] if between_levels else 0
            )
            size, p_value = residuals.tests.test_bin_means(values - pooled_means, bins)
            location = f"{residuals.label}, {'by group and ' * between_levels}{description}"
            deviations.append(Deviation(size, p_value, location, residuals.problem.name))
    return deviations


def _test_noise_correlation(responses: list[ResponseResiduals]) -> Iterator[Deviation]:
    """Test the 3 pairs of states whose noise correlation differs most between levels, with a Bonferroni correction."""
    if len(responses) < 2:
        return
    source = responses[0].problem.source
    noise = np.full((len(responses), len(source.index)), np.nan)
    z = source.observations.z
    for row, residuals in zip(noise, responses):
        row[residuals.problem.position] = np.clip(residuals.scores, -3, 3)
    for code in np.unique(z):  # standardise, since other checks test the mean and the spread
        level_noise = np.ma.masked_invalid(noise[:, z == code])
        noise[:, z == code] = (level_noise.anom(axis=1) / level_noise.std(axis=1, keepdims=True)).filled(np.nan)
    zero_filled = np.nan_to_num(noise)
    pooled_correlation = zero_filled @ zero_filled.T / len(z)
    noise_by_level = (zero_filled[:, z == code] for code in np.unique(z))
    heterogeneity = sum(
        (level_noise @ level_noise.T - pooled_correlation * level_noise.shape[1]) ** 2 / level_noise.shape[1]
        for level_noise in noise_by_level
    )
    first, second = np.triu_indices(len(noise), 1)
    tested_pairs = np.argsort(-np.asarray(heterogeneity)[first, second])[:3]
    for i, j in zip(first[tested_pairs], second[tested_pairs]):
        observed_index = np.flatnonzero(~np.isnan(noise[i] * noise[j]))
        if len(observed_index):
            products = (noise[i] * noise[j])[observed_index]
            person = source.rows.person[source.index[observed_index]]
            tests = ScoreTests(z[observed_index], person, source.rows.sampling_design)
            size, p_value = tests.test_bin_means(tests.centre_values(products))
            location = f"{responses[i].label} and {responses[j].label}"
            yield Deviation(size, p_value * len(first) / len(tested_pairs), location, responses[j].problem.name)


def _test_reward_residuals(residuals: ResponseResiduals) -> list[Deviation]:
    """Return the deviations of the reward's mean.

    A reward may be noiseless, so its errors are measured in half its own SD if that exceeds the residual SD.
    """
    values = residuals.problem.response.values
    scale = (
        min(1.0, 2 * (values - residuals.fitted).std() / values.std())
        if residuals.specification.noise == "additive"
        else 1.0
    )
    deviations = _test_binned_means(
        [residuals],
        lambda residuals: residuals.scores * scale,
        lambda residuals: iter([*bin_by_inputs(residuals), *bin_by_time(residuals)]),
    )
    return deviations + [
        deviation._replace(size=deviation.size * scale) for deviation in _test_reward_confounding(residuals)
    ]


def _test_distribution_by_level(residuals: ResponseResiduals) -> Iterator[Deviation]:
    """Test that the residuals' distribution function is equal in all levels, at five pooled quantiles."""
    for cutpoint in np.quantile(residuals.scores, [0.1, 0.3, 0.5, 0.7, 0.9]):
        yield Deviation(
            *residuals.tests.test_bin_means(residuals.tests.centre_values(1.0 * (residuals.scores <= cutpoint))),
            residuals.label,
        )


def _test_serial_dependence(residuals: ResponseResiduals) -> Iterator[Deviation]:
    """Test that the residuals are uncorrelated with earlier rows, given the terms of the formula."""
    rows = residuals.problem.source.rows
    schema = residuals.problem.source.schema
    response = residuals.problem.response
    has_previous = (
        (rows.step[residuals.row_index] > 0)
        & rows.is_complete[residuals.row_index - 1]
        & rows.has_action[residuals.row_index - 1]
    )
    if has_previous.sum() < 20:
        return
    actions = np.arange(len(schema.actions))
    state_index = schema.state_names.index(residuals.problem.name)
    action_indicators = residuals.problem.observations.action[:, None] == actions

    def build_lagged_inputs(lag: int) -> Array:
        """Return the centred states and action indicators `lag` steps earlier, with 0 where they are missing."""
        row = np.maximum(residuals.row_index - lag, 0)
        is_observed = (
            has_previous & (rows.step[residuals.row_index] >= lag) & rows.is_complete[row] & rows.has_action[row]
        )
        values = np.column_stack([rows.observations.state[row], rows.observations.action[row, None] == actions[1:]])
        return np.where(
            is_observed[:, None], values - (values[is_observed].mean(axis=0) if is_observed.any() else 0), 0
        )

    lagged = build_lagged_inputs(1)
    crossed_states = range(min(len(schema.states), tuning.RESIDUAL_PAIRED_VARIABLES))
    crossed_inputs = lagged[:, np.unique([state_index, *crossed_states, *range(len(schema.states), lagged.shape[1])])]
    blocks = {
        "with the states and action": np.column_stack(
            [lagged, np.abs(lagged[:, state_index]), lagged[:, state_index, None] * action_indicators]
        ),
        "under some action": (
            crossed_inputs[:, :, None] * action_indicators[:, None, 1 : 1 + tuning.RESIDUAL_PAIRED_VARIABLES]
        ).reshape(len(lagged), -1),
        "two steps back": build_lagged_inputs(2),
    }
    history = np.hstack(list(blocks.values()))
    history = np.where(has_previous[:, None], history - history[has_previous].mean(axis=0), 0) / (
        history[has_previous].std(axis=0) + 1e-300
    )
    regression = residuals.problem.get_regression(residuals.specification.formula)
    history_residuals = history - regression.compute_fitted_values(
        NormalEquations(regression.compute_gram(1.0 * has_previous)).solve(regression.compute_moment(history))
    )
    history_residuals[:, history_residuals[has_previous].std(axis=0) < 1e-6] = 0
    columns = np.split(history_residuals, np.cumsum([block.shape[1] for block in blocks.values()])[:-1], axis=1)
    has_next_residual = np.append((np.diff(residuals.row_index) == 1) & (np.diff(response.person) == 0), False)
    # Also test each level separately: dependence that differs between levels causes bias, and can cancel when pooled.
    subsets = {"": response.z >= 0} | {
        f" in {world!r}": response.z == code for code, world in enumerate(schema.world_labels)
    }
    for subset_label, in_subset in subsets.items():
        if len(index := np.flatnonzero(has_previous & in_subset)) >= 20:
            tests = residuals.tests.select_rows(index)
            for description, block in zip(blocks, columns):
                yield Deviation(
                    *tests.test_correlation(residuals.scores[index], block[index]),
                    f"{residuals.label}{subset_label}, {description}",
                )
        if len(index := np.flatnonzero(has_next_residual & in_subset)) >= 20:
            size_and_p_value = residuals.tests.select_rows(index).test_correlation(
                residuals.scores[index + 1], residuals.scores[index, None]
            )
            yield Deviation(*size_and_p_value, f"{residuals.label}{subset_label}, with its residual")


def _test_reward_confounding(residuals: ResponseResiduals) -> Iterator[Deviation]:
    """Test for confounding by earlier rewards, which requires that they predict both this reward and the action.

    Let m be the mean of a person's earlier residuals. Omitting it biases an action's effect by the slope of the
    residual on m, times that action's effect in a regression of m on the same formula.
    """
    person = residuals.problem.response.person
    observations = residuals.problem.observations
    tests = residuals.tests
    first_index = np.searchsorted(person, person)
    earlier_sum = np.cumsum(residuals.scores) - residuals.scores
    earlier_mean = (earlier_sum - earlier_sum[first_index]) / np.maximum(np.arange(len(person)) - first_index, 1)
    predictor = residuals.problem.get_regression(residuals.specification.formula).fit(earlier_mean)
    actions = np.unique(observations.action)
    by_action = np.array(
        [
            predictor.predict(PredictionInputs(observations.replace_fields(action=np.full(len(observations), action))))
            for action in actions
        ]
    )
    unexplained_mean = earlier_mean - predictor.predict(PredictionInputs(observations))
    if unexplained_mean.std() > 1e-6:
        slope = (tests.weights * unexplained_mean) @ residuals.scores / (tests.weights @ unexplained_mean**2)
        effect = np.ptp(np.average(by_action, axis=1, weights=tests.weights))
        reward_p_value = tests.test_correlation(residuals.scores, unexplained_mean[:, None])[1]
        action_p_value = tests.test_correlation(
            earlier_mean - by_action.mean(axis=0), 1.0 * (observations.action[:, None] == actions)
        )[1]
        location = f"{residuals.label}, by action, given the person's earlier rewards; make the last reward a state"
        yield Deviation(abs(slope) * effect, max(reward_p_value, action_p_value), location)


def _is_input_of_rebuilt_state(name: str, schema: Schema) -> bool:
    """Return True if the formula of any rebuilt state may read the state `name`."""
    rebuilt = [other for other in schema.state_names if other not in schema.resolving]
    return any(not schema.is_single_decision or name in dict(schema.parents).get(other, ()) for other in rebuilt)


def _check_counterfactual_range(model_residuals: ModelResiduals) -> Check:
    """Check the share of rebuilt states outside the observed range of their world's level, whose rows fit its model."""
    rows = model_residuals.rows
    schema = model_residuals.schema
    sample = rows.sample_people(tuning.SAMPLE_ROWS / 2, create_rng(model_residuals.seed, "range"))
    sample = sample.select_first_rows() if schema.has_fixed_arms else sample
    states = recursion.compute_counterfactual_states([model_residuals.model], sample)
    max_share = 0.0
    location = "no state is rebuilt"
    column = ""
    for code, world in enumerate(schema.world_labels):
        for j, name in enumerate(schema.state_names):
            if name in schema.resolving and not _is_input_of_rebuilt_state(name, schema):
                continue
            observed_values = rows.observations.state[rows.observations.z == code, j]
            is_other_level = (sample.observations.z != code) & ~np.isnan(sample.observations.state[:, j])
            rebuilt = states[code, is_other_level, j]
            weights = sample.sampling_design.weights[sample.person[is_other_level]]
            if len(rebuilt) and not np.isnan(observed_values).all():
                low = np.nanmin(observed_values)
                high = np.nanmax(observed_values)
                is_outside = np.abs(rebuilt - (low + high) / 2) > 0.51 * (high - low) + 1e-9 * abs(high)
                outside_share = float(np.average(is_outside, weights=weights))
                if outside_share >= max_share:
                    max_share = outside_share
                    location = f"{name!r} in the world of {world!r}"
                    column = name
    status = get_status(max_share > 0.1, max_share > 0.03)
    advice = (
        "Nothing to do."
        if status == Status.PASS
        else "They are extrapolated. Merge small groups, or restrict the audit to people whose states overlap."
    )
    message = (
        f"{max_share:.1%} of rebuilt states lie outside the range seen in their group "
        f"({location}; the limit is 10%). {advice}"
    )
    return Check("counterfactual range", status, message, max_share, 0.1, True, column=column)
