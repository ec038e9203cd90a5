"""The HTML page of an audit. This module supplies the figures and the context; the templates hold the text."""

import datetime
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from cfstat import tuning
from cfstat.core.checks import Status
from cfstat.core.errors import DataError
from cfstat.core.parallel import map_tasks
from cfstat.data.description import format_causal_order
from cfstat.io.file_types import HTML_FILE
from cfstat.io.writers import StrPath, check_writable, is_same_file, write_atomically
from cfstat.plots.figure import DRAWING_LOCK, FigureSpecification
from cfstat.plots.palette import MarkerStyle, assign_marker_styles
from cfstat.plots.svg import Image
from cfstat.policies import Policy
from cfstat.policies.explanation import describe_certificate, describe_tree
from cfstat.policies.tree import TreeRule
from cfstat.report import provenance
from cfstat.report.figures import AuditFigures
from cfstat.report.groups import get_group_labels
from cfstat.report.labels import DisplayLabels
from cfstat.report.overview import build_overview
from cfstat.report.protocols import AuditView
from cfstat.report.rendering import get_template_environment
from cfstat.report.tables import AuditTables, format_model_table_name
lazy from cfstat.plots.page_panel import render_panel

_MAX_PANELS = 6
_MAX_POLICY_MODELS = 2
_PANEL_WIDTHS = {1: 4.7, 2: 4.4, 3: 3.0}  # in inches, by the number of columns


class RenderedFigure(NamedTuple):
    """A rendered figure, with one image for each panel so that a narrow screen can stack them."""

    panels: list[tuple[str, Image]]
    columns: int
    role: str
    legend: dict[str, MarkerStyle]
    note: str


def write_page(
    audit: AuditView,
    path: StrPath,
    title: str | None,
    template: StrPath | None,
    names: Mapping[Any, Any] | None,
    people: bool,
    call: str | None,
) -> None:
    """Write `audit` to `path`. The parameters are those of `Audit.to_html`, where `names` is called `labels`."""
    check_writable(path, HTML_FILE)
    if template is not None and is_same_file(path, template):
        raise DataError(f"Writing {str(path)!r} would overwrite the template. Choose another name.")
    methods = {name: policy.method if isinstance(policy, Policy) else None for name, policy in audit.policies.items()}
    labels = DisplayLabels(names, audit.panel.schema, methods | {"logged": methods.get("logged", "logged")})
    schema = labels.schema
    try:
        page = _load_template(template)
        figures = AuditFigures(audit, people, labels)
        plotted_models = sorted(audit.policy_residuals, key=lambda name: not _count_failures(audit, name))[
            :_MAX_POLICY_MODELS
        ]
        skipped = set(audit.policy_residuals) - set(plotted_models)
        skipped_figures = {
            format_model_table_name(name, policy) for policy in skipped for name in ("residuals", "residuals_by_group")
        }
        figure_names = [name for name in figures.builders if name not in skipped_figures]
        with DRAWING_LOCK:  # threads that share an audit compute its tables once
            specifications = [figures[name] for name in figure_names]
        rendered = dict(zip(figure_names, map_tasks(_render_figure, specifications, audit.executor, "Figures")))
        text = page.render(
            _build_context(figures.tables, labels),
            title=f"Is the choice of {schema.action} fair across {' and '.join(schema.z)}?" if title is None else title,
            figures=rendered,
            own_models=plotted_models,
            people=people,
            call=call or provenance.format_audit_call(audit),
            data_hash=provenance.compute_data_hash(audit.panel),
            versions=provenance.get_versions(),
            date=datetime.date.today().isoformat(),
        )
    except jinja2.TemplateError as error:
        if template is None:
            raise
        raise DataError(f"template={str(template)!r} failed to render: {error}") from error
    write_atomically(path, text.encode(errors="xmlcharrefreplace"))


def render_notebook_html(audit: AuditView) -> str:
    """Return the HTML fragment that represents `audit` in a notebook."""
    return get_template_environment().get_template("notebook.html").render(audit=audit)


