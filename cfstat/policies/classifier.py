"""An adapter for fitted classifiers."""

from typing import Any

import numpy as np

from cfstat.core.errors import DataError, format_list
from cfstat.data.decoding import decode_recorded_columns
from cfstat.data.schema import Schema
from cfstat.data.source import has_logged_action, is_visit
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.policies.output_validation import create_default_probabilities, encode_one_hot, validate_probabilities
from cfstat.policies.views import ObservedView


class ClassifierAdapter:
    """An actor that applies `model` row by row, carrying states forward if it rejects missing values.

    The decision is the output of `predict`, since probabilities would understate the flips of a thresholded model.
    """

    def __init__(self, model: Any, schema: Schema) -> None:
        self._model = model
        self._schema = schema
        self._imputer = ObservedView(np.full(len(schema.states), np.nan))
        available_columns = [
            *schema.state_names,
            *(covariate.name for covariate in schema.covariates),
            *schema.z,
            schema.t,
        ]
        self._feature_names = [str(name) for name in getattr(model, "feature_names_in_", ())]
        if unknown_columns := [name for name in self._feature_names if name not in available_columns]:
            raise DataError(
                f"The classifier reads {format_list(unknown_columns)}, "
                f"and the Panel has {format_list(available_columns, 20)}. "
                "Declare them as states or covariates; if they are derived columns, put that step into its pipeline."
            )
        if (
            not self._feature_names
            and hasattr(model, "n_features_in_")
            and (model.n_features_in_ > 1 or len(available_columns) > 3)
        ):
            raise DataError(
                "The classifier was fitted on an array, so which columns it reads is unknown. Fit it on a DataFrame, "
                "or give a function, such as lambda rows: model.predict(rows[['need', 'score']].to_numpy())."
            )

    def compute_probabilities(self, rows: Trajectories) -> Array:
        return self._predict_visits(rows.observations, self._imputer.compute_states(rows)[0], None)

    def advance(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        imputed = self._imputer.advance(previous, policy_state, current).reported
        return imputed, self._predict_visits(current, imputed[0], None if previous is None else previous.action)

    def _predict_visits(
        self, observations: ObservationBatch, imputed_state: Array, default_action: Array | None
    ) -> Array:
        """Return probabilities; `default_action` fills missed visits. `imputed_state` has the last observed states."""
        probabilities = create_default_probabilities(default_action, len(self._schema.actions), len(observations))
        decision_index = np.flatnonzero(
            ~np.isnan(imputed_state).all(axis=1) & is_visit(observations) | has_logged_action(observations)
        )
        if not len(decision_index):
            return probabilities
        observations = observations.take(decision_index)
        try:
            probabilities[:, decision_index] = self._call_model(self._decode_inputs(observations))
        except ValueError, TypeError:
            if not np.isnan(observations.state).any():
                raise
            probabilities[:, decision_index] = self._call_model(
                self._decode_inputs(observations.replace_fields(state=imputed_state[decision_index]))
            )
        return probabilities

    def _decode_inputs(self, observations: ObservationBatch) -> Any:
        """Return the rows of `observations` in the form in which the model was fitted."""
        schema = self._schema
        ids = np.arange(len(observations))
        if self._feature_names:
            return decode_recorded_columns(observations, schema, ids, self._feature_names)
        if hasattr(self._model, "n_features_in_"):
            return decode_recorded_columns(observations, schema, ids, list(schema.state_names)).to_numpy()
        return decode_recorded_columns(observations, schema, ids).drop(columns=schema.action)

    def _call_model(self, table: Any) -> Array:
        """Return the probabilities, shape (actions, rows), from `predict`, or `predict_proba` if that is absent."""
        model = self._model
        actions = self._schema.actions
        if not hasattr(model, "predict"):
            classes = encode_one_hot(list(getattr(model, "classes_", actions)), actions)
            return np.asarray(
                classes @ validate_probabilities(np.asarray(model.predict_proba(table)), classes.shape[1])
            )
        try:
            predictions = np.asarray(model.predict(table))
        except ValueError as error:
            error.add_note("The classifier receives the Panel's original columns, including missing values.")
            raise
        if predictions.ndim == 1 and predictions.dtype.kind == "f" and not np.isin(predictions, [*actions]).all():
            raise DataError(
                f"predict() returned numbers that are not the actions {format_list(actions)}. Convert them to actions, "
                "as in lambda rows: (model.predict(rows) > 0.5).astype(int)."
            )
        return (
            encode_one_hot(predictions, actions)
            if predictions.ndim == 1
            else validate_probabilities(predictions, len(actions))
        )
