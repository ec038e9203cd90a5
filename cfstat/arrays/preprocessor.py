"""The preprocessor base class and its sequential implementation, with PyCFRL's signatures."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from cfstat.core.errors import DataError, emit_warning, format_list, require_choice, require_count, require_proportion
from cfstat.core.progress import show_progress
from cfstat.data import decode_trajectories, encode_panel
from cfstat.data.array_encoding import (
    LevelEncoder,
    build_observations,
    build_trajectories,
    create_numbered_states,
    read_action_codes,
    read_float_array,
    require_next_step,
)
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.formula import format_group_term
from cfstat.learners.settings import LM, NN
from cfstat.limits import MAX_ACTIONS
from cfstat.transitions import TransitionFit, fit_transitions, recursion


class Preprocessor(ABC):
    """Base class for transforming states and rewards before policy learning.

    An instance of a subclass can be passed to `fit_policy` as `transitions`.

    With N people, T decisions and d states, `zs` has shape (N, z columns), `xs` (N, T + 1, d), `actions` and `rewards`
    (N, T). At one time, `xt` and `xtm1` have shape (N, d), `atm1` and `rtm1` (N,).

    Examples
    --------
    >>> import cfstat
    >>> class Centred(cfstat.Preprocessor):
    ...     def preprocess_single_step(self, z, xt, xtm1=None, atm1=None, rtm1=None):
    ...         return xt - z if rtm1 is None else (xt - z, rtm1)
    ...
    ...     def preprocess_multiple_steps(self, zs, xs, actions, rewards=None):
    ...         return xs - zs[:, None] if rewards is None else (xs - zs[:, None], rewards)
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=200, seed=0)
    >>> cfstat.fit_policy(trial, transitions=Centred(), tolerance=None).method
    'fair'
    """

    @abstractmethod
    def preprocess_single_step(self, z: Any, xt: Any, xtm1: Any = None, atm1: Any = None, rtm1: Any = None) -> Any:
        """Return the transformed states at one time step, or (states, rewards) if `rtm1` is given."""

    @abstractmethod
    def preprocess_multiple_steps(self, zs: Any, xs: Any, actions: Any, rewards: Any = None) -> Any:
        """Return the transformed states of complete trajectories, or (states, rewards) if `rewards` is given."""


class _StepBuffer(NamedTuple):
    """The last observed step and its counterfactual states, cached between single-step calls."""

    last_observations: ObservationBatch
    carried_states: Array


class SequentialPreprocessor(Preprocessor):
    """The sequential preprocessing of Wang et al. (2025), with additive noise, on arrays shaped as for `Preprocessor`.

    A transformed state concatenates the d counterfactual states of each level, in the order of `z_space`. A
    transformed reward is the mean of the counterfactual rewards, weighted by the levels' training proportions.

    Parameters
    ----------
    z_space : list or array of shape (levels, z columns)
        Every level of z, in the order of the transformed states.
    num_actions : int
        The actions are 0 to ``num_actions - 1``.
    cross_folds : int
        With more than 1, training data are transformed out of fold, and later data by the mean of the models.
    mode : {"single", "sensitive"}
        One model with z as an input, or one for each level.
    reg_model : {"nn", "lm"}
        An MLP on top of the formula ``"auto"``, or the polynomial of degree 2 in the states, the action and z.
    hidden_dims, epochs, learning_rate, batch_size
        The MLP's hyperparameters.
    is_action_onehot : bool
        Whether the action is a factor or a number.
    is_normalized : bool
        Centre and scale the MLP's inputs. Results are in the original units either way.
    is_loss_monitored, loss_monitoring_patience, loss_monitoring_min_delta
        Warn unless the validation loss had a relative change of at most min_delta in each of the last patience epochs.
    is_early_stopping, early_stopping_patience, early_stopping_min_delta
        Stop after patience consecutive epochs with a relative decrease in validation loss of at most min_delta.
    test_size : float
        The fraction of people held out for loss monitoring or early stopping. Because the training set cannot be
        empty, 1 holds out one person of each large level.
    seed : int
    device : str
        The torch device used for training.

    Attributes
    ----------
    transitions : TransitionFit
        The trained model.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> zs, actions = rng.integers(2, size=(100, 1)), rng.integers(2, size=(100, 5))
    >>> xs, rewards = zs[:, None] + rng.normal(size=(100, 6, 1)), rng.normal(size=(100, 5))
    >>> preprocessor = SequentialPreprocessor([[0], [1]], num_actions=2, reg_model="lm")
    >>> [array.shape for array in preprocessor.train_preprocessor(zs, xs, actions, rewards)]
    [(100, 6, 2), (100, 5)]
    """

    def __init__(
        self,
        z_space: Any,
        num_actions: int,
        cross_folds: int = 1,
        mode: str = "single",
        reg_model: str = "nn",
        hidden_dims: Sequence[int] = [64, 64],
        epochs: int = 1000,
        learning_rate: float = 0.005,
        batch_size: int = 512,
        is_action_onehot: bool = True,
        is_normalized: bool = False,
        is_loss_monitored: bool = True,
        is_early_stopping: bool = False,
        test_size: float = 0.2,
        loss_monitoring_patience: int = 10,
        loss_monitoring_min_delta: float = 0.01,
        early_stopping_patience: int = 10,
        early_stopping_min_delta: float = 0.01,
        *,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        self._levels = LevelEncoder("z_space", z_space)
        if len(self._levels) < 2:
            raise DataError("z_space has one level; expected at least 2, with one level per row.")
        require_count("num_actions", num_actions)
        if num_actions > MAX_ACTIONS:
            raise DataError(f"num_actions={num_actions} is above the limit of {MAX_ACTIONS}.")
        require_count("cross_folds", cross_folds)
        require_count("seed", seed, minimum=0)
        require_choice("mode", mode, ("single", "sensitive"))
        require_choice("reg_model", reg_model, ("lm", "nn"))
        self.num_actions = int(num_actions)
        self.cross_folds = int(cross_folds)
        self.mode = mode
        self.reg_model = reg_model
        self.is_action_onehot = is_action_onehot
        self.seed = int(seed)
        self.settings: LM | NN = LM()
        self._holds_out_one_person = False
        self._loss_monitoring: tuple[int, float] | None = None
        if reg_model == "nn":
            needs_validation = is_loss_monitored or is_early_stopping
            if needs_validation:
                require_proportion("test_size", test_size, zero=True, one=True)
                self._holds_out_one_person = bool(test_size == 1)
            if is_loss_monitored:
                self._loss_monitoring = _validate_convergence_options(
                    "loss_monitoring", loss_monitoring_patience, loss_monitoring_min_delta
                )
            self.settings = NN(
                hidden=tuple(np.ravel(hidden_dims).tolist()),
                epochs=epochs,
                learning_rate=learning_rate,
                batch_size=batch_size,
                validation=float(test_size) if needs_validation and test_size < 1 else 0.0,
                early_stopping=bool(is_early_stopping),
                standardize=bool(is_normalized),
                one_hot=bool(is_action_onehot),
                device=device,
            )
            if is_early_stopping:
                patience, min_delta = _validate_convergence_options(
                    "early_stopping", early_stopping_patience, early_stopping_min_delta
                )
                self.settings = replace(self.settings, patience=patience, min_delta=min_delta)
        self._fit: TransitionFit | None = None
        self._buffer: _StepBuffer | None = None

    @property
    def z_space(self) -> Array:
        """The levels of z, in the order of the worlds."""
        return self._levels.array.copy()

    @property
    def transitions(self) -> TransitionFit:
        """The fitted model, once trained."""
        if self._fit is None:
            raise DataError("This SequentialPreprocessor is not trained. Call train_preprocessor() first.")
        return self._fit

    @show_progress("Training")
    def train_preprocessor(self, zs: Any, xs: Any, actions: Any, rewards: Any) -> tuple[Array, Array]:
        """Fit the model, and return the transformed training states (N, T + 1, levels * d) and rewards (N, T)."""
        if rewards is None:
            raise DataError("rewards=None; training requires rewards with the same shape as actions.")
        rows = self._validate_trajectories(zs, xs, actions, rewards, "states")
        if absent_levels := [level for code, level in enumerate(self.z_space.tolist()) if code not in rows.level]:
            raise DataError(f"zs has no rows with the level {format_list(absent_levels)}. Remove it from z_space.")
        if not rows.has_action.any():
            raise DataError("xs has 1 time point; training requires at least two time points.")
        if unobserved_actions := np.setdiff1d(np.arange(self.num_actions), rows.observations.action).tolist():
            emit_warning(
                f"The action {format_list(unobserved_actions)} is never taken in the training data, "
                "so its effect is not identified."
            )
        schema = self._levels.build_schema(
            create_numbered_states(rows.observations.state.shape[1]), tuple(range(self.num_actions))
        )
        settings = self.settings
        if isinstance(settings, NN) and self._holds_out_one_person:
            # Use 1.25 people's fraction, so that it still rounds to one person in a fold with half the sample.
            settings = replace(settings, validation=1.25 / max(int(np.bincount(rows.level).max()), 2))
        fit = fit_transitions(
            "auto" if self.reg_model == "nn" else _build_quadratic_formula(schema, rows, self.is_action_onehot),
            encode_panel(decode_trajectories(rows, schema), schema),
            model=settings,
            history="none",
            noise="additive",
            mode=self.mode,
            folds=self.cross_folds,
            seed=self.seed,
        )
        self._fit = fit
        self._buffer = None
        if self._loss_monitoring is not None:
            _warn_if_not_converged(fit, *self._loss_monitoring)
        return self._reshape_trajectories(*fit.compute_worlds(rows), rows.people)

    def preprocess_multiple_steps(self, zs: Any, xs: Any, actions: Any, rewards: Any = None) -> Any:
        """Return the transformed states (N, T + 1, levels * d), or (states, rewards (N, T)) if `rewards` is given."""
        fit = self.transitions
        rows = self._validate_trajectories(zs, xs, actions, rewards, len(fit.schema.states))
        if rewards is None:
            return _concatenate_worlds(recursion.compute_counterfactual_states(fit.models, rows), rows.people, -1)
        states, counterfactual_rewards = recursion.compute_states_and_rewards(fit.models, rows)
        return self._reshape_trajectories(states, counterfactual_rewards, rows.people)

    def preprocess_single_step(self, z: Any, xt: Any, xtm1: Any = None, atm1: Any = None, rtm1: Any = None) -> Any:
        """Return the transformed states (N, levels * d), or (states, rewards (N,)) if `rtm1` is given.

        The counterfactual states are cached for the next call, which must pass the next step of the same people. A call
        without `xtm1` and `atm1` starts new trajectories. A call that raises leaves the cache unchanged.
        """
        fit = self.transitions
        level_codes = self._levels.encode_levels("z", z)
        current = build_observations(
            read_float_array("xt", xt, (len(level_codes), len(fit.schema.states))), level_codes
        )
        previous = previous_worlds = transformed_rewards = None
        if xtm1 is not None or atm1 is not None or rtm1 is not None:
            previous, previous_worlds = self._resume_trajectories(current, xtm1, atm1)
            if rtm1 is not None:
                reward = read_float_array("rtm1", rtm1, level_codes.shape)
                transformed_rewards = self._average_rewards(
                    recursion.compute_counterfactual_rewards(fit.models, previous, previous_worlds, reward)
                )
        world_states = recursion.step_worlds(fit.models, previous, previous_worlds, current).propagated
        self._buffer = _StepBuffer(current, world_states)
        states = _concatenate_worlds(world_states, len(level_codes))
        return states if transformed_rewards is None else (states, transformed_rewards)

    def _resume_trajectories(self, current: ObservationBatch, xtm1: Any, atm1: Any) -> tuple[ObservationBatch, Array]:
        """Check that `xtm1` matches the cached step; return that step with actions `atm1`, and its world states."""
        require_next_step(None if self._buffer is None else self._buffer[0], current, xtm1, atm1)
        assert self._buffer is not None
        last_observations, world_states = self._buffer
        return last_observations.replace_fields(
            action=read_action_codes("atm1", atm1, current.z.shape, self.num_actions)
        ), world_states

    def _validate_trajectories(
        self, zs: Any, xs: Any, actions: Any, rewards: Any, state_dim: int | str
    ) -> Trajectories:
        """Validate the arrays and convert them to rows. A string `state_dim` accepts any number of states."""
        level_codes = self._levels.encode_levels("zs", zs)
        states = read_float_array("xs", xs, (len(level_codes), "times", state_dim))
        shape = (len(level_codes), states.shape[1] - 1)
        encoded_actions = read_action_codes("actions", actions, shape, self.num_actions)
        return build_trajectories(
            level_codes,
            states,
            encoded_actions,
            None if rewards is None else read_float_array("rewards", rewards, shape),
        )

    def _reshape_trajectories(
        self, states: Array, rewards: recursion.WorldValues, person_count: int
    ) -> tuple[Array, Array]:
        """Reshape per-world results to states (N, T + 1, levels * d) and averaged rewards (N, T)."""
        return _concatenate_worlds(states, person_count, -1), self._average_rewards(rewards).reshape(person_count, -1)[
            :, :-1
        ]

    def _average_rewards(self, rewards: recursion.WorldValues) -> Array:
        """Average the counterfactual `rewards` over levels, weighted by the training proportions."""
        return self.transitions.level_shares @ rewards.propagated


def _concatenate_worlds(worlds: Array, *leading_shape: int) -> Array:
    """Copy `worlds`, shape (levels, rows, states), to an array of shape (*leading_shape, levels * states)."""
    return np.concatenate(worlds, axis=1).reshape(*leading_shape, len(worlds) * worlds.shape[2])


def _build_quadratic_formula(schema: Schema, rows: Trajectories, is_action_factor: bool) -> str:
    """Return a degree-2 formula in the states, action and z, without the squares of binary variables."""
    action = "action" if is_action_factor else "as.numeric(action)"
    states = rows.observations.state[rows.has_action].T
    squared_names = [
        name
        for name, values in zip(schema.state_names, states)
        if ((values > values.min()) & (values < values.max())).any()
    ]
    squared_names += [action] if not is_action_factor and len(schema.actions) > 2 else []
    interactions = f"({' + '.join([*schema.state_names, action, format_group_term(schema)])})^2"
    return "~ " + " + ".join([interactions, *(f"I({name}^2)" for name in squared_names)])


def _validate_convergence_options(prefix: str, patience: int, min_delta: float) -> tuple[int, float]:
    """Validate and return the parameters `{prefix}_patience` and `{prefix}_min_delta`."""
    require_count(f"{prefix}_patience", patience)
    if not isinstance(min_delta, Real) or not float(min_delta) >= 0:
        raise DataError(f"{prefix}_min_delta={min_delta!r} must be a number, at least 0.")
    return int(patience), float(min_delta)


def _warn_if_not_converged(fit: TransitionFit, patience: int, min_delta: float) -> None:
    """Warn unless each network's validation loss had relative changes <= `min_delta` for the last `patience` epochs."""
    for _, losses in fit.losses().groupby("network")["validation"]:
        recent_losses = losses.to_numpy()[-patience - 1 :]
        if np.isnan(recent_losses).any():
            return emit_warning("The validation set is empty, so the loss could not be monitored. Increase test_size.")
        if len(recent_losses) <= patience or (np.abs(np.diff(recent_losses)) > min_delta * recent_losses[:-1]).any():
            return emit_warning(
                f"The validation loss has not converged: expected a change of at most {100 * min_delta:g}% in each "
                f"of the last {patience} epochs. Increase epochs, or decrease learning_rate."
            )
