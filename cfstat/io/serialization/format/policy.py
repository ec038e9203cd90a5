"""Codecs for a policy: its input representation and its decision rule."""

from cfstat.core.results import Estimate
from cfstat.io.serialization.codecs import (
    ARRAY,
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    ListOf,
    Nullable,
    Record,
    TaggedUnion,
    TupleOf,
)
from cfstat.io.serialization.format.baseline import BASELINE
from cfstat.io.serialization.format.data import DOMAIN, HISTORY_FEATURES, SKETCH, Section
from cfstat.io.serialization.format.regressions import ENSEMBLE, MULTINOMIAL, SETTINGS
from cfstat.io.serialization.format.transitions import TRANSITIONS
from cfstat.policies import Policy
from cfstat.policies.features import QFeatures
from cfstat.policies.rules import FixedRule, GreedyRule, LogitRule
from cfstat.policies.search_record import FairnessCertificate, SearchSpecification
from cfstat.policies.support import ActionSupport, SupportModel
from cfstat.policies.tree import TreeFeatures, TreeRule
from cfstat.policies.views import CounterfactualView, ObservedView

FEATURES = Record(
    QFeatures,
    {
        "categories": ("category_counts", ListOf(INTEGER)),
        "covariate_categories": ("covariate_category_counts", ListOf(INTEGER)),
        "projection": ARRAY,
        "centre": ARRAY,
        "low": ARRAY,
        "high": ARRAY,
        "lines": ("linear_inputs", ARRAY),
        "products": ("product_pairs", ARRAY),
        "hinges": ("hinge_inputs", ARRAY),
        "knots": ARRAY,
        "levels": ("level_count", INTEGER),
        "by_level": ("level_specific", ARRAY),
        "ignored_states": ListOf(INTEGER),
    },
)
SUPPORT_MODEL = Record(
    SupportModel,
    {"features": FEATURES, "logits": ARRAY, "least_probability": ("min_probability", ARRAY), "worlds": ARRAY},
)
SUPPORT = Record(ActionSupport, {"logged": ("is_logged", ARRAY), "guard": ("model", Nullable(SUPPORT_MODEL))})
GREEDY = Record(
    GreedyRule,
    {"features": FEATURES, "coefficients": ARRAY, "support": SUPPORT, "ensemble": Nullable(ENSEMBLE)},
    optional={"stages": ("stage_coefficients", Nullable(ARRAY)), "stage_column": INTEGER},
)
TREE_FEATURES = Record(
    TreeFeatures,
    {
        "world_weights": ARRAY,
        "categories": ("category_counts", ListOf(INTEGER)),
        "covariate_categories": ("covariate_category_counts", ListOf(INTEGER)),
        "levels": ("level_count", INTEGER),
    },
)
TREE = Record(
    TreeRule, {"columns": TREE_FEATURES, "splits": ARRAY, "thresholds": ARRAY, "scores": ARRAY, "support": SUPPORT}
)
RULE = TaggedUnion(
    fixed=Record(FixedRule, {"probabilities": ARRAY}, optional={"substitutes": ListOf(INTEGER)}),
    logit=Record(LogitRule, {"equation": ("model", MULTINOMIAL)}),
    greedy=GREEDY,
    tree=TREE,
)
SEARCH_SPECIFICATION = Record(
    SearchSpecification,
    {
        "q_function": GREEDY,
        "depth": INTEGER,
        "budget": ListOf(TupleOf(INTEGER, NUMBER)),
        "fallback": ("fallback_action", INTEGER),
        "tolerance": Nullable(NUMBER),
        "rung": ("candidate_index", INTEGER),
        "unbounded": ("unbounded_rule", Nullable(TaggedUnion(greedy=GREEDY, tree=TREE))),
    },
    optional={"fallback_substitutes": ListOf(INTEGER)},
)
BOUND = Record(
    Estimate,
    {
        "term": TEXT,
        **dict.fromkeys(("estimate", "std_error", "conf_low", "conf_high", "level"), NUMBER),
        "method": TEXT,
    },
)
CERTIFICATE = Record(
    FairnessCertificate,
    {
        "bound": Nullable(BOUND),
        "stability": Nullable(NUMBER),
        "notes": ListOf(TEXT),
        "unbounded": ("unbounded_upper_limit", Nullable(NUMBER)),
        "left_out": ("excluded_states", ListOf(TEXT)),
    },
)
STATE_VIEW = TaggedUnion(
    observed=Record(ObservedView, {"typical": ("default_states", ARRAY)}),
    counterfactual=Record(CounterfactualView, {"transitions": TRANSITIONS}),
)
POLICY_RECORD = Record(
    Policy,
    {
        "method": TEXT,
        "model": ("settings", SETTINGS),
        "gamma": NUMBER,
        "seed": INTEGER,
        "people": INTEGER,
        "iterations": INTEGER,
        "converged": BOOLEAN,
        "action_shares": ARRAY,
        "fingerprint": TEXT,
        "reads": ("view", STATE_VIEW),
        "rule": RULE,
    },
    optional={
        "past": ("history_features", HISTORY_FEATURES),
        "domain": DOMAIN,
        "sketch": Nullable(SKETCH),
        "search": ("search_specification", Nullable(SEARCH_SPECIFICATION)),
        "assurance": ("certificate", CERTIFICATE),
        "baseline": ("drift_baseline", Nullable(BASELINE)),
    },
    derived=("schema",),
)
POLICY = Section(POLICY_RECORD)
