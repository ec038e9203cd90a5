"""Migration of the components that format-1 fits and policies share."""

from typing import Any

from cfstat.formula.syntax import parse_expression, strip_parentheses

Format1Record = dict[str, Any]  # a format-1 object's fields, with its class name under "type"
Format2Record = dict[str, Any]

# The extrapolation margins that format 1 implied. They must not follow changes to `tuning`.
_LINEAR_MARGIN = 3.0
_NONLINEAR_MARGIN = 0.25


def copy_fields(fields: Format1Record, *unchanged: str, **renamed: str) -> Format2Record:
    """Select from `fields` the keys in `unchanged`, and the keys in `renamed`, given as new_name="old_name"."""
    return {name: fields[name] for name in unchanged} | {new_name: fields[name] for new_name, name in renamed.items()}


def migrate_schema(schema: Format1Record) -> Format2Record:
    """Convert a format-1 `schema` to the "data" record."""
    unchanged_keys = ("id", "t", "z", "action", "reward", "terminal", "levels", "actions", "timing")
    return (
        copy_fields(
            schema, *unchanged_keys, merged_levels="merged", allowed_by_column="availability", allowed_by_rule="rules"
        )
        | {
            key: [copy_fields(variable, "name", "labels", "ordered") for variable in schema[key]]
            for key in ("states", "covariates")
        }
        | {"clock": copy_fields(schema["clock"], "unit", step="increment")}
    )


def migrate_settings(settings: Format1Record) -> Format2Record:
    """Convert format-1 model `settings` by removing the module prefix from the type name."""
    return settings | {"type": settings["type"].removeprefix("settings.")}


def migrate_ensemble(network: Format1Record) -> Format2Record:
    """Convert a format-1 `network` to an ensemble with one member."""
    member = copy_fields(network, "layers", "low", "high", "centre", "spread", "losses", output_scale="target_scale")
    return {"members": [member | {"type": "mlp"}], "share": network["trust"]}


def infer_margin(text: str) -> float:
    """Return the extrapolation margin that format 1 implied for the factor `text`.

    It is loose for a bare column, optionally wrapped in ns(), bend() or normal(), and otherwise tight.
    """
    tree = strip_parentheses(parse_expression(text))
    while tree.kind == "call" and tree.value in ("ns", "bend", "normal") and tree.args:
        tree = strip_parentheses(min(tree.args, key=lambda arg: arg.kind == "keyword"))  # first positional argument
    return _LINEAR_MARGIN if tree.kind == "name" else _NONLINEAR_MARGIN


class RegressionMigrator:
    """Migrates regressions, and collects their shared designs and learners in `shared_lists`."""

    def __init__(self) -> None:
        self.shared_lists: dict[str, list[Format2Record]] = {"designs": [], "learners": []}
        self._positions: dict[tuple[str, int], int] = {}

    def _intern_component(self, list_name: str, original: Format1Record, migrated: Format2Record) -> int:
        """Append `migrated` to the list `list_name`, once per `original` object, and return its index."""
        if (list_name, id(original)) not in self._positions:
            self._positions[list_name, id(original)] = len(self.shared_lists[list_name])
            self.shared_lists[list_name].append(migrated)
        return self._positions[list_name, id(original)]

    def _migrate_design(self, design: Format1Record) -> int:
        """Migrate `design` and return its index in the shared list."""
        migrated = copy_fields(design, "formula", "variables", "ranges", "products", columns="names", reads_z="uses_z")
        migrated |= copy_fields(
            design, by_action="with_action", column_products="basis_index", contrasts="cell_weights"
        )
        migrated["factors"] = [
            copy_fields(part, "typical", expression="text") | {"margin": infer_margin(part["text"])}
            for part in design["parts"]
        ]
        migrated["constants"] = [
            copy_fields(constants, call="text", values="arrays") for constants in design["learned"]
        ]
        return self._intern_component("designs", design, migrated)

    def migrate_linear(self, predictor: Format1Record) -> Format2Record:
        """Migrate the linear `predictor`."""
        return copy_fields(predictor, "coefficients", "bounds") | {"design": self._migrate_design(predictor["design"])}

    def migrate_learner(self, correction: Format1Record) -> int:
        """Migrate the neural-network `correction` and return its index in the shared list."""
        migrated = {"design": self._migrate_design(correction["inputs"]), "responses": correction["responses"]}
        return self._intern_component(
            "learners", correction, migrated | {"ensembles": [*map(migrate_ensemble, correction["networks"])]}
        )

    def _migrate_location(self, predictor: Format1Record, name: str, corrections: list[Format1Record]) -> Format2Record:
        """Migrate the location model of response `name`: `predictor`, stacked with any entry in `corrections`."""
        for correction in corrections:
            if name in correction["responses"]:
                learner_reference = {
                    "learner": self.migrate_learner(correction),
                    "output": correction["responses"].index(name),
                }
                return {"type": "stacked", "linear": self.migrate_linear(predictor)} | learner_reference
        return {"type": "linear"} | self.migrate_linear(predictor)

    def migrate_multinomial(self, noise: Format1Record) -> Format2Record:
        """Migrate the categorical model `noise` to a multinomial logit."""
        return {"type": "multinomial_logit", "logits": [self.migrate_linear(logit) for logit in noise["logits"]]}

    def migrate_equation(self, noise: Format1Record, name: str, corrections: list[Format1Record]) -> Format2Record:
        """Migrate the structural equation `noise` of response `name`, with the stage's network `corrections`."""
        if noise["type"] == "noise.categorical":
            return self.migrate_multinomial(noise)
        if noise["type"] == "noise.additive":
            return {
                "type": "additive",
                "location": self._migrate_location(noise["mean"], name, corrections),
                "sd": noise["spread"],
            }
        scale = noise["scale"] and copy_fields(noise["scale"], "shift", "low", "high") | {
            "log": self.migrate_linear(noise["scale"]["log"])
        }
        migrated = {"location": self._migrate_location(noise["location"], name, corrections), "scale": scale}
        if noise["type"] == "noise.ordered":
            return migrated | copy_fields(noise, "values", "cuts") | {"type": "ordered_probit"}
        return migrated | copy_fields(noise, transform="warp", normal_scores="shapes") | {"type": "quantile"}
