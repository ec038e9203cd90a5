"""The public `Policy` class."""

import json
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.errors import DataError
from cfstat.core.progress import show_progress
from cfstat.core.random import create_rng
from cfstat.core.results import Estimate, Result
from cfstat.data import Panel, decode_labels, encode_panel
from cfstat.data.fingerprint import CountSketch, compute_fingerprint
from cfstat.data.history_features import HistoryFeatures
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array, ObservationBatch, Trajectories
from cfstat.data.validation.domain import TrainingDomain
from cfstat.drift.baseline import DriftBaseline
from cfstat.learners.base import ModelSettings
from cfstat.limits import BLOCK_ROWS
from cfstat.policies import array_agent
from cfstat.policies.allowed_actions import compute_allowed_actions, extend_entry_decisions, keep_arm
from cfstat.policies.explanation import describe_policy, explain_decisions
from cfstat.policies.history_selection import append_history_features, update_history_features
from cfstat.policies.online import History, advance_history, record_arms
from cfstat.policies.rules import DecisionRule, FixedRule, GreedyRule, ScoreRule
from cfstat.policies.search_record import FairnessCertificate, SearchSpecification
from cfstat.policies.tree import TreeRule
from cfstat.policies.views import CounterfactualView, PreprocessedView, StateView
from cfstat.transitions import TransitionFit
from cfstat.transitions.description import concatenate_losses, list_networks
from cfstat.transitions.noise.categorical import draw_classes
lazy from cfstat.core.errors import require_choice
lazy from cfstat.plots import results


