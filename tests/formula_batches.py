"""The schema, frames and assertions that the formula tests share."""

import numpy as np
import pandas as pd

from cfstat.data.schema import Schema, Variable
from cfstat.data.trajectories import ObservationBatch
from cfstat.formula import build_design

LABELS = {
    "smokes": ("no", "yes"),
    "grade": ("low", "mid", "high"),
    "ward": ("a", "b", "c"),
    "site": ("east", "north", "west"),
}
SCHEMA = Schema(
    id="patient",
    t="week",
    z=("sex", "race"),
    states=(
        Variable("pain"),
        Variable("sleep"),
        Variable("dose"),
        Variable("smokes", LABELS["smokes"]),
        Variable("grade", LABELS["grade"], ordered=True),
        Variable("ward", LABELS["ward"]),
    ),
    action="care",
    reward="relief",
    levels=(("F", "q"), ("F", "r"), ("M", "p"), ("M", "q"), ("M", "r")),
    actions=("no", "some", "yes"),
    covariates=(Variable("age"), Variable("site", LABELS["site"])),
)


def make_batch(row_count, seed=0):
    """Return a random frame of `row_count` rows that follows SCHEMA."""
    rng = np.random.default_rng(seed)
    codes = [rng.integers(label_count, size=row_count) for label_count in (2, 3, 3)]
    state = np.column_stack(
        [rng.normal(size=row_count), rng.uniform(1, 9, row_count), 8 * rng.integers(5, size=row_count), *codes]
    )
    covariates = np.column_stack([rng.uniform(20, 70, row_count), rng.integers(3, size=row_count)])
    action = rng.integers(3, size=row_count)
    z = rng.integers(5, size=row_count)
    week = rng.integers(6, size=row_count)
    return ObservationBatch(state, action, z, week.astype(float), covariates, np.ones((row_count, 0), bool))


def decode_batch(observations):
    """Return `observations` as a DataFrame for patsy, with every label decoded except those of the ordinal `grade`."""
    df = pd.DataFrame(
        np.column_stack([observations.state, observations.covariates]), columns=[*SCHEMA.state_names, "age", "site"]
    )
    for name in ("smokes", "ward", "site"):
        df[name] = np.array(LABELS[name])[df[name].astype(int)]
    df[["sex", "race"]] = np.array(SCHEMA.levels)[observations.z]
    return df.assign(care=np.array(SCHEMA.actions)[observations.action], week=observations.time.astype(int))


BATCH = make_batch(300)
TABLE = decode_batch(BATCH)


def replace_states(observations=BATCH, **state_values):
    """Return the leading rows of `observations`, with each state in `state_values` replaced by the given column."""
    observations = observations.take(np.arange(len(next(iter(state_values.values())))))
    for name, column in state_values.items():
        observations.state[:, SCHEMA.state_names.index(name)] = column
    return observations


def build_matrix(rhs, training_batch=BATCH, test_frame=None):
    """Fit `rhs` on `training_batch`, and return its design matrix on `test_frame` (by default the training rows)."""
    return build_design(rhs, SCHEMA, training_batch).build_matrix(training_batch if test_frame is None else test_frame)


def assert_close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
