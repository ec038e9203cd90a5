"""Transition models, and the states that people would have had in every other level of z."""

from cfstat.transitions.fit import TransitionFit
from cfstat.transitions.fitting import fit_transitions

__all__ = ["TransitionFit", "fit_transitions"]
