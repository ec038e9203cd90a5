"""Compare the quantile noise model with distribution mapping by separate quantile regressions on the same formula."""

from typing import Any

import common
import numpy as np
from cfstat_jobs import compute_table_rmse, load_table
from measure import Metrics, time_call
from statsmodels.regression.quantile_regression import QuantReg

import cfstat
from cfstat.data.trajectories import Array, ObservationBatch
from cfstat.transitions.problems import RegressionProblems
from cfstat.transitions.recursion import WorldValues, collect_reported_states


def _load_panel(name: str) -> cfstat.Panel:
    data = load_table(name)
    return cfstat.Panel(data, state=list(data.columns[3:-2]))


def time_quantile_fit(design: str, formula: str) -> Metrics:
    panel = _load_panel(design)
    fit, metrics = time_call(lambda: cfstat.fit_transitions(formula, panel, noise="quantile"), repeat_count=2)
    return metrics | {
        "state error": compute_table_rmse(fit, fit.transform(_load_panel(f"{design}-test")), f"{design}-test")
    }


def time_quantile_regressions(design: str, formula: str, quantile_count: int) -> Metrics:
    """Time `quantile_count` QuantReg fits per response, and measure the state RMSE of mapping through them."""
    panel = _load_panel(design)
    plan = cfstat.fit_transitions(formula, panel, noise="additive").specification
    problems = RegressionProblems(panel.rows, panel.schema)

    def fit_response(specification: Any, problem: Any) -> tuple[Any, Array]:
        design = problem.source.get_design(specification.formula)
        model = QuantReg(problem.response.values, design.build_matrix(problem.observations))
        return design, np.array([model.fit(q).params for q in np.arange(1, quantile_count + 1) / (quantile_count + 1)])

    responses = zip((*plan.initial, *plan.state, plan.reward), (*problems.initial, *problems.state, problems.reward))
    fits, metrics = time_call(lambda: [fit_response(*response) for response in responses])

    def map_step(previous: ObservationBatch | None, carried: Any, current: ObservationBatch) -> WorldValues:
        state_dim = current.state.shape[1]
        source = current if previous is None else previous
        world_states = np.empty((2, *current.state.shape))
        for j, (design, coefficients) in enumerate(fits[:state_dim] if previous is None else fits[state_dim:-1]):
            factual_quantiles = np.sort(design.build_matrix(source) @ coefficients.T)
            for level in (0, 1):
                world = source.replace_fields(
                    state=None if previous is None else carried[level], z=np.full(len(current), level)
                )
                counterfactual_quantiles = np.sort(design.build_matrix(world) @ coefficients.T)
                # Outside the extreme quantiles, preserve the offset from the nearest one.
                world_states[level, :, j] = [
                    x + np.interp(x, from_quantiles, to_quantiles - from_quantiles)
                    for x, from_quantiles, to_quantiles in zip(
                        current.state[:, j], factual_quantiles, counterfactual_quantiles
                    )
                ]
        return WorldValues(world_states, world_states)

    states = collect_reported_states(map_step, _load_panel(f"{design}-test").rows)
    return metrics | {"state error": common.compute_state_rmse(states.swapaxes(0, 1), f"{design}-test")}
