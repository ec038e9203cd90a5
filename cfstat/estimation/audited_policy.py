"""Any kind of policy, in the form in which it is evaluated on one table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from cfstat.data import Panel
from cfstat.data.fingerprint import is_same_table
from cfstat.data.schema import Schema
from cfstat.data.trajectories import Array
from cfstat.learners.base import LM
from cfstat.policies import Policy
from cfstat.policies.adapters import Actor, ConstantActor, as_actor, compute_override_share, is_action_label
from cfstat.policies.allowed_actions import find_person_restricted_actions
from cfstat.policies.behaviour import BehaviourModel
from cfstat.policies.constants import resolve_action_label
from cfstat.policies.rules import FixedRule, LogitRule
from cfstat.policies.views import PreprocessedView
from cfstat.transitions import TransitionFit
from cfstat.transitions.replicates import ReplicatedCategorical

DESIGN_CHECK = "design"  # the check, and the doubt, of a policy whose decisions the design overrides


@dataclass(frozen=True, eq=False)
class AuditedPolicy:
    actor: Actor
    policy: Policy | None = None  # None for a function, classifier, agent or action label
    is_in_sample: bool = False  # whether it was learned from the table on which it is evaluated
    behaviour: BehaviourModel | None = None  # set if it models this table's logged actions, and so is itself uncertain
    is_input_independent: bool = False  # whether it reads nothing about a person, so that it is fair under any model
    override_share: float = 0.0  # share of people for whom the table's design overrides a decision of the policy

    @classmethod
    def from_policy(
        cls, policy: Any, panel: Panel, seed: int, behaviour: BehaviourModel | None = None
    ) -> AuditedPolicy:
        """Wrap `policy`. `behaviour`, a model of the logged actions of `panel`, is reused if `policy` is its policy."""
        schema = panel.schema
        actor = as_actor(policy, schema, seed)
        if behaviour is not None and policy is behaviour.policy:
            return cls(actor, policy, True, behaviour)
        if is_action_label(policy, schema):
            constant = resolve_action_label(schema, panel.rows, schema.actions.index(policy))
            is_unrestricted = find_person_restricted_actions(schema).isdisjoint(constant)
            return cls(ConstantActor(schema, constant), is_input_independent=is_unrestricted)
        override_share = compute_override_share(actor, schema, panel.rows)
        if not isinstance(policy, Policy):
            return cls(actor, override_share=override_share)
        is_in_sample = is_same_table(policy.fingerprint, panel.rows)
        if is_in_sample and isinstance(policy.rule, LogitRule) and policy.schema == schema:
            behaviour = BehaviourModel(panel, policy.rule.model.logits[0].design.formula, seed)
            # A fingerprint may cover the states alone, so the table's actions are compared too.
            if np.allclose(behaviour.policy.action_shares, policy.action_shares, atol=0.01):
                return cls(actor, policy, True, behaviour)
        return cls(actor, policy, is_in_sample, None, _is_input_independent(policy, schema), override_share)

    def describe_override(self, schema: Schema) -> str:
        """Return a sentence on how the design of `schema` overrides the policy, or "" if it does not."""
        if not self.override_share:
            return ""
        departure, restriction = (
            ("change the arm", "its decision at entry were kept")
            if schema.has_fixed_arms
            else ("take an action outside its stage", "it were restricted to each stage's actions")
        )
        return (
            f"The policy would {departure} for {self.override_share:.1%} of people, which the table never shows. "
            f"It is evaluated as if {restriction}."
        )

    def get_reweighted_actor(self, bootstrap_weights: Array | None) -> Actor:
        """Return the actor in one replicate. Only the model of the logged behaviour is refitted."""
        if self.behaviour is None or bootstrap_weights is None:
            return self.actor
        return self.behaviour.refit_policy(bootstrap_weights)

    def refit_actor(self, bootstrap_weights: Sequence[Array | None]) -> Actor:
        """Return the actor for a batch of replicates, with one set of `bootstrap_weights` for each."""
        if self.behaviour is None:
            return self.actor
        policies = [cast(Policy, self.get_reweighted_actor(weights)) for weights in bootstrap_weights]
        refits = tuple(cast(LogitRule, policy.rule).model for policy in policies)
        return replace(policies[0], rule=LogitRule(ReplicatedCategorical(refits[0].logits, refits)))

    @property
    def is_thread_safe(self) -> bool:
        """Whether deciding and relearning call no user code and no flexible learner."""
        if (policy := self.policy) is None:
            return isinstance(self.actor, ConstantActor)
        settings = [policy.settings] if policy.transitions is None else [policy.settings, policy.transitions.settings]
        return not isinstance(policy.view, PreprocessedView) and all(isinstance(item, LM) for item in settings)

    @property
    def transitions(self) -> TransitionFit | None:
        return None if self.policy is None else self.policy.transitions


def list_transition_fits(policies: Iterable[AuditedPolicy]) -> list[TransitionFit]:
    """Return the distinct transition fits behind `policies`."""
    return list(dict.fromkeys(policy.transitions for policy in policies if policy.transitions is not None))


def _is_input_independent(policy: Policy, schema: Schema) -> bool:
    """Return True for fixed probabilities on actions whose availability does not depend on the person."""
    if not isinstance(policy.rule, FixedRule):
        return False
    chosen = {action for action, share in zip(policy.schema.actions, policy.rule.probabilities) if share}
    chosen |= {policy.schema.actions[code] for code in policy.rule.substitutes}
    restricted = {
        source.actions[code] for source in (policy.schema, schema) for code in find_person_restricted_actions(source)
    }
    return chosen.isdisjoint(restricted)
