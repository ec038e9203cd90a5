"""Study of causal order, accepted paths and single decisions, against ground truth.

python reports/paths.py [--replications 200] [--jobs 2] writes paths.md beside this file.
"""

import time
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import studies
from chain import STATES, Chain, ThresholdRule, compute_mean_reward
from studies import format_summary

import cfstat

DRAWS = 50
ACCURACY_REPLICATIONS = 20
SCORE_RULE = ThresholdRule(1, 0.5)
NEED_RULE = ThresholdRule(0, 0.5)


def build_panel(chain: Chain, resolving: tuple[str, ...], order: Any = STATES) -> cfstat.Panel:
    return cfstat.Panel(chain.simulate_table(), state=STATES, order=order, resolving=resolving)


def evaluate_accuracy(chain: Chain, resolving: tuple[str, ...]) -> dict[str, float]:
    metrics = {}
    for name, order in (("ordered", STATES), ("unordered", None)):
        fit = cfstat.fit_transitions("auto", panel := build_panel(chain, resolving, order), seed=chain.seed)
        counterfactuals = fit.counterfactuals(panel)[STATES].to_numpy().reshape(-1, 2, 3).swapaxes(0, 1)
        metrics |= {
            name: chain.compute_rmse(counterfactuals, resolving),
            f"{name} worst": chain.compute_state_rmses(counterfactuals, resolving).max(),
        }
    return metrics


@cache
def compute_ground_truth(step_count: int, resolving: tuple[str, ...]) -> tuple[float, float]:
    """Return the true CF metric of SCORE_RULE and its mean reward, which is its value if `step_count` is 1."""
    population = Chain(400_000, step_count, 1)
    states = population.simulate_table()[STATES].to_numpy()
    return SCORE_RULE.compute_cf_metric(population.compute_worlds(resolving)), float(
        compute_mean_reward(states.T, SCORE_RULE.act(states)).mean()
    )


def evaluate_coverage(chain: Chain, resolving: tuple[str, ...]) -> dict[str, float]:
    panel = build_panel(chain, resolving)
    metric, value = compute_ground_truth(chain.steps, resolving)
    metrics = studies.compare_with_truth(
        "cf", cfstat.cf_metric(SCORE_RULE, panel, draws=DRAWS, seed=chain.seed), metric
    )
    if chain.steps == 1 and not resolving:
        metrics |= studies.compare_with_truth(
            "value", cfstat.policy_value(SCORE_RULE, panel, draws=DRAWS, seed=chain.seed), value
        )
    return metrics


def evaluate_resolving_audit(chain: Chain, resolving: tuple[str, ...]) -> dict[str, float]:
    audit = cfstat.audit(build_panel(chain, resolving), policies={"rule": NEED_RULE}, draws=DRAWS, seed=chain.seed)
    verdict = audit.verdicts["rule"]
    return {"metric": audit.fairness["rule"].estimate, "fair": verdict == "fair", "unfair": verdict == "unfair"}


def measure_speed(chain: Chain, resolving: tuple[str, ...]) -> dict[str, float]:
    table = chain.simulate_table()[["z", *STATES]]
    start = time.process_time()
    panel = cfstat.Panel(table, id=None, t=None, state=STATES, action=None, reward=None, order=STATES)
    cfstat.fit_transitions("auto", panel).transform(table)
    return {"seconds": time.process_time() - start}


PARTS = {
    "accuracy": evaluate_accuracy,
    "coverage": evaluate_coverage,
    "resolved": evaluate_resolving_audit,
    "speed": measure_speed,
}
CELLS = [
    ("accuracy", 2000, steps, bent, held)
    for bent in (False, True)
    for steps in (1, 5)
    for held in ("", "need", "score")
]
CELLS += [("resolved", 1000, 1, False, held) for held in ("", "need")] + [("speed", 20_000, 1, False, "")]
CELLS += [("coverage", 1000, 1, False, ""), ("coverage", 1000, 1, False, "need"), ("coverage", 400, 5, False, "need")]


def run_replication(task: tuple[str, int, int, bool, str, int]) -> list[dict[str, Any]]:
    part, person_count, step_count, is_nonlinear, resolving_state, seed = task
    cell_key = {
        "part": part,
        "design": "bent" if is_nonlinear else "linear",
        "people": person_count,
        "steps": step_count,
    }
    metrics = PARTS[part](
        Chain(person_count, step_count, seed, is_nonlinear), (resolving_state,) * bool(resolving_state)
    )
    return [
        cell_key | {"resolving": resolving_state or "none"} | {name: float(value) for name, value in metrics.items()}
    ]


def format_page(results: pd.DataFrame) -> str:
    results_by_part = dict(iter(results.groupby("part")))
    cell_columns = ["people", "steps", "resolving"]
    errors = {"error": "ordered", "worst state": "ordered worst", "without order=": "unordered"}
    return f"""# Study of causal order, accepted paths and single decisions

Written by `{studies.format_command()}`. In the [design](chain.py), need causes score and score causes rank within each step, and
z multiplies the effect of need on score. Formulas are "auto", and intervals have {DRAWS} resamples.

## The rebuilt states

The root mean square error in the world that was not lived, in SDs, at N = 2,000: over all the states that are rebuilt, and
for the one where it is greatest. Each figure is a mean over the replications.

{format_summary(results_by_part["accuracy"], ["design", "steps", "resolving"], **errors)}

One step of 20,000 people is made a Panel, fitted and transformed in {np.median(results_by_part["speed"]["seconds"]):.2f} s of CPU (the median).

## A rule that reads only need

{format_summary(results_by_part["resolved"], cell_columns, **{"CF metric": "metric", "% fair": "fair", "% unfair": "unfair"})}

## Coverage, for a rule that reads only score

{format_summary(results_by_part["coverage"], cell_columns, **studies.CF_COLUMNS)}

Its doubly robust value, with the logged probabilities estimated:

{format_summary(results_by_part["coverage"], cell_columns, **studies.VALUE_COLUMNS)}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 200)
    tasks = [
        (*cell, 50_000 + i)
        for i in range(arguments.replications)
        for cell in CELLS
        if cell[0] == "coverage" or i < ACCURACY_REPLICATIONS
    ]
    studies.write_page("paths", format_page(studies.run_study("paths", run_replication, tasks, arguments)))
