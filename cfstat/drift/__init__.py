"""Aggregate statistics of a training table, and the comparison of a later table with them."""
