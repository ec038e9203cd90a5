"""Regression learners, one per module; `base.py` defines their interface. No other package imports torch."""
