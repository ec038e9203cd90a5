"""The fairness half of an audit: each policy's metrics, the checks that they rest on, and its verdict."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from cfstat import tuning
from cfstat.auditing.config import AuditConfig
from cfstat.core.errors import format_list
from cfstat.diagnostics.suite import DiagnosticSuite
from cfstat.diagnostics.verdicts import Verdict, decide_verdict
from cfstat.estimation.audited_policy import AuditedPolicy, list_transition_fits
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.fairness.interference import require_no_interference
from cfstat.estimation.fairness.on_data import estimate_fairness_on_data
from cfstat.estimation.fairness.result import Fairness
from cfstat.policies import Policy


@dataclass(frozen=True, eq=False)
class PolicyAssessment:
    fairness: Fairness
    failed_checks: list[str]  # the names of those that prevent a verdict of "fair"
    verdict: Verdict


@dataclass(frozen=True, eq=False)
class FairnessAssessment:
    diagnostics: DiagnosticSuite
    by_policy: dict[str, PolicyAssessment]


def assess_fairness(context: AnalysisContext, policies: Mapping[str, Any], config: AuditConfig) -> FairnessAssessment:
    """Estimate the metrics of `policies` on the table of `context`, run the checks, and decide each verdict."""
    audited = {name: context.wrap_policy(policy) for name, policy in policies.items()}
    for policy in audited.values():
        require_no_interference(policy.actor, context.panel.rows)
    diagnostics = _create_diagnostics(context, audited, config)
    metrics = estimate_fairness_on_data(
        diagnostics.evaluation_model, list(audited.values()), config.draws, config.level, context.executor
    )
    by_policy = {
        name: _assess_without_excluded_states(context, name, config, diagnostics)
        if _needs_reduced_table(name, fairness, diagnostics)
        else _assess_policy(name, fairness, diagnostics)
        for name, fairness in zip(audited, metrics)
    }
    return FairnessAssessment(diagnostics, by_policy)


def _create_diagnostics(
    context: AnalysisContext, audited: dict[str, AuditedPolicy], config: AuditConfig
) -> DiagnosticSuite:
    panel = context.panel
    policy_fits = list_transition_fits(audited.values())
    model = context.get_evaluation_model(policy_fits, rewards=panel.has_rewards)
    rollouts = None
    if panel.has_rewards and config.method == "rollout":
        rollouts = context.get_rollouts(policy_fits, config.gamma, config.resolve_horizon(panel))
    return DiagnosticSuite(panel, model, audited, context.behaviour.policy, config.tolerance, rollouts)


def _assess_policy(name: str, fairness: Fairness, diagnostics: DiagnosticSuite) -> PolicyAssessment:
    """Decide the verdict, and add to its reason what limits the policy's model and any proxies that it reads."""
    rows = diagnostics.panel.rows
    policy = diagnostics.audited[name]
    sizes = zip(diagnostics.panel.schema.world_labels, np.bincount(rows.level))
    small_groups = [label for label, size in sizes if size < tuning.MIN_CELL_SIZE]
    failed_checks = list(dict.fromkeys(check.check for check in diagnostics.get_blocking_checks(name)))
    verdict = decide_verdict(
        fairness, diagnostics.tolerance, failed_checks, policy.is_input_independent, rows.people, small_groups
    )
    sentences = [verdict.reason, policy.describe_override(diagnostics.panel.schema)]
    if verdict.verdict != "fair" and (fit := policy.transitions):
        sentences.append(fit.specification.describe_caveat(fit.schema))
    if (proxies := diagnostics.proxies.findings.get(name)) and proxies.columns:
        sentences.append(proxies.message)
    return PolicyAssessment(fairness, failed_checks, verdict._replace(reason=" ".join(filter(None, sentences))))


def _needs_reduced_table(name: str, fairness: Fairness, diagnostics: DiagnosticSuite) -> bool:
    """Return True if a bounded policy omits a state for which a check fails, and so is assessed without that state.

    It is not, if even the whole table's evaluation model puts its metric beyond the tolerance.
    """
    policy = diagnostics.audited[name].policy
    if policy is None or policy.bound is None:
        return False
    excluded = policy.certificate.excluded_states
    return (
        diagnostics.panel.schema.drop_columns(excluded) == policy.schema
        and any(check.column in excluded for check in diagnostics.get_blocking_checks(name))
        and fairness.max_estimate <= diagnostics.tolerance
    )


def _assess_without_excluded_states(
    context: AnalysisContext, name: str, config: AuditConfig, diagnostics: DiagnosticSuite
) -> PolicyAssessment:
    policy = cast(Policy, diagnostics.audited[name].policy)
    result = assess_fairness(context.with_schema(policy.schema), {name: policy}, config).by_policy[name]
    note = f"It does without {format_list(policy.certificate.excluded_states)}, and so does its evaluation model."
    verdict = result.verdict._replace(reason=f"{result.verdict.reason} {note}")
    return PolicyAssessment(result.fairness, result.failed_checks, verdict)
