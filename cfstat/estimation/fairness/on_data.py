"""The CF metrics on logged data: the policies stay fixed while the evaluation model is refitted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from cfstat.core.parallel import SERIAL, Executor
from cfstat.data.description import format_accepted_differences
from cfstat.data.trajectories import Array
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.bootstrap import list_replicates
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.bootstrap import MetricBootstrap, MetricSamples
from cfstat.estimation.fairness.flips import estimate_flips
from cfstat.estimation.fairness.paths import estimate_path_effects
from cfstat.estimation.fairness.rates import ActionRates
from cfstat.estimation.fairness.result import Breakdowns, Disagreement, Fairness, build_disagreement
from cfstat.estimation.intervals import compute_error_limit, compute_percentile_interval, compute_step_limits

_ACTION_SOURCES = {"cf_metric": "the logged", "cumulative": "each world's own"}


def estimate_fairness_on_data(
    evaluation_model: EvaluationModel,
    policies: Sequence[AuditedPolicy],
    draws: int,
    level: float,
    executor: Executor = SERIAL,
    max_rows: float = np.inf,
) -> list[Fairness]:
    """Return each policy's metrics, from `draws` bootstrap replicates that each simulate at most `max_rows` rows."""
    results = {}
    for policy, bootstrap, samples in _sample_metrics(evaluation_model, policies, draws, executor, max_rows, True):
        logged, cumulative = map(
            partial(_summarise_metric, evaluation_model, bootstrap, level, draws), _ACTION_SOURCES, samples
        )
        if override := policy.describe_override(evaluation_model.schema):
            logged = replace(logged, method=f"{logged.method} {override}")
        results[policy] = Fairness(
            **vars(logged),
            cumulative=cumulative,
            by_action=_collect_rates(evaluation_model, samples[1]).build_table(evaluation_model.schema, level),
            constant=not any(metric.varies for metric in samples),
            _list_flips=partial(estimate_flips, evaluation_model, policy),
            _estimate_paths=partial(estimate_path_effects, evaluation_model, policy, draws, level),
        )
    return [results[policy] for policy in policies]


def estimate_published_metrics(
    evaluation_model: EvaluationModel, policies: Sequence[AuditedPolicy], draws: int, level: float, max_rows: float
) -> list[Disagreement]:
    """Return the metric along the logged actions that `estimate_fairness_on_data` gives, at less than half its cost."""
    results = {
        policy: _summarise_metric(evaluation_model, bootstrap, level, draws, "cf_metric", samples[0])
        for policy, bootstrap, samples in _sample_metrics(evaluation_model, policies, draws, SERIAL, max_rows, False)
    }
    return [results[policy] for policy in policies]


def _sample_metrics(
    evaluation_model: EvaluationModel,
    policies: Sequence[AuditedPolicy],
    draws: int,
    executor: Executor,
    max_rows: float,
    with_cumulative: bool,
) -> Iterator[tuple[AuditedPolicy, MetricBootstrap, list[MetricSamples]]]:
    """Yield each of `policies`, those that are input-independent first, with its bootstrap and its metrics' samples."""
    for is_blind in (True, False):
        selected = [policy for policy in policies if policy.is_input_independent == is_blind]
        bootstrap = MetricBootstrap(evaluation_model, selected, max_rows, with_cumulative)
        if selected and not is_blind:  # a blind policy's metrics are 0 under any model
            bootstrap.extend(list_replicates(draws), executor)
        for index, policy in enumerate(selected):
            yield policy, bootstrap, bootstrap.get_samples(index)


def _collect_rates(evaluation_model: EvaluationModel, samples: MetricSamples) -> ActionRates:
    return ActionRates(samples.replicates.rates, np.bincount(evaluation_model.rows.level))


def _summarise_metric(
    evaluation_model: EvaluationModel,
    bootstrap: MetricBootstrap,
    level: float,
    draws: int,
    term: str,
    samples: MetricSamples,
) -> Disagreement:
    """Return one metric's intervals, overall and in each breakdown."""
    replicates = samples.replicates.disagreement
    best_fit = samples.best_fit.disagreement
    lower_limits = best_fit - compute_error_limit(samples.errors, level)
    gap_limits = _collect_rates(evaluation_model, samples).compute_gap_limits(level)

    def summarise_worst_pair(subset: slice) -> pd.DataFrame:
        limits = lower_limits[:, subset].max(axis=0)
        return compute_percentile_interval(
            replicates[:, :, subset].max(axis=1), best_fit[:, subset].max(axis=0), level, limits
        )

    def apply_gap_limits(table: pd.DataFrame, limits: Array | float) -> pd.DataFrame:
        return table.assign(conf_low=np.minimum(np.maximum(table["conf_low"], limits), table["estimate"]))

    cells = bootstrap.cells
    by_cell = summarise_worst_pair(cells.steps_and_periods)
    unit_counts = bootstrap.count_effective_units(samples)[by_cell.index]
    by_cell["simultaneous_low"] = compute_step_limits(by_cell["conf_low"].to_numpy(), unit_counts, level)
    periods = by_cell.loc[cells.step_count :]
    tables = Breakdowns(
        apply_gap_limits(summarise_worst_pair(slice(1)), gap_limits.max()).iloc[0],
        apply_gap_limits(
            compute_percentile_interval(replicates[:, :, 0], best_fit[:, 0], level, lower_limits[:, 0]), gap_limits
        ),
        by_cell.loc[: cells.step_count - 1],
        periods.set_axis(cells.period_starts[periods.index - cells.step_count]),
        summarise_worst_pair(cells.groups),
    )
    unit = "clusters" if evaluation_model.rows.sampling_design.is_clustered else "people"
    method = (
        f"On data, along {_ACTION_SOURCES[term]} actions; {draws} resamples of {unit}, with the evaluation model "
        f"refitted in each. {format_accepted_differences(evaluation_model.schema)}"
    )
    plug_in = float(best_fit[:, 0].max())
    return build_disagreement(
        tables,
        evaluation_model.schema,
        term=term,
        level=level,
        method=method.strip(),
        floor=samples.floor,
        plug_in=plug_in,
    )
