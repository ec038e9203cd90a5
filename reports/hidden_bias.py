"""Study of hidden bias: recovery of a known bias, and value estimates when missingness depends on the history.

python reports/hidden_bias.py [--replications 10] [--first-seed 170000] [--jobs 2] writes hidden_bias.md beside this file.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import studies
from scipy.special import expit

import cfstat
from cfstat.diagnostics.hidden_bias import bias_at, build_hidden_bias_table
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.optimization.search import get_value_evaluator
from cfstat.policies.adapters import ConstantActor

GAMMA = 0.9
STEP_COUNT = 5
ROW_COUNT = 10_000
TRUTH_PERSON_COUNT = 200_000
STRENGTHS = (0.6, 0.9, 1.3)
REPLICATION_FACTOR = 3  # extra replications for the doubly robust estimator, which has high variance
GAINS = ("gain over logged", "gain over best constant")


@dataclass(frozen=True)
class HiddenBiasDesign:
    """A design whose N(0, 1) confounder, times `strength`, enters the logit of the `threat` event and the outcome."""

    threat: str = "confounding"
    acts_on: str = "reward"
    steps: int = STEP_COUNT
    is_persistent: bool = False
    # whether the confounder's sign depends on the rule's action, or for missingness on the logged one
    has_sign_flip: bool = False
    strength: float = 0.0
    missingness: str = ""  # the missingness mechanism that depends only on the observed history
    noise_carryover: float = 0.0  # coefficient of the reward noise in the next state
    has_terminal_events: bool = False  # whether a terminal event can follow a step

    def simulate(self, person_count: int, seed: int, policy: Any = None, start_step: int = 0) -> dict[str, np.ndarray]:
        """Return arrays of shape (steps + 1, person_count). From `start_step` on, `policy` replaces the logged
        behaviour.
        """
        rng = np.random.default_rng(seed)
        steps = []
        alive = np.ones(person_count, dtype=bool)
        z = rng.integers(2, size=person_count)
        x = 0.5 * z - 0.25 + rng.normal(size=person_count)
        u = rng.normal(size=person_count)
        for t in range(self.steps + 1):
            u = u if self.is_persistent else rng.normal(size=person_count)
            confounder_effect = self.strength * u
            draws = rng.random((3, person_count))
            noise = rng.normal(size=(2, person_count))
            direction = np.where(treat_if_positive(x) | (not self.has_sign_flip), 1, -1)
            a = draws[0] < expit(0.5 * x + direction * confounder_effect * (self.threat == "confounding"))
            a = a if policy is None or t < start_step else policy(x)
            direction = 2 * a - 1 if self.has_sign_flip and self.threat != "confounding" else direction
            reward = alive * (1 + 0.5 * x + 0.8 * a * x + noise[0] + confounder_effect * (self.acts_on == "reward"))
            is_observed = draws[1] < expit(1.5 + 0.4 * x + direction * confounder_effect)
            done = self.has_terminal_events & (draws[2] < expit(-1.8 - 0.3 * x))
            step_values = {"z": z, "state": x, "action": a, "reward": reward, "done": done}
            steps.append(step_values | {"u": u, "way": direction, "seen": is_observed, "alive": alive})
            x = 0.5 * x + 0.3 * a + 0.2 * z - 0.25 + 0.7 * noise[1] + self.noise_carryover * noise[0]
            x = x + confounder_effect * (self.acts_on == "state")
            alive = alive & ~done
        return {name: np.array([step[name] for step in steps]) for name in steps[0]}

    @cache  # noqa: B019 (there are few instances)
    def compute_value(self, policy: Any) -> float:
        return float(
            GAMMA ** np.arange(self.steps) @ self.simulate(TRUTH_PERSON_COUNT, 1, policy)["reward"][:-1].mean(axis=1)
        )

    def simulate_panel(self, seed: int, rows: int = ROW_COUNT) -> cfstat.Panel:
        trajectories = self.simulate(person_count := rows // self.steps, seed)
        x = trajectories["state"]
        a = 1.0 * trajectories["action"]
        reward = trajectories["reward"]
        uniform_draws = np.random.default_rng(seed + 10**6).random(x.shape)
        is_retained = np.ones(x.shape, dtype=bool)
        is_followed_up = trajectories["seen"] if self.threat == "dropout" else is_retained
        if self.threat == "blank rewards":
            reward = np.where(trajectories["seen"], reward, np.nan)
        if self.missingness == "blank rewards":
            reward = np.where(uniform_draws < expit(0.8 + 0.8 * x - 0.5 * a), reward, np.nan)
        elif self.missingness:
            dropout_logit = 0.6 * (reward - 1) if self.missingness == "after a poor reward" else 0.8 * x - 0.5 * a
            is_followed_up = uniform_draws < expit(1.8 + dropout_logit)
        is_retained = np.vstack([is_retained[:1], is_followed_up[:-1]]) & trajectories["alive"]
        if self.missingness != "missed visits":
            is_retained = np.logical_and.accumulate(is_retained)
        a[-1] = reward[-1] = np.nan
        t, person = np.indices((self.steps + 1, person_count))
        columns = {"id": person, "t": t, "z": trajectories["z"], "state": x, "action": a, "reward": reward}
        table = pd.DataFrame({name: values[is_retained] for name, values in columns.items()})
        if self.has_terminal_events:
            return cfstat.Panel(
                table.assign(done=(trajectories["done"] & (t < self.steps))[is_retained]), terminal="done"
            )
        return cfstat.Panel(table)

    def compute_true_strength(self, *policies: Any, person_count: int = TRUTH_PERSON_COUNT // 4) -> float:
        """Return the partial R^2 that, applied to both outcome and event at every step, gives the true mean bias
        factor.

        Each step's two partial R^2 are estimated by least squares on a large table with the confounder observed,
        where one of `policies` acts after that step. Steps and policies are weighted by the residual SD of their
        discounted outcome.
        """
        factors = []
        residual_sds = []
        for policy, t in product(policies, range(self.steps - (self.threat == "dropout"))):
            trajectories = self.simulate(person_count, 2, policy, t + 1)
            x, a, u, direction, is_observed = (
                1.0 * trajectories[name][t] for name in ("state", "action", "u", "way", "seen")
            )
            pre_action_covariates = [
                x,
                x**2,
                trajectories["z"][t],
                *trajectories["state"][:t],
                *trajectories["action"][:t],
            ]
            post_action_covariates = [*pre_action_covariates, a, a * x, a * np.sign(x), np.sign(x)]
            future_steps = np.arange(
                t + (self.threat == "dropout"), t + 1 if self.threat == "blank rewards" else self.steps
            )
            future_return = GAMMA**future_steps @ trajectories["reward"][future_steps]
            if self.threat == "confounding":
                r2_event = compute_partial_r2(a, u * direction, pre_action_covariates)[0]
                r2_outcome, residual_sd = compute_partial_r2(future_return, u, post_action_covariates)
            else:
                r2_event = compute_partial_r2(is_observed, u * direction, post_action_covariates)[0]
                is_retained = is_observed > 0
                r2_outcome, residual_sd = compute_partial_r2(
                    future_return[is_retained],
                    u[is_retained],
                    [column[is_retained] for column in post_action_covariates],
                )
            factors.append(np.sqrt(r2_outcome * r2_event / (1 - r2_event)))
            residual_sds.append(residual_sd)
        squared_factor = np.average(factors, weights=residual_sds) ** 2
        return float(np.sqrt(squared_factor**2 + 4 * squared_factor) - squared_factor) / 2


def compute_partial_r2(target: np.ndarray, confounder: np.ndarray, covariates: list[np.ndarray]) -> tuple[float, float]:
    """Return the partial R^2 of `target` with `confounder` given `covariates`, and the residual SD of `target`."""
    x = np.array([np.ones(len(target)), *covariates], dtype=float)
    y = np.array([target, confounder])
    residuals = y - np.linalg.solve(x @ x.T, x @ y.T).T @ x
    return float(np.corrcoef(residuals)[0, 1] ** 2), float(residuals[0].std())


def treat_if_positive(x: np.ndarray) -> np.ndarray:
    return x > 0


def never_treat(x: np.ndarray) -> np.ndarray:
    return np.zeros(len(x), dtype=bool)


class RuleActor:
    """`treat_if_positive` as an actor, which is much faster than a function of the history table."""

    def compute_probabilities(self, rows: Any) -> np.ndarray:
        return self.advance(None, None, rows.observations)[1]

    def advance(self, previous: Any, memory: Any, current: Any) -> tuple[None, np.ndarray]:
        treats = treat_if_positive(current.state[:, 0])
        return None, 1.0 * np.array([~treats, treats])


CONFOUNDED_SCENARIOS = {
    "one decision": {"steps": 1},
    "one decision, favouring the rule": {"steps": 1, "has_sign_flip": True},
    "on the reward": {},
    "on the reward, favouring the rule": {"has_sign_flip": True},
    "on the next state": {"acts_on": "state"},
    "lasting, on the reward": {"is_persistent": True},
    "lasting, on the next state": {"is_persistent": True, "acts_on": "state"},
    "dropout": {"threat": "dropout", "acts_on": "state"},
    "dropout, opposite ways by action": {"threat": "dropout", "acts_on": "state", "has_sign_flip": True},
    "blank rewards, opposite ways by action": {"threat": "blank rewards", "has_sign_flip": True},
}
MISSING_AT_RANDOM_DESIGNS = {
    "dropout": HiddenBiasDesign("", missingness="dropout"),
    "missed visits": HiddenBiasDesign("", missingness="missed visits"),
    "blank rewards": HiddenBiasDesign("", missingness="blank rewards"),
    "dropout and terminal events": HiddenBiasDesign("", missingness="dropout", has_terminal_events=True),
    "dropout after a poor reward, whose luck reaches the next state": HiddenBiasDesign(
        "", missingness="after a poor reward", noise_carryover=0.7
    ),
}


def estimate_values(
    panel: cfstat.Panel, design: HiddenBiasDesign, seed: int, methods: tuple[str, ...]
) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the behaviour policy, and each method's values for the rule, the behaviour policy and never treating."""
    schema = panel.schema
    context = AnalysisContext(panel, seed)
    logged = context.behaviour
    estimates = {}
    for method in methods:
        evaluator = get_value_evaluator(context, EvaluationConfig(method, GAMMA, design.steps, seed))
        actors = RuleActor(), logged.policy, ConstantActor(schema, 0)
        estimates[method] = np.array([evaluator.estimate_model_value(actor) for actor in actors])
    return logged.policy, estimates


