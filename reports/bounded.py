"""Study of the bounded policy: its true fairness, its audit verdicts and the share of the gain that it retains.

python reports/bounded.py [--replications 40] [--jobs 2] writes bounded.md beside this file.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import studies
from studies import format_summary

import cfstat
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.fairness.on_data import estimate_fairness_on_data
from cfstat.estimation.value.simulated import estimate_values_in_environment
from cfstat.experiments.published import CELLS, get_published_results
from cfstat.policies.adapters import ConstantActor, as_actor

TOLERANCE = 0.05
PERSON_COUNT = 2000
BUDGET_LIMIT = 0.2
PERSON_COUNTS = {"linear": (100, 2000), "clinic": (500, 1500)}
PERSON_COUNTS |= dict.fromkeys(
    ("root", "discrete", "trait", "measurement_error", "delay", "jump", "combined"), (200, 1000)
)


def build_two_state_design(reward: Any, measure: Any = lambda s: s) -> cfstat.Environment:
    """Return a design with two states that depend on z but not on the action; the logged action depends on the
    second.
    """
    return cfstat.Environment(
        lambda z, u: measure(z[:, None] - 0.5 + u),
        lambda s, a, z, u: measure(0.4 * s + 0.6 * (z[:, None] - 0.5) + u),
        reward,
        behaviour=lambda s, z: 1 / (1 + np.exp(-0.5 * s[:, 1])),
        states=("first", "second"),
    )


CUSTOM_DESIGNS = {
    "coarse and continuous": build_two_state_design(
        lambda s, a, z, u: a * (0.6 * s[:, 0] + 0.5 * s[:, 1]) + u,
        lambda s: np.column_stack([np.sign(s[:, 0]), s[:, 1]]),
    ),
    "no effect": build_two_state_design(lambda s, a, z, u: 0.5 * s[:, 0] + u),
    "one effect for all": build_two_state_design(lambda s, a, z, u: 0.5 * s[:, 0] + 0.1 * a + u),
    "steps": build_two_state_design(
        lambda s, a, z, u: 0.3 * s[:, 1] + a * np.where(is_above_both_thresholds(s, z), 1.0, -0.7) + u
    ),
}


def is_above_both_thresholds(s: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return a depth-2 tree rule on the states' means over the two worlds, which always differ by 1."""
    centred = s - (z[:, None] - 0.5)
    return (centred[:, 0] > -0.3) & (centred[:, 1] > 0.2)


def compute_true_values(design: cfstat.Environment, seed: int, *policies: Any) -> list[float]:
    """Return the true value of the best constant policy and then of each of `policies`, on the same simulated
    people.
    """
    constants = [ConstantActor(design.schema, code) for code in range(len(design.actions))]
    actors = [*constants, *(as_actor(policy, design.schema, 0) for policy in policies)]
    values = (
        estimate_values_in_environment(design, actors, PERSON_COUNT, None, 0.9, seed + 10**6).estimates[:, 0].tolist()
    )
    return [max(values[: len(constants)]), *values[len(constants) :]]


