"""The steps from the published method's policy to one that can be shown to be fair: gain, certification and checks."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError, format_list
from cfstat.core.parallel import SERIAL, map_in_threads
from cfstat.core.random import create_rng
from cfstat.core.results import Estimate
from cfstat.diagnostics.proxies import PROXY_CHECK
from cfstat.diagnostics.suite import DiagnosticSuite
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.fairness.on_data import estimate_fairness_on_data
from cfstat.formula import evaluate_rule
from cfstat.optimization.certification import certify_candidates
from cfstat.optimization.gain_test import GainTestResult, estimate_gain
from cfstat.optimization.notes import describe_absent_gain, describe_fallback_action, describe_rejection
from cfstat.optimization.search import ConstrainedPolicySearch
from cfstat.policies import Policy
from cfstat.policies.constants import Constant, format_constant
from cfstat.policies.rules import FixedRule, ScoreRule
from cfstat.policies.search_record import CONSTANT_CANDIDATE_INDEX, FairnessCertificate
from cfstat.policies.views import PreprocessedView

ZERO_CF_METRIC = Estimate("cf_metric", 0.0, 0.0, 0.0, 0.0, 0.95, "A constant is fair under any model.")

# Learns a bounded policy from the context of the same table with fewer columns.
Relearn = Callable[[AnalysisContext], Policy]


def select_bounded_policy(search: ConstrainedPolicySearch, tolerance: float, relearn: Relearn) -> Policy:
    """Return the most valuable certified candidate of `search` whose checks pass, or else a constant."""
    gain_test = estimate_gain(search)
    search = search.with_fallback_action(gain_test.best_action)
    if not gain_test.is_significant:
        return _fall_back(search, gain_test, describe_absent_gain(search, gain_test))
    index, bound, unbounded_metric = certify_candidates(search, tolerance)
    policy = search.build_candidate_policy(index or 0)
    diagnostics = _create_diagnostics(search, AuditedPolicy(policy, policy, True), tolerance)
    if diagnostics.get_blocking_checks("fair"):
        return _relearn_without_failed_columns(search, gain_test, diagnostics, relearn)
    notes = [] if index == 0 else [describe_rejection(search, unbounded_metric, tolerance)]
    if bound is None:
        return _fall_back(search, gain_test, *notes, "No rule that gains anything was found within the tolerance.")
    notes.insert(
        0,
        f"Its CF metric is at most {bound.conf_high:.3f} (the upper end of a 95% interval), within the tolerance of "
        f"{tolerance:g}, along the logged actions and along each world's own.",
    )
    if index:
        kept_share = min(_compute_kept_share(search, search.estimate_value(index)), 1)
        best_action = format_constant(search.panel.schema, gain_test.best_action)
        notes.append(f"This one keeps about {kept_share:.0%} of that policy's gain over always {best_action!r}.")
    certificate = FairnessCertificate(bound, notes=tuple(notes), unbounded_upper_limit=unbounded_metric.upper_limit)
    return finalise_policy(search, policy, certificate)


def finalise_policy(search: ConstrainedPolicySearch, policy: Policy, certificate: FairnessCertificate) -> Policy:
    """Return `policy` with `certificate`, to which its budget and the stability of its decisions are added."""
    decisions = search.table.logged_decisions
    rows = search.panel.rows
    rule = cast(ScoreRule, policy.rule)
    budget = {policy.schema.actions[code]: share for code, share in search.specification.budget}
    if not search.satisfies_budget(rule, decisions):
        raise DataError(f'No candidate rule satisfies budget={budget}. Increase the shares, or use form="auto".')
    actions = decisions.select_actions(rule)

    def compute_agreement(number: int) -> float:
        weights = rows.sampling_design.draw_bootstrap_weights(create_rng(policy.seed, "stability", number))
        refitted_rule = cast(ScoreRule, search.refit_policy(policy, weights).rule)
        return float(decisions.weights @ (actions == decisions.select_actions(refitted_rule)))

    executor = search.context.executor if AuditedPolicy(policy, policy).is_thread_safe else SERIAL
    agreements = map_in_threads(compute_agreement, range(tuning.STABILITY_REPLICATES), executor)
    notes = (f"It gives {action!r} to at most {100 * share:g}% of the decisions." for action, share in budget.items())
    certificate = replace(certificate, stability=float(np.mean(agreements)), notes=(*certificate.notes, *notes))
    return replace(policy, certificate=certificate).with_action_shares(rows)


def build_constant_policy(search: ConstrainedPolicySearch, action: Constant, notes: tuple[str, ...] = ()) -> Policy:
    """Return the policy that always takes the first allowed one of the action codes `action`."""
    rule = FixedRule.from_constant(action, len(search.panel.schema.actions))
    policy = search.build_policy(rule, CONSTANT_CANDIDATE_INDEX).with_action_shares(search.panel.rows)
    return replace(policy, certificate=FairnessCertificate(ZERO_CF_METRIC, notes=notes))


def _fall_back(search: ConstrainedPolicySearch, gain_test: GainTestResult, *reasons: str) -> Policy:
    """Return the constant policy of `gain_test`, with `reasons` as its first notes."""
    notes = *reasons, describe_fallback_action(search, gain_test), ZERO_CF_METRIC.method
    return build_constant_policy(search, gain_test.fallback_action, notes)


def _compute_kept_share(search: ConstrainedPolicySearch, value: float) -> float:
    """Return the share of the unbounded rule's gain over the best constant that `value` keeps."""
    constant_value = search.estimate_value(CONSTANT_CANDIDATE_INDEX)
    return (value - constant_value) / max(search.estimate_value(0) - constant_value, 1e-300)


