"""Migration of a format-1 transition model."""

from typing import Any

import numpy as np

from cfstat.io.serialization.migrations.common import (
    Format1Record,
    Format2Record,
    RegressionMigrator,
    copy_fields,
    migrate_settings,
)


def migrate_transitions(fit: Format1Record) -> Format2Record:
    """Convert the format-1 transition `fit` to format 2."""
    regressions = RegressionMigrator()
    plan = fit["plan"]
    models = fit["models"]

    def migrate_responses(stage: str, specifications: list[Format1Record]) -> list[Format2Record]:
        responses = [_migrate_response(specification) for specification in specifications]
        for j, response in enumerate(responses):
            response["equations"] = [
                regressions.migrate_equation(
                    model[stage]["mechanisms"][j], response["name"], model[stage]["corrections"]
                )
                for model in models
            ]
        return responses

    transition_responses = migrate_responses("state", plan["state"]) + migrate_responses("reward", [plan["reward"]])
    for mean_fit in fit["means"]:
        _add_least_squares(
            next(response for response in transition_responses if response["name"] == mean_fit["response"]),
            mean_fit,
            regressions,
        )
    folds = []
    for model in models:
        learners = dict.fromkeys(
            map(regressions.migrate_learner, model["state"]["corrections"] + model["reward"]["corrections"])
        )
        folds.append({"action_shares": model["action_shares"], "learners": list(learners)})
    return (
        copy_fields(fit, "mode", "seed", "level_shares", "fingerprint")
        | {"model": migrate_settings(fit["settings"]), "history": "none", "folds": folds}
        | {
            "first_states": migrate_responses("initial", plan["initial"]),
            "next_states": transition_responses[:-1],
            "reward": transition_responses[-1],
        }
        | regressions.shared_lists
    )


def _migrate_response(specification: Format1Record) -> Format2Record:
    """Migrate the `specification` of one response."""
    migrated = copy_fields(specification, "name", "kind", "formula", "searched", "noise", "reason")
    migrated |= copy_fields(specification, scale_formula="scale", transformed="warp", shape_by_level="by_level")
    requested_noise = "additive" if specification["noise"] == "additive" else "quantile"
    migrated["asked_noise"] = requested_noise if specification["reason"].startswith("as asked") else "auto"
    return migrated | {"declared_kind": _parse_declared_kind(specification["declared"])}


def _parse_declared_kind(text: str) -> Any:
    """Parse `text`, the repr of a declared kind: empty, a quoted name, or a pair of bounds."""
    if not text.startswith("("):
        return text.strip("'") or None
    return [None if bound == "None" else float(bound) for bound in text.strip("()").split(", ")]


def _add_least_squares(response: Format2Record, mean_fit: Format1Record, regressions: RegressionMigrator) -> None:
    """Add the OLS fit `mean_fit` and its coefficient table to `response`.

    Format 1 always tabulated OLS. If the response uses another model, the term names and the reason state this.
    """
    predictor = mean_fit["surface"]
    terms = mean_fit["surface"]["design"]["names"]
    if response["noise"] != "additive" or any("bend(" in part["text"] for part in predictor["design"]["parts"]):
        terms = [f"OLS: {term}" for term in terms]
        response["reason"] += "; its file, of format 1, tabulates OLS on the same formula and not this model"
    response["least_squares"] = copy_fields(mean_fit, "estimated", "rows", "people", "r_squared", "sigma")
    response["least_squares"]["linear"] = regressions.migrate_linear(predictor)
    estimates = np.where(mean_fit["estimated"], predictor["coefficients"], np.nan)
    response["table"] = {
        "terms": terms,
        "estimates": estimates,
        "std_errors": mean_fit["std_errors"],
        "df": mean_fit["people"] - 1.0,
    }
