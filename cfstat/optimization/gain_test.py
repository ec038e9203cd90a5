"""The choice of the constant action that a policy falls back on, and the test of the gain from personalising."""

from dataclasses import dataclass

import numpy as np

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.data import Panel
from cfstat.data.trajectories import Trajectories
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.value.constants import (
    is_within_support,
    list_logged_actions,
    list_supported_policies,
    select_best_constant,
)
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.estimation.value.result import Value
from cfstat.optimization.search import ConstrainedPolicySearch, get_value_evaluator
from cfstat.policies.adapters import ConstantActor
from cfstat.policies.allowed_actions import find_person_restricted_actions
from cfstat.policies.constants import Constant, list_constants


@dataclass(frozen=True)
class GainTestResult:
    best_action: Constant  # the constant of the highest estimated value
    modal_action: Constant  # the most logged, unless the best is logged about as often
    gain: Value  # out-of-fold gain of the unbounded policy over the best constant
    best_action_gain: Value  # gain of the best constant over the usual one
    is_significant: bool  # whether the gain or the advantage exceeds `GAIN_T_THRESHOLD` errors, within the support
    unsupported: tuple[Constant, ...]  # those that were excluded because always taking them leaves the support

    @property
    def fallback_action(self) -> Constant:
        return self.best_action if self.best_action_gain.conf_low > 0 else self.modal_action


def list_unrestricted_constants(panel: Panel, budgeted_actions: list[int]) -> list[Constant]:
    """Return the constants whose actions are allowed for everyone and have no budget, the most logged first."""
    excluded = {*budgeted_actions, *find_person_restricted_actions(panel.schema)}
    actions = [code for code in list_logged_actions(panel.rows) if code not in excluded]
    unrestricted = list_constants(panel.schema, panel.rows, actions)
    if not unrestricted:
        raise DataError(
            'tolerance=, budget= and form="tree" require an action to fall back on that is allowed for every person at '
            "its stage. Omit one logged action, such as no treatment, from allowed= and budget=; or give "
            "tolerance=None with neither a budget nor a tree."
        )
    return unrestricted


def estimate_gain(search: ConstrainedPolicySearch) -> GainTestResult:
    """Compare the unbounded policy of `search` and the constant actions, by their doubly robust scores."""
    panel = search.panel
    policy = search.build_policy(search.fit_unbounded_rule())
    actions = list_unrestricted_constants(panel, [action for action, _ in search.specification.budget])
    constants = [AuditedPolicy(ConstantActor(panel.schema, action)) for action in actions]
    config = EvaluationConfig("auto", policy.gamma, search.table.horizon, policy.seed)
    evaluator = get_value_evaluator(search.context, config)
    estimate = evaluator.estimate_values([*constants, AuditedPolicy(policy, policy, True)])
    supported = list_supported_policies(estimate, range(len(actions)))
    best = select_best_constant(estimate, supported)
    # Bonferroni's correction, since the best of several actions leads by chance more often than a single one.
    best_action_gain = estimate.get_value(
        best, 1 - 2 * tuning.GAIN_TEST_LEVEL / max(len(supported) - 1, 1), minus=supported[0]
    )
    gain = estimate.get_value(len(actions), 1 - 2 * tuning.GAIN_TEST_LEVEL, minus=best)
    top_action = actions[supported[0]]
    modal_action = top_action if _is_logged_more_often(panel.rows, top_action, actions[best]) else actions[best]
    error_floor = tuning.NEGLIGIBLE_GAIN_SHARE * estimate.get_value(best, 0.95).std_error
    threshold = tuning.GAIN_T_THRESHOLD * (gain.std_error + error_floor)
    unsupported = tuple(action for index, action in enumerate(actions) if index not in supported)
    # A gain that rests on extrapolation shows nothing, unless no constant has support either.
    is_supported = is_within_support(estimate, len(actions)) or not is_within_support(estimate, best)
    is_significant = is_supported and gain.estimate > threshold
    if is_supported and abs(gain.estimate) < threshold and not panel.schema.has_fixed_arms:
        # A constant's value is imprecise if few people keep to its action. The advantage does not depend on that value.
        advantage, error = evaluator.estimate_advantage(policy, constants[best].actor)
        is_significant = advantage > tuning.GAIN_T_THRESHOLD * (error + error_floor)
    return GainTestResult(actions[best], modal_action, gain, best_action_gain, is_significant, unsupported)


def _is_logged_more_often(rows: Trajectories, action: Constant, other: Constant) -> bool:
    """Return True if the logged count of `action` exceeds that of `other` by more than 2 standard errors."""
    logged_actions = rows.observations.action
    differences = 1.0 * np.isin(logged_actions, action) - np.isin(logged_actions, other)
    excess = rows.sampling_design.sum_by_unit(rows.person, differences)
    return bool(excess.mean() > 2 * excess.std() / np.sqrt(len(excess)))
