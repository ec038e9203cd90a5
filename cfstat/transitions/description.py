"""Text summaries and loss tables of a transition model."""

import pandas as pd

from cfstat.core.errors import format_list
from cfstat.data.description import format_accepted_differences
from cfstat.data.schema import Schema
from cfstat.formula import format_formula
from cfstat.learners.base import ModelSettings
from cfstat.learners.mlp import Network
from cfstat.learners.stacking import ResidualEnsemble
from cfstat.transitions.coefficients import MeanFit, get_linear_predictor
from cfstat.transitions.model import StructuralModel
from cfstat.transitions.specification import ModelSpecification, ResponseSpecification

_REGRESSION_NAMES = {
    "additive": "OLS",
    "quantile": "location-scale regression",
    "ordered": "ordered probit",
    "jumps": "ordered probit of the change",
    "categorical": "multinomial logit",
}


def format_regression_name(specification: ResponseSpecification, model: StructuralModel, schema: Schema) -> str:
    """Return the display name of the regression that `specification` specifies."""
    if specification.is_deterministic:
        return "exact rule"
    stage = model.get_equation_system(specification.name, schema)
    name = _REGRESSION_NAMES[specification.noise]
    linear = get_linear_predictor(stage.equations[stage.names.index(specification.name)])
    name += " of the transformed response" * specification.has_transform
    if linear.design.is_penalised.any():
        return "penalised spline" if specification.noise == "additive" else f"{name}, with a penalised spline"
    return name


def describe_transitions(
    model_specification: ModelSpecification,
    models: tuple[StructuralModel, ...],
    means: tuple[MeanFit, ...],
    settings: ModelSettings,
    schema: Schema,
) -> list[str]:
    """Return the lines of the text summary of a transition fit."""
    folds_text = f", in {len(models)} folds" if len(models) > 1 else ""
    lines = [
        f"{'Models' if schema.is_single_decision else 'Transitions'} for the levels "
        f"{format_list(schema.world_labels, 8)}{folds_text}"
    ]
    lines += filter(None, [format_accepted_differences(schema)])
    learner = "an MLP" if settings.name == "nn" else settings.name
    shares = {
        name: max(ensemble.shrinkage[column] for ensemble in shared.ensembles)
        for shared in models[0].ensembles
        if shared.design.with_action or schema.is_single_decision
        for column, name in enumerate(shared.responses)
    }
    for specification in model_specification.reported:
        learner_text = (
            f", plus {shares[specification.name]:.2f} times {learner} on its residuals"
            if specification.name in shares
            else ""
        )
        lines += [format_formula(specification.name, specification.formula, schema)]
        lines += [
            f"    model: {format_regression_name(specification, models[0], schema)}{learner_text}",
            f"    noise: {specification.describe_model()}",
        ]
        lines += [
            f"    under {action!r}: {_format_rule(rule, schema)}"
            for action, rule in zip(schema.actions, specification.rules)
            if rule
        ]
        aliased = [term for mean in means if mean.response == specification.name for term in mean.aliased]
        lines += [f"    aliased: {format_list(aliased, 8)}"] if aliased else []
    lines += [
        f"first {specification.name}: ~ {specification.formula}; noise: {specification.describe_model()}"
        for specification in model_specification.initial
        if not schema.is_single_decision
    ]
    unit = "person" if schema.cluster is None else repr(schema.cluster)
    weights_text = "" if schema.weights is None else f" weighted by {schema.weights!r},"
    return [*lines, f"Coefficients are those of each model's formula,{weights_text} with errors clustered by {unit}."]


def _format_rule(rule: tuple[float, ...], schema: Schema) -> str:
    """Format the linear `rule`, an intercept followed by one slope per state, as an expression."""
    terms = [name if slope == 1 else f"{slope:g} {name}" for name, slope in zip(schema.state_names, rule[1:]) if slope]
    return " + ".join([*terms, *[f"{rule[0]:g}"] * (bool(rule[0]) or not terms)]).replace("+ -", "- ")


def list_networks(ensemble: ResidualEnsemble) -> list[Network]:
    return [fit for fit in ensemble.members if isinstance(fit, Network)]


def concatenate_losses(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the loss `tables`; if there are none, return an empty table with the same columns."""
    columns = ["network", "epoch", "training", "validation"]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)


def build_loss_table(models: tuple[StructuralModel, ...], schema: Schema) -> pd.DataFrame:
    """Return the training and validation loss by epoch for every network in `models`."""
    tables = []
    for fold, model in enumerate(models):
        for shared in model.ensembles:
            for world, ensemble in zip(schema.world_labels, shared.ensembles):
                name = ", ".join(shared.responses) + (f" [{world}]" if len(shared.ensembles) > 1 else "")
                name += f", fold {fold + 1}" if len(models) > 1 else ""
                tables += [network.build_loss_table(name) for network in list_networks(ensemble)]
    return concatenate_losses(tables)
