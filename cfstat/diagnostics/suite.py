"""All the checks on which a verdict rests. An audit runs them, and so does the search for a bounded policy.

To add a check, write a function from a `DiagnosticSuite` to a list of `Check`s, and append it to `SHARED_CHECKS`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

from cfstat.core.checks import Check, Status
from cfstat.data import Panel
from cfstat.diagnostics import coverage
from cfstat.diagnostics.behaviour import check_behaviour_model
from cfstat.diagnostics.policies import ActionDiagnostics
from cfstat.diagnostics.proxies import ProxyDiagnostics
from cfstat.diagnostics.state_dependence import restrict_to_dependent_policies
from cfstat.estimation.audited_policy import DESIGN_CHECK, AuditedPolicy
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.value.rollout_estimator import RolloutEstimator
from cfstat.policies import Policy
from cfstat.transitions import TransitionFit
from cfstat.transitions.checks.independence import INDEPENDENCE_CHECK
from cfstat.transitions.checks.residuals import run_model_checks
from cfstat.transitions.checks.standardised import ModelResiduals
from cfstat.transitions.specification import ModelSpecification, ResponseSpecification


@dataclass(frozen=True, eq=False)
class DiagnosticSuite:
    """The checks of `panel`, of its `evaluation_model`, and of the `audited` policies by name."""

    panel: Panel
    evaluation_model: EvaluationModel
    audited: Mapping[str, AuditedPolicy]
    logged: Policy  # the model of the logged actions
    tolerance: float
    rollouts: RolloutEstimator | None = None  # set if values are estimated by rollouts

    @cached_property
    def shared_checks(self) -> list[Check]:
        """The checks of the evaluation model, the data and the policies' actions."""
        return [check for run_checks in SHARED_CHECKS for check in run_checks(self)]

    @cached_property
    def policy_checks(self) -> dict[str, list[Check]]:
        """The checks of each policy's own transition model, where that differs from the evaluation model."""
        cache = self.evaluation_model.cache
        return {
            name: cache.get_or_compute(("checks", self.audited[name].transitions), partial(run_model_checks, residuals))
            for name, residuals in self.policy_residuals.items()
        }

    def get_blocking_checks(self, name: str) -> list[Check]:
        """Return the failed checks that prevent a verdict of "fair" for the policy `name`."""
        shared = [check for check in self.shared_checks if not check.policies or name in check.policies]
        checks = [*shared, *self.policy_checks.get(name, [])]
        return [check for check in checks if check.decisive and check.status == Status.FAIL]

    @cached_property
    def action_diagnostics(self) -> ActionDiagnostics:
        rows = self.panel.rows
        seed = self.evaluation_model.seed
        return ActionDiagnostics(rows, self.panel.schema, self.audited, self.logged, seed, self.rollouts)

    @cached_property
    def proxies(self) -> ProxyDiagnostics:
        model = self.evaluation_model
        return ProxyDiagnostics(
            self.panel.rows, self.panel.schema, model.model, self.audited, self.tolerance, model.seed
        )

    @cached_property
    def policy_residuals(self) -> dict[str, ModelResiduals]:
        """The residuals of each policy whose transition model differs from the evaluation model."""
        residuals = {}
        for name, policy in self.audited.items():
            if policy.transitions is not None and not self._shares_evaluation_model(policy):
                compute = partial(policy.transitions.compute_residuals, self.panel, self.evaluation_model.seed)
                residuals[name] = self.evaluation_model.cache.get_or_compute(("residuals", policy.transitions), compute)
        return residuals

    def _shares_evaluation_model(self, policy: AuditedPolicy) -> bool:
        fit = cast(TransitionFit, policy.transitions)
        is_single_fit = policy.is_in_sample and len(fit.models) == 1 and not fit.models[0].ensembles
        responses = map(_list_comparable_responses, (fit.specification, self.evaluation_model.specification))
        return is_single_fit and next(responses) == next(responses)


def _list_comparable_responses(specification: ModelSpecification) -> list[ResponseSpecification]:
    """Return the responses without the fields that do not affect the fit."""
    reward = replace(specification.reward, response_type=None)  # type: ignore[arg-type]
    return [replace(response, reason="") for response in (*specification.initial, *specification.state, reward)]


def _check_evaluation_model(suite: DiagnosticSuite) -> list[Check]:
    return [
        restrict_to_dependent_policies(check, suite.evaluation_model, suite.audited)
        if check.check == INDEPENDENCE_CHECK and check.status == Status.FAIL
        else check
        for check in suite.evaluation_model.checks
    ]


def _check_data(suite: DiagnosticSuite) -> list[Check]:
    rows = suite.panel.rows
    schema = suite.panel.schema
    switches = suite.action_diagnostics.find_unsupported_switches()
    return [
        coverage.check_overlap(suite.evaluation_model, suite.logged, switches),
        coverage.check_group_sizes(suite.evaluation_model),
        suite.proxies.create_check(),
        coverage.check_availability(rows, schema),
        *([] if schema.is_single_decision else [coverage.check_dropout(rows, schema)]),
    ]


def _check_behaviour(suite: DiagnosticSuite) -> list[Check]:
    names = tuple(name for name, policy in suite.audited.items() if policy.behaviour is not None)
    return [check_behaviour_model(suite.action_diagnostics, names)] if names else []


def _check_actions(suite: DiagnosticSuite) -> list[Check]:
    return [suite.action_diagnostics.check_missing_states(), *suite.action_diagnostics.run_checks()]


def _check_design(suite: DiagnosticSuite) -> list[Check]:
    """Fail for the policies whose decisions the design overrides, since only their restriction is evaluated."""
    overridden = {name: policy for name, policy in suite.audited.items() if policy.override_share}
    if not overridden:
        return []
    sentences = [f"{name!r}: {policy.describe_override(suite.panel.schema)}" for name, policy in overridden.items()]
    message = " ".join([*sentences, "Make the policy follow the design in the Panel's notes."])
    share = max(policy.override_share for policy in overridden.values())
    return [Check(DESIGN_CHECK, Status.FAIL, message, share, 0.0, True, tuple(overridden))]


SHARED_CHECKS: tuple[Callable[[DiagnosticSuite], list[Check]], ...] = (
    _check_evaluation_model,
    _check_data,
    _check_behaviour,
    _check_actions,
    _check_design,
)
