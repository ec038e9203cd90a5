"""Compare `estimate_effects` on single decisions with DoubleML's best linear projection of the same effect.

    python3.14 -m venv build/doubleml && build/doubleml/bin/pip install doubleml
    python benchmarks/double_ml.py build/doubleml/bin/python

cfstat has its defaults. DoubleML's interactive regression model has 10 folds, least squares for the outcome and a logit
for the action, both of which are correctly specified. Differences are in DoubleML's standard errors.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import pandas as pd

STATES = ["x1", "x2", "x3"]
MODIFIERS = ["x1", "x2"]
CONFOUNDING = {"randomised": 0.0, "confounded": 0.5}  # the scale of the action's log odds

# Returns the estimates and standard errors, in shape (2, terms).
EffectFunction = Callable[[pd.DataFrame], np.ndarray]


def simulate_table(person_count: int, confounding: float, seed: int) -> pd.DataFrame:
    """Return single decisions whose effect is 0.5 + 0.5 x1."""
    rng = np.random.default_rng(seed)
    z = rng.integers(2, size=person_count)
    x1, x2, x3 = rng.normal(size=(3, person_count)) + 0.3 * z
    action = 1 * (rng.logistic(size=person_count) < confounding * (x1 - x3))
    reward = x1 + 0.5 * x2 - x3 + 0.3 * z + action * (0.5 + 0.5 * x1) + rng.normal(size=person_count)
    return pd.DataFrame({"z": z, "x1": x1, "x2": x2, "x3": x3, "action": action, "reward": reward})


def load_cfstat() -> EffectFunction:
    import cfstat

    def estimate_effects(table: pd.DataFrame) -> np.ndarray:
        panel = cfstat.Panel(table, id=None, t=None, state=STATES)
        return cfstat.estimate_effects(f"~ {' + '.join(MODIFIERS)}", panel).tidy()[["estimate", "std_error"]].T.values

    return estimate_effects


def load_doubleml() -> EffectFunction:
    import doubleml
    from sklearn.linear_model import LinearRegression, LogisticRegression

    def estimate_effects(table: pd.DataFrame) -> np.ndarray:
        np.random.seed(0)  # noqa: NPY002 (DoubleML draws its folds from the global state)
        data = doubleml.DoubleMLData(table, "reward", "action")
        model = doubleml.DoubleMLIRM(data, LinearRegression(), LogisticRegression(alpha=0), n_folds=10).fit()
        return model.cate(table.assign(intercept=1.0)[["intercept", *MODIFIERS]]).summary[["coef", "std err"]].T.values

    return estimate_effects


def run_replications(estimate_effects: EffectFunction, person_count: int, replication_count: int) -> np.ndarray:
    """Return the results of `estimate_effects`, in shape (designs, replications, 2, terms)."""
    seeds = range(70_000, 70_000 + replication_count)
    return np.array(
        [
            [estimate_effects(simulate_table(person_count, scale, seed)) for seed in seeds]
            for scale in CONFOUNDING.values()
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has doubleml")
    parser.add_argument("--people", type=int, default=2000)
    parser.add_argument("--replications", type=int, default=20)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    results = run_replications(load_doubleml() if options.peer else load_cfstat(), options.people, options.replications)
    if options.peer:
        print(json.dumps(results.tolist()))
    else:
        command = [options.python, __file__, *sys.argv[1:], "--peer"]
        stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        peer_results = np.array(json.loads(stdout.splitlines()[-1]))
        differences = np.abs(results - peer_results) / peer_results[:, :, 1:]
        statistics = {
            "mean": np.mean,
            "max": np.max,
            "share within 0.2": lambda values, axis: np.mean(values < 0.2, axis),
        }
        tables = {
            name: pd.DataFrame(function(differences, axis=(1, 3)), list(CONFOUNDING), ["estimate", "std_error"])
            for name, function in statistics.items()
        }
        print(pd.concat(tables, axis=1).round(3).to_string())
