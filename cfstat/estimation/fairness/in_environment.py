"""The CF metrics in an environment, whose counterfactuals are known."""

from functools import partial

import numpy as np
import pandas as pd

from cfstat.core.errors import DataError
from cfstat.data.schema import Label, Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.fairness.flips import build_flip_table
from cfstat.estimation.fairness.interference import require_no_interference
from cfstat.estimation.fairness.rates import ActionRates
from cfstat.estimation.fairness.result import Breakdowns, Disagreement, Fairness, build_disagreement
from cfstat.estimation.fairness.world_tables import compute_world_probabilities
from cfstat.estimation.intervals import compute_step_limits, compute_symmetric_interval
from cfstat.policies.adapters import Actor
from cfstat.simulation import Environment
from cfstat.simulation.rollout import collect_trajectories
from cfstat.transitions.metric import compute_pair_distances, has_variation


def estimate_fairness_in_environment(
    environment: Environment, actor: Actor, person_count: int, horizon: int | None, level: float, seed: int
) -> Fairness:
    """Simulate `person_count` people for whom `actor` decides, and compare their worlds."""
    schema = environment.schema
    factual, shared_tables = environment.simulate_worlds(actor.advance, person_count, horizon, seed)
    require_no_interference(actor, factual)
    runs = (
        environment.run_policy(actor.advance, person_count, horizon, seed, code) for code in range(len(schema.levels))
    )
    shared = compute_world_probabilities(actor, shared_tables)
    cumulative = compute_world_probabilities(
        actor, [collect_trajectories(run, include_final_state=False) for run in runs]
    )
    rates = cumulative.reshape(*cumulative.shape[:2], person_count, -1).mean(axis=3).transpose(2, 0, 1)
    rates = ActionRates(rates, np.full(len(schema.levels), person_count), is_per_person=True)
    method = f"In an environment, along {{}} own actions; {person_count:,} simulated people."
    return Fairness(
        **vars(_summarise_metric(shared, factual, schema, level, "cf_metric", method.format("the policy's"))),
        cumulative=_summarise_metric(cumulative, factual, schema, level, "cumulative", method.format("each world's")),
        by_action=rates.build_table(schema, level),
        constant=not (has_variation(shared) or has_variation(cumulative)),
        _list_flips=partial(build_flip_table, factual, schema, [shared]),
        _estimate_paths=_raise_paths_unavailable,
    )


def _summarise_metric(
    probabilities: Array, factual: Trajectories, schema: Schema, level: float, term: str, method: str
) -> Disagreement:
    """Return the metric from `probabilities` of shape (worlds, actions, rows), with errors over people."""
    person_count = factual.people
    by_step = compute_pair_distances(probabilities).reshape(-1, person_count, len(factual) // person_count)
    by_person = by_step.mean(axis=2)

    def estimate_means(samples: list[Array]) -> pd.DataFrame:
        nonempty_indices = [index for index, sample in enumerate(samples) if len(sample)]
        means = np.array([samples[index].mean() for index in nonempty_indices])
        errors = np.array(
            [samples[index].std() / np.sqrt(max(len(samples[index]) - 1, 1)) for index in nonempty_indices]
        )
        return pd.DataFrame(
            compute_symmetric_interval(means, errors, level, person_count - 1), index=nonempty_indices
        ).clip(0, 1)

    def select_worst_pair(samples: Array) -> Array:
        return samples[samples.sum(axis=1).argmax()]

    by_pair = estimate_means(list(by_person))
    by_time = estimate_means([select_worst_pair(by_step[:, :, step]) for step in range(by_step.shape[2])])
    by_time["simultaneous_low"] = compute_step_limits(by_time["estimate"].to_numpy(), np.array(person_count), level)
    by_group = estimate_means(
        [select_worst_pair(by_person[:, factual.level == level_code]) for level_code in range(len(probabilities))]
    )
    total = by_pair.loc[by_pair["estimate"].idxmax()]
    tables = Breakdowns(total, by_pair, by_time, by_time.iloc[:0], by_group)
    return build_disagreement(
        tables, schema, term=term, level=level, method=method, floor=0.0, plug_in=float(total["estimate"])
    )


def _raise_paths_unavailable(pair: tuple[Label, Label]) -> pd.DataFrame:
    raise DataError(
        "by_path is not available in an Environment, whose functions give all states at once. Call simulate(), and "
        "pass its table to cf_metric()."
    )
