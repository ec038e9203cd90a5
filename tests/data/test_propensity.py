"""The test of the `propensity` column: its power and its false-alarm rate."""

import numpy as np
import pandas as pd
import pytest

from cfstat import DataError, Panel


def simulate_table(probabilities, rng, repeat_count=1):
    """Return single decisions drawn from `probabilities`, of shape (clusters, actions), `repeat_count` per cluster."""
    cluster_count = len(probabilities)
    action = (rng.random((cluster_count, 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)
    table = pd.DataFrame({"site": range(cluster_count), "action": action, "treated": probabilities[:, 1]})
    table["logged"] = probabilities[table.site, action]
    table = table.loc[table.index.repeat(repeat_count)]
    return table.assign(z=np.arange(len(table)) % 2, state=rng.random(len(table)))


def create_panel(table, propensity):
    return Panel(table, id=None, t=None, reward=None, cluster="site", propensity=propensity)


@pytest.mark.parametrize("values", [(0.2, 0.8), (0.3,), (0.7,), (0.95,), tuple(np.linspace(0.3, 0.7, 9))])
def test_panel_rejects_probability_of_treatment(values):
    rng = np.random.default_rng(0)
    treated = rng.choice(values, 1500)
    table = simulate_table(np.column_stack([1 - treated, treated]), rng)
    create_panel(table, "logged")
    with pytest.raises(DataError, match=r"column 'treated'.*P\(treated\)"):
        create_panel(table, "treated")


@pytest.mark.parametrize(("shares", "constant"), [((0.5, 0.5), 1.0), ((0.8, 0.2), 0.5), ((0.4, 0.3, 0.3), 0.9)])
def test_panel_rejects_wrong_constant_propensity(shares, constant):
    table = simulate_table(np.tile(shares, (500, 1)), np.random.default_rng(0))
    with pytest.raises(DataError, match="olumn 'constant'"):
        create_panel(table.assign(constant=constant), "constant")


DESIGNS = {
    "extreme": lambda rng, size: rng.dirichlet([0.3, 0.3], size),
    "rare action": lambda rng, size: np.tile([0.95, 0.05], (size, 1)),
    "many actions": lambda rng, size: rng.dirichlet([8, 1, 1, 0.2, 0.2], size),
    "excluded actions": lambda rng, size: rng.permuted(np.tile([0.7, 0.3, 0.0], (size, 1)), axis=1),
    "forced actions": lambda rng, size: rng.choice([[1.0, 0.0], [0.4, 0.6]], size),
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("cluster_count", "repeat_count"), [(30, 1), (600, 1), (60, 20)])
def test_panel_accepts_correct_propensity(design, cluster_count, repeat_count):
    rng = np.random.default_rng(1)
    for _ in range(20):
        table = simulate_table(DESIGNS[design](rng, cluster_count), rng, repeat_count)
        assert create_panel(table, "logged").propensity.tolist() == table.logged.tolist()
