"""Replication of PyCFRL's published experiments."""

from pathlib import Path
from typing import Any

import pandas as pd

from cfstat.core.errors import DataError
from cfstat.experiments.published import CELLS, get_published_results
from cfstat.experiments.study import SimulationStudy, StudyCell
from cfstat.io.file_types import HTML_FILE, TABLE_FILE
from cfstat.io.writers import StrPath, check_writable, write_atomically, write_table
from cfstat.learners.settings import LM, NN, resolve_model_settings
from cfstat.policies.learning import METHODS
from cfstat.simulation import linear_design
lazy from cfstat.report.replication import render_replication_page


def replicate(
    output: StrPath,
    *,
    model: str | LM | NN = "lm",
    replications: int = 50,
    minutes: float | None = None,
    evaluated: int = 10_000,
    n_jobs: int = 1,
    checkpoint: StrPath | None = None,
    scheduler: Any = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Run PyCFRL's two published experiments, and write an HTML page that compares the results with the published ones.

    Parameters
    ----------
    output : path
        The path of the HTML page. The table is written to the same path with the suffix ``.csv``.
    model, replications, minutes, evaluated, n_jobs, checkpoint, scheduler, seed
        As for `simulation_study`.

    Returns
    -------
    DataFrame
        The table: for each delta, size, metric and method, the number of replications, their mean, its standard error,
        their 2.5% and 97.5% quantiles, and the published mean.

    Examples
    --------
    >>> table = replicate("replication.html", n_jobs=-1)  # doctest: +SKIP
    """
    check_writable(output, HTML_FILE)
    if Path(output).suffix.lower() == ".csv":
        raise DataError(f"output={str(output)!r} is the path of the results table; expected the suffix .html.")
    table_path = Path(output).expanduser().with_suffix(".csv")
    _check_table_path(table_path)
    study = SimulationStudy(
        {"linear": linear_design},
        dict(zip(METHODS, METHODS)),
        resolve_model_settings(model),
        evaluated=evaluated,
        seed=seed,
    )
    cells = [StudyCell("linear", people, delta) for delta, people in CELLS]
    table = _summarize_replications(
        study.run_cells(cells, replications, minutes, n_jobs=n_jobs, checkpoint=checkpoint, scheduler=scheduler)
    )
    write_table(table, table_path)
    model_expression = {LM(): '"lm"', NN(): '"nn"'}.get(study.model, f"cfstat.{study.model!r}")
    page = render_replication_page(
        table, model=model_expression, asked=replications, minutes=minutes, evaluated=evaluated, seed=seed
    )
    write_atomically(output, page.encode())
    return table


def _check_table_path(path: Path) -> None:
    """Raise DataError unless `path` is writable and is absent, empty or an earlier replication's table.

    The path is derived rather than chosen by the user, so no other file may be overwritten.
    """
    check_writable(path, TABLE_FILE)
    if path.is_file():
        with path.open("rb") as file:
            is_replication_table = file.readline(1000).startswith(b"delta,people,metric,method,")
        if not is_replication_table and path.stat().st_size:
            raise DataError(f"The results table would replace {str(path)!r}, another table. Choose another name.")


def _summarize_replications(results: pd.DataFrame) -> pd.DataFrame:
    """Return the count, mean, standard error and quantiles of `results` per setting, with the published mean."""
    long_results = results.melt(["delta", "people", "method"], ["cf_metric", "value"], "metric", "estimate")
    table = long_results.groupby(["delta", "people", "metric", "method"], sort=False)["estimate"].agg(
        replications="size",
        mean="mean",
        std_error="sem",
        quantile_low=lambda estimates: estimates.quantile(0.025),
        quantile_high=lambda estimates: estimates.quantile(0.975),
    )
    return table.reset_index().merge(get_published_results(), how="left")
