"""Study of history dependence: the accuracy of the counterfactual states and the calibration of the audit.

python reports/memory.py [--replications 50] [--jobs 2] writes memory.md beside this file.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import studies
from studies import CF_COLUMNS, VALUE_COLUMNS, compare_with_truth, format_summary

import cfstat
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.optimization.search import get_value_evaluator
from cfstat.policies.rules import FixedRule

CONTINUOUS_DESIGNS = ("trait", "measurement_error", "delay")
DESIGNS = (*CONTINUOUS_DESIGNS, "jump", "combined")
PERSON_COUNTS = (500, 3000)
DRAWS = 50  # half the default, which halves the run time but makes the interval limits noisier
UNFAIRNESS_THRESHOLD = 0.075


def run_replication(task: tuple[str, int, int]) -> list[dict[str, Any]]:
    name, person_count, seed = task
    design = getattr(cfstat, f"{name}_design")()
    panel = cfstat.Panel(cfstat.simulate(design, person_count, seed=seed), state=design.states)
    fit = cfstat.fit_transitions("auto", panel, seed=seed)
    policies = {"fair": cfstat.fit_policy(panel, transitions=fit, seed=seed, tolerance=None)}
    fits = {"error": fit}
    if name in CONTINUOUS_DESIGNS:
        fits["first"] = cfstat.fit_transitions("auto", panel, history="none", noise="additive", seed=seed)
        policies["first-order fair"] = cfstat.fit_policy(panel, transitions=fits["first"], seed=seed, tolerance=None)
    audit = cfstat.audit(panel, policies=policies, draws=DRAWS, seed=seed)
    factual, worlds = design.simulate_worlds(None, studies.TRUTH_PERSON_COUNT, None, seed + 10**6)
    rows = {
        label: compare_with_truth("cf", audit.fairness[label], studies.compute_true_cf_metric(policy, design, worlds))
        | {"called fair": float(audit.verdicts[label] == "fair")}
        for label, policy in policies.items()
    }
    rows["fair"] |= {
        key: studies.compute_state_rmse(transition_fit, factual, worlds) for key, transition_fit in fits.items()
    }
    rows["fair"]["clear"] = float(not audit.blockers["fair"])
    for label, value_results in evaluate_values(design, panel, seed, {"fair": policies["fair"]}).items():
        rows[label] = rows.get(label, {}) | value_results
    return [
        {"cell": f"{name.replace('_', ' ')}, N = {person_count:,}", "policy": label} | row
        for label, row in rows.items()
    ]


def evaluate_values(
    design: cfstat.Environment,
    panel: cfstat.Panel,
    seed: int,
    policies: dict[str, Any],
    only_label: str | None = None,
) -> dict[str, dict[str, float]]:
    """Compare the estimated and true values of `policies` and the constant policies, or only of `only_label`."""
    random_policy = cfstat.fit_policy(panel, method="random")
    policies = policies | {
        f"always {action}": replace(random_policy, rule=FixedRule(row))
        for action, row in zip(design.actions, np.eye(2))
    }
    policies = {label: policy for label, policy in policies.items() if only_label in (None, label)}
    audited_policies = [AuditedPolicy.from_policy(policy, panel, seed) for policy in policies.values()]
    values = get_value_evaluator(AnalysisContext(panel, seed), EvaluationConfig(seed=seed)).estimate_values(
        audited_policies
    )
    return {
        label: compare_with_truth("value", values.get_value(i, 0.95), studies.compute_true_value(policy, design, seed))
        for i, (label, policy) in enumerate(policies.items())
    }


def format_page(results: pd.DataFrame) -> str:
    unfair = results[results["cf_true"] > UNFAIRNESS_THRESHOLD]
    states = {"state error": "error", "first-order": "first", "% no blocking check fails": "clear"}
    return f"""# Study of memory

Written by `{studies.format_command()}`. The designs are the package's own, such as `cfstat.trait_design()`. Each
replication simulates one table, learns policies from it, and evaluates them on that table with `draws={DRAWS}`. "fair"
has `tolerance=None`, so that some policies are unfair, and "first-order fair" also has `history="none"` and
`noise="additive"`. Figures are means over replications. With 50, a coverage near 95% has a standard error of 3 points.

## Rebuilt states, and checks

A state error is the root mean square error, in standard deviations, of {studies.TRUTH_PERSON_COUNT:,} new people's states in the
counterfactual worlds. The checks are those of the evaluation model, the data and the fair policy's own model.

{format_summary(results, ["cell"], **states)}

## CF metric: 95% intervals

{format_summary(results, **CF_COLUMNS, **{"% called fair": "called fair"})}

Of the {len(unfair):,} policies whose true CF metric exceeds {UNFAIRNESS_THRESHOLD}, {int(unfair["called fair"].sum())} were called fair.

## Value: 95% intervals

The cells under 90% were [run again](memory_again.md) on other seeds.

{format_summary(results, **VALUE_COLUMNS)}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 50)
    tasks = [
        (name, person_count, 60_000 + i)
        for i in range(arguments.replications)
        for name in DESIGNS
        for person_count in PERSON_COUNTS
    ]
    studies.write_page("memory", format_page(studies.run_study("memory", run_replication, tasks, arguments)))
