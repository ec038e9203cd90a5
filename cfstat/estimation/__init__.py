"""Estimates of the CF metric and of the value, with their intervals, and the fitted models that they share."""