def evaluate_bounded_policy(design: cfstat.Environment, panel: cfstat.Panel, seed: int) -> dict[str, Any]:
    """Return the true CF metrics, the audit results and the gains of the default policy fitted to `panel`."""
    policy = cfstat.fit_policy(panel, seed=seed)
    unbounded = replace(policy, rule=policy.q_function, search_specification=None)
    constant_value, policy_value, reference_value = compute_true_values(design, seed, policy, unbounded)
    audit = cfstat.audit(panel, policies={"fair": policy}, seed=seed + 1)
    if (upper_bound := policy.certificate.unbounded_upper_limit) is None:
        upper_bound = estimate_fairness_on_data(
            audit.evaluation_model, [AuditedPolicy(unbounded, unbounded)], 40, 0.95
        )[0].conf_high
    worlds = design.simulate_worlds(None, PERSON_COUNT // 2, None, seed + 10**6)[1]
    metrics = studies.compute_true_cf_metric(policy, design, worlds), compute_on_policy_metric(policy, design, seed)
    mixing_probability = min(1.0, TOLERANCE / (upper_bound + 1e-9))
    row = {"logged": metrics[0], "own": metrics[1], "within": float(max(metrics) <= TOLERANCE)}
    row |= {"called fair": float(audit.verdicts["fair"] == "fair"), "constant": float(policy.is_constant)}
    row["blocked"] = float(bool(audit.blockers["fair"]) and not policy.is_constant)
    row["uneven"] = float(len(audit.fairness["fair"].shortfalls) > 0)
    return row | {
        "gain": policy_value - constant_value,
        "whole": reference_value - constant_value,
        "mixed": mixing_probability * (reference_value - constant_value),
    }


def compute_on_policy_metric(policy: cfstat.Policy, design: cfstat.Environment, seed: int) -> float:
    return cfstat.cf_metric(policy, design, people=PERSON_COUNT // 2, seed=seed + 10**6).estimate


def evaluate_irrelevant_states(design: cfstat.Environment, panel: cfstat.Panel, seed: int) -> dict[str, Any]:
    """Return whether the default policy is constant, and its gain, in a design where the optimal action is constant."""
    policy = cfstat.fit_policy(panel, seed=seed)
    constant_value, policy_value = compute_true_values(design, seed, policy)
    return {"constant": float(policy.is_constant), "gain": policy_value - constant_value}


def evaluate_tree_policy(design: cfstat.Environment, panel: cfstat.Panel, seed: int) -> dict[str, Any]:
    def select_optimal_action(history: pd.DataFrame) -> np.ndarray:
        return is_above_both_thresholds(history[["first", "second"]].to_numpy(), history["z"].to_numpy()).astype(int)

    policy = cfstat.fit_policy(panel, form="tree", seed=seed)
    constant_value, policy_value, reference_value = compute_true_values(design, seed, policy, select_optimal_action)
    return {
        "gain": policy_value - constant_value,
        "whole": reference_value - constant_value,
        "own": compute_on_policy_metric(policy, design, seed),
    }


def evaluate_budget_policy(design: cfstat.Environment, panel: cfstat.Panel, seed: int) -> dict[str, Any]:
    """Return the share of the budgeted action along the logged and the on-policy trajectories."""
    policy = cfstat.fit_policy(panel, budget={1: BUDGET_LIMIT}, seed=seed)
    logged, on_policy = (
        cfstat.simulate(design, PERSON_COUNT, policy=acting_policy, seed=seed + 10**6)
        for acting_policy in (None, policy)
    )
    shares = policy.predict(logged)[logged["action"].notna()].mean(), on_policy["action"].mean()
    return {"logged": shares[0], "own": shares[1], "within": float(max(shares) <= BUDGET_LIMIT + 0.02)}


def evaluate_pycfrl_setting(design: cfstat.Environment, panel: cfstat.Panel, seed: int) -> dict[str, Any]:
    policy = cfstat.fit_policy(panel, seed=seed)
    return {
        "value": cfstat.policy_value(policy, design, seed=seed + 10**6).estimate,
        "own": compute_on_policy_metric(policy, design, seed),
    }


PARTS = {
    "bounded": evaluate_bounded_policy,
    "irrelevant": evaluate_irrelevant_states,
    "tree": evaluate_tree_policy,
    "budget": evaluate_budget_policy,
    "beside_pycfrl": evaluate_pycfrl_setting,
}
STUDY_CELLS = [("bounded", name, people, 1.0) for name, sizes in PERSON_COUNTS.items() for people in sizes]
STUDY_CELLS += [
    ("bounded", "coarse and continuous", 3000, 1.0),
    ("tree", "steps", 2000, 1.0),
    ("budget", "delay", 500, 1.0),
]
STUDY_CELLS += [
    ("irrelevant", name, people, 1.0) for name in ("no effect", "one effect for all") for people in (200, 2000)
]
STUDY_CELLS += [("beside_pycfrl", "linear", people, delta) for delta, people in CELLS]


def run_replication(task: tuple[str, str, int, float, int]) -> list[dict[str, Any]]:
    part, name, person_count, delta, seed = task
    design = CUSTOM_DESIGNS.get(name) or getattr(cfstat, f"{name}_design")(delta)
    panel = cfstat.Panel(cfstat.simulate(design, person_count, seed=seed), state=design.states)
    cell_key = {
        "part": part,
        "cell": f"{name.replace('_', ' ')}, N = {person_count:,}",
        "delta": delta,
        "people": person_count,
    }
    return [cell_key | PARTS[part](design, panel, seed)]


def format_page(results: pd.DataFrame) -> str:
    results = results.assign(
        kept=results["gain"] / (reference_value := results.groupby(["part", "cell"])["whole"].transform("mean")),
        mixing=results["mixed"] / reference_value,
    )
    results_by_part = dict(iter(results.groupby("part")))
    bounded_results = results_by_part["bounded"]
    gain_columns = {"gain": "gain", "its SE": ("gain", "sem")}
    fairness_columns = {"logged": "logged", "own": "own", "% within": "within", "% called fair": "called fair"}
    fairness_columns |= {"% with a failed check": "blocked", "% under four fifths": "uneven"}
    published_results = (
        get_published_results()
        .query("method == 'fair'")
        .pivot(index=["delta", "people"], columns="metric", values="published")
    )
    comparison = results_by_part["beside_pycfrl"].join(published_results.add_prefix("their "), on=["delta", "people"])
    comparison_columns = {
        "CF metric": "own",
        "PyCFRL's": "their cf_metric",
        "value": "value",
        "PyCFRL's value": "their value",
    }
    return f"""# Study of the bounded policy

Written by `{studies.format_command()}`. Each replication simulates one table and calls `fit_policy` with its defaults. The truth
comes from new people: {PERSON_COUNT:,} for a value and {PERSON_COUNT // 2:,} for a CF metric. Figures are means over replications.
The designs are the package's, and four in [bounded.py](bounded.py). [Real tables](bounded_real.md) have their own page.

## Is it fair?

The true CF metric along the logged actions and along the policy's own; how often both are within {TOLERANCE}; and how often
an audit with another seed says "fair". Over all cells those are {bounded_results["within"].mean():.1%} and {bounded_results["called fair"].mean():.1%}.

{format_summary(bounded_results, ["cell"], **fairness_columns)}

## What does it keep?

The true gain over the best constant action, and its share of the unbounded policy's. Mixing follows the unbounded policy
with probability p and otherwise the truly best constant. Its p is the tolerance over the upper end of that policy's 95%
interval. So mixing leaves no margin, needs no evidence of a gain, and is seldom held to the bound along its own actions.

{format_summary(bounded_results, ["cell"], **gain_columns, kept="kept", mixing="mixing", **{"% constant": "constant"})}

## Where the states do not matter

{format_summary(results_by_part["irrelevant"], ["cell"], **{"% constant": "constant"}, **gain_columns)}

## A tree, and a budget

The best rule is a tree of depth 2, and "kept" is the share of that rule's gain that `form="tree"` earns.

{format_summary(results_by_part["tree"], ["cell"], kept="kept", least=("kept", "min"), **{"CF metric": "own"})}

An action is capped at {BUDGET_LIMIT}. These are its shares among new people, and how often both are within 2 points of the cap or below it.

{format_summary(results_by_part["budget"], ["cell"], logged="logged", own="own", **{"% within": "within"})}

## PyCFRL's published settings

{format_summary(comparison, ["delta", "people"], **comparison_columns)}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(
        __doc__, 40, peer={"type": int, "help": "fewer replications of PyCFRL's settings"}
    )
    tasks = [
        (*cell, 70_000 + 2 * i)
        for i in range(arguments.replications)
        for cell in STUDY_CELLS
        if cell[0] != "beside_pycfrl" or i < (arguments.peer or arguments.replications)
    ]
    studies.write_page("bounded", format_page(studies.run_study("bounded", run_replication, tasks, arguments)))
