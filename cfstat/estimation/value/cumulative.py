"""The doubly robust estimator with cumulative importance weights (Jiang and Li 2016; Bang and Robins 2005).

    score = V_0(h_0) + sum over steps t of weight_t * (discount_t * (reward_t - R_t) / P(reward observed)
                                                       + (V_(t+1)(h_(t+1)) - C_t) / P(next visit attended)).

R and C are the reward and continuation terms of Q, and an unobserved term is 0.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from cfstat.data.trajectories import Array
from cfstat.estimation.value.q_function import QFunction
from cfstat.estimation.value.regression import gather_rows


class CumulativeWeights(NamedTuple):
    values: Array  # (rows,): normalised to a mean of 1 over the people at each step, and truncated
    mean_squares: Array  # (steps,): the number of people divided by the effective sample size


def compute_cumulative_weights(q_function: QFunction) -> CumulativeWeights:
    """Return the products of the importance ratios and follow-up weights. They are 0 after a missed decision."""
    models, rows = q_function.models, q_function.models.rows
    sampling_weights = rows.sampling_design.weights / rows.people
    values = np.zeros(len(rows))
    mean_squares = np.full(q_function.step_count, np.inf)
    products = np.ones(rows.people)
    has_ended = np.zeros(rows.people, dtype=bool)
    for step, (people, index) in enumerate(islice(rows.iterate_steps(), q_function.step_count)):
        factors = 1.0 * has_ended
        factors[people] = np.where(has_ended[people], 1.0, q_function.policy.ratios[index])
        products *= factors
        if not products.any():
            break
        products /= sampling_weights @ products
        mean_squares[step] = sampling_weights @ products**2
        # The variance of a mean that a few people dominate cannot be estimated, so the weights are truncated.
        truncated = np.minimum(products, max(np.sqrt(rows.people), 1 / (sampling_weights @ (products > 0))))
        values[index] = truncated[people] / (sampling_weights @ truncated) * ~has_ended[people]
        products[people] *= np.where(has_ended[people], 1.0, models.follow_up_weights[index])
        has_ended[people] |= rows.is_terminal[index]
    return CumulativeWeights(values, mean_squares)


def compute_cumulative_scores(q_function: QFunction, weights: Array) -> Array:
    """Return each person's doubly robust score, given the `weights` of the rows."""
    corrections = weights * compute_step_residuals(q_function, weights > 0)
    first_rows = q_function.models.rows.first_rows
    return np.asarray(q_function.predict_initial_values() + np.add.reduceat(corrections, first_rows))


def compute_step_residuals(q_function: QFunction, mask: Array) -> Array:
    """Return each row's out-of-fold temporal difference error at its own step. It is valid where `mask` is true."""
    models, rows = q_function.models, q_function.models.rows
    discounts = models.discounts[np.minimum(rows.step, q_function.step_count - 1)]
    residuals = discounts * models.reward_weights * models.reward_residuals
    has_continuation = mask & (rows.step < q_function.step_count - 1) & models.is_successor_due
    for fold, action, positions in models.folds.iterate_blocks(has_continuation):
        step = rows.step[positions]
        terms = gather_rows(models.continuation_features, positions) * q_function.continuation[fold, step, action]
        successors = np.minimum(positions + 1, len(rows) - 1)
        next_values = q_function.predict_values(fold, successors, step + 1) * ~rows.is_terminal[positions]
        residuals[positions] += terms[:, models.width :].sum(axis=1)
        residuals[positions] += models.follow_up_weights[positions] * (next_values - terms.sum(axis=1))
    return np.asarray(residuals)