def run_replication(task: tuple[str, str, float, int]) -> list[dict[str, Any]]:
    part, cell, strength, seed = task
    design = (
        MISSING_AT_RANDOM_DESIGNS[cell]
        if part == "recorded"
        else HiddenBiasDesign(**CONFOUNDED_SCENARIOS[cell], strength=strength)
    )
    panel = design.simulate_panel(seed)
    key = {"part": part, "cell": cell, "strength": strength}
    if part == "recorded":
        estimates = estimate_values(panel, design, seed, ("auto", "rollout", "fqe", "dr"))[1]
        return [key | {"method": method, "estimate": values[0]} for method, values in estimates.items()]
    logged, estimates = estimate_values(panel, design, seed, ("rollout",))
    gains = estimates["rollout"][0] - estimates["rollout"][1:]
    compared = pd.DataFrame({"comparison": GAINS, "policy": "rule", "estimate": gains, "conf_low": gains})
    table = build_hidden_bias_table(
        panel, {"rule": AuditedPolicy(RuleActor())}, logged, compared, 0, GAMMA, design.steps, seed
    )
    columns = ["comparison", "estimate", "unit_bias", "unit_bias_one_way"]
    return [key | row for row in table.loc[table["threat"] == design.threat, columns].to_dict("records")]


def summarise_bias_recovery(results: pd.DataFrame) -> pd.DataFrame:
    """Return the true bias and the bias from the sensitivity analysis, by scenario and strength."""
    rows = []
    for (cell, strength), runs in results.groupby(["cell", "strength"], sort=False):
        design = HiddenBiasDesign(**CONFOUNDED_SCENARIOS[cell], strength=strength)
        over_logged = design.has_sign_flip and design.threat == "confounding"
        comparison, comparator, compared = (
            (GAINS[0], None, [treat_if_positive])
            if over_logged
            else (GAINS[1], never_treat, [treat_if_positive, never_treat])
        )
        runs = runs[runs["comparison"] == comparison].assign(policy="", against="", threat="", conf_low=0.0)
        bias_table = bias_at(runs, r2 := design.compute_true_strength(*compared))
        true_bias = (
            bias_table["estimate"].mean() - design.compute_value(treat_if_positive) + design.compute_value(comparator)
        )
        worst_case_bias, one_way = bias_table[["bias", "bias_one_way"]].mean()
        rows.append(
            {
                "cause": cell,
                "gain over": comparison.removeprefix("gain over "),
                "% strength": r2,
                "true bias": true_bias,
            }
            | {"its SE": bias_table["estimate"].sem(), "`bias`": worst_case_bias, "`bias_one_way`": one_way}
            | {
                "recovered": f"{(worst_case_bias if design.has_sign_flip else one_way) / true_bias:.2f}",
                "`bias` over true": f"{worst_case_bias / true_bias:.2f}",
            }
        )
    return pd.DataFrame(rows).set_index("cause")


