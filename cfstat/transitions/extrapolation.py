"""How far beyond the training follow-up a transition model may rebuild states.

A model in which the gap between worlds converges may be applied for any number of steps. One in which it keeps growing,
as with a unit root or a term in time, extrapolates a trend whose end the training data cannot show.
"""

import math
from functools import cached_property

import numpy as np

from cfstat import tuning
from cfstat.data import Panel
from cfstat.data.time_index import STEP_TOLERANCE
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.transitions import recursion
lazy from cfstat.transitions.fit import TransitionFit


class ExtrapolationLimits:
    """The steps since entry and the times up to which `fit` rebuilds each state, computed when first exceeded."""

    def __init__(self, fit: TransitionFit) -> None:
        self._fit = fit
        sigmas = {mean.response: mean.sigma for mean in fit.mean_fits}
        scales = np.array([sigmas.get(name, math.inf) for name in fit.schema.state_names])
        self._tolerances = tuning.TREND_TOLERANCE * scales + 1e-6

    def require_supported_rows(self, panel: Panel, steps: Array, times: Array) -> None:
        """Raise DataError if a row of `panel`, at `steps` since entry and `times`, needs an extrapolated trend."""
        domain = self._fit.domain
        schema = self._fit.schema
        if domain.is_unbounded_in_time or schema.is_single_decision:
            return
        extra_steps = steps - domain.follow_up
        if (extra_steps > 0).any():
            period = f"after the {domain.follow_up} steps for which it followed people"
            self._reject_rows(panel, extra_steps, self._step_limits, period)
        extra_times = (times - domain.last_time) / schema.time_index.increment - STEP_TOLERANCE
        if (extra_times > np.maximum(extra_steps, 0)).any():
            self._reject_rows(panel, extra_times, self._time_limits, "after its last time")

    def _reject_rows(self, panel: Panel, excess: Array, limits: Array, period: str) -> None:
        name = self._fit.schema.state_names[int(limits.argmin())]
        panel.reject_rows(
            excess > limits.min(),
            f"In the fitted model, the gap in {name!r} between levels of z has a trend, and the training data cannot "
            f"show whether it continues {period}. These rows exceed the limit of {limits.min():g} further steps",
            "Omit them, or fit again on data that cover them. A policy with method='unaware' rebuilds no states.",
        )

    @cached_property
    def _step_limits(self) -> Array:
        """For each state, the steps after follow-up in which its gap stays within tolerance; inf if it converges."""
        follow_up = self._fit.domain.follow_up
        gaps = self._simulate_gaps(np.zeros(1), follow_up + 2 * tuning.TREND_PROBE_STEPS)[follow_up:, 0]
        changes = np.abs(gaps - gaps[0]).max(axis=1)
        earlier, later = np.abs(np.diff(gaps[:: tuning.TREND_PROBE_STEPS], axis=0)).max(axis=1)
        is_exceeded = ~(changes <= self._tolerances)
        has_trend = ~(later <= tuning.TREND_PERSISTENCE * earlier) & is_exceeded.any(axis=0)
        return np.where(has_trend, is_exceeded.argmax(axis=0) - 1, math.inf)

    @cached_property
    def _time_limits(self) -> Array:
        """For each state, the steps after the last time in which the gap of a later cohort stays within tolerance."""
        gaps = self._simulate_gaps(tuning.TREND_TIME_OFFSETS, self._fit.domain.follow_up)[-1]
        is_exceeded = ~(np.abs(gaps - gaps[0]).max(axis=1) <= self._tolerances)
        return np.where(is_exceeded.any(axis=0), tuning.TREND_TIME_OFFSETS[is_exceeded.argmax(axis=0) - 1], math.inf)

    def _simulate_gaps(self, offsets: Array, step_count: int) -> Array:
        """Return each world's states minus the observed ones, of shape (step_count + 1, offsets, levels, states).

        The probes belong to the largest level and keep the median states. Each repeats one action, and they are
        averaged by the logged shares. Their follow-up ends `offsets` steps after the last training time.
        """
        fit = self._fit
        schema = fit.schema
        medians = {column_bounds.name: column_bounds.median for column_bounds in fit.domain.column_bounds}
        level = int(fit.level_shares.argmax())
        action_count = len(schema.actions)
        size = len(offsets) * action_count
        state, covariates = (
            np.tile([medians.get(variable.name, 0.0) for variable in variables], (size, 1))
            for variables in (schema.states, schema.covariates)
        )
        start = (
            fit.domain.last_time + (offsets.repeat(action_count) - fit.domain.follow_up) * schema.time_index.increment
        )
        available = np.ones((size, len(schema.availability)), dtype=bool)
        probes = ObservationBatch(
            state, np.arange(size) % action_count, np.full(size, level), start, covariates, available
        )
        previous = carried = None
        gaps = []
        for step in range(step_count + 1):
            current = probes.replace_fields(time=start + step * schema.time_index.increment)
            carried = recursion.step_worlds(fit.models, previous, carried, current).propagated
            previous = current
            gap = (carried[..., : state.shape[1]] - state).reshape(len(carried), len(offsets), action_count, -1)
            gaps.append(np.einsum("loas,a->ols", gap, fit.models[0].action_shares[level]))
        return np.array(gaps)
