"""The joint limits on levels, actions and columns, within which a policy can be learned in 4 GiB."""

from cfstat.core.errors import DataError
from cfstat.data.schema import Schema, Variable
from cfstat.limits import MAX_ACTION_COEFFICIENTS, MAX_WORLD_COLUMNS

_ADVICE = "Or give reward=None, to audit fairness without learning or valuing a policy."


def require_learnable_size(schema: Schema) -> None:
    """Raise DataError if `schema` exceeds MAX_WORLD_COLUMNS or MAX_ACTION_COEFFICIENTS."""
    level_count = len(schema.levels)
    action_count = len(schema.actions)
    state_count = _count_columns(schema.states)
    column_count = state_count + _count_columns(schema.covariates)
    if (size := level_count**2 * state_count) > MAX_WORLD_COLUMNS:
        raise DataError(
            f"{level_count} levels of z, squared, times {state_count} state columns is {size:,}; the limit is "
            f"{MAX_WORLD_COLUMNS:,}. Recode z into fewer levels, or use fewer states or labels. {_ADVICE}"
        )
    if (size := action_count * (level_count + 1) * (column_count + 1)) > MAX_ACTION_COEFFICIENTS:
        raise DataError(
            f"{action_count} actions, {level_count} levels of z and {column_count} state and covariate columns need "
            f"{size:,} coefficients; the limit is {MAX_ACTION_COEFFICIENTS:,}. Pool actions, levels or labels, or use "
            f"fewer columns. {_ADVICE}"
        )


def _count_columns(variables: tuple[Variable, ...]) -> int:
    """Return the number of design columns of `variables`: one for each unordered label, and otherwise one each."""
    return sum(len(variable.labels or ()) if variable.is_nominal else 1 for variable in variables)
