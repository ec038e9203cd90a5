"""Codecs for the training-data summaries against which a deployed policy is monitored."""

from cfstat.drift.adjustment import CovariateAdjustment
from cfstat.drift.baseline import DriftBaseline, ReferenceRegression
from cfstat.io.serialization.codecs import ARRAY, NUMBER, TEXT, ListOf, Record
from cfstat.io.serialization.format.data import HISTORY_FEATURES

ADJUSTMENT = Record(
    CovariateAdjustment, {"past": ("history_features", HISTORY_FEATURES), "centre": ARRAY, "scale": ARRAY}
)
REFERENCE = Record(
    ReferenceRegression,
    {
        **dict.fromkeys(("kind", "name", "label"), TEXT),
        "scale": NUMBER,
        "covered": ("is_covered", ARRAY),
        "coefficients": ARRAY,
        "root": ("covariance_factor", ARRAY),
        "variance": ARRAY,
        "rows": ("effective_row_counts", ARRAY),
        "df": ("degrees_of_freedom", ARRAY),
    },
)
BASELINE = Record(
    DriftBaseline, {"adjustment": ADJUSTMENT, "measures": ("references", ListOf(REFERENCE)), "information": ARRAY}
)
