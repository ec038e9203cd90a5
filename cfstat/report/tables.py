"""Every table of an audit, by name. Each is computed on first access, and none describes a small cell."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.errors import require_choice
from cfstat.core.results import TIDY_COLUMNS
from cfstat.data import encode_panel
from cfstat.data.binning import concatenate_tables
from cfstat.policies import Policy
from cfstat.report import models, states
from cfstat.report.examples import ExampleTrajectories
from cfstat.report.groups import find_reportable_levels
from cfstat.report.labels import DisplayLabels
from cfstat.report.protocols import AuditView
from cfstat.transitions.checks import binned
from cfstat.transitions.checks.standardised import ModelResiduals

_ESTIMATE_COLUMNS = TIDY_COLUMNS[1:]
_FLIPS_PER_POLICY = 10


def format_model_table_name(name: str, policy: str | None) -> str:
    """Return the name of the table or figure `name` for the model of `policy`, or for the evaluation model if None."""
    return name if policy is None else f"{name} ({policy})"


class AuditTables:
    """A mapping from table names to tables. With `people`, examples are real people and "flips" is included."""

    def __init__(self, audit: AuditView, people: bool = False, labels: DisplayLabels | None = None) -> None:
        self.audit = audit
        self.shows_people = people
        self.labels = labels
        self._cache: dict[str, pd.DataFrame] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        require_choice("name", name, self.builders)
        if name not in self._cache:
            table = self.builders[name]()
            if "group" in table:
                table = table[table["group"].isin(self.reportable_groups)].reset_index(drop=True)
            if name == "cf_by_action":
                table = table[table["world"].isin(self.reportable_groups)].reset_index(drop=True)
            self._cache[name] = table if self.labels is None else self.labels.relabel_table(table)
        return self._cache[name]

    @cached_property
    def builders(self) -> dict[str, Callable[[], pd.DataFrame]]:
        audit = self.audit
        level = self.audit.options.level
        makers: dict[str, Callable[[], pd.DataFrame]] = {
            "verdicts": self._tabulate_verdicts,
            "estimates": audit.tidy,
            "estimates_and_floors": lambda: audit.estimates,
            "cumulative": lambda: audit.cumulative,
            "comparisons": lambda: audit.comparisons,
            "frontier": lambda: audit.frontier,
            "effects": lambda: (
                audit.effects.tidy() if audit.effects else pd.DataFrame(columns=["action", *TIDY_COLUMNS])
            ),
            "average_effects": lambda: (
                audit.effects.average if audit.effects else pd.DataFrame(columns=["action", *_ESTIMATE_COLUMNS])
            ),
            "checks": lambda: audit.checks,
            "data": audit.panel.tidy,
            "overlap": lambda: audit.overlap,
            "cf_by_time": self._tabulate_cf_by_time,
            "cf_by_pair": partial(self._tabulate_breakdown, "by_pair", ["level", "other_level"]),
            "cf_by_group": partial(self._tabulate_breakdown, "by_group", ["group"]),
            "cf_by_action": self._tabulate_cf_by_action,
            "cf_by_path": self._tabulate_cf_by_path,
            "group_differences": lambda: audit.group_differences,
            "action_curves": lambda: states.compute_action_curves(audit.action_diagnostics),
            "paths": lambda: self._examples.build_path_table(),
            "path_changes": lambda: self._examples.count_changed_decisions(),
            "state_gaps": lambda: self.preprocessing.compute_gaps(),
            "state_distributions": lambda: self.preprocessing.compute_distributions(),
            "logged_chances": lambda: states.compute_propensity_distributions(audit.action_diagnostics),
            "support": lambda: audit.action_diagnostics.support.copy(),
            "sensitivity": lambda: audit.sensitivity,
            "error_curve": lambda: audit.error_curve,
            "tipping_points": lambda: audit.tipping_points,
            "hidden_bias": lambda: audit.hidden_bias,
            "losses": self._tabulate_losses,
            "model": lambda: models.build_specification_table(audit.evaluation_model.specification, audit.panel.schema),
            "coefficients": lambda: models.build_coefficient_table(audit.evaluation_residuals, level),
        }
        for name, fit in audit.transitions.items():
            makers[format_model_table_name("model", name)] = partial(
                models.build_specification_table, fit.specification, fit.schema
            )
            makers[format_model_table_name("fit", name)] = partial(self._tabulate_fit, name)
            makers[format_model_table_name("coefficients", name)] = partial(fit.tidy, level=level)
        for policy, scores in self.residuals.items():
            makers[format_model_table_name("residuals", policy)] = partial(binned.bin_residuals, scores, level)
            makers[format_model_table_name("residuals_by_group", policy)] = partial(
                binned.summarise_by_group, scores, level
            )
        return makers | ({"flips": self._tabulate_flips} if self.shows_people else {})

    @cached_property
    def residuals(self) -> dict[str | None, ModelResiduals]:
        """The residuals of the evaluation model, under the key None, and of each policy with a different model."""
        return {None: self.audit.evaluation_residuals} | dict(self.audit.policy_residuals.items())

    @cached_property
    def reportable_groups(self) -> list[object]:
        return [self.audit.panel.schema.world_labels[code] for code in find_reportable_levels(self.audit.panel.rows)]

    @cached_property
    def suppressed_groups(self) -> list[object]:
        return [world for world in self.audit.panel.schema.world_labels if world not in self.reportable_groups]

    @cached_property
    def preprocessing(self) -> states.PreprocessingComparison:
        """The preprocessing by the first policy that has a transition model, or else by the evaluation model."""
        audit = self.audit
        fit = next(iter(audit.transitions.values()), None)
        schema, fitted_models = (
            (audit.panel.schema, (audit.evaluation_model.model,)) if fit is None else (fit.schema, fit.models)
        )
        return states.PreprocessingComparison(
            encode_panel(audit.panel, schema).rows, schema, fitted_models, audit.options.seed
        )

    @cached_property
    def _examples(self) -> ExampleTrajectories:
        return ExampleTrajectories(self.audit, self.shows_people)

    def _tabulate_verdicts(self) -> pd.DataFrame:
        records = [(name, verdict, self.audit.reasons[name]) for name, verdict in self.audit.verdicts.items()]
        return pd.DataFrame(records, columns=["policy", "verdict", "reason"])

    def _tabulate_breakdown(self, name: str, keys: list[str]) -> pd.DataFrame:
        tables = (getattr(fairness, name).assign(policy=policy) for policy, fairness in self.audit.fairness.items())
        return concatenate_tables(tables, ["policy", *keys, *_ESTIMATE_COLUMNS])

    def _tabulate_cf_by_action(self) -> pd.DataFrame:
        logged_audit, logged = self.audit.behaviour_audit
        fairness_by_policy = {logged: logged_audit.fairness[logged]} | self.audit.fairness
        tables = {name: fairness.by_action for name, fairness in fairness_by_policy.items()}
        return pd.concat(tables, names=["policy"]).reset_index(0).reset_index(drop=True)

    def _tabulate_cf_by_path(self) -> pd.DataFrame:
        """Return the path decomposition of the logged behaviour's CF metric, which is empty unless that exceeds 0."""
        logged_audit, logged = self.audit.behaviour_audit
        fairness = logged_audit.fairness[logged]
        return concatenate_tables([fairness.by_path] if fairness.conf_low > 0 else [], ["path", *_ESTIMATE_COLUMNS])

    def _tabulate_cf_by_time(self) -> pd.DataFrame:
        rows = self.audit.panel.rows
        table = self._tabulate_breakdown("by_time", ["step"])
        shown_steps = np.flatnonzero(np.bincount(rows.step[rows.decision_rows]) >= tuning.MIN_CELL_SIZE)
        return table[table["step"].isin(shown_steps)].reset_index(drop=True)

    def _tabulate_fit(self, policy: str) -> pd.DataFrame:
        table = self.audit.transitions[policy].glance()
        return table.reindex(columns=["response", "nobs", "people", "r_squared", "sigma"]).dropna()

    def _tabulate_losses(self) -> pd.DataFrame:
        tables = [fit.losses().assign(policy=name) for name, fit in self.audit.transitions.items()]
        policies = self.audit.policies.items()
        tables += [policy.losses().assign(policy=name) for name, policy in policies if isinstance(policy, Policy)]
        return concatenate_tables(tables, ["policy", "network", "epoch", "training", "validation"])

    def _tabulate_flips(self) -> pd.DataFrame:
        flips_by_policy = {
            name: fairness.flips().head(_FLIPS_PER_POLICY) for name, fairness in self.audit.fairness.items()
        }
        return (
            pd.concat(flips_by_policy, names=["audited policy"])
            .reset_index(0, allow_duplicates=True)
            .reset_index(drop=True)
        )
