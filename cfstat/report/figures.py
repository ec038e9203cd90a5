"""The specification of every figure of an audit, by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from cfstat.core.errors import require_choice
from cfstat.data.schema import Label, Schema, Variable
from cfstat.plots.figure import (
    CF_AXIS_TITLE,
    FigureSpecification,
    build_interval_figure,
    build_loss_figure,
    build_residual_figure,
    format_pair_labels,
    select_worst_responses,
    to_categorical,
)
from cfstat.plots.results import build_frontier_figure
from cfstat.policies import Policy
from cfstat.report.groups import get_group_labels
from cfstat.report.labels import DisplayLabels
from cfstat.report.protocols import AuditView
from cfstat.report.tables import AuditTables, format_model_table_name

_MAX_PAIRS = 6


class AuditFigures:
    """A mapping from figure names to specifications. `people` and `labels` are passed to `AuditTables`."""

    def __init__(self, audit: AuditView, people: bool = False, labels: DisplayLabels | None = None) -> None:
        self.tables = tables = AuditTables(audit, people, labels)
        self._schema = audit.panel.schema if labels is None else labels.schema
        self._tolerance = audit.options.tolerance
        self._policies = [name if labels is None else labels.policies[name] for name in audit.policies]
        self._groups = get_group_labels(audit.panel.rows, self._schema)
        self.builders: dict[str, Callable[[], FigureSpecification]] = {
            "tradeoff": self._build_tradeoff,
            "cf_by_time": partial(self._build_by_policy, "cf_by_time", "estimates.plot_over_time"),
            "cf_by_pair": self._build_cf_by_pair,
            "action_rates": self._build_action_rates,
            "value_by_group": self._build_value_by_group,
            "action_curves": self._build_action_curves,
            "paths": self._build_paths,
            "state_distributions": self._build_state_distributions,
            "logged_chances": self._build_logged_chances,
            "sensitivity": self._build_sensitivity,
            "error_curve": partial(self._build_by_policy, "error_curve", "estimates.plot_error_curve"),
        }
        inapplicable = ["cf_by_time", "paths"] * self._schema.is_single_decision + ["tradeoff", "value_by_group"] * (
            not audit.values
        )
        self.builders = {name: builder for name, builder in self.builders.items() if name not in inapplicable}
        if audit.values and any(
            isinstance(policy, Policy) and policy.bound is not None for policy in audit.policies.values()
        ):
            self.builders["frontier"] = self._build_frontier
        for policy in tables.residuals:
            self.builders[format_model_table_name("residuals", policy)] = partial(self._build_residuals, policy)
            self.builders[format_model_table_name("residuals_by_group", policy)] = partial(
                self._build_residuals_by_group, policy
            )
        if len(tables["losses"]):
            self.builders["losses"] = self._build_losses

    def __getitem__(self, name: str) -> FigureSpecification:
        require_choice("name", name, self.builders)
        return self.builders[name]()

    def _get_factor_table(self, name: str) -> pd.DataFrame:
        """Return the table `name` with its policies and groups as Categoricals, ordered alike in every figure."""
        table = self.tables[name]
        orders: dict[str, list[Any]] = {"policy": self._policies, "group": self._groups, "world": self._groups}
        columns = {column: to_categorical(table[column], order) for column, order in orders.items() if column in table}
        return table.assign(**columns).dropna(subset=list(columns))

    def _build_by_policy(self, name: str, plot_function: str) -> FigureSpecification:
        return FigureSpecification(
            self._get_factor_table(name), plot_function, "policy", {"tolerance": self._tolerance}
        )

    def _build_tradeoff(self) -> FigureSpecification:
        table = self._get_factor_table("estimates")
        wide_table = pd.DataFrame({"policy": to_categorical(self._policies)})
        for metric in ("cf_metric", "value"):
            estimates = table.loc[table["metric"] == metric, ["estimate", "conf_low", "conf_high"]]
            wide_table[[metric, f"{metric}_low", f"{metric}_high"]] = estimates.to_numpy()
        return FigureSpecification(wide_table, "estimates.plot_tradeoff", "policy", {"tolerance": self._tolerance})

    def _build_frontier(self) -> FigureSpecification:
        table = self.tables["frontier"]
        names = table["policy"].where(table["policy"] != "chosen", table["of"])
        return build_frontier_figure(table.assign(policy=names), self._tolerance)

    def _build_cf_by_pair(self) -> FigureSpecification:
        table = self._get_factor_table("cf_by_pair")
        pairs = format_pair_labels(table)
        estimates = table["estimate"]
        # A verdict rests on its policy's worst pair, so those come first.
        worst = estimates.groupby(table["policy"], observed=True).transform("max")
        rank = (estimates + ((estimates == worst) & (worst > 0))).groupby(pairs, sort=False).max()
        order = rank.sort_values(ascending=False, kind="stable").index
        table = table.assign(pair=to_categorical(pairs, list(order[:_MAX_PAIRS]))).dropna(subset="pair")
        note = f"Of {len(order):,} pairs, the worst {_MAX_PAIRS} are drawn." * (len(order) > _MAX_PAIRS)
        return build_interval_figure(
            table, "pair", "policy", CF_AXIS_TITLE, note, shares=True, tolerance=self._tolerance
        )

    def _build_action_rates(self) -> FigureSpecification:
        titles = {f"rate of {action}": title for action, title in _format_action_titles(self._schema).items()}
        table = self._get_factor_table("group_differences")
        table = table[table["measure"].isin(list(titles))]
        table = table.assign(panel=to_categorical(table["measure"].map(titles)))
        return build_interval_figure(table, "policy", "group", "Share of decisions", shares=True)

    def _build_value_by_group(self) -> FigureSpecification:
        table = self._get_factor_table("group_differences")
        return build_interval_figure(table[table["measure"] == "value"], "policy", "group", "Value")

    def _build_action_curves(self) -> FigureSpecification:
        actions = _format_action_titles(self._schema)
        table = self._get_factor_table("action_curves")
        table = table[table["action"].isin(list(actions))]
        # States are sorted by the largest range of any policy's action share.
        shares = table.groupby(["state", "action", "policy"], observed=True, sort=False)["share"]
        share_range = (shares.transform("max") - shares.transform("min")).groupby(table["state"]).transform("max")
        table = table.iloc[(-share_range.to_numpy(float)).argsort(kind="stable")]
        panels = [
            f"{actions[action]}, against {title}"
            for action, title in zip(table["action"], self._format_state_titles(table))
        ]
        return FigureSpecification(table.assign(panel=to_categorical(panels)), "states.plot_action_curves", "policy")

    def _build_paths(self) -> FigureSpecification:
        table = self._sort_by_gap(self._get_factor_table("paths"))
        parts = zip(table["person"], table["group"], self._format_state_titles(table))
        panels = [
            f"{'' if self.tables.shows_people else 'Person '}{person} ({group}): {state}"
            for person, group, state in parts
        ]
        limits = {limit: table.groupby("state")["value"].transform(limit) for limit in ("min", "max")}
        return FigureSpecification(table.assign(panel=to_categorical(panels), **limits), "states.plot_paths", "world")

    def _build_state_distributions(self) -> FigureSpecification:
        table = self._sort_by_gap(self._get_factor_table("state_distributions"))
        panels = [f"{state}: {stage}" for state, stage in zip(self._format_state_titles(table), table["stage"])]
        top = table.groupby("state")["share"].transform("max")
        return FigureSpecification(
            table.assign(panel=to_categorical(panels), top=top), "states.plot_distributions", "group", is_wide=True
        )

    def _build_logged_chances(self) -> FigureSpecification:
        actions = _format_action_titles(self._schema)
        table = self._get_factor_table("logged_chances")
        table = table[table["action"].isin(list(actions))]
        table = table.assign(panel=to_categorical(actions[action] for action in table["action"]))
        return FigureSpecification(
            table, "states.plot_distributions", "group", {"title": "Chance that the action is logged"}
        )

    def _build_sensitivity(self) -> FigureSpecification:
        table = self._get_factor_table("sensitivity")
        table = table.assign(judge=to_categorical(table["judge"]))
        return build_interval_figure(table, "judge", "policy", CF_AXIS_TITLE, shares=True, tolerance=self._tolerance)

    def _build_residuals(self, policy: str | None) -> FigureSpecification:
        return build_residual_figure(self.tables[format_model_table_name("residuals", policy)])

    def _build_residuals_by_group(self, policy: str | None) -> FigureSpecification:
        binned = self.tables[format_model_table_name("residuals", policy)]
        table, note = select_worst_responses(
            self._get_factor_table(format_model_table_name("residuals_by_group", policy)), binned
        )
        deviations = {name: table[name] - table["expected"] for name in ("estimate", "conf_low", "conf_high")}
        titles = {"mean": "Mean residual (SDs)", "spread": "Spread, as a share above or below that of all"}
        table = table.assign(**deviations, panel=to_categorical(table["measure"].map(titles)))
        return build_interval_figure(table, "group", "response", "Departure", note, reference=0.0)

    def _build_losses(self) -> FigureSpecification:
        table = self.tables["losses"]
        return build_loss_figure(
            table, (f"{policy}: {name}" for policy, name in zip(table["policy"], table["network"]))
        )

    def _sort_by_gap(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` sorted by the gap between groups in its `state`, largest first."""
        order = to_categorical(table["state"], list(self.tables["state_gaps"]["state"])).codes
        return table.iloc[order.astype("uint16").argsort(kind="stable")]

    def _format_state_titles(self, table: pd.DataFrame) -> list[str]:
        titles = {state.name: _format_state_title(state) for state in self._schema.states}
        return [titles[name] for name in table["state"]]


def _format_state_title(variable: Variable) -> str:
    """Return the name of `variable`, followed by the meaning of its codes if it has labels."""
    if variable.labels is None:
        return variable.name
    key = ", ".join(f"{code} = {label}" for code, label in enumerate(variable.labels[:8]))
    return f"{variable.name} ({key}{', …' * (len(variable.labels) > 8)})"


def _format_action_titles(schema: Schema) -> dict[Label, str]:
    """Return the panel title of each action. Of two actions the first is omitted, as it is the complement."""
    actions = schema.actions[1:] if len(schema.actions) == 2 else schema.actions
    return {action: f"{schema.action} = {action}" for action in actions}
