"""Time each table type, policy type and analysis, from Python and from the command line."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from measure import Metrics, run_cfstat, time_call
from shape_jobs import warm_up_caches

import cfstat

STATES = ["pain", "sleep"]
# Panel keyword arguments, and the equivalent command-line options.
PANEL_OPTIONS: dict[str, tuple[dict[str, Any], str]] = {
    "clusters and weights": ({"cluster": "site", "weights": "weight"}, "--cluster site --weights weight"),
    "covariates and context": ({"covariates": "age", "context": "load"}, "--covariates age --context load"),
    "a causal order and a resolving state": (
        {"order": STATES, "resolving": "pain"},
        "--order pain --order sleep --resolving pain",
    ),
}
POLICY_OPTIONS: dict[str, tuple[dict[str, Any], str]] = {
    "a tree": ({"form": "tree"}, "--form tree"),
    "a budget": ({"budget": {"therapy": 0.2}}, "--budget therapy 0.2"),
    "a horizon": ({"horizon": 5}, "--horizon 5"),
    "the bounded policy": ({}, ""),
}


def time_features(person_count: int, seed: int) -> Metrics:
    warm_up_caches("lm")
    rng = np.random.default_rng(seed)
    design = cfstat.clinic_design()
    data, logs = (cfstat.simulate(design, person_count, horizon=5, seed=seed + i) for i in (0, 1))
    person_ids = data["id"].to_numpy()
    data = data.assign(
        site=person_ids % 30, weight=rng.uniform(1, 3, person_count)[person_ids], load=rng.normal(size=len(data))
    )
    data["age"] = rng.uniform(20, 80, person_count)[person_ids]
    first_decisions = data[data["t"] == 0]
    for name, table in {"data": data, "logs": logs, "first": first_decisions}.items():
        table.to_csv(f"{name}.csv", index=False)
    metrics: Metrics = {}

    def record_timing(name: str, call: Callable[[], Any], command: str = "") -> Any:
        result, metrics[name] = time_call(call)
        if command:
            metrics[name]["command"] = run_cfstat(*command.split(), working_directory=".")["wall"]
        return result

    def make_panel(**roles: Any) -> cfstat.Panel:
        # a new Panel each time, because it caches model searches
        return cfstat.Panel(data, state=STATES, **roles)

    def write_audit_page(table: cfstat.Panel) -> None:
        cfstat.audit(table).to_html("page.html")

    state_options = "--state pain --state sleep"
    for name, (roles, options) in PANEL_OPTIONS.items():
        command = f"fit data.csv {state_options} {options} -o policy.cfstat"
        record_timing(f"Fit with {name}", partial(cfstat.fit_policy, make_panel(**roles)), command)
    for name, (policy_arguments, options) in POLICY_OPTIONS.items():
        command = f"fit data.csv {state_options} {options} -o policy.cfstat"
        policy = record_timing(f"Fit {name}", partial(cfstat.fit_policy, make_panel(), **policy_arguments), command)
    record_timing(
        "Frontier", partial(cfstat.frontier, make_panel()), f"frontier data.csv {state_options} -o frontier.csv"
    )
    record_timing(
        "Predict and explain", partial(policy.explain, logs), "predict policy.cfstat logs.csv --explain -o out.csv"
    )
    record_timing(
        "Transform", partial(policy.transitions.transform, logs), "transform policy.cfstat logs.csv -o out.csv"
    )
    record_timing("Monitor", partial(cfstat.monitor, policy, logs), "monitor policy.cfstat logs.csv")
    single_decision_panel = cfstat.Panel(first_decisions, t=None, state=STATES)
    record_timing(
        "Audit and page of single decisions",
        partial(write_audit_page, single_decision_panel),
        f"audit first.csv --t none {state_options} -o a.html",
    )
    audit = record_timing("Audit", partial(cfstat.audit, make_panel()))
    record_timing("Its paths", lambda: audit.fairness["unaware"].by_path)
    record_timing("Its hidden bias", lambda: audit.hidden_bias)
    record_timing(
        "Its page; as a command, all four",
        partial(audit.to_html, "page.html"),
        f"audit data.csv {state_options} -o a.html",
    )
    return {"rows": len(data), "calls": metrics}
