"""Policy learning and prediction, and adapters for external policies."""

from cfstat.policies.behaviour import fit_behaviour
from cfstat.policies.online import History
from cfstat.policies.policy import Policy

__all__ = ["History", "Policy", "fit_behaviour"]
