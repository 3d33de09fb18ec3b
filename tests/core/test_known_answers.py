"""Scripts whose right answers are known, through every way in."""

import random
import time

import gymnasium
import numpy as np
import pytest
from paths import PATHS, WIRE_PATHS, connect, run_script
from pettingzoo import AECEnv
from runs import (
    MANY_AGENTS,
    ONE_AGENT,
    ZERO,
    board,
    books_balance,
    column,
    play,
    results,
    serving,
    table,
)

import longrein

EACH_STEP = {"algorithm": {"batch_size": 1}}
END = ("end_episode",)


def act(*agents):
    return ("get_action", dict.fromkeys(agents, ZERO))


def pay(**rewards):
    return ("log_returns", rewards)


def lives(run):
    return [(r["agent"], int(r["steps"]), float(r["reward"])) for r in table(run, "agents")]


@pytest.mark.parametrize("path", PATHS)
def test_rewards_by_agent(path, run, learner):
    run_script(path, [[act("a", "b"), pay(a=1, b=2), act("a"), pay(a=3), END]], run)
    assert lives(run) == [("a", 2, 4), ("b", 1, 2)]
    assert column(run, "episodes", "reward") == [6]
    (result,), scalars = results(run), board(run)
    expected = {"agent_reward_mean/a": 4, "agent_reward_mean/b": 2, "episode_reward_mean": 6}
    for key, value in (expected | {"episodes_total": 1, "policy_reward_mean/shared": 3}).items():
        assert result[key] == value
        assert column(run, "progress", key) == [value]
        assert scalars[key] == [(2, value)]


@pytest.mark.parametrize("path", PATHS)
def test_an_agent_leaves_early(path, run, learner):
    both = [act("a", "b"), pay(b=1), act("a", "b"), pay(a=-1, b=1), ("end_agent", "a")]
    run_script(path, [[*both, *[act("b"), pay(b=1)] * 3, END]], run, EACH_STEP)
    assert lives(run) == [("a", 2, -1), ("b", 5, 5)]
    assert column(run, "episodes", "length") == [5]
    last = [step for step in learner.steps if step.agent == "a"][-1]
    assert (last.reward, last.terminated, last.next_obs) == (-1, True, None)


@pytest.mark.parametrize("path", PATHS)
def test_reward_off_turn(path, run, learner):
    script = [[act("X"), act("O"), act("X"), pay(O=0.5), pay(X=1, O=-1), END]]
    run_script(path, script, run, EACH_STEP)
    assert (learner.rewards("X"), learner.rewards("O")) == ([0, 1], [-0.5])
    assert [step.terminated for step in learner.steps if step.agent == "O"] == [True]
    (episode,) = longrein.read_episodes(run)
    assert episode.agents["X"].rewards.tolist() == [0, 1]


@pytest.mark.parametrize("path", PATHS)
def test_turn_based_pay(path, run, learner):
    run_script(path, [[*[act("a"), pay(a=1), act("b"), pay(b=2)] * 6, END]], run, EACH_STEP)
    assert lives(run) == [("a", 6, 6), ("b", 6, 12)]
    assert (learner.rewards("a"), learner.rewards("b")) == ([1] * 6, [2] * 6)


class TakingTurns(AECEnv):
    metadata, possible_agents = {}, [0, 1]

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(13)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = [0, 1], 0, 0
        self.rewards, self._cumulative_rewards = {0: 0, 1: 0}, {0: 0, 1: 0}
        self.terminations, self.truncations = {0: False, 1: False}, {0: False, 1: False}
        self.infos = {0: {}, 1: {}}

    def observe(self, agent):
        return self.moves

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent], self.moves = 0, self.moves + 1
        self.rewards = {agent: agent + 1, 1 - agent: 0}
        self.terminations = dict.fromkeys(self.agents, self.moves == 12)
        self.agent_selection = 1 - agent
        return self._accumulate_rewards()


def test_turn_based_pay_in_an_aec_environment(run, learner):
    settings = {"env": {"id": TakingTurns, "count": 1}, "stop": {"episodes": 1}}
    longrein.train(settings | EACH_STEP, run, quiet=True)
    assert lives(run) == [("0", 6, 6), ("1", 6, 12)]
    assert (learner.rewards("0"), learner.rewards("1")) == ([1] * 6, [2] * 6)


