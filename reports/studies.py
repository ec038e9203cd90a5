"""Shared code of the studies: argument parsing, task execution, Markdown tables and ground-truth metrics."""

import argparse
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cfstat
from cfstat.data import decode_trajectories
from cfstat.data.trajectories import Trajectories
from cfstat.estimation.fairness.world_tables import compute_world_probabilities
from cfstat.experiments import run_tasks
from cfstat.policies.adapters import as_actor
from cfstat.transitions.metric import compute_pair_distances

REPORTS_DIRECTORY = Path(__file__).parent
TRUTH_PERSON_COUNT = 4000


def parse_arguments(description: str | None, replications: int, **extra_options: dict[str, Any]) -> argparse.Namespace:
    """Parse the common command-line options; `extra_options` maps further option names to argparse settings."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--replications", type=int, default=replications)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, default=REPORTS_DIRECTORY.parent / "build")
    for name, settings in extra_options.items():
        parser.add_argument(f"--{name}", **settings)
    return parser.parse_args()


def run_study(
    name: str, run_task: Callable[[Any], list[dict[str, Any]]], tasks: Sequence[Any], arguments: argparse.Namespace
) -> pd.DataFrame:
    """Run `run_task` on each of `tasks` and return all result rows.

    The run resumes from the checkpoint build/`name`, which must be deleted after a change to the package.
    """
    # A script's cached functions cannot be pickled for the workers, so import the script as a module.
    run_task = getattr(import_module(Path(sys.argv[0]).stem), run_task.__name__)

    def run_without_warnings(task: Any) -> list[dict[str, Any]]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cfstat.CfstatWarning)  # some models are misspecified on purpose
            return run_task(task)

    task_results = run_tasks(
        run_without_warnings,
        tasks,
        n_jobs=arguments.jobs,
        checkpoint=arguments.checkpoint / name,
        settings={},
        label=name,
    )
    return pd.DataFrame([row for rows in task_results for row in rows])


def compute_true_cf_metric(policy: Any, design: cfstat.Environment, worlds: list[Trajectories]) -> float:
    """Return the true CF metric of `policy` in `worlds` along the logged actions, the estimand of the metric on
    data.
    """
    return float(
        compute_pair_distances(compute_world_probabilities(as_actor(policy, design.schema, 0), worlds))[
            :, worlds[0].is_complete
        ]
        .mean(1)
        .max()
    )


def compute_true_value(policy: Any, design: cfstat.Environment, seed: int) -> float:
    """Return the value of `policy` in `design`, simulated with 20,000 new people."""
    return cfstat.policy_value(policy, design, people=20_000, seed=seed + 10**6).estimate


def compute_state_rmse(fit: cfstat.TransitionFit, factual: Trajectories, worlds: list[Trajectories]) -> float:
    """Return the RMSE of the counterfactual states of `fit` against `worlds`, in standard deviations."""
    table = decode_trajectories(factual, fit.schema)
    names = list(fit.schema.state_names)
    truth = np.stack([world.observations.state for world in worlds], axis=1)
    errors = (
        fit.counterfactuals(table)[names].to_numpy(float).reshape(truth.shape) - truth
    ) / factual.observations.state.std(0)
    return float(np.sqrt((errors**2).mean() * len(worlds) / (len(worlds) - 1)))


def compare_with_truth(prefix: str, estimate: cfstat.Estimate, truth: float) -> dict[str, float]:
    """Return the fields of `estimate` with its bias, width and coverage of `truth`, under keys that start with
    `prefix`.
    """
    statistics = estimate.numbers() | {
        "true": truth,
        "covers": estimate.conf_low - 1e-9 <= truth <= estimate.conf_high + 1e-9,
    }
    statistics |= {"bias": estimate.estimate - truth, "width": estimate.conf_high - estimate.conf_low}
    return {f"{prefix}_{name}": float(statistic) for name, statistic in statistics.items()}


CF_COLUMNS = {"true": "cf_true", "estimate": "cf_estimate", "conf_high": "cf_conf_high", "% covered": "cf_covers"}
VALUE_COLUMNS = {"true": "value_true", "bias": "value_bias", "width": "value_width", "% covered": "value_covers"}


def format_summary(results: pd.DataFrame, by: Sequence[str] = ("cell", "policy"), **columns: Any) -> str:
    """Format `results`, grouped by `by`, as a Markdown table of the rows where the first of `columns` is not
    missing.

    Each of `columns` is a column name to average, or a (column, aggregation) pair.
    """
    columns = {
        name: (aggregation, "mean") if isinstance(aggregation, str) else aggregation
        for name, aggregation in columns.items()
    }
    first_column = next(iter(columns.values()))[0]
    grouped = results.dropna(subset=first_column).groupby(list(by), sort=False)
    return format_markdown(grouped.agg(replications=(first_column, "size"), **columns))


def format_markdown(table: pd.DataFrame) -> str:
    """Format `table` as Markdown. A column whose name starts with "%" is formatted as a percentage."""

    def format_cell(name: str, value: Any) -> str:
        if pd.isna(value):
            return ""
        return f"{value:.1%}" if name.startswith("%") else f"{value:.3f}" if isinstance(value, float) else str(value)

    table = table.reset_index()
    lines = [[name.removeprefix("% ") for name in table.columns], ["---"] * table.shape[1]]
    lines += [[format_cell(name, value) for name, value in row.items()] for row in table.to_dict("records")]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_command() -> str:
    """Return the command line of this run without --jobs, which does not affect the results."""
    arguments = sys.argv[1:]
    if "--jobs" in arguments:
        del arguments[arguments.index("--jobs") : arguments.index("--jobs") + 2]
    return shlex.join(["python", f"reports/{Path(sys.argv[0]).name}", *arguments])


def write_page(name: str, page: str) -> None:
    (REPORTS_DIRECTORY / f"{name}.md").write_text(page, encoding="utf-8")
