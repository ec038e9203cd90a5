"""The simulated clinic of `cfstat demo`."""

import numpy as np

from cfstat.data import Panel
from cfstat.data.trajectories import Array
from cfstat.simulation import Environment, simulate

TITLE = "Who is offered physiotherapy? An audit of a simulated pain clinic"
DESCRIPTION = (
    "Each week a simulated clinic gives advice or physiotherapy, which is worth its cost only when pain is high.\n"
    "Women record higher pain than they would as men, so a rule that reads pain alone still depends on sex."
)


def _compute_initial_pain(sex: Array, noise: Array) -> Array:
    return 5 + 0.9 * (sex == "female") + 0.8 * noise


def _compute_next_pain(pain: Array, care: Array, sex: Array, noise: Array) -> Array:
    return 2.7 + 0.5 * pain + 0.5 * (sex == "female") - 0.5 * (care == "physiotherapy") + 0.7 * noise


def _compute_reward(pain: Array, care: Array, sex: Array, noise: Array) -> Array:
    return 4 - 0.4 * pain + (care == "physiotherapy") * (0.9 * (pain - 5.7) - 0.3 * (sex == "female")) + 0.6 * noise


def _compute_treatment_probability(pain: Array, sex: Array) -> Array:
    return 1 / (1 + np.exp(-0.4 * (pain - 5.5) + 0.9 * (sex == "female") - 0.4))


def simulate_clinic_panel(seed: int) -> Panel:
    """Simulate 2,000 patients for 8 weeks with `seed`."""
    environment = Environment(
        _compute_initial_pain,
        _compute_next_pain,
        _compute_reward,
        behaviour=_compute_treatment_probability,
        levels=("female", "male"),
        actions=("advice", "physiotherapy"),
        states=("pain",),
        horizon=8,
    )
    column_names = {"id": "patient", "t": "week", "z": "sex", "action": "care", "reward": "relief"}
    table = simulate(environment, people=2000, seed=seed).rename(columns=column_names)
    return Panel(table, id="patient", t="week", z="sex", state="pain", action="care", reward="relief")
