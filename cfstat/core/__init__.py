"""Errors, limits, random streams, parallel execution, progress reporting, checks and result base classes."""
