"""Workloads shared by the cfstat and PyCFRL jobs, which exchange data through files in the working directory."""

from itertools import cycle
from typing import Any

import numpy as np
from measure import Metrics, time_call

LEVELS = [[0], [1]]
HORIZON = 10


def load_arrays(name: str) -> list[Any]:
    """Return zs, xs, actions and rewards from the data set `name`."""
    with np.load(f"{name}.npz") as file:
        return [file[key] for key in ("zs", "xs", "actions", "rewards")]


def compute_state_rmse(states: Any, name: str) -> float:
    """Return the RMSE of `states`, shape (people, times, levels * states), in the counterfactual worlds of `name`."""
    with np.load(f"{name}.npz") as file:
        true_states = file["worlds"]
        z = file["zs"][:, 0]
    errors = (np.reshape(states, true_states.shape) - true_states)[np.arange(len(z)), :, 1 - z]
    return float(np.sqrt(np.mean(errors**2)))


def warm_up_torch() -> None:
    """Create an optimizer to trigger torch's deferred imports, so that timings exclude them."""
    import torch

    torch.optim.Adam([torch.zeros(1, requires_grad=True)])


def time_training(preprocessor: Any, design: str) -> Metrics:
    """Time the training of `preprocessor` on `design`, and measure its state RMSE on the test set."""
    warm_up_torch()
    data = load_arrays(design)
    metrics = time_call(lambda: preprocessor.train_preprocessor(*data))[1]
    states = preprocessor.preprocess_multiple_steps(*load_arrays(f"{design}-test")[:3])
    return metrics | {"state error": compute_state_rmse(states, f"{design}-test")}


def time_transform(preprocessor: Any) -> Metrics:
    """Time `preprocessor` on the whole large data set, and on single steps of one person."""
    data = load_arrays("large")
    (states, _), batch_timing = time_call(lambda: preprocessor.preprocess_multiple_steps(*data), repeat_count=2)
    z, xs, actions, _ = (array[:1] for array in data)
    steps = cycle([(z, xs[:, 0]), *((z, xs[:, t + 1], xs[:, t], actions[:, t]) for t in range(HORIZON))])
    step_timing = time_call(
        lambda: preprocessor.preprocess_single_step(*next(steps)), repeat_count=5, call_count=20 * (HORIZON + 1)
    )[1]
    return {"whole": batch_timing | {"state error": compute_state_rmse(states, "large")}, "step": step_timing}


class ThresholdAgent:
    """A deterministic agent that chooses action 1 if the first state is positive."""

    def act(self, z: Any, xt: Any, xtm1: Any = None, atm1: Any = None, uat: Any = None) -> Any:
        return (xt[:, 0] > 0).astype(int)


def evaluate_policy(package: Any, env: Any, policy: Any, person_count: int, seed: int = 1) -> Metrics:
    """Return the CF metric and the value of `policy` in `env`, computed by the functions of `package`."""
    arguments = env, LEVELS, 1, person_count, HORIZON, policy
    return {
        "CF metric": float(package.evaluate_fairness_through_simulation(*arguments, seed=seed)),
        "value": float(package.evaluate_reward_through_simulation(*arguments, seed=seed)),
    }
