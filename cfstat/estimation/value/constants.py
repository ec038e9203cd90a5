"""The constant policies with which a policy is compared."""

from collections.abc import Sequence

import numpy as np

from cfstat.data.trajectories import Trajectories
from cfstat.estimation.value.result import JointValueEstimate
from cfstat.estimation.value.support import SUPPORT_DOUBTS


def list_logged_actions(rows: Trajectories) -> list[int]:
    """Return the codes of the actions that occur in `rows`, in decreasing order of their weighted counts."""
    counts = np.bincount(
        rows.observations.action[rows.has_action], rows.sampling_design.weights[rows.person[rows.has_action]]
    )
    return [int(code) for code in np.argsort(-counts, kind="stable") if counts[code]]


def is_within_support(estimate: JointValueEstimate, policy: int) -> bool:
    """Return True if the policy at index `policy` fails no check of support."""
    return SUPPORT_DOUBTS.isdisjoint(estimate.policy_doubts[policy])


def list_supported_policies(estimate: JointValueEstimate, candidates: Sequence[int]) -> list[int]:
    """Return the indices in `candidates` whose policies stay within the data's support, or else the first."""
    return [index for index in candidates if is_within_support(estimate, index)] or [candidates[0]]


def select_best_constant(estimate: JointValueEstimate, candidates: Sequence[int]) -> int:
    """Return the index of the highest estimated value among the supported `candidates`."""
    return max(list_supported_policies(estimate, candidates), key=lambda index: estimate.estimates[index, 0])
