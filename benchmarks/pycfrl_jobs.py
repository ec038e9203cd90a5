"""Benchmark jobs for PyCFRL, configured as in its experiments. It changes global state, so it is timed in isolation."""

import pickle
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
from measure import Metrics, sum_timings, time_call
from pycfrl import evaluation
from pycfrl.agents import FQI
from pycfrl.environment import SyntheticEnvironment
from pycfrl.preprocessor import SequentialPreprocessor

np.random.seed(0)  # noqa: NPY002
torch.manual_seed(0)
torch.set_num_threads(1)


def time_training(design: str, epochs: int) -> Metrics:
    preprocessor = SequentialPreprocessor(common.LEVELS, 2, epochs=epochs)
    metrics = common.time_training(preprocessor, design)
    Path(f"pycfrl-{design}.pickle").write_bytes(pickle.dumps(preprocessor))
    return metrics


def _load_preprocessor(name: str) -> Any:
    return pickle.loads(Path(f"{name}.pickle").read_bytes())


def time_transform() -> Metrics:
    return common.time_transform(_load_preprocessor("pycfrl-linear"))


def time_policy_learning(preprocessor_name: str, iterations: int, person_count: int) -> Metrics:
    """Time fitted Q iteration with the pickled preprocessor `preprocessor_name`, followed by both evaluations."""
    common.warm_up_torch()
    agent = FQI(2, "nn", hidden_dims=[32, 32], preprocessor=_load_preprocessor(preprocessor_name))
    data = common.load_arrays("linear")
    training_timing = time_call(lambda: agent.train(*data, max_iter=iterations))[1]
    policy_metrics, evaluation_timing = time_call(
        lambda: common.evaluate_policy(evaluation, SyntheticEnvironment(1), agent, person_count)
    )
    return sum_timings(training_timing, evaluation_timing) | policy_metrics


def compare_evaluators(person_count: int, seed_count: int) -> Metrics:
    """Evaluate one agent with both packages; return each metric's mean and standard error over `seed_count` seeds."""
    import cfstat

    metrics: Metrics = {}
    for name, package, env in (
        ("PyCFRL", evaluation, SyntheticEnvironment(1)),
        ("cfstat, PyCFRL's environment", cfstat, SyntheticEnvironment(1)),
        ("cfstat, linear_design", cfstat, cfstat.linear_design()),
    ):
        runs = [
            common.evaluate_policy(package, env, common.ThresholdAgent(), person_count, seed)
            for seed in range(seed_count)
        ]
        columns = {metric: [run[metric] for run in runs] for metric in runs[0]}
        metrics[name] = {
            metric: [np.mean(values), np.std(values, ddof=1) / seed_count**0.5] for metric, values in columns.items()
        }
    return {"runs": metrics}
