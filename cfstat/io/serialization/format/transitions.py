"""Codecs for a transition model, stored as one record per response."""

from typing import Any

from cfstat.core.errors import DataError
from cfstat.io.serialization.codecs import (
    ARRAY,
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    CodecScope,
    ListOf,
    Nullable,
    Primitive,
    Record,
    TextOr,
    TupleOf,
    read_key,
)
from cfstat.io.serialization.format.data import DOMAIN, Section
from cfstat.io.serialization.format.regressions import EQUATION, LINEAR, SETTINGS, SHARED_LEARNER
from cfstat.transitions import TransitionFit
from cfstat.transitions.coefficients import Coefficients, MeanFit
from cfstat.transitions.model import EquationSystem, StructuralModel
from cfstat.transitions.response_types import ResponseType
from cfstat.transitions.specification import ModelSpecification, ResponseSpecification

RESPONSE_TYPE = Record(
    ResponseType, {"family": TEXT, "low": Nullable(NUMBER), "high": Nullable(NUMBER), "whole": ("is_integer", BOOLEAN)}
)
RESPONSE = Record(
    ResponseSpecification,
    {
        "name": TEXT,
        "kind": ("response_type", RESPONSE_TYPE),
        "declared_kind": ("declared_type", Nullable(TextOr(TupleOf(Nullable(NUMBER), Nullable(NUMBER))))),
        "formula": TEXT,
        "searched": ("is_auto_selected", BOOLEAN),
        "noise": TEXT,
        "asked_noise": ("requested_noise", TEXT),
        "reason": TEXT,
        "scale_formula": ("scale", Nullable(TEXT)),
        "transformed": ("has_transform", BOOLEAN),
        "shape_by_level": ("by_level", BOOLEAN),
    },
    optional={
        "rules": ListOf(Nullable(ListOf(NUMBER))),
        "repairs": Nullable(ListOf(TEXT)),
        "transition_bounds": Nullable(TupleOf(NUMBER, NUMBER)),
    },
)
LEAST_SQUARES = Record(
    MeanFit,
    {
        "linear": ("predictor", LINEAR),
        "estimated": ("is_estimated", ARRAY),
        "rows": ("row_count", INTEGER),
        "people": ("person_count", INTEGER),
        "r_squared": NUMBER,
        "sigma": NUMBER,
    },
    derived=("response",),
)
COEFFICIENT_TABLE = Record(
    Coefficients,
    {"terms": ListOf(TEXT), "estimates": ARRAY, "std_errors": ARRAY, "df": ("degrees_of_freedom", NUMBER)},
    derived=("response",),
)
FOLD = Record(
    StructuralModel,
    {"action_shares": ARRAY, "learners": ("ensembles", ListOf(SHARED_LEARNER))},
    optional={"exact_states": ListOf(INTEGER)},
    derived=("initial", "state", "reward", "history_features", "mixed_worlds"),
)
FIT = Record(
    TransitionFit,
    {
        "model": ("settings", SETTINGS),
        "mode": TEXT,
        "history": TEXT,
        "seed": INTEGER,
        "level_shares": ARRAY,
        "fingerprint": TEXT,
    },
    optional={"domain": DOMAIN},
    derived=("schema", "specification", "models", "mean_fits", "coefficient_tables", "training_panel"),
)
_OBJECTS = ListOf(Primitive(dict))


class _TransitionFitCodec:
    """Converts between a fit, which groups equations by fold, and the file, which groups them by response."""

    def write(self, fit: TransitionFit, scope: CodecScope) -> Any:
        fit_node = FIT.write(fit, scope)
        if any(
            stage.shifts is not None for model in fit.models for stage in (model.initial, model.state, model.reward)
        ):
            raise DataError("Cannot save a fit with sensitivity-analysis shifts; expected stage.shifts=None.")
        equations = zip(*(model.initial.equations + model.joint.equations for model in fit.models))
        responses = [
            RESPONSE.write(specification, scope) | {"equations": ListOf(EQUATION).write(folds, scope)}
            for specification, folds in zip(fit.specification.responses, equations, strict=True)
        ]
        initial_responses = responses[: len(fit.specification.initial)]
        transition_responses = responses[len(fit.specification.initial) :]
        responses_by_name = {response["name"]: response for response in transition_responses}
        for key, record, summaries in (
            ("least_squares", LEAST_SQUARES, fit.mean_fits),
            ("table", COEFFICIENT_TABLE, fit.coefficients),
        ):
            for summary in summaries:
                responses_by_name[summary.response][key] = record.write(summary, scope)
        folds = ListOf(FOLD).write(fit.models, scope)
        return fit_node | {
            "first_states": initial_responses,
            "next_states": transition_responses[:-1],
            "reward": transition_responses[-1],
            "folds": folds,
        }

    def read(self, node: Any, scope: CodecScope) -> TransitionFit:
        initial_responses, next_responses, folds = (
            read_key(node, key, _OBJECTS, scope) for key in ("first_states", "next_states", "folds")
        )
        response_groups = initial_responses, next_responses, (read_key(node, "reward", Primitive(dict), scope),)
        specifications = [tuple(RESPONSE.read(response, scope) for response in group) for group in response_groups]
        model_specification = ModelSpecification(specifications[0], specifications[1], specifications[2][0])
        initial, state, reward = (
            _read_equation_systems(*pair, len(folds), scope) for pair in zip(response_groups, specifications)
        )
        history_features = model_specification.build_history_features(scope.schema)
        models = tuple(
            FOLD.read(
                fold,
                scope,
                initial=initial[fold_index],
                state=state[fold_index],
                reward=reward[fold_index],
                history_features=history_features,
            )
            for fold_index, fold in enumerate(folds)
        )
        means, tables = (
            tuple(
                record.read(response_node[key], scope, response=response_node["name"])
                for response_node in response_groups[1] + response_groups[2]
                if key in response_node
            )
            for key, record in (("least_squares", LEAST_SQUARES), ("table", COEFFICIENT_TABLE))
        )
        return FIT.read(
            node, scope, specification=model_specification, models=models, mean_fits=means, coefficient_tables=tables
        )


def _read_equation_systems(
    responses: tuple[Any, ...], specifications: tuple[ResponseSpecification, ...], fold_count: int, scope: CodecScope
) -> list[EquationSystem]:
    """Deserialize the equations of `responses`, and return an EquationSystem for each of `fold_count` folds."""
    equations = [read_key(response, "equations", ListOf(EQUATION), scope) for response in responses]
    if not equations or any(len(fold_equations) != fold_count for fold_equations in equations):
        raise DataError(
            f"Responses have {list(map(len, equations))} equations; expected one equation for each fold ({fold_count})."
        )
    names = tuple(specification.name for specification in specifications)
    response_types = tuple(specification.response_type for specification in specifications)
    return [
        EquationSystem.from_schema(names, response_types, fold_system, scope.schema) for fold_system in zip(*equations)
    ]


TRANSITIONS = Section(_TransitionFitCodec())
