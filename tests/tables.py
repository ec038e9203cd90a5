"""Small tables, policies and reference values that several test files share."""

from dataclasses import replace

import numpy as np
import pandas as pd

import cfstat
from cfstat.data import decode_trajectories

# An interval that covers 95% of the time reaches this count 98 times in 100, and one that covers 85% only 4 times.
REPLICATIONS = 120
MIN_COVERED_COUNT = 109
LINEAR_DESIGN = cfstat.linear_design()
TRUE_FORMULA = "~ (state + action + z)^2"


def simulate_linear_table(people=300, seed=0, **changes):
    return cfstat.simulate(replace(LINEAR_DESIGN, **changes), people, seed=seed)


def simulate_panel(design, people, seed=0, **roles):
    return cfstat.Panel(cfstat.simulate(design, people, seed=seed), state=design.states, **roles)


def simulate_with_true_states(design, people, seed=1):
    """Return a table, and its true states in every level's world, of shape (rows, levels, states)."""
    factual, worlds = design.simulate_worlds(None, people, None, seed)
    return decode_trajectories(factual, design.schema), np.stack([world.observations.state for world in worlds], axis=1)


def compute_state_error(fit, table, truth):
    """Return the root mean square error of the states that `fit` reconstructs, in standard deviations."""
    names = list(fit.schema.state_names)
    reconstructed = fit.counterfactuals(table)[names].to_numpy(float).reshape(truth.shape)
    errors = ((reconstructed - truth) / table[names].std().to_numpy()) ** 2
    return float(np.sqrt(errors.mean() * truth.shape[1] / (truth.shape[1] - 1)))


def treat_positive_state(history):
    return (history["state"] > 0).astype(int)


def treat_everyone(history):
    return np.ones(len(history), dtype=int)


def simulate_randomised_table(people, steps=5, seed=0, actions=2):
    """Return a two-group table with uniformly random actions. The reward is 1 + (state - 0.7) * action + noise."""
    rng = np.random.default_rng(seed)
    z = np.arange(people) % 2
    state = z + rng.normal(size=people)
    step_tables = []
    for t in range(steps):
        action = rng.integers(actions, size=people)
        reward = 1 + (state - 0.7) * action + 0.5 * rng.normal(size=people)
        columns = {"id": np.arange(people), "t": t, "z": z, "state": state, "action": action, "reward": reward}
        step_tables.append(pd.DataFrame(columns))
        state = 0.5 * state + 0.5 * z - 0.2 * action + 0.8 * rng.normal(size=people)
    return pd.concat(step_tables).sort_values(["id", "t"], ignore_index=True)


def add_next_state(table):
    """Return the rows of `table` that have a next state, with that state in the column `after`."""
    return table.assign(after=table.groupby("id")["state"].shift(-1)).dropna(subset="after")


def compute_observed_return(table):
    """Return the mean discounted sum of the observed rewards in `table`, for gamma=0.9."""
    return (table["reward"] * 0.9 ** table["t"]).sum() / table["id"].nunique()


def get_check(audit, name):
    return audit.checks.set_index("check").loc[name]


def make_schedule_table(*schedules):
    """Return a constant table with one person for each sequence of times in `schedules`."""
    times = pd.concat([pd.Series(schedule) for schedule in schedules], ignore_index=True)
    ids = np.repeat(range(len(schedules)), [len(schedule) for schedule in schedules])
    return pd.DataFrame({"id": ids, "t": times, "z": "F", "state": 1.0, "action": 1, "reward": 1.0})
