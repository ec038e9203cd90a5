"""The data of the summary section: the logged behaviour's verdict, the affected groups and the proposed policy."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

from cfstat.core.checks import Status
from cfstat.diagnostics.proxies import PROXY_CHECK
from cfstat.estimation.fairness.result import Disagreement, Fairness, select_headline_metric
from cfstat.estimation.value.result import Value
from cfstat.policies import Policy
from cfstat.policies.allowed_actions import find_person_restricted_actions
from cfstat.policies.constants import format_constant
from cfstat.report.groups import find_reportable_levels
from cfstat.report.protocols import AuditView


class PolicyOverview(NamedTuple):
    """The results of one policy, as displayed in the summary section."""

    key: str
    verdict: str
    fairness: Fairness
    value: Value | None
    blockers: list[str]
    people_needed: int | None
    constant_action: list[Any]  # the action, if it is constant by construction
    criterion: str | None  # the violated criterion, if the verdict is "unfair"


def build_overview(audit: AuditView) -> dict[str, Any]:
    """Return the template variables of summary.html."""
    logged_audit, logged_key = audit.behaviour_audit
    current = _build_entry(logged_audit, logged_key)._replace(
        value=None if audit.value_comparisons is None else audit.value_comparisons.logged
    )
    proposed = _select_proposed_policy(audit, logged_key if logged_audit is audit else None)
    gains = {
        row["comparison"]: row
        for row in audit.comparisons.to_dict("records")
        if proposed is not None and row["policy"] == proposed.key
    }
    return {
        "headlines": {
            name: get_headline(fairness, audit.options.tolerance) for name, fairness in audit.fairness.items()
        },
        "current": current,
        "rates": _find_largest_rate_gap(audit, current.fairness),
        "proposed": proposed,
        "gain": gains.get("gain over logged"),
        "reference_gain": _find_reference_gain(audit, [entry.key for entry in (proposed, current) if entry]),
        "reference_action": {str(label): label for label in audit.panel.schema.actions}.get(audit.options.reference),
        "restricted": [audit.panel.schema.actions[code] for code in find_person_restricted_actions(audit.panel.schema)],
        "proxies": [
            row.check for row in audit.checks.itertuples() if row.check == PROXY_CHECK and row.status == Status.WARN
        ],
        "threat": None if proposed is None else _find_largest_bias_source(audit, proposed.key),
        "best_constant": None if audit.value_comparisons is None else audit.value_comparisons.best_constant,
    }


def get_headline(fairness: Fairness, tolerance: float) -> Fairness:
    """Return `fairness` with the numbers of the metric that its verdict rests on; `term` says which that is."""
    metric = select_headline_metric(fairness, tolerance)
    return replace(fairness, **{field.name: getattr(metric, field.name) for field in fields(Disagreement)})


def _build_entry(audit: AuditView, key: str) -> PolicyOverview:
    policy = audit.policies[key]
    is_constant = isinstance(policy, Policy) and policy.is_constant
    constant_actions = [format_constant(policy.schema, policy.rule.constant)] if is_constant else []
    results = (
        audit.verdicts[key],
        _restrict_to_large_groups(audit, get_headline(audit.fairness[key], audit.options.tolerance)),
        audit.values.get(key),
        audit.blockers[key],
    )
    return PolicyOverview(key, *results, audit.people_needed[key], constant_actions, audit.criteria[key])


def _restrict_to_large_groups(audit: AuditView, fairness: Fairness) -> Fairness:
    """Return `fairness` with the estimate and lower limit of the worst pair of large groups.

    An estimate for a very small group is mostly error and could identify its people. The upper limit covers all groups.
    """
    large_groups = _list_large_groups(audit)
    pairs = fairness.by_pair
    if set(fairness.pair) <= set(large_groups):
        return fairness
    pairs = pairs[pairs["level"].isin(large_groups) & pairs["other_level"].isin(large_groups)].sort_values("conf_low")
    for row in pairs.to_dict("records")[-1:]:
        pair = row["level"], row["other_level"]
        return replace(fairness, estimate=row["estimate"], conf_low=row["conf_low"], pair=pair)
    return replace(fairness, conf_low=0.0)


def _list_large_groups(audit: AuditView) -> list[Any]:
    return [audit.panel.schema.world_labels[code] for code in find_reportable_levels(audit.panel.rows)]


def _select_proposed_policy(audit: AuditView, logged_key: str | None) -> PolicyOverview | None:
    """Return the policy to propose: the best fair one, or else the least unfair; None if there is no candidate.

    Fair policies are ranked by significant gains, then by method "fair", then by value. A random policy is proposed
    only if no other was audited.
    """
    methods = {key: entry.method if isinstance(entry, Policy) else None for key, entry in audit.policies.items()}
    keys = [key for key in methods if key != logged_key]
    entries = [_build_entry(audit, key) for key in [key for key in keys if methods[key] != "random"] or keys]
    if fair_entries := [entry for entry in entries if entry.verdict == "fair"]:
        significant_gains = {(row.comparison, row.policy) for row in audit.comparisons.itertuples() if row.conf_low > 0}

        def compute_rank(entry: PolicyOverview) -> tuple[Any, ...]:
            gains = (
                (f"gain over {comparator}", entry.key) in significant_gains
                for comparator in ("best constant", "logged")
            )
            return *gains, methods[entry.key] == "fair", entry.value.estimate if entry.value else 0.0

        return max(fair_entries, key=compute_rank)
    return min(entries, key=lambda entry: (entry.verdict == "unfair", entry.fairness.conf_high), default=None)


def _find_reference_gain(audit: AuditView, keys: list[str]) -> dict[str, Any] | None:
    """Return the "gain over reference" row of the first policy in `keys` that differs from the reference, or None."""
    table = audit.comparisons
    gains = table[(table["comparison"] == "gain over reference") & (table["conf_low"] < table["conf_high"])]
    return next((row for key in keys for row in gains.to_dict("records") if row["policy"] == key), None)


def _find_largest_bias_source(audit: AuditView, key: str) -> dict[str, Any] | None:
    """Return the hidden-bias row of policy `key` with the largest benchmark bias; None without a significant gain."""
    table = audit.hidden_bias
    policy_rows = table[
        (table["policy"] == key) & (table["comparison"] == "gain over logged") & (table["status"] == "gain")
    ]
    return next(
        iter(policy_rows.sort_values("benchmark_bias", ascending=False, kind="stable").to_dict("records")), None
    )


def _find_largest_rate_gap(audit: AuditView, fairness: Fairness) -> list[dict[str, Any]]:
    """Return the two `by_action` rows with the lowest significant rate ratio, higher rate first, or []."""
    large_groups = _list_large_groups(audit)
    table = fairness.by_action[fairness.by_action["world"].isin(large_groups)]
    significant_gaps = table[table["lower"] & table["against"].isin(large_groups)].sort_values("ratio", kind="stable")
    for low in significant_gaps.to_dict("records"):
        high = table[(table["action"] == low["action"]) & (table["world"] == low["against"])]
        return [high.to_dict("records")[0], low]
    return []
