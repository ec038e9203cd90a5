"""Commands that write an HTML page: audit, demo and replicate."""

import shlex
from pathlib import Path
from typing import Any

import click

import cfstat
from cfstat.cli import files, models, options
from cfstat.cli.options import (
    OptionGroup,
    OptionValues,
    add_options,
    create_flag_option,
    create_repeatable_option,
    create_single_option,
)
from cfstat.cli.terminal import Command, append_option_hints, print_message
from cfstat.core.errors import DataError, format_list
from cfstat.io.file_types import HTML_FILE, JSON_FILE, TABLE_FILE
lazy from cfstat.cli.demo_data import DESCRIPTION, TITLE, simulate_clinic_panel
lazy from cfstat.estimation.value.scores import ESTIMATORS
lazy from cfstat.report.labels import DisplayLabels


class _EstimatorChoice(click.ParamType[str, Any]):
    """A key of `ESTIMATORS`. The keys are read only when a value is given, so that --help does not import NumPy."""

    name = "method"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return click.Choice(list(ESTIMATORS)).convert(value, param, ctx)


_JSON = create_single_option("--json", metavar="FILE", help="Also write the estimates, checks and verdicts as JSON.")
_PAGE = OptionGroup(
    (
        create_single_option("--title", help="The page's title."),
        create_single_option("--template", metavar="FILE", help="A jinja2 file that extends audit.html."),
        create_repeatable_option(
            "--label", "--labels", "labels", nargs=2, metavar="NAME SHOWN", help="A display name; or COLUMN=VALUE."
        ),
        create_flag_option("--show-people", "people", help="Show real people's ids and paths on the page."),
    )
)
_PLACEHOLDERS = {"policy": "POLICY", "transitions": "FIT", "template": "TEMPLATE"}
_SCHEDULER = create_single_option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
_EVALUATION = OptionGroup(
    (
        create_single_option(
            "--tolerance", type=click.FloatRange(0, 1), help="The largest CF metric that is fair; 0.05 by default."
        ),
        create_single_option("--reference", metavar="NAME", help="Also report gains over this action or policy."),
        create_single_option("--behaviour", metavar="FORMULA", help="A one-sided formula for the logged decisions."),
        create_single_option(
            "--value-method",
            "method",
            type=_EstimatorChoice(),
            metavar="METHOD",
            help="Such as dr, fqe or rollout. The default, auto, is doubly robust, with marginalised weights over long "
            "horizons.",
        ),
        create_single_option(
            "--gamma", type=click.FloatRange(0, 1), help="The discount factor; by default the policy's, or else 0.9."
        ),
        create_single_option(
            "--horizon", type=click.IntRange(1), help="The rewards in a value; by default the policy's or the data's."
        ),
        create_single_option("--level", type=click.FloatRange(0, 1), help="The confidence level; 0.95 by default."),
        create_single_option(
            "--draws", type=click.IntRange(1), help="The number of bootstrap replicates; 100 by default."
        ),
        _SCHEDULER,
        options.SEED,
        options.JOBS,
    )
)
_STUDY = OptionGroup(
    (
        create_single_option(
            "--replications", type=click.IntRange(1), help="The number of replications per cell; 50 by default."
        ),
        create_single_option("--minutes", type=float, help="Start no further replication after this long."),
        create_single_option(
            "--evaluated", type=click.IntRange(1), help="The evaluation sample size; 10,000 people by default."
        ),
        create_single_option(
            "--checkpoint", metavar="DIRECTORY", help="Store finished replications here, and resume from them."
        ),
        _SCHEDULER,
        options.SEED,
        options.JOBS,
    )
)


