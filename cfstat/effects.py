"""`estimate_effects`: whether an action works, and for whom."""

from typing import Any

from cfstat.core.errors import DataError, FormulaError, require_proportion
from cfstat.core.progress import show_progress
from cfstat.data import as_panel
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.effects.estimator import EffectsConfig, estimate_projected_effects, resolve_reference_action
from cfstat.estimation.effects.result import Effects
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.estimation.value.follow_up import infer_horizon
from cfstat.optimization.search import get_value_evaluator
from cfstat.policies.learning import require_actions
from cfstat.transitions.fitting import require_multiple_clusters


@show_progress("Estimating effects")
def estimate_effects(
    formula: str, data: Any, *, reference: Any = None, gamma: float = 0, level: float = 0.95, seed: int = 0
) -> Effects:
    """The best linear projection of each action's effect, against a reference action, on a one-sided formula.

    It is taken over the logged decisions at which both actions are allowed and have a propensity of at least 0.005. The
    estimator is cross-fitted and doubly robust, and uses the Panel's `propensity`, `weights` and `cluster`.

    Parameters
    ----------
    formula : str
        One-sided, such as ``"~ pain + age"``, in the states, covariates, context, z, time and history features.
        ``"~ 1"`` gives the average effect. The models adjust for the recorded history whatever the formula holds.
    data : Panel or DataFrame
    reference : action label, optional
        By default the first logged action that `allowed=` does not restrict.
    gamma : float
        With 0, the effect is on the decision's own reward: the proximal effect of a micro-randomised trial. Otherwise
        it is on the discounted sum of that and the later rewards, up to the data's horizon, when only this decision is
        changed, later actions follow the logged behaviour, and nobody drops out after it.
    level : float
        The intervals' confidence level.
    seed : int
        For the cross-fitting folds.

    Returns
    -------
    Effects

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=300, seed=0)
    >>> effects = cfstat.estimate_effects("~ state", trial)
    >>> effects.tidy()["term"].tolist(), effects.modification.p_value < 0.01
    (['Intercept', 'state'], True)
    """
    if not isinstance(formula, str):
        raise FormulaError(f"formula must be a string such as '~ age', not a {type(formula).__name__}.")
    require_proportion("gamma", gamma, zero=True, one=True)
    require_proportion("level", level)
    panel = as_panel(data)
    require_actions(panel)
    if not panel.has_rewards:
        raise DataError("This Panel has no reward, so an action has no effect to estimate. Set reward= to the outcome.")
    require_multiple_clusters(panel)
    horizon = infer_horizon(panel.rows)
    reference_code = resolve_reference_action(panel.rows, panel.schema, reference)
    evaluator = get_value_evaluator(
        AnalysisContext(panel, seed), EvaluationConfig(gamma=gamma, horizon=horizon, seed=seed)
    )
    config = EffectsConfig(formula, reference_code, float(gamma), horizon, float(level), seed)
    return estimate_projected_effects(evaluator.models, config)
