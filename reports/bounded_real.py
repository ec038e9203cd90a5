"""Study of the bounded policy on real tables, with the original reward and with a state-dependent synthetic one.

python reports/bounded_real.py [--jobs 2] writes bounded_real.md beside this file.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import studies
from real_tables import TABLES

import cfstat
from cfstat.auditing import Audit

EFFECT = 0.5  # change in the action's effect per SD of the state, in noise SDs
GAMMA = 0.9


def audit_with_new_seed(panel: cfstat.Panel, policy: cfstat.Policy) -> Audit:
    return cfstat.audit(panel, policies={"fair": policy}, seed=1)


def evaluate_original_reward(panel: cfstat.Panel) -> dict[str, Any]:
    policy = cfstat.fit_policy(panel)
    audit = audit_with_new_seed(panel, policy)
    gains = audit.comparisons.set_index("comparison")
    row = {"people": f"{panel.rows.people:,}", "verdict": audit.verdicts["fair"], "policy": describe_policy(policy)}
    for name in ("gain over best constant", "gain over logged"):
        row[name] = "{estimate:.3g} ({conf_low:.3g} to {conf_high:.3g})".format(**gains.loc[name])
    return row | {"why": " ".join(policy.certificate.notes)}


def describe_policy(policy: cfstat.Policy) -> str:
    return f"always {policy.schema.actions[policy.action_shares.argmax()]}" if policy.is_constant else "personalised"


def evaluate_synthetic_reward(panel: cfstat.Panel) -> dict[str, Any]:
    """Evaluate the policy when the second most frequent action's effect is linear in the first state's within-group
    rank.
    """
    table = panel.table
    schema = panel.schema
    rng = np.random.default_rng(0)
    state = table[schema.state_names[0]]
    action = table[schema.action].value_counts().index[1]
    rank = state.groupby([table[name] for name in schema.z], observed=True).rank(pct=True)
    effect = EFFECT * ((rank - rank.mean()) / rank.std()).fillna(0)
    reward = (table[schema.action] == action).fillna(False) * effect + rng.normal(size=len(table))
    table[schema.reward] = reward.where(table[schema.action].notna()).astype(float)
    roles = {name: getattr(schema, name) for name in ("id", "t", "action", "reward", "cluster")}
    columns = {
        "z": list(schema.z),
        "state": list(schema.state_names),
        "covariates": [covariate.name for covariate in schema.covariates],
    }
    allowed = {schema.actions[code]: text for code, text in schema.rules}
    panel = cfstat.Panel(table, **roles, **columns, allowed=allowed or None)
    policy = cfstat.fit_policy(panel)
    discounted_effect = effect * GAMMA ** panel.rows.step[panel.position] * table[schema.action].notna()
    constant_gain = max(discounted_effect.sum(), 0)

    def compute_gain_share(candidate: cfstat.Policy) -> float:
        return float(
            (discounted_effect[candidate.predict(panel) == action].sum() - constant_gain)
            / (discounted_effect.clip(lower=0).sum() - constant_gain)
        )

    audit = audit_with_new_seed(panel, policy)
    unbounded = replace(policy, rule=policy.q_function)
    row = {"people": f"{panel.rows.people:,}", "verdict": audit.verdicts["fair"], "policy": describe_policy(policy)}
    row |= {
        "CF metric, at most": audit.fairness["fair"].conf_high,
        "kept": compute_gain_share(policy),
        "unbounded": compute_gain_share(unbounded),
    }
    return row | {"why": " ".join(policy.certificate.notes)}


PARTS: dict[str, Callable[[cfstat.Panel], dict[str, Any]]] = {
    "as it is": evaluate_original_reward,
    "planted": evaluate_synthetic_reward,
}


def run_task(task: tuple[str, str]) -> list[dict[str, Any]]:
    return [{"part": task[0], "table": task[1]} | PARTS[task[0]](TABLES[task[1]]())]


def format_page(results: pd.DataFrame) -> str:
    sections = {}
    for part, table in results.groupby("part"):
        table = table.dropna(axis=1, how="all").drop(columns="part").set_index("table")
        reasons = "\n".join(f"- **{name}.** {reason}" for name, reason in table.pop("why").items())
        sections[part] = f"{studies.format_markdown(table)}\n\n{reasons}"
    return f"""# The bounded policy on real tables

Written by `python reports/bounded_real.py`. Each table of [real_tables.py](real_tables.py) gets `fit_policy(panel)`, and
then an audit with another seed. Nothing here is a finding about wages, schools or medicine.

## As they are

Gains are in the table's own reward, with 95% intervals.

{sections["as it is"]}

## With a planted reward

The states and actions are the real ones. The reward is standard normal noise, and under the second commonest action also
{EFFECT} times the standardised rank of the first state within the person's group. "kept" is the share of the greatest
possible gain over the best constant that the policy earns along the logged histories, and "unbounded" is that of the
published method.

{sections["planted"]}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 1)
    tasks = [(part, name) for part in PARTS for name in TABLES]
    studies.write_page("bounded_real", format_page(studies.run_study("bounded_real", run_task, tasks, arguments)))
