"""A design as a statsmodels regression that supports formula terms, prediction from a table, and pickling."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.data import PandasData
from statsmodels.regression import linear_model as lm

from cfstat.core.errors import DataError, format_list
from cfstat.data.trajectories import MISSING_CODE, Array, ObservationBatch
from cfstat.formula.design import Design


def fit_statsmodels_ols(
    design: Design,
    observations: ObservationBatch,
    response: Array,
    *,
    name: str,
    index: pd.Index,
    groups: Array,
    weights: Array | None,
    kept: Array,
    encode_table: Callable[[pd.DataFrame], ObservationBatch],
) -> Any:
    """Return statsmodels' OLS results, or WLS results with `weights`, with standard errors clustered by `groups`.

    Inference uses G - 1 degrees of freedom for G groups. `kept` is a mask of the design's columns that are not
    aliased. `encode_table` encodes a table for `predict`, preserving its rows.
    """
    names = [column for column, keep in zip(design.names, kept) if keep]
    data = pd.Series(response, index, name=name), pd.DataFrame(design.build_matrix(observations)[:, kept], index, names)
    model = lm.OLS(*data) if weights is None else lm.WLS(*data, weights=weights / weights.mean())
    model.data = _DesignData(
        *data, weights=model.weights, design=design, estimable_columns=kept, encode_table=encode_table
    )
    covariance_options = {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(groups)[0]}, "use_t": True}

    # statsmodels' solver is inaccurate for polynomials of large values. With X = QR, regressing on Q gives
    # coefficients g with covariance V, and then beta = R^-1 g and cov(beta) = R^-1 V R^-T.
    q, r = np.linalg.qr(model.wexog)
    r_inverse = np.linalg.inv(r)
    q_model = lm.OLS(model.wendog, q, hasconst=False)
    model.rank = q_model.rank = len(names)
    q_results = lm.OLSResults(q_model, q.T @ model.wendog, np.eye(len(names)), **covariance_options)
    model.wexog_singular_values = np.linalg.svd(r, compute_uv=False)
    model.pinv_wexog = r_inverse @ q.T
    model.normalized_cov_params = r_inverse @ r_inverse.T
    results = (_OLSResults if weights is None else _RegressionResults)(
        model, np.linalg.solve(r, q_results.params), model.normalized_cov_params, **covariance_options
    )
    results.cov_params_default = r_inverse @ q_results.cov_params() @ r_inverse.T
    results.effects = q_results.params  # for sequential sums of squares
    return lm.RegressionResultsWrapper(results)


class _DesignData(PandasData):
    """Model data whose `model_spec` is derived from `design` on access, because patsy's objects cannot be pickled."""

    design: Design
    estimable_columns: Array
    encode_table: Callable[[pd.DataFrame], ObservationBatch]

    @property
    def model_spec(self) -> Any:
        """patsy's DesignInfo. A fully aliased term is omitted, and a partly aliased factor has no coding."""
        info = patsy.DesignInfo(self.xnames)
        offsets = np.concatenate([[0], np.cumsum(self.estimable_columns)]).tolist()
        info.term_slices = {}
        info.factor_infos = {}
        info.term_codings = {}
        for texts, columns in self.design.term_slices.items():
            if not self.estimable_columns[columns].any():
                continue
            factors = [patsy.LookupFactor(text) for text in texts]
            term = patsy.Term(factors)
            info.term_slices[term] = slice(offsets[columns.start], offsets[columns.stop])
            if (
                len(texts) == 1
                and self.estimable_columns[columns].all()
                and (contrasts := self.design.get_contrasts(texts[0]))
            ):
                levels, matrix = contrasts
                contrast_matrix = patsy.ContrastMatrix(matrix, list(self.design.names[columns]))
                info.factor_infos[factors[0]] = patsy.FactorInfo(factors[0], "categorical", {}, categories=levels)
                info.term_codings[term] = [patsy.SubtermInfo(factors, {factors[0]: contrast_matrix}, matrix.shape[1])]
        info.term_name_slices = {term.name(): columns for term, columns in info.term_slices.items()}
        return info

    def build_regressors(self, table: Any) -> pd.DataFrame:
        """Return the design matrix of `table`: a DataFrame, a dict of columns, or one row as a Series or a dict."""
        if not isinstance(table, pd.DataFrame):
            is_row = isinstance(table, pd.Series) or (isinstance(table, dict) and all(map(np.isscalar, table.values())))
            table = pd.DataFrame([table] if is_row else table)
        observations = self.encode_table(table)
        matrix = self.design.build_matrix(observations.replace_fields(action=np.maximum(observations.action, 0)))[
            :, self.estimable_columns
        ]
        if self.design.reads_action:
            matrix[observations.action == MISSING_CODE] = np.nan
        return pd.DataFrame(matrix, table.index)


class _RegressionResults(lm.RegressionResults):
    """Results that predict from a table. statsmodels derives robust results with the same class."""

    def predict(self, exog: Any = None, transform: bool = True, *args: Any, **options: Any) -> Any:
        return super().predict(self._encode_exog(exog, transform), False, *args, **options)

    def get_prediction(self, exog: Any = None, transform: bool = True, *args: Any, **options: Any) -> Any:
        return super().get_prediction(self._encode_exog(exog, transform), False, *args, **options)

    def t_test_pairwise(self, term_name: str, *args: Any, **options: Any) -> Any:
        factor_names = [term.name() for term in self.model.data.model_spec.term_codings]
        if term_name not in factor_names:
            raise DataError(
                f"term_name={term_name!r} must be a categorical main effect with no aliased level. "
                f"This model has {format_list(factor_names, 20) or 'none'}."
            )
        return super().t_test_pairwise(term_name, *args, **options)

    def _encode_exog(self, exog: Any, transform: bool) -> Any:
        return self.model.data.build_regressors(exog) if transform and exog is not None else exog


class _OLSResults(_RegressionResults, lm.OLSResults):
    """Unweighted results, which add statsmodels' influence and outlier diagnostics."""
