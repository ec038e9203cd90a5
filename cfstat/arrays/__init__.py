"""The array interface, with the names and shapes that PyCFRL documents. It delegates all estimation."""

from cfstat.arrays.evaluation import evaluate_fairness_through_simulation, evaluate_reward_through_simulation
from cfstat.arrays.preprocessor import Preprocessor, SequentialPreprocessor

__all__ = [
    "Preprocessor",
    "SequentialPreprocessor",
    "evaluate_fairness_through_simulation",
    "evaluate_reward_through_simulation",
]
