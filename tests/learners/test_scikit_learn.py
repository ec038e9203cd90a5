"""scikit-learn pipelines as `model=`, and FairFeatures inside pipelines."""

import numpy as np
import pandas as pd
import polars
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cfstat
from cfstat.learners.settings import resolve_model_settings


def test_pipeline_receives_weights_under_metadata_routing():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(50, 2))
    response = rng.normal(size=(50, 1))
    weights = rng.uniform(size=(50, 1))
    pipeline = make_pipeline(StandardScaler(), Ridge())
    with sklearn.config_context(enable_metadata_routing=True):
        fitted = resolve_model_settings(pipeline).fit(
            inputs, response, weights, held_out=np.zeros(50, dtype=bool), seed=0
        )
        predictions = fitted.predict(inputs)
    pipeline.fit(inputs, response[:, 0], ridge__sample_weight=weights[:, 0] / weights.mean())
    np.testing.assert_allclose(predictions[:, 0], pipeline.predict(inputs))


@pytest.fixture
def features():
    rng = np.random.default_rng(0)
    jobs = rng.choice(["a", "b", "c"], 300, p=[0.2, 0.6, 0.2])
    return pd.DataFrame({"z": rng.choice(["F", "M"], 300), "x": rng.normal(size=300), "job": jobs})


def test_cross_validation_scores_fold_with_unseen_label(features):
    features.loc[0, "job"] = "d"
    pipeline = make_pipeline(cfstat.FairFeatures(covariates="job"), LogisticRegression())
    with pytest.warns(cfstat.CfstatWarning, match="'job' contains 'd'"):
        assert (cross_val_score(pipeline, features, features["x"] > 0, cv=3) > 0.9).all()


@pytest.mark.filterwarnings("ignore:.*still depend on z")
@pytest.mark.parametrize("covariates", ["job", None])
def test_unseen_label_is_transformed_as_most_frequent(features, covariates):
    transformer = cfstat.FairFeatures(covariates=covariates, handle_unknown="ignore").fit(features)
    batch = features.head(3).assign(job=["a", "d", "c"])
    expected = transformer.transform(batch.replace("d", "b"))
    for table in (batch, batch.astype({"job": "category"}), polars.from_pandas(batch)):
        pd.testing.assert_frame_equal(transformer.transform(table), expected)
    with pytest.raises(cfstat.DataError, match="'X'"):
        transformer.transform(batch.assign(z="X"))
    with pytest.raises(cfstat.DataError, match="'d'"):
        transformer.set_params(handle_unknown="error").transform(batch)
