"""`frontier`: the value that is attainable under each bound on the CF metric."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.errors import DataError, format_list
from cfstat.core.progress import show_progress
from cfstat.core.results import Estimate, Result, Summary, format_table
from cfstat.data.fingerprint import is_same_table
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.fairness.on_data import estimate_fairness_on_data
from cfstat.estimation.options import require_interval_options
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.optimization.candidates.generator import list_candidate_families
from cfstat.optimization.certification import LoggedMetrics
from cfstat.optimization.fitting import create_policy_config, learn_configured_policy
from cfstat.optimization.search import ConstrainedPolicySearch, get_value_evaluator
from cfstat.optimization.selection import ZERO_CF_METRIC, build_constant_policy
from cfstat.policies import Policy
from cfstat.policies.learning import resolve_panel
from cfstat.policies.rules import ScoreRule
from cfstat.policies.search_record import CONSTANT_CANDIDATE_INDEX, SearchSpecification
lazy from cfstat.plots import results

COLUMNS = ["policy", "tolerance", "cf_metric", "cf_low", "cf_high", "value", "value_low", "value_high"]


class _FrontierPoint(NamedTuple):
    label: str
    tolerance: float  # the least that the policy meets
    policy: Policy
    metric: Estimate


@dataclass(frozen=True, eq=False, repr=False)
class Frontier(Result):
    """Value against the CF metric, from the best constant action to the unbounded policy. Made by `frontier`.

    Attributes
    ----------
    policy : Policy
        What `fit_policy` returns for the same arguments.
    references : DataFrame
        The unaware and the full policy, with the columns of `tidy`.
    doubts : tuple of str
        As for a `Value`.
    """

    policy: Policy
    table: pd.DataFrame
    references: pd.DataFrame
    doubts: tuple[str, ...]

    def tidy(self) -> pd.DataFrame:
        """A row for each rule, by the least `tolerance` that it meets along the logged actions.

        The first is a constant and the last is unbounded.
        `policy` is "constant", "bounded" or "unbounded", or "chosen" for the one that `fit_policy` returns.
        `cf_low` to `cf_high` is the interval of
        `cf_metric`, and `value_low` to `value_high` that of `value`, which is estimated out of fold.
        """
        return self.table.copy()

    def plot(self) -> Any:
        """The frontier and the references, as a plotnine object."""
        assert self.policy.search_specification is not None
        return results.build_frontier_figure(
            pd.concat([self.table, self.references]), self.policy.search_specification.tolerance
        ).plot()

    def summary(self) -> Summary:
        """The frontier and the references, as text."""
        return Summary(
            "\n".join([*self._format_summary_lines(), "", format_table(pd.concat([self.table, self.references]))])
        )

    def _format_summary_lines(self) -> list[str]:
        doubt = [f"IN DOUBT: some values failed {format_list(self.doubts, len(self.doubts))}."] * bool(self.doubts)
        return [
            f"Frontier of {len(self.table)} rules, from a constant to the unbounded",
            *self.policy.certificate.notes,
            *doubt,
        ]


@show_progress("Tracing the frontier")
def frontier(data: Any, *, level: float = 0.95, draws: int = 100, **learning: Any) -> Frontier:
    """The value of a policy at each bound on its CF metric, with the unaware and the full policy beside it.

    Parameters
    ----------
    data : Panel or DataFrame
    level : float
        Of the intervals.
    draws : int
        Resamples of people for the CF metric.
    **learning
        Arguments of `fit_policy`, other than `method`. The rules are those of its search at that `tolerance`.

    Returns
    -------
    Frontier

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=200, seed=0)
    >>> values = cfstat.frontier(trial, draws=20).tidy().set_index("policy")["value"]
    >>> bool(values["chosen"] > values["constant"])
    True
    """
    require_interval_options(level, draws)
    if "method" in learning or learning.get("tolerance", 0) is None:
        raise DataError('frontier() requires the "fair" method and a tolerance. Leave out method= and tolerance=None.')
    context = AnalysisContext(resolve_panel(data, learning.get("transitions")), learning.pop("seed", 0))
    config = create_policy_config(**learning)
    policy = learn_configured_policy(context, config)
    search = ConstrainedPolicySearch.from_policy(policy, context)
    points = _list_frontier_points(search, policy, level, draws, with_new_searches=True)
    methods = "unaware", "full"
    configs = (replace(config, method=method, transitions="auto", ignore=()) for method in methods)
    references = [learn_configured_policy(search.context, reference) for reference in configs]
    audited = [search.context.wrap_policy(reference) for reference in references]
    metrics = estimate_fairness_on_data(search.refits.evaluation_model, audited, draws, level)
    points += map(_FrontierPoint, methods, (np.nan, np.nan), references, metrics)
    table, doubts = _build_table(search.context, points, level, policy.gamma, search.table.horizon)
    is_reference = table["policy"].isin(methods)
    return Frontier(policy, table[~is_reference], table[is_reference].reset_index(drop=True), doubts)


@show_progress("Tracing the frontier")
def build_audit_frontier(
    context: AnalysisContext, policies: Mapping[str, Any], level: float, draws: int, gamma: float, horizon: int
) -> pd.DataFrame:
    """Return the table of `Audit.frontier`, for the first of `policies` that was bounded on the table of `context`."""
    for name, policy in policies.items() if context.panel.has_rewards else ():
        if not isinstance(policy, Policy) or policy.bound is None:
            continue
        search = ConstrainedPolicySearch.from_policy(policy, context)
        has_same_paths = policy.schema.resolving == context.panel.schema.resolving
        if has_same_paths and is_same_table(policy.fingerprint, search.panel.rows):
            points = _list_frontier_points(
                search, policy, level, min(draws, tuning.MIN_CERTIFICATION_REPLICATES), with_new_searches=False
            )
            return _build_table(search.context, points, level, gamma, horizon)[0].assign(of=name)
    return pd.DataFrame(columns=[*COLUMNS, "of"])


def _list_frontier_points(
    search: ConstrainedPolicySearch, policy: Policy, level: float, draws: int, *, with_new_searches: bool
) -> list[_FrontierPoint]:
    """Return the constant, `policy`, other candidates that no fairer one beats, and the unbounded rule.

    Valuing a searched rule repeats the search on each fold. So without `with_new_searches`, searched rules are omitted
    unless `policy` is searched or constant.
    """
    specification = cast(SearchSpecification, policy.search_specification)
    chosen_index = specification.candidate_index
    if chosen_index == CONSTANT_CANDIDATE_INDEX:
        points = [_FrontierPoint("chosen", 0.0, policy, ZERO_CF_METRIC)]
    else:
        constant = build_constant_policy(search, specification.fallback)
        points = [_FrontierPoint("constant", 0.0, constant, ZERO_CF_METRIC)]
        # A search under another evaluation model may have given a slightly different rule.
        search.candidates[chosen_index] = cast(ScoreRule, policy.rule)
    metrics = LoggedMetrics(search).extend(draws, range(len(search.candidates)))
    tolerances = [metric.required_tolerance for metric in metrics.values()]
    for index in _select_undominated(search, tolerances, chosen_index, with_new_searches):
        estimate = metrics[index].build_estimate(level)
        label = "chosen" if index == chosen_index else "bounded" if index else "unbounded"
        candidate = policy if index == chosen_index else search.build_candidate_policy(index)
        points.append(_FrontierPoint(label, max(tolerances[index], estimate.conf_high), candidate, estimate))
    return points


def _select_undominated(
    search: ConstrainedPolicySearch, tolerances: list[float], chosen_index: int, with_new_searches: bool
) -> list[int]:
    """Return candidate indices by increasing `tolerances`, ending with 0, the unbounded rule."""
    families = list_candidate_families(search.specification.depth)
    uses_all_families = with_new_searches or chosen_index == CONSTANT_CANDIDATE_INDEX
    eligible_families = set(families) if uses_all_families else {families[0], families[chosen_index]}
    considered = {max(chosen_index, 0)}
    for family, share in product(eligible_families, tuning.FRONTIER_SHARES):
        within = (
            i
            for i, tolerance in enumerate(tolerances)
            if families[i] == family and 0 < tolerance <= share * tolerances[0]
        )
        considered.add(next(within, 0))
    selected = []
    best_value = search.estimate_value(CONSTANT_CANDIDATE_INDEX)
    for index in sorted(considered - {0}, key=tolerances.__getitem__):
        if index == chosen_index or search.estimate_value(index) > best_value:
            selected.append(index)
            best_value = max(best_value, search.estimate_value(index))
    return [*selected, 0]


def _build_table(
    context: AnalysisContext, points: list[_FrontierPoint], level: float, gamma: float, horizon: int
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return a row of `COLUMNS` for each of `points`, and the doubts about their values."""
    evaluator = get_value_evaluator(context, EvaluationConfig("auto", gamma, horizon, context.seed))
    values = evaluator.estimate_values([context.wrap_policy(point.policy) for point in points])
    records = []
    for index, point in enumerate(points):
        estimates = point.metric, values.get_value(index, level)
        numbers = (number for result in estimates for number in (result.estimate, result.conf_low, result.conf_high))
        records.append((point.label, point.tolerance, *numbers))
    return pd.DataFrame(records, columns=COLUMNS), values.doubts
