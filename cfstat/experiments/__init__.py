"""Parallel, resumable simulation studies whose results do not depend on the number of workers."""

from cfstat.experiments.replication import replicate
from cfstat.experiments.runner import run_tasks
from cfstat.experiments.study import simulation_study

__all__ = ["replicate", "run_tasks", "simulation_study"]
