"""`estimate_effects` against known effects, and against weighted and centred least squares."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.regression.linear_model import OLS, WLS

import cfstat
from cfstat.estimation.effects.projection import (
    EffectSample,
    compute_modification_test,
    compute_slope_scores,
    project_effects,
)

CARRYOVER = 0.8  # the effect of an action on the next state, which adds 1 to the reward and halves at each step


def simulate_trial(person_count, step_count, seed=0, dropout_rate=0.0, blank_rate=0.0):
    """Return a trial whose proximal effect is 1 - 0.02 t + 0.5 state, with action 1 allowed if `is_open`.

    Dropout follows a negative reward, and rewards are blank mostly under action 1 in positive states.
    """
    rng = np.random.default_rng(seed)
    state, trait = rng.normal(size=(2, person_count))
    is_present = np.ones(person_count, dtype=bool)
    steps = []
    for t in range(step_count):
        is_open = rng.random(person_count) < 0.8
        action = 1 * (is_open & (rng.random(person_count) < 0.6))
        reward = state + 0.5 * trait + action * (1 - 0.02 * t + 0.5 * state) + rng.normal(size=person_count)
        is_blank = rng.random(person_count) < blank_rate * np.where(action * state > 0, 1, 0.2)
        columns = {
            "id": np.arange(person_count),
            "t": t,
            "z": np.arange(person_count) % 2,
            "state": state,
            "is_open": is_open,
            "action": action,
            "propensity": np.where(is_open, np.where(action, 0.6, 0.4), 1.0),
            "reward": np.where(is_blank, np.nan, reward),
        }
        steps.append(pd.DataFrame(columns)[is_present])
        is_present = is_present & (rng.random(person_count) >= dropout_rate * (reward < 0))
        state = 0.5 * state + CARRYOVER * action + 0.5 * rng.normal(size=person_count)
    return pd.concat(steps, ignore_index=True)


def make_trial_panel(table):
    return cfstat.Panel(table, propensity="propensity", allowed={1: "is_open"})


def simulate_single_decisions(person_count=3000, seed=0):
    """Return confounded decisions whose effects against "none" are `state` for "drug" and 1 for "surgery"."""
    rng = np.random.default_rng(seed)
    state = rng.normal(size=person_count)
    code = (np.outer(state, [0, 0.5, -0.5]) + rng.gumbel(size=(person_count, 3))).argmax(axis=1)
    reward = 2 * state + (code == 1) * state + (code == 2) + rng.normal(size=person_count)
    action = np.array(["none", "drug", "surgery"])[code]
    return pd.DataFrame({"z": np.arange(person_count) % 2, "state": state, "action": action, "reward": reward})


def make_single_panel(table, **roles):
    return cfstat.Panel(table, id=None, t=None, **roles)


def assert_near_truth(table, expected, max_std_error):
    assert (table["std_error"] < max_std_error).all()
    assert (abs(table["estimate"] - expected) < 3 * table["std_error"]).all(), table


def test_proximal_effect_agrees_with_weighted_and_centred_least_squares():
    table = simulate_trial(40, 100)
    available = table[table["is_open"]]
    centred = available["action"] - 0.6
    noise = table["reward"] - table["state"] - table["action"] * (1 - 0.02 * table["t"] + 0.5 * table["state"])
    # `trait_estimate` uses only the noise of the person's earlier rows.
    trait_estimate = (noise.groupby(table["id"]).cumsum() - noise) / (table["t"] + 4)
    controls = [np.ones(len(available)), available["t"], available["state"], trait_estimate[available.index]]
    fit = OLS(available["reward"].to_numpy(), np.column_stack([*controls, centred, centred * available["t"]])).fit(
        cov_type="cluster", cov_kwds={"groups": available["id"]}
    )
    result = cfstat.estimate_effects("~ t", make_trial_panel(table)).tidy()
    assert (abs(result["estimate"] - fit.params[-2:]) < fit.bse[-2:] / 3).all()
    np.testing.assert_allclose(result["std_error"], fit.bse[-2:], rtol=0.1)


def test_proximal_effect_is_recovered_under_blank_rewards_and_dropout():
    panel = make_trial_panel(simulate_trial(1500, 6, dropout_rate=0.4, blank_rate=0.5))
    result = cfstat.estimate_effects("~ t + state", panel)
    assert result.tidy()["term"].tolist() == ["Intercept", "t", "state"]
    assert_near_truth(result.tidy(), [1, -0.02, 0.5], 0.08)
    assert result.modification.p_value < 1e-6
    assert result.notes == ()


@pytest.mark.parametrize(("gamma", "dropout_rate"), [(0.8, 0.0), (0.8, 0.4), (1.0, 0.4), (0.01, 0.0)])
def test_discounted_effect_follows_the_logged_behaviour_without_dropout(gamma, dropout_rate):
    step_count = 5
    panel = make_trial_panel(simulate_trial(4000, step_count, seed=1, dropout_rate=dropout_rate))
    state_slope = 1 + 0.5 * 0.8 * 0.6  # slope of a later reward in the state, averaged over the logged actions
    delayed = [sum(gamma**k * CARRYOVER * 0.5 ** (k - 1) for k in range(1, step_count - t)) for t in range(step_count)]
    expected = 1 - 0.02 * np.arange(step_count) + state_slope * np.array(delayed)
    result = cfstat.estimate_effects("~ 0 + C(t) + state", panel, gamma=gamma)
    assert_near_truth(result.tidy(), [*expected, 0.5], 0.25)


def test_each_action_is_compared_with_the_reference_under_confounding():
    result = cfstat.estimate_effects("~ state", make_single_panel(simulate_single_decisions()), reference="none")
    assert result.tidy()["action"].tolist() == ["drug", "drug", "surgery", "surgery"]
    assert_near_truth(result.tidy(), [0, 1, 1, 0], 0.08)
    assert_near_truth(result.average, [0, 1], 0.08)
    assert result.modification.df == 2


def test_sampling_weights_define_the_population():
    table = simulate_single_decisions().assign(weight=lambda table: np.where(table["state"] > 0, 4.0, 1.0))
    result = cfstat.estimate_effects("~ 1", make_single_panel(table, weights="weight"), reference="none")
    assert_near_truth(result.tidy(), [0.6 * np.sqrt(2 / np.pi), 1], 0.08)
    assert np.isnan(result.modification.p_value)


def test_errors_are_clustered():
    table = simulate_single_decisions().assign(site=lambda table: table.index // 100)
    site_effects = np.random.default_rng(1).normal(size=30)
    table["reward"] += (table["action"] == "surgery") * site_effects[table["site"]]
    result = cfstat.estimate_effects("~ 1", make_single_panel(table, cluster="site"), reference="none")
    assert result.tidy()["std_error"].iloc[1] == pytest.approx(site_effects.std(ddof=1) / np.sqrt(30), rel=0.25)


def test_trial_in_which_nobody_changes_arm_has_one_decision_a_person():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat(np.arange(600), 3), "t": np.tile(np.arange(3), 600), "propensity": 0.5})
    table = table.assign(z=table["id"] % 2, state=rng.normal(size=1800), action=rng.integers(2, size=600).repeat(3))
    table["reward"] = table["action"] * (1 + table["t"]) + rng.normal(size=1800)
    result = cfstat.estimate_effects("~ 1", cfstat.Panel(table, propensity="propensity"), gamma=1)
    assert_near_truth(result.tidy(), 6, 0.2)


def test_actions_of_different_stages_are_not_compared():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat(np.arange(400), 2), "t": np.tile([0, 1], 400), "state": rng.normal(size=800)})
    table = table.assign(z=table["id"] % 2, action=np.array(list("abcd"))[2 * table["t"] + rng.integers(2, size=800)])
    table["reward"] = (table["action"] == "d") + 3 * table["t"] + rng.normal(size=800)
    result = cfstat.estimate_effects("~ 1", table, reference="c").tidy().dropna()
    assert result["action"].tolist() == ["d"]
    assert_near_truth(result, 1, 0.15)


def test_decisions_without_overlap_are_excluded_and_counted():
    table = simulate_trial(300, 5)
    result = cfstat.estimate_effects("~ 1", cfstat.Panel(table, propensity="propensity"))
    assert f"{np.count_nonzero(~table['is_open'])} of 1,500" in result.notes[0]


@pytest.mark.parametrize("rare_label", ["a", "x"])  # the reference label, and another
def test_small_cells_are_suppressed(rare_label):
    table = simulate_single_decisions(600)
    table["ward"] = np.where(table.index % 4 < 2, "m", "n")
    rare_index = [
        table.index[table["action"] == action][:count] for action, count in (("drug", 3), ("none", 9), ("surgery", 9))
    ]
    table.loc[np.concatenate(rare_index), "ward"] = rare_label
    result = cfstat.estimate_effects("~ ward + state", make_single_panel(table, covariates="ward"), reference="none")
    blank = result.tidy()[result.tidy()["estimate"].isna()]
    assert set(blank["action"]) == {"drug"}
    assert blank["term"].tolist() == (["ward[T.x]"] if rare_label == "x" else ["Intercept", "ward[T.m]", "ward[T.n]"])


def test_aliased_terms_are_blank_and_incomplete_rows_are_counted():
    table = simulate_single_decisions(600).assign(dose=np.random.default_rng(1).normal(size=600))
    table.loc[:19, "dose"] = np.nan
    result = cfstat.estimate_effects("~ dose + I(2 * dose)", make_single_panel(table, state=["state", "dose"]))
    assert result.tidy()["estimate"].isna().tolist() == [False, False, True] * 2
    assert result.notes[0].endswith(": 20.")


def test_projection_equals_statsmodels_weighted_least_squares():
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(60), 5)
    matrix = np.column_stack([np.ones(300), rng.normal(size=(300, 2))])
    is_treated = rng.random(300) < 0.5
    sample = EffectSample(rng.normal(size=300), rng.uniform(1, 3, 300), person, person // 3, (is_treated, ~is_treated))
    result = project_effects(sample, matrix, np.ones(3, dtype=bool))
    expected = WLS(sample.pseudo_effects, matrix, sample.weights).fit(
        cov_type="cluster", cov_kwds={"groups": sample.unit}
    )
    np.testing.assert_allclose([result.estimate, result.std_error], [expected.params, expected.bse], rtol=1e-10)


def test_modification_test_keeps_its_size_with_few_units_and_many_terms():
    rng = np.random.default_rng(0)
    unit = np.repeat(np.arange(25), 8)
    p_values = []
    for _ in range(400):
        sample = EffectSample(2 + rng.normal(size=25)[unit] + rng.normal(size=200), np.ones(200), unit, unit, ())
        matrix = np.hstack([np.ones((200, 1)), rng.normal(size=(25, 3))[unit], rng.normal(size=(200, 3))])
        p_values.append(compute_modification_test(compute_slope_scores(sample, matrix, 25)).p_value)
    assert 0.015 < np.mean(np.array(p_values) < 0.05) < 0.08


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("reward ~ state", {}, "one-sided"),
        ("~ action", {}, "action"),
        ("~ lead(state)", {}, "lead"),
        (None, {}, "must be a string"),
        ("~ state", {"reference": "placebo"}, "not one of the logged actions"),
        ("~ state", {"gamma": 2}, "gamma"),
    ],
)
def test_invalid_arguments_are_rejected(formula, options, message):
    with pytest.raises(cfstat.DataError, match=message):
        cfstat.estimate_effects(formula, make_trial_panel(simulate_trial(60, 3)), **options)


def simulate_parallel_arms(person_count=900, step_count=4):
    """Return a trial in which arm 1 adds 1 to each reward, with entry times from 0 to 5."""
    rng = np.random.default_rng(0)
    person, step = np.divmod(np.arange(person_count * step_count), step_count)
    arm = rng.integers(2, size=person_count)[person]
    state, noise = rng.normal(size=(2, len(person)))
    columns = {"id": person, "t": step + person % 6, "z": person // 6 % 2, "state": state, "action": arm}
    return pd.DataFrame(columns | {"reward": arm + 0.5 * (state + noise)})


def test_effect_of_an_arm_is_not_truncated_by_the_end_of_the_table():
    effects = cfstat.estimate_effects("~ 1", simulate_parallel_arms().query("t <= 5"), gamma=1)
    assert effects.average["estimate"].item() == pytest.approx(4, abs=0.4)
    assert any("before their horizon: 450" in note for note in effects.notes)


def test_arm_on_the_first_row_only_warns_that_later_rewards_are_ignored():
    table = simulate_parallel_arms(120)
    table["action"] = table["action"].mask(table["id"].duplicated())
    with pytest.warns(cfstat.CfstatWarning, match="rewards on later rows are ignored"):
        cfstat.estimate_effects("~ 1", table, gamma=1)


def test_known_propensity_of_zero_is_outside_the_action_support():
    """Where `is_open` is false, only the propensity of 1 shows that action 1 was impossible."""
    table = simulate_trial(100, 5)
    panel = cfstat.Panel(table.drop(columns="is_open"), propensity="propensity")
    assert "action support" in cfstat.policy_value(1, panel).doubts
    assert "action support" not in cfstat.policy_value(0, panel).doubts
    assert "action support" not in cfstat.policy_value(1, make_trial_panel(table)).doubts
