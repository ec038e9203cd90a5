"""Matrix operations that use the fastest BLAS and LAPACK routines for the shapes in this package."""

import numpy as np
lazy from scipy.linalg import lapack

from cfstat.data.trajectories import Array

# up to this row count, one pass over the right operand per row is faster than the copy that matmul makes
_MAX_VECMAT_ROWS = 3
_MIN_GIL_FREE_OUTPUT = 500  # with a smaller result matmul and vecmat hold the GIL, whereas dot releases it
_WORKSPACE_PER_COLUMN = 64  # enough for LAPACK to use its blocked algorithm


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right`, optimised for a `left` with few rows, such as one per action."""
    if len(left) * right.shape[-1] < _MIN_GIL_FREE_OUTPUT < left.shape[-1] and left.flags.forc and right.flags.forc:
        return np.array([np.dot(row, right) for row in left]) if len(left) <= _MAX_VECMAT_ROWS else np.dot(left, right)
    return np.asarray(np.vecmat(left, right) if len(left) <= _MAX_VECMAT_ROWS else left @ right)


def compute_qr(matrix: Array) -> tuple[Array, Array]:
    """Return the reduced QR decomposition, without the copies that take half of np.linalg.qr's time on a tall
    matrix.
    """
    if not (rank := min(matrix.shape)):
        return np.linalg.qr(matrix)
    packed, reflector_scales = lapack.dgeqrf(matrix, lwork=_WORKSPACE_PER_COLUMN * matrix.shape[1])[:2]
    triangle = np.triu(packed[:rank])
    return lapack.dorgqr(packed[:, :rank], reflector_scales, lwork=_WORKSPACE_PER_COLUMN * rank, overwrite_a=True)[
        0
    ], triangle


def invert_regularised(matrix: Array, diagonal: Array) -> Array:
    """Invert the positive definite `matrix + diag(diagonal)` by Cholesky decomposition, twice as fast as by LU."""
    regularised = matrix.copy()
    regularised.flat[:: len(regularised) + 1] += diagonal
    cholesky_factor, status = lapack.dpotrf(regularised.T, overwrite_a=True)
    if status:  # not positive definite after rounding, when features are collinear
        return np.linalg.inv(matrix + np.diag(diagonal))
    upper = lapack.dpotri(cholesky_factor, overwrite_c=True)[0]
    upper.flat[:: len(upper) + 1] /= 2
    return np.asarray(upper + upper.T)