def _load_template(path: StrPath | None) -> jinja2.Template:
    """Load the template at `path`, or the default template if `path` is None."""
    if path is None:
        return get_template_environment().get_template("audit.html")
    try:
        return get_template_environment().from_string(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"template= must be the path of a UTF-8 file, and this cannot be read: {error}.") from error


def _count_failures(audit: AuditView, policy: str) -> int:
    """Return the number of failed checks of the transition model of `policy`."""
    checks = audit.checks
    return int((checks["check"].str.endswith(f" ({policy})") & (checks["status"] == Status.FAIL)).sum())


def _build_context(tables: AuditTables, labels: DisplayLabels) -> dict[str, Any]:
    """Return the template context that does not depend on the figures."""
    audit = tables.audit
    schema = labels.schema
    specification = audit.evaluation_model.specification
    column_names = audit.panel.schema.state_names
    discrete = [response for response in specification.initial if response.noise in ("ordered", "categorical")]
    noises = {
        (response.name, response.noise.replace("jumps", "ordered"))
        for response in (*discrete, *specification.counterfactual_responses)
        if not response.is_deterministic and response.name not in audit.panel.schema.resolving
    }
    return {
        "audit": audit,
        "schema": schema,
        "labels": labels,
        "titles": labels.policies,
        "answers": build_overview(audit),
        "order": format_causal_order(schema),
        "options": audit.options,
        "tables": tables,
        "of_model": format_model_table_name,
        "fewest": tuning.MIN_CELL_SIZE,
        "methods": {name: _get_method(policy) for name, policy in audit.policies.items()},
        "ignored": {name: policy.ignored for name, policy in audit.policies.items() if isinstance(policy, Policy)},
        "shaped": {
            name: constrained_policies
            for name, policy in audit.policies.items()
            if (constrained_policies := _describe_search(policy, labels))
        },
        "people_needed": audit.people_needed,
        "horizon": audit.horizon,
        "hidden_groups": [
            new
            for old, new in zip(audit.panel.schema.world_labels, schema.world_labels)
            if old in tables.suppressed_groups
        ],
        "drawn_groups": get_group_labels(audit.panel.rows, schema),
        "states_with": {
            noise: [
                display_name for name, display_name in zip(column_names, schema.state_names) if (name, noise) in noises
            ]
            for noise in ("additive", "quantile", "ordered", "categorical")
        },
    }


def _get_method(policy: Any) -> str | None:
    """Return the method of `policy`, "constant" if it is constant, or None for an external policy."""
    return None if not isinstance(policy, Policy) else "constant" if policy.is_constant else policy.method


def _describe_search(policy: Any, labels: DisplayLabels) -> dict[str, list[str]] | None:
    """Return the search notes and tree lines of `policy`, or None if no search produced it."""
    if not isinstance(policy, Policy) or policy.search_specification is None:
        return None
    relabelled = replace(policy, schema=labels.relabel_schema(policy.schema))
    tree = describe_tree(relabelled, policy.rule) if isinstance(policy.rule, TreeRule) else []
    return {"notes": [labels.relabel_text(note) for note in describe_certificate(policy)], "tree": tree}


def _render_figure(figure: FigureSpecification) -> RenderedFigure | None:
    """Render the first panels of `figure`, or return None if its table is empty."""
    if figure.table.empty:
        return None
    titles = figure.panels[:_MAX_PANELS]
    column_count = 1 if len(titles) < 2 else 2 if figure.is_wide or len(titles) in (2, 4) else 3
    panels = [
        (title, render_panel(figure.plot(title or None), _PANEL_WIDTHS[column_count])) for title in titles or [""]
    ]
    labels = figure.table[figure.legend_column]
    is_truncated = len(figure.panels) > len(titles)
    legend = {
        name: mark
        for name, mark in assign_marker_styles(figure.legend_column, labels.cat.categories).items()
        if (labels == name).any()
    }
    note = figure.note or f"Of {len(figure.panels)} panels, the first {len(titles)} are drawn here." * is_truncated
    return RenderedFigure(panels, column_count, figure.legend_column, legend, note)