def _create_diagnostics(search: ConstrainedPolicySearch, audited: AuditedPolicy, tolerance: float) -> DiagnosticSuite:
    """Return the checks of `audited`, under the name "fair", on the table of `search`."""
    logged = search.context.behaviour.policy
    return DiagnosticSuite(search.panel, search.refits.evaluation_model, {"fair": audited}, logged, tolerance)


def _list_proxy_columns(diagnostics: DiagnosticSuite) -> tuple[str, ...]:
    return tuple(column for finding in diagnostics.proxies.findings.values() for column in finding.columns)


def _relearn_without_failed_columns(
    search: ConstrainedPolicySearch, gain_test: GainTestResult, diagnostics: DiagnosticSuite, relearn: Relearn
) -> Policy:
    """Learn again without the proxies for z if there are any, and otherwise without the worst failed check's state.

    A column helps to rebuild the states, so doing without it means modelling the table without it.
    """
    tolerance = diagnostics.tolerance
    proxies = _list_proxy_columns(diagnostics)
    failed = [check for check in diagnostics.get_blocking_checks("fair") if not proxies or check.check == PROXY_CHECK]
    worst = max(failed, key=lambda check: (bool(check.column), check.size / (check.limit + 1e-12)))
    failure = f"The check {worst.check!r} failed, so no bound that rests on it can be trusted. {worst.message}"
    columns = proxies or tuple(name for name in search.panel.schema.state_names if name == worst.column)
    if (reduced_context := _drop_columns(search, columns)) is None:
        return _fall_back(search, gain_test, failure)
    policy = relearn(reduced_context)
    certificate = policy.certificate
    names = format_list(columns, 20)
    if isinstance(policy.rule, FixedRule):
        return _fall_back(search, gain_test, failure, f"Without {names}: {certificate.notes[0]}")
    # A removed column may confound the actions or affect the states, so the model that has it must agree.
    audited = search.context.wrap_policy(policy)
    model = search.refits.evaluation_model
    if (
        _list_proxy_columns(_create_diagnostics(search, audited, tolerance))
        or estimate_fairness_on_data(model, [audited], tuning.MIN_CERTIFICATION_REPLICATES, 0.95)[0].max_estimate
        > tolerance
        or _compute_kept_share(search, search.estimate_actor_value(audited.actor)) <= 0
    ):
        reason = f"Without {names}, no rule was found that is fair and gains anything."
        return _fall_back(search, gain_test, failure, reason)
    notes = failure, f"So it does without {names}, and its transition model was chosen anew.", *certificate.notes
    excluded = *columns, *certificate.excluded_states
    return replace(policy, certificate=replace(certificate, notes=notes, excluded_states=excluded))


def _drop_columns(search: ConstrainedPolicySearch, columns: tuple[str, ...]) -> AnalysisContext | None:
    """Return the context without `columns`; None if no state would be left, or a rule of `allowed=` reads one."""
    schema = search.panel.schema
    reduced_schema = schema.drop_columns(columns)
    if reduced_schema == schema or not reduced_schema.states or isinstance(search.policy.view, PreprocessedView):
        return None
    try:
        context = search.context.with_schema(reduced_schema)
        rows = context.panel.rows
        for _, condition in schema.rules:
            evaluate_rule(condition, reduced_schema, rows.observations.take(rows.first_rows))
    except DataError:
        return None
    return context
