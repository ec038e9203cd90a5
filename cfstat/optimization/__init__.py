"""Learning a policy that is held to a bound on its CF metric, and what each bound would cost."""

from cfstat.optimization.fairness_frontier import Frontier, frontier
from cfstat.optimization.fitting import fit_policy

__all__ = ["Frontier", "fit_policy", "frontier"]
