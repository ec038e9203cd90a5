"""The interface shared by all results: `summary()`, `tidy()` and an HTML representation for notebooks."""

from dataclasses import dataclass
from html import escape

import pandas as pd

TIDY_COLUMNS = ["term", "estimate", "std_error", "conf_low", "conf_high"]


class Summary(str):
    """A string that is displayed without quotes or escapes at a prompt and in a notebook."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f'<pre class="tex2jax_ignore mathjax_ignore">{escape(self)}</pre>'


def format_table(table: pd.DataFrame) -> str:
    """Format `table` as plain text with 4 significant digits, no index and no truncation."""
    with pd.option_context("display.max_colwidth", None):
        return str(table.to_string(index=False, float_format="{:.4g}".format, na_rep=""))


class Result:
    """Base class that derives the text and HTML representations from `_format_summary_lines()` and `tidy()`."""

    def tidy(self) -> pd.DataFrame:
        raise NotImplementedError

    def _format_summary_lines(self) -> list[str]:
        raise NotImplementedError

    def summary(self) -> Summary:
        """Return the description and the `tidy()` table as text."""
        return Summary("\n".join([*self._format_summary_lines(), "", format_table(self.tidy())]))

    def __repr__(self) -> str:
        return "\n".join(self._format_summary_lines())

    def _repr_html_(self) -> str:
        lines = "<br>".join(escape(line) for line in self._format_summary_lines())
        with pd.option_context("display.max_colwidth", None):
            table = self.tidy().to_html(index=False, float_format="{:.4g}".format, na_rep="", border=0)
        # The CSS classes stop MathJax from parsing a label such as $10k-$20k as LaTeX.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{lines}</p>{table}</div>'


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Result):
    """A point estimate with its standard error and confidence interval.

    Attributes
    ----------
    term : str
        The name of the estimand.
    estimate, std_error, conf_low, conf_high : float
        The estimate, its standard error and its interval.
    level : float
        The interval's confidence level.
    method : str
        A description of the estimation method.
    """

    term: str
    estimate: float
    std_error: float
    conf_low: float
    conf_high: float
    level: float
    method: str

    def __float__(self) -> float:
        return self.estimate

    def numbers(self) -> dict[str, float]:
        """Return a dict with the keys estimate, std_error, conf_low and conf_high."""
        return {name: getattr(self, name) for name in TIDY_COLUMNS[1:]}

    def tidy(self) -> pd.DataFrame:
        """Return one row with the columns term, estimate, std_error, conf_low and conf_high."""
        return pd.DataFrame([{"term": self.term, **self.numbers()}])

    def _format_summary_lines(self) -> list[str]:
        interval = f"{100 * self.level:g}% interval {self.conf_low:.4g} to {self.conf_high:.4g}"
        return [f"{self.term}: {self.estimate:.4g} ({interval})", self.method]
