"""Checks of the audited policies, and their observed action rates by group."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.checks import Check, Deviation, Status, get_status, grade_check
from cfstat.core.errors import format_list
from cfstat.core.random import create_rng
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, Trajectories
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.intervals import compute_symmetric_interval
from cfstat.estimation.value.rollout_estimator import RolloutEstimator
from cfstat.learners.mlp import NN
from cfstat.policies import Policy
from cfstat.policies.adapters import Actor
from cfstat.transitions.checks.statistics import ScoreTests
from cfstat.transitions.description import list_networks


class ActionDiagnostics:
    """Each policy's action probabilities at the logged decisions, on a sample of people if the table is large."""

    def __init__(
        self,
        rows: Trajectories,
        schema: Schema,
        audited: Mapping[str, AuditedPolicy],
        logged: Policy,
        seed: int,
        rollouts: RolloutEstimator | None = None,
    ) -> None:
        self.rows = rows.sample_people(tuning.POLICY_CHECK_ROWS, create_rng(seed, "actions"))
        self.schema = schema
        self._audited = audited
        self.index = index = self.rows.decision_rows
        self._behaviour = logged
        self._rollouts = rollouts
        self.probabilities = {
            name: audited_policy.actor.compute_probabilities(self.rows)[:, index]
            for name, audited_policy in audited.items()
        }
        self.logged = logged.compute_probabilities(self.rows)[:, index]
        self._behaviour_reads_actions = logged.history_features.reads_actions
        self._weights = self.rows.sampling_design.weights[self.rows.person[index]]
        self._logged_actions = self.rows.observations.action[index]
        self._has_previous_decision = np.r_[False, (np.diff(index) == 1) & (self.rows.step[index[1:]] > 0)]
        consecutive_rows = np.flatnonzero(rows.has_action[:-1] & rows.has_action[1:] & rows.has_next_row[:-1])
        self._switch_counts = np.zeros((len(schema.actions),) * 2)
        np.add.at(
            self._switch_counts,
            (rows.observations.action[consecutive_rows], rows.observations.action[consecutive_rows + 1]),
            1,
        )

    def estimate_action_rates(self, level: float) -> pd.DataFrame:
        """Return each action's share of decisions, by policy and observed group, with cluster-robust intervals."""
        rows = self.rows
        schema = self.schema
        tables = []
        person = rows.person[self.index]
        action_indicators = self._logged_actions == np.arange(len(schema.actions))[:, None]
        for name, probabilities in self.probabilities.items():
            probabilities = probabilities if self._audited[name].behaviour is None else action_indicators
            for code, world in enumerate(schema.world_labels):
                in_group = rows.level[person] == code
                *sums, counts = (
                    rows.sampling_design.sum_by_unit(person[in_group], row)
                    for row in (*probabilities[:, in_group], np.ones(in_group.sum()))
                )
                total = counts.sum() + 1e-300
                unit_count = int(np.count_nonzero(counts))
                rate = np.sum(sums, axis=1) / total
                std_error = (
                    np.sqrt(((sums - rate[:, None] * counts) ** 2).sum(axis=1) * unit_count / max(unit_count - 1, 1))
                    / total
                )
                interval = {
                    column: values.clip(0, 1)
                    for column, values in compute_symmetric_interval(rate, std_error, level, unit_count - 1).items()
                }
                tables.append(
                    pd.DataFrame({"policy": name, "group": world, "action": list(schema.actions), **interval})
                )
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def support(self) -> pd.DataFrame:
        """Each policy's effective share of the logged decisions, and its share of decisions on unsupported actions.

        The unsupported share is the greater of those along the logged trajectories and along the policy's rollouts.
        """
        records = []
        for name, audited_policy in self._audited.items():
            effective_share, logged_share = self._compute_logged_support(self.probabilities[name])
            on_policy_share = (
                self._compute_on_policy_unsupported_share(audited_policy.actor, self._rollouts)
                if audited_policy.behaviour is None
                else 0.0
            )
            records.append((name, effective_share, max(logged_share, on_policy_share)))
        return pd.DataFrame(records, columns=["policy", "effective_share", "unsupported_share"])

    def _compute_logged_support(self, probabilities: Array) -> tuple[float, float]:
        """Return the effective and unsupported shares for `probabilities` of shape (actions, decisions).

        If the behaviour model reads the last action, each decision is weighted by the policy's probability of that
        action.
        """
        logged_entries = (self._logged_actions, np.arange(len(self.index)))
        weights = self._weights
        if self._behaviour_reads_actions:
            weights = weights * np.where(self._has_previous_decision, np.roll(probabilities[logged_entries], 1), 1.0)
        importance_ratios: Array = probabilities[logged_entries] / np.maximum(self.logged[logged_entries], 1e-6)
        effective_share = (weights @ importance_ratios) ** 2 / (
            (weights @ importance_ratios**2) * weights.sum() + 1e-300
        )
        return float(effective_share), float(
            weights
            @ (probabilities * (self.logged < tuning.COVERAGE_MIN_PROBABILITY)).sum(axis=0)
            / (weights.sum() + 1e-300)
        )

    def _compute_on_policy_unsupported_share(self, actor: Actor, rollouts: RolloutEstimator | None) -> float:
        """Return the unsupported share of decisions in rollouts of `actor`, which may reach unlogged states."""
        if rollouts is None or self.schema.is_single_decision:
            return 0.0
        table, weights = rollouts.sample_on_policy_decisions(actor)
        logged_observations = self.rows.observations
        behaviour_probability = self._behaviour.compute_probabilities(table)[
            table.observations.action, np.arange(len(table))
        ]
        # Outside the range of the logged states, the behaviour probability is itself extrapolated.
        low = np.fmin.reduce(logged_observations.state)
        high = np.fmax.reduce(logged_observations.state)
        is_out_of_range = (
            np.abs(table.observations.state - (low + high) / 2)
            > (0.5 + tuning.EXTRAPOLATION_MARGIN) * (high - low) + 1e-9
        )
        # After the table's last time, a trend takes every policy out of range.
        weights = weights * (table.observations.time <= logged_observations.time.max())
        return float(
            np.average(
                (behaviour_probability < tuning.COVERAGE_MIN_PROBABILITY) | is_out_of_range.any(axis=1), weights=weights
            )
        )

    def find_unsupported_switches(self) -> dict[str, tuple[float, str]]:
        """Return, by policy, the share of people given a rarely logged switch of actions, and the most frequent one."""
        source_counts = self._switch_counts.sum(axis=1, keepdims=True)
        is_unsupported = (
            self._switch_counts
            < np.minimum(tuning.MIN_ACTION_DECISIONS, 10 * tuning.COVERAGE_MIN_PROBABILITY * source_counts)
        ) & ~np.eye(len(source_counts), dtype=bool)
        is_unsupported &= (self._switch_counts.sum(axis=0) >= 3 * tuning.MIN_ACTION_DECISIONS) & (
            self._switch_counts < source_counts * self._switch_counts.sum(axis=0) / (10 * source_counts.sum() + 1)
        )
        rows = self.rows
        later_index = np.flatnonzero(self._has_previous_decision)
        switches = {}
        for name, probabilities in self.probabilities.items():
            previous_probabilities = probabilities[:, later_index - 1]
            next_probabilities = probabilities[:, later_index]
            switch_weights = (previous_probabilities @ next_probabilities.T) * is_unsupported
            if self._audited[name].behaviour is not None or not switch_weights.any():
                switches[name] = 0.0, ""
                continue
            log_no_switch = np.log1p(
                -np.minimum(((is_unsupported.T @ previous_probabilities) * next_probabilities).sum(axis=0), 1 - 1e-9)
            )
            switch_probability = 1 - np.exp(
                np.bincount(rows.person[self.index[later_index]], log_no_switch, rows.people)
            )
            source_action, target_action = (
                self.schema.actions[code] for code in np.unravel_index(switch_weights.argmax(), switch_weights.shape)
            )
            switches[name] = (
                float(np.average(switch_probability, weights=rows.sampling_design.weights)),
                f"from {source_action!r} to {target_action!r}",
            )
        return switches

    def check_missing_states(self) -> Check:
        """Check whether states that are missing more often in one group could hide changed decisions.

        Every world keeps the person's observed missing values. The undetected share of decisions is the gap in missing
        rates between groups, times the share of a policy's decisions that a missing value would change.
        """
        rows = self.rows
        index = self.index
        deviations = []
        blocked_policies = []
        large_levels = np.flatnonzero(np.bincount(rows.level) >= tuning.MIN_GROUP_SIZE)
        z = rows.observations.z[index]
        rng = create_rng(0, "blanks")
        for state_index, name in enumerate(self.schema.state_names):
            is_missing = np.isnan(rows.observations.state[index, state_index])
            is_masked = ~is_missing & (rng.random(len(index)) < is_missing.mean()) & rows.is_complete[index]
            if len(large_levels) < 2 or not is_masked.any():
                continue
            tests = ScoreTests(z, rows.person[index], rows.sampling_design)
            state = rows.observations.state.copy()
            shares = np.bincount(z, self._weights * is_missing) / (np.bincount(z, self._weights) + 1e-300)
            gap = np.ptp(shares[large_levels[large_levels < len(shares)]])
            p_value = tests.test_bin_means(tests.centre_values(1.0 * is_missing))[1]
            state[index[is_masked], state_index] = np.nan
            masked_rows = rows.with_observations(rows.observations.replace_fields(state=state))
            for policy_name, audited_policy in self._audited.items() if gap > tuning.MAX_UNDETECTED_SHARE / 2 else ():
                distance = (
                    np.abs(
                        audited_policy.actor.compute_probabilities(masked_rows)[:, index]
                        - self.probabilities[policy_name]
                    ).sum(axis=0)
                    / 2
                )
                size = gap * min(np.average(distance, weights=self._weights) / is_masked.mean(), 1)
                deviations.append(Deviation(size, p_value, f"{policy_name!r}, through {name!r}", name))
                blocked_policies += [policy_name] * bool(size > tuning.MAX_UNDETECTED_SHARE)
        message_template = "A state is blank more often in one group, which could change {:.3f} of the decisions unseen"
        advice = (
            "If z affects what gets measured, fill its blanks with one value, and add a state that says where you "
            "did, before it in order=."
        )
        return replace(
            grade_check("blanks by group", deviations, tuning.MAX_UNDETECTED_SHARE, message_template, advice),
            policies=tuple(blocked_policies),
        )

    def run_checks(self) -> list[Check]:
        return [self._check_effective_sample_size(), self._check_convergence(), self._check_constancy()]

    def _check_effective_sample_size(self) -> Check:
        table = self.support.set_index("policy")
        effective_shares = table["effective_share"]
        unsupported_shares = table["unsupported_share"]
        # The message reports the policy with the worst ratio to either limit.
        name = np.maximum(
            tuning.OVERLAP_MIN_EFFECTIVE_SHARE / (effective_shares + 1e-12),
            unsupported_shares / tuning.OVERLAP_MAX_UNSUPPORTED_SHARE,
        ).idxmax()
        effective_share = float(effective_shares[name])
        unsupported_share = float(unsupported_shares[name])
        status = get_status(
            effective_share < tuning.OVERLAP_MIN_EFFECTIVE_SHARE
            or unsupported_share > tuning.OVERLAP_MAX_UNSUPPORTED_SHARE,
            effective_share < 0.1 or unsupported_share > 0.02,
        )
        message = (
            f"For {name!r} the logged decisions count as {effective_share:.1%} of their number (at least 2% are "
            f"needed), and {unsupported_share:.1%} of its decisions go to actions almost never logged in such a state "
            "(the limit is 10%). "
        )
        advice = (
            "Nothing to do."
            if status == Status.PASS
            else "Its value is extrapolated by the model. Exclude those actions there with allowed=, or log more "
            "varied decisions."
        )
        is_unsupported = (
            unsupported_share > tuning.OVERLAP_MAX_UNSUPPORTED_SHARE
            and effective_share >= tuning.OVERLAP_MIN_EFFECTIVE_SHARE
        )
        size, limit = (
            (unsupported_share, tuning.OVERLAP_MAX_UNSUPPORTED_SHARE)
            if is_unsupported
            else (effective_share, tuning.OVERLAP_MIN_EFFECTIVE_SHARE)
        )
        return Check("effective sample size", status, message + advice, size, limit, False)

    def _check_convergence(self) -> Check:
        policies = {
            name: audited_policy.policy
            for name, audited_policy in self._audited.items()
            if audited_policy.policy is not None
        }
        unconverged_policies = [name for name, policy in policies.items() if not policy.converged]
        improving_policies = [name for name, policy in policies.items() if _has_unconverged_network(policy)]
        message = "Every iterative fit converged. Nothing to do."
        if unconverged_policies:
            names = format_list(unconverged_policies)
            message = f"Fitted Q iteration did not converge for {names}. Lower gamma, or raise LM(ridge=)."
        elif improving_policies:
            names = format_list(improving_policies)
            message = f"A network of {names} was still improving at its last epoch. Raise NN(epochs=)."
        return Check(
            "convergence",
            get_status(bool(unconverged_policies), bool(improving_policies)),
            message,
            float(len(unconverged_policies)),
            0.0,
            False,
        )

    def _check_constancy(self) -> Check:
        shares = {
            name: np.average(probabilities, axis=1, weights=self._weights)
            for name, probabilities in self.probabilities.items()
        }
        name = max(shares, key=lambda policy_name: shares[policy_name].max())
        modal_share = float(shares[name].max())
        action = self.schema.actions[shares[name].argmax()]
        message = f"The least varied policy, {name!r}, chooses {action!r} in {modal_share:.1%} of decisions. "
        constant_policies = [
            policy_name for policy_name in shares if shares[policy_name].max() >= tuning.NEAR_CONSTANT_SHARE
        ]
        advice = (
            f"If the CF metric of {format_list(constant_policies)} is small, that may be the only reason. Assess it "
            "by its value, and by who gets any rare action (by_action)."
            if constant_policies
            else "Nothing to do."
        )
        return Check(
            "constant policy",
            get_status(False, bool(constant_policies)),
            message + advice,
            modal_share,
            tuning.NEAR_CONSTANT_SHARE,
            False,
        )


def _has_unconverged_network(policy: Policy) -> bool:
    """Return True if a network of the policy's transition model reached its epoch limit with its loss still falling."""
    fit = policy.transitions
    if fit is None or not isinstance(fit.settings, NN):
        return False
    members = (member for model in fit.models for shared in model.ensembles for member in shared.ensembles)
    histories = (network.losses[:, 1] for member in members for network in list_networks(member))
    return any(
        len(losses) == fit.settings.epochs and losses[-1] < 0.99 * losses[max(-10, -len(losses))]
        for losses in histories
    )
