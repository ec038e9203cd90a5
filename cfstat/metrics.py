"""The public estimators of fairness and value: `cf_metric`, `policy_value` and `value_difference`."""

from typing import Any

from cfstat.core.parallel import Executor
from cfstat.core.progress import show_progress
from cfstat.estimation.audited_policy import list_transition_fits
from cfstat.estimation.context import AnalysisContext
from cfstat.estimation.fairness.in_environment import estimate_fairness_in_environment
from cfstat.estimation.fairness.interference import require_no_interference
from cfstat.estimation.fairness.on_data import estimate_fairness_on_data
from cfstat.estimation.fairness.result import Fairness
from cfstat.estimation.options import require_interval_options, require_transitions, require_value_options
from cfstat.estimation.value.evaluator import EvaluationConfig
from cfstat.estimation.value.result import JointValueEstimate, Value
from cfstat.estimation.value.simulated import estimate_values_in_environment
from cfstat.optimization.search import get_value_evaluator
from cfstat.policies.adapters import as_actor
from cfstat.policies.learning import require_decisions, resolve_panel
from cfstat.policies.objective import resolve_objective
from cfstat.simulation import Environment
from cfstat.transitions.fitting import require_levels, require_multiple_clusters


@show_progress("Measuring fairness")
def cf_metric(
    policy: Any,
    on: Any,
    *,
    level: float = 0.95,
    draws: int = 100,
    people: int = 10_000,
    horizon: int | None = None,
    seed: int = 0,
    n_jobs: int = 1,
    scheduler: Any = None,
) -> Fairness:
    """The share of decisions that would have been different had the person belonged to another group.

    It is taken for the pair of levels where it is largest. On data, every world shares the logged actions; in an
    environment, the policy's own. These are different quantities. In `Fairness.cumulative`, each world follows its own
    earlier actions, on data and in an environment alike.

    Parameters
    ----------
    policy : Policy, action label, callable, fitted classifier or object with ``act``
        An action's label gives that action to everyone for whom it is allowed.
        A classifier's decision is what `predict` returns for the current row, or else its `predict_proba`.
        A function gets a table of people's histories up to the decision, and returns an action or probabilities
        (one column for each action) for each row, or for each person's last row.
    on : Panel, DataFrame or Environment
    level : float
        The confidence level of the interval.
    draws : int
        On data, the number of bootstrap replicates.
    people, horizon : int
        In an environment, the number of simulated people and of decisions for each.
    seed : int
    n_jobs : int
        The number of workers for the bootstrap replicates.
    scheduler : str or dask.distributed.Client, optional
        A Dask scheduler's address, or a client, whose workers then run the replicates.

    Returns
    -------
    Fairness

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=300, seed=0)
    >>> cfstat.cf_metric(lambda history: (history["state"] > 0).astype(int), trial).conf_low > 0.3
    True
    """
    require_interval_options(level, draws)
    if isinstance(on, Environment):
        return estimate_fairness_in_environment(on, as_actor(policy, on.schema, seed), people, horizon, level, seed)
    panel = resolve_panel(on, policy)
    require_levels(panel)
    require_decisions(panel)
    with Executor(n_jobs, scheduler).connect() as executor:
        context = AnalysisContext(panel, seed, executor)
        audited = context.wrap_policy(policy)
        require_no_interference(audited.actor, panel.rows)
        model = context.get_evaluation_model(list_transition_fits([audited]), rewards=False)
        return estimate_fairness_on_data(model, [audited], draws, level, executor)[0]


@show_progress("Valuing")
def policy_value(
    policy: Any,
    on: Any,
    *,
    method: str = "auto",
    gamma: float | None = None,
    horizon: int | None = None,
    level: float = 0.95,
    draws: int = 50,
    people: int = 10_000,
    seed: int = 0,
    n_jobs: int = 1,
    scheduler: Any = None,
) -> Value:
    """The mean discounted sum of the original rewards, from each person's first state.

    A policy that was learned from these people, or some of them, is valued out of fold.

    Parameters
    ----------
    policy : Policy, action label, callable or object with ``act``
        As for `cf_metric`.
    on : Panel, DataFrame or Environment
    method : {"auto", "rollout", "fqe", "dr"}
        On data. "auto" is cross-fitted and doubly robust, with cumulative importance weights where they are stable and
        marginalised ones otherwise. "dr" always takes cumulative weights. Both use the Panel's `propensity` column if
        there is one. "fqe" is fitted Q evaluation, and "rollout" simulates the policy in a learned environment.
    gamma : float, optional
        The discount factor; by default the one for which the policy was optimized, or else 0.9.
    horizon : int, optional
        The number of rewards; by default the policy's own `horizon`, or else that of the data or the environment.
    level : float
    draws : int
        For the method "rollout", the number of bootstrap replicates.
    people : int
        In an environment, the number of simulated people.
    seed : int
    n_jobs, scheduler
        As for `cf_metric`.

    Returns
    -------
    Value

    Examples
    --------
    >>> import cfstat
    >>> design = cfstat.linear_design()
    >>> policy = cfstat.fit_policy(cfstat.simulate(design, people=300, seed=0), tolerance=None)
    >>> round(cfstat.policy_value(policy, design).estimate)
    3
    """
    require_interval_options(level, draws)
    with Executor(n_jobs, scheduler).connect() as executor:
        return _estimate_values([policy], on, method, gamma, horizon, draws, people, seed, executor).get_value(0, level)


@show_progress("Valuing")
def value_difference(
    policy: Any,
    other: Any,
    on: Any,
    *,
    method: str = "auto",
    gamma: float | None = None,
    horizon: int | None = None,
    level: float = 0.95,
    draws: int = 50,
    people: int = 10_000,
    seed: int = 0,
    n_jobs: int = 1,
    scheduler: Any = None,
) -> Value:
    """The value of `policy` minus that of `other`, paired on the same people. Parameters are as for `policy_value`.

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=300, seed=0)
    >>> cfstat.value_difference(cfstat.fit_policy(trial), cfstat.fit_behaviour(trial), trial).conf_low > 0
    True
    """
    require_interval_options(level, draws)
    with Executor(n_jobs, scheduler).connect() as executor:
        return _estimate_values([policy, other], on, method, gamma, horizon, draws, people, seed, executor).get_value(
            0, level, minus=1
        )


def _estimate_values(
    policies: list[Any],
    on: Any,
    method: str,
    gamma: float | None,
    horizon: int | None,
    draws: int,
    people: int,
    seed: int,
    executor: Executor,
) -> JointValueEstimate:
    """Return the joint estimate for `policies`. The other arguments are those of `policy_value`."""
    gamma, horizon = resolve_objective(policies, gamma, horizon)
    require_value_options(method, gamma, horizon)
    if isinstance(on, Environment):
        actors = [as_actor(policy, on.schema, seed) for policy in policies]
        return estimate_values_in_environment(on, actors, people, horizon, gamma, seed)
    panel = resolve_panel(on, *policies)
    require_multiple_clusters(panel)
    require_transitions(panel, horizon)
    context = AnalysisContext(panel, seed, executor)
    audited = [context.wrap_policy(policy) for policy in policies]
    config = EvaluationConfig(method, gamma, horizon, seed)
    return get_value_evaluator(context, config, list_transition_fits(audited)).estimate_values(audited, draws)
