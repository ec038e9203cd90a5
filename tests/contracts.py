"""The table and the kinds of policy on which the contract suites run.

Every user-supplied label and the state's column name contain the tag MARKUP, which HTML output must escape.
"""

import numpy as np
import pandas as pd

import cfstat
from cfstat import fit_behaviour, fit_policy

MARKUP = "<blink>"
STATE = f"{MARKUP}pain"
LEVELS = np.array([f"{MARKUP}north", f"{MARKUP}south"])
ACTIONS = np.array([f"{MARKUP}wait", f"{MARKUP}treat"])
TREATMENT = str(ACTIONS[1])
STEP_COUNT = 4


def make_contract_table(person_count=300, seed=0):
    """Return a table with shuffled rows and a text index, in which TREATMENT is allowed only where `is_open`.

    The level shifts the state, and TREATMENT increases the reward where the state exceeds 0.5.
    """
    rng = np.random.default_rng(seed)
    level = np.arange(person_count) % 2
    state = level + rng.normal(size=person_count)
    steps = []
    for t in range(STEP_COUNT):
        is_open = rng.random(person_count) < 0.85
        action = (is_open & (rng.random(person_count) < 0.5)).astype(int)
        columns = {
            "id": np.arange(person_count) + 1000 * seed,
            "t": t,
            "z": LEVELS[level],
            STATE: state,
            "is_open": is_open,
            "action": ACTIONS[action],
            "reward": action * (state - 0.5) + 0.3 * rng.normal(size=person_count),
        }
        steps.append(pd.DataFrame(columns))
        state = 0.5 * state + 0.6 * level - 0.3 * action + 0.8 * rng.normal(size=person_count)
    return pd.concat(steps, ignore_index=True).sample(frac=1, random_state=seed).rename("row {}".format)


def make_contract_panel(table=None):
    """Return `table`, by default the training table, as a Panel with the availability rule of TREATMENT."""
    table = make_contract_table() if table is None else table
    return cfstat.Panel(table, state=STATE, allowed={TREATMENT: "is_open"})


def fit_constant_policy(panel, transitions):
    """Fit a policy on rewards for which TREATMENT is worse in every state, so that the result is a constant."""
    table = panel.table
    return fit_policy(make_contract_panel(table.assign(reward=table["reward"] - 9 * (table["action"] == TREATMENT))))


POLICY_FACTORIES = {
    "fair": lambda panel, transitions: fit_policy(panel, transitions=transitions, tolerance=None),
    "bounded": lambda panel, transitions: fit_policy(panel, transitions=transitions),
    "tree": lambda panel, transitions: fit_policy(panel, transitions=transitions, tolerance=None, form="tree"),
    "budget": lambda panel, _: fit_policy(panel, method="full", budget={TREATMENT: 0.2}),
    "staged": lambda panel, _: fit_policy(panel, method="full", horizon=STEP_COUNT),
    "full": lambda panel, _: fit_policy(panel, method="full"),
    "unaware": lambda panel, _: fit_policy(panel, method="unaware"),
    "random": lambda panel, _: fit_policy(panel, method="random", seed=3),
    "logged": lambda panel, _: fit_behaviour(panel),
    "constant": fit_constant_policy,
}
