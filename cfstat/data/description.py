"""Counts and text that describe a panel."""

import numpy as np
import pandas as pd

from cfstat.core.errors import format_list
from cfstat.data.columns import build_label_array
from cfstat.data.encoding import EncodedPanel
from cfstat.data.schema import Schema, Variable
from cfstat.data.trajectories import Array, Trajectories


def count_by_level(rows: Trajectories, position: Array, schema: Schema) -> pd.DataFrame:
    """Return the table of `Panel.tidy`. `position` holds the index in `rows` of each input row."""
    is_input_row = np.zeros(len(rows), dtype=bool)
    is_input_row[position] = True
    starts_transition = (
        rows.is_complete
        & rows.has_action
        & rows.has_next_row
        & np.roll(~np.isnan(rows.observations.state).all(axis=1), -1)
    )

    def count_rows(mask: Array, level: Array = rows.observations.z) -> Array:
        return np.bincount(level[mask], minlength=len(schema.levels))

    # With timing "previous", a row's action is recorded on the next input row.
    expects_action = rows.has_next_row & (is_input_row if schema.timing == "same" else np.roll(is_input_row, -1))
    table = pd.DataFrame(
        {
            "group": build_label_array(schema.world_labels),
            "people": count_rows(rows.first_rows),
            "rows": count_rows(is_input_row),
            "decisions": count_rows(rows.has_action),
            "transitions": count_rows(starts_transition),
            "people_used": count_rows(np.logical_or.reduceat(starts_transition, rows.first_rows), rows.level),
            "rows_left_out": count_rows(is_input_row & ~starts_transition & ~np.roll(starts_transition, 1)),
            "blank_states": count_rows(is_input_row & ~rows.is_complete),
            "blank_actions": count_rows(expects_action & ~rows.has_action),
            "blank_rewards": count_rows(rows.has_action & np.isnan(rows.reward)),
            "gaps": count_rows(is_input_row & ~np.roll(is_input_row, -1)),
        }
    )
    if schema.is_single_decision:
        table = table.assign(blank_actions=count_rows(~rows.has_action))
        return table.drop(columns=["rows", "transitions", "people_used", "rows_left_out", "gaps"])
    return table


def describe_panel(encoded: EncodedPanel) -> list[str]:
    """Return lines of text that give the size of `encoded` and the columns of each role."""
    schema = encoded.schema
    cluster = encoded.rows.cluster
    weights = encoded.rows.weights
    restrictions = [f"{schema.actions[code]!r} if {text}" for code, text in (*schema.availability, *schema.rules)]
    roles = {
        "id": schema.id,
        "t": f"{schema.t} (step: {schema.time_index.describe_step()}; timing: {schema.timing})",
        "z": ", ".join(schema.z),
        "state": ", ".join(map(_format_variable, schema.states)),
        "covariates": ", ".join(map(_format_variable, schema.baseline_covariates)),
        "context": ", ".join(map(_format_variable, schema.covariates[len(schema.baseline_covariates) :])),
        "order": format_causal_order(schema),
        "resolving": ", ".join(schema.resolving),
        "action": f"{schema.action} ({format_list(schema.actions, 10)})",
        "allowed": "; ".join(restrictions),
        "reward": encoded.roles.reward,
        "terminal": encoded.roles.terminal,
        "propensity": encoded.roles.propensity,
    }
    roles |= dict.fromkeys(schema.implied)
    if schema.terminal_reward is not None and roles["terminal"]:
        roles["terminal"] += f" (terminal_reward: {schema.terminal_reward:g})"
    if schema.is_single_decision and roles["t"]:
        roles["t"] = schema.t
    for argument, declared_values in (("na", schema.na), ("real", schema.real)):
        columns_by_values = {
            values: [name for name, column_values in declared_values if column_values == values]
            for _, values in declared_values
        }
        roles[argument] = "; ".join(
            f"{format_list(values)} in {', '.join(names)}" for values, names in columns_by_values.items()
        )
    if schema.time_index.windows or schema.time_index.is_rounded:
        roles["windows"] = ", ".join(f"{window[0]:g}" for window in schema.time_index.windows) or "each step"
    if cluster is not None:
        roles["cluster"] = f"{encoded.roles.cluster} ({cluster.max() + 1:,} clusters)"
    if weights is not None:
        effective_size = weights.sum() ** 2 / (weights**2).sum()  # Kish's effective sample size
        roles["weights"] = f"{encoded.roles.weights} (as precise as {effective_size:,.0f} people of equal weight)"
    heading = f"Panel of {encoded.rows.people:,} people and {len(encoded.position):,} rows"
    heading = f"Panel of {encoded.rows.people:,} people, one row each" if schema.is_single_decision else heading
    return [heading, *(f"{role + ':':<12}{text}" for role, text in roles.items() if text)]


def format_causal_order(schema: Schema) -> str:
    return "; ".join(f"{child} from {', '.join(parents)}" for child, parents in schema.parents)


def format_accepted_differences(schema: Schema) -> str:
    """Return the sentence that names `schema.resolving` in every result, or "" if there are none."""
    if not schema.resolving:
        return ""
    return (
        f"Differences that arise through {format_list(schema.resolving, 20)} are accepted as fair, and are not counted."
    )


def _format_variable(variable: Variable) -> str:
    return variable.name if variable.labels is None else f"{variable.name} ({format_list(variable.labels)})"
