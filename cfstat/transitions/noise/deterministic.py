"""A state that is deterministic under some actions: x' = clip(a + b'x, low, high).

Examples are a dose count, a held dose, and the time since a visit. There is no noise to recover, so every world applies
the rule to its own previous state. Under the other actions the state has an ordinary noise model.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cfstat import tuning
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.learners.base import PredictionInputs
from cfstat.transitions.noise.base import EquationFitter, StructuralEquation
from cfstat.transitions.noise.jumps import compute_increments

DeterministicRules = tuple[tuple[float, ...] | None, ...]  # per action, (a, *b), or None without a rule


def find_deterministic_rules(
    observations: ObservationBatch, next_values: Array, state: int, action_count: int, bounds: tuple[float, float]
) -> DeterministicRules:
    """Return, for each action, the rule that reproduces `next_values` of `state` in every row, or None.

    A few rows can match a rule by chance, so the result is () unless some rule has 2 * MIN_PATTERN_ROWS rows.
    """
    rules: list[tuple[float, ...] | None] = []
    for code in range(action_count):
        x = observations.state[observations.action == code]
        y = next_values[observations.action == code]
        exact_rules = (
            rule
            for rule in _generate_candidate_rules(x, y, state, bounds)
            if _is_close(y, _apply_rule(rule, x, bounds)).all()
        )
        rules.append(next((tuple(rule.tolist()) for rule in exact_rules), None))
    counts = np.bincount(observations.action, minlength=action_count)
    has_enough_rows = any(rule and row_count >= 2 * tuning.MIN_PATTERN_ROWS for rule, row_count in zip(rules, counts))
    return tuple(rules) if has_enough_rows else ()


def _generate_candidate_rules(x: Array, y: Array, state: int, bounds: tuple[float, float]) -> Iterator[Array]:
    """Yield candidate coefficients for `y` given `x`: a constant increment, a reset, then a least squares fit."""
    is_inside = (y > bounds[0]) & (y < bounds[1])
    coefficient_count = 1 + x.shape[1]
    if not len(y):
        return
    increment_rule = np.eye(coefficient_count)[1 + state]
    reset_rule = np.zeros(coefficient_count)
    increment_rule[0] = compute_increments(y, x[:, state])[is_inside.argmax()]
    reset_rule[0] = y[0]
    yield from (increment_rule, reset_rule) if np.ptp(x[:, state]) or np.ptp(y) else (reset_rule,)
    if is_inside.sum() >= coefficient_count + tuning.MIN_PATTERN_ROWS:
        sample_index = np.flatnonzero(is_inside)[: tuning.SAMPLE_ROWS]
        yield np.linalg.lstsq(
            np.column_stack([np.ones(len(sample_index)), x[sample_index]]), y[sample_index], rcond=None
        )[0].round(11)


def _apply_rule(rule: Array, state: Array, bounds: tuple[float, float]) -> Array:
    return np.clip(rule[..., 0] + (rule[..., 1:] * state).sum(axis=-1), *bounds)


def _is_close(observed: Array, expected: Array) -> Array:
    return np.isclose(
        observed,
        expected,
        rtol=1e-12,
        atol=1e-9 * np.fmax.reduce(observed, initial=0) - 1e-9 * np.fmin.reduce(observed, initial=0),
    )


@dataclass(frozen=True, eq=False)
class DeterministicEquation:
    """An equation whose parameters are those of `fallback`, the rule's value, and whether a rule applies."""

    fallback: StructuralEquation
    rules: Array  # (actions, 1 + states); the identity for an action without a rule
    applies: Array  # (actions,)
    bounds: tuple[float, float]

    def predict_parameters(self, inputs: PredictionInputs) -> Array:
        observations = inputs.observations
        value = _apply_rule(self.rules[observations.action], observations.state, self.bounds)
        return np.vstack([self.fallback.predict_parameters(inputs), value, self.applies[observations.action]])

    def recover_noise(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator | None) -> Array:
        """Return the noise of `fallback` and the rule's residual, which is nonzero only for new data or no action."""
        applies = parameters[-1] > 0
        noise = self.fallback.recover_noise(np.where(applies, np.nan, observed), parameters[:-2], z, rng)
        return np.vstack([noise, np.nan_to_num(observed - parameters[-2]) * applies])

    def replay_noise(self, noise: Array, parameters: Array, z: Array) -> tuple[Array, Array]:
        fallback_values = self.fallback.replay_noise(noise[:-1], parameters[:-2], z)[1]
        values = np.where(parameters[-1] > 0, parameters[-2] + noise[-1], fallback_values)
        return values, values

    def standardise_residuals(self, observed: Array, parameters: Array, z: Array, rng: np.random.Generator) -> Array:
        return np.where(parameters[-1] > 0, 0.0, self.fallback.standardise_residuals(observed, parameters[:-2], z, rng))

    def compute_log_density(self, observed: Array, parameters: Array, z: Array) -> Array:
        rule_log_density = np.where(_is_close(observed, parameters[-2]), 0.0, tuning.MIN_LOG_PROBABILITY)
        return np.where(
            parameters[-1] > 0, rule_log_density, self.fallback.compute_log_density(observed, parameters[:-2], z)
        )

    def shift_parameters(self, parameters: Array, shift_sds: Array) -> Array:
        return np.vstack([self.fallback.shift_parameters(parameters[:-2], shift_sds), parameters[-2:]])


class DeterministicFitter:
    def __init__(
        self, fallback: EquationFitter, rules: DeterministicRules, state: int, bounds: tuple[float, float]
    ) -> None:
        self.fallback = fallback
        self._bounds = bounds
        self._applies = np.array([1.0 * bool(rule) for rule in rules])
        identity_rule = np.eye(max(len(rule or ()) for rule in rules))[1 + state]
        self._rules = np.array([rule or identity_rule for rule in rules])

    def fit(self, bootstrap_weights: Array | None = None) -> DeterministicEquation:
        return DeterministicEquation(self.fallback.fit(bootstrap_weights), self._rules, self._applies, self._bounds)
