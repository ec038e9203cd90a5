"""`fit_policy`: learn the published method's policy, then constrain it to a tree, a budget and a tolerance."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pandas.api.types import is_list_like

from cfstat.core.errors import DataError, require_choice, require_count
from cfstat.core.progress import show_progress
from cfstat.drift.baseline import DriftBaseline
from cfstat.estimation.context import AnalysisContext
from cfstat.learners.settings import resolve_model_settings
from cfstat.limits import MAX_DEPTH
from cfstat.optimization.config import PolicyConfig
from cfstat.optimization.gain_test import list_unrestricted_constants
from cfstat.optimization.search import ConstrainedPolicySearch
from cfstat.optimization.selection import finalise_policy, select_bounded_policy
from cfstat.policies import Policy
from cfstat.policies.learning import learn_policy, resolve_panel
from cfstat.policies.search_record import FairnessCertificate, SearchSpecification
from cfstat.transitions import TransitionFit, fit_transitions
from cfstat.transitions.fitting import require_levels


@show_progress("Learning the policy")
def fit_policy(
    data: Any,
    *,
    method: str = "fair",
    tolerance: float | None = 0.05,
    form: str = "auto",
    depth: int = 2,
    budget: Mapping[Any, float] | None = None,
    horizon: int | None = None,
    transitions: Any = "auto",
    model: Any = "lm",
    history: str = "auto",
    ignore: str | Sequence[str] = "auto",
    gamma: float = 0.9,
    seed: int = 0,
) -> Policy:
    """Learn the most valuable policy that can be shown to be fair, or else a constant.

    It keeps to the allowed actions, and passes over an action wherever the data give it next to no support.

    Parameters
    ----------
    data : Panel or DataFrame
    method : {"fair", "full", "unaware", "random"}
        "fair" reads the states that a person would have had in every level of z; "full" reads the states and z;
        "unaware" the states alone; "random" nothing.
    tolerance : float or None
        For "fair": the greatest upper end of the CF metric's 95% interval, along the logged actions and along each
        world's own. The policy is constant unless held-out people show that personalising pays. None gives the
        published method, with neither safeguard.
    form : {"auto", "tree"}
        With "tree", the policy is a decision tree over the states, each averaged over the worlds, and the covariates.
    depth : {1, 2, 3}
        Of the tree, at most.
    budget : dict, optional
        The greatest share of the decisions that an action may get, such as ``{"visit": 0.2}``.
    horizon : int, optional
        The number of decisions for each person, if that is fixed. Each stage then has a rule of its own.
    transitions : str, list of str, TransitionFit or Preprocessor
        For "fair": a formula as for `fit_transitions`, which is fitted with the same `model`; a fit; or a trained
        preprocessor.
    model : {"lm", "nn"}, LM, NN or a scikit-learn regressor
        The Q function: ridge regression on the states and their bends, or an MLP or the regressor on top of that.
    history : {"auto", "none"}
        With ``"auto"``, the policy also reads each person's last values and running means, if held-out people show
        that the past matters. A fair one does so only if its transition model does.
    ignore : "auto" or list of str
        States that the Q function does not read. They still help to rebuild the others, and rules still read them.
        With ``"auto"`` it reads all, and the tolerance decides how far it leans on each.
    gamma : float
        The discount: below 1, or with a horizon up to 1.
    seed : int

    Returns
    -------
    Policy

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=200, seed=0)
    >>> policy = cfstat.fit_policy(trial)
    >>> policy.is_constant, 0 < policy.bound.conf_high <= 0.05
    (False, True)
    """
    config = create_policy_config(
        method=method,
        tolerance=tolerance,
        form=form,
        depth=depth,
        budget=budget,
        horizon=horizon,
        transitions=transitions,
        model=model,
        history=history,
        ignore=ignore,
        gamma=gamma,
    )
    return learn_configured_policy(AnalysisContext(resolve_panel(data, transitions), seed), config)


def create_policy_config(
    *, form: str = "auto", depth: int = 2, model: Any = "lm", ignore: str | Sequence[str] = "auto", **arguments: Any
) -> PolicyConfig:
    """Return the configuration for keyword arguments of `fit_policy`, other than `seed`."""
    require_choice("form", form, ("auto", "tree"))
    require_count("depth", depth)
    if depth > MAX_DEPTH or (form != "tree" and depth != 2):
        raise DataError(f'depth={depth!r} needs form="tree", and may be from 1 to {MAX_DEPTH}.')
    is_auto = isinstance(ignore, str) and ignore == "auto"
    ignored = () if is_auto else tuple(ignore) if is_list_like(ignore) else (str(ignore),)
    tree_depth = int(depth) if form == "tree" else 0
    return PolicyConfig(depth=tree_depth, settings=resolve_model_settings(model), ignore=ignored, **arguments)


def learn_configured_policy(context: AnalysisContext, config: PolicyConfig) -> Policy:
    """Learn a policy from the table of `context`, with the summaries of that table that `monitor` needs."""
    policy = _learn_constrained_policy(context, config)
    panel = context.with_schema(policy.schema).panel
    return replace(policy, drift_baseline=DriftBaseline.from_panel(panel, policy.transitions, policy.seed))


def _learn_constrained_policy(context: AnalysisContext, config: PolicyConfig) -> Policy:
    """Learn the published method's policy, and then hold it to any tree depth, budget and tolerance."""
    config.require_compatible_panel(context.panel)
    learning = config.transitions, config.settings, config.history, config.ignore, config.gamma
    horizon = config.horizon and int(config.horizon)
    policy, panel = learn_policy(context.panel, config.method, *learning, horizon, context.seed)
    budget = config.encode_budget(panel)  # a transition fit may have given the actions other codes
    tolerance = config.bound_tolerance
    if policy.q_function is None or (tolerance is None and not config.depth and not budget):
        return policy
    fallback = list_unrestricted_constants(panel, [action for action, _ in budget])[0]
    specification = SearchSpecification(policy.q_function, config.depth, budget, tolerance=tolerance).with_fallback(
        fallback
    )
    search = ConstrainedPolicySearch.from_policy(replace(policy, search_specification=specification), context)
    if tolerance is None:
        return finalise_policy(search, search.build_policy(search.fit_unbounded_rule()), FairnessCertificate())
    require_levels(panel)
    return select_bounded_policy(search, tolerance, partial(_relearn_with_fewer_columns, config=config))


def _relearn_with_fewer_columns(context: AnalysisContext, config: PolicyConfig) -> Policy:
    """Learn on `context`, which lacks some columns. Given formulas may read those, so they are selected anew."""
    state_names = context.panel.schema.state_names
    transitions: Any = "auto"
    if isinstance(fit := config.transitions, TransitionFit):
        kept = (response for response in fit.specification.state if response.name in state_names)
        kinds: dict[str, Any] = {response.name: response.declared_type for response in kept if response.declared_type}
        transitions = fit_transitions(
            "auto", context.panel, model=fit.settings, history=fit.history, kinds=kinds, seed=fit.seed
        )
    ignored = tuple(name for name in config.ignore if name in state_names)
    return _learn_constrained_policy(context, replace(config, transitions=transitions, ignore=ignored))
