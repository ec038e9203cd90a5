"""Value study: bias and coverage of the default value, and false claims of a gain on placebo actions and on noise.

python reports/values.py [--replications 50] [--jobs 2] [--placebos 40] [--learned 50] writes values.md beside this file.
"""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import calibration
import numpy as np
import pandas as pd
import real_tables
import studies
from scipy.special import expit
from studies import compare_with_truth, format_markdown, format_summary

import cfstat
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.estimation.value.result import JointValueEstimate
from cfstat.optimization.gain_test import estimate_gain
from cfstat.optimization.search import ConstrainedPolicySearch, get_value_evaluator
from cfstat.policies.adapters import ConstantActor

FIRST_SEED = 70_000
GAMMA = 0.9
TRAIT_PERSON_COUNT = 600
PLACEBO_HORIZON = 6

type Row = dict[str, Any]


class TraitDesign(NamedTuple):
    """An unrecorded trait drives every reward. The slopes are on the logit scale, for one unit of the last reward."""

    step_count: int
    action_slope: float
    dropout_slope: float
    interaction: float  # coefficient of the product of the trait and the action
    carryover: float  # effect of the action on the next state

    def compute_true_contrast(self) -> float:
        """Return the value of always 1 less that of always 0."""
        steps = np.arange(self.step_count)
        state_effects = self.carryover * (1 - 0.6**steps) / (1 - 0.6)
        return float(GAMMA**steps @ (0.4 * state_effects - 0.25))

    def simulate_panel(self, rng: np.random.Generator) -> cfstat.Panel:
        z = rng.integers(2, size=TRAIT_PERSON_COUNT)
        trait, state = rng.normal(size=(2, len(z)))
        state += 0.4 * z
        reward = np.zeros(len(z))
        is_present = np.ones(len(z), dtype=bool)
        tables = []
        for step in range(self.step_count):
            action = 1 * (rng.random(len(z)) < expit(self.action_slope * reward))
            loading = 0.7 + self.interaction * action
            reward = 0.4 * state - 0.25 * action + loading * trait + 0.8 * rng.normal(size=len(z))
            columns = {"id": range(len(z)), "t": step, "z": z, "state": state, "action": action, "reward": reward}
            tables.append(pd.DataFrame(columns)[is_present])
            if self.dropout_slope:
                is_present = is_present & (rng.random(len(z)) > 0.4 * expit(self.dropout_slope * reward - 1))
            state = 0.6 * state + 0.2 * z + self.carryover * action + rng.normal(size=len(z))
        return cfstat.Panel(pd.concat(tables, ignore_index=True))


TRAIT_DESIGNS = {
    "actions follow the last reward, 8 steps": TraitDesign(8, 0.8, 0, 0, 0.2),
    "dropout after a low reward, 6 steps": TraitDesign(6, 0, -2, 0.5, 0),
    "both, 4 steps": TraitDesign(4, -0.6, -1.5, 0.3, -0.3),
}
PLACEBO_CELLS = [f"{table}, by {unit}" for table in ("wage", "PSID7682", "pbcseq") for unit in ("person", "row")]
NOISE_CELLS = ("one decision, binary reward, N = 300", "linear, 10 steps, N = 200")
# The mean widths of the intervals from rollouts in commit 57d126e, for `calibration.METHODS`, in 50 replications.
ROLLOUT_WIDTHS = {
    "linear, N = 100": (3.984, 3.670, 3.834),
    "linear, N = 500": (1.736, 1.586, 1.642),
    "root, N = 500": (0.661, 0.630, 0.669),
    "clinic, N = 100": (1.717, 1.718, 1.721),
}


def estimate_values(context: AnalysisContext, learned: list[cfstat.Policy], **options: Any) -> JointValueEstimate:
    """Return the joint estimate for always 0, always 1 and then the `learned` policies."""
    constants = [AuditedPolicy(ConstantActor(context.panel.schema, action)) for action in (0, 1)]
    evaluator = get_value_evaluator(context, EvaluationConfig(seed=context.seed, **options))
    return evaluator.estimate_values([*constants, *map(context.wrap_policy, learned)])


def run_trait_replication(cell: str, seed: int) -> list[Row]:
    design = TRAIT_DESIGNS[cell]
    context = AnalysisContext(design.simulate_panel(np.random.default_rng(seed)), seed)
    contrasts = {method: estimate_values(context, [], method=method).get_value(1, 0.95, 0) for method in ("auto", "dr")}
    return [
        {"method": method, "has_doubts": bool(contrast.doubts)}
        | compare_with_truth("value", contrast, design.compute_true_contrast())
        for method, contrast in contrasts.items()
    ]


