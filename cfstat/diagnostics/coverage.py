"""Checks of data coverage: group sizes, action overlap, action availability and dropout."""

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.checks import Check, Deviation, Status, get_status, grade_check
from cfstat.core.errors import format_list
from cfstat.core.random import create_rng
from cfstat.data.disclosure import count_people, find_suppressed_counts, format_count
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.policies import Policy
from cfstat.transitions.checks.statistics import ScoreTests
from cfstat.transitions.worlds import sample_worlds


def check_group_sizes(evaluation_model: EvaluationModel) -> Check:
    """Fail if the smallest group has too few people in the transition model, and warn if it has under 30."""
    rows = evaluation_model.rows
    schema = evaluation_model.schema
    modelled_people = np.unique(evaluation_model.problems.reported[0].response.person)
    group_sizes = np.bincount(rows.level[modelled_people], minlength=len(schema.levels))
    status = get_status(group_sizes.min() < tuning.MIN_GROUP_SIZE, group_sizes.min() < tuning.SMALL_GROUP_SIZE)
    size_text = (
        f"{group_sizes.min():,}" if group_sizes.min() >= tuning.MIN_CELL_SIZE else f"fewer than {tuning.MIN_CELL_SIZE}"
    )
    message = f"The smallest group, {schema.world_labels[group_sizes.argmin()]!r}, has {size_text} people"
    message += ". " if schema.is_single_decision else " with a transition. "
    small_groups = format_list(
        world for world, size in zip(schema.world_labels, group_sizes) if size < tuning.SMALL_GROUP_SIZE
    )
    advice = (
        "Nothing to do."
        if status == Status.PASS
        else f"Little can be said about {small_groups}: collect more people, or merge levels."
    )
    return Check(
        "small groups",
        status,
        message + advice,
        float(group_sizes.min()) * (group_sizes.min() >= tuning.MIN_CELL_SIZE),
        tuning.MIN_GROUP_SIZE,
        True,
    )


def _count_decisions(rows: Trajectories, schema: Schema, weights: Array | None = None) -> Array:
    """Return the number of logged decisions, of shape (levels, actions), or their total of the people's `weights`."""
    index = rows.decision_rows
    cell = rows.observations.z[index].astype(np.intp) * len(schema.actions) + rows.observations.action[index]
    row_weights = None if weights is None else weights[rows.person[index]]
    return np.bincount(cell, row_weights, len(schema.levels) * len(schema.actions)).reshape(len(schema.levels), -1)


def build_overlap_table(evaluation_model: EvaluationModel) -> pd.DataFrame:
    """Return the count and share of logged decisions by group and action, with small cells suppressed."""
    counts = _count_decisions(evaluation_model.rows, evaluation_model.schema)
    schema = evaluation_model.schema
    index = pd.MultiIndex.from_product([schema.world_labels, schema.actions], names=["group", "action"])
    totals = _count_decisions(evaluation_model.rows, schema, evaluation_model.rows.sampling_design.weights) + 1e-12
    shares = (totals / totals.sum(axis=1, keepdims=True)).round(9)
    table = pd.DataFrame({"decisions": pd.array(counts.ravel(), "Int64"), "share": shares.ravel()}, index=index)
    observations = evaluation_model.rows.observations.take(evaluation_model.rows.decision_rows)
    person = evaluation_model.rows.person[evaluation_model.rows.decision_rows]
    person_counts = count_people(observations.z * len(schema.actions) + observations.action, person, counts.size)
    table.loc[find_suppressed_counts(person_counts.reshape(counts.shape)).ravel()] = np.nan
    return table.reset_index()


def check_overlap(
    evaluation_model: EvaluationModel, behaviour_policy: Policy, switches: dict[str, tuple[float, str]]
) -> Check:
    """Check that each level has logged every common action, and in states like those of its counterfactual world.

    This is required because every world replays the logged actions. `switches` maps each policy to the share of people
    for whom it makes an unsupported switch between two actions, and a description of the most frequent one. Groups that
    are too small to report are covered by `check_group_sizes`.
    """
    rows = evaluation_model.rows
    schema = evaluation_model.schema
    rng = create_rng(evaluation_model.seed, "overlap")
    group_sizes = np.bincount(rows.level[np.unique(rows.person[rows.has_action])], minlength=len(schema.levels))
    reportable_levels = np.flatnonzero(group_sizes >= tuning.MIN_CELL_SIZE)
    if not len(reportable_levels):
        return Check(
            "overlap",
            Status.FAIL,
            f"No group has {tuning.MIN_CELL_SIZE} people with a decision. Collect more.",
            1.0,
            0.1,
            True,
        )
    counts = _count_decisions(rows, schema)[reportable_levels]
    is_common_action = counts.sum(axis=0) >= tuning.RARE_ACTION_SHARE * counts.sum()
    level, action = np.unravel_index(np.where(is_common_action, counts, counts.max() + 1).argmin(), counts.shape)
    min_count = int(counts[level, action])
    sample = rows.sample_people(tuning.SAMPLE_ROWS / 2, rng)
    index = sample.decision_rows
    world_tables = sample_worlds(evaluation_model.model, sample, rng)
    unsupported_masks = (
        behaviour_policy.compute_probabilities(world_tables[code])[sample.observations.action[index], index]
        < tuning.COVERAGE_MIN_PROBABILITY
        for code in reportable_levels
    )
    unsupported_share = max(
        float(np.average(mask, weights=sample.sampling_design.weights[sample.person[index]]))
        for mask in unsupported_masks
    )
    data_fails = min_count < tuning.MIN_ACTION_DECISIONS or unsupported_share > 0.1
    switching_policies = [name for name in switches if switches[name][0] > 0.1]
    worst_policy = max(switches, key=lambda name: switches[name][0])
    switch_share, switch_description = switches[worst_policy]
    status = get_status(
        data_fails or bool(switching_policies),
        min_count < 3 * tuning.MIN_ACTION_DECISIONS or max(unsupported_share, switch_share) > 0.03 or not counts.all(),
    )
    message = (
        f"The group {schema.world_labels[reportable_levels[level]]!r} took the action {schema.actions[action]!r} "
        f"{format_count(min_count)} times (at least {tuning.MIN_ACTION_DECISIONS} are needed), and in one world "
        f"{unsupported_share:.1%} of the logged actions have a near-zero probability in their state "
        "(the limit is 10%). "
    )
    if switch_share > 0.03:
        switch_message = (
            f"The policy {worst_policy!r} moves {switch_share:.0%} of people by a switch that is almost never logged "
            f"({switch_description}). "
        )
        message = message + switch_message if data_fails else switch_message + message
    advice = (
        "Nothing to do."
        if status == Status.PASS
        else "The action's effect there is extrapolated. Merge actions or levels, or log more varied decisions."
    )
    return Check(
        "overlap",
        status,
        message + advice,
        max(unsupported_share, switch_share),
        0.1,
        True,
        () if data_fails else tuple(switching_policies),
    )


