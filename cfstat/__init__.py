"""Counterfactually fair offline reinforcement learning, with audits that say when the data cannot tell."""

# Every import is lazy, so that the command line prints --help without importing pandas.
lazy from cfstat import evaluation as evaluation
lazy from cfstat import preprocessor as preprocessor
lazy from cfstat import tuning as tuning
lazy from cfstat.arrays import (
    Preprocessor,
    SequentialPreprocessor,
    evaluate_fairness_through_simulation,
    evaluate_reward_through_simulation,
)
lazy from cfstat.auditing import Audit, audit
lazy from cfstat.core.errors import CfstatWarning, DataError, FormulaError
lazy from cfstat.core.results import Estimate
lazy from cfstat.data import Panel
lazy from cfstat.diagnostics import check_transitions
lazy from cfstat.diagnostics.hidden_bias import bias_at
lazy from cfstat.effects import estimate_effects
lazy from cfstat.estimation.effects.result import Effects
lazy from cfstat.estimation.fairness.result import Disagreement, Fairness
lazy from cfstat.estimation.value.result import Value
lazy from cfstat.experiments import replicate, simulation_study
lazy from cfstat.io.readers.dispatch import read_panel, read_table
lazy from cfstat.io.serialization import load, save
lazy from cfstat.learners.base import Learner
lazy from cfstat.learners.settings import LM, NN
lazy from cfstat.metrics import cf_metric, policy_value, value_difference
lazy from cfstat.monitoring import Monitoring, monitor
lazy from cfstat.optimization import Frontier, fit_policy, frontier
lazy from cfstat.policies import History, Policy, fit_behaviour
lazy from cfstat.simulation import (
    Environment,
    bent_design,
    clinic_design,
    combined_design,
    delay_design,
    discrete_design,
    jump_design,
    linear_design,
    measurement_error_design,
    root_design,
    simulate,
    spread_design,
    trait_design,
)
lazy from cfstat.transformer import FairFeatures as FairFeatures  # not in __all__: scikit-learn is optional
lazy from cfstat.transitions import TransitionFit, fit_transitions

__version__ = "0.3.0"

__all__ = [
    "LM",
    "NN",
    "Audit",
    "CfstatWarning",
    "DataError",
    "Disagreement",
    "Effects",
    "Environment",
    "Estimate",
    "Fairness",
    "FormulaError",
    "Frontier",
    "History",
    "Learner",
    "Monitoring",
    "Panel",
    "Policy",
    "Preprocessor",
    "SequentialPreprocessor",
    "TransitionFit",
    "Value",
    "audit",
    "bent_design",
    "bias_at",
    "cf_metric",
    "check_transitions",
    "clinic_design",
    "combined_design",
    "delay_design",
    "discrete_design",
    "estimate_effects",
    "evaluate_fairness_through_simulation",
    "evaluate_reward_through_simulation",
    "fit_behaviour",
    "fit_policy",
    "fit_transitions",
    "frontier",
    "jump_design",
    "linear_design",
    "load",
    "measurement_error_design",
    "monitor",
    "policy_value",
    "read_panel",
    "read_table",
    "replicate",
    "root_design",
    "save",
    "simulate",
    "simulation_study",
    "spread_design",
    "trait_design",
    "value_difference",
]
