"""The likelihoods of discrete responses: multinomial logit and ordered probit."""

from functools import cache, cached_property, partial
from itertools import combinations

import numpy as np
lazy from scipy.special import ndtr, ndtri

from cfstat import tuning
from cfstat.data.trajectories import Array
from cfstat.learners.linear import OrthonormalDesign
from cfstat.learners.newton import DesignOperator, LikelihoodFit, maximise_concave_likelihood, maximise_likelihood

_MIN_PROBABILITY = 1e-300
MAX_NORMAL_SCORE = 35.0  # a normal score beyond which probabilities underflow


@cache
def build_sum_contrasts(class_count: int) -> Array:
    """Return an orthonormal basis of the logits that sum to 0, so that a ridge penalty is symmetric in the classes."""
    return np.linalg.qr(np.eye(class_count)[:, :-1] - 1 / class_count)[0]


def softmax(logits: Array) -> Array:
    """Return class probabilities for `logits` of shape (classes, rows)."""
    odds = logits - logits.max(axis=0)
    np.exp(odds, out=odds)
    odds /= odds.sum(axis=0)
    return odds


def fit_multinomial(
    columns: DesignOperator,
    outcome: Array,
    class_count: int,
    allowed: Array | None = None,
    penalty: Array | float = 0.0,
) -> LikelihoodFit:
    """Fit P(class | x) = softmax(B x) over the classes in the mask `allowed`;
    `compute_multinomial_coefficients` returns B.
    """
    penalties = np.tile(np.full(columns.column_count, tuning.PRIOR_PRECISION) + penalty, class_count - 1)
    likelihood = partial(_MultinomialLikelihood, columns, outcome, class_count, allowed)
    return maximise_concave_likelihood(likelihood, np.zeros(len(penalties)), penalties)


class _MultinomialLikelihood:
    def __init__(
        self, columns: DesignOperator, outcome: Array, class_count: int, allowed: Array | None, parameters: Array
    ):
        self._columns = columns
        self._outcome = outcome
        self._basis = build_sum_contrasts(class_count)
        logits = np.ascontiguousarray(columns.multiply(compute_multinomial_coefficients(parameters, class_count).T).T)
        self._probabilities = softmax(logits if allowed is None else np.where(allowed, logits, -np.inf))
        self.log_likelihood = float(
            columns.weights @ np.log(self._probabilities[outcome, np.arange(len(outcome))] + _MIN_PROBABILITY)
        )

    def compute_gradient(self, row_weights: Array | float) -> Array:
        scores = (self._basis.T.take(self._outcome, axis=1) - self._basis.T @ self._probabilities) * row_weights
        return self._columns.compute_moment(scores.T).T.ravel()

    def compute_information(self) -> Array:
        """Return the Fisher information matrix.

        The covariance of the class indicators is the sum over pairs of p_j p_k (e_j - e_k) (e_j - e_k)'.
        """
        class_count = len(self._basis)
        width = self._columns.column_count
        blocks = np.zeros((class_count, class_count, width, width))
        for j, k in combinations(range(class_count), 2):
            blocks[j, k] = blocks[k, j] = -self._columns.compute_gram(self._probabilities[j] * self._probabilities[k])
        blocks[np.diag_indices(class_count)] = -blocks.sum(axis=1)
        rotated = np.tensordot(self._basis, np.tensordot(self._basis, blocks, (0, 1)), (0, 1))
        return rotated.swapaxes(1, 2).reshape((class_count - 1) * width, -1)


def compute_multinomial_coefficients(parameters: Array, class_count: int) -> Array:
    """Convert the contrast `parameters` to a coefficient matrix of shape (class_count, features)."""
    return build_sum_contrasts(class_count) @ parameters.reshape(class_count - 1, -1)


def clip_interval(bounds: Array) -> Array:
    """Clip lower and upper normal scores, of shape (2, rows), to +-FAR.

    An interval beyond FAR keeps a width of 1. With no width its mass would be 0 and its curvature would overflow.
    """
    return np.clip(bounds, [[-MAX_NORMAL_SCORE], [1 - MAX_NORMAL_SCORE]], [[MAX_NORMAL_SCORE - 1], [MAX_NORMAL_SCORE]])


def compute_normal_mass(lower: Array, upper: Array) -> Array:
    """Return P(lower < N(0, 1) < upper), accurately in both tails."""
    sign = np.where(lower > 0, -1.0, 1.0)
    return np.maximum(sign * (ndtr(sign * upper) - ndtr(sign * lower)), _MIN_PROBABILITY)