@dataclass(frozen=True, eq=False, repr=False)
class Policy(Result):
    """A rule for choosing actions. Made by `fit_policy` or `fit_behaviour`.

    Attributes
    ----------
    method : str
    gamma : float
    converged : bool
        Whether fitted Q iteration converged within `iterations` steps.
    iterations : int

    Examples
    --------
    >>> import cfstat
    >>> trial = cfstat.simulate(cfstat.linear_design(), people=200, seed=0)
    >>> policy = cfstat.fit_policy(trial)
    >>> policy.converged, policy.predict(trial).index.equals(trial.index)
    (True, True)
    """

    method: str
    schema: Schema
    view: StateView
    rule: DecisionRule
    settings: ModelSettings
    gamma: float
    seed: int
    fingerprint: str
    action_shares: Array  # (actions,) shares of its decisions on the training table
    people: int
    iterations: int = 0
    converged: bool = True
    history_features: HistoryFeatures = field(default_factory=HistoryFeatures)  # history inputs of the rule
    domain: TrainingDomain = field(default_factory=TrainingDomain)
    sketch: CountSketch | None = None  # count sketch of the training decisions
    search_specification: SearchSpecification | None = None  # None if no search produced the rule
    certificate: FairnessCertificate = field(default_factory=FairnessCertificate)
    drift_baseline: DriftBaseline | None = None  # summaries of its training table, for `monitor`

    @classmethod
    def from_training_data(
        cls,
        method: str,
        rows: Trajectories,
        schema: Schema,
        view: StateView,
        rule: DecisionRule,
        settings: ModelSettings,
        gamma: float,
        seed: int,
        history_features: HistoryFeatures | None = None,
    ) -> Policy:
        """Create a policy with the fingerprint, sketch, domain and action shares of the training `rows`."""
        required_fields = method, schema, view, rule, settings, float(gamma), int(seed), compute_fingerprint(rows)
        sketch = CountSketch.from_trajectories(rows) if isinstance(rule, GreedyRule) else None
        domain = TrainingDomain.from_trajectories(rows, schema)
        policy = cls(
            *required_fields,
            np.empty(0),
            rows.people,
            history_features=history_features or HistoryFeatures(),
            domain=domain,
            sketch=sketch,
        )
        return policy.with_action_shares(rows)

    def with_action_shares(self, rows: Trajectories) -> Policy:
        """Return a copy whose `action_shares` are estimated from a sample of the training `rows`."""
        sample = rows.sample_people(tuning.SAMPLE_ROWS, create_rng(self.seed, "described"))
        sample = sample.select_first_rows() if self.schema.has_fixed_arms else sample
        shares = np.average(
            self.compute_probabilities(sample),
            axis=1,
            weights=sample.sampling_design.weights[sample.person] * sample.has_action,
        )
        return replace(self, action_shares=shares)

    @property
    def bound(self) -> Estimate | None:
        """The bounded CF metric: along the logged actions or the policy's, whichever has the higher upper limit.

        None if it was learned without a tolerance.
        """
        return self.certificate.bound

    @property
    def stability(self) -> float | None:
        """The share of decisions that are unchanged when the policy is refitted on resampled people.

        None for a constant, and for a policy that was learned without a tolerance, a tree or a budget.
        """
        return self.certificate.stability

    @property
    def is_constant(self) -> bool:
        """Whether the policy takes a single action, or one for each stage, by construction."""
        return isinstance(self.rule, FixedRule) and bool(self.rule.probabilities.max() == 1)

    @property
    def q_function(self) -> GreedyRule | None:
        return (
            self.search_specification.q_function
            if self.search_specification is not None
            else self.rule
            if isinstance(self.rule, GreedyRule)
            else None
        )

    @property
    def horizon(self) -> int | None:
        """The number of stages if the policy has one rule per stage, else None."""
        return (
            None
            if self.q_function is None or self.q_function.stage_coefficients is None
            else len(self.q_function.stage_coefficients)
        )

    @property
    def transitions(self) -> TransitionFit | None:
        """The transition model of a fair policy; None for other policies."""
        return self.view.transitions if isinstance(self.view, CounterfactualView) else None

    @property
    def ignored(self) -> list[str]:
        """The states excluded from the Q function by `ignore=`, and the columns excluded by a failed check."""
        ignored_indices = (
            ()
            if self.q_function is None or isinstance(self.view, PreprocessedView)
            else self.q_function.features.ignored_states
        )
        return [*(self.schema.state_names[j] for j in ignored_indices), *self.certificate.excluded_states]

    @show_progress("Deciding")
    def predict_proba(self, data: Any, *, new: Any = False) -> pd.DataFrame:
        """The probability of each action for each row, from that person's states up to it and actions before it.

        Parameters
        ----------
        data : Panel or DataFrame
        new : bool or list of ids
            As for `predict`.
        """
        panel = self._encode_input(data, new)
        probabilities = self._compute_recommendations(panel.rows).T[panel.position]
        return pd.DataFrame(probabilities, index=panel.index, columns=list(self.schema.actions))

    @show_progress("Deciding")
    def predict(self, data: Any, *, new: Any = False) -> pd.Series:
        """The action for each row, aligned with the input's index.

        A stochastic policy draws it from the seed, the id and the time, so the same row always gets the same action.
        If the policy was learned from a trial with fixed arms, every row gets the person's decision at entry.

        Parameters
        ----------
        data : Panel or DataFrame
            Each person's rows from their first. It needs no reward column.
        new : bool or list of ids
            These people, or all, really are new, although their first row is at a time when nobody entered the
            training data.

        Raises
        ------
        DataError
            If the training data rule out a value, or if the policy needs history that appears to be omitted,
            or a trend beyond the training follow-up.
        """
        panel = self._encode_input(data, new)
        return self._decode_actions(self._draw_actions(self._compute_recommendations(panel.rows), panel.rows), panel)

    @show_progress("Explaining")
    def explain(self, data: Any, *, new: Any = False) -> pd.DataFrame:
        """Why each decision was made, aligned with the input's index.

        Parameters
        ----------
        data, new
            As for `predict`.

        Returns
        -------
        DataFrame
            id, t and the action; `decided_by`; each action's ``advantage[a]``, which is its estimated Q value less
            the best one's; and the states that were read, for a fair policy in each world (``pain[F]``).
            `decided_by` is "highest advantage", a tree's branch, or what overruled those: "fairness bound", "budget",
            "budget and fairness bound", "allowed actions", "support guard" or "constant". With fixed arms, later
            rows repeat the first, with "arm at entry".

        Examples
        --------
        >>> import cfstat
        >>> trial = cfstat.simulate(cfstat.linear_design(), people=200, seed=0)
        >>> list(cfstat.fit_policy(trial, tolerance=None).explain(trial).columns[2:])
        ['action', 'decided_by', 'advantage[0]', 'advantage[1]', 'state[0]', 'state[1]']
        """
        return explain_decisions(self, self._encode_input(data, new))

    def step(
        self, rows: pd.DataFrame, history: History | None = None, *, previous_action: Any = None, new: Any = False
    ) -> tuple[pd.Series, History]:
        """Decide one step for some people, as in deployment.

        Parameters
        ----------
        rows : DataFrame
            One row for each person: id, t, z, the states and any covariates. For a missed visit, give blank states.
        history : History, optional
            What the last call returned. A person who is not in it starts afresh.
        previous_action : str, sequence, Series or dict, optional
            The action that was really taken at each person's last step, which need not be the one recommended:
            a column of `rows`, one label for each row (blank if unknown, or for a new person), or a Series or dict by
            id.
        new : bool or list of ids
            As for `predict`, for those who are not in the history.

        Returns
        -------
        actions : Series
        history : History
            A new one; the one given is unchanged.

        Raises
        ------
        DataError
            If a person's time is not one step after their last, or their z has changed.

        Examples
        --------
        >>> import cfstat
        >>> policy = cfstat.fit_policy(cfstat.simulate(cfstat.linear_design(), people=200, seed=0), tolerance=None)
        >>> today = pd.DataFrame({"id": ["new"], "t": [0], "z": [1], "state": [2.5]})
        >>> actions, history = policy.step(today)
        >>> actions, history = policy.step(today.assign(t=1, state=2.8), history, previous_action=actions)
        >>> actions.tolist()
        [1]
        """
        if isinstance(self.view, PreprocessedView):
            raise DataError("A Preprocessor keeps its own history. Call predict() on each person's rows so far.")
        panel, states, updated = advance_history(self, rows, history, previous_action, new)
        current = slice(len(updated) - len(panel), None)
        observations = updated.last_observations.slice_rows(current)
        observations = observations.replace_fields(step=updated.get_steps()[current].astype(np.intp))
        actions = self._draw_actions(self._apply_rule(states, observations), panel.rows)
        if self.schema.has_fixed_arms:
            updated, actions = record_arms(history, updated, actions)
        return self._decode_actions(actions, panel), updated

    act = array_agent.act

    def compute_probabilities(self, rows: Trajectories) -> Array:
        """Return the action probabilities of the encoded `rows`, of shape (actions, rows)."""
        if self.schema.has_fixed_arms and len(rows) > rows.people:
            return extend_entry_decisions(self.compute_probabilities(rows.select_first_rows()), rows)
        states = rows.observations.state[None] if isinstance(self.rule, FixedRule) else self.compute_rule_inputs(rows)
        if len(rows) <= BLOCK_ROWS:
            return self._apply_rule(states, rows.observations)
        blocks = np.array_split(np.arange(len(rows)), len(rows) // BLOCK_ROWS + 1)
        return np.hstack(
            [self._apply_rule(states[:, block[0] : block[-1] + 1], rows.observations.take(block)) for block in blocks]
        )

    def compute_rule_inputs(self, rows: Trajectories) -> Array:
        """Return the rule's inputs for `rows`, of shape (worlds, rows, columns)."""
        return append_history_features(self.history_features, self.view.compute_states(rows), rows)

    def advance(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        """Return the new policy state and the probabilities for `current`. Every step has the same people."""
        if self.schema.has_fixed_arms and previous is not None:
            return (probabilities := keep_arm(policy_state, previous.action)), probabilities
        policy_state, states = (
            (None, current.state)
            if isinstance(self.rule, FixedRule)
            else self.advance_rule_inputs(previous, policy_state, current)
        )
        probabilities = self._apply_rule(states, current)
        return probabilities if self.schema.has_fixed_arms else policy_state, probabilities

    def advance_rule_inputs(
        self, previous: ObservationBatch | None, policy_state: Any, current: ObservationBatch
    ) -> tuple[Any, Array]:
        """Return the new policy state and the rule's inputs for `current`."""
        if self.schema.has_fixed_arms and previous is not None:
            return policy_state, policy_state[1]
        carried, previous_inputs = (None, None) if previous is None else policy_state
        carried, states = self.view.advance(previous, carried, current)
        states = update_history_features(self.history_features, previous_inputs, previous, states)
        return (carried, states), states

    @property
    def needs_history(self) -> bool:
        return isinstance(self.view, CounterfactualView | PreprocessedView) or bool(self.history_features)

    @property
    def needs_whole_history(self) -> bool:
        """Whether its decisions change if a person's earlier rows are omitted."""
        counts_stages = bool(self.schema.stage_actions) and self.schema.stage_origin is None
        if isinstance(self.rule, FixedRule):
            return counts_stages
        return self.needs_history or self.schema.has_fixed_arms or counts_stages

    def require_supported_rows(self, panel: Panel, steps: Array, times: Array) -> None:
        """Raise DataError if a row of `panel`, at `steps` since entry and `times`, needs an extrapolated trend."""
        if self.transitions is not None and not (isinstance(self.rule, FixedRule) or self.schema.has_fixed_arms):
            self.transitions.extrapolation_limits.require_supported_rows(panel, steps, times)

    @property
    def needs_actions(self) -> bool:
        if self.schema.has_fixed_arms:
            return False
        return isinstance(self.view, CounterfactualView | PreprocessedView) or self.history_features.reads_actions

    def tidy(self) -> pd.DataFrame:
        """The share of the training table's decisions that the policy gives to each action."""
        return pd.DataFrame({"action": list(self.schema.actions), "share": self.action_shares})

    def glance(self) -> pd.DataFrame:
        """One row: the method, the model, gamma, the training people, and convergence."""
        model = self.settings.name
        names = ("gamma", "people", "iterations", "converged")
        return pd.DataFrame([{"method": self.method, "model": model} | {name: getattr(self, name) for name in names}])

    def losses(self) -> pd.DataFrame:
        """The Q network's training and validation loss by epoch; no rows without a network."""
        ensemble = None if self.q_function is None else self.q_function.ensemble
        return concatenate_losses(
            [] if ensemble is None else [network.build_loss_table("Q") for network in list_networks(ensemble)]
        )

    def plot(self, name: str | None = None) -> Any:
        """Its "tree" (the default if it has one), the shares of its "actions", or its Q network's "losses".

        The result is a plotnine object.
        """
        names = ("tree",) * isinstance(self.rule, TreeRule) + ("actions", "losses")
        require_choice("name", name := names[0] if name is None else name, names)
        if name == "tree" and isinstance(self.rule, TreeRule):
            return results.build_tree_figure(
                pd.DataFrame(self.rule.build_outline(self.schema), columns=["depth", "condition", "action"])
            ).plot()
        return results.plot_losses(self.losses()) if name == "losses" else results.plot_action_shares(self.tidy())

    @property
    def identity(self) -> str:
        """A hash that distinguishes this policy's `History` objects from those of other policies."""
        # Hash only primitive values, so that a saved History still matches after the classes change.
        parts: list[Any] = [self.method, self.fingerprint, self.seed, self.action_shares.tolist()]
        parts += [
            [item.function, item.source, item.code, float(item.span)] for item in self.history_features.history_terms
        ]
        if (fit := self.transitions) is not None:
            parts += [fit.formulas, [item.noise for item in fit.specification.responses], len(fit.models), fit.seed]
            parts += [fit.settings.name, fit.fingerprint]
        return sha256(json.dumps(parts).encode()).hexdigest()

    def _encode_input(self, data: Any, new: Any) -> Panel:
        panel = encode_panel(data, self.schema, history=self.needs_actions)
        self.domain.validate_panel(panel, new if self.needs_whole_history else True)
        self.require_supported_rows(panel, panel.rows.step, panel.rows.observations.time)
        return panel

    def _apply_rule(self, states: Array, observations: ObservationBatch) -> Array:
        return self.rule.compute_probabilities(states, observations, compute_allowed_actions(self.schema, observations))

    def _compute_recommendations(self, rows: Trajectories) -> Array:
        """Return the probabilities of `predict_proba`. With fixed arms, only a behaviour model reads the logged arm."""
        if self.schema.has_fixed_arms and self.method != "logged":
            return self.compute_probabilities(rows.select_first_rows())[:, rows.person]
        return self.compute_probabilities(rows)

    def _draw_actions(self, probabilities: Array, rows: Trajectories) -> Array:
        """Return the action code of each of `rows`; a stochastic rule samples by a hash of seed, id and time."""
        uniform: Any = 0.5
        if not isinstance(self.rule, ScoreRule):
            person_hash = pd.util.hash_array(
                np.array([f"{self.seed} {person_id}" for person_id in rows.ids], dtype=object)
            )
            uniform = (
                pd.util.hash_array(person_hash[rows.person] ^ pd.util.hash_array(rows.observations.time)) >> 11
            ) / 2**53
        actions = draw_classes(probabilities, uniform)
        return actions[rows.first_rows[rows.person]] if self.schema.has_fixed_arms else actions

    def _decode_actions(self, actions: Array, panel: Panel) -> pd.Series:
        """Return the labels of the action codes `actions`, in the input's order."""
        labels = decode_labels(actions[panel.position], self.schema.actions)
        return pd.Series(labels, index=panel.index, name=self.schema.action)

    def _format_summary_lines(self) -> list[str]:
        return describe_policy(self)