@cache
def load_real_panel(name: str) -> cfstat.Panel:
    return real_tables.TABLES[name]()


def estimate_adjusted_contrast(table: pd.DataFrame, baseline_columns: list[str]) -> float:
    """Return always 1 less always 0, from a regression of each step's reward on the baseline and all actions so far."""
    baseline = pd.get_dummies(table.query("t == 0").set_index("id")[baseline_columns].astype({"z": str}), dtype=float)
    actions, rewards = (table.pivot(index="id", columns="t", values=name) for name in ("action", "reward"))
    contrast = 0.0
    for step in range(PLACEBO_HORIZON):
        columns = pd.concat([rewards[step], actions.loc[:, :step], baseline], axis=1).dropna().to_numpy(float)
        contrast += GAMMA**step * np.linalg.lstsq(columns[:, 1:], columns[:, 0])[0][: step + 1].sum()
    return contrast


def run_placebo_replication(cell: str, seed: int) -> list[Row]:
    name, unit = cell.split(", by ")
    source = load_real_panel(name)
    schema = source.schema
    states = list(schema.state_names)
    covariates = [covariate.name for covariate in schema.covariates]
    table = source.table[[*states, *covariates]].assign(
        id=pd.factorize(source.table[schema.id])[0],
        t=source.table[schema.t] - source.table[schema.t].min(),
        z=source.table[schema.z[0]],
        reward=source.table[schema.reward],
    )
    draws = np.random.default_rng([seed, len(table)]).integers(2, size=len(table))
    table["action"] = draws[table["id"]] if unit == "person" else draws
    table = table[table["t"] < PLACEBO_HORIZON]
    panel = cfstat.Panel(table, state=states, covariates=covariates)
    policy = cfstat.fit_policy(panel, method="unaware", seed=seed)
    estimate = estimate_values(AnalysisContext(panel, seed), [policy])
    contrast = estimate.get_value(1, 0.95, minus=0)
    gain = estimate.get_value(2, 0.95, minus=0)
    return [
        compare_with_truth("value", contrast, 0.0)
        | {
            "regression": estimate_adjusted_contrast(table, [*states, *covariates, "z"]),
            "constant_claim": contrast.conf_low > 0 or contrast.conf_high < 0,
            "learned_claim": gain.conf_low > 0,
            "learned_harm": gain.conf_high < 0,
            "has_doubts": bool(gain.doubts),
        }
    ]


def simulate_noise_panel(cell: str, seed: int) -> cfstat.Panel:
    if cell == NOISE_CELLS[1]:
        design = replace(cfstat.linear_design(), reward=lambda state, action, z, noise: noise)
        return cfstat.Panel(cfstat.simulate(design, 200, seed=seed))
    rng = np.random.default_rng(seed)
    states = {name: rng.normal(size=300) for name in ("a", "b", "c")}
    table = pd.DataFrame(states | {name: rng.integers(2, size=300) for name in ("z", "action", "reward")})
    return cfstat.Panel(table, id=None, t=None, state=list(states))


def is_gain_significant(policy: cfstat.Policy, context: AnalysisContext) -> bool:
    return estimate_gain(ConstrainedPolicySearch.from_policy(policy, context)).is_significant


def run_noise_replication(cell: str, seed: int) -> list[Row]:
    panel = simulate_noise_panel(cell, seed)
    context = AnalysisContext(panel, seed)
    policy = cfstat.fit_policy(panel, method="unaware", seed=seed)
    gain = estimate_values(context, [policy]).get_value(2, 0.95, minus=0)
    row = compare_with_truth("value", gain, 0.0) | {"personalises": is_gain_significant(policy, context)}
    if panel.schema.is_single_decision:  # the reward's range is 1
        row["exceeds_bound"] = max(-gain.conf_low, gain.conf_high) > (policy.predict(panel) != 0).mean() + 1e-9
    return [row]


def run_calibration_replication(name: str, seed: int) -> list[Row]:
    cell = calibration.CELLS[name]
    design = cell.design()
    panel = cfstat.Panel(cfstat.simulate(design, cell.people, seed=seed), state=design.states)
    policies = [cfstat.fit_policy(panel, method=method, tolerance=None, seed=seed) for method in cell.methods]
    context = AnalysisContext(panel, seed)
    evaluator = get_value_evaluator(context, EvaluationConfig(seed=seed))
    estimate = evaluator.estimate_values([context.wrap_policy(policy) for policy in policies])
    return [
        {"policy": method, "rollout_width": ROLLOUT_WIDTHS[name][index]}
        | compare_with_truth("value", estimate.get_value(index, 0.95), studies.compute_true_value(policy, design, seed))
        for index, (method, policy) in enumerate(zip(cell.methods, policies))
    ]


