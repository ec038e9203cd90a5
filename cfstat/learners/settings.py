"""Parsing of the ``model=`` argument."""

from typing import Any

from cfstat.core.errors import DataError
from cfstat.learners.base import LM, Learner, ModelSettings
from cfstat.learners.mlp import NN
from cfstat.learners.regressor import SklearnLearner, is_regressor

__all__ = ["LM", "NN", "ModelSettings", "resolve_model_settings"]


def resolve_model_settings(model: Any) -> ModelSettings:
    """Convert `model` (a name, a settings object or a scikit-learn regressor) to a settings object."""
    if isinstance(model, LM | Learner):
        return model
    if isinstance(model, str) and model in ("lm", "nn"):
        return LM() if model == "lm" else NN()
    if is_regressor(model):
        return SklearnLearner.from_estimator(model)
    raise DataError(
        f"model={model!r} is not known. Use one of 'lm', 'nn', LM(), NN(), or an instance of a scikit-learn regressor."
    )
