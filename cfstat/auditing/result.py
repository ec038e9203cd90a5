"""The result of an audit: fairness, value, checks and verdicts for several policies at once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cfstat.auditing.assessment import FairnessAssessment, assess_fairness
from cfstat.auditing.config import AuditConfig
from cfstat.auditing.summary import describe_verdicts, format_summary
from cfstat.auditing.value_comparisons import ValueComparisons
from cfstat.core.checks import Status, build_check_table
from cfstat.core.errors import DataError
from cfstat.core.parallel import Executor
from cfstat.core.progress import show_progress
from cfstat.core.results import TIDY_COLUMNS, Result, Summary
from cfstat.data import Panel
from cfstat.diagnostics import coverage, hidden_bias, sensitivity
from cfstat.diagnostics.policies import ActionDiagnostics
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.effects.result import Effects
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.result import Fairness
from cfstat.estimation.value.result import Value
from cfstat.io.writers import StrPath
from cfstat.optimization.fairness_frontier import build_audit_frontier
from cfstat.policies import Policy
from cfstat.transitions import TransitionFit
from cfstat.transitions.checks.standardised import ModelResiduals
lazy from cfstat.report.export import export_json
lazy from cfstat.report.figures import AuditFigures
lazy from cfstat.report.page import render_notebook_html, write_page
lazy from cfstat.report.tables import AuditTables


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Result):
    """What `audit` found. It holds the data; its page and its JSON do not.

    Attributes
    ----------
    policies : dict
        Name to policy.
    """

    policies: dict[str, Any]
    options: AuditConfig
    context: AnalysisContext
    assessment: FairnessAssessment
    value_comparisons: ValueComparisons | None  # None if the table has no reward

    # The results of the pipeline, in the forms that users read.

    @property
    def panel(self) -> Panel:
        """The audited table."""
        return self.context.panel

    @property
    def logged(self) -> Policy:
        """The model of the logged behaviour."""
        return self.context.behaviour.policy

    @property
    def horizon(self) -> int:
        """The number of decisions that a value counts: the option, or else that of the data."""
        return self.options.resolve_horizon(self.panel)

    @property
    def fairness(self) -> dict[str, Fairness]:
        """Each policy's CF metric, with its breakdowns."""
        return {name: result.fairness for name, result in self.assessment.by_policy.items()}

    @cached_property
    def values(self) -> dict[str, Value]:
        """Each policy's value, with that in each group; none if the table has no reward."""
        if self.value_comparisons is None:
            return {}
        estimate = self.value_comparisons.values
        return {name: estimate.get_value(index, self.options.level) for index, name in enumerate(self.policies)}

    @property
    def verdicts(self) -> dict[str, str]:
        """Each policy's name to "fair", "unfair" or "inconclusive"."""
        return {name: result.verdict.verdict for name, result in self.assessment.by_policy.items()}

    @property
    def reasons(self) -> dict[str, str]:
        """Why each verdict is what it is, and where more people would settle it, about how many."""
        return {name: result.verdict.reason for name, result in self.assessment.by_policy.items()}

    @property
    def people_needed(self) -> dict[str, int | None]:
        """Where too few people is why a verdict is inconclusive, roughly how many would settle it."""
        return {name: result.verdict.people_needed for name, result in self.assessment.by_policy.items()}

    @property
    def criteria(self) -> dict[str, str | None]:
        """For each unfair policy, what shows it: "metric", "cumulative", "four fifths" or "step". Otherwise None."""
        criteria = {name: result.verdict.criterion for name, result in self.assessment.by_policy.items()}
        return {name: criterion and str(criterion) for name, criterion in criteria.items()}

    @property
    def blockers(self) -> dict[str, list[str]]:
        """For each policy, the failed checks that prevent a verdict of "fair"."""
        return {name: result.failed_checks for name, result in self.assessment.by_policy.items()}

    def tidy(self) -> pd.DataFrame:
        """Return one row for each policy and metric, "cf_metric" or "value"."""
        return self.estimates.drop(columns="floor")

    @property
    def estimates(self) -> pd.DataFrame:
        """The rows of `tidy`, with each CF metric's `floor` beside it."""
        return pd.DataFrame(
            {"policy": name, "metric": estimate.term, **estimate.numbers(), "floor": getattr(estimate, "floor", np.nan)}
            for name, fairness in self.fairness.items()
            for estimate in (fairness, self.values.get(name))
            if estimate is not None
        )

    @property
    def cumulative(self) -> pd.DataFrame:
        """One row for each policy: its `Fairness.cumulative`, with the interval and the `floor`."""
        return pd.DataFrame(
            {"policy": name, **fairness.cumulative.numbers(), "floor": fairness.cumulative.floor}
            for name, fairness in self.fairness.items()
        )

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        """Paired differences in value: `policy` less `against`.

        `comparison` is "price of fairness" (the full policy less a fair one), "price of the bound" (the published
        method's policy less a bounded one), "gain over logged" or "gain over best constant", which is the best of the
        actions that the data support. With `reference=`, there is also "gain over reference". `doubts` names the checks
        that either value fails.
        """
        if self.value_comparisons is None:
            return pd.DataFrame(columns=["comparison", "policy", "against", *TIDY_COLUMNS[1:], "doubts"])
        return self.value_comparisons.build_comparison_table()

    @cached_property
    def checks(self) -> pd.DataFrame:
        """One row for each check: `status`, `message`, the `size` found, its `limit`, and whether it is `decisive`.

        A check whose name ends in a policy's name is of that policy's own transition model; the others are of the
        evaluation model and the data.
        """
        diagnostics = self.assessment.diagnostics
        reported = {check.message for check in diagnostics.shared_checks if check.status != Status.PASS}
        policy_checks = [
            replace(check, check=f"{check.check} ({name})")
            for name, checks in diagnostics.policy_checks.items()
            for check in checks
            if check.message not in reported
        ]
        value_checks = [] if self.value_comparisons is None else self.value_comparisons.checks
        return build_check_table([*diagnostics.shared_checks, *value_checks, *policy_checks])

    @property
    def repairs(self) -> list[str]:
        """What the evaluation model needed beyond a first-order model, in a sentence for each response."""
        return self.evaluation_model.specification.describe_adaptations(self.panel.schema)

    @property
    def transitions(self) -> dict[str, TransitionFit]:
        """The transition fit of each policy that has one."""
        audited = self.assessment.diagnostics.audited
        return {name: policy.transitions for name, policy in audited.items() if policy.transitions is not None}

    # Supplementary analyses. No verdict depends on them, so each is computed when it is first read.

    @cached_property
    def group_differences(self) -> pd.DataFrame:
        """Each policy's action rates and value in each observed group.

        These are plain differences between groups. They are not the CF metric, and do not show unfairness or its
        absence.
        """
        rates = self.action_diagnostics.estimate_action_rates(self.options.level)
        rates.insert(2, "measure", [f"rate of {action}" for action in rates.pop("action")])
        values = (value.by_group.assign(policy=name, measure="value") for name, value in self.values.items())
        return pd.concat([rates, *values], ignore_index=True)

    @cached_property
    def effects(self) -> Effects | None:
        """As `estimate_effects` on the states, covariates and context, at the audit's `gamma` and `horizon`.

        It is None if the table has no reward, or no decision at which two actions can be compared.
        """
        try:
            return None if self.value_comparisons is None else self.value_comparisons.estimate_effects()
        except DataError:
            return None

    @cached_property
    def hidden_bias(self) -> pd.DataFrame:
        """How strong an unrecorded cause of the actions, of dropout or of blank rewards must be to erase each gain."""
        if self.value_comparisons is None:
            return pd.DataFrame(columns=hidden_bias.COLUMNS)
        return self.value_comparisons.build_hidden_bias_table(self.comparisons)

    @cached_property
    def frontier(self) -> pd.DataFrame:
        """For the first policy that was learned from this table under a tolerance, as `Frontier.tidy`.

        `of` names that policy. Without one there are no rows.
        """
        options = self.options
        return build_audit_frontier(
            self.context, self.policies, options.level, options.draws, options.gamma, self.horizon
        )

    @cached_property
    def overlap(self) -> pd.DataFrame:
        """Logged decisions by group and action."""
        return coverage.build_overlap_table(self.evaluation_model)

    @cached_property
    def sensitivity(self) -> pd.DataFrame:
        """The CF metric of each policy under other evaluation models."""
        audited = self.assessment.diagnostics.audited
        return sensitivity.compare_evaluation_models(
            self.evaluation_model, audited, self.fairness, self.options.level, self.executor
        )

    @cached_property
    def error_curve(self) -> pd.DataFrame:
        """The `least` and `greatest` CF metric if z's effect is off by `error` SDs of the noise at each step."""
        return sensitivity.compute_error_curve(
            self.evaluation_model, self.assessment.diagnostics.audited, self.fairness
        )

    @cached_property
    def tipping_points(self) -> pd.DataFrame:
        """For each policy, the least such `error` that would overturn its verdict; infinite if none tried does."""
        return sensitivity.find_tipping_points(self.error_curve, self.fairness, self.verdicts, self.options.tolerance)

    @cached_property
    def behaviour_audit(self) -> tuple[Audit, str]:
        """An audit of the logged behaviour's fairness, which is this one if it has it, and that policy's name there."""
        for name, policy in self.assessment.diagnostics.audited.items():
            if policy.behaviour is not None:
                return self, name
        policies = {"logged": self.logged}
        assessment = assess_fairness(self.context, policies, self.options)
        return Audit(policies, self.options, self.context, assessment, None), "logged"

    # What the report reads of the fitted models.

    @property
    def executor(self) -> Executor:
        return self.context.executor

    @property
    def evaluation_model(self) -> EvaluationModel:
        return self.assessment.diagnostics.evaluation_model

    @property
    def action_diagnostics(self) -> ActionDiagnostics:
        return self.assessment.diagnostics.action_diagnostics

    @property
    def evaluation_residuals(self) -> ModelResiduals:
        return self.evaluation_model.residuals

    @property
    def policy_residuals(self) -> dict[str, ModelResiduals]:
        return self.assessment.diagnostics.policy_residuals

    # Output, which `summary.py` and the report package produce.

    def summary(self) -> Summary:
        """Return the verdicts, the estimates, every check that did not pass and the Panel's notes, as text."""
        return Summary(format_summary(self))

    @show_progress("Writing the page")
    def to_html(
        self,
        path: StrPath,
        *,
        title: str | None = None,
        template: StrPath | None = None,
        labels: Mapping[Any, Any] | None = None,
        people: bool = False,
        call: str | None = None,
    ) -> None:
        """Write the audit as one page, which needs neither a network nor JavaScript.

        Parameters
        ----------
        path : str or path
        title : str, optional
        template : str or path, optional
            A jinja2 file that extends "audit.html" and overrides some of its blocks.
        labels : dict, optional
            Display names for columns, groups, actions and policies, such as ``{"lwage": "Log wage", "F": "Women"}``.
            For a value that is both a group and an action, name its column: ``{("union", 1): "Union job"}`` or
            ``{"union": {1: "Union job"}}``.
        people : bool
            Whether to show real people's paths and ids. By default the page holds no id and no row.
        call : str, optional
            What the page gives as the way to reproduce it, in place of the Python call.
        """
        write_page(self, path, title, template, labels, people, call)

    def to_json(self, path: StrPath | None = None) -> str:
        """The `estimates`, `checks`, `verdicts` and their breakdowns as JSON, written to `path` if one is given."""
        return export_json(self, path)

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes."""
        return list(AuditTables(self).builders)

    def table(self, name: str, *, people: bool = False) -> pd.DataFrame:
        """A table of the page, or the numbers behind a figure. `people` is as for `to_html`."""
        return AuditTables(self, people)[name].copy()

    @property
    def figures(self) -> list[str]:
        """The names that `plot` takes."""
        return list(AuditFigures(self).builders)

    def plot(self, name: str | None = None, *, people: bool = False) -> Any:
        """A figure of the page, with all its panels, as a plotnine object.

        By default it is "tradeoff", or with no rewards the first of `figures`. `people` is as for `to_html`.
        """
        figures = AuditFigures(self, people)
        return figures[name or next(iter(figures.builders))].plot()

    def _repr_html_(self) -> str:
        return render_notebook_html(self)

    def _format_summary_lines(self) -> list[str]:
        return describe_verdicts(self)
