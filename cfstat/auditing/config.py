"""The settings of an audit."""

from dataclasses import dataclass

from cfstat.data import Panel
from cfstat.estimation.value.follow_up import infer_horizon


@dataclass(frozen=True)
class AuditConfig:
    """The arguments of `audit` that affect its estimates."""

    tolerance: float = 0.05
    method: str = "auto"
    gamma: float = 0.9
    horizon: int | None = None
    level: float = 0.95
    draws: int = 100
    seed: int = 0
    reference: str | None = None  # a policy's name, or else the text of an action's label

    def resolve_horizon(self, panel: Panel) -> int:
        """Return the number of decisions that a value counts: `horizon`, or else that of `panel`."""
        return int(self.horizon or (infer_horizon(panel.rows) if panel.has_rewards else panel.rows.lengths.max()))
