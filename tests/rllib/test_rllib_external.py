import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from runs import ONE_AGENT, ZERO, column, table

import longrein

PLANE = Box(-1, 1, (2,))


class Counter(longrein.ExternalEnv):
    def __init__(self, pay):
        super().__init__(Discrete(2), PLANE)
        self.pay = pay

    def run(self):
        while True:
            episode = self.start_episode()
            for queue in (4, 2, 0):
                assert self.get_action(episode, ZERO) in (0, 1)
                self.log_returns(episode, self.pay)
                self.log_metric(episode, "queue", queue)
            self.end_episode(episode, ZERO)


class Pair(longrein.ExternalMultiAgentEnv):
    """Plays one episode, with the keywords of RLlib's class."""

    def run(self):
        episode = self.start_episode()
        actions = self.get_action(episode, observation_dict={"cat_0": ZERO, "dog_0": ZERO})
        self.log_returns(episode, reward_dict={"cat_0": 1, "dog_0": np.size(actions["dog_0"])})
        self.end_episode(episode, observation_dict={})


def train(out, env, kwargs, count=1, **settings):
    env = {"id": env, "kwargs": kwargs, "count": count}
    return longrein.train({"env": env, **settings}, out, quiet=True)


def test_copies_of_an_external_env_run_until_the_stop_rule(tmp_path):
    train(tmp_path, Counter, {"pay": 2}, count=2, stop={"episodes": 6})
    completed = [row for row in table(tmp_path, "episodes") if row["status"] == "completed"]
    assert len(completed) >= 6
    assert {(float(r["reward"]), float(r["custom_metrics/queue"])) for r in completed} == {(6, 2)}


BY_AGENT = {"cat_0": Discrete(2), "dog_0": Box(0, 1, (3,))}
NAMED = {"cats": {"agents": ["cat_*"]}, "dogs": {"agents": ["dog_*"]}}


@pytest.mark.parametrize(
    "actions, policies, expected",
    [
        (Discrete(2), {}, [("default_policy", 1), ("default_policy", 1)]),
        (Discrete(2), NAMED, [("cats", 1), ("dogs", 1)]),
        (BY_AGENT, {}, [("cat", 1), ("dog", 3)]),
        (BY_AGENT, NAMED, [("cats", 1), ("dogs", 3)]),
    ],
)
def test_agents_get_policies_by_their_spaces_or_the_settings(tmp_path, actions, policies, expected):
    train(tmp_path, Pair, {"action_space": actions, "observation_space": PLANE}, policies=policies)
    assert [(r["policy"], float(r["reward"])) for r in table(tmp_path, "agents")] == expected


def test_the_settings_may_give_the_spaces(tmp_path):
    class Bare(Counter):
        def __init__(self):
            self.pay = 1

    train(tmp_path, Bare, {}, stop={"episodes": 1}, **ONE_AGENT)
    assert column(tmp_path, "episodes", "reward")[0] == 3


def test_a_failure_in_run_ends_the_training_with_it(tmp_path):
    with pytest.raises(longrein.CallRefused, match="reward: expected a number"):
        train(tmp_path, Counter, {"pay": "much"})


def test_a_call_outside_a_run_says_how_to_start_one():
    with pytest.raises(longrein.SimulatorError, match="name it as env.id"):
        Counter(1).run()
