"""Time every public call, through each interface, on data of one shape."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from measure import Metrics, run_cfstat, time_call

import cfstat


def build_environment(states: int, levels: int, actions: int, horizon: int, noise: str) -> cfstat.Environment:
    """Return an environment of the given dimensions, with `noise` "additive", "quantile" or "discrete"."""

    def add_shift_and_noise(values: Any, z: Any, standard_noise: Any) -> Any:
        shift = (z / (levels - 1)).reshape(-1, *[1] * (standard_noise.ndim - 1))
        values = values + shift + standard_noise * (1 + shift if noise == "quantile" else 1)
        return np.clip(np.round(values), -4, 6) if noise == "discrete" else values

    return cfstat.Environment(
        lambda z, standard_noise: add_shift_and_noise(0, z, standard_noise),
        lambda state, action, z, standard_noise: add_shift_and_noise(
            (0.5 * state.T + 0.3 * np.cos(action)).T, z, standard_noise
        ),
        lambda state, action, z, standard_noise: (
            state.reshape(len(action), -1)[:, 0] * np.cos(2 * action) + standard_noise
        ),
        levels=range(levels),
        actions=range(actions),
        states=[f"x{j}" for j in range(states)],
        horizon=horizon,
    )


def time_public_calls(shape: dict[str, Any]) -> Metrics:
    """Time every public call on simulated data; `shape` holds the keys of BASE_SHAPE in run.py."""
    metrics: Metrics = {}

    def record_timing(name: str, call: Callable[[], Any]) -> Any:
        result, metrics[name] = time_call(call)
        return result

    person_count = shape.pop("people")
    model = shape.pop("model")
    is_ragged = shape.pop("ragged")
    environment = build_environment(**shape)
    rng = np.random.default_rng(0)
    state_names = list(environment.states)
    horizon = environment.horizon
    warm_up_caches(model)
    complete_table = data = record_timing("simulate", lambda: cfstat.simulate(environment, person_count))
    if is_ragged:
        is_followed = complete_table["t"] <= rng.integers(1, horizon + 1, person_count)[complete_table["id"]]
        data = complete_table[is_followed & ((rng.random(len(complete_table)) > 0.1) | (complete_table["t"] == 0))]
    data.to_csv("shape.csv", index=False)
    record_timing("read_panel", lambda: cfstat.read_panel("shape.csv", state=state_names))
    panel = record_timing("Panel", lambda: cfstat.Panel(data, state=state_names))
    fit = record_timing("fit_transitions", lambda: cfstat.fit_transitions("auto", panel, model=model))
    for method in ("transform", "counterfactuals", "augment"):
        record_timing(f"fit.{method}", lambda method=method: getattr(fit, method)(data))
    record_timing("fit.summary", fit.summary)
    record_timing("check_transitions", lambda: cfstat.check_transitions(fit, panel))
    policy = record_timing("fit_policy", lambda: cfstat.fit_policy(panel, transitions=fit, model=model))
    behaviour_policy = record_timing("fit_behaviour", lambda: cfstat.fit_behaviour(panel))
    record_timing("policy.predict", lambda: policy.predict(data))
    record_timing("policy.predict_proba", lambda: policy.predict_proba(data))
    first_rows, second_rows = (complete_table[complete_table["t"] == t] for t in (0, 1))
    for label, row_count in (("one person", 1), ("everyone", person_count)):
        _time_step(record_timing, f"policy.step, {label}", policy, first_rows[:row_count], second_rows[:row_count])
    record_timing("save and load", lambda: (cfstat.save(policy, "shape.cfstat"), cfstat.load("shape.cfstat")))
    for target_name, target in (("data", panel), ("environment", environment)):
        record_timing(f"cf_metric, {target_name}", lambda target=target: cfstat.cf_metric(policy, target))
        record_timing(f"policy_value, {target_name}", lambda target=target: cfstat.policy_value(policy, target))
    for method in ("fqe", "dr"):
        record_timing(
            f"policy_value, {method}", lambda method=method: cfstat.policy_value(policy, panel, method=method)
        )
    record_timing("value_difference", lambda: cfstat.value_difference(policy, behaviour_policy, panel))
    audit = record_timing("audit", lambda: cfstat.audit(panel, model=model))
    record_timing("audit.to_html", lambda: audit.to_html("shape.html"))

    z_space = np.arange(shape["levels"])[:, None]
    xs = complete_table[state_names].to_numpy().reshape(person_count, horizon + 1, -1)
    z, action, reward = (
        complete_table[name].to_numpy().reshape(person_count, -1)[:, :-1] for name in ("z", "action", "reward")
    )
    zs = z[:, :1]
    preprocessor = cfstat.SequentialPreprocessor(z_space, shape["actions"], reg_model=model, is_early_stopping=True)
    record_timing("train_preprocessor", lambda: preprocessor.train_preprocessor(zs, xs, action, reward))
    record_timing("preprocess_multiple_steps", lambda: preprocessor.preprocess_multiple_steps(zs, xs, action, reward))
    preprocessor.preprocess_single_step(zs, xs[:, 0])
    record_timing(
        "preprocess_single_step", lambda: preprocessor.preprocess_single_step(zs, xs[:, 1], xs[:, 0], action[:, 0])
    )
    for evaluate in (cfstat.evaluate_reward_through_simulation, cfstat.evaluate_fairness_through_simulation):
        record_timing(
            evaluate.__name__,
            lambda function=evaluate: function(environment, z_space, len(state_names), person_count, horizon, policy),
        )

    role_options = [f"--{role}={role}" for role in ("id", "t", "z", "action", "reward")] + [
        f"--state={name}" for name in state_names
    ]
    cli_timing = run_cfstat(
        "audit", "shape.csv", *role_options, f"--model={model}", "--output=cold.html", working_directory="."
    )
    metrics["cfstat audit, cold"] = {"wall": cli_timing["wall"], "cpu": cli_timing["cpu"]}
    return {"rows": len(data), "calls": metrics}


def _time_step(
    record_timing: Any, name: str, policy: cfstat.Policy, first_rows: pd.DataFrame, second_rows: pd.DataFrame
) -> None:
    history = policy.step(first_rows)[1]
    record_timing(name, lambda: policy.step(second_rows, history, previous_action=first_rows["action"].tolist()))


def warm_up_caches(model: str) -> None:
    """Run a small audit to trigger deferred imports, so that timings exclude them."""
    data = cfstat.simulate(cfstat.linear_design(), 60, horizon=3)
    cfstat.audit(data, model=cfstat.NN(epochs=1) if model == "nn" else model, draws=10).to_html("shape.html")
