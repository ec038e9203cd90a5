"""Sentences for a policy's summary, which say why the search ended as it did."""

import numpy as np

from cfstat.core.errors import format_list
from cfstat.data.schema import Label
from cfstat.diagnostics.verdicts import estimate_required_sample_size
from cfstat.optimization.certification import CandidateMetric
from cfstat.optimization.gain_test import GainTestResult
from cfstat.optimization.search import ConstrainedPolicySearch
from cfstat.policies.allowed_actions import find_person_restricted_actions
from cfstat.policies.constants import format_constant


def describe_fallback_action(search: ConstrainedPolicySearch, gain_test: GainTestResult) -> str:
    """Say why the constant policy takes the action that it does."""
    schema = search.panel.schema
    action = format_constant(schema, gain_test.fallback_action)
    modal_action = format_constant(schema, gain_test.modal_action)
    text = f"{action!r} is the usual action, and no other that the data support is shown to be better for everyone."
    if action != modal_action:
        gain = gain_test.best_action_gain.estimate
        text = f"Always {action!r} is worth {gain:.3g} more than always {modal_action!r}, the usual action."
    if search.specification.budget or find_person_restricted_actions(schema):
        text = f"Among the actions that have no budget and are always allowed: {text}"
    if unsupported := format_list((format_constant(schema, codes) for codes in gain_test.unsupported), 10):
        text += f" Always taking {unsupported} would leave the data's support, so that was not considered."
    if doubts := gain_test.best_action_gain.doubts:
        text += f" These values are in doubt: they failed {format_list(doubts, len(doubts))}."
    return text


def describe_absent_gain(search: ConstrainedPolicySearch, gain_test: GainTestResult) -> str:
    """Say that the gain from personalising is not shown, and how many people would show it."""
    gain = gain_test.gain
    best_action = format_constant(search.panel.schema, gain_test.best_action)
    text = (
        f"The data show no gain from personalising. Against always {best_action!r} it is {gain.estimate:.3g} (90% "
        f"interval {gain.conf_low:.3g} to {gain.conf_high:.3g}), estimated on people held out from learning."
    )
    if gain.doubts:
        return f"{text} That estimate is in doubt: it failed {format_list(gain.doubts, len(gain.doubts))}."
    person_count = search.panel.rows.people
    margin = gain.estimate - gain.conf_low
    if gain.estimate > 0 and (required := estimate_required_sample_size(person_count, margin, gain.estimate)):
        return f"{text} If that gain is real, roughly {required:,} people would show it."
    return text


def describe_rejection(search: ConstrainedPolicySearch, metric: CandidateMetric, tolerance: float) -> str:
    """Say why the unbounded rule, whose decisive metric is `metric`, was not certified."""
    if metric.required_tolerance <= tolerance:
        if not metric.satisfies_four_fifths_rule():
            return (
                "Unbounded, the policy would give an action in one world at under four fifths of its rate in another."
            )
        if metric.step_limit > tolerance:
            return "Unbounded, the policy's CF metric would exceed the tolerance at one step."
        return "Unbounded, the policy would overspend its budget along its own actions."
    text = f"Unbounded, the policy's CF metric may reach {metric.upper_limit:.3f} along {metric.action_source} actions"
    text += ", too near the tolerance for another audit to agree." if metric.upper_limit <= tolerance else "."
    if (group := _find_limiting_group(search, metric)) is not None:
        return (
            f"{text} Most of that comes from the world of the smallest group, {group!r}. If it can be merged with "
            "another (see `merge_levels`), the bound may cost less."
        )
    plug_in = metric.compute_plug_in()
    margins = metric.required_tolerance - plug_in, tolerance - plug_in
    if plug_in < tolerance and (required := estimate_required_sample_size(search.panel.rows.people, *margins)):
        return f"{text} Roughly {required:,} people would lift the need to restrain it."
    fit = search.policy.transitions
    caveat = "" if fit is None else fit.specification.describe_caveat(fit.schema)
    return f"{text} {caveat or f'Even under the best fit of the evaluation model it is {plug_in:.3f}.'}"


def _find_limiting_group(search: ConstrainedPolicySearch, metric: CandidateMetric) -> Label | None:
    """Return the smallest group if it has under a quarter of the mean size and accounts for most of `metric`."""
    sizes = np.bincount(search.panel.rows.level)
    smallest = int(sizes.argmin())
    if len(sizes) < 3 or sizes[smallest] > sizes.mean() / 4:
        return None
    is_limiting = metric.compute_share_among_worlds(np.arange(len(sizes)) != smallest) < 0.5
    return search.panel.schema.world_labels[smallest] if is_limiting else None
