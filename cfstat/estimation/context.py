"""The owner of every model that is fitted to one table, so that learning, certifying and auditing fit each once."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from cfstat import tuning
from cfstat.core.cache import TransientCache
from cfstat.core.errors import require_count
from cfstat.core.parallel import SERIAL, Executor
from cfstat.data import Panel, encode_panel
from cfstat.data.schema import Schema
from cfstat.estimation.audited_policy import AuditedPolicy
from cfstat.estimation.evaluation_model import EvaluationModel
from cfstat.estimation.value.rollout_estimator import RolloutEstimator
from cfstat.policies.behaviour import BehaviourModel
from cfstat.transitions import TransitionFit


class AnalysisContext:
    """The models of `panel`, each fitted on first use with `seed`, and the `executor` that independent work goes to.

    `behaviour` is the model of the logged actions; by default its formula is chosen from the data. Higher layers keep
    their own objects, such as value evaluators and policy searches, in `cache`.
    """

    def __init__(
        self, panel: Panel, seed: int, executor: Executor = SERIAL, behaviour: BehaviourModel | None = None
    ) -> None:
        require_count("seed", seed, minimum=0)
        self.panel = panel
        self.seed = seed
        self._executor = executor
        self.cache = TransientCache()
        self._source_behaviour = behaviour
        self._evaluation_models: list[EvaluationModel] = []
        self._by_schema: dict[Schema, AnalysisContext] = {}

    @property
    def executor(self) -> Executor:
        """The given executor, or a local one once its Dask client has been closed."""
        return self._executor.available

    @cached_property
    def behaviour(self) -> BehaviourModel:
        if self._source_behaviour is None:
            return BehaviourModel(self.panel, "auto", self.seed)
        return self._source_behaviour.adapt_to_panel(self.panel)

    def get_evaluation_model(self, policy_fits: Sequence[TransitionFit], *, rewards: bool = True) -> EvaluationModel:
        """Return an evaluation model that can express each of `policy_fits`, and that models rewards if `rewards`."""
        for model in self._evaluation_models:
            if set(policy_fits) <= set(model.policy_fits) and (model.has_rewards or not rewards):
                return model
        model = EvaluationModel(self.panel.rows, self.panel.schema, policy_fits, self.seed, rewards=rewards)
        self._evaluation_models.append(model)
        return model

    def get_rollouts(
        self, policy_fits: Sequence[TransitionFit], gamma: float, horizon: int, max_runs: int | None = None
    ) -> RolloutEstimator:
        """Return the simulator of `horizon` steps in the evaluation model, with up to `max_runs` runs a person."""
        model = self.get_evaluation_model(policy_fits)
        max_runs = max_runs or tuning.MAX_ROLLOUTS
        key = "rollouts", model, gamma, horizon, max_runs
        return self.cache.get_or_compute(key, lambda: RolloutEstimator(model, gamma, horizon, max_runs))

    def wrap_policy(self, policy: Any) -> AuditedPolicy:
        """Return any kind of `policy` in the form in which it is evaluated on this table."""
        behaviour = vars(self).get("behaviour", self._source_behaviour)  # only if it has been fitted already
        has_same_schema = behaviour is not None and behaviour.policy.schema == self.panel.schema
        return AuditedPolicy.from_policy(policy, self.panel, self.seed, behaviour if has_same_schema else None)

    def with_schema(self, schema: Schema) -> AnalysisContext:
        """Return the context of the same table encoded by `schema`, which may have other codes or fewer columns."""
        if schema == self.panel.schema:
            return self
        if schema not in self._by_schema:
            panel = encode_panel(self.panel, schema)
            self._by_schema[schema] = AnalysisContext(panel, self.seed, self._executor, self._source_behaviour)
        return self._by_schema[schema]
