"""Benchmark jobs for cfstat, and data generation for both packages."""

import pickle
from pathlib import Path
from typing import Any

import common
import numpy as np
import pandas as pd
from measure import Metrics, time_call

import cfstat
from cfstat.simulation.rollout import collect_trajectories, create_replay_policy


def write_data(name: str, design: str, person_count: int, seed: int) -> None:
    """Write logged trajectories of `design` and their true states in each world to `name`.npz."""
    environment = getattr(cfstat, f"{design}_design")()
    factual_run = environment.run_policy(None, person_count, None, seed)
    counterfactual_runs = (
        environment.run_policy(create_replay_policy(factual_run, 2), person_count, None, seed, level)
        for level in (0, 1)
    )
    rows, *worlds = (collect_trajectories(run, include_final_state=True) for run in (factual_run, *counterfactual_runs))
    shape = person_count, common.HORIZON + 1, -1
    np.savez(
        name,
        zs=rows.level[:, None],
        xs=rows.observations.state.reshape(shape),
        actions=rows.observations.action.reshape(person_count, -1)[:, :-1],
        rewards=rows.reward.reshape(person_count, -1)[:, :-1],
        worlds=np.stack([world.observations.state.reshape(shape) for world in worlds], axis=2),
    )


def load_table(name: str) -> pd.DataFrame:
    """Return the data set `name` as a long table."""
    zs, xs, actions, rewards = common.load_arrays(name)
    person_count, time_count, state_dim = xs.shape
    columns = {
        "id": np.arange(person_count).repeat(time_count),
        "t": np.tile(np.arange(time_count), person_count),
        "z": zs.repeat(time_count),
    }
    columns |= dict(zip(["state"] if state_dim == 1 else ["x1", "x2"], xs.reshape(-1, state_dim).T))
    for column, values in (("action", actions), ("reward", rewards)):
        columns[column] = np.column_stack([values, np.full(person_count, np.nan)]).ravel()
    return pd.DataFrame(columns)


def write_csv(name: str) -> None:
    load_table(name).to_csv(f"{name}.csv", index=False)


def compute_table_rmse(fit: cfstat.TransitionFit, transformed: pd.DataFrame, name: str) -> float:
    """Return the counterfactual state RMSE of `transformed`, the output of `fit` on the data set `name`."""
    columns = [f"{state}[{world}]" for world in (0, 1) for state in fit.schema.state_names]
    return common.compute_state_rmse(transformed[columns].to_numpy(), name)


def _fit_and_evaluate(data: pd.DataFrame, model: Any, person_count: int, tolerance: float | None = None) -> Metrics:
    policy = cfstat.fit_policy(data, model=model, tolerance=tolerance)
    return common.evaluate_policy(cfstat, cfstat.linear_design(), policy, person_count)


def _warm_up(model: str) -> None:
    """Run a small pipeline to trigger deferred imports, so that timings exclude them."""
    _fit_and_evaluate(cfstat.simulate(cfstat.linear_design(), 40), cfstat.NN(epochs=1) if model == "nn" else model, 10)


def time_fit_transitions(design: str, model: str) -> Metrics:
    _warm_up(model)
    data = load_table(design)

    def fit_and_transform_table() -> cfstat.TransitionFit:
        fitted = cfstat.fit_transitions("auto", data, model=model)
        fitted.transform(data)
        return fitted

    fitted, metrics = time_call(fit_and_transform_table)
    return metrics | {
        "state error": compute_table_rmse(fitted, fitted.transform(load_table(f"{design}-test")), f"{design}-test")
    }


def time_training(design: str, reg_model: str, epochs: int) -> Metrics:
    _warm_up("lm")
    preprocessor = cfstat.SequentialPreprocessor(common.LEVELS, 2, reg_model=reg_model, epochs=epochs)
    metrics = common.time_training(preprocessor, design)
    Path(f"cfstat-{design}-{reg_model}.pickle").write_bytes(pickle.dumps(preprocessor))
    return metrics


def time_pipeline(model: str, person_count: int, tolerance: float | None = None) -> Metrics:
    _warm_up(model)
    data = load_table("linear")  # not a Panel, which would cache model searches across repeats
    policy_metrics, metrics = time_call(
        lambda: _fit_and_evaluate(data, model, person_count, tolerance), repeat_count=3 if model == "lm" else 1
    )
    return metrics | policy_metrics


def time_array_transform(reg_model: str) -> Metrics:
    return common.time_transform(pickle.loads(Path(f"cfstat-linear-{reg_model}.pickle").read_bytes()))


def time_table_transform(model: str) -> Metrics:
    fitted = cfstat.fit_transitions("auto", load_table("linear"), model=model)
    data = load_table("large")
    transformed, metrics = time_call(lambda: fitted.transform(data), repeat_count=2)
    return metrics | {"state error": compute_table_rmse(fitted, transformed, "large")}