@add_options(
    options.create_output_option("The HTML page to write."),
    _JSON,
    _PAGE,
    options.ROLES,
    options.MERGING,
    options.READING,
    create_repeatable_option(
        "--policy",
        metavar="FILE|ACTION",
        help="Audit this saved policy, whose columns are then the default, or this action for everyone.",
    ),
    options.TRANSITIONS,
    options.SAVED_FIT,
    options.MODEL,
    options.HISTORY,
    _EVALUATION,
)
@click.command(cls=Command)
@click.argument("file")
def audit(file: str, output: str, json: str | None, **values: Any) -> None:
    """Audit policies on the table in FILE, and write a page.

    FILE is CSV, TSV, Excel, Parquet, Stata, SPSS, SAS or R data, with one row for each person and time.
    Without --policy, the fair, full, unaware and random policies are learned from it and compared with what was logged.
    For a table of single decisions, give --id none; for one with no reward, --reward none.
    """
    policy_paths = [text for text in values["policy"] if _is_policy_file(text)]
    template = values["template"]
    files.check_outputs(
        [(output, HTML_FILE), (json, JSON_FILE)], [file, values["transitions"], template, *policy_paths]
    )
    if template is not None and not Path(template).is_file():
        raise DataError(f"There is no template {template!r}.")
    if values["policy"]:
        groups = (options.TRANSITIONS, options.SAVED_FIT, options.MODEL, options.HISTORY)
        learning_options = OptionGroup(tuple(option for group in groups for option in group.options))
        learning_options.reject_if_specified(
            values, "with --policy no policy is learned, and the evaluation model is selected from the data"
        )
        policies: dict[str, Any] = {Path(path).stem: files.load_policy(path) for path in policy_paths}
        if len(policies) < len(policy_paths):
            raise DataError(
                f"Two --policy files among {format_list(policy_paths, 10)} have the same name, which identifies a "
                "policy on the page. Rename one."
            )
        panel = files.read_data(file, values, next((policy.schema for policy in policies.values()), None))
        policies |= {
            f"always {text}": _parse_action(text, panel) for text in values["policy"] if text not in policy_paths
        }
        audit_arguments: dict[str, Any] = {"policies": policies}
    else:
        model = models.build_model_settings(values)
        saved_fit = models.load_saved_transitions(values)
        panel = files.read_data(file, values, None if saved_fit is None else saved_fit.schema)
        audit_arguments = {}
        if panel.has_rewards:
            audit_arguments = {"model": model, "transitions": saved_fit or models.fit_transitions(panel, model, values)}
        else:
            unused_options = OptionGroup(
                (*options.TRANSITIONS.options, *options.SAVED_FIT.options, *options.MODEL.options)
            )
            unused_options.reject_if_specified(
                values, "with no reward no policy is learned, and the evaluation model is selected from the data"
            )
    page_options = _PAGE.get_specified_values(values)
    if "labels" in page_options:
        page_options["labels"] = _parse_labels(
            page_options["labels"], panel, audit_arguments.get("policies", ("fair", "full", "unaware", "random"))
        )
    result = cfstat.audit(
        panel,
        **audit_arguments,
        **options.HISTORY.get_specified_values(values),
        **_EVALUATION.get_specified_values(values),
    )
    _write_audit(result, output, json, call=_format_command(values), **page_options)


def _is_policy_file(text: str) -> bool:
    """Return True if the --policy value `text` names a file, and False if it is to be read as an action's label."""
    return text.endswith(".cfstat") or Path(text).expanduser().is_file()


def _parse_action(text: str, panel: cfstat.Panel) -> Any:
    """Return the action of `panel` whose label is the --policy value `text`."""
    actions = {str(action): action for action in panel.schema.actions}
    if text not in actions:
        raise DataError(f"--policy {text!r} is neither a file nor one of the actions {format_list(actions, 10)}.")
    return actions[text]


def _parse_labels(pairs: Any, panel: cfstat.Panel, policies: Any) -> dict[Any, str]:
    """Convert the --label `pairs` to the `labels` argument, and validate it before the audit runs."""
    schema = panel.schema
    labels = {}
    for key, display_value in files.parse_key_value_pairs("--label", pairs).items():
        column, _, value = key.partition("=")
        labels[(column, value) if value and column in (*schema.z, schema.action) else key] = display_value
    DisplayLabels(labels, schema, dict.fromkeys([*policies, "logged"]))
    return labels


def _format_command(values: OptionValues) -> str:
    """Return the command line that reproduces the page. Paths become placeholders, since pages are shared."""
    tokens = ["cfstat", "audit", "DATA"]
    for option in audit.params:
        name = str(option.name)
        value = values.get(name)
        if value is True:
            tokens.append(option.opts[0])
        elif value is not None and value is not False and name not in ("n_jobs", "scheduler"):
            for item in value if isinstance(value, tuple) else [value]:
                display_value = (
                    item if name == "policy" and not _is_policy_file(item) else _PLACEHOLDERS.get(name, item)
                )
                tokens += [
                    option.opts[0],
                    *map(str, display_value if isinstance(display_value, tuple) else [display_value]),
                ]
    return shlex.join([*tokens, "--output", "audit.html"])


@add_options(options.create_output_option("The HTML page to write.", default="audit.html"), _JSON, options.SEED)
@click.command(cls=Command)
def demo(output: str, json: str | None, seed: int) -> None:
    """Audit a simulated pain clinic, and write a page."""
    files.check_outputs([(output, HTML_FILE), (json, JSON_FILE)])
    print_message(f"{DESCRIPTION}\n")
    _write_audit(
        cfstat.audit(simulate_clinic_panel(seed), seed=seed),
        output,
        json,
        title=TITLE,
        call=f"cfstat demo --seed {seed}",
    )


def _write_audit(result: cfstat.Audit, output: str, json: str | None, **page_options: Any) -> None:
    result.to_html(output, **page_options)
    if json is not None:
        result.to_json(json)
    summary = append_option_hints(result.summary(), "\n\n")
    print_message(f"{summary}\n\nWrote {output}{'' if json is None else f' and {json}'}")


@add_options(
    options.create_output_option("The HTML page to write. Its table is written to the same path, as .csv."),
    options.MODEL,
    _STUDY,
)
@click.command(cls=Command)
def replicate(output: str, **values: Any) -> None:
    """Run PyCFRL's published experiments, and write a page."""
    files.check_outputs([(output, HTML_FILE)], [values["checkpoint"]])
    table_path = str(Path(output).with_suffix(".csv"))
    files.check_outputs([(table_path, TABLE_FILE)], [values["checkpoint"]])
    cfstat.replicate(output, model=models.build_model_settings(values), **_STUDY.get_specified_values(values))
    print_message(f"Wrote {output} and {table_path}")
