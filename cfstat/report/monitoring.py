"""The HTML page of a monitoring result."""

import pandas as pd

from cfstat.io.writers import StrPath, write_atomically
from cfstat.report.provenance import get_versions
from cfstat.report.rendering import get_template_environment


def write_page(
    path: StrPath, title: str | None, headline: str, scope: str, checks: pd.DataFrame, table: pd.DataFrame
) -> None:
    """Write the page to `path`, with a section for each of `checks` and its comparisons from `table`."""
    tables = {
        name: rows.drop(columns=["check", "std_error"]).rename(columns={"term": "measure"}).dropna(axis=1, how="all")
        for name, rows in table.groupby("check")
    }
    page = (
        get_template_environment()
        .get_template("monitoring.html")
        .render(
            title=title or "Monitoring a deployed policy",
            headline=headline,
            scope=scope,
            checks=list(checks.itertuples()),
            tables=tables,
            versions=get_versions(),
        )
    )
    write_atomically(path, page.encode(errors="xmlcharrefreplace"))