def check_availability(rows: Trajectories, schema: Schema) -> Check:
    """Test whether the availability of an action differs between groups.

    An availability column is held fixed in every world, which is invalid if it depends on z or on a state that z
    affects.
    """
    index = rows.decision_rows
    deviations = []
    for (_, name), column in zip(schema.availability, rows.observations.available[index].T):
        tests = ScoreTests(rows.observations.z[index], rows.person[index], rows.sampling_design)
        deviations.append(Deviation(*tests.test_bin_means(tests.centre_values(1.0 * column)), repr(name)))
    return grade_check(
        "availability by group",
        deviations,
        0.025,
        "The share of decisions at which an action is available is, in one group, {:.2f} from that in all",
        "The CF metric does not count that. Write it as a rule on the state, if need be with the column as a state.",
    )


def check_dropout(rows: Trajectories, schema: Schema) -> Check:
    """Test whether follow-up differs between groups.

    A terminal event is not dropout: it censors the time to dropout, as in a reverse Kaplan-Meier estimate.
    """
    step_count = int(np.sort(rows.lengths)[-min(tuning.MIN_CELL_SIZE, rows.people)])
    large_levels = np.flatnonzero(np.bincount(rows.level) >= tuning.MIN_GROUP_SIZE)
    index = np.flatnonzero(
        ~rows.is_terminal & (rows.step < step_count - 1) & np.isin(rows.observations.z, large_levels)
    )
    deviations = [Deviation(0.0, 1.0, "no two groups differ")]
    if len(large_levels) > 1 and len(index):
        tests = ScoreTests(rows.observations.z[index], rows.person[index], rows.sampling_design)
        step = rows.step[index]
        z = rows.observations.z[index]
        has_next_row = rows.has_next_row[index]
        is_next_observed = has_next_row & np.roll(rows.has_known_state | rows.is_terminal, -1)[index]

        def compute_retention(is_retained: Array, is_selected: Array) -> Array:
            """Return the weighted share retained at each step among the selected rows; 1 if none is at risk."""
            lost_weight, total_weight = (
                np.bincount(step[is_selected], (tests.weights * factor)[is_selected], step_count - 1)
                for factor in (~is_retained, 1.0)
            )
            return 1 - lost_weight / (total_weight + 1e-300)

        follow_up_shares = {}  # by group: the mean share of steps that are observed
        for code in large_levels:
            survival = np.cumprod(np.r_[1, compute_retention(has_next_row, z == code)[:-1]])
            observed_probabilities = survival * compute_retention(is_next_observed, z == code)
            follow_up_shares[schema.world_labels[code]] = float((1 + observed_probabilities.sum()) / step_count)
        lowest_group = min(follow_up_shares, key=follow_up_shares.__getitem__)
        highest_group = max(follow_up_shares, key=follow_up_shares.__getitem__)
        location = (
            f"{lowest_group!r} is observed at {follow_up_shares[lowest_group]:.0%} of the times and "
            f"{highest_group!r} at {follow_up_shares[highest_group]:.0%}"
        )
        if follow_up_shares[highest_group] > follow_up_shares[lowest_group]:
            deviations = [
                Deviation(
                    follow_up_shares[highest_group] - follow_up_shares[lowest_group],
                    tests.test_bin_means(is_next_observed - compute_retention(is_next_observed, z >= 0)[step])[1],
                    location,
                )
            ]
    # Every world keeps the person's observed pattern of missing values. That hides unfairness if one group has more of
    # them, so a failure is then decisive.
    weights = rows.sampling_design.weights[rows.person]
    level = rows.observations.z
    is_incomplete = ~rows.is_complete & rows.has_next_row
    missing_shares = np.bincount(level, weights * is_incomplete) / np.bincount(level, weights)
    is_large = np.bincount(rows.level) >= tuning.MIN_GROUP_SIZE
    return grade_check(
        "dropout by group",
        deviations,
        0.15,
        "Follow-up differs between groups by {:.2f}",
        "Results hold only if leaving depends on nothing but the recorded history. Find out why people left, or audit "
        "only the early steps, which all groups attend.",
        decisive=bool(not schema.has_fixed_arms and is_large.any() and np.ptp(missing_shares[is_large]) > 0.15),
    )
