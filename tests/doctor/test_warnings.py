import json
import random

import pytest
from runs import ONE_AGENT, serving, until

import longrein
from longrein.acting.roster import Layout, PolicySpaces, Roster, sole_layout
from longrein.ledger.books import Book
from longrein.ledger.ledger import Ledger
from longrein.ledger.listener import Listener
from longrein.spaces import Box, Discrete
from longrein.training.checking.symptoms import Symptoms

SPACES = (Box((1,)), Discrete(2))


class Simulation(Listener):
    """A real ledger, looked at as training does: at endings, at full batches and now and then."""

    def __init__(self, *policies, learning=None):
        named = {name: PolicySpaces(*SPACES, [f"{name}*"]) for name in policies}
        roster = Roster(Layout(True, named) if named else sole_layout(*SPACES))
        self.ledger = Ledger(roster, self, {name: Book(200, True) for name in roster.roles})
        self.warnings, self.rng = [], random.Random(0)
        self.symptoms = Symptoms(learning or list(roster.roles), bool(named), self.warnings.append)

    def ended(self, episode, record, steps):
        self.symptoms.see_episode(record, episode.terminated)

    def step(self, episode, observation=None, reward=1.0):
        if observation is None:
            fresh = [self.rng.random()]
            observation = dict.fromkeys(reward, fresh) if isinstance(reward, dict) else fresh
        episode.acted(episode.cast.steps(observation))
        episode.log_returns(reward)
        for book in self.ledger.books.values():
            if book.full:
                self.symptoms.see_steps(book.take())
        if self.ledger.timesteps % 100 == 0:
            self.symptoms.see_open(self.ledger)

    def play(self, length, observation=None, reward=1.0, truncated=True):
        episode = self.ledger.start()
        for _ in range(length):
            self.step(episode, observation, reward)
        episode.end(None, truncated)

    def said_once(self, words):
        return len(self.warnings) == 1 and words in self.warnings[0]


def test_no_reward():
    sim = Simulation()
    for _ in range(49):
        sim.play(100, reward=0.0)
    assert not sim.warnings
    for _ in range(10):
        sim.play(100, reward=0.0)
    assert sim.said_once("no reward other than 0")


def test_many_long_episodes_side_by_side_that_pay_at_the_end_are_healthy():
    sim = Simulation()
    episodes = [sim.ledger.start() for _ in range(40)]
    for _ in range(150):
        for episode in episodes:
            sim.step(episode, reward=0.0)
    for episode in episodes:
        episode.log_returns(1.0)
        episode.end(None, True)
    assert not sim.warnings


def test_an_agent_that_is_never_rewarded():
    sim = Simulation("bot")
    for _ in range(60):
        sim.play(3, reward={"bot_1": 1.0, "bot_2": 0.0, "bot_3": -1.0})
    assert sim.said_once("agent 'bot_2': never rewarded")


def test_a_policy_whose_passing_agents_are_never_rewarded():
    sim = Simulation("car", "light")
    for number in range(30):
        sim.play(3, reward={f"car_{number}": 0.0, "light": 1.0})
    assert sim.said_once("policy 'car': never rewarded")


def test_a_scripted_opponent_needs_no_reward():
    sim = Simulation("hero", "foe", learning=["hero"])
    for _ in range(40):
        sim.play(3, reward={"hero": 1.0, "foe": 0.0})
    assert not sim.warnings


def test_one_winner_among_many_is_healthy():
    sim = Simulation("p")
    for _ in range(100):
        winner = sim.rng.randrange(50)
        sim.play(1, reward={f"p{n}": float(n == winner) for n in range(50)})
    assert not sim.warnings


def test_an_episode_that_runs_on_with_an_unrewarded_agent():
    sim = Simulation("bot")
    episode = sim.ledger.start()
    for _ in range(10_500):
        sim.step(episode, reward={"bot_1": 1.0, "bot_2": 0.0})
    endless, unrewarded = sim.warnings
    assert "episodes never end" in endless and "'bot_2'" in unrewarded


@pytest.mark.parametrize("abandoned", [False, True])
def test_episodes_that_are_left_behind(abandoned):
    sim = Simulation()
    for _ in range(100):
        episode = sim.ledger.start()
        for _ in range(30):
            sim.step(episode)
        if abandoned:
            episode.cut_short("abandoned")
    assert sim.said_once("episodes never end")


@pytest.mark.parametrize(
    ("lengths", "truncated", "warned"),
    [
        ([10] * 50, False, True),
        ([10] * 50, True, False),
        ([1] * 50, False, False),
        ([20, 35, 18, *[60] * 30], False, True),  # It has learned to last until the limit.
        ([5, 7, 6, *[9] * 50], False, False),  # Good players draw at tic-tac-toe.
        ([200, 90, *[60] * 30], False, False),  # It has found the shortest way.
    ],
)
def test_terminating_at_one_length(lengths, truncated, warned):
    sim = Simulation()
    for length in lengths:
        sim.play(length, truncated=truncated)
    assert sim.said_once(f"exactly {lengths[-1]} steps") if warned else not sim.warnings


@pytest.mark.parametrize(("stale", "words"), [(0, "never changes, so"), (1, "within an episode")])
def test_an_observation_that_never_changes(stale, words):
    sim = Simulation()
    for number in range(60):
        sim.play(20, [stale * number])
    assert sim.said_once(words)


def test_a_bandit_may_observe_a_constant():
    sim = Simulation()
    for _ in range(1500):
        sim.play(1, [0.0], truncated=False)
    assert not sim.warnings


def test_a_speaker_may_see_only_each_episodes_goal():
    sim = Simulation("speaker", "listener")
    for goal in range(60):
        episode = sim.ledger.start()
        for t in range(20):
            sim.step(episode, {"speaker": [goal], "listener": [t]}, {"speaker": 1, "listener": 1})
        episode.end(None, True)
    assert not sim.warnings


def test_a_population_warns_once_in_the_console_and_on_the_page(tmp_path, capsys):
    settings = ONE_AGENT | {"algorithm": {"batch_size": 600}, "population": {"size": 2}}
    with serving(tmp_path / "run", settings) as trainer:
        with longrein.PolicyClient(trainer.address) as client:
            for _ in range(130):
                episode = client.start_episode()
                for _ in range(10):
                    client.get_action(episode, [0, 0])
                    client.log_returns(episode, 1.0)
                client.end_episode(episode)
        until(lambda: all(trial.iteration for trial in trainer.status().trials))
    same_length, unchanging = json.loads((trainer.dir / "status.json").read_text())["warnings"]
    assert "exactly 10 steps" in same_length and "never changes" in unchanging
    printed = "".join(capsys.readouterr())
    assert printed.count("exactly 10 steps") == printed.count("never changes") == 1
