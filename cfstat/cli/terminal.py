"""Terminal output: escaping of users' text, and the options that correspond to the library's arguments."""

import os
import re
import sys
from typing import Any, TextIO

import click

from cfstat.core.errors import DataError

# Control characters, line separators and bidirectional overrides.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_KEYWORD_ARGUMENT = re.compile(r"\b([a-z_]+)(?:\[[^]]*\])?=")
# Python names that occur in the library's messages, to (parameter of the equivalent option, its usage).
_EQUIVALENTS = {
    "id=None": ("id", "--id none"),
    "reward=None": ("reward", "--reward none"),
    "merge_levels": ("merge", "--merge-small or --merge OLD NEW"),
    "ridge=": ("setting", "--setting ridge VALUE"),
    "pandas.to_datetime": ("date_format", "--date-format"),
}


class Command(click.Command):
    """A command that reports DataError and MemoryError as a one-line error."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DataError as error:
            raise click.ClickException(append_option_hints(str(error))) from error
        except MemoryError as error:
            raise click.ClickException("There is not enough memory for this table.") from error


def get_option_names() -> dict[str, str]:
    """Return the running command's option flags by parameter name, which is the library argument's name."""
    context = click.get_current_context(silent=True)
    params = [] if context is None else context.command.params
    return {str(param.name): param.opts[0] for param in params if isinstance(param, click.Option)}


def append_option_hints(message: str, separator: str = " ") -> str:
    """Return `message` unchanged, followed by `separator` and the options for the Python arguments that it names."""
    options = get_option_names()
    hints = {f"{name}=": options[name] for name in _KEYWORD_ARGUMENT.findall(message) if name in options}
    hints |= {text: usage for text, (name, usage) in _EQUIVALENTS.items() if name in options and text in message}
    if not hints:
        return message
    return (
        f"{message}{separator}On the command line, {'; '.join(f'{text} is {usage}' for text, usage in hints.items())}."
    )


def print_message(text: str) -> None:
    """Print `text` to stdout, with control characters escaped."""
    for line in text.split("\n"):
        _write_line(line, sys.stdout)


def print_error(kind: str, message: str) -> None:
    """Print `message` to stderr on one line, prefixed by `kind` ("Error" or "Warning")."""
    _write_line(f"{kind}: {message}", sys.stderr)


def show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    """Print a warning without its source location. This replaces `warnings.showwarning`."""
    print_error("Warning", append_option_hints(str(message)))


def _write_line(line: str, stream: TextIO) -> None:
    escaped = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], line)
    encoding = stream.encoding or "utf-8"
    try:
        print(escaped.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # the consumer (such as head) has exited, but the output files must still be written
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
