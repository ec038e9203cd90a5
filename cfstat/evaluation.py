"""The two simulation functions, where PyCFRL documents them."""

from cfstat.arrays import evaluate_fairness_through_simulation, evaluate_reward_through_simulation

__all__ = ["evaluate_fairness_through_simulation", "evaluate_reward_through_simulation"]
