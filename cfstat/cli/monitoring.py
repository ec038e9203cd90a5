"""The monitor command, which checks a deployed policy's logs."""

from typing import Any

import click

import cfstat
from cfstat.cli import files, options
from cfstat.cli.options import OptionGroup, add_options, create_flag_option, create_single_option
from cfstat.cli.terminal import Command, print_message
from cfstat.core.errors import DataError
from cfstat.io.file_types import HTML_FILE

EXIT_ALARM = 3  # status 1 is an uncaught exception, and 2 is invalid input
_MONITOR_OPTIONS = OptionGroup(
    (
        create_single_option(
            "--tolerance", type=click.FloatRange(0, 1), help="The CF metric's limit; by default the policy's."
        ),
        create_flag_option(
            "--new", help="The people are new, although nobody entered the training data at their first row's time."
        ),
        create_single_option(
            "--draws", type=click.IntRange(1), help="The number of bootstrap replicates; 100 by default."
        ),
        options.SEED,
    )
)


@add_options(
    create_single_option("--output", "-o", metavar="FILE", help="Also write an HTML page."),
    create_single_option("--title", help="The page's title."),
    _MONITOR_OPTIONS,
    options.READING,
)
@click.command(cls=Command)
@click.argument("saved")
@click.argument("file")
def monitor(saved: str, file: str, output: str | None, title: str | None, **values: Any) -> int:
    """Check a deployed policy's logs, and exit with 3 on an alarm.

    SAVED is a policy from cfstat fit. FILE holds each person's rows from their first, with the actions really taken.
    """
    if title is not None and output is None:
        raise DataError("--title would have no effect: without --output there is no page.")
    files.check_outputs([(output, HTML_FILE)], [saved, file])
    policy = files.load_policy(saved)
    table = cfstat.read_table(file, schema=policy.schema, **options.READING.get_specified_values(values))
    result = cfstat.monitor(policy, table, **_MONITOR_OPTIONS.get_specified_values(values))
    print_message(result.summary())
    if output is not None:
        result.to_html(output, title=title)
        print_message(f"\nWrote {output}")
    return EXIT_ALARM if result.alarm else 0
