"""The command line. Heavy libraries such as pandas are imported only when a command runs, so --help is fast."""

import warnings
from collections.abc import Sequence

import click

from cfstat import __version__
from cfstat.cli.deployment import fit, frontier, predict, transform
from cfstat.cli.effects import effects
from cfstat.cli.monitoring import monitor
from cfstat.cli.pages import audit, demo, replicate
from cfstat.cli.terminal import print_error, show_warning
from cfstat.core.errors import CfstatWarning
from cfstat.core.signals import unwind_on_signal

EXIT_INVALID_INPUT, EXIT_INTERRUPTED = 2, 130


@click.group(
    commands=[audit, demo, effects, fit, frontier, transform, predict, monitor, replicate],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(__version__, message="cfstat %(version)s")
def commands() -> None:
    """Learn counterfactually fair policies from a long table, and audit them. Start with: cfstat demo"""


def main(args: Sequence[str] | None = None) -> int:
    """Run the command in `args` (by default sys.argv), and return its exit status."""
    with unwind_on_signal(), warnings.catch_warnings():
        warnings.simplefilter("default", CfstatWarning)
        warnings.showwarning = show_warning
        try:
            return commands.main(args, prog_name="cfstat", standalone_mode=False) or 0
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return EXIT_INVALID_INPUT
        except click.ClickException as error:
            print_error("Error", error.format_message())
            return EXIT_INVALID_INPUT
        except click.Abort:
            print_error("Error", "Interrupted.")
            return EXIT_INTERRUPTED
