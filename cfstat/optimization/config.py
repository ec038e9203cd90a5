"""The validated arguments of `fit_policy`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cfstat.core.errors import DataError, format_list, require_choice, require_count, require_proportion
from cfstat.data import Panel
from cfstat.estimation.value.follow_up import infer_horizon
from cfstat.learners.base import LM, Learner, ModelSettings
from cfstat.limits import MAX_STAGES
from cfstat.policies.learning import METHODS
from cfstat.transitions import TransitionFit


@dataclass(frozen=True, kw_only=True)
class PolicyConfig:
    """The arguments of `fit_policy`, other than the data and the seed. A `depth` of 0 means no tree."""

    method: str = "fair"
    tolerance: float | None = 0.05
    depth: int = 0
    budget: Mapping[Any, float] | None = None
    horizon: int | None = None
    transitions: Any = "auto"
    settings: ModelSettings = field(default_factory=LM)
    history: str = "auto"
    ignore: tuple[str, ...] = ()
    gamma: float = 0.9

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        require_choice("history", self.history, ("auto", "none"))
        require_proportion("gamma", self.gamma, zero=True, one=self.horizon is not None)
        if self.tolerance is not None:
            require_proportion("tolerance", self.tolerance, zero=True)
        if self.budget is not None and not isinstance(self.budget, Mapping):
            raise DataError(f"budget={self.budget!r} must be a dict from actions to shares, such as {{'visit': 0.2}}.")
        if self.method == "random" and (self.depth or self.budget or self.horizon):
            raise DataError('method="random" learns nothing, so it accepts no form="tree", budget= or horizon=.')
        if self.depth and self.method == "fair" and hasattr(self.transitions, "preprocess_multiple_steps"):
            raise DataError(
                'form="tree" requires named states, but the outputs of the Preprocessor in transitions= have no names.'
            )
        if self.horizon is not None:
            require_count("horizon", self.horizon)
            if self.depth:
                raise DataError('A tree is one rule for all stages. Give form="tree" or horizon=, not both.')
            if isinstance(self.settings, Learner):
                raise DataError(
                    f'With horizon={self.horizon}, the Q function must be "lm". Give model="lm", and pass a flexible '
                    "fit as transitions=."
                )

    @property
    def bound_tolerance(self) -> float | None:
        """The tolerance that the policy is held to, which only the method "fair" has."""
        return float(self.tolerance) if self.method == "fair" and self.tolerance is not None else None

    def require_compatible_panel(self, panel: Panel) -> None:
        """Raise a DataError if the horizon, the budget or the transition fit does not suit `panel`."""
        if self.horizon is not None and self.horizon > (max_horizon := min(infer_horizon(panel.rows), MAX_STAGES)):
            reason = "is the limit" if max_horizon == MAX_STAGES else "is as many as the data follow people for"
            raise DataError(
                f"horizon={self.horizon} is too long: {max_horizon} {reason}. Without it, one rule serves all stages."
            )
        if self.bound_tolerance is not None and isinstance(self.transitions, TransitionFit):
            # The bound is computed on the fit's columns, and a model without a covariate attributes its effect to z.
            fitted = {variable.name for variable in self.transitions.schema.covariates}
            if missing := [variable.name for variable in panel.schema.covariates if variable.name not in fitted]:
                raise DataError(
                    f"The Panel has the covariates {format_list(missing)}, which the transition fit lacks, so no bound "
                    "could allow for them. Fit the transitions on this Panel, or give tolerance=None."
                )
        self.encode_budget(panel)

    def encode_budget(self, panel: Panel) -> tuple[tuple[int, float], ...]:
        """Return sorted pairs of an action's code in `panel` and its greatest share, for shares under 1."""
        actions = panel.schema.actions
        budget = self.budget or {}
        if unknown := [action for action in budget if action not in actions]:
            raise DataError(f"budget names {format_list(unknown)}, but the actions are {format_list(actions, 10)}.")
        for action, share in budget.items():
            require_proportion(f"budget[{action!r}]", share, zero=True, one=True)
        return tuple(sorted((actions.index(action), float(share)) for action, share in budget.items() if share < 1))
