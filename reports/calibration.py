"""Calibration study: the coverage of the intervals, and how often an unfair policy gets the verdict "fair".

python reports/calibration.py [--replications 200] [--jobs 2] [--cells TEXT ...] writes calibration.md beside this file.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import studies
from studies import CF_COLUMNS, TRUTH_PERSON_COUNT, VALUE_COLUMNS, compare_with_truth, format_summary

import cfstat
from cfstat.auditing import Audit
from cfstat.data.trajectories import MISSING_CODE, Array, Trajectories
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.optimization.search import get_value_evaluator

TOLERANCE = 0.05
METHODS = ("fair", "full", "unaware")


def build_second_order_design() -> cfstat.Environment:
    """Return a design with second-order dynamics; the lagged state is stored as a hidden state."""
    linear = cfstat.linear_design()

    def compute_next_state(s: Array, a: Array, z: Array, u: Array) -> Array:
        return np.column_stack([0.2 * s[:, 0] + 0.65 * s[:, 1] + 0.4 * (a - 0.5) + (z - 0.5) + u[:, 0], s[:, 0]])

    return replace(
        linear,
        initial=lambda z, u: np.column_stack([u[:, 0], 2 * (1 - 2 * z)]),
        transition=compute_next_state,
        reward=lambda s, a, z, u: a * s[:, 0] + u,
        hidden=("earlier",),
    )


def build_no_overlap_design() -> cfstat.Environment:
    """Return a design in which level 0 never takes action 1, whose effect differs strongly for that level."""
    linear = cfstat.linear_design()
    return replace(
        linear,
        transition=lambda s, a, z, u: linear.transition(s, a, z, u) - 1.5 * a * (1 - z),
        behaviour=lambda s, z: 0.7 * z,
    )


@dataclass(frozen=True)
class Cell:
    part: str
    design: Callable[[], cfstat.Environment]
    people: int
    methods: tuple[str, ...] = ("fair",)
    formula: str = "auto"
    noise: str = "auto"
    history: str = "auto"
    model: str = "lm"
    miss_rate: float = 0.0  # the probability of missing each visit after the first


CELLS = {
    **{
        f"{name}, N = {people}": Cell("coverage", getattr(cfstat, f"{name}_design"), people, METHODS)
        for name in ("linear", "root", "clinic")
        for people in (100, 500)
    },
    **{
        f"{name}, N = 500": Cell("not additive", getattr(cfstat, f"{name}_design"), 500)
        for name in ("spread", "bent", "discrete")
    },
    "linear with 30% of visits missed, N = 500": Cell("gaps", cfstat.linear_design, 500, miss_rate=0.3),
    'root with "nn", N = 200': Cell("network", cfstat.root_design, 200, model="nn"),
    "linear, N = 2,000": Cell("power", cfstat.linear_design, 2000, METHODS),
    "a straight line on the root design": Cell(
        "assurance", cfstat.root_design, 1000, formula="~ state + action + z", noise="additive"
    ),
    "no z terms on the linear design": Cell(
        "assurance", cfstat.linear_design, 1000, formula="~ state * action", noise="additive"
    ),
    "additive noise where the spread depends on z": Cell("assurance", cfstat.spread_design, 1000, noise="additive"),
    "a first-order model of second-order dynamics": Cell("assurance", build_second_order_design, 1000, history="none"),
    "a level that never takes one action": Cell("assurance", build_no_overlap_design, 1000),
}


def simulate_true_worlds(design: cfstat.Environment, miss_rate: float, seed: int) -> list[Trajectories]:
    """Simulate new people in every level's true world along the logged actions, the estimand of the CF metric on
    data.
    """
    factual, worlds = design.simulate_worlds(None, TRUTH_PERSON_COUNT, None, seed + 10**6)
    is_observed = draw_attendance(worlds[0].step, miss_rate, seed + 10**6)
    batches = (
        world.observations.replace_fields(
            state=np.where(is_observed[:, None], world.observations.state, np.nan),
            action=np.where(is_observed, world.observations.action, MISSING_CODE),
        )
        for world in worlds
    )
    return [factual.with_observations(batch) for batch in batches]


def draw_attendance(steps: Array, miss_rate: float, seed: int) -> Array:
    """Return the mask of attended visits; each visit after step 0 is missed with probability `miss_rate`."""
    return (np.random.default_rng(seed).random(len(steps)) >= miss_rate) | (steps == 0)


def run_replication(task: tuple[str, int]) -> list[dict[str, Any]]:
    name, replication = task
    cell = CELLS[name]
    seed = 50_000 + replication
    design = cell.design()
    table = cfstat.simulate(design, cell.people, seed=seed)
    panel = cfstat.Panel(table[draw_attendance(table["t"].to_numpy(), cell.miss_rate, seed)], state=design.states)
    fit_options = {"model": cell.model, "history": cell.history, "seed": seed}
    fit = cfstat.fit_transitions(cell.formula, panel, noise=cell.noise, **fit_options)
    policies = {
        method: cfstat.fit_policy(panel, method=method, transitions=fit, tolerance=None, **fit_options)
        for method in cell.methods
    }
    audit = cfstat.audit(panel, policies=policies, seed=seed)
    rows = []
    worlds = simulate_true_worlds(design, cell.miss_rate, seed)
    for method, policy in policies.items():
        truth = studies.compute_true_cf_metric(policy, design, worlds)
        rows.append({"cell": name, "policy": method} | compare_with_truth("cf", audit.fairness[method], truth))
        if cell.part in ("power", "assurance"):
            rows[-1] |= {"verdict": audit.verdicts[method], "failed": bool(audit.blockers[method])}
    if cell.part in ("coverage", "network"):
        for row, value_results in zip(rows, evaluate_value_estimators(audit, design, seed)):
            row |= value_results
    return rows


def evaluate_value_estimators(audit: Audit, design: cfstat.Environment, seed: int) -> list[dict[str, float]]:
    """Return, for each policy, the default value estimate against the truth and each estimator's in-sample error."""
    panel = audit.panel
    policies = list(audit.policies.values())
    audited_policies = [AuditedPolicy.from_policy(policy, panel, seed) for policy in policies]
    joint_estimate = get_value_evaluator(audit.context, EvaluationConfig(seed=seed)).estimate_values(audited_policies)
    estimates = {"auto": joint_estimate.estimates[:, 0] + joint_estimate.optimism}
    for method in ("rollout", "fqe", "dr"):
        evaluator = get_value_evaluator(
            audit.context, EvaluationConfig(method, seed=seed), audit.evaluation_model.policy_fits
        )
        estimates[method] = np.array([evaluator.estimate_model_value(policy) for policy in policies])
    truths = [studies.compute_true_value(policy, design, seed) for policy in policies]
    return [
        compare_with_truth("value", joint_estimate.get_value(i, 0.95), truth)
        | {name: float(method_estimates[i] - truth) for name, method_estimates in estimates.items()}
        for i, truth in enumerate(truths)
    ]


