"""The effects command, which estimates whether an action works, and for whom."""

from typing import Any

import click

import cfstat
from cfstat.cli import files, options
from cfstat.cli.options import OptionGroup, add_options, create_single_option
from cfstat.cli.terminal import Command, print_message
from cfstat.io.file_types import TABLE_FILE
lazy from cfstat.io.writers import check_table_path, write_table

_EFFECT_OPTIONS = OptionGroup(
    (
        create_single_option("--formula", default="~ 1", help="A one-sided formula of effect modifiers."),
        create_single_option("--reference", metavar="ACTION", help="The action with which the others are compared."),
        create_single_option(
            "--gamma", type=click.FloatRange(0, 1), help="The discount factor of later rewards; 0 by default."
        ),
        create_single_option("--level", type=click.FloatRange(0, 1), help="The confidence level; 0.95 by default."),
        options.SEED,
    )
)


@add_options(
    create_single_option("--output", "-o", metavar="FILE", help="Also write the coefficients as a table."),
    _EFFECT_OPTIONS,
    options.ROLES,
    options.MERGING,
    options.READING,
)
@click.command(cls=Command)
@click.argument("file")
def effects(file: str, output: str | None, **values: Any) -> None:
    """Estimate each action's effect, and how it varies, on the table in FILE."""
    files.check_outputs([(output, TABLE_FILE)], [file])
    if output is not None:
        check_table_path(output)
    result = cfstat.estimate_effects(data=files.read_data(file, values), **_EFFECT_OPTIONS.get_specified_values(values))
    print_message(result.summary())
    if output is not None:
        write_table(result.tidy(), output)
        print_message(f"\nWrote {output}")
