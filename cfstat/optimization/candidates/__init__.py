"""Candidate rules derived from a Q function under a CF metric bound, a budget, or a tree form."""