def summarise_value_errors(results: pd.DataFrame) -> pd.DataFrame:
    """Return the mean error of the rule's estimated value, with its standard error, by design and method."""
    truth = {
        cell: MISSING_AT_RANDOM_DESIGNS[cell].compute_value(treat_if_positive) for cell in results["cell"].unique()
    }
    errors = results.assign(error=results["estimate"] - results["cell"].map(truth)).groupby(
        ["cell", "method"], sort=False
    )
    formatted = errors["error"].agg(lambda values: f"{values.mean():+.3f} ({values.sem():.3f})").unstack(sort=False)
    return formatted.assign(true=pd.Series(truth)).rename_axis("blanks")


def format_page(results: pd.DataFrame, replications: int) -> str:
    return f"""# Study of hidden bias

Written by `{studies.format_command()}`. A table has {ROW_COUNT:,} decisions before any go missing, with one
decision a person or {STEP_COUNT}. The policy is a fixed rule, which treats where the state is positive, and the constant never treats.
[Hidden bias](../docs/hidden-bias.md) explains the analysis.

## A cause of known strength

A standard normal cause that is not recorded adds {", ".join(map(str, STRENGTHS[:-1]))} or {STRENGTHS[-1]} times itself to the reward or to the next state, and as much to the
logit of treatment, or of being seen. It is drawn anew at each step, unless it is lasting. Its strength comes from least squares on
a large table in which it is known, and is averaged over the steps and the two policies compared. The true bias is the mean gain by rollouts in {replications} tables,
less the true gain. `bias_at` is given the strength and the table without the cause.

"Recovered" is the analysis over the true bias. It uses `bias` where the cause favours the rule or acts in opposite ways, and
`bias_one_way` where it pushes everyone the same way. The aim is 0.75 to 1.25. `bias` is a worst case, so it may lie further above.

{studies.format_markdown(summarise_bias_recovery(results[results["part"] == "hidden"]))}

## Blanks that depend on the recorded past

Here is the mean error in the rule's value over {REPLICATION_FACTOR * replications} tables, with its standard error. The chance of being seen rises with the state and falls with
treatment, and in the last row it rises with the step's own reward. The models of rollouts and of fitted Q evaluation do not read
that reward, so there only the weights of the doubly robust estimator can be right. The true value is itself simulated, with a standard error of about 0.01.

{studies.format_markdown(summarise_value_errors(results[results["part"] == "recorded"]))}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 10, **{"first-seed": {"type": int, "default": 170_000}})
    cells = [("hidden", cell, strength) for cell in CONFOUNDED_SCENARIOS for strength in STRENGTHS]
    cells += [("recorded", cell, 0.0) for cell in MISSING_AT_RANDOM_DESIGNS] * REPLICATION_FACTOR
    tasks = [
        (*cell, arguments.first_seed + 100 * i + j)
        for i in range(arguments.replications)
        for j, cell in enumerate(cells)
    ]
    studies.write_page(
        "hidden_bias",
        format_page(studies.run_study("hidden_bias", run_replication, tasks, arguments), arguments.replications),
    )
