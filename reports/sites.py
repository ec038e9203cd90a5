"""Study of clustering: the coverage of the intervals when people are sampled from a few sites.

python reports/sites.py [--replications 200] [--jobs 2] writes sites.md beside this file.
"""

from typing import Any

import numpy as np
import pandas as pd
import studies
from scipy.special import expit, ndtr
from studies import CF_COLUMNS, VALUE_COLUMNS, compare_with_truth, format_summary

import cfstat
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.fairness.on_data import estimate_fairness_on_data
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.optimization.search import get_value_evaluator

SITE_COUNTS = (20, 50)
PERSON_COUNT = 600
STEP_COUNT = 4
LEVEL_SD = 0.4
EFFECT_SD = 0.4


def compute_initial_state(z: np.ndarray, site_intercept: np.ndarray, u: np.ndarray) -> np.ndarray:
    return 0.8 * (z - 0.5) + site_intercept + u


def compute_next_state(
    x: np.ndarray, a: np.ndarray, z: np.ndarray, site_intercept: np.ndarray, site_effect: np.ndarray, u: np.ndarray
) -> Any:
    return 0.5 * x + 0.6 * (z - 0.5) + site_intercept / 2 + a * (site_effect / 2 - 0.3) + u


def compute_reward(
    x: np.ndarray, a: np.ndarray, site_intercept: np.ndarray, site_effect: np.ndarray, u: np.ndarray
) -> Any:
    return 0.2 * x + site_intercept + a * (0.6 * x + site_effect) + u


def compute_treatment_probability(x: np.ndarray) -> Any:
    return expit(0.4 * x)


# The estimand is defined over the population of sites, so each simulated person has an independent site.
POPULATION = cfstat.Environment(
    lambda z, u: np.column_stack(
        [compute_initial_state(z, LEVEL_SD * u[:, 1], u[:, 0]), LEVEL_SD * u[:, 1], EFFECT_SD * u[:, 2]]
    ),
    lambda s, a, z, u: np.column_stack([compute_next_state(s[:, 0], a, z, s[:, 1], s[:, 2], u[:, 0]), s[:, 1:]]),
    lambda s, a, z, u: compute_reward(s[:, 0], a, s[:, 1], s[:, 2], u),
    behaviour=lambda s, z: compute_treatment_probability(s[:, 0]),
    hidden=("level", "effect"),
    horizon=STEP_COUNT,
)


def simulate_trial(site_count: int, seed: int) -> pd.DataFrame:
    """Simulate a trial whose sites differ in size, intercept, treatment effect and share of z = 1 (10% to 90%)."""
    rng = np.random.default_rng(seed)
    sizes = rng.gamma(4, size=site_count)
    site = np.r_[:site_count, rng.choice(site_count, PERSON_COUNT - site_count, p=sizes / sizes.sum())]
    site_intercept, site_effect, composition = rng.normal(size=(3, site_count))[:, site] * np.array(
        [[LEVEL_SD], [EFFECT_SD], [1]]
    )
    z = (rng.random(PERSON_COUNT) < 0.1 + 0.8 * ndtr(composition)).astype(int)
    x = compute_initial_state(z, site_intercept, rng.normal(size=PERSON_COUNT))
    steps = []
    for t in range(STEP_COUNT):
        a = (rng.random(PERSON_COUNT) < compute_treatment_probability(x)).astype(int)
        rewards = compute_reward(x, a, site_intercept, site_effect, rng.normal(size=PERSON_COUNT))
        steps.append(
            pd.DataFrame(
                {"id": range(PERSON_COUNT), "t": t, "site": site, "z": z, "state": x, "action": a, "reward": rewards}
            )
        )
        x = compute_next_state(x, a, z, site_intercept, site_effect, rng.normal(size=PERSON_COUNT))
    return pd.concat(steps, ignore_index=True)


def run_replication(task: tuple[int, int]) -> list[dict[str, Any]]:
    site_count, seed = task
    panel = cfstat.Panel(simulate_trial(site_count, seed), cluster="site")
    policies = {
        method: cfstat.fit_policy(panel, method=method, seed=seed, tolerance=None) for method in ("fair", "unaware")
    }
    audited_policies = [AuditedPolicy.from_policy(policy, panel, seed) for policy in policies.values()]
    evaluation_model = EvaluationModel(panel.rows, panel.schema, [policies["fair"].transitions], seed, rewards=True)
    fairness = estimate_fairness_on_data(evaluation_model, audited_policies, 100, 0.95)
    values = get_value_evaluator(AnalysisContext(panel, seed), EvaluationConfig(seed=seed)).estimate_values(
        audited_policies
    )
    worlds = POPULATION.simulate_worlds(None, 20_000, None, seed + 10**6)[1]
    return [
        {"cell": f"{site_count} sites", "policy": method}
        | compare_with_truth("cf", fairness[i], studies.compute_true_cf_metric(policy, POPULATION, worlds))
        | compare_with_truth("value", values.get_value(i, 0.95), studies.compute_true_value(policy, POPULATION, seed))
        for i, (method, policy) in enumerate(policies.items())
    ]


def format_page(results: pd.DataFrame) -> str:
    return f"""# Study of clusters

Written by `python reports/sites.py`. Each replication has {PERSON_COUNT} people with {STEP_COUNT} decisions each, in sites that differ in
size, in level, in the action's effect and in their mix of groups. Policies are learned and evaluated on one table, with
`cluster="site"`. The truth is that of new people in new sites.

## CF metric: 95% intervals

{format_summary(results, **CF_COLUMNS)}

## Value: 95% intervals

{format_summary(results, **VALUE_COLUMNS)}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 200)
    tasks = [(sites, 80_000 + i) for i in range(arguments.replications) for sites in SITE_COUNTS]
    studies.write_page("sites", format_page(studies.run_study("sites", run_replication, tasks, arguments)))
