"""The result of `estimate_effects`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cfstat import tuning
from cfstat.core.results import Result
from cfstat.data.schema import Label
from cfstat.estimation.effects.projection import ModificationTest
lazy from cfstat.plots.results import plot_coefficients


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """Each action's effect against a reference action, projected on a formula. It holds no row of the data.

    Attributes
    ----------
    formula : str
    reference : action label
    average : DataFrame
        Each `action`'s mean effect over the same decisions, with its interval. It is the result for ``"~ 1"``.
    modification : named tuple
        The joint test that no action's effect varies with the terms: `statistic`, `df`, `df_denominator` and `p_value`.
    level : float
        The intervals' confidence level.
    method : str
        A description of the estimand and the estimator.
    notes : tuple of str
        Which decisions were excluded, and why.
    """

    formula: str
    reference: Label
    average: pd.DataFrame
    modification: ModificationTest
    level: float
    method: str
    notes: tuple[str, ...]
    _coefficients: pd.DataFrame

    def tidy(self) -> pd.DataFrame:
        """Return a row for each action and term, in the formula's order. An aliased or suppressed term is blank."""
        return self._coefficients.copy()

    def plot(self) -> Any:
        """Plot each coefficient with its interval, with a panel for each action, as a plotnine object."""
        table = self.tidy()
        return plot_coefficients(table.assign(response=[f"{action} vs {self.reference}" for action in table["action"]]))

    def _format_summary_lines(self) -> list[str]:
        lines = [f"Effects against {self.reference!r}, projected on {self.formula}", self.method]
        lines += [
            f"Average effect of {row['action']!r}: {row['estimate']:.4g} "
            f"({100 * self.level:g}% interval {row['conf_low']:.4g} to {row['conf_high']:.4g})"
            for row in self.average.dropna().to_dict("records")
        ]
        test = self.modification
        if np.isfinite(test.p_value):
            statistic = f"F({test.df}, {test.df_denominator}) = {test.statistic:.3g}"
            lines.append(f"Joint test of effect modification: {statistic}, p = {test.p_value:.2g}")
        elif test.df:
            lines.append("Effect modification is not tested: the terms are as many as the people or clusters.")
        if self._coefficients["estimate"].isna().any():
            lines.append(
                f"A blank term is aliased, or rests on fewer than {tuning.MIN_CELL_SIZE} people under either action."
            )
        return [*lines, *self.notes]
