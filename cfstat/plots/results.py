"""Plots of a single fit, policy or estimate, from its tidy tables."""

from typing import Any

import pandas as pd

from cfstat.plots.figure import (
    CF_AXIS_TITLE,
    FigureSpecification,
    build_interval_figure,
    build_loss_figure,
    build_residual_figure,
    format_pair_labels,
    to_categorical,
)


def plot_coefficients(tidy: pd.DataFrame) -> Any:
    """Plot each coefficient of `tidy` with its interval, with a panel for each response."""
    table = tidy.dropna()
    responses = to_categorical(table["response"])
    table = table.assign(term=to_categorical(table["term"]), response=responses, panel=responses)
    return build_interval_figure(table, "term", "response", "Coefficient", reference=0.0, dodge=False).plot()


def plot_residuals(binned: pd.DataFrame) -> Any:
    """Plot the `binned` residuals of a transition model."""
    return build_residual_figure(binned).plot()


def plot_losses(table: pd.DataFrame) -> Any:
    """Plot the training and validation loss of each network in `table`."""
    return build_loss_figure(table, table["network"]).plot()


def plot_action_shares(tidy: pd.DataFrame) -> Any:
    """Plot the share of each action in `tidy` as a bar."""
    return FigureSpecification(
        tidy.assign(action=to_categorical(tidy["action"])), "states.plot_action_shares", "action"
    ).plot()


def build_tree_figure(outline: pd.DataFrame) -> FigureSpecification:
    """Return the specification of a tree. `outline` lists branches in preorder: `depth`, `condition`, `action`."""
    actions = to_categorical(outline["action"], list(outline["action"].dropna().unique()))
    return FigureSpecification(outline.assign(action=actions), "trees.plot_tree", "action")


def build_frontier_figure(table: pd.DataFrame, tolerance: float | None) -> FigureSpecification:
    """Return the specification of a frontier, with the searched rules as one series and each reference as another."""
    names = table["policy"].where(~table["policy"].isin(["constant", "bounded", "unbounded"]), "other bounds")
    table = table.rename(columns={"cf_low": "cf_metric_low", "cf_high": "cf_metric_high"})
    return FigureSpecification(
        table.assign(policy=to_categorical(names)), "estimates.plot_frontier", "policy", {"tolerance": tolerance}
    )


def plot_cf_metric(table: pd.DataFrame, by: str) -> Any:
    """Plot the breakdown of a CF metric in `table`, where `by` is "time", "pair" or "group"."""
    if by == "time":
        return FigureSpecification(
            table.assign(policy=to_categorical(["policy"] * len(table))), "estimates.plot_over_time", "policy"
        ).plot()
    labels = to_categorical(format_pair_labels(table) if by == "pair" else table["group"])
    return build_interval_figure(table.assign(**{by: labels}), by, by, CF_AXIS_TITLE, shares=True).plot()


def plot_value(by_group: pd.DataFrame, overall: float, term: str) -> Any:
    """Plot each group's value from `by_group`, with a reference line at `overall`. `term` selects the axis title."""
    table = by_group.assign(group=to_categorical(by_group["group"])).dropna()
    axis_title = "Value" if term == "value" else "Difference in value"
    return build_interval_figure(
        table, "group", "group", f"{axis_title} (dashed: that of all)", reference=overall
    ).plot()
