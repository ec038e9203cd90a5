"""The checks of value estimates: their support, and their agreement with the observed returns."""

from collections.abc import Mapping

import numpy as np
lazy from scipy.special import stdtr

from cfstat import tuning
from cfstat.core.checks import Check, Deviation, get_status, grade_check
from cfstat.core.errors import format_list
from cfstat.data.trajectories import Trajectories
from cfstat.estimation.bootstrap import draw_bootstrap_weights, list_replicates
from cfstat.estimation.value.follow_up import estimate_observed_value

CHECK_NAME = "logged value"


def check_logged_value(rows: Trajectories, model_value: float, gamma: float, horizon: int, seed: int) -> Check:
    """Test `model_value`, the estimated value of the logged behaviour, against the mean observed return.

    The two errors are positively correlated, so the standard error of the observed mean alone is conservative for their
    difference.
    """
    sampling_design = rows.sampling_design
    observed_value, observed_share = estimate_observed_value(rows, gamma, horizon, sampling_design.weights)
    replicates = [
        estimate_observed_value(
            rows, gamma, horizon, sampling_design.weights * draw_bootstrap_weights(rows, seed, replicate)
        )[0]
        for replicate in list_replicates(tuning.VALUE_CHECK_REPLICATES)
    ]
    # The added terms allow for simulation error where returns have no noise.
    std_error = np.std(replicates, ddof=1) + 1e-3 * abs(observed_value) + 1e-12
    p_value = 2 * float(
        stdtr(
            min(sampling_design.degrees_of_freedom, tuning.VALUE_CHECK_REPLICATES - 1),
            -abs(model_value - observed_value) / std_error,
        )
    )
    offset = rows.compute_value_offset(gamma, horizon)
    location = f"{model_value + offset:.3g} against {observed_value + offset:.3g}"
    deviation = Deviation(abs(model_value - observed_value) / (std_error * np.sqrt(rows.people)), p_value, location)
    message_template = "The model's value of the logged behaviour is {:.2f} SD of a return from the observed mean"
    advice = "Other policies' values may be as biased. Try another method=, or look for a missing state."
    # Observed and missing rewards may legitimately differ, so the p-value is floored to give at most a warning.
    if observed_share < tuning.VALUE_CHECK_MIN_OBSERVED_SHARE:
        deviation = deviation._replace(p_value=max(p_value, 0.005))
        advice = (
            f"Only {observed_share:.0%} of the rewards were observed, which may explain it. If not, values are biased."
        )
    return grade_check(CHECK_NAME, [deviation], 0.1, message_template, advice, decisive=False)


def check_value_support(
    policy_doubts: Mapping[str, tuple[str, ...]], excluded_constants: Mapping[str, tuple[str, ...]]
) -> Check:
    """Fail if an audited policy's value is in doubt, and warn if a constant of a higher estimate was excluded.

    Both arguments map a policy's name to its doubts.
    """
    failed_policies = {name: doubts for name, doubts in policy_doubts.items() if doubts}
    sentences = [
        f"The value of {name!r} failed {format_list(doubts, len(doubts))}." for name, doubts in failed_policies.items()
    ]
    sentences += [
        f"{name!r} has a higher estimate than the best constant, and was excluded because it failed "
        f"{format_list(doubts)}."
        for name, doubts in excluded_constants.items()
    ]
    advice = "The data cannot confirm such a value. Restrict the actions with allowed=, or shorten horizon=."
    message = " ".join([*sentences, advice]) if sentences else "No value is in doubt. Nothing to do."
    status = get_status(bool(failed_policies), bool(excluded_constants))
    return Check("value support", status, message, float(len(failed_policies)), 0.0, False)
