"""A rerun, on new seeds, of the three value intervals with coverage below 90% in memory.py.

python reports/memory_again.py [--replications 100] [--jobs 2] writes memory_again.md beside this file.
"""

from typing import Any

import studies
from memory import evaluate_values
from studies import VALUE_COLUMNS, format_summary

import cfstat

CELLS = (("measurement_error", 3000, "fair"), ("delay", 500, "always 0"), ("combined", 500, "always 1"))


def run_replication(task: tuple[str, int, str, int]) -> list[dict[str, Any]]:
    name, person_count, label, seed = task
    design = getattr(cfstat, f"{name}_design")()
    panel = cfstat.Panel(cfstat.simulate(design, person_count, seed=seed), state=design.states)
    policies = {"fair": cfstat.fit_policy(panel, tolerance=None, seed=seed)} if label == "fair" else {}
    value_results = evaluate_values(design, panel, seed, policies, only_label=label)[label]
    return [{"cell": f"{name.replace('_', ' ')}, N = {person_count:,}", "policy": label} | value_results]


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 100)
    tasks = [(*cell, 61_000 + i) for i in range(arguments.replications) for cell in CELLS]
    table = format_summary(studies.run_study("memory_again", run_replication, tasks, arguments), **VALUE_COLUMNS)
    studies.write_page(
        "memory_again",
        f"""# Study of memory: three cells again

Written by `{studies.format_command()}`. Of the 30 value intervals in the [study of memory](memory.md), these were chosen
because they covered the truth in under 90% of 50 replications. Chance alone would put about one there. Here they are on other seeds.

{table}
""",
    )
