"""Simulation environments, specified by functions or learned from data, and the rollout loop that runs policies."""

from cfstat.simulation.designs import (
    bent_design,
    clinic_design,
    discrete_design,
    linear_design,
    root_design,
    spread_design,
)
from cfstat.simulation.environment import Environment, simulate
from cfstat.simulation.history_designs import (
    combined_design,
    delay_design,
    jump_design,
    measurement_error_design,
    trait_design,
)

__all__ = [
    "Environment",
    "bent_design",
    "clinic_design",
    "combined_design",
    "delay_design",
    "discrete_design",
    "jump_design",
    "linear_design",
    "measurement_error_design",
    "root_design",
    "simulate",
    "spread_design",
    "trait_design",
]
