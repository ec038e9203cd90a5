"""The page of the replication study."""

from typing import Any

import pandas as pd

from cfstat.policies.learning import METHODS
from cfstat.report.provenance import get_versions
from cfstat.report.rendering import get_template_environment
lazy from cfstat.plots.replication import plot_replication_panel
lazy from cfstat.plots.svg import embed_figure

_MEASURES = {"cf_metric": "CF metric", "value": "Value"}
_EXPERIMENTS = (
    ("people", "delta == 1", "by sample size, at δ = 1"),
    ("delta", "people == 100", "by δ, with 100 people"),
)


def render_replication_page(table: pd.DataFrame, **run: Any) -> str:
    """Return the HTML page for the `table` of `replicate`. `run` holds model, asked, minutes, evaluated and seed."""
    plot_table = table.assign(policy=pd.Categorical(table["method"], METHODS))
    panels = {
        f"{measure} {description}": embed_figure(
            plot_replication_panel(plot_table[plot_table["metric"] == metric].query(query), x_column, measure)
        )
        for x_column, query, description in _EXPERIMENTS
        for metric, measure in _MEASURES.items()
    }
    fair = table[table["method"] == "fair"]
    fairness, value = (fair[fair["metric"] == metric] for metric in _MEASURES)
    template = get_template_environment().get_template("replication.html")
    return template.render(
        title="PyCFRL’s published experiments, run with cfstat",
        replications=int(table["replications"].min()),
        cells=len(fairness),
        ratios=(fairness["mean"] / fairness["published"]).tolist(),
        valuable=int((value["mean"] + 2 * value["std_error"].fillna(0) >= value["published"]).sum()),
        methods=METHODS,
        panels=panels,
        tables={metric: _group_by_cell(table[table["metric"] == metric]) for metric in _MEASURES},
        versions=get_versions(),
        **run,
    )


def _group_by_cell(table: pd.DataFrame) -> list[tuple[Any, list[Any]]]:
    """Return each (delta, people) cell of `table` with its row for each method."""
    cells = table.set_index("method").groupby(["delta", "people"], sort=False)
    return [(cell, list(rows.loc[list(METHODS)].itertuples())) for cell, rows in cells]
