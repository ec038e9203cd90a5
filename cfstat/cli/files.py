"""Input and output files of the commands."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import cfstat
from cfstat.cli.options import MERGING, READING, ROLES, OptionValues
from cfstat.core.errors import CfstatWarning, DataError
lazy from cfstat.data import encode_panel
lazy from cfstat.data.schema import Schema
lazy from cfstat.io.writers import check_writable, is_same_file


def check_outputs(outputs: Iterable[tuple[str | None, str]], inputs: Iterable[str | None] = ()) -> None:
    """Raise DataError if a (path, kind) in `outputs` is unwritable, or is the same file as an input or output."""
    paths_in_use = [(path, "an input") for path in inputs if path is not None]
    for path, kind in outputs:
        if path is not None:
            check_writable(path)
            for other_path, description in paths_in_use:
                if is_same_file(path, other_path):
                    raise DataError(
                        f"Writing {path!r} would overwrite {description}, {other_path!r}. Choose another name."
                    )
            check_writable(path, kind)
            paths_in_use.append((path, "another output"))


def parse_key_value_pairs(option: str, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Convert the (key, value) `pairs` of a repeated `option` to a dict. A key with two values raises DataError."""
    result: dict[str, str] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value:
            raise DataError(f"{option} is given twice for {key!r}. Keep one.")
    return result


def _load_model(path: str) -> cfstat.TransitionFit | cfstat.Policy:
    saved = cfstat.load(path)
    if isinstance(saved, cfstat.History):
        raise DataError(f"{path!r} contains people's History, for Policy.step(). Give the file that cfstat fit wrote.")
    return saved


def load_fit(path: str) -> cfstat.TransitionFit:
    """Load the transition model in `path`, which contains a fit or a fair policy."""
    saved = _load_model(path)
    if isinstance(saved, cfstat.TransitionFit):
        return saved
    if saved.transitions is None:
        raise DataError(f"{path!r} contains the policy {saved.method!r}, and only a fair one has a transition model.")
    return saved.transitions


def load_policy(path: str) -> cfstat.Policy:
    """Load the policy in `path`."""
    saved = _load_model(path)
    if not isinstance(saved, cfstat.Policy):
        raise DataError(
            f"{path!r} contains a transition model and no policy. Run cfstat fit without --transitions-only."
        )
    return saved


def read_data(path: str, values: OptionValues, fitted_schema: Schema | None = None) -> cfstat.Panel:
    """Read `path` as a Panel. Roles that the options in `values` omit are taken from `fitted_schema`, if given."""
    roles = ROLES.get_specified_values(values)
    read_options = READING.get_specified_values(values)
    merge_options = MERGING.get_specified_values(values)
    if fitted_schema is not None and not roles and not merge_options:
        return encode_panel(cfstat.read_table(path, schema=fitted_schema, **read_options), fitted_schema)
    if "allowed" in roles:
        roles["allowed"] = parse_key_value_pairs("--allowed", roles["allowed"])
    roles |= {name: None for name in ("cluster", "weights") if roles.get(name) == ""}
    roles |= {name: None for name in ("id", "t", "action", "reward") if roles.get(name) in ("", "none", "None")}
    roles |= {name: None for name in ("context", "order", "resolving") if roles.get(name) == ("",)}
    inherited_roles = {} if fitted_schema is None else _get_schema_roles(fitted_schema)
    if roles.get("id", "") is None and "t" not in roles:
        roles["t"] = None
    if roles.get("order"):
        states = (inherited_roles | roles).get("state", ())
        roles["order"] = [
            text if text in states else [name.strip() for name in text.split(",")] for text in roles["order"]
        ]
    if roles.keys() & {"step", "windows"}:  # either option overrides both inherited values
        inherited_roles |= {"step": None, "windows": None}
    level_mapping: dict[Any, Any] = parse_key_value_pairs("--merge", merge_options.pop("merge", ()))
    fitted_merges = (
        {} if fitted_schema is None else {old: fitted_schema.levels[code] for old, code in fitted_schema.merged_levels}
    )
    with warnings.catch_warnings():
        if (
            level_mapping or merge_options or fitted_merges
        ):  # warn only about groups that are small after the last merge
            warnings.filterwarnings("ignore", ".*merge_levels", CfstatWarning)
        panel = cfstat.read_panel(
            path,
            **(_select_schema_markers(fitted_schema, inherited_roles | roles) | inherited_roles | roles | read_options),
        )
        if level_mapping and merge_options:
            panel = panel.merge_levels(level_mapping)
    if merge_options:
        return panel.merge_levels(**merge_options)
    if level_mapping or fitted_merges:
        return panel.merge_levels(
            level_mapping or {old: fitted_merges[old] for old in panel.schema.levels if old in fitted_merges}
        )
    return panel


def _select_schema_markers(fitted_schema: Schema | None, roles: dict[str, Any]) -> dict[str, Any]:
    """Return the `na` and `real` arguments of `fitted_schema`, restricted to the columns in `roles`."""
    if fitted_schema is None:
        return {}
    used_columns = {
        *roles["z"],
        *roles["state"],
        *roles["covariates"],
        *(roles["context"] or ()),
        roles["action"],
        roles["reward"],
    }
    pairs = {"na": fitted_schema.na, "real": fitted_schema.real}
    return {
        name: selected
        for name in pairs
        if (selected := {column: markers for column, markers in pairs[name] if column in used_columns})
    }


def _get_schema_roles(schema: Schema) -> dict[str, Any]:
    """Return the arguments of `Panel` that reproduce the roles of `schema`."""
    copied_roles = ("id", "t", "z", "action", "reward", "timing", "terminal", "terminal_reward", "cluster", "weights")
    return {name: None if name in schema.implied else getattr(schema, name) for name in copied_roles} | {
        "state": schema.state_names,
        "covariates": [variable.name for variable in schema.baseline_covariates],
        "context": schema.context,
        "order": dict(schema.parents),
        "resolving": schema.resolving,
        "allowed": {schema.actions[code]: text for code, text in (*schema.availability, *schema.rules)},
        **schema.time_index.to_panel_arguments(),
    }
