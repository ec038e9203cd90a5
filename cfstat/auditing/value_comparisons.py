"""The value half of an audit: its policies and all that they are compared with, valued jointly on the same people."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from cfstat import tuning
from cfstat.auditing.config import AuditConfig
from cfstat.core.checks import Check, Status, grade_check
from cfstat.data.schema import Label
from cfstat.diagnostics.hidden_bias import build_hidden_bias_table
from cfstat.diagnostics.values import CHECK_NAME, check_logged_value, check_value_support
from cfstat.estimation.audited_policy import AuditedPolicy, list_transition_fits
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.effects.estimator import EffectsConfig, estimate_projected_effects, resolve_reference_action
from cfstat.estimation.effects.result import Effects
from cfstat.estimation.value.constants import list_logged_actions, select_best_constant
from cfstat.estimation.value.evaluator import EvaluationConfig, OffPolicyEvaluator
from cfstat.estimation.value.follow_up import infer_horizon
from cfstat.estimation.value.result import Value
from cfstat.formula import quote_name
from cfstat.optimization.search import get_value_evaluator
from cfstat.policies import Policy
from cfstat.policies.adapters import ConstantActor
from cfstat.policies.constants import format_constant, list_constants


class _Comparison(NamedTuple):
    """The value at `policy_index` less that at `other_index`, both in the joint estimate."""

    kind: str
    policy_index: int
    other_index: int


class ValueComparisons:
    """The values of the `audited` policies, the logged behaviour, bounded policies' unbounded rules and each constant.

    They are estimated on construction, and indexed in that order.
    """

    def __init__(self, context: AnalysisContext, audited: Mapping[str, AuditedPolicy], config: AuditConfig) -> None:
        self._context = context
        self._audited = audited
        self._config = config
        self._horizon = config.resolve_horizon(context.panel)
        self._names = list(audited)
        self._policies = list(audited.values())
        logged_index = next((i for i, policy in enumerate(self._policies) if policy.behaviour is not None), None)
        if logged_index is None:
            logged_index = self._add_policy("logged", context.wrap_policy(context.behaviour.policy))
        self._logged_index = logged_index
        self._unbounded_indices = {
            name: self._add_policy(f"{name}, unbounded", context.wrap_policy(unbounded))
            for name, policy in audited.items()
            if (unbounded := _remove_bound(policy.policy)) is not None
        }
        schema = context.panel.schema
        self._constant_codes = {
            self._add_policy(
                f"always {format_constant(schema, codes)}", AuditedPolicy(ConstantActor(schema, codes))
            ): codes
            for codes in list_constants(schema, context.panel.rows, list_logged_actions(context.panel.rows))
        }
        if config.reference not in (None, *audited) and f"always {config.reference}" not in self._names:
            label = next(label for label in schema.actions if str(label) == config.reference)
            self._add_policy(f"always {label}", context.wrap_policy(label))
        evaluator = self._get_evaluator()
        estimate = evaluator.estimate_values(self._policies, max(config.draws // 2, 10))
        self._best_index = select_best_constant(estimate, list(self._constant_codes))
        model_checks = self._check_logged_value(evaluator)
        better_constants = {
            self._names[index]: estimate.policy_doubts[index]
            for index in self._constant_codes
            if estimate.estimates[index, 0] > estimate.estimates[self._best_index, 0]
        }
        self.checks = [*model_checks, check_value_support(dict(zip(audited, estimate.policy_doubts)), better_constants)]
        # A model that does not reproduce the logged value casts doubt on every value that it gives.
        failed = tuple(check.check for check in model_checks if check.status == Status.FAIL)
        doubts = zip(estimate.policy_doubts, self._policies)
        self.values = replace(
            estimate, policy_doubts=tuple(names + failed * (policy.behaviour is None) for names, policy in doubts)
        )

    @property
    def logged(self) -> Value:
        return self.values.get_value(self._logged_index, self._config.level)

    @property
    def best_constant(self) -> tuple[Label, Value]:
        action = format_constant(self._context.panel.schema, self._constant_codes[self._best_index])
        return action, self.values.get_value(self._best_index, self._config.level)

    def build_comparison_table(self) -> pd.DataFrame:
        """Return the table of `Audit.comparisons`."""
        records = []
        for kind, index, other_index in self._list_comparisons():
            difference = self.values.get_value(index, self._config.level, minus=other_index)
            names = {"comparison": kind, "policy": self._names[index], "against": self._names[other_index]}
            records.append(names | difference.numbers() | {"doubts": ", ".join(difference.doubts)})
        return pd.DataFrame(records)

    def build_hidden_bias_table(self, comparisons: pd.DataFrame) -> pd.DataFrame:
        """Return the table of `Audit.hidden_bias` for the gains in `comparisons`."""
        context = self._context
        best_code = self._constant_codes[self._best_index]
        objective = self._config.gamma, self._horizon
        return build_hidden_bias_table(
            context.panel, self._audited, context.behaviour.policy, comparisons, best_code, *objective, context.seed
        )

    def estimate_effects(self) -> Effects:
        """Return `Audit.effects`, from the nuisance models of the values."""
        config = self._config
        panel = self._context.panel
        formula = " + ".join(quote_name(variable.name) for variable in (*panel.schema.states, *panel.schema.covariates))
        action = None if config.reference in self._audited else config.reference
        reference = resolve_reference_action(panel.rows, panel.schema, action)
        effects_config = EffectsConfig(
            formula, reference, config.gamma, self._horizon, config.level, config.seed, tuning.AUDIT_EFFECT_ROWS
        )
        return estimate_projected_effects(self._get_evaluator().models, effects_config)

    def _get_evaluator(self) -> OffPolicyEvaluator:
        evaluation = EvaluationConfig(self._config.method, self._config.gamma, self._horizon, self._config.seed)
        return get_value_evaluator(self._context, evaluation, list_transition_fits(self._audited.values()))

    def _add_policy(self, name: str, policy: AuditedPolicy) -> int:
        """Append `policy` to those that are valued, and return its index."""
        self._names.append(name)
        self._policies.append(policy)
        return len(self._policies) - 1

    def _list_comparisons(self) -> Iterator[_Comparison]:
        methods = [audited.policy and audited.policy.method for audited in self._audited.values()]
        for index, method in enumerate(methods):
            for other_index, other_method in enumerate(methods):
                if (method, other_method) == ("full", "fair"):
                    yield _Comparison("price of fairness", index, other_index)
        for name, index in self._unbounded_indices.items():
            yield _Comparison("price of the bound", index, self._names.index(name))
        for index in range(len(methods)):
            if index != self._logged_index:
                yield _Comparison("gain over logged", index, self._logged_index)
            yield _Comparison("gain over best constant", index, self._best_index)
        if (reference := self._config.reference) is not None:
            reference_index = self._names.index(reference if reference in self._audited else f"always {reference}")
            indices = (index for index in range(len(methods)) if index != reference_index)
            yield from (_Comparison("gain over reference", index, reference_index) for index in indices)

    def _check_logged_value(self, evaluator: OffPolicyEvaluator) -> list[Check]:
        """A doubly robust value reproduces the logged returns by construction, so only the others have this check."""
        rows = self._context.panel.rows
        if self._config.method in ("auto", "dr"):
            return []
        if self._horizon > infer_horizon(rows):
            return [grade_check(CHECK_NAME, [], 0.1, "", "", decisive=False)]
        modelled = evaluator.estimate_model_value(self._context.behaviour.policy)
        return [check_logged_value(rows, modelled, self._config.gamma, self._horizon, self._config.seed)]


def _remove_bound(policy: Policy | None) -> Policy | None:
    """Return what a policy that its bound restrained would otherwise have been, or None for any other policy."""
    specification = None if policy is None or policy.bound is None else policy.search_specification
    if policy is None or specification is None or specification.unbounded_rule is None:
        return None
    unbounded = replace(specification, candidate_index=0)
    return replace(policy, rule=specification.unbounded_rule, search_specification=unbounded)
