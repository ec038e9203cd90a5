"""The discount factor and horizon at which policies are valued by default."""

from collections.abc import Iterable
from typing import Any

from cfstat.core.errors import emit_warning, format_list
from cfstat.policies.policy import Policy

DEFAULT_GAMMA = 0.9


def resolve_objective(policies: Iterable[Any], gamma: float | None, horizon: int | None) -> tuple[float, int | None]:
    """Return (`gamma`, `horizon`), with each None replaced by the value for which `policies` were optimized.

    Only policies with a Q function for sequential decisions have such values, and only those with one rule per stage
    have a horizon. Otherwise `gamma` defaults to DEFAULT_GAMMA and `horizon` stays None. The same holds, with a
    warning, if the policies differ, because values are comparable only under one objective.
    """
    optimized = [
        policy
        for policy in policies
        if isinstance(policy, Policy) and policy.q_function is not None and not policy.schema.is_single_decision
    ]
    if gamma is None:
        gamma = _select_unique("gamma", {policy.gamma for policy in optimized}, DEFAULT_GAMMA)
    if horizon is None:
        horizon = _select_unique("horizon", {policy.horizon for policy in optimized} - {None}, None)
    return gamma, horizon


def _select_unique[T](name: str, values: set[Any], default: T) -> T:
    """Return the single element of `values`, or `default` if it has none or several. `name` is the argument."""
    if len(values) > 1:
        emit_warning(
            f"The policies were optimized for different values of {name}: {format_list(sorted(values))}. "
            f"All are valued at the default, {name}={default}. Give {name}= to choose another."
        )
        return default
    return next(iter(values), default)
