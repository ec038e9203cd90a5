"""Compare single-decision counterfactuals with those of DoWhy's gcm on the same causal graph.

    python -m venv build/dowhy && build/dowhy/bin/pip install dowhy
    python benchmarks/gcm.py build/dowhy/bin/python

Each package has its defaults and one thread, and is timed in CPU seconds, after its imports, from a DataFrame to the
states in both worlds. The error is that of reports/chain.py.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))
from reports.chain import STATES, Chain

CounterfactualFunction = Callable[[pd.DataFrame], np.ndarray]


def load_cfstat() -> CounterfactualFunction:
    import cfstat

    def compute_counterfactuals(table: pd.DataFrame) -> np.ndarray:
        panel = cfstat.Panel(table, id=None, t=None, state=STATES, action=None, reward=None, order=STATES)
        worlds = cfstat.fit_transitions("auto", panel).counterfactuals(table)
        return np.array([worlds.loc[worlds["world"] == z, STATES] for z in (0, 1)])

    return compute_counterfactuals


def load_dowhy() -> CounterfactualFunction:
    import networkx
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)

    def compute_counterfactuals(table: pd.DataFrame) -> np.ndarray:
        model = gcm.InvertibleStructuralCausalModel(networkx.DiGraph(combinations(["z", *STATES], 2)))
        gcm.auto.assign_causal_mechanisms(model, table)
        gcm.fit(model, table)
        worlds = (gcm.counterfactual_samples(model, {"z": lambda _, z=z: z}, observed_data=table) for z in (0, 1))
        return np.array([world[STATES] for world in worlds])

    return compute_counterfactuals


def run_replications(
    compute_counterfactuals: CounterfactualFunction, person_count: int, replication_count: int
) -> list[dict[str, object]]:
    """Return the CPU seconds and error of `compute_counterfactuals` for each design and replication."""
    # Warm up: both packages defer some imports until first use.
    compute_counterfactuals(Chain(200, 1, 0).simulate_table()[["z", *STATES]])
    records = []
    for design in ("linear", "bent"):
        for chain in (Chain(person_count, 1, 60_000 + i, design == "bent") for i in range(replication_count)):
            table = chain.simulate_table()[["z", *STATES]]
            start = time.process_time()
            worlds = compute_counterfactuals(table)
            records.append(
                {"design": design, "seconds": time.process_time() - start, "error": chain.compute_rmse(worlds)}
            )
    return records


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has dowhy")
    parser.add_argument("--people", type=int, default=2000)
    parser.add_argument("--replications", type=int, default=10)
    parser.add_argument("--only", choices=["cfstat", "gcm"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(
            json.dumps(
                run_replications(
                    load_cfstat() if options.only == "cfstat" else load_dowhy(), options.people, options.replications
                )
            )
        )
    else:
        single_thread_env = os.environ | dict.fromkeys(
            ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
        )
        results = {}
        for name, python in (("cfstat", sys.executable), ("gcm", options.python)):
            command = [python, __file__, *sys.argv[1:], "--only", name]
            stdout = subprocess.run(
                command, env=single_thread_env, check=True, stdout=subprocess.PIPE, text=True
            ).stdout
            results[name] = pd.DataFrame(json.loads(stdout.splitlines()[-1])).groupby("design", sort=False).mean()
        table = pd.concat(results, axis=1)
        table["gcm", "times as long"] = table["gcm", "seconds"] / table["cfstat", "seconds"]
        print(table.round(3).to_string())
