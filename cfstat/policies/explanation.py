"""The table of `Policy.explain`, and the text summary of a policy."""

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, format_list
from cfstat.data import Panel, decode_labels, decode_variable
from cfstat.data.description import format_accepted_differences
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.policies.allowed_actions import compute_allowed_actions
from cfstat.policies.constants import format_constant
from cfstat.policies.rules import FixedRule, ScoreRule, select_best_actions
from cfstat.policies.tree import TreeRule
from cfstat.policies.views import PreprocessedView
lazy from cfstat.policies.policy import Policy

_INPUT_DESCRIPTIONS = {
    "fair": "the states that a person would have had in every level of z",
    "full": "the states and z",
    "unaware": "the states, and not z",
    "random": "nothing: every action is as likely as any other",
    "logged": "what the logged decisions depended on, by a multinomial model",
    "constant": "nothing",
}


def explain_decisions(policy: Policy, panel: Panel) -> pd.DataFrame:
    """Return one row per row of `panel`: the action, the reason for it, the advantages and the input states."""
    schema = policy.schema
    rows = panel.rows.select_first_rows() if schema.has_fixed_arms else panel.rows
    q_function = policy.q_function
    if q_function is None:
        raise DataError(f"A policy with method={policy.method!r} has no Q function to explain. Use predict_proba().")
    states = policy.compute_rule_inputs(rows)
    allowed = compute_allowed_actions(schema, rows.observations)
    values = q_function.compute_scores(states, rows.observations)
    chosen_actions = policy.rule.compute_probabilities(states, rows.observations, allowed).argmax(axis=0)
    values = np.where(q_function.support.is_logged[:, None], values, -np.inf)
    columns = [(schema.action, decode_labels(chosen_actions, schema.actions))]
    columns.append(("decided_by", _attribute_decisions(policy, states, rows.observations, values, chosen_actions)))
    advantages = np.where(np.isfinite(values), values - values.max(axis=0), np.nan)
    columns += [(f"advantage[{action}]", column) for action, column in zip(schema.actions, advantages)]
    columns += _build_state_columns(policy, states)
    index = panel.rows.person[panel.position] if schema.has_fixed_arms else panel.position
    parts = [panel.keys]
    parts += [pd.Series(column[index], index=panel.index, name=name) for name, column in columns]
    if schema.has_fixed_arms:
        parts[2] = parts[2].mask(panel.rows.step[panel.position] > 0, "arm at entry")
    return pd.concat(parts, axis=1)


def _build_state_columns(policy: Policy, states: Array) -> list[tuple[str, Array]]:
    """Return (name, values) for each state column that `policy` reads, per world if it is counterfactual."""
    schema = policy.schema
    fit = policy.transitions
    if isinstance(policy.view, PreprocessedView):
        return [(f"preprocessed[{j}]", column) for j, column in enumerate(states[0].T)]
    if fit is None:
        return [(state.name, decode_variable(column, state)) for state, column in zip(schema.states, states[0].T)]
    columns = []
    for j, state in enumerate(schema.states):
        columns += [
            (f"{state.name}[{world}]", fit.decode_state(states[k, :, j], j))
            for k, world in enumerate(schema.world_labels)
        ]
        if isinstance(policy.rule, TreeRule) and not state.is_nominal:
            columns.append((f"mean({state.name})", policy.rule.columns.world_weights @ states[:, :, j]))
    return columns


def _attribute_decisions(
    policy: Policy, states: Array, observations: ObservationBatch, values: Array, chosen_actions: Array
) -> Array:
    """Return the reason for each row's action in `chosen_actions`; later assignments override earlier ones."""
    rule = policy.rule
    search_specification = policy.search_specification
    reasons = np.full(
        len(chosen_actions), "constant" if isinstance(rule, FixedRule) else "highest advantage", dtype=object
    )
    if not isinstance(rule, ScoreRule):
        return reasons
    allowed = compute_allowed_actions(policy.schema, observations)
    scores = np.where(rule.support.is_logged[:, None], rule.compute_scores(states, observations), -np.inf)
    unrestricted_best = select_best_actions(scores)
    allowed_best = select_best_actions(scores, allowed)
    if isinstance(rule, TreeRule):
        leaves = rule.assign_leaves(rule.columns(states, observations))
        for leaf, path in rule.iterate_paths(policy.schema):
            reasons[leaves == leaf] = " and ".join(path) or "constant"
        reasons[allowed_best != unrestricted_best] = "allowed actions"
    else:
        q_best = select_best_actions(values, allowed)
        reasons[select_best_actions(values) != q_best] = "allowed actions"
        if search_specification is not None:
            is_capped = np.isin(q_best, [action for action, _ in search_specification.budget])
            reasons[allowed_best != q_best] = "fairness bound" if search_specification.candidate_index else "budget"
            reasons[(allowed_best != q_best) & is_capped] = (
                "budget and fairness bound" if search_specification.candidate_index else "budget"
            )
    reasons[chosen_actions != allowed_best] = "support guard"
    return reasons


def describe_policy(policy: Policy) -> list[str]:
    """Return the lines of the text summary of `policy`."""
    schema = policy.schema
    rule = policy.rule
    certificate = policy.certificate
    lines = [f"Policy {policy.method!r} over the actions {format_list(schema.actions, 8)}"]
    if isinstance(rule, FixedRule) and policy.is_constant:
        return [
            *lines,
            f"It is constant: it always chooses {format_constant(schema, rule.constant)!r}.",
            *certificate.notes,
        ]
    lines.append(f"It reads {_INPUT_DESCRIPTIONS[policy.method]}.")
    lines += filter(None, [format_accepted_differences(schema) * (policy.method == "fair")])
    if isinstance(rule, TreeRule):
        lines += describe_tree(policy, rule)
    elif policy.history_features.reads_history:
        lines.append("It also reads each person's past; see history=.")
    if ignored := [name for name in policy.ignored if name not in certificate.excluded_states]:
        lines.append(f"Its Q function ignores {format_list(ignored, 8)}; see fit_policy(ignore=).")
    if schema.has_fixed_arms:
        lines.append("It decides once, at entry, and keeps that arm.")
    elif policy.horizon is not None:
        lines.append(f"It has a rule for each of {policy.horizon} stages, by backward induction.")
    elif policy.q_function is not None and not schema.is_single_decision:
        outcome = "converged in" if policy.converged else "DID NOT CONVERGE in"
        lines.append(f"Fitted Q iteration (gamma = {policy.gamma:g}) {outcome} {policy.iterations} steps.")
    if policy.action_shares.max() == 1:
        lines.append("It is constant: it chose one action throughout the training table.")
    lines += describe_certificate(policy)
    if (fit := policy.transitions) is not None:
        lines += filter(
            None, [fit.specification.describe_caveat(fit.schema) if certificate.bound is None else "", *fit.formulas]
        )
    return lines


def describe_certificate(policy: Policy) -> list[str]:
    """Return the summary lines for the fairness notes and the resampling stability of `policy`."""
    if (stability := policy.stability) is None:
        return list(policy.certificate.notes)
    return [*policy.certificate.notes, f"Learned again on resampled people, it keeps {stability:.0%} of its decisions."]


def describe_tree(policy: Policy, tree: TreeRule) -> list[str]:
    """Return the summary lines that display `tree`, indented by depth."""
    branches = tree.build_outline(policy.schema)
    lines = [f"{'    ' * (depth + 1)}{text}{f': {action}' if action else ''}" for depth, text, action in branches]
    return [
        "Its tree" + ", in which a state is its mean over those worlds" * (policy.transitions is not None) + ":",
        *lines,
    ]
