"""Migration of a format-1 policy, whose features are a permuted special case of the current ones."""

import numpy as np

from cfstat.core.errors import DataError
from cfstat.data.trajectories import Array
from cfstat.io.serialization.migrations.common import (
    Format1Record,
    Format2Record,
    RegressionMigrator,
    copy_fields,
    migrate_ensemble,
    migrate_schema,
    migrate_settings,
)
from cfstat.io.serialization.migrations.transitions import migrate_transitions

_MAX_INTERACTION_COLUMNS = 10  # above this count, format 1 had squares but no cross products


def migrate_policy(policy: Format1Record) -> Format2Record:
    """Convert a format-1 `policy` to format 2."""
    view = policy["view"]
    rule = policy["rule"]
    regressions = RegressionMigrator()
    migrated = copy_fields(
        policy, "method", "gamma", "seed", "people", "iterations", "converged", "action_shares", "fingerprint"
    )
    if view["type"] == "view.observed":
        migrated["reads"] = {"type": "observed", "typical": view["typical"]}
    else:
        fit = view["transitions"]
        data = {} if fit["schema"] is policy["schema"] else {"data": migrate_schema(fit["schema"])}
        migrated["reads"] = {"type": "counterfactual", "transitions": data | migrate_transitions(fit)}
    if rule["type"] == "rule.fixed":
        migrated["rule"] = {"type": "fixed", "probabilities": rule["shares"]}
    elif rule["type"] == "rule.logit":
        migrated["rule"] = {"type": "logit", "equation": regressions.migrate_multinomial(rule["model"])}
    else:
        migrated["rule"] = _migrate_greedy_rule(rule, len(policy["schema"]["levels"]))
    return migrated | {"model": migrate_settings(policy["settings"])} | regressions.shared_lists


def _migrate_greedy_rule(rule: Format1Record, level_count: int) -> Format2Record:
    """Migrate a greedy `rule`, permuting its coefficients to the current feature order."""
    features, feature_order = _migrate_features(rule["features"], level_count)
    guard = rule["support"]["guard"]
    network = rule["network"]
    if guard is not None:
        guard_features, guard_order = _migrate_features(guard["features"], level_count)
        guard = copy_fields(guard, "worlds", least_probability="least") | {
            "features": guard_features,
            "logits": guard["logits"][:, guard_order],
        }
    return {
        "type": "greedy",
        "features": features,
        "coefficients": rule["coefficients"][:, feature_order],
        "support": {"logged": rule["support"]["seen"], "guard": guard},
        "ensemble": network and migrate_ensemble(_move_level_inputs_last(network, rule["features"])),
    }


def _split_indices(*sizes: int) -> list[Array]:
    """Return the index arrays of consecutive blocks with the given `sizes`."""
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


def _move_level_inputs_last(network: Format1Record, features: Format1Record) -> Format1Record:
    """Return `network` with its inputs permuted so that the level indicators come last."""
    core_indices, level_indices, deviation_indices = _split_indices(
        len(features["centre"]), features["levels"], len(features["departures"])
    )
    order = np.r_[core_indices, deviation_indices, level_indices]
    (first_layer, *layers) = network["layers"]
    permuted = {name: network[name][order] for name in ("low", "high", "centre", "spread")}
    return network | permuted | {"layers": [first_layer[order], *layers]}


def _migrate_features(features: Format1Record, level_count: int) -> tuple[Format2Record, Array]:
    """Return the migrated `features` and the format-1 index of each feature column.

    The inputs are the core columns (each state's mean over the worlds, and the covariates), the deviations from those
    means, and the per-world states that were squared. An infinite scale zeroes a column, as in format 1.
    """
    weights = features["world_weights"]
    scale = features["spread"]
    nonlinear_indices = features["bent"]
    core_count = len(features["centre"])
    state_widths, covariate_widths = (
        np.maximum(features[key], 1).astype(int) for key in ("state_classes", "covariate_classes")
    )
    if (
        state_widths.sum() + covariate_widths.sum() != core_count
        or features["levels"] not in (0, level_count)
        or len(weights) > level_count
    ):
        raise DataError(
            f"The saved features are inconsistent: {core_count} columns, levels={features['levels']!r:.60} "
            f"and {len(weights)} worlds; expected {state_widths.sum() + covariate_widths.sum()} columns, "
            f"levels=0 or {level_count} and at most {level_count} worlds."
        )
    state_column_count = len(weights) * state_widths.sum()
    identity = np.eye(state_column_count + covariate_widths.sum())
    world_selectors = identity[:state_column_count].reshape(len(weights), state_widths.sum(), -1)
    mean = np.tensordot(weights, world_selectors, 1)
    deviations = features["departures"] @ (world_selectors - mean).reshape(state_column_count, -1)
    square_centre, square_scale, square_low, square_high = features["squared"]
    unbounded = np.full((len(deviations), 1), np.inf)
    *linear_indices, squared_indices = _split_indices(core_count, len(deviations), len(square_centre))

    pairs = np.array([nonlinear_indices, nonlinear_indices])
    if core_count <= _MAX_INTERACTION_COLUMNS:
        pairs = np.array(np.triu_indices(core_count))
        pairs = pairs[:, (pairs[0] != pairs[1]) | np.isin(pairs[0], nonlinear_indices)]
    state_indices = np.repeat(np.arange(len(state_widths)), state_widths)
    migrated = copy_fields(features, "levels", categories="state_classes", covariate_categories="covariate_classes") | {
        "projection": np.vstack(
            [
                np.vstack([mean, identity[state_column_count:]]) / scale,
                deviations,
                identity[: len(square_centre)] / square_scale,
            ]
        ),
        "centre": np.vstack([features["centre"] / scale, np.zeros_like(unbounded), square_centre / square_scale]),
        "low": np.vstack([features["low"], -unbounded, (square_low - square_centre) / square_scale]),
        "high": np.vstack([features["high"], unbounded, (square_high - square_centre) / square_scale]),
        "lines": np.concatenate(linear_indices),
        "products": np.hstack([pairs, [squared_indices, squared_indices]]),
        "hinges": np.tile(nonlinear_indices, len(features["knots"])),
        "knots": features["knots"].reshape(-1, 1),
        "by_level": np.arange(1 + core_count if features["levels"] else 0),
        "ignored_states": np.setdiff1d(
            state_indices, state_indices[np.isfinite(scale[: len(state_indices), 0])]
        ).tolist(),
    }
    core_terms, by_level, products, hinges, squares, deviation_terms = _split_indices(
        1 + core_count,
        (1 + core_count) * features["levels"],
        pairs.shape[1],
        features["knots"].size,
        len(square_centre),
        len(deviations),
    )
    return migrated, np.r_[core_terms, deviation_terms, products, squares, hinges, by_level]
