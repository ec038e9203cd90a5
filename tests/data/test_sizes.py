"""Each stated limit is accepted, and input beyond it is refused by `Panel`."""

import numpy as np
import pandas as pd
import pytest

from cfstat import DataError, Panel, limits


def create_panel(level_count=2, action_count=2, state_count=1, reward="reward"):
    index = np.arange(1200)
    rng = np.random.default_rng(0)
    states = {f"x{column}": rng.normal(size=len(index)) for column in range(state_count)}
    table = pd.DataFrame({"z": (index % level_count).astype(str), "action": index % action_count, **states})
    table = table.assign(z="group " + table.z, reward=rng.normal(size=len(index)))
    return Panel(table, id=None, t=None, state=list(states), reward=reward)


@pytest.mark.parametrize(
    ("name", "limit", "others"),
    [
        ("level_count", limits.MAX_LEVELS, {}),
        ("action_count", limits.MAX_ACTIONS, {}),
        ("state_count", limits.MAX_STATES, {}),
        ("state_count", 22, {"level_count": 12}),
        ("state_count", 14, {"level_count": 12, "action_count": 30}),
    ],
)
def test_panel_accepts_limit_and_rejects_more(name, limit, others):
    assert len(create_panel(**others, **{name: limit})) == 1200
    with pytest.raises(DataError, match="the limit is"):
        create_panel(**others, **{name: limit + 1})


def test_joint_limits_do_not_apply_without_rewards():
    assert not create_panel(level_count=12, action_count=30, state_count=40, reward=None).has_rewards
