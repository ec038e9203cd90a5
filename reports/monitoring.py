"""Study of `monitor`: its false alarm rate, and its power to detect a shift in the effect of z on a state."""

import math
from dataclasses import replace

import numpy as np
import studies

import cfstat
from cfstat.data import decode_trajectories, encode_panel
from cfstat.monitoring.drift_checks import run_drift_checks
from cfstat.monitoring.overrides import check_overrides
from cfstat.simulation.rollout import collect_trajectories

SHIFT = 0.3
SITE_COUNT = 30
POLICIES = {
    "unbounded": {"tolerance": None},
    "full": {"method": "full"},
    "unaware": {"method": "unaware"},
    "bounded": {},
    "tree": {"form": "tree"},
}
DESIGNS = ("linear", "root", "clinic", "spread", "bent", "discrete", "trait", "delay", "jump", "sites")
# Each entry is (design, training person count, policy, fraction of --replications). Bounded policies are slow to fit.
CELLS = [
    *((design, 500, policy, 1) for design in DESIGNS for policy in ("unbounded", "unaware")),
    *((design, people, "unbounded", 1) for people in (200, 2000) for design in ("linear", "clinic")),
    *((design, 500, "full", 1) for design in ("linear", "clinic")),
    *((design, 500, "bounded", 0.25) for design in ("linear", "spread", "discrete")),
    ("linear", 500, "tree", 0.25),
]


def build_sites_design():
    """Return the linear design with a site effect on the state; each table draws new sites."""
    linear = cfstat.linear_design()

    def compute_initial_state(z, u):
        site = 0.2 * u[np.arange(len(z)) % SITE_COUNT, 1]
        return np.column_stack([linear.initial(z, u[:, 0]) + site, site])

    return replace(
        linear,
        initial=compute_initial_state,
        transition=lambda s, a, z, u: np.column_stack([linear.transition(s[:, 0], a, z, u[:, 0]) + s[:, 1], s[:, 1]]),
        reward=lambda s, a, z, u: linear.reward(s[:, 0], a, z, u),
        hidden=("site",),
    )


def build_shifted_design(design, function_name, level, shift):
    """Return `design` with the first state's noise shifted by `shift` for `level`, in "initial" or "transition"."""

    def call_with_shifted_noise(*arguments):
        *inputs, z, u = arguments
        u.reshape(len(z), -1)[:, 0] += shift * (z == level)
        return getattr(design, function_name)(*inputs, z, u)

    return replace(design, **{function_name: call_with_shifted_noise})


def simulate_deployment(design, policy, person_count, seed, override_share=0.0):
    """Simulate a table under `policy`, with a fraction `override_share` of the actions drawn uniformly at random."""

    def advance(previous, memory, current):
        memory, probabilities = policy.advance(previous, memory, current)
        return memory, (1 - override_share) * probabilities + override_share / len(probabilities)

    return decode_trajectories(
        collect_trajectories(design.run_policy(advance, person_count, None, seed), include_final_state=True),
        design.schema,
    )


def find_failed_checks(policy, table):
    """Return the names of the failed checks. Without a bound the slow CF metric can only warn, so it is skipped."""
    if policy.bound is not None:
        checks = cfstat.monitor(policy, table).checks.itertuples()
    else:
        panel = encode_panel(table, policy.schema)
        checks = [check for check, _ in (*run_drift_checks(policy, panel, 0), check_overrides(policy, panel))]
    return [check.check for check in checks if check.status == "fail"]


def run_replication(task):
    name, person_count, policy_name, seed = task
    rng = np.random.default_rng(seed)
    design = build_sites_design() if name == "sites" else getattr(cfstat, f"{name}_design")()

    def add_survey_columns(table):
        ids = table["id"].to_numpy()
        return table.assign(site=ids % SITE_COUNT, weight=rng.uniform(0.5, 2, ids.max() + 1)[ids])

    roles = {"cluster": "site", "weights": "weight"} if name == "sites" else {}
    trial = cfstat.Panel(
        add_survey_columns(cfstat.simulate(design, person_count, seed=seed)), state=list(design.states), **roles
    )
    policy = cfstat.fit_policy(trial, **POLICIES[policy_name])
    level = rng.choice(design.levels)
    shift = rng.choice([-SHIFT, SHIFT])
    batches = {
        "same_100": (design, 100, 0.1),
        "same_500": (design, 500, 0.0),
        "moved": (build_shifted_design(design, "transition", level, shift), 500, 0.0),
    }
    if policy.bound is None:
        batches |= {
            "same_2000": (design, 2000, 0.0),
            "first": (build_shifted_design(design, "initial", level, shift), 500, 0.0),
        }
    row = {"design": name, "people": person_count, "policy": policy_name, "constant": policy.is_constant, "causes": []}
    for index, (batch, (batch_design, batch_size, override_share)) in enumerate(batches.items(), 1):
        failed_checks = find_failed_checks(
            policy,
            add_survey_columns(
                simulate_deployment(batch_design, policy, batch_size, seed + index * 10**7, override_share)
            ),
        )
        row |= {batch: float(bool(failed_checks)), "causes": row["causes"] + failed_checks * batch.startswith("same")}
    return [row]


def main():
    arguments = studies.parse_arguments(__doc__, 16, seed={"type": int, "default": 500_000})
    tasks = [
        (design, person_count, policy, arguments.seed + 1000 * index + replication)
        for index, (design, person_count, policy, share) in enumerate(CELLS)
        for replication in range(math.ceil(share * arguments.replications))
    ]
    results = studies.run_study("monitoring", run_replication, tasks, arguments)
    columns = {"% moved": "moved", "% first state moved": "first"}
    columns |= {f"% unchanged, {batch_size}": f"same_{batch_size}" for batch_size in (100, 500, 2000)}
    unchanged = results.filter(like="same_").stack().dropna()
    causes = ", ".join(f"{name} {count}" for name, count in results["causes"].explode().value_counts().items())
    bounded = results[results["policy"].isin(["bounded", "tree"])]
    studies.write_page(
        "monitoring",
        f"""# Monitoring

Written by `{studies.format_command()}`. Each replication learns a policy from a new training table, deploys it, and passes its logs to `monitor`. The tables give the share of batches with an alarm from any check.

- An **unchanged** batch has 100, 500 or 2,000 new people from the same design. In that of 100, one action in ten is drawn by chance.
- In a **moved** batch of 500, one group's transitions of one state have moved by {SHIFT} standard deviations of that state's noise, which is less than {SHIFT} of the state's own. The group and the sign are drawn.
- In **first state moved**, only that group's first value has moved, so each person gives one observation of it.

The design "sites" is the linear one with {SITE_COUNT} clusters, which differ, and with sampling weights. Of the {len(bounded)} bounded policies and trees, {bounded["constant"].sum()} are constant. For the other policies the CF metric cannot fail, and is not computed.

Of all {len(unchanged):,} unchanged batches, {unchanged.mean():.1%} raised an alarm. The checks that failed in them were: {causes or "none"}.

## By the size of the training table

{studies.format_summary(results, ["people"], **columns)}

## By policy, with 500 training people

{studies.format_summary(results[results["people"] == 500], ["policy"], **columns)}

## By cell

A cell has few replications, so its shares are rough.

{studies.format_summary(results, ["design", "people", "policy"], **columns)}
""",
    )


if __name__ == "__main__":
    main()
