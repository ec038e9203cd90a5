"""Benchmarks on wide, long and discrete tables with default settings. They run on any release, for comparison."""

from collections.abc import Callable
from typing import Any

from measure import Metrics, get_peak_memory, time_call
from shape_jobs import build_environment, warm_up_caches

import cfstat


def simulate_table(people: int, seed: int, **shape: Any) -> tuple[Any, list[str]]:
    """Return a simulated table and its state names; `shape` overrides the arguments of `build_environment`."""
    environment = build_environment(
        **{"states": 1, "levels": 2, "actions": 2, "horizon": 10, "noise": "additive"} | shape
    )
    return cfstat.simulate(environment, people, seed=seed), list(environment.states)


def _prepare_fit(panel: cfstat.Panel) -> Callable[[], Any]:
    return lambda: cfstat.fit_transitions("auto", panel)


def _prepare_fit_and_audit(panel: cfstat.Panel) -> Callable[[], Any]:
    return lambda: cfstat.audit(panel, transitions=cfstat.fit_transitions("auto", panel))


def _prepare_audit(panel: cfstat.Panel) -> Callable[[], Any]:
    return lambda: cfstat.audit(panel, draws=20)


def _prepare_audit_and_page(panel: cfstat.Panel) -> Callable[[], Any]:
    return lambda: cfstat.audit(panel, draws=20).to_html("hard.html")


def _prepare_page(panel: cfstat.Panel) -> Callable[[], Any]:
    audit = cfstat.audit(panel)
    return lambda: audit.to_html("hard.html")


def _prepare_value_estimate(method: str) -> Callable[[cfstat.Panel], Callable[[], Any]]:
    def prepare(panel: cfstat.Panel) -> Callable[[], Any]:
        policy = cfstat.fit_policy(panel, method="unaware")
        return lambda: cfstat.policy_value(policy, panel, method=method)

    return prepare


CASES: dict[str, tuple[Callable[[cfstat.Panel], Callable[[], Any]], dict[str, Any]]] = {
    "20-states": (_prepare_fit_and_audit, {"people": 2000, "states": 20}),
    "50-states": (_prepare_audit, {"people": 250, "horizon": 5, "states": 50}),
    "12-levels": (_prepare_audit_and_page, {"people": 500, "horizon": 5, "levels": 12, "actions": 30}),
    "7-discrete": (_prepare_fit, {"people": 1000, "states": 7, "actions": 8, "noise": "discrete"}),
    "fqe-million": (_prepare_value_estimate("fqe"), {"people": 100_000}),
    "dr-million": (_prepare_value_estimate("dr"), {"people": 100_000}),
    "fqe-500-steps": (_prepare_value_estimate("fqe"), {"people": 100, "horizon": 500}),
    "dr-500-steps": (_prepare_value_estimate("dr"), {"people": 100, "horizon": 500}),
    "page": (_prepare_page, {"people": 2000}),
}


def time_case(name: str, seed: int) -> Metrics:
    """Time the entry `name` of CASES, excluding its setup."""
    prepare, shape = CASES[name]
    warm_up_caches("lm")
    data, states = simulate_table(seed=seed, **shape)
    return time_call(prepare(cfstat.Panel(data, state=states)))[1]


def time_given_policies(shape: dict[str, int], seed: int) -> Metrics:
    """Time an audit of three given policies, and its page, on a table of `shape`. Two are learned on another table."""
    _warm_up_given_policies()
    training, panel = (
        cfstat.Panel(data, state=states)
        for data, states in (simulate_table(seed=2 * seed + offset, **shape) for offset in (0, 1))
    )
    policies = {method: cfstat.fit_policy(training, method=method, tolerance=None) for method in ("fair", "unaware")}
    policies["function"] = lambda table: (table["x0"] > 1).astype(int)
    audit, audit_timing = time_call(lambda: cfstat.audit(panel, policies=policies))
    audit_timing["peak"] = get_peak_memory()
    page_timing = time_call(lambda: audit.to_html("given.html"))[1]
    return {"audit": audit_timing, "to_html": page_timing | {"peak": get_peak_memory()}}


def _warm_up_given_policies() -> None:
    """Run a tiny audit and its page to trigger deferred imports, so that timings exclude them."""
    data = cfstat.simulate(cfstat.linear_design(), 60, horizon=3)
    cfstat.audit(data, policies=cfstat.fit_policy(data, method="unaware"), draws=10).to_html("given.html")


def write_csv(people: int, seed: int) -> None:
    simulate_table(people, seed)[0].rename(columns={"x0": "state"}).to_csv(f"{people}.csv", index=False)


def time_read_panel(people: int) -> Metrics:
    simulate_table(50, 0)[0].to_csv("tiny.csv", index=False)
    cfstat.read_panel("tiny.csv", state="x0")
    return time_call(lambda: cfstat.read_panel(f"{people}.csv"))[1]


def time_parallel_audit(people: int, n_jobs: int) -> Metrics:
    warm_up_caches("lm")
    data, states = simulate_table(people, 0)
    audit, metrics = time_call(lambda: cfstat.audit(cfstat.Panel(data, state=states), n_jobs=n_jobs))
    return metrics | {"sum of the estimates": audit.tidy()["estimate"].sum()}
