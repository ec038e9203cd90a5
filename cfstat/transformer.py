"""A scikit-learn transformer that computes counterfactually fair features."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from cfstat.core.errors import emit_warning, format_list, require_choice
from cfstat.data import Panel, encode_panel
from cfstat.data.columns import factorize_column, find_label, map_codes
from cfstat.data.input_table import copy_columns, get_column_names
from cfstat.data.roles import get_fitted_roles
from cfstat.transitions import fit_transitions


class FairFeatures(TransformerMixin, BaseEstimator):
    """Replaces each state by its values in every group's world, for tables with one row a person.

    With continuous states, a predictor that reads only the result is counterfactually fair as far as their model is
    right. A discrete state keeps part of z's effect, and a binary one may keep all, so fitting warns of them. An
    `audit` of the whole pipeline measures what is left. A categorical column becomes indicators of all
    labels but the first.

    Parameters
    ----------
    z, covariates, order, resolving, na, real
        As for `Panel`.
    state : str or list of str, optional
        By default all the other columns.
    formula, model, noise, kinds, seed
        As for `fit_transitions`.
    handle_unknown : {"warn", "ignore", "error"}
        For a label of a state or covariate that `fit` did not see: replace it by the column's most frequent label,
        with or without a warning, or raise DataError. An unseen level of z always raises DataError.

    Attributes
    ----------
    transitions_ : TransitionFit

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn.pipeline import make_pipeline
    >>> rng = np.random.default_rng(0)
    >>> people = pd.DataFrame({"sex": rng.choice(["F", "M"], 500), "score": rng.normal(size=500)})
    >>> pipeline = make_pipeline(FairFeatures(z="sex"), LogisticRegression()).fit(people, people["score"] > 0)
    >>> pipeline[0].get_feature_names_out().tolist()
    ['score[F]', 'score[M]']
    """

    def __init__(
        self,
        *,
        z: str | Sequence[str] = "z",
        state: str | Sequence[str] | None = None,
        covariates: str | Sequence[str] | None = None,
        order: Any = None,
        resolving: str | Sequence[str] | None = None,
        na: Any = None,
        real: Any = None,
        formula: str | Sequence[str] = "auto",
        model: Any = "lm",
        noise: str = "auto",
        kinds: Mapping[str, Any] | None = None,
        seed: int = 0,
        handle_unknown: str = "warn",
    ) -> None:
        self.z = z
        self.state = state
        self.covariates = covariates
        self.order = order
        self.resolving = resolving
        self.na = na
        self.real = real
        self.formula = formula
        self.model = model
        self.noise = noise
        self.kinds = kinds
        self.seed = seed
        self.handle_unknown = handle_unknown

    def fit(self, X: pd.DataFrame, y: Any = None) -> FairFeatures:
        """Fit the model of the states in `X`. `y` is ignored."""
        names = get_column_names(X)
        roles = self.get_params(deep=False)
        require_choice("handle_unknown", roles.pop("handle_unknown"), ("warn", "ignore", "error"))
        options = {name: roles.pop(name) for name in ("formula", "model", "noise", "kinds", "seed")}
        if self.state is None:
            non_state_names = {
                str(name)
                for argument in (self.z, self.covariates)
                if argument is not None
                for name in np.ravel(argument)
            }
            roles["state"] = [name for name in names if name not in non_state_names]
        panel = Panel(X, id=None, t=None, action=None, reward=None, **roles)
        self.transitions_ = fit_transitions(data=panel, **options)
        if caveat := self.transitions_.specification.describe_caveat(panel.schema):
            emit_warning(f"{caveat} These features still depend on z, so audit any predictor that reads them.")
        self.most_frequent_labels_ = {
            variable.name: _find_most_frequent_label(panel.table[variable.name])
            for variable in (*panel.schema.states, *panel.schema.covariates)
            if variable.labels is not None
        }
        self.feature_names_in_ = np.array(names, dtype=object)
        self.n_features_in_ = len(names)
        return self

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return the features of `X`, with its index."""
        check_is_fitted(self)
        fit = self.transitions_
        panel = fit.domain.validate_panel(encode_panel(self._replace_unknown_labels(X), fit.schema), True)
        states = fit.models[0].state.clip_to_support(fit.compute_worlds(panel.rows)[0])
        values = np.hstack([panel.rows.observations.covariates, *states.transpose(2, 1, 0)])[panel.position]
        features = {
            name: values[:, index] if code is None else 1.0 * (np.rint(values[:, index]) == code)
            for name, index, code in self._list_features()
        }
        return pd.DataFrame(features, index=panel.index)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns that `transform` returns."""
        check_is_fitted(self)
        return np.array([name for name, _, _ in self._list_features()], dtype=object)

    def _replace_unknown_labels(self, table: Any) -> Any:
        """Return `table` with the unseen labels of states and covariates replaced according to `handle_unknown`."""
        if self.handle_unknown == "error":
            return table
        schema = self.transitions_.schema
        roles = get_fitted_roles(schema, get_column_names(table))
        columns = copy_columns(table, roles.list_role_columns())
        for variable in (*schema.states, *schema.covariates):
            if variable.labels is None:
                continue
            codes, labels = factorize_column(columns[variable.name])
            valid_labels = (*variable.labels, *dict(schema.na).get(variable.name, ()))
            is_unknown = [find_label(label, valid_labels) is None for label in labels]
            if not any(is_unknown):
                continue
            replacement = self.most_frequent_labels_[variable.name]
            if self.handle_unknown == "warn":
                emit_warning(
                    f"Column {variable.name!r} contains {format_list(compress(labels, is_unknown))}, which the "
                    f"training "
                    f"data did not. These rows are transformed as if it were {replacement!r}."
                )
            columns[variable.name] = (
                columns[variable.name].astype(object).mask(map_codes(codes, is_unknown, False), replacement)
            )
        return pd.DataFrame(columns)

    def _list_features(self) -> list[tuple[str, int, int | None]]:
        """Return (name, index among the covariates and state copies, indicated label's code or None) per feature."""
        schema = self.transitions_.schema
        columns = [(variable.name, variable) for variable in schema.covariates]
        columns += [
            (variable.name if variable.name in schema.resolving else f"{variable.name}[{world}]", variable)
            for variable in schema.states
            for world in schema.world_labels
        ]
        features: dict[
            str, tuple[str, int, int | None]
        ] = {}  # keyed by name, since a resolving state's copies are equal
        for index, (name, variable) in enumerate(columns):
            if variable.labels is None or variable.ordered:
                features[name] = name, index, None
            for code, label in enumerate(() if variable.ordered else variable.labels or ()):
                features |= {f"{name}={label}": (f"{name}={label}", index, code)} if code else {}
        return list(features.values())


def _find_most_frequent_label(column: pd.Series) -> Any:
    codes, labels = factorize_column(column)
    return labels[np.bincount(codes[codes >= 0]).argmax()]
