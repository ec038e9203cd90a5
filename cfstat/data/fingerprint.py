"""Digests and sketches that identify a training table and its overlap with another, without storing rows or ids."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.data.trajectories import Array, Trajectories

_BUCKET_COUNT = 4096  # gives an estimated share a standard error of about 0.02
_BANDWIDTH = 0.5  # in standard deviations; rounding the data to 0.1 of one has little effect


def compute_fingerprint(rows: Trajectories) -> str:
    """Return the SHA-256 digest of the lengths and states of `rows`, followed by that of all other model inputs."""
    observations = rows.observations
    state_hash = hashlib.sha256(rows.lengths.astype(np.int64).tobytes())
    state_hash.update(np.ascontiguousarray(np.nan_to_num(observations.state)).data)
    remainder_hash = hashlib.sha256(
        np.packbits(np.isnan(observations.state)).tobytes() + np.packbits(rows.is_terminal).tobytes()
    )
    for array in (
        observations.action,
        rows.level,
        observations.time,
        observations.covariates[rows.first_rows],
        rows.recorded_reward,
    ):
        remainder_hash.update(np.nan_to_num(np.asarray(array, dtype=float), nan=np.pi).tobytes())
    if (observations.covariates[1:] != observations.covariates[:-1])[rows.has_next_row[:-1]].any():  # context
        remainder_hash.update(np.ascontiguousarray(observations.covariates).data)
    return state_hash.hexdigest() + remainder_hash.hexdigest()


def is_same_table(digest: str, rows: Trajectories) -> bool:
    """Return True if `digest` is the fingerprint of `rows`, or the prefix of it that covers the states."""
    return compute_fingerprint(rows).startswith(digest)


@dataclass(frozen=True, eq=False)
class CountSketch:
    """A count sketch of a table's decisions, used to estimate how many of them another table shares.

    A decision's key combines the person's level, the action history, and a projection of the states and reward, which
    is split between the two nearest grid points. Each key adds +1 or -1 to one bucket. Ids are not used.
    """

    scales: Array  # scales of the states and then the reward
    buckets: Array
    squared_norm: float  # the sum of each decision's squared contribution

    @classmethod
    def from_trajectories(cls, rows: Trajectories, scales: Array | None = None) -> CountSketch:
        """Sketch the decisions of `rows`. `scales` defaults to the standard deviations of the states and reward."""
        index = np.flatnonzero(rows.has_action)
        columns = [np.nan_to_num(column[index]) for column in (*rows.observations.state.T, rows.recorded_reward)]
        if scales is None:
            scales = np.array([column.std() or 1.0 for column in columns])
        direction = np.random.default_rng(0).uniform(1, 2, len(scales))
        direction /= np.linalg.norm(direction) * scales * _BANDWIDTH
        projection = np.zeros(len(index))
        for column, weight in zip(columns, direction):
            projection += column * weight
        action_hashes = _hash_values(rows.step * 1024 + rows.observations.action + 1)
        history_hash = np.cumsum(action_hashes)
        history_hash -= np.repeat(history_hash[rows.first_rows] - action_hashes[rows.first_rows], rows.lengths)
        key = history_hash[index] + _hash_values(-1 - rows.observations.z[index])
        grid_point = np.floor(projection)
        angle = (projection - grid_point) * np.pi / 2
        buckets = np.zeros(_BUCKET_COUNT)
        for offset, amplitude in enumerate((np.cos(angle), np.sin(angle))):
            key_hash = pd.util.hash_array(key + _hash_values(grid_point + offset))
            buckets += np.bincount(
                (key_hash % _BUCKET_COUNT).astype(np.intp),
                np.where(key_hash >> 63, amplitude, -amplitude),
                _BUCKET_COUNT,
            )
        return cls(scales, buckets, float(len(index)))

    def estimate_shared_decisions(self, rows: Trajectories) -> float:
        """Estimate the number of sketched decisions that are in `rows`; return 0 unless it is significant.

        With sketches A and B of n and m decisions, E|A/n - B/m|^2 = (1 - p)(n + m - 2 shared) / (n m), where p, the
        probability that two different decisions have the same key, follows from E|A|^2 = n + n(n - 1)p.
        """
        other = CountSketch.from_trajectories(rows, self.scales)
        n = self.squared_norm
        m = other.squared_norm
        if min(n, m) < 2:
            return 0.0
        collision_probability = np.clip((self.buckets @ self.buckets - n) / (n * (n - 1)), 0, 0.5)
        squared_differences = (self.buckets / n - other.buckets / m) ** 2 * n * m / (1 - collision_probability)
        shared_count = (n + m - squared_differences.sum()) / 2
        std_error = np.sqrt(2 / 3 * (squared_differences @ squared_differences)) / 2
        return float(min(shared_count, n, m)) if shared_count > tuning.TABLE_OVERLAP_Z * std_error else 0.0


def _hash_values(values: Array) -> Array:
    return pd.util.hash_array(values.astype(float) + 0.5)