PARTS = {
    "trait": (run_trait_replication, TRAIT_DESIGNS),
    "placebo": (run_placebo_replication, PLACEBO_CELLS),
    "noise": (run_noise_replication, NOISE_CELLS),
    "calibration": (run_calibration_replication, ROLLOUT_WIDTHS),
}


def run_replication(task: tuple[str, str, int]) -> list[Row]:
    part, cell, replication = task
    return [{"cell": cell} | row for row in PARTS[part][0](cell, FIRST_SEED + replication)]


def format_placebo_table(results: pd.DataFrame) -> str:
    rates = {
        "% constant gains": "constant_claim",
        "% learned gains": "learned_claim",
        "% learned loses": "learned_harm",
        "% learned in doubt": "has_doubts",
    }
    grouped = results.groupby("cell", sort=False)
    table = pd.concat([results, results.assign(cell="pooled")]).groupby("cell", sort=False)
    table = table.agg(replications=("cell", "size"), **{name: (column, "mean") for name, column in rates.items()})
    table["mean SE"] = grouped["value_std_error"].mean()
    table["SD"] = grouped["value_estimate"].std()
    table["SD of regression"] = grouped["regression"].std()
    table["ratio"] = table["SD"] / table["SD of regression"]
    return format_markdown(table)


def format_page(results: dict[str, pd.DataFrame]) -> str:
    errors = {"bias": "value_bias", "SD": ("value_bias", "std"), "mean SE": "value_std_error"}
    errors["% covered"] = "value_covers"
    trait_columns = {"true": "value_true", **errors, "% in doubt": "has_doubts"}
    noise_columns = {**errors, "% passes the gain test": "personalises", "% beyond the bound": "exceeds_bound"}
    calibration_columns = {**errors, "width": "value_width", "width by rollouts": "rollout_width"}
    return f"""# Value study

Written by `{studies.format_command()}`.
All intervals are 95% intervals, and gamma is {GAMMA}. With 50 replications, a coverage near 95% has a standard error of
3 points, a bias one of 0.14 SD, and an SD one of 10%.

## A lasting trait, with actions or dropout that follow the reward

The estimand is always 1 less always 0, on {TRAIT_PERSON_COUNT} people. Neither the trait nor the propensity is in the table.

{format_summary(results["trait"], ["cell", "method"], **trait_columns)}

## Placebo actions on real panels

The action is replaced by a 1:1 random draw for each person or each row, in the first {PLACEBO_HORIZON} steps. The propensity is
not given. A constant "gains" if the interval of always 1 less always 0 excludes 0 on either side. The learned policy is
`method="unaware"`, and it gains or loses if its interval against always 0 is above or below 0. The standard errors and SDs
are of the constants' contrast. The regression is of each step's reward on all actions so far and on the states,
covariates and z at entry, among the people who have that reward.

{format_placebo_table(results["placebo"])}

## Rewards that are pure noise

The estimand is the gain of a learned policy (`method="unaware"`) over always 0, which is 0. The gain test is the one
that decides whether `fit_policy` personalises. The bound is the share of people on whom the two policies disagree.

{format_summary(results["noise"].astype({"exceeds_bound": float}), ["cell"], **noise_columns)}

## Learned policies on the cells of the calibration study

Each policy is learned with `tolerance=None` and valued on its own training table. The true value is that of 20,000 new
people. The last column is the mean width of the earlier default, rollouts less a correction for optimism (commit
57d126e, 50 replications on other seeds). The cell with a network was not run.

The intervals are wider than those of rollouts because the scores weight each observed reward's residual, which rollouts
replace by a model, and because they include the variance of learning. With 100 people a few tables give extreme weights.

{format_summary(results["calibration"], **calibration_columns)}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(
        __doc__,
        50,
        placebos={"type": int, "default": 40, "help": "replications of each placebo cell"},
        learned={"type": int, "default": 50, "help": "replications of each cell of the calibration study"},
    )
    counts = {"placebo": arguments.placebos, "calibration": arguments.learned}
    results = {}
    for part, (_, cells) in PARTS.items():
        tasks = [(part, cell, index) for index in range(counts.get(part, arguments.replications)) for cell in cells]
        results[part] = studies.run_study(f"values_{part}", run_replication, tasks, arguments)
    studies.write_page("values", format_page(results))
