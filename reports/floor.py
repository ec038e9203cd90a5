"""Study of the floor: the audit results for a rule that does not read z, when z has no effect.

python reports/floor.py [--replications 40] [--jobs 2] writes floor.md beside this file.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import studies
from real_tables import TABLES
from studies import format_summary

import cfstat
from cfstat import Panel
from cfstat.diagnostics.verdicts import decide_verdict

DRAWS = 40
SHUFFLED_TABLES = ("wage", "PSID7682", "pbcseq")
DESIGNS = ("linear", "root", "clinic")
PERSISTENT_DESIGN = cfstat.Environment(
    lambda z, u: u, lambda s, a, z, u: 0.97 * s + 0.1 * (a - 0.5) + 0.25 * u, lambda s, a, z, u: u, horizon=20
)
load_table = cache(lambda name: TABLES[name]())


@dataclass(frozen=True)
class MedianThresholdRule:
    """A policy that takes the second of `actions` if the first state exceeds `cut`."""

    cut: float
    actions: tuple[Any, ...]

    def act(self, xt: np.ndarray, **unused: Any) -> np.ndarray:
        return np.take(self.actions, 1 * (xt[:, 0] > self.cut))


def shuffle_levels(panel: Panel, seed: int) -> Panel:
    """Return `panel` with z randomly permuted between people."""
    table = panel.table
    roles = panel.roles
    level = table.groupby(roles.id)[roles.z[0]].first()
    level[:] = np.random.default_rng(seed).permutation(level.to_numpy())
    table[roles.z[0]] = table[roles.id].map(level)
    names = ("id", "t", "z", "state", "action", "reward", "covariates")
    return Panel(table, **{name: getattr(roles, name) for name in names})


def is_unfair(fairness: cfstat.Fairness, person_count: int) -> bool:
    """Return True if the verdict is "unfair". No failed check blocks that verdict, so the checks are not run."""
    return decide_verdict(fairness, 0.05, [], False, person_count, []).verdict == "unfair"


def evaluate_power(name: str, person_count: int, seed: int) -> list[dict[str, Any]]:
    """Return the verdict and interval coverage of three policies on the design `name`, in which z has an effect."""
    design = getattr(cfstat, f"{name}_design")()
    panel = Panel(cfstat.simulate(design, person_count, seed=seed), state=design.states)
    policies = {
        method: cfstat.fit_policy(panel, method=method, tolerance=None) for method in ("fair", "full", "unaware")
    }
    audit = cfstat.audit(panel, policies=policies, draws=DRAWS, seed=seed)
    worlds = design.simulate_worlds(None, 2000, None, seed + 10**6)[1]
    return [
        {"cell": f"{name}, N = {person_count}", "policy": method, "unfair": float(is_unfair(fairness, person_count))}
        | studies.compare_with_truth("cf", fairness, studies.compute_true_cf_metric(policies[method], design, worlds))
        for method, fairness in audit.fairness.items()
    ]


def run_replication(task: tuple[str, int, int]) -> list[dict[str, Any]]:
    name, person_count, seed = task
    if name in DESIGNS:
        return evaluate_power(name, person_count, seed)
    panel = (
        Panel(cfstat.simulate(PERSISTENT_DESIGN, person_count, seed=seed))
        if person_count
        else shuffle_levels(load_table(name), seed)
    )
    rule = MedianThresholdRule(float(np.nanmedian(panel.rows.observations.state[:, 0])), panel.schema.actions)
    fairness = cfstat.cf_metric(rule, panel, draws=DRAWS, seed=seed)
    statistics = {"estimate": fairness.estimate, "floor": fairness.floor, "excludes": fairness.conf_low > 0}
    statistics["unfair"] = is_unfair(fairness, panel.rows.people)
    return [{"table": f"{name}, N = {panel.rows.people:,}"} | {key: float(value) for key, value in statistics.items()}]


def format_page(results: pd.DataFrame) -> str:
    columns = {"estimate": "estimate", "floor": "floor", "% excludes 0": "excludes", "% called unfair": "unfair"}
    return f"""# Study of the floor

Written by `{studies.format_command()}`. The rule acts where the first state is above its median. In the
[real tables](real_tables.py) z is shuffled among the people, and in the simulation it has no effect on a state with an
autocorrelation of 0.97. So the true CF metric is 0. Intervals have {DRAWS} resamples.

{format_summary(pd.concat([results, results.assign(table="all")]), ["table"], **columns)}

## Where z does have an effect

The policies are learned without a bound, in half as many replications. The truth is that of 2,000 new people.

{format_summary(results, **studies.CF_COLUMNS, **{"% called unfair": "unfair"})}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 40)
    cells = [*((name, 0) for name in SHUFFLED_TABLES), ("persistent", 100), ("persistent", 500)]
    tasks = [(*cell, 40_000 + i) for i in range(arguments.replications) for cell in cells]
    tasks += [(name, 500, 40_000 + i) for i in range(arguments.replications // 2) for name in DESIGNS]
    studies.write_page("floor", format_page(studies.run_study("floor", run_replication, tasks, arguments)))
