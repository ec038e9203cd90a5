import numpy as np
import pandas as pd

import cfstat
from cfstat.transitions.worlds import impute_missing_states


def test_missing_state_is_drawn_from_normal_posterior():
    rng = np.random.default_rng(0)
    person_count = 3000
    slope = 0.8
    states = [rng.normal(size=person_count)]
    for _ in range(2):
        states.append(slope * states[-1] + rng.normal(size=person_count))
    table = pd.DataFrame(
        {"id": np.arange(person_count).repeat(3), "t": [0, 1, 2] * person_count, "state": np.ravel(states, "F")}
    )
    table = table.assign(z=table["id"] % 2, action=rng.integers(2, size=len(table)), reward=rng.normal(size=len(table)))
    model = cfstat.fit_transitions("~ state + z", table, noise="additive").models[0]
    rows = cfstat.Panel(table[(table["t"] != 1) | (table["id"] >= 1500)]).rows
    imputed = impute_missing_states(model, rows, rng).observations
    assert (imputed.state[rows.is_complete] == rows.observations.state[rows.is_complete]).all()
    assert (imputed.action[rows.has_action] == rows.observations.action[rows.has_action]).all()
    assert imputed.action.min() == 0
    previous, drawn, next_values = imputed.state.reshape(person_count, 3)[:1500].T
    errors = drawn - slope * (previous + next_values) / (1 + slope**2)
    assert abs(errors.var() - 1 / (1 + slope**2)) < 0.08
    assert abs(np.corrcoef(errors, next_values)[0, 1]) < 0.1


def test_cross_fitting_does_not_bias_discrete_state():
    design = cfstat.discrete_design()
    states = ["test", "score"]
    train_panel, test_panel = (cfstat.Panel(cfstat.simulate(design, 300, seed=seed), state=states) for seed in (0, 1))
    single_fit, cross_fit = (
        cfstat.fit_transitions("~ (test + score + action) * z", train_panel, folds=k) for k in (1, 2)
    )
    assert (
        abs((single_fit.counterfactuals(test_panel)["score"] - cross_fit.counterfactuals(test_panel)["score"]).mean())
        < 0.02
    )
