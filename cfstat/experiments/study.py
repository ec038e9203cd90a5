"""Simulation studies over a grid of designs, sample sizes and effect strengths."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError, require_choice, require_count, require_proportion
from cfstat.core.random import create_rng
from cfstat.data import Panel
from cfstat.experiments.runner import run_tasks
from cfstat.io.writers import StrPath
from cfstat.learners.settings import ModelSettings, resolve_model_settings
from cfstat.metrics import cf_metric, policy_value
from cfstat.optimization import fit_policy
from cfstat.policies.learning import METHODS
from cfstat.simulation import Environment, simulate

DesignFactory = Environment | Callable[[float], Environment]
Method = str | Callable[[Panel, int], Any]


class StudyCell(NamedTuple):
    """One combination of design name, sample size and delta in the study grid."""

    design: str
    people: int
    delta: float  # NaN if the design is an Environment, which takes no delta


def simulation_study(
    designs: DesignFactory | Sequence[DesignFactory] | Mapping[str, DesignFactory],
    *,
    people: int | Iterable[int] = 500,
    delta: float | Iterable[float] = 1.0,
    methods: Method | Sequence[Method] | Mapping[str, Method] = METHODS,
    replications: int = 50,
    model: Any = "lm",
    tolerance: float | None = 0.05,
    horizon: int | None = None,
    evaluated: int = 10_000,
    gamma: float = 0.9,
    minutes: float | None = None,
    seed: int = 0,
    n_jobs: int = 1,
    checkpoint: StrPath | None = None,
    scheduler: Any = None,
) -> pd.DataFrame:
    """Repeatedly simulate data, fit policies to them, and evaluate each policy in the true environment.

    A row depends on the seed and on its own design, size, delta and replication, not on the rest of the study or the
    number of workers. The methods of one replication share their data and their evaluation sample.

    Parameters
    ----------
    designs : callable or Environment, or a list or dict of them
        A callable, such as `linear_design`, makes an Environment from delta. A dict gives the names.
    people, delta : number or list of numbers
        The training sample's size, and the strength of z's effect. Every combination is run.
    methods : str or callable, or a list or dict of them
        A method of `fit_policy`, or a function ``(panel, seed)`` that returns any policy that `cf_metric` takes.
    replications : int
    model : {"lm", "nn"}, LM, NN or a scikit-learn regressor
        For the methods given by name.
    tolerance : float or None
        For the method "fair", as for `fit_policy`.
    horizon : int, optional
        The number of decisions per person; by default the environment's.
    evaluated : int
        The number of people on whom each policy is evaluated.
    gamma : float
    minutes : float, optional
        A time limit for starting tasks. Every combination gets the same number of replications, at least one.
    seed : int
    n_jobs : int
        The number of local workers, or -1 for one per core.
    checkpoint : path, optional
        A directory that stores completed replications, and from which the same call resumes.
    scheduler : str or dask.distributed.Client, optional
        A Dask scheduler's address, or a client, whose workers are used.

    Returns
    -------
    DataFrame
        With the columns design, people, delta, replication, method, cf_metric and value.

    Examples
    --------
    >>> import cfstat
    >>> study = cfstat.simulation_study(cfstat.linear_design, people=200, replications=2, evaluated=1000)
    >>> (study.groupby("method")["cf_metric"].mean() < 0.1).to_dict()
    {'fair': True, 'full': False, 'random': True, 'unaware': False}
    """
    designs_by_name = _index_by_name("designs", designs)
    sample_sizes = _parse_unique_numbers("people", people)
    deltas = _parse_unique_numbers("delta", delta)
    for sample_size in sample_sizes:
        require_count("people", sample_size)
    cells = [
        StudyCell(name, int(sample_size), float(cell_delta))
        for name, design in designs_by_name.items()
        for sample_size, cell_delta in product(sample_sizes, [np.nan] if isinstance(design, Environment) else deltas)
    ]
    study = SimulationStudy(
        designs_by_name,
        _index_by_name("methods", methods),
        resolve_model_settings(model),
        horizon,
        evaluated,
        gamma,
        seed,
        tolerance,
    )
    return study.run_cells(cells, replications, minutes, n_jobs=n_jobs, checkpoint=checkpoint, scheduler=scheduler)


@dataclass(frozen=True, eq=False)
class SimulationStudy:
    """The configuration shared by all cells of a simulation study. The fields are those of `simulation_study`."""

    designs: Mapping[str, DesignFactory]
    methods: Mapping[str, Method]
    model: ModelSettings
    horizon: int | None = None
    evaluated: int = 10_000
    gamma: float = 0.9
    seed: int = 0
    tolerance: float | None = None

    def __post_init__(self) -> None:
        for method in self.methods.values():
            if not callable(method):
                require_choice("method", method, METHODS)
        if self.horizon is not None:
            require_count("horizon", self.horizon)
        require_count("evaluated", self.evaluated, minimum=2)
        require_proportion("gamma", self.gamma, zero=True)
        require_count("seed", self.seed, minimum=0)
        for name, value in vars(self).items():
            if isinstance(value, np.number):  # narrow NumPy types would overflow or lose precision
                object.__setattr__(self, name, value.item())

    def run_cells(
        self, cells: list[StudyCell], replications: int, minutes: float | None, **runner_options: Any
    ) -> pd.DataFrame:
        """Run `replications` of each of `cells`, and return one row per cell, replication and method.

        After `minutes`, only first replications are started. `runner_options` are passed to `run_tasks`.
        """
        require_count("replications", replications)
        if minutes is not None and (not isinstance(minutes, Real) or not float(minutes) > 0):
            raise DataError(f"minutes={minutes!r} must be a positive number.")
        for cell in cells:
            self._build_environment(cell)
        deadline = np.inf if minutes is None else time.time() + 60 * float(minutes)

        def run_task(task: tuple[int, StudyCell]) -> list[dict[str, Any]] | None:
            return None if task[0] > 1 and time.time() > deadline else self._run_replication(*task)

        # A design may depend on globals, so include a simulated sample in the settings that a checkpoint must match.
        samples = [simulate(self._build_environment(StudyCell(name, 0, 1.0)), 5).round(6) for name in self.designs]
        settings = vars(self) | {"designs": (self.designs, samples)}
        tasks = list(product(range(1, int(replications) + 1), cells))
        results = run_tasks(run_task, tasks, label="Replications", settings=settings, **runner_options)
        completed = list(takewhile(lambda result: result is not None, results))
        balanced_count = len(completed) - len(completed) % len(cells)
        return pd.DataFrame(
            [
                row
                for cell_index in range(len(cells))
                for rows in completed[cell_index : balanced_count : len(cells)]
                for row in rows
            ]
        )

    def _build_environment(self, cell: StudyCell) -> Environment:
        design = self.designs[cell.design]
        environment = design(cell.delta) if callable(design) else design
        if not isinstance(environment, Environment):
            raise DataError(
                f"The design {cell.design!r} must be an Environment, or a function of delta that returns one; "
                f"got {type(environment).__name__}."
            )
        return environment

    def _run_replication(self, replication: int, cell: StudyCell) -> list[dict[str, Any]]:
        """Simulate one training sample for `cell`, and return one result row per method."""
        environment = self._build_environment(cell)
        rng = create_rng(self.seed, "study", cell.people, replication)
        data_seed, fit_seed, test_seed = rng.integers(2**31, size=3).tolist()
        evaluation_options: dict[str, Any] = {"people": self.evaluated, "horizon": self.horizon, "seed": test_seed}
        rows = []
        try:
            table = simulate(environment, cell.people, horizon=self.horizon, seed=data_seed)
            panel = Panel(table, state=list(environment.states))
            for name, method in self.methods.items():
                if callable(method):
                    policy = method(panel, fit_seed)
                else:
                    policy = fit_policy(
                        panel,
                        method=method,
                        model=self.model,
                        tolerance=self.tolerance,
                        gamma=self.gamma,
                        seed=fit_seed,
                    )
                row = {**cell._asdict(), "replication": replication, "method": name}
                row["cf_metric"] = cf_metric(policy, environment, **evaluation_options).estimate
                row["value"] = policy_value(policy, environment, gamma=self.gamma, **evaluation_options).estimate
                rows.append(row)
        except DataError as error:
            cell_description = f"{cell.design} with {cell.people} people and delta {cell.delta:g}"
            raise DataError(f"Replication {replication} of {cell_description} failed: {error}") from error
        return rows


def _index_by_name(parameter_name: str, value: Any) -> dict[str, Any]:
    """Convert `value`, a mapping, sequence or single item, to a dict keyed by name."""
    if isinstance(value, Mapping):
        named_items = [(str(name), item) for name, item in value.items()]
    else:
        items = value if isinstance(value, list | tuple) else [value]
        named_items = [
            (item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__), item) for item in items
        ]
    if not named_items or len(dict(named_items)) < len(named_items):
        raise DataError(
            f"{parameter_name} has the names {[name for name, _ in named_items]}; expected at least one item and "
            "unique names. Pass a dict to set the names."
        )
    return dict(named_items)


def _parse_unique_numbers(parameter_name: str, argument: Any) -> list[Any]:
    """Return the distinct values of `argument`, a finite number or an iterable of them, in their original order."""
    values = list(argument) if isinstance(argument, Iterable) else [argument]
    if not values or not all(isinstance(value, Real) and np.isfinite(float(value)) for value in values):
        raise DataError(f"{parameter_name}={argument!r} must be a number, or a list of numbers.")
    return list(dict.fromkeys(values))
