"""Codecs for regressions: designs, coefficients, networks and noise models."""

from cfstat.formula.design import Design, TransformState
from cfstat.formula.program import DesignFactor
from cfstat.io.serialization.codecs import (
    ARRAY,
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    KeyCodecs,
    ListOf,
    Nullable,
    Record,
    SharedReference,
    TaggedUnion,
    TupleOf,
)
from cfstat.learners.linear import LinearPredictor
from cfstat.learners.mlp import Network
from cfstat.learners.monotone import MonotoneMap
from cfstat.learners.settings import LM, NN
from cfstat.learners.stacking import ResidualEnsemble, SharedEnsemble, StackedPredictor
from cfstat.transitions.noise.additive import AdditiveEquation
from cfstat.transitions.noise.categorical import CategoricalEquation
from cfstat.transitions.noise.deterministic import DeterministicEquation
from cfstat.transitions.noise.jumps import JumpEquation
from cfstat.transitions.noise.ordered import OrderedEquation
from cfstat.transitions.noise.quantile import QuantileEquation, ScalePredictor

_BOUNDS = TupleOf(NUMBER, NUMBER)

_LINEAR_SETTINGS: KeyCodecs = {"cv_folds": INTEGER, "ridge": NUMBER, "iterations": INTEGER}
_NETWORK_SETTINGS: KeyCodecs = {
    "hidden": ListOf(INTEGER),
    **dict.fromkeys(("epochs", "batch_size", "patience"), INTEGER),
    **dict.fromkeys(("learning_rate", "validation", "min_delta"), NUMBER),
    **dict.fromkeys(("early_stopping", "standardize", "one_hot"), BOOLEAN),
    "device": TEXT,
}
SETTINGS = TaggedUnion(lm=Record(LM, _LINEAR_SETTINGS), nn=Record(NN, _LINEAR_SETTINGS | _NETWORK_SETTINGS))

FACTOR = Record(DesignFactor, {"expression": ("text", TEXT), "typical": ("default_values", ARRAY), "margin": NUMBER})
CONSTANTS = Record(TransformState, {"call": ("text", TEXT), "values": ("arrays", ListOf(ARRAY))})
DESIGN = Record(
    Design,
    {
        "formula": TEXT,
        "columns": ("names", ListOf(TEXT)),
        "variables": ListOf(TEXT),
        "reads_z": ("uses_z", BOOLEAN),
        "by_action": ("with_action", BOOLEAN),
        "factors": ListOf(FACTOR),
        "constants": ("transform_states", ListOf(CONSTANTS)),
        "ranges": ARRAY,
        "products": ARRAY,
        "column_products": ("basis_index", ARRAY),
        "contrasts": ("cell_weights", ARRAY),
    },
    derived=("schema",),
)
_DESIGN = SharedReference("designs", DESIGN)
LINEAR = Record(LinearPredictor, {"design": _DESIGN, "coefficients": ARRAY, "bounds": Nullable(_BOUNDS)})

NETWORK = Record(
    Network,
    {
        "layers": ListOf(ARRAY),
        "output_scale": ("target_scale", ARRAY),
        "low": ARRAY,
        "high": ARRAY,
        "centre": ARRAY,
        "spread": ("input_scale", ARRAY),
        "losses": ARRAY,
    },
)
ENSEMBLE = Record(ResidualEnsemble, {"members": ListOf(TaggedUnion(mlp=NETWORK)), "share": ("shrinkage", ARRAY)})
LEARNER = Record(SharedEnsemble, {"design": _DESIGN, "responses": ListOf(TEXT), "ensembles": ListOf(ENSEMBLE)})
SHARED_LEARNER = SharedReference("learners", LEARNER)
STACKED = Record(
    StackedPredictor, {"linear": LINEAR, "learner": ("ensemble", SHARED_LEARNER), "output": ("column", INTEGER)}
)
_LOCATION = TaggedUnion(linear=LINEAR, stacked=STACKED)

SCALE = Record(ScalePredictor, {"log": LINEAR, "shift": NUMBER, "low": NUMBER, "high": NUMBER})
MONOTONE_MAP = Record(MonotoneMap, {"x": ARRAY, "y": ARRAY})
ADDITIVE = Record(AdditiveEquation, {"location": ("mean", _LOCATION), "sd": ("noise_sd", NUMBER)})
QUANTILE = Record(
    QuantileEquation,
    {
        "location": _LOCATION,
        "scale": Nullable(SCALE),
        "transform": Nullable(MONOTONE_MAP),
        "normal_scores": ("normal_score_maps", ListOf(MONOTONE_MAP)),
    },
)
PROBIT = Record(OrderedEquation, {"location": _LOCATION, "scale": Nullable(SCALE), "values": ARRAY, "cuts": ARRAY})
MULTINOMIAL = Record(CategoricalEquation, {"logits": ListOf(LINEAR)})
JUMPS = Record(JumpEquation, {"change": ("jump", PROBIT), "state": INTEGER, "bounds": _BOUNDS})
_NOISY = TaggedUnion(
    additive=ADDITIVE, quantile=QUANTILE, ordered_probit=PROBIT, multinomial_logit=MULTINOMIAL, jumps=JUMPS
)
DETERMINISTIC = Record(
    DeterministicEquation, {"rules": ARRAY, "applies": ARRAY, "bounds": _BOUNDS, "otherwise": ("fallback", _NOISY)}
)
EQUATION = TaggedUnion(**_NOISY.records, ruled=DETERMINISTIC)
