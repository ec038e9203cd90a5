"""Accuracy study: the fairness and value of the default policy on designs other than the published one.

python reports/accuracy.py [--replications 50] [--jobs 2] writes accuracy.md beside this file.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import optimal
import pandas as pd
from studies import format_command, format_markdown

import cfstat
from cfstat.data import decode_trajectories
from cfstat.experiments import run_tasks

PERSON_COUNTS = {"linear": 500, "root": 500, "clinic": 500, "spread": 1000, "bent": 1000, "discrete": 1000}


def fit_additive_policy(panel: cfstat.Panel, seed: int) -> cfstat.Policy:
    fit = cfstat.fit_transitions("auto", panel, noise="additive", seed=seed)
    return cfstat.fit_policy(panel, transitions=fit, seed=seed, tolerance=None)


def fit_first_order_policy(panel: cfstat.Panel, seed: int) -> cfstat.Policy:
    return cfstat.fit_policy(panel, history="none", seed=seed, tolerance=None)


def measure_time_ratio(name: str) -> float:
    """Return the CPU time of `fit_transitions` with history over that without, on five tables after one warm-up."""
    design = getattr(cfstat, f"{name}_design")()
    cpu_seconds = np.zeros((6, 2))
    for seed, run_seconds in enumerate(cpu_seconds):
        panel = cfstat.Panel(cfstat.simulate(design, PERSON_COUNTS[name], seed=seed), state=design.states)
        for index, history in enumerate(("auto", "none")):
            start = time.process_time()
            cfstat.fit_transitions("auto", panel, history=history)
            run_seconds[index] = time.process_time() - start
    return float(np.divide(*cpu_seconds[1:].sum(axis=0)))


def evaluate_policies(replications: int, job_count: int) -> pd.DataFrame:
    methods = {
        "default": "fair",
        "first-order": fit_first_order_policy,
        "additive": fit_additive_policy,
        "unaware": "unaware",
    }
    results = pd.concat(
        cfstat.simulation_study(
            {name: getattr(cfstat, f"{name}_design")},
            people=person_count,
            methods=methods,
            tolerance=None,
            replications=replications,
            n_jobs=job_count,
        )
        for name, person_count in PERSON_COUNTS.items()
    )
    columns = {"CF metric": ("cf_metric", "mean"), "its SE": ("cf_metric", "sem"), "value": ("value", "mean")}
    return results.groupby(["design", "people", "method"], sort=False).agg(**columns, least=("value", "min"))


def evaluate_counterfactual_states(seed: int) -> dict[str, float]:
    """Return the counterfactual-state RMSE with and without gaps, and the share of invalid discrete values by noise
    model.
    """
    design = cfstat.linear_design()
    factual, worlds = design.simulate_worlds(None, 2000, None, seed)
    table = decode_trajectories(factual, design.schema)
    truth = np.hstack([world.observations.state for world in worlds])
    is_retained = (np.random.default_rng(seed).random(len(table)) > 0.1) | (table["t"] == 0)
    errors = {}
    for name, rows in (("whole", table), ("gaps", table[is_retained])):
        counterfactuals = cfstat.fit_transitions("auto", rows).transform(rows)[["state[0]", "state[1]"]]
        squared_errors = ((counterfactuals - truth[rows.index]) ** 2).sum(axis=1)  # the factual world contributes 0
        errors[name] = float(np.sqrt(squared_errors.mean()) / rows["state"].std())
    discrete_panel = cfstat.Panel(cfstat.simulate(cfstat.discrete_design(), 1000, seed=seed), state=["test", "score"])
    for noise in ("auto", "additive"):
        counterfactuals = cfstat.fit_transitions("auto", discrete_panel, noise=noise).counterfactuals(discrete_panel)
        errors[noise] = float(
            1 - (counterfactuals["test"].isin([0, 1]) & counterfactuals["score"].isin(range(11))).mean()
        )
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    table = format_markdown(evaluate_policies(arguments.replications, arguments.jobs))
    ratios = ", ".join(
        f"{ratio:.1f} ({name})"
        for name, ratio in zip(PERSON_COUNTS, run_tasks(measure_time_ratio, list(PERSON_COUNTS)))
    )
    errors = pd.DataFrame(
        run_tasks(evaluate_counterfactual_states, range(arguments.replications), n_jobs=arguments.jobs)
    )
    page = f"""# Accuracy study

Written by `{format_command()}`. Figures are means of {arguments.replications} replications, at δ = 1.

## Policies

Each is measured on 10,000 new people in the true environment. "default" is `fit_policy(data, tolerance=None)`, "first-order" is the
same with `history="none"`, and "additive" with `noise="additive"`. "least" is the lowest value of any replication.
None of them is bounded. On the discrete design, part of the metric comes from coarse states that no model can rebuild
exactly; the [bounded policy](bounded.md) leans on them only as far as the tolerance allows.

{table}

Considering the past multiplies the time of `fit_transitions` by {ratios}.

## Against the best stationary policy

The designs have one state, and stand in [optimal.py](optimal.py), which finds the best policy by value iteration. Each
figure is a mean of 20 replications with {optimal.PERSON_COUNT:,} people. The shortfall of "full" is a share of the best policy's gain
over the random one.

{format_markdown(optimal.compare_with_optimum(20, arguments.jobs))}

## Rebuilt states

On the linear design with 2,000 people, the root mean square error of the states in the other world is
{errors["whole"].mean():.3f} SD. With 10% of the rows after the first deleted at random, it is
{errors["gaps"].mean():.3f} SD (at worst {errors["gaps"].max():.3f}).

On the discrete design, {errors["auto"].mean():.2%} of the rebuilt rows hold an impossible value by default, and
{errors["additive"].mean():.2%} with additive noise.
"""
    Path(__file__).with_name("accuracy.md").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
