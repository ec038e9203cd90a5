"""Published means over 50 replications of PyCFRL's two linear-design experiments, from its repository's tables."""

import pandas as pd

# (delta, people): the CF metric of fair, full and unaware, then the value of fair, full, unaware and random
_PUBLISHED_MEANS = {
    (1.0, 100): (0.106, 0.527, 0.383, 2.36, 4.15, 4.07, -0.77),
    (1.0, 200): (0.077, 0.489, 0.386, 2.96, 4.20, 4.08, -0.77),
    (1.0, 500): (0.045, 0.506, 0.393, 3.12, 4.27, 4.12, -0.77),
    (1.0, 1000): (0.038, 0.502, 0.392, 3.22, 4.28, 4.12, -0.77),
    (1.0, 2000): (0.026, 0.504, 0.396, 3.12, 4.28, 4.13, -0.77),
    (0.0, 100): (0.161, 0.257, 0.000, 0.02, 0.34, 0.83, -2.51),
    (0.5, 100): (0.168, 0.305, 0.230, 0.54, 1.45, 1.54, -2.04),
    (1.5, 100): (0.041, 0.699, 0.519, 7.24, 9.48, 9.37, 1.60),
    (2.0, 100): (0.011, 0.814, 0.677, 15.56, 18.51, 18.51, 5.51),
}
_COLUMNS = [
    *(("cf_metric", method) for method in ("fair", "full", "unaware")),
    *(("value", method) for method in ("fair", "full", "unaware", "random")),
]
CELLS = tuple(_PUBLISHED_MEANS)


def get_published_results() -> pd.DataFrame:
    """Return the published means as a table with the columns delta, people, metric, method and published."""
    rows = [(*cell, *column, mean) for cell, means in _PUBLISHED_MEANS.items() for column, mean in zip(_COLUMNS, means)]
    return pd.DataFrame(rows, columns=["delta", "people", "metric", "method", "published"])
