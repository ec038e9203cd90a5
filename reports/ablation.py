"""Ablation study of the tuning constants, each on a design in which it should affect the result.

python reports/ablation.py [--replications 12] [--jobs 2] writes ablation.md beside this file.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import optimal
import pandas as pd
import studies

import cfstat
from cfstat import tuning


def build_clipped_design(lower_bound: float = -0.5) -> cfstat.Environment:
    """Return the linear design with its state clipped at `lower_bound`."""
    linear = cfstat.linear_design()
    return replace(
        linear,
        initial=lambda z, u: np.maximum(linear.initial(z, u), lower_bound),
        transition=lambda s, a, z, u: np.maximum(linear.transition(s, a, z, u), lower_bound),
    )


def build_rarely_clipped_design() -> cfstat.Environment:
    return build_clipped_design(-2.7)


def build_heavy_tailed_design() -> cfstat.Environment:
    """Return a nonlinear design with heavy-tailed noise, whose scale is larger in a 15% minority group."""
    return replace(
        cfstat.root_design(),
        transition=lambda s, a, z, u: cfstat.root_design().transition(s, a, z, (0.5 + 0.5 * z) * np.sinh(1.3 * u)),
        level_shares=(0.85, 0.15),
    )


def build_rounded_spread_design() -> cfstat.Environment:
    """Return the heteroscedastic design with its states rounded to integers."""
    spread = cfstat.spread_design()
    return replace(
        spread,
        initial=lambda z, u: np.round(spread.initial(z, u)),
        transition=lambda s, a, z, u: np.round(spread.transition(s, a, z, u)),
    )


def build_chain_design() -> cfstat.Environment:
    """Return a design in which the action affects state 1, which affects state 2, then state 3, then the reward."""
    return cfstat.Environment(
        lambda z, u: u,
        lambda s, a, z, u: np.column_stack([a * (s[:, 0] + 0.5 * z), s[:, 0], s[:, 1]]) * 0.8 + 0.5 * u,
        lambda s, a, z, u: s[:, 2] + 0.5 * u,
        states=("first", "second", "third"),
    )


def build_zero_inflated_design() -> cfstat.Environment:
    """Return the linear design with its states soft-thresholded, so that small values are exactly 0."""
    linear = cfstat.linear_design()

    def soft_threshold(s: np.ndarray) -> np.ndarray:
        return np.sign(s) * np.maximum(np.abs(s) - 0.6, 0)

    return replace(linear, transition=lambda s, a, z, u: soft_threshold(linear.transition(s, a, z, u)))


def build_wide_design() -> cfstat.Environment:
    """Return a design with 12 states, of which only the first affects the reward."""
    return cfstat.Environment(
        lambda z, u: 0.5 * z[:, None] + u,
        lambda s, a, z, u: 0.5 * s + (0.5 * z - 0.3 * a)[:, None] + u,
        lambda s, a, z, u: a * s[:, 0] + u,
        states=[f"x{j}" for j in range(12)],
    )


def build_wide_nonlinear_design() -> cfstat.Environment:
    """Return the wide design with a group-specific nonlinear term and an interaction in the first state's
    transition.
    """

    def compute_next_state(s: np.ndarray, a: np.ndarray, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        next_state = build_wide_design().transition(s, a, z, u)
        next_state[:, 0] += 0.3 * z * np.abs(s[:, 5]) + 0.15 * s[:, 7] * s[:, 9]
        return next_state

    return replace(build_wide_design(), transition=compute_next_state)


def build_poor_overlap_design() -> cfstat.Environment:
    """Return a design in which treatment is harmful in high states, and is never logged there."""
    linear = cfstat.linear_design(0.5)
    return replace(
        linear,
        reward=lambda s, a, z, u: a * (s + 1 - 8 * np.maximum(s - 0.7, 0)) + u,
        behaviour=lambda s, z: 0.5 * (s < 0.7),
    )


DESIGNS: dict[str, Callable[[], cfstat.Environment]] = {
    **{name: getattr(cfstat, f"{name}_design") for name in ("linear", "root", "clinic", "spread", "bent", "discrete")},
    "wide_and_bent": build_wide_nonlinear_design,
    "clipped": build_clipped_design,
    "rarely_clipped": build_rarely_clipped_design,
    "spiked": build_zero_inflated_design,
    "wide": build_wide_design,
    "one_sided": build_poor_overlap_design,
    "window": optimal.build_window_design,
    "chain": build_chain_design,
    "outlying": build_heavy_tailed_design,
    "coarse_spread": build_rounded_spread_design,
}
# Each entry is (constant name, value that disables it, design name, person count, model).
ABLATIONS: list[tuple[str, Any, str, int, str]] = [
    ("FORMULA_T_THRESHOLD", 0.0, "clinic", 100, "lm"),
    ("STRUCTURE_T_THRESHOLD", 0.0, "clinic", 100, "lm"),
    ("MIN_RELATIVE_GAIN", 0.0, "linear", 3000, "lm"),
    ("ROWS_PER_COLUMN", 0.1, "clinic", 30, "lm"),
    ("SPLINE_DF", 2, "root", 500, "lm"),
    ("MAX_EXPANDED_VARIABLES", 99, "wide", 200, "lm"),
    ("SCREENING_VARIABLE_COUNT", 99, "wide_and_bent", 200, "lm"),
    ("SCREENING_LEVEL", 0.5, "wide_and_bent", 200, "lm"),
    ("SAMPLE_ROWS", 10**9, "linear", 12_000, "lm"),
    ("MAX_DISCRETE_VALUES", 2, "discrete", 300, "lm"),
    ("BOUNDARY_MASS_SHARE", 1.0, "rarely_clipped", 300, "lm"),
    ("POINT_MASS_SHARE", 1.0, "spiked", 300, "lm"),
    ("MAX_CUTPOINTS", 200, "clipped", 300, "lm"),
    ("RANK_NODES", 1, "discrete", 300, "lm"),
    ("PRIOR_PRECISION", 1e-6, "discrete", 30, "lm"),
    ("SCALE_PRIOR_PRECISION", 0.1, "coarse_spread", 50, "lm"),
    ("EXTRAPOLATION_MARGIN", 1e6, "outlying", 100, "lm"),
    ("MAX_NORMAL_SCORE", 8.0, "outlying", 100, "lm"),
    ("POOLED_ROWS", 0, "outlying", 100, "lm"),
    ("WEIGHT_AVERAGING_DIVISOR", 1e9, "root", 200, "nn"),
    ("Q_KNOTS", 0, "window", 500, "lm"),
    ("CURVE_RIDGE", 1, "root", 500, "lm"),
    ("MAX_STATE_COPIES", 1, "root", 500, "lm"),
    ("RETUNING_HORIZONS", (1,), "chain", 300, "lm"),
    ("MIN_SUPPORT_PROBABILITY", 1e-9, "one_sided", 300, "lm"),
]


def run_replication(task: tuple[str, str, int, str, int]) -> list[dict[str, Any]]:
    name, design_name, person_count, model, seed = task
    design = DESIGNS[design_name]()
    overrides = {constant_name: value for constant_name, value, *_ in ABLATIONS if constant_name == name}
    panel = cfstat.Panel(cfstat.simulate(design, person_count, seed=seed), state=design.states)
    with patch.dict(vars(tuning), overrides):
        start = time.process_time()
        policy = cfstat.fit_policy(panel, model=model, seed=seed, tolerance=None)
        metrics = {"seconds": time.process_time() - start}
        metrics["cf"] = cfstat.cf_metric(policy, design, people=3000, seed=1).estimate
        metrics["value"] = cfstat.policy_value(policy, design, people=3000, seed=1).estimate
    return [{"name": name, "cell": f"{design_name}, N = {person_count:,}, {model}", "seed": seed} | metrics]


def format_page(results: pd.DataFrame) -> str:
    results = results.set_index(["name", "cell", "seed"]).sort_index()
    rows = []
    for name, value, design_name, person_count, model in ABLATIONS:
        cell = f"{design_name}, N = {person_count:,}, {model}"
        baseline = results.xs(("", cell))
        ablated = results.xs((name, cell))
        difference = ablated - baseline
        row = {"number": f"`{name}`", "is": getattr(tuning, name), "tried": f"{value}", "design": cell}
        row |= {
            title: f"{difference[key].mean():+.3f} ({difference[key].sem():.3f})"
            for title, key in (("CF metric", "cf"), ("value", "value"))
        }
        rows.append(row | {"is": f"{row['is']}", "time": f"{(ablated['seconds'] / baseline['seconds']).median():.1f}"})
    return f"""# Study of the tuning numbers

Written by `{studies.format_command()}`. [tuning.py](../cfstat/tuning.py) says what each number means. Each row takes one
away, or sets it to a plain value, and gives the change in the fair policy's true CF metric and value, with its standard
error over {results.index.get_level_values("seed").nunique()} paired replications. The time of `fit_policy` is a multiple of that with the number.

{studies.format_markdown(pd.DataFrame(rows).set_index("number"))}
"""


if __name__ == "__main__":
    arguments = studies.parse_arguments(__doc__, 12)
    cells = dict.fromkeys((ablated, *cell) for name, _, *cell in ABLATIONS for ablated in ("", name))
    tasks = [(*cell, 90_000 + i) for i in range(arguments.replications) for cell in cells]
    studies.write_page("ablation", format_page(studies.run_study("ablation", run_replication, tasks, arguments)))
