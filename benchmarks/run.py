"""Time cfstat and PyCFRL on the same data, each in a separate single-threaded process.

A ratio is the first row's time over this row's. A state error is the root mean square error of the counterfactual
states of new people. Peak memory is that of the whole process, with its imports and data.
"""

import argparse
import os
import platform
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import measure
from measure import Metrics, sum_timings

BASE_SHAPE = {"people": 2000, "states": 1, "levels": 2, "actions": 2, "horizon": 10, "noise": "additive"}
BASE_SHAPE |= {"ragged": False, "model": "lm"}
SHAPES: dict[str, dict[str, Any]] = {
    "100-people": {"people": 100},
    "2000-people": {},
    "100000-people": {"people": 100_000},
    "20-states": {"states": 20},
    "8-levels": {"levels": 8},
    "6-actions": {"actions": 6},
    "5-steps": {"horizon": 5},
    "500-steps": {"horizon": 500, "people": 100},
    "ragged": {"ragged": True},
    "quantile": {"noise": "quantile"},
    "discrete": {"noise": "discrete", "states": 2},
    "nn": {"model": "nn"},
}
HARD_CASES = (
    *("20-states", "50-states", "12-levels", "7-discrete", "page", "read-million", "audit-million"),
    *("fqe-million", "dr-million", "fqe-500-steps", "dr-500-steps"),
)
GIVEN_SHAPES: dict[str, dict[str, int]] = {
    "small": {"people": 300, "states": 2, "horizon": 8},
    "wide": {"people": 400, "states": 20, "horizon": 5},
    "long": {"people": 50, "states": 1, "horizon": 200},
}
ROLE_OPTIONS = [f"--{role}={role}" for role in ("id", "t", "z", "state", "action", "reward")]
SECTIONS = (
    *("preprocessor", "pipeline", "transform", "compatibility", "audit"),
    *("startup", "replicate", "scale", "quantile", "shapes", "features", "hard", "given", "workers"),
)


def print_table(title: str, rows: dict[str, Metrics], show_ratios: bool = True) -> None:
    """Print `rows` of metrics under `title`; `show_ratios` adds the first row's time divided by each row's."""
    print(f"\n{title}\n{'':44}{'wall s':>10}{'CPU s':>10}{'wall ratio':>12}{'CPU ratio':>11}{'peak MB':>9}")
    reference_row = next(iter(rows.values()))
    for name, row in rows.items():
        ratio = (
            f"{reference_row['wall'] / row['wall']:12.2f}{reference_row['cpu'] / row['cpu']:11.2f}"
            if show_ratios
            else " " * 23
        )
        peak = f"{row['peak']:9.0f}" if "peak" in row else " " * 9
        extra_metrics = "".join(
            f"  {key} {value:.4f}" for key, value in row.items() if key not in ("wall", "cpu", "peak")
        )
        print(f"{name:44}{row['wall']:10.4g}{row['cpu']:10.4g}{ratio}{peak}{extra_metrics}".rstrip(), flush=True)


