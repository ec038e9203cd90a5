"""The learner and predictor interfaces.

A formula is always fitted by least squares or maximum likelihood. A learner is fitted to the residuals of that fit
(`stacking.py`), for both transition models and Q functions. To add a learner, subclass `Learner` in a new module and
pass an instance as ``model=``. `regressor.py` is a short example.
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Protocol

import numpy as np

from cfstat.core.errors import DataError, require_count
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.formula import Design


class PredictionInputs:
    """A batch of rows to predict, with a cache of values that predictors share, such as a formula's basis."""

    def __init__(self, observations: ObservationBatch) -> None:
        self.observations = observations
        self._cache: dict[object, Any] = {}

    def get_or_compute(self, key: object, compute: Callable[[ObservationBatch], Any]) -> Any:
        """Return the value cached under `key`, calling `compute(observations)` on a cache miss."""
        if key not in self._cache:
            self._cache[key] = compute(self.observations)
        return self._cache[key]

    def get_basis(self, design: Design) -> tuple[Array, Array]:
        """Return the basis of `design`, of shape (columns, rows), and each row's cell, of shape (rows,)."""
        if (basis := self._cache.get(design.formula)) is None:
            basis = self._cache[design.formula] = self._compute_basis(design)
        return basis

    def _compute_basis(self, design: Design) -> tuple[Array, Array]:
        return design.evaluate_basis(self.observations), design.compute_cell_index(self.observations)


class InputSlice(PredictionInputs):
    """Consecutive rows of other inputs. Each formula is evaluated once, for all rows of `parent`."""

    def __init__(self, parent: PredictionInputs, rows: slice) -> None:
        super().__init__(parent.observations.slice_rows(rows))
        self._parent = parent
        self._rows = rows

    def _compute_basis(self, design: Design) -> tuple[Array, Array]:
        basis, cell = self._parent.get_basis(design)
        return basis[:, self._rows], cell[self._rows]


class Predictor(Protocol):
    """The interface of the location and scale predictors of a noise model."""

    def predict(self, inputs: PredictionInputs) -> Array:
        """Return the predictions for `inputs`, shape (rows,)."""


class FittedLearner(Protocol):
    """The interface of the fitted model that `Learner.fit` returns."""

    def predict(self, inputs: Array) -> Array:
        """Return predictions of shape (rows, responses) for `inputs` of shape (rows, features)."""


@dataclass(frozen=True, kw_only=True)
class LM:
    """Settings for ``model="lm"``.

    Parameters
    ----------
    cv_folds : int
        Number of person-level cross-validation folds with which ``"auto"`` selects a formula.
    ridge : float
        Minimum penalty per row on a Q function's standardised coefficients. Transition models are not penalised.
    iterations : int
        Maximum number of fitted Q iterations.

    Examples
    --------
    >>> LM(cv_folds=10).cv_folds
    10
    """

    name: ClassVar[str] = "lm"
    cv_folds: int = 5
    ridge: float = 1e-3
    iterations: int = 500

    def __post_init__(self) -> None:
        require_count("cv_folds", self.cv_folds, minimum=2)
        require_count("iterations", self.iterations)
        require_positive("ridge", self.ridge)
        convert_numpy_scalars(self)


@dataclass(frozen=True, kw_only=True)
class Learner:
    """Base class of flexible regressions. The fields shared with `LM` configure the underlying linear fit."""

    min_ensemble_weight: ClassVar[float] = 0.0  # minimum stacking weight, regardless of held-out performance
    cv_folds: int = LM.cv_folds
    ridge: float = LM.ridge
    iterations: int = LM.iterations

    def __post_init__(self) -> None:
        LM(cv_folds=self.cv_folds, ridge=self.ridge, iterations=self.iterations)
        convert_numpy_scalars(self)

    @property
    def name(self) -> str:
        """The name of the learner in summaries."""
        return type(self).__name__

    def fit(self, inputs: Array, response: Array, weights: Array, *, held_out: Array, seed: int) -> FittedLearner:
        """Regress `response`, shape (rows, responses), on `inputs`, shape (rows, features).

        `weights` has the shape of `response`, and is 0 where the response is missing. Rows in the mask `held_out`
        must not be fitted, but may be used for early stopping. All randomness must derive from `seed`.
        """
        raise NotImplementedError

    def splits(self, units: Any, rng: np.random.Generator, folds: int) -> list[Array]:
        """Return one mask of held-out people per fit; by default K-fold, so that every residual is out of sample."""
        fold = units.assign_folds(folds, rng)
        return [fold == fold_index for fold_index in range(fold.max() + 1)]


ModelSettings = LM | Learner


def require_positive(name: str, value: object) -> None:
    """Raise DataError unless `value`, the argument for parameter `name`, is a finite positive number."""
    if not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise DataError(f"{name}={value!r} must be a positive number.")


def convert_numpy_scalars(settings: object) -> None:
    """Convert the numpy scalar fields of `settings` to Python scalars in place, for JSON serialisation."""
    for name, value in vars(settings).items():
        if isinstance(value, np.generic):
            object.__setattr__(settings, name, value.item())
