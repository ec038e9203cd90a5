"""Residual checks of a transition model. They return data, which `cfstat.plots` draws."""