@pytest.mark.parametrize("path", PATHS)
def test_cut_between_batches(path, run, learner):
    moves = [act("a"), pay(a=1), act("b"), pay(b=1)] * 5
    script = [[*moves, END], [act("c"), act("c"), END]]  # Two more, to fill the last batch.
    run_script(path, script, run, {"algorithm": {"batch_size": 3}})
    assert [len(batch) for batch in learner.batches] == [3] * 4
    assert sorted(step.t for step in learner.steps if step.agent != "c") == list(range(10))
    assert all(books_balance(row) for row in results(run))


@pytest.mark.parametrize("path", PATHS)
def test_endings(path, run, learner):
    last = {"seen": [5.0, 5.0]}
    script = [
        [
            act("dead", "seen", "unseen"),
            pay(dead=-10, seen=1, unseen=1),
            ("end_agent", "dead"),
            ("end_episode", last, True),
        ]
    ]
    run_script(path, script, run, EACH_STEP)
    trained = {s.agent: (s.reward, s.terminated, s.truncated, s.next_obs) for s in learner.steps}
    assert trained == {
        "dead": (-10, True, False, None),
        "seen": (1, False, True, np.float32([5, 5]).tobytes()),
    }
    assert results(run)[-1]["steps_untrained"] == 1
    assert ("unseen", 1, 1) in lives(run)


@pytest.mark.parametrize("path", PATHS)
def test_an_agent_comes_back_as_a_new_life(path, run, learner):
    first = [act("a", "b"), pay(a=1), ("end_agent", "a"), act("b")]
    run_script(path, [[*first, act("a", "b"), pay(a=2), END]], run, EACH_STEP)
    assert lives(run) == [("a", 1, 1), ("b", 3, 0), ("a", 1, 2)]
    assert len({step.life for step in learner.steps if step.agent == "a"}) == 2


@pytest.mark.parametrize("path", PATHS)
def test_a_reward_before_the_first_action_counts_but_trains_nothing(path, run, learner):
    run_script(path, [[act("a"), pay(b=7), act("b"), pay(b=1), END]], run, EACH_STEP)
    assert lives(run) == [("a", 1, 0), ("b", 1, 8)]
    assert learner.rewards("b") == [1]
    assert next(iter(longrein.read_episodes(run))).total_reward == 8


@pytest.mark.parametrize("path", PATHS)
def test_empty_episode(path, run, learner):
    run_script(path, [[END], [act("a"), pay(a=3), END]], run)
    assert [row["status"] for row in table(run, "episodes")] == ["empty", "completed"]
    assert column(run, "progress", "episode_reward_mean") == [3]


@pytest.mark.parametrize("path", PATHS)
def test_last_info_is_kept(path, run, learner):
    steps = [[act("a"), ("log_returns", {"a": 0}, {"a": {"k": k}})] for k in (1, 2)]
    run_script(path, [[*steps[0], *steps[1], END]], run, {"metrics": {"from_info": ["k"]}})
    (episode,) = longrein.read_episodes(run)
    assert list(episode.agents["a"].infos) == [{"k": 1}, {"k": 2}]
    assert column(run, "progress", "custom_metrics/k_mean") == [1.5]
    assert column(run, "agents", "custom_metrics/k") == [1.5]


