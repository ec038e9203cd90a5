"""The column roles and labels of a table, which suffice to encode another table identically."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cached_property

from cfstat.data.causal_order import Parents, compute_tiers
from cfstat.data.time_index import TimeIndex

Label = str | int | float | bool
DeclaredValues = tuple[tuple[str, tuple[Label, ...]], ...]  # (column, values)


@dataclass(frozen=True)
class Variable:
    """A state or covariate. If `labels` is given, the encoded values are indices into it."""

    name: str
    labels: tuple[Label, ...] | None = None
    ordered: bool = False

    @property
    def is_nominal(self) -> bool:
        """Whether the labels are unordered. A variable with two labels is treated as ordered."""
        return self.labels is not None and not self.ordered and len(self.labels) > 2


@dataclass(frozen=True)
class Schema:
    """The column names, labels and time index under which a table is encoded."""

    id: str
    t: str
    z: tuple[str, ...]
    states: tuple[Variable, ...]
    action: str
    reward: str
    levels: tuple[tuple[Label, ...], ...]  # the combinations of the z columns that occur
    actions: tuple[Label, ...]
    covariates: tuple[Variable, ...] = ()
    time_index: TimeIndex = TimeIndex()  # noqa: RUF009 (it is frozen)
    timing: str = "same"
    terminal: str | None = None
    availability: tuple[tuple[int, str], ...] = ()  # (action code, column that says whether it is allowed)
    rules: tuple[tuple[int, str], ...] = ()  # (action code, condition on the states under which it is allowed)
    # (level removed by a merge, code of the level that contains it)
    merged_levels: tuple[tuple[tuple[Label, ...], int], ...] = ()
    context: tuple[str, ...] = ()  # the time-varying covariates, which are last in `covariates`
    resolving: tuple[str, ...] = ()  # the states, covariates and context through which z's effect is accepted
    is_single_decision: bool = False  # True if each person has one row, so there are no transitions
    has_fixed_arms: bool = False  # True if the action is chosen once, at entry, and then kept
    # The action codes of each stage; the last entry also applies to all later stages. Empty if the stages are alike.
    stage_actions: tuple[tuple[int, ...], ...] = ()
    stage_origin: float | None = None  # the time of stage 0, or None if stages count from each person's first row
    # The remaining fields do not affect the encoding, so equality ignores them.
    cluster: str | None = field(default=None, compare=False)
    weights: str | None = field(default=None, compare=False)
    terminal_reward: float | None = field(default=None, compare=False)  # reward of each step after a terminal event
    na: DeclaredValues = field(default=(), compare=False)
    real: DeclaredValues = field(default=(), compare=False)
    parents: Parents = field(default=(), compare=False)
    implied: tuple[str, ...] = field(default=(), compare=False)  # roles without a column: "id", "t" or "action"

    @property
    def has_design(self) -> bool:
        """Whether the arms are fixed at entry, or the stages have their own actions."""
        return self.has_fixed_arms or bool(self.stage_actions)

    @cached_property
    def state_names(self) -> tuple[str, ...]:
        return tuple(state.name for state in self.states)

    @cached_property
    def baseline_covariates(self) -> tuple[Variable, ...]:
        """The covariates that are fixed for each person."""
        return tuple(variable for variable in self.covariates if variable.name not in self.context)

    @cached_property
    def tiers(self) -> tuple[tuple[int, ...], ...]:
        """The state indices in topological tiers; empty if no state depends on a value of the same step."""
        return compute_tiers(self.parents, self.state_names) if self.parents or self.context else ()

    def drop_columns(self, names: Container[str]) -> Schema:
        """Return the schema without the states, covariates and context in `names`."""
        return replace(
            self,
            states=tuple(variable for variable in self.states if variable.name not in names),
            covariates=tuple(variable for variable in self.covariates if variable.name not in names),
            context=tuple(name for name in self.context if name not in names),
            resolving=tuple(name for name in self.resolving if name not in names),
        )

    def get_parent_indices(self, name: str) -> list[int]:
        return [j for j, other in enumerate(self.state_names) if other in dict(self.parents).get(name, ())]

    @cached_property
    def restricted_actions(self) -> frozenset[int]:
        """The codes of the actions that have an availability column or a rule, or that some stage lacks."""
        staged = (code for codes in self.stage_actions for code in range(len(self.actions)) if code not in codes)
        return frozenset(code for code, _ in (*self.availability, *self.rules)).union(staged)

    @cached_property
    def world_labels(self) -> tuple[Label, ...]:
        """The label of each level, joined with commas if there are several z columns."""
        return tuple(level[0] if len(level) == 1 else ", ".join(map(str, level)) for level in self.levels)
