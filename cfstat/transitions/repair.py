"""Repair of a response model that fails a check, by forcing the extensions that address that check."""

from collections.abc import Callable
from dataclasses import replace

from cfstat.core.checks import Status
from cfstat.transitions.checks.residuals import check_reward_model, run_repairable_checks
from cfstat.transitions.checks.standardised import ResponseResiduals
from cfstat.transitions.problems import RegressionProblem
from cfstat.transitions.search import FORCE_BEST, FORCE_LARGEST
from cfstat.transitions.specification import ResponseSpecification

# Pairs of a failed check and the extension topic to force, in the order in which they are tried. A misspecified mean
# distorts the spread and the shape, but not conversely.
REMEDIES = (
    ("serial dependence", "past"),
    ("drift over time", "time"),
    ("residual mean", "mean"),
    ("residual spread", "spread"),
    ("residual distribution", "shape"),
    ("residual distribution", "spread"),
    ("reward model", "mean"),
    ("reward model", "time"),
)


def repair_specification(
    select_specification: Callable[[dict[str, int]], ResponseSpecification],
    requested: ResponseSpecification,
    problem: RegressionProblem,
    seed: int,
) -> ResponseSpecification:
    """Return the specification selected for `problem`, extended to repair the checks that it fails.

    `select_specification` repeats the selection with the given forced topics. A formula or additive noise that
    `requested` fixes is not changed. A remedy is kept if it lowers the sum of size / limit over the failed checks.
    """
    specification = replace(select_specification({}), repairs=() if requested.is_auto_selected else None)
    is_reward = problem.name == problem.source.schema.reward
    topics = ["past", "time", "mean"] * requested.is_auto_selected + ["spread", "shape"] * (
        requested.noise != "additive" and not is_reward
    )
    if not topics or specification.is_deterministic:
        return specification

    def get_failures(candidate: ResponseSpecification) -> dict[str, float]:
        return problem.get_or_compute(("failures", candidate, seed), lambda: compute_failures(candidate))

    def compute_failures(candidate: ResponseSpecification) -> dict[str, float]:
        residuals = ResponseResiduals.from_equation(candidate.create_fitter(problem).fit(), candidate, problem, seed)
        checks = [check_reward_model(residuals)] if is_reward else run_repairable_checks(residuals)
        return {check.check: check.size / check.limit for check in checks if check.status == Status.FAIL}

    failures = get_failures(specification)
    forced_topics: dict[str, int] = {}
    for force_level in (FORCE_BEST, FORCE_LARGEST):
        for check, topic in REMEDIES:
            if check in failures and topic in topics and forced_topics.get(topic) != force_level:
                extended = select_specification(forced_topics | {topic: force_level})
                if sum((remaining_failures := get_failures(extended)).values()) < sum(failures.values()):
                    specification = replace(
                        extended, repairs=tuple(dict.fromkeys((*(specification.repairs or ()), check)))
                    )
                    failures = remaining_failures
                    forced_topics = forced_topics | {topic: force_level}
    return specification