@pytest.mark.parametrize("path", PATHS)
def test_long_history(path, run, learner):
    run_script(path, [[act("a"), pay(a=n), END] for n in range(1, 251)], run)
    assert column(run, "episodes", "reward") == list(range(1, 251))
    assert column(run, "progress", "episode_reward_mean") == [125.5]
    assert column(run, "progress", "episode_reward_recent") == [240.5]


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_done_dict_applies_after_its_rewards(path, run, learner):
    script = [
        [
            act("a", "b"),
            ("log_returns", {"a": 1}, None, {"a": True, "b": False, "__all__": False}),
            ("end_agent", "a"),
            ("log_returns", {"a": 0, "b": 2}, None, {"__all__": True}),
            act("c"),
            END,
            END,
        ]
    ]
    run_script(path, script, run, EACH_STEP)
    assert lives(run) == [("a", 1, 1), ("b", 1, 2), ("c", 1, 0)]
    assert [step.terminated for step in learner.steps] == [True] * 3


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_bonus_for_the_departed(path, run, learner):
    with serving(run, MANY_AGENTS) as trainer, connect(path, trainer.address) as client:
        episode = client.start_episode()
        client.get_action(episode, {"a": ZERO, "b": ZERO})
        client.end_agent(episode, "b")
        with pytest.raises(longrein.CallRefused, match="'b' has ended.*end it later"):
            client.log_returns(episode, {"a": 1, "b": 100})
        client.log_returns(episode, {"a": 2})
        client.end_episode(episode)
    assert lives(run) == [("a", 1, 2), ("b", 1, 0)]


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_logged_actions_are_not_passed_off_as_the_policys(path, run, learner):
    logged = ("log_action", {"a": ZERO}, {"a": 1})
    run_script(path, [[act("a"), pay(a=1), logged, pay(a=2), act("a"), END]], run, EACH_STEP)
    assert [step.index for step in learner.steps] == [0, 2]
    assert (results(run)[-1]["steps_untrained"], lives(run)) == (1, [("a", 3, 3)])


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_actions_and_observations_do_not_drift(path, run, learner):
    space, rng = {"type": "discrete", "n": 9}, random.Random(0)
    settings = {"spaces": {"observation": space, "action": space}, "record": True}
    with serving(run, settings) as trainer, connect(path, trainer.address) as client:
        latest = {client.start_episode(): 0 for _ in range(3)}
        for _ in range(90):
            episode = rng.choice(list(latest))
            time.sleep(rng.random() / 2000)
            latest[episode] = client.get_action(episode, latest[episode])
        for episode, observation in latest.items():
            client.end_episode(episode, observation)
    episodes = list(longrein.read_episodes(run))
    assert sum(episode.length for episode in episodes) == 90
    assert all((episode.next_obs == episode.actions).all() for episode in episodes)


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_training_switched_off(path, run):
    with serving(run, ONE_AGENT | {"algorithm": {"batch_size": 64}}) as trainer:
        before = longrein.load_policy(run).weights
        with connect(path, trainer.address) as client:
            for _ in range(10):
                play(client, [1] * 100, training_enabled=False)
    after = longrein.load_policy(run).weights
    assert all(before[name].tobytes() == after[name].tobytes() for name in before)
    (result,) = results(run)
    assert (result["episode_reward_mean"], result["steps_untrained"]) == (100, 1000)


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_masks(path, run, learner):
    agents = [f"a{index}" for index in range(200)]
    policy = {
        "observation": {"type": "box", "shape": [2]},
        "action": {"type": "discrete", "n": 210},
    }
    mask = [int(index in (3, 77, 209)) for index in range(210)]
    with serving(run, {"policies": {"p": policy}}) as trainer:
        with connect(path, trainer.address) as client:
            episode, chosen = client.start_episode(), set()
            for _ in range(10):
                masks = dict.fromkeys(agents, mask)
                chosen |= {*client.get_action(episode, dict.fromkeys(agents, ZERO), masks).values()}
    assert chosen == {3, 77, 209}


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_several_values_in_one_step(path, run, learner):
    reducers = {"mean": 2, "sum": 6, "min": 0, "max": 4, "last": 0}
    logged = [
        ("log_metric", reducer, value, agent, reducer)
        for reducer in [*reducers, "hist"]
        for value in (4, 2, 0)
        for agent in (None, "a")
    ]
    run_script(path, [[act("a"), *logged, END]], run)
    (result,) = results(run)
    for reducer, expected in reducers.items():
        assert result[f"custom_metrics/{reducer}_mean"] == expected
        assert result[f"custom_metrics/{reducer}/a_mean"] == expected
        assert column(run, "episodes", f"custom_metrics/{reducer}") == [expected]
    assert result["hist_stats/hist"] == [4, 2, 0]


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_late_metric(path, run, learner):
    plain, costly = [act("a"), END], [act("a"), ("log_metric", "cost", 7), END]
    run_script(path, [plain, plain, costly], run, EACH_STEP)
    assert column(run, "progress", "custom_metrics/cost_mean") == [None, None, 7]
    assert column(run, "episodes", "iteration") == [1, 2, 3]
