"""`audit`: a pipeline that learns or names the policies, assesses their fairness, and compares their values."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pandas.api.types import is_scalar

from cfstat import tuning
from cfstat.auditing.assessment import assess_fairness
from cfstat.auditing.config import AuditConfig
from cfstat.auditing.result import Audit
from cfstat.auditing.value_comparisons import ValueComparisons
from cfstat.core.errors import DataError, format_list, require_choice, require_proportion
from cfstat.core.parallel import SERIAL, Executor, map_in_threads
from cfstat.core.progress import show_progress
from cfstat.data import Panel
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.options import require_interval_options, require_transitions, require_value_options
from cfstat.estimation.value.constants import list_logged_actions
from cfstat.learners.base import LM
from cfstat.learners.settings import resolve_model_settings
from cfstat.optimization.config import PolicyConfig
from cfstat.optimization.fitting import learn_configured_policy
from cfstat.policies import Policy
from cfstat.policies.behaviour import BehaviourModel
from cfstat.policies.constants import resolve_action_label
from cfstat.policies.learning import METHODS, resolve_panel
from cfstat.policies.objective import resolve_objective
from cfstat.transitions.fitting import require_levels


@show_progress("Auditing")
def audit(
    data: Any,
    *,
    policies: Any = None,
    reference: Any = None,
    transitions: Any = "auto",
    tolerance: float = 0.05,
    model: Any = "lm",
    history: str = "auto",
    behaviour: str = "auto",
    method: str = "auto",
    gamma: float | None = None,
    horizon: int | None = None,
    level: float = 0.95,
    draws: int = 100,
    seed: int = 0,
    n_jobs: int = 1,
    scheduler: Any = None,
) -> Audit:
    """Audit policies on logged data: how fair each is, what it is worth, and whether the data can tell.

    Parameters
    ----------
    data : Panel or DataFrame
    policies : dict, list or one policy, optional
        Any that `cf_metric` takes, by name. By default "fair", "full", "unaware" and "random" are learned from the
        data and compared with the "logged" behaviour. If the table has no reward, nothing is learned or valued, and
        the "logged" behaviour is assessed along with any that are given.
    reference : action label or str, optional
        An action, such as placebo, or the name of one of the policies. `Audit.comparisons` then also has each policy's
        "gain over reference".
    transitions : str, list of str, TransitionFit or Preprocessor
        For the fair policy that is learned. The evaluation model is always chosen from the data.
    tolerance : float
        The share of changed decisions that still counts as fair. The fair policy that is learned is held to it.
    model : {"lm", "nn"}, LM, NN or a scikit-learn regressor
    history : {"auto", "none"}
        For the policies that are learned, and the logged behaviour. The evaluation model always considers the past.
    behaviour : str
        The formula of the logged behaviour, as for `fit_behaviour`. The doubly robust value and the search for the
        fair policy use the same fit.
    method, gamma, horizon
        For the value, as for `policy_value`.
    level : float
        Of the intervals.
    draws : int
        Resamples of people for the CF metric; a value by "rollout" takes half as many.
    seed : int
    n_jobs : int
        Workers for the resamples, the policies that are learned, and their values. They change no result.
    scheduler : str or dask.distributed.Client, optional
        A Dask scheduler's address, or a client, whose workers then run the resamples.

    Returns
    -------
    Audit

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=300, seed=0)
    >>> cfstat.audit(trial).verdicts["unaware"]
    'unfair'
    """
    require_proportion("tolerance", tolerance, zero=True)
    require_interval_options(level, draws)
    require_choice("history", history, ("auto", "none"))
    named_policies = _name_policies(policies)
    panel = resolve_panel(data, transitions, *named_policies.values())
    gamma, horizon = resolve_objective(named_policies.values() if panel.has_rewards else (), gamma, horizon)
    require_value_options(method, gamma, horizon)
    require_levels(panel)
    require_transitions(panel, horizon)
    config = AuditConfig(
        tolerance=float(tolerance),
        method=method,
        gamma=float(gamma),
        horizon=horizon and int(horizon),
        level=float(level),
        draws=int(draws),
        seed=int(seed),
        reference=None if reference is None else str(reference),
    )
    _require_reference(config.reference, list(named_policies or (*METHODS, "logged")), panel)
    with Executor(n_jobs, scheduler).connect() as executor:
        context = AnalysisContext(panel, seed, executor, BehaviourModel(panel, behaviour, seed, history == "auto"))
        logged = {"logged": context.behaviour.policy}
        if not panel.has_rewards:
            named_policies = named_policies if "logged" in named_policies else logged | named_policies
        elif policies is None:
            named_policies = _learn_default_policies(context, config, transitions, model, history) | logged
        return run_audit(context, named_policies, config)


def run_audit(context: AnalysisContext, policies: dict[str, Any], config: AuditConfig) -> Audit:
    """Assess the fairness of `policies` on the table of `context`, and value them if it has rewards."""
    assessment = assess_fairness(context, policies, config)
    audited = assessment.diagnostics.audited
    comparisons = ValueComparisons(context, audited, config) if context.panel.has_rewards else None
    return Audit(policies, config, context, assessment, comparisons)


def _learn_default_policies(
    context: AnalysisContext, config: AuditConfig, transitions: Any, model: Any, history: str
) -> dict[str, Any]:
    """Return a policy for each of `METHODS`, by that name. The other arguments are those of `audit`."""
    policy_config = PolicyConfig(
        tolerance=config.tolerance,
        transitions=transitions,
        settings=resolve_model_settings(model),
        history=history,
        gamma=config.gamma if config.gamma < 1 else tuning.MAX_LEARNING_GAMMA,
    )
    is_thread_safe = isinstance(policy_config.settings, LM) and isinstance(transitions, str | list)
    configs = [replace(policy_config, method=method) for method in METHODS]
    executor = context.executor if is_thread_safe else SERIAL
    return dict(zip(METHODS, map_in_threads(partial(learn_configured_policy, context), configs, executor)))


def _require_reference(reference: str | None, policy_names: list[str], panel: Panel) -> None:
    actions = [str(panel.schema.actions[code]) for code in sorted(list_logged_actions(panel.rows))]
    if reference is not None and reference not in (*policy_names, *actions):
        raise DataError(
            f"reference={reference!r} is neither one of the policies {format_list(policy_names, 10)} nor one of the "
            f"logged actions {format_list(actions, 10)}."
        )
    if reference is not None and reference not in policy_names:
        resolve_action_label(panel.schema, panel.rows, list(map(str, panel.schema.actions)).index(reference))


def _get_default_name(policy: Any) -> str:
    if isinstance(policy, Policy):
        return policy.method
    return f"always {policy}" if is_scalar(policy) else getattr(policy, "__name__", type(policy).__name__)


def _name_policies(policies: Any) -> dict[str, Any]:
    """Return the `policies` argument as a dict by name; empty for None. Repeated default names are numbered."""
    if policies is None:
        return {}
    if isinstance(policies, Mapping):
        names = [str(name) for name in policies]
        values = list(policies.values())
    else:
        values = list(policies) if isinstance(policies, list | tuple) else [policies]
        defaults = [_get_default_name(policy) for policy in values]
        names = [name if defaults.count(name) == 1 else f"{name} {number}" for number, name in enumerate(defaults, 1)]
    if not names or len(set(names)) < len(names):
        raise DataError(f"policies must hold at least one policy, each under a name of its own; got {names}.")
    return dict(zip(names, values))