class Benchmarks:
    """The benchmark suite, with a `run_<section>` method per section. Jobs shared by sections are cached."""

    def __init__(
        self,
        working_directory: Path,
        quick: bool,
        shapes: list[str],
        cases: list[str],
        other_checkout: Path | None,
        seed: int,
    ) -> None:
        self.working_directory = working_directory
        self.quick = quick
        self.chosen_shapes = shapes
        self.cases = cases
        self.seed = seed
        self.checkouts = ({"the other checkout": other_checkout.resolve()} if other_checkout else {}) | {
            "this one": None
        }
        self.epochs, self.iterations = (20, 2) if quick else (1000, 100)
        self.evaluation_size, self.large_sample_size = (1000, 10_000) if quick else (10_000, 100_000)
        self.run_cached_job = cache(
            lambda name, *arguments: measure.run_job(name, *arguments, working_directory=working_directory)
        )

    def prepare_data(self, design: str, person_count: int = 500) -> str:
        """Write the training and test sets of `design`, and return the data set's name."""
        self.run_cached_job("cfstat_jobs.write_data", design, design, person_count, 0)
        self.run_cached_job("cfstat_jobs.write_data", f"{design}-test", design, 2000, 1)
        return design

    def time_pycfrl_training(self, design: str) -> Metrics:
        return self.run_cached_job("pycfrl_jobs.time_training", self.prepare_data(design), self.epochs)

    def time_cfstat_training(self, design: str, reg_model: str) -> Metrics:
        return self.run_cached_job("cfstat_jobs.time_training", self.prepare_data(design), reg_model, self.epochs)

    def time_pycfrl_pipeline(self) -> Metrics:
        training_metrics = self.time_pycfrl_training("linear")
        policy_metrics = self.run_cached_job(
            "pycfrl_jobs.time_policy_learning", "pycfrl-linear", self.iterations, self.evaluation_size
        )
        return (
            policy_metrics
            | sum_timings(training_metrics, policy_metrics)
            | {"peak": max(training_metrics["peak"], policy_metrics["peak"])}
        )

    def time_audit_command(self, name: str) -> Metrics:
        self.run_cached_job("cfstat_jobs.write_csv", name)
        return measure.run_cfstat(
            "audit", f"{name}.csv", *ROLE_OPTIONS, "--output=audit.html", working_directory=self.working_directory
        )

    def run_preprocessor(self) -> None:
        for design in ("linear", "root"):
            rows = {
                "PyCFRL": self.time_pycfrl_training(design),
                "SequentialPreprocessor": self.time_cfstat_training(design, "nn"),
            }
            rows |= {
                f"fit_transitions, {model}": self.run_cached_job("cfstat_jobs.time_fit_transitions", design, model)
                for model in ("nn", "lm")
            }
            print_table(
                f"Fit and transform, {design} design, 500 people; the preprocessors run {self.epochs} epochs", rows
            )

    def run_pipeline(self) -> None:
        rows = {"PyCFRL": self.time_pycfrl_pipeline()}
        rows |= {
            f"cfstat, {model}": self.run_cached_job("cfstat_jobs.time_pipeline", model, self.evaluation_size)
            for model in ("lm", "nn")
        }
        rows["cfstat, lm, bounded"] = self.run_cached_job("cfstat_jobs.time_pipeline", "lm", self.evaluation_size, 0.05)
        print_table(
            f"Fit, policy and both evaluations on {self.evaluation_size:,} people; linear design, 500 people", rows
        )

    def run_transform(self) -> None:
        self.run_cached_job("cfstat_jobs.write_data", "large", "linear", self.large_sample_size, 2)
        self.time_pycfrl_training("linear")
        runs = {"PyCFRL": self.run_cached_job("pycfrl_jobs.time_transform")}
        for model in ("lm", "nn"):
            self.time_cfstat_training("linear", model)
            runs[f"SequentialPreprocessor, {model}"] = self.run_cached_job("cfstat_jobs.time_array_transform", model)
        rows = {name: run["whole"] | {"peak": run["peak"]} for name, run in runs.items()}
        rows |= {
            f"fit.transform, {model}": self.run_cached_job("cfstat_jobs.time_table_transform", model)
            for model in ("lm", "nn")
        }
        print_table(f"Transforming {10 * self.large_sample_size:,} transitions", rows)
        print_table("One step for one person", {name: run["step"] for name, run in runs.items()})

    def run_compatibility(self) -> None:
        self.time_cfstat_training("linear", "nn")
        mixed_metrics = self.run_cached_job(
            "pycfrl_jobs.time_policy_learning", "cfstat-linear-nn", min(self.iterations, 20), self.evaluation_size
        )
        print_table(
            "PyCFRL's FQI (up to 20 iterations) and evaluations",
            {"with cfstat's preprocessor": mixed_metrics},
            show_ratios=False,
        )
        print(
            f"\nOne deterministic agent: the mean of 10 runs of {self.evaluation_size:,} people, and its standard error"
        )
        runs = self.run_cached_job("pycfrl_jobs.compare_evaluators", self.evaluation_size, 10)["runs"]
        for name, run in runs.items():
            for metric, (mean, error) in run.items():
                reference_mean, reference_error = runs["PyCFRL"][metric]
                z_score = abs(mean - reference_mean) / (error**2 + reference_error**2) ** 0.5
                print(f"{name:32}{metric:12}{mean:8.4f} ({error:.4f})  {z_score:.1f} standard errors from PyCFRL")

    def run_audit(self) -> None:
        rows = {"PyCFRL's pipeline, after imports": self.time_pycfrl_pipeline()}
        print_table("An audit of 500 people", rows | {"cfstat audit, cold": self.time_audit_command("linear")})

    def run_startup(self) -> None:
        def time_python(code: str) -> Metrics:
            return measure.run_command(sys.executable, "-c", code, working_directory=self.working_directory)

        commands = {
            "import pandas": lambda: time_python("import pandas"),
            "import cfstat": lambda: time_python("import cfstat"),
            "import cfstat and all its names": lambda: time_python("from cfstat import *"),
            "cfstat --help": lambda: measure.run_cfstat("--help", working_directory=self.working_directory),
        }
        rows = {
            name: min((time_command() for _ in range(5)), key=lambda run: run["wall"])
            for name, time_command in commands.items()
        }
        print_table("Starting", rows)

    def run_replicate(self) -> None:
        options = [f"--replications={1 if self.quick else 50}", "--jobs=2"]
        run = measure.run_cfstat(
            "replicate", "--output=replication.html", *options, working_directory=self.working_directory
        )
        # The workers are not this process's children, so their CPU time and memory are not all counted.
        print(f"\ncfstat replicate {' '.join(options)}: {run['wall']:.1f} s wall")

    def run_scale(self) -> None:
        base = {"people": self.large_sample_size // 10, "states": 2, "horizon": 10}
        rows = {"the base": self.run_cached_job("scale_jobs.time_auto_formula", *base.values())}
        for name, size in base.items():
            rows[f"ten times the {name}"] = self.run_cached_job(
                "scale_jobs.time_auto_formula", *(base | {name: 10 * size}).values()
            )
        print_table(f"Fit, transform and unbounded policy, from {base}", rows)
        rows = {
            f"{size:,} rows": self.run_cached_job("scale_jobs.time_spline_formula", size)
            for size in (10 * self.large_sample_size, 100 * self.large_sample_size)
        }
        print_table("The same with splines and memory", rows)

    def run_quantile(self) -> None:
        person_count, quantile_count = (200, 9) if self.quick else (1000, 99)
        for design, states in (("spread", "state"), ("bent", "x1, x2")):
            formula = f"~ poly({states}, degree=2) * action * z"
            self.prepare_data(design, person_count)
            rows = {
                f"{quantile_count} QuantReg fits a response": self.run_cached_job(
                    "quantile_jobs.time_quantile_regressions", design, formula, quantile_count
                )
            }
            rows["fit_transitions, the same formula"] = self.run_cached_job(
                "quantile_jobs.time_quantile_fit", design, formula
            )
            rows["fit_transitions, auto"] = self.run_cached_job("quantile_jobs.time_quantile_fit", design, "auto")
            print_table(f"Quantile fits, {design} design, {person_count:,} people, {formula}", rows)

    def run_shapes(self) -> None:
        for name in self.chosen_shapes:
            shape = BASE_SHAPE | SHAPES[name] | ({"people": 200} if self.quick else {})
            run = measure.run_job("shape_jobs.time_public_calls", shape, working_directory=self.working_directory)
            print_table(
                f"Every call: {name}, {run['rows']:,} rows, peak {run['peak']:.0f} MB", run["calls"], show_ratios=False
            )

    def run_features(self) -> None:
        for person_count in (300,) if self.quick else (300, 10_000):
            run = measure.run_job(
                "feature_jobs.time_features", person_count, 7, working_directory=self.working_directory
            )
            print_table(
                f"Every feature: {person_count:,} people, {run['rows']:,} rows", run["calls"], show_ratios=False
            )

    def run_hard(self) -> None:
        for name in self.cases:
            print_table(
                name, {label: self.time_hard_case(name, checkout) for label, checkout in self.checkouts.items()}
            )

    def time_hard_case(self, name: str, checkout: Path | None) -> Metrics:
        if name not in ("read-million", "audit-million"):
            return measure.run_job(
                "hard_jobs.time_case", name, 0, working_directory=self.working_directory, checkout=checkout
            )
        self.run_cached_job("hard_jobs.write_csv", self.large_sample_size, 0)
        if name == "read-million":
            return measure.run_job(
                "hard_jobs.time_read_panel",
                self.large_sample_size,
                working_directory=self.working_directory,
                checkout=checkout,
            )
        cli_arguments = "audit", f"{self.large_sample_size}.csv", *ROLE_OPTIONS, "--output=audit.html"
        return measure.run_cfstat(*cli_arguments, working_directory=self.working_directory, checkout=checkout)

    def run_given(self) -> None:
        for name, shape in ({"tiny": {"people": 80, "horizon": 3}} if self.quick else GIVEN_SHAPES).items():
            runs = {
                label: measure.run_job(
                    "hard_jobs.time_given_policies",
                    shape,
                    self.seed,
                    working_directory=self.working_directory,
                    checkout=checkout,
                )
                for label, checkout in self.checkouts.items()
            }
            for call in ("audit", "to_html"):
                print_table(
                    f"Given policies, {call}: {name}, {shape}", {label: run[call] for label, run in runs.items()}
                )

    def run_workers(self) -> None:
        rows = {
            f"n_jobs={worker_count}": self.run_cached_job(
                "hard_jobs.time_parallel_audit", self.large_sample_size, worker_count
            )
            for worker_count in (1, 2)
        }
        print_table(f"An audit of {self.large_sample_size:,} people; the workers' CPU time is not counted", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="few epochs and small sizes, as a smoke test")
    parser.add_argument("--shape", action="append", choices=SHAPES, help="for the section shapes; by default all")
    parser.add_argument("--case", action="append", choices=HARD_CASES, help="for the section hard; by default all")
    parser.add_argument("--beside", type=Path, help="for the sections hard and given, another checkout to time too")
    parser.add_argument("--seed", type=int, default=0, help="for the section given, the seed of the tables")
    options = parser.parse_args()
    if unknown_sections := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"unknown section {', '.join(unknown_sections)}; expected any of {', '.join(SECTIONS)}")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    installed = (name for name in ("cfstat", "pycfrl", "numpy", "pandas", "torch") if find_spec(name))
    print(", ".join(f"{name} {version(name)}" for name in installed))
    if options.quick:
        print("--quick is set: the timings do not represent either package's defaults.")
    with tempfile.TemporaryDirectory() as working_directory:
        shapes = options.shape or (["ragged"] if options.quick else list(SHAPES))
        cases = options.case or (["page"] if options.quick else list(HARD_CASES))
        benchmarks = Benchmarks(Path(working_directory), options.quick, shapes, cases, options.beside, options.seed)
        failed_sections = []
        for section in options.sections or SECTIONS:
            try:
                getattr(benchmarks, f"run_{section}")()
            except RuntimeError as error:  # continue with the remaining sections
                print(error, file=sys.stderr)
                failed_sections.append(section)
    if failed_sections:
        sys.exit(f"Failed: {', '.join(failed_sections)}")


if __name__ == "__main__":
    main()
