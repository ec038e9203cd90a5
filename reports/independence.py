"""The study of the check "z predictable": how often it fails on correct models, and on noise that differs by group.

python reports/independence.py [--replications 50] [--jobs 2] writes independence.md beside this file.
"""

import time
from functools import cache
from typing import Any

import pandas as pd
import studies
from noise_designs import HARMFUL, HARMLESS

import cfstat
from cfstat.transitions.checks.independence import check_independence

PERSON_COUNT = 3000
CORRECT = {"linear": cfstat.linear_design(), "clinic": cfstat.clinic_design(), "trait": cfstat.trait_design()}
DESIGNS = CORRECT | HARMLESS | HARMFUL


def simulate_panel(name: str, seed: int) -> cfstat.Panel:
    return cfstat.Panel(cfstat.simulate(DESIGNS[name], PERSON_COUNT, seed=seed), state=DESIGNS[name].states)


@cache
def select_formulas(name: str) -> list[str] | str:
    if name in CORRECT:
        return cfstat.fit_transitions("auto", simulate_panel(name, 0)).formulas
    return "~ (x + y) * action * z"


def run_replication(task: tuple[str, int]) -> list[dict[str, Any]]:
    name, seed = task
    panel = simulate_panel(name, seed)
    fit = cfstat.fit_transitions(select_formulas(name), panel, noise="auto" if name == "clinic" else "additive")
    scores = fit.compute_residuals(panel, seed)
    start = time.process_time()
    check = check_independence(scores, [*scores.initial, *scores.state])
    row = {"design": name, "size": check.size, "seconds": time.process_time() - start}
    return [row | {"fails": float(check.status == "fail"), "warns": float(check.status == "warn")}]


def format_page(results: pd.DataFrame) -> str:
    def summarise_designs(designs: dict[str, cfstat.Environment]) -> str:
        columns = {"size": "size", "% fails": "fails", "% warns": "warns", "CPU seconds": "seconds"}
        return studies.format_summary(results[results["design"].isin(designs)], ["design"], **columns)

    return f"""# Study of the test of independence

Written by `{studies.format_command()}`. Each table has {PERSON_COUNT:,} people. The size is the largest difference between
the groups' noise that the check "z predictable" estimates, in SDs.

## Correct models

The formulas are those that `"auto"` chose on one other table of the design.

{summarise_designs(CORRECT)}

## Dependence that the groups share

These [designs](noise_designs.py) and the next are fitted by a linear model with additive noise. The logged action
depends on z. Here the groups' noise has the same distribution given the history, so the check should pass. The last
design is a borderline case: the model omits a large effect of the state, whose phase moves with any error in the
estimated effect of z.

{summarise_designs(HARMLESS)}

## Noise that differs by group

{summarise_designs(HARMFUL)}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 50)
    counts = {name: arguments.replications // (1 if name in CORRECT else 5) for name in DESIGNS}
    tasks = [(name, 70_000 + index) for name, count in counts.items() for index in range(count)]
    studies.write_page(
        "independence", format_page(studies.run_study("independence", run_replication, tasks, arguments))
    )
