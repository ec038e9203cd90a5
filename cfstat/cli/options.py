"""Options shared by several commands. Each parameter is named after the library argument that receives it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click
from click import Option

from cfstat.cli.terminal import get_option_names
from cfstat.core.errors import DataError, format_list

OptionValues = dict[str, Any]


class _SingleValueOption(Option):
    """An option that rejects conflicting repeats. By default click silently uses the last value."""

    def __init__(self, *declarations: str, **settings: Any) -> None:
        super().__init__(declarations, multiple=True, callback=self._require_single_value, **settings)

    def _require_single_value(self, context: click.Context, param: click.Parameter, values: tuple[Any, ...]) -> Any:
        if len(set(values)) > 1:
            raise click.BadParameter(f"it takes one value, and was given more than once: {format_list(values)}.")
        return values[0] if values else None


def create_single_option(*declarations: str, default: Any = None, **settings: Any) -> Option:
    """Create an option that takes one value."""
    return _SingleValueOption(*declarations, default=() if default is None else (default,), **settings)


def create_repeatable_option(*declarations: str, help: str, **settings: Any) -> Option:
    """Create a repeatable option."""
    return Option(declarations, multiple=True, help=f"{help} Repeat for several.", **settings)


def create_flag_option(*declarations: str, help: str) -> Option:
    return Option(declarations, is_flag=True, default=False, help=help)


def create_output_option(help: str, default: str | None = None) -> Option:
    return create_single_option("--output", "-o", metavar="FILE", default=default, required=default is None, help=help)


@dataclass(frozen=True)
class OptionGroup:
    """The options that are passed to one library call."""

    options: tuple[Option, ...]

    def get_specified_values(self, values: OptionValues) -> OptionValues:
        """Return the entries of `values` that are set and belong to this group. The library defaults the others."""
        names = (str(option.name) for option in self.options)
        return {name: values[name] for name in names if values[name] not in (None, ())}

    def reject_if_specified(self, values: OptionValues, reason: str) -> None:
        """Raise DataError, stating `reason`, if `values` sets an option of this group."""
        if unused_flags := [get_option_names()[name] for name in self.get_specified_values(values)]:
            raise DataError(f"{', '.join(unused_flags)} would have no effect: {reason}.")


def add_options(*parts: OptionGroup | Option) -> Callable[[click.Command], click.Command]:
    """Return a decorator that appends the options in `parts` to a command."""

    def add_options(command: click.Command) -> click.Command:
        command.params += [
            option for part in parts for option in (part.options if isinstance(part, OptionGroup) else [part])
        ]
        return command

    return add_options


ROLES = OptionGroup(
    (
        create_single_option(
            "--id", metavar="COLUMN", help="The person. This and the next five default to a column of their own name."
        ),
        create_single_option(
            "--t", metavar="COLUMN", help="The time: numbers or dates. With --id none, each row is another person."
        ),
        create_repeatable_option("--z", metavar="COLUMN", help="The sensitive attribute."),
        create_repeatable_option("--state", metavar="COLUMN", help="A state."),
        create_single_option(
            "--action", metavar="COLUMN", help="The action taken. Give none to make fair features alone."
        ),
        create_single_option(
            "--reward", metavar="COLUMN", help="The reward; higher is better. Give none if there is none."
        ),
        create_single_option(
            "--timing", type=click.Choice(["same", "previous"]), help="previous: a row holds the action that led to it."
        ),
        create_single_option("--step", help="The spacing of time, such as 2, week or '3 months'; visit counts rows."),
        create_repeatable_option(
            "--windows", metavar="TIME", help="Round times to planned visits: their spacing, or each one's time."
        ),
        create_single_option(
            "--terminal", metavar="COLUMN", help="True on a last row after which no decision can follow."
        ),
        create_single_option(
            "--terminal-reward", type=float, help="The reward of each step after a terminal event, if not 0."
        ),
        create_repeatable_option(
            "--covariates", "--covariate", metavar="COLUMN", help="A baseline column that z does not affect."
        ),
        create_repeatable_option(
            "--context", metavar="COLUMN", help="A column that changes, but that neither z nor the actions affect."
        ),
        create_repeatable_option(
            "--order", metavar="STATES", help="The next state in the causal order, or several unrelated: a,b."
        ),
        create_repeatable_option(
            "--resolving", metavar="COLUMN", help="A state, covariate or context through which z's effect is accepted."
        ),
        create_repeatable_option(
            "--allowed", nargs=2, metavar="ACTION WHEN", help="A true/false column, or a rule such as 'dose < 32'."
        ),
        create_single_option(
            "--propensity", metavar="COLUMN", help="The probability with which the logged action was chosen."
        ),
        create_single_option(
            "--cluster", metavar="COLUMN", help="The school, clinic or family within which people are alike."
        ),
        create_single_option("--weights", metavar="COLUMN", help="Each person's sampling weight."),
        create_repeatable_option(
            "--real", metavar="VALUE", help="A value that is real, although it looks like a code for missing."
        ),
    )
)
MERGING = OptionGroup(
    (
        create_repeatable_option("--merge", nargs=2, metavar="OLD NEW", help="Merge one level of z into another."),
        create_single_option(
            "--merge-small",
            "smallest",
            type=click.IntRange(1),
            is_flag=False,
            flag_value=10,
            metavar="[PEOPLE]",
            help="Pool the levels with fewer people than this, or than 10.",
        ),
        create_single_option("--merge-into", "into", metavar="LEVEL", help="The level that small ones join."),
    )
)
READING = OptionGroup(
    (
        create_single_option(
            "--encoding", help="The encoding, such as cp1252; by default the file's own, or utf-8 for text."
        ),
        create_single_option("--sep", help="The field separator, such as ';' or tab."),
        create_single_option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
        create_single_option(
            "--sheet", help="The sheet of a workbook or table of an R data file, by name or counted from 1."
        ),
        create_single_option(
            "--skip", type=click.IntRange(0), metavar="ROWS", help="The number of rows above the header."
        ),
        create_repeatable_option("--na", help="A missing-value marker."),
        create_single_option("--date-format", help="The format of the dates, such as %d/%m/%Y."),
    )
)
TRANSITIONS = OptionGroup(
    (
        create_repeatable_option(
            "--formula", help="A transition formula, such as '~ pain * care * sex'; by default chosen from the data."
        ),
        create_single_option("--initial", metavar="FORMULA", help="A one-sided formula for the first state."),
        create_single_option(
            "--noise", type=click.Choice(["auto", "additive", "quantile"]), help="Preserve residuals, or ranks."
        ),
        create_single_option(
            "--mode", type=click.Choice(["single", "sensitive"]), help="One model, or one for each level of z."
        ),
        create_single_option("--folds", type=click.IntRange(1), help="Cross-fit the transitions in this many folds."),
        create_repeatable_option(
            "--kind",
            "kinds",
            nargs=2,
            metavar="COLUMN KIND",
            help="continuous, binary, ordinal, count, or bounds such as 0:10.",
        ),
    )
)
SAVED_FIT = OptionGroup(
    (create_single_option("--transitions", metavar="FILE", help="Use the transition model saved in this file."),)
)
MODEL = OptionGroup(
    (
        create_single_option(
            "--model", type=click.Choice(["lm", "nn"]), help="Linear models (the default), or MLPs on top of them."
        ),
        create_repeatable_option(
            "--setting", nargs=2, metavar="NAME VALUE", help="A setting of the model, such as hidden 32,32."
        ),
    )
)
HISTORY = OptionGroup(
    (
        create_single_option(
            "--history",
            type=click.Choice(["auto", "none"]),
            help="none: models and policies use no history features.",
        ),
    )
)


class _ToleranceType(click.FloatRange):
    name = "share or none"

    def convert(self, value: Any, param: click.Parameter | None, context: click.Context | None) -> Any:
        return "none" if str(value).lower() == "none" else super().convert(value, param, context)


TOLERANCE = create_single_option(
    "--tolerance",
    type=_ToleranceType(0, 1),
    metavar="SHARE",
    help="The bound on the CF metric, if not 0.05; none for the published method.",
)
CONSTRAINTS = OptionGroup(
    (
        TOLERANCE,
        create_single_option("--form", type=click.Choice(["auto", "tree"]), help="tree: a decision tree."),
        create_single_option("--depth", type=click.IntRange(1), help="The depth of the tree; 2 by default."),
        create_repeatable_option(
            "--budget", nargs=2, metavar="ACTION SHARE", help="The greatest share of the decisions for an action."
        ),
        create_single_option(
            "--horizon", type=click.IntRange(1), help="A fixed number of stages, each with a rule of its own."
        ),
    )
)
GAMMA = create_single_option("--gamma", type=click.FloatRange(0, 1), help="The discount factor; 0.9 by default.")
SEED = create_single_option("--seed", type=click.IntRange(0), default=0, help="The random seed.")
JOBS = create_single_option("--jobs", "n_jobs", type=int, default=1, help="Worker processes; -1 for one on each core.")