def format_page(results: pd.DataFrame) -> str:
    results = results.reindex(columns=results.columns.union(["verdict", "failed"]))  # --cells may leave these out
    results["at_risk"] = results["cf_true"] > 2 * TOLERANCE
    results["assured"] = results["at_risk"] & (results["verdict"] == "fair")
    for verdict in ("fair", "inconclusive", "unfair"):
        results[verdict] = results["verdict"] == verdict
    part = results["cell"].map(lambda name: CELLS[name].part)

    def format_table(parts: list[str], **columns: Any) -> str:
        return format_summary(results[part.isin(parts)], **columns) if part.isin(parts).any() else "Not in this run."

    def make_rmse_aggregation(name: str) -> tuple[str, Any]:
        return name, lambda errors: float(np.sqrt((errors**2).mean()))

    errors = {f"RMSE {name}": make_rmse_aggregation(name) for name in ("auto", "rollout", "fqe", "dr")}
    verdicts = {f"% {name}": name for name in ("fair", "inconclusive", "unfair")} | {
        "% a blocking check fails": "failed"
    }
    risk_columns = {"true CF": "cf_true", "% true CF above 0.1": "at_risk", "% above 0.1 and called fair": "assured"}
    return f"""# Calibration study

Written by `{studies.format_command()}`.
Each replication simulates one table, learns the policies from it, and
evaluates them on that same table with the defaults. Figures are means over replications. The true CF metric is that of
{TRUTH_PERSON_COUNT:,} fresh people along the logged actions, and the true value that of 20,000. A coverage near 95% has a
standard error of 1.5 points with 200 replications, and of 3 with 50.

## CF metric: 95% intervals

{format_table(["coverage", "not additive", "gaps", "network"], **CF_COLUMNS)}

## Value: 95% intervals, and the estimators' errors

The interval is the default's, out of fold. The root mean square errors are of each estimator in sample.

{format_table(["coverage", "network"], **VALUE_COLUMNS, **errors)}

## Verdicts when the assumptions hold

{format_table(["power"], **{"true CF": "cf_true"}, **verdicts)}

## False assurance

N = 1,000, and the policy is learned with `method="fair"` under a model that is wrong.

{format_table(["assurance"], **risk_columns, **verdicts)}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(
        __doc__, 200, cells={"nargs": "+", "help": "only those whose names hold such a text"}
    )
    cells = [name for name in CELLS if any(text in name for text in arguments.cells or [name])]
    tasks = [(name, replication) for replication in range(arguments.replications) for name in cells]
    studies.write_page("calibration", format_page(studies.run_study("calibration", run_replication, tasks, arguments)))
