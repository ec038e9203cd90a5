"""The study of the cumulative metric: its coverage, and how often the default policy is still called fair.

python reports/cumulative.py [--replications 50] [--policy-replications 20] [--jobs 2] writes cumulative.md beside
this file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import studies
from scipy.special import expit

import cfstat
from cfstat.auditing.assessment import assess_fairness
from cfstat.auditing.config import AuditConfig
from cfstat.estimation.context import AnalysisContext

STEP_COUNT = 6
DRAWS = 50
FIRST_SEED = 80_000
TRUTH_PEOPLE = 400_000
POLICY_PEOPLE = 3000
UNFAIR_ABOVE = 0.075

# P(action = 1) from the state, the previous action (0 at entry) and z.
Probability = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
BEHAVIOURS: dict[str, Probability] = {
    "persistent": lambda state, previous, z: expit(-2 + 4.5 * previous + 0.5 * state + 0.4 * z),
    "absorbing": lambda state, previous, z: np.maximum(previous, expit(-2.2 + 0.5 * state + 0.3 * z)),
    "free": lambda state, previous, z: expit(0.8 * state + 0.1 * z),
}
RULES: dict[str, Probability] = {
    "persistent": lambda state, previous, z: 1.0 * (state > 0.9 - 1.6 * previous),
    "absorbing": lambda state, previous, z: np.maximum(previous, state > 1.2),
    "free": lambda state, previous, z: 1.0 * (state > 0.3),
}


@dataclass(frozen=True)
class Rule:
    """One of `RULES`, as an agent."""

    design: str

    def act(self, z: np.ndarray, xt: np.ndarray, atm1: np.ndarray | None, **unused: Any) -> np.ndarray:
        previous = np.zeros(len(xt)) if atm1 is None else np.ravel(atm1)
        return RULES[self.design](xt[:, 0], previous, z[:, 0]).astype(int)


def simulate_paths(probability: Probability, z: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return states and actions of shape (steps, people), on noise that depends on `seed` alone."""
    rng = np.random.default_rng(seed)
    state = 0.15 * z + rng.normal(size=len(z))
    action = np.zeros(len(z))
    states = []
    actions = []
    for _ in range(STEP_COUNT):
        action = 1.0 * (rng.random(len(z)) < probability(state, action, z))
        states.append(state)
        actions.append(action)
        state = 0.5 * state + 0.1 * z + 0.3 * action + 0.8 * rng.normal(size=len(z))
    return np.array(states), np.array(actions)


@cache
def compute_truth(design: str, policy: str) -> float:
    """Return the cumulative metric, from a simulation that does not use cfstat."""
    probability = (BEHAVIOURS if policy == "logged" else RULES)[design]
    first, second = (simulate_paths(probability, np.full(TRUTH_PEOPLE, level), 0)[1] for level in (0, 1))
    return float(np.mean(first != second))


def measure_coverage(design: str, person_count: int, seed: int) -> list[dict[str, Any]]:
    z = np.random.default_rng([seed, 1]).integers(2, size=person_count)
    states, actions = simulate_paths(BEHAVIOURS[design], z, seed)
    step, person = np.divmod(np.arange(states.size), person_count)
    columns = {"id": person, "t": step, "z": z[person], "state": states.ravel(), "action": actions.ravel().astype(int)}
    panel = cfstat.Panel(pd.DataFrame(columns), reward=None)
    audit = cfstat.audit(panel, policies={"rule": Rule(design)}, draws=DRAWS, seed=seed)
    return [
        {"cell": f"{design}, N = {person_count:,}", "policy": name, "published": fairness.estimate}
        | {"fair": float(audit.verdicts[name] == "fair"), "unfair": float(audit.verdicts[name] == "unfair")}
        | studies.compare_with_truth("cf", fairness.cumulative, compute_truth(design, name))
        for name, fairness in audit.fairness.items()
    ]


def measure_default_policy(design_name: str, covariate_count: int, seed: int) -> list[dict[str, Any]]:
    design = getattr(cfstat, f"{design_name}_design")()
    table = cfstat.simulate(design, POLICY_PEOPLE, seed=seed)
    rng = np.random.default_rng([seed, 1])
    covariates = {"age": rng.normal(50, 10, POLICY_PEOPLE), "smoker": rng.random(POLICY_PEOPLE) < 0.3}
    covariates = {name: values[table["id"]] for name, values in list(covariates.items())[:covariate_count]}
    panel = cfstat.Panel(table.assign(**covariates), state=design.states, covariates=list(covariates))
    policies = {"default": cfstat.fit_policy(panel), "lottery": cfstat.fit_policy(panel, method="random")}
    # The fairness half of an audit, since no verdict depends on the values.
    results = assess_fairness(AnalysisContext(panel, seed), policies, AuditConfig(seed=seed)).by_policy
    return [
        {
            "design": f"{design_name}, {covariate_count} covariates",
            "default_fair": float(results["default"].verdict.verdict == "fair"),
            "lottery_fair": float(results["lottery"].verdict.verdict == "fair"),
            "constant": float(policies["default"].is_constant),
            "reason": results["default"].verdict.reason,
        }
    ]


def run_task(task: tuple[str, int, int]) -> list[dict[str, Any]]:
    return (measure_coverage if task[0] in BEHAVIOURS else measure_default_policy)(*task)


def render_page(results: pd.DataFrame) -> str:
    verdicts = {"CF metric": "published", "% fair": "fair", "% unfair": "unfair"}
    policies = {"% default fair": "default_fair", "% default constant": "constant", "% lottery fair": "lottery_fair"}
    unfair = results[results["cf_true"] > UNFAIR_ABOVE]
    return f"""# Study of the cumulative metric

Written by `{studies.format_command()}`.

## Coverage

People have {STEP_COUNT} decisions. The logged action persists, is absorbing, or changes freely, and each design has a
rule of the same kind that does not read z. The truth comes from a direct simulation of {TRUTH_PEOPLE:,} people in both
worlds. Intervals are 95% and have {DRAWS} resamples. "CF metric" is the mean estimate along the logged actions.

{studies.format_summary(results, **studies.CF_COLUMNS, **verdicts)}

Of {len(unfair)} audits whose true cumulative metric is above {UNFAIR_ABOVE}, {unfair["fair"].sum():.0f} were called fair.

## Verdicts on fair policies

The default policy and a lottery are learned and audited on {POLICY_PEOPLE:,} people, with default settings and another
seed for the audit. The covariates are independent of z.

{studies.format_summary(results, ["design"], **policies)}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 50, **{"policy-replications": {"type": int, "default": 20}})
    cells = [(design, person_count) for design in BEHAVIOURS for person_count in (500, 3000)]
    tasks = [(*cell, FIRST_SEED + index) for index in range(arguments.replications) for cell in cells]
    cells = [(design, covariate_count) for design in ("linear", "clinic", "trait") for covariate_count in (0, 2)]
    tasks += [(*cell, FIRST_SEED + index) for index in range(arguments.policy_replications) for cell in cells]
    studies.write_page("cumulative", render_page(studies.run_study("cumulative", run_task, tasks, arguments)))
