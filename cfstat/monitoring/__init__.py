"""Monitoring of a deployed policy."""

from cfstat.monitoring.pipeline import monitor
from cfstat.monitoring.result import Monitoring

__all__ = ["Monitoring", "monitor"]
