"""Conversion of the model options to the library's arguments."""

from dataclasses import asdict
from typing import Any

import click

import cfstat
from cfstat.cli.files import load_fit, parse_key_value_pairs
from cfstat.cli.options import CONSTRAINTS, HISTORY, TRANSITIONS, OptionValues
from cfstat.core.errors import DataError, format_list


def build_model_settings(values: OptionValues) -> cfstat.LM | cfstat.NN:
    """Return the LM or NN that --model and --setting in `values` specify."""
    settings_class = cfstat.NN if values["model"] == "nn" else cfstat.LM
    defaults = asdict(settings_class())
    arguments = {}
    for option_name, text in parse_key_value_pairs("--setting", values["setting"]).items():
        name = option_name.replace("-", "_")
        if name not in defaults:
            raise DataError(
                f"--setting {option_name!r} is not among this model's settings: {format_list(defaults, len(defaults))}."
            )
        arguments[name] = _parse_as_type_of(defaults[name], text, f"--setting {name}")
    return settings_class(**arguments)


def _parse_as_type_of(example: Any, text: str, option: str) -> Any:
    """Parse `text`, the value of `option`, as the type of `example`. Tuples are comma-separated."""
    if isinstance(example, tuple):
        return tuple(_parse_as_type_of(example[0], part, option) for part in text.split(","))
    try:
        return click.types.convert_type(type(example))(text)
    except click.BadParameter as error:
        raise DataError(f"{option}: {error.message}") from None


def load_saved_transitions(values: OptionValues) -> cfstat.TransitionFit | None:
    """Load the model that --transitions names, or return None if it is not given."""
    if values["transitions"] is None:
        return None
    TRANSITIONS.reject_if_specified(values, "--transitions gives a model that is already fitted")
    return load_fit(values["transitions"])


def fit_transitions(panel: cfstat.Panel, model: cfstat.LM | cfstat.NN, values: OptionValues) -> cfstat.TransitionFit:
    """Fit the transitions of `panel` with `model` and the options in `values`."""
    arguments = TRANSITIONS.get_specified_values(values) | HISTORY.get_specified_values(values)
    kinds = {
        name: _parse_kind(text) for name, text in parse_key_value_pairs("--kind", arguments.pop("kinds", ())).items()
    }
    formula = arguments.pop("formula", "auto")
    return cfstat.fit_transitions(
        formula, panel, model=model, kinds=kinds or None, seed=values["seed"], n_jobs=values["n_jobs"], **arguments
    )


def get_constraint_arguments(panel: cfstat.Panel, values: OptionValues) -> OptionValues:
    """Return the arguments of `fit_policy` that constrain a policy: tolerance, form, depth, budget and horizon."""
    arguments = CONSTRAINTS.get_specified_values(values)
    if arguments.get("tolerance") == "none":
        arguments["tolerance"] = None
    if "budget" in arguments:
        actions = {str(action): action for action in panel.schema.actions}
        shares = parse_key_value_pairs("--budget", arguments["budget"]).items()
        arguments["budget"] = {
            actions.get(text, text): _parse_as_type_of(0.0, share, "--budget") for text, share in shares
        }
    return arguments


def _parse_kind(text: str) -> Any:
    """Parse a --kind value: a name, or bounds such as 0:10, either of which may be omitted."""
    if ":" not in text:
        return text
    return tuple(_parse_as_type_of(0.0, bound, "--kind") if bound else None for bound in text.split(":"))
