"""Commands for training and deployment: fit, frontier, transform and predict."""

from typing import Any

import click
lazy import pandas as pd

import cfstat
from cfstat.cli import files, models, options
from cfstat.cli.options import (
    OptionGroup,
    add_options,
    create_flag_option,
    create_repeatable_option,
    create_single_option,
)
from cfstat.cli.terminal import Command, print_message
from cfstat.core.errors import DataError
from cfstat.io.file_types import SAVED_FILE, TABLE_FILE
lazy from cfstat.io.writers import check_table_path, write_table

_METHOD = create_single_option(
    "--method",
    type=click.Choice(["fair", "full", "unaware", "random"]),
    help="The policy's inputs; fair by default.",
)
_IGNORE = create_repeatable_option(
    "--ignore", metavar="STATE", help="A state that the policy does not read; '' is none."
)
_NEW = create_flag_option(
    "--new", help="The people are new, although nobody entered the training data at the time of their first row."
)
_DATA_OPTIONS = options.ROLES, options.MERGING, options.READING
_FIT_OPTIONS: tuple[OptionGroup | click.Option, ...] = (
    options.TRANSITIONS,
    options.SAVED_FIT,
    options.MODEL,
    options.HISTORY,
    options.GAMMA,
    options.SEED,
    options.JOBS,
)
_TABLE_OUTPUT = options.create_output_option("The table to write: .csv, .tsv (either with .gz), .xlsx or .parquet.")


@add_options(
    options.create_output_option("The file to save, such as policy.cfstat."),
    *_DATA_OPTIONS,
    _METHOD,
    options.CONSTRAINTS,
    _IGNORE,
    create_flag_option("--transitions-only", help="Save the transition model, and learn no policy."),
    *_FIT_OPTIONS,
)
@click.command(cls=Command)
@click.argument("file")
def fit(file: str, output: str, transitions_only: bool, **values: Any) -> None:
    """Learn a policy from the table in FILE, and save it."""
    files.check_outputs([(output, SAVED_FILE)], [file, values["transitions"]])
    learning_options = OptionGroup((_METHOD, _IGNORE, options.GAMMA, *options.CONSTRAINTS.options))
    is_fair = values["method"] in (None, "fair")
    if transitions_only:
        OptionGroup(learning_options.options + options.SAVED_FIT.options).reject_if_specified(
            values, "--transitions-only learns no policy"
        )
    elif not is_fair:
        unused_options = OptionGroup(options.TRANSITIONS.options + options.SAVED_FIT.options)
        unused_options.reject_if_specified(values, "only the fair policy has a transition model")
        OptionGroup((options.TOLERANCE,)).reject_if_specified(values, "only the fair policy is bounded")
    model = models.build_model_settings(values)
    transitions = models.load_saved_transitions(values)
    panel = files.read_data(file, values, None if transitions is None else transitions.schema)
    if is_fair and transitions is None:
        transitions = models.fit_transitions(panel, model, values)
    fitted: Any = transitions
    if not transitions_only:
        arguments = (
            learning_options.get_specified_values(values)
            | options.HISTORY.get_specified_values(values)
            | models.get_constraint_arguments(panel, values)
        )
        if arguments.get("ignore") == ("",):
            arguments["ignore"] = []
        fitted = cfstat.fit_policy(
            panel, transitions=transitions or "auto", model=model, seed=values["seed"], **arguments
        )
    cfstat.save(fitted, output)
    print_message(f"{panel.summary()}\n\n{fitted.summary()}\n\nWrote {output}")


@add_options(
    _TABLE_OUTPUT,
    *_DATA_OPTIONS,
    options.CONSTRAINTS,
    *_FIT_OPTIONS,
)
@click.command(cls=Command)
@click.argument("file")
def frontier(file: str, output: str, **values: Any) -> None:
    """Write the policy value at each bound on the CF metric."""
    _check_table_output(output, file, values["transitions"])
    model = models.build_model_settings(values)
    saved_fit = models.load_saved_transitions(values)
    panel = files.read_data(file, values, None if saved_fit is None else saved_fit.schema)
    arguments = OptionGroup((options.GAMMA, options.SEED, *options.HISTORY.options)).get_specified_values(
        values
    ) | models.get_constraint_arguments(panel, values)
    result = cfstat.frontier(
        panel, transitions=saved_fit or models.fit_transitions(panel, model, values), model=model, **arguments
    )
    print_message(f"{result.summary()}\n")
    _write_output_table(pd.concat([result.tidy(), result.references]), output)


@add_options(
    _TABLE_OUTPUT,
    create_flag_option("--counterfactuals", help="Write a row for each input row and level of z."),
    _NEW,
    options.READING,
)
@click.command(cls=Command)
@click.argument("saved")
@click.argument("file")
def transform(saved: str, file: str, output: str, counterfactuals: bool, new: bool, **values: Any) -> None:
    """Write the preprocessed table, from which any method learns a fair policy.

    SAVED is a fair policy or a transition model from cfstat fit. FILE has the columns that it was fitted on.
    """
    _check_table_output(output, saved, file)
    fitted = files.load_fit(saved)
    table = cfstat.read_table(file, schema=fitted.schema, **options.READING.get_specified_values(values))
    _write_output_table((fitted.counterfactuals if counterfactuals else fitted.transform)(table, new=new), output)


@add_options(
    _TABLE_OUTPUT,
    create_flag_option("--probabilities", help="Add each action's probability, as p[ACTION]."),
    create_flag_option("--explain", help="Add each decision's reason, the actions' advantages and the states read."),
    _NEW,
    options.READING,
)
@click.command(cls=Command)
@click.argument("saved")
@click.argument("file")
def predict(saved: str, file: str, output: str, probabilities: bool, explain: bool, new: bool, **values: Any) -> None:
    """Write a saved policy's action for each row of a table.

    SAVED is a policy from cfstat fit. FILE holds each person's rows so far, from their first, and needs no reward.
    """
    _check_table_output(output, saved, file)
    policy = files.load_policy(saved)
    schema = policy.schema
    table = cfstat.read_table(file, schema=schema, **options.READING.get_specified_values(values))
    key_columns = table[[getattr(schema, role) for role in ("id", "t") if role not in schema.implied]]
    result = policy.explain(table, new=new) if explain else key_columns.join(policy.predict(table, new=new))
    if probabilities:
        probability_table = policy.predict_proba(table, new=new).rename(columns="p[{}]".format)
        if duplicate_names := [name for name in probability_table.columns if name in result.columns]:
            raise DataError(f"The table already has a column {duplicate_names[0]!r}. Rename it, and fit again.")
        result = result.join(probability_table)
    _write_output_table(result, output)


def _check_table_output(output: str, *inputs: str) -> None:
    files.check_outputs([(output, TABLE_FILE)], inputs)
    check_table_path(output)


def _write_output_table(table: Any, output: str) -> None:
    write_table(table, output)
    print_message(f"Wrote {len(table):,} rows to {output}")