def compute_interval_derivatives(lower: Array, upper: Array, mass: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Return the derivatives of log(`mass`), where `mass` is `normal_mass(lower, upper)`.

    They are the first derivatives in `lower` and `upper`, then the negated second derivatives (lower, cross, upper).
    """
    mass = mass * np.sqrt(2 * np.pi)
    lower_ratio = np.exp(-(lower**2) / 2) / mass
    upper_ratio = np.exp(-(upper**2) / 2) / mass
    return (
        -lower_ratio,
        upper_ratio,
        lower_ratio * (lower_ratio - lower),
        -lower_ratio * upper_ratio,
        upper_ratio * (upper_ratio + upper),
    )


def fit_ordered_probit(
    location: OrthonormalDesign, scale: Array, offset: Array, outcome: tuple[Array, Array], smoothing: Array
) -> LikelihoodFit:
    """Fit P(y <= k) = Phi((cut_k - x'b - offset) / exp(s'g)) (McCullagh 1980) for b, g and the cutpoints.

    `outcome` holds the minimum and maximum possible class of each row, which differ if the row is censored.
    """
    location_count = location.column_count
    scale_count = scale.shape[1]
    class_count = int(outcome[1].max()) + 1
    counts = sum(np.bincount(class_bound, location.weights, class_count) for class_bound in outcome) + 1e-9
    initial_parameters = np.concatenate(
        [np.zeros(location_count + scale_count), ndtri(np.cumsum(counts)[:-1] / np.sum(counts))]
    )
    priors = [
        tuning.PRIOR_PRECISION + smoothing,
        np.full(scale_count, tuning.SCALE_PRIOR_PRECISION),
        np.zeros(class_count - 1),
    ]
    cutpoint_indices = np.array([outcome[0], outcome[1] + 1])
    return maximise_likelihood(
        partial(_ProbitLikelihood, location, scale, offset, cutpoint_indices),
        initial_parameters,
        np.concatenate(priors),
    )


class _ProbitLikelihood:
    """The ordered probit likelihood: for each row, the normal mass between the cutpoints at `cutpoint_indices`."""

    def __init__(
        self, location: OrthonormalDesign, scale: Array, offset: Array, cutpoint_indices: Array, parameters: Array
    ) -> None:
        self._location = location
        self._scale = scale
        self._cutpoint_indices = cutpoint_indices
        self.log_likelihood = -np.inf
        slopes, scale_coefficients, inner_cutpoints = np.split(
            parameters, [location.column_count, location.column_count + scale.shape[1]]
        )
        cutpoints = np.concatenate([[-np.inf], inner_cutpoints, [np.inf]])
        self._cutpoint_count = len(inner_cutpoints) + 2
        if (np.diff(cutpoints) > 0).all():
            log_scale = scale @ scale_coefficients
            self._precision = np.exp(-np.clip(log_scale, -tuning.MAX_LOG_SCALE, tuning.MAX_LOG_SCALE))
            self._scale = scale * (np.abs(log_scale) < tuning.MAX_LOG_SCALE)[:, None]  # a clipped scale has slope 0
            self._bounds = clip_interval(
                (cutpoints[cutpoint_indices] - location.multiply(slopes) - offset) * self._precision
            )
            self._mass = compute_normal_mass(*self._bounds)
            self.log_likelihood = float(location.weights @ np.log(self._mass))

    @cached_property
    def _derivatives(self) -> tuple[Array, ...]:
        return compute_interval_derivatives(self._bounds[0], self._bounds[1], self._mass)

    def compute_gradient(self, row_weights: Array | float) -> Array:
        slopes = np.array(self._derivatives[:2]) * row_weights
        location = self._location.compute_moment(-self._precision * slopes.sum(axis=0))
        weighted = slopes * self._location.weights
        return np.concatenate(
            [location, -(self._bounds * weighted).sum(axis=0) @ self._scale, self._sum_by_cutpoint(weighted)]
        )

    def compute_information(self) -> Array:
        """Return the Gauss-Newton information matrix, which omits the second derivatives of the interval bounds."""
        lower_curvature, cross_curvature, upper_curvature = self._derivatives[2:]
        precision = self._precision
        cutpoint_count = self._cutpoint_count
        location = self._location
        scale = self._scale
        lower, upper = self._bounds
        cutpoint_indices = self._cutpoint_indices
        location_derivatives = -precision * np.array(
            [lower_curvature + cross_curvature, cross_curvature + upper_curvature]
        )
        scale_derivatives = -np.array(
            [lower_curvature * lower + cross_curvature * upper, cross_curvature * lower + upper_curvature * upper]
        )
        weighted = scale.T * location.weights
        location_block = location.compute_gram(np.maximum(-precision * location_derivatives.sum(axis=0), 0))
        location_scale_block = location.compute_moment((scale.T * -(self._bounds * location_derivatives).sum(axis=0)).T)
        location_cut_block = sum(
            location.compute_binned_moments(precision * x, indices, cutpoint_count)
            for x, indices in zip(location_derivatives, cutpoint_indices)
        )
        scale_block = (weighted * -(self._bounds * scale_derivatives).sum(axis=0)) @ scale
        scale_cut_block = np.reshape(
            [self._sum_by_cutpoint(scale_derivatives * column) for column in weighted], (-1, cutpoint_count - 2)
        )
        curvatures = np.array([[lower_curvature, cross_curvature], [cross_curvature, upper_curvature]]) * (
            precision**2 * location.weights
        )
        cut_block = np.bincount(
            (cutpoint_count * cutpoint_indices[:, None] + cutpoint_indices).ravel(),
            curvatures.ravel(),
            cutpoint_count**2,
        )
        location_cut_block = np.asarray(location_cut_block)[:, 1:-1]
        cut_block = cut_block.reshape(cutpoint_count, cutpoint_count)[1:-1, 1:-1]
        return np.block(
            [
                [location_block, location_scale_block, location_cut_block],
                [location_scale_block.T, scale_block, scale_cut_block],
                [location_cut_block.T, scale_cut_block.T, cut_block],
            ]
        )

    def _sum_by_cutpoint(self, slopes: Array) -> Array:
        """Sum `slopes`, shape (2, rows), times the row precisions for each finite cutpoint."""
        return np.bincount(self._cutpoint_indices.ravel(), (slopes * self._precision).ravel(), self._cutpoint_count)[
            1:-1
        ]
