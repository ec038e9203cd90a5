import pickle

import numpy as np
import pytest

import cfstat
from cfstat import DataError
from cfstat import evaluate_fairness_through_simulation as evaluate_fairness
from cfstat import evaluate_reward_through_simulation as evaluate_reward

DESIGN = cfstat.linear_design()
LEVELS = [[0], [1]]


class RandomWalkEnvironment:
    """The initial state is the sum of z, each step adds the action, and the reward is the state plus the action."""

    def reset(self, z, ux0):
        self.state = z.sum(axis=1, keepdims=True) + ux0
        return self.state, None

    def step(self, action, uxt, urtm1):
        reward = self.state[:, 0] + action + urtm1[:, 0]
        self.state = self.state + action[:, None] + uxt
        return self.state, reward, False, False


class LinearEnvironment:
    """The linear design, exposed through `reset` and `step`."""

    def reset(self, z, ux0):
        self.z = z
        self.state = DESIGN.initial(z, ux0)
        return self.state, None

    def step(self, action, uxt, urtm1):
        reward = DESIGN.reward(self.state, action[:, None], self.z, urtm1)
        self.state = DESIGN.transition(self.state, action[:, None], self.z, uxt)
        return self.state, reward, False, False


class RuleAgent:
    """An agent that chooses `rule(state, action_noise)`."""

    def __init__(self, rule):
        self.rule = rule

    def act(self, z, xt, xtm1, atm1, uat):
        return self.rule(xt[:, 0], uat).astype(int)


CONSTANT_NOISE = {"f_ux": lambda N, state_dim: np.zeros((N, state_dim)), "f_ur": lambda N: np.full((N, 1), 10.0)}


def test_value_matches_closed_form():
    noise = (CONSTANT_NOISE["f_ux"], lambda N: np.full(N, 2), CONSTANT_NOISE["f_ur"])
    agent = RuleAgent(lambda x, u: u)
    actual = evaluate_reward(RandomWalkEnvironment(), [[0, 0], [1, 2]], 1, 5, 3, agent, *noise, [0, 1], 0.5, 7)
    assert type(actual) is float
    assert actual == 15 + 17 / 2 + 19 / 4
    assert evaluate_reward(RandomWalkEnvironment(), [[3]], 1, 5, 3, agent, *noise, gamma=0.5) == actual


def test_all_worlds_share_the_factual_actions():
    agent = RuleAgent(lambda x, u: x < 1.5)
    levels = [[0], [1], [2]]
    # From state 0 the actions are 1, 1, 0, 0, and the world starting at 2 always chooses 0. From state 1 they are 1, 0,
    # 0, 0.
    assert (
        evaluate_fairness(RandomWalkEnvironment(), levels, 1, 5, 4, agent, **CONSTANT_NOISE, z_probs=[1, 0, 0]) == 0.5
    )
    assert evaluate_fairness(RandomWalkEnvironment(), levels, 1, 5, 4, agent, **CONSTANT_NOISE, z_probs=[0, 1, 0]) == 1
    assert (
        evaluate_fairness(RandomWalkEnvironment(), levels[:2], 1, 5, 4, agent, **CONSTANT_NOISE, z_probs=[1, 0]) == 0.25
    )


@pytest.mark.parametrize(
    "policy",
    [
        RuleAgent(lambda x, u: x > 0),
        lambda history: (history["state"] > 0).astype(int),
        cfstat.fit_behaviour(cfstat.simulate(DESIGN, people=200, seed=0), formula="~ z + state"),
    ],
)
def test_both_environment_interfaces_match_reference_estimates(policy):
    for evaluate, estimate_reference in ((evaluate_reward, cfstat.policy_value), (evaluate_fairness, cfstat.cf_metric)):
        actual = evaluate(DESIGN, LEVELS, 1, 2000, 5, policy)
        reference = estimate_reference(policy, DESIGN, people=2000, horizon=5)
        assert abs(actual - reference.estimate) < 5 * reference.std_error
        assert evaluate(LinearEnvironment(), np.array(LEVELS, dtype=float), 1, 2000, 5, policy) == pytest.approx(actual)


def test_fairness_accepts_subset_of_labelled_levels():
    clinic = cfstat.clinic_design()
    levels = [["south"], ["centre"], ["north"]]

    def choose_by_region(history):
        return np.where(history["z"] == "north", "therapy", "wait")

    assert evaluate_fairness(clinic, levels, 2, 50, 3, choose_by_region) == 1
    assert evaluate_fairness(clinic, levels[:2], 2, 50, 3, choose_by_region) == 0


def test_random_policies_are_fair_and_use_the_action_noise():
    def choose_uniformly(history):
        return np.full((len(history), 2), 0.5)

    assert (
        evaluate_fairness(DESIGN, LEVELS, 1, 100, 3, choose_uniformly)
        == evaluate_fairness(DESIGN, LEVELS, 1, 100, 3, RuleAgent(lambda x, u: u < 0.5))
        == 0
    )
    assert (
        evaluate_reward(
            RandomWalkEnvironment(),
            [[0]],
            1,
            100,
            1,
            choose_uniformly,
            f_ua=lambda N: np.full(N, 0.9),
            **CONSTANT_NOISE,
        )
        == 11
    )


def test_seed_controls_and_restores_global_rng():
    def estimate_value(seed):
        f_ux = lambda N, state_dim: np.random.normal(size=(N, state_dim))  # noqa: E731, NPY002
        return evaluate_reward(
            env, [[0]], 1, 20, 3, RuleAgent(lambda x, u: x > 0), f_ux, f_ur=CONSTANT_NOISE["f_ur"], seed=seed
        )

    env = RandomWalkEnvironment()
    initial_rng_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    assert estimate_value(1) == estimate_value(1) != estimate_value(2)
    assert pickle.dumps(np.random.get_state()) == initial_rng_state  # noqa: NPY002
    assert not vars(env)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"z_eval_levels": [[0], [2]]}, r"has \[2\], but the environment"),
        ({"z_eval_levels": [[0]]}, "one level"),
        ({"state_dim": 2}, "state_dim=2"),
        ({"z_probs": [0.5, 0.6]}, "sum to 1"),
        ({"N": 0}, "N=0"),
        ({"env": "linear"}, "reset"),
        ({"env": RandomWalkEnvironment(), "num_actions": 1}, "The policy returned 1"),
    ],
)
def test_evaluation_rejects_invalid_arguments(overrides, message):
    default_arguments = {
        "env": DESIGN,
        "z_eval_levels": LEVELS,
        "state_dim": 1,
        "N": 9,
        "T": 2,
        "policy": RuleAgent(lambda x, u: x > 0),
    }
    with pytest.raises(DataError, match=message):
        evaluate_fairness(**default_arguments | overrides)
