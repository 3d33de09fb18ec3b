"""Signs of a simulator's mistakes, gathered from finished episodes, batches and open episodes.

Each sign is ruled out for good by the first evidence against it, and then costs nothing more.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection

from longrein.acting.step import by_policy
from longrein.ledger.episode import OpenEpisode
from longrein.ledger.ledger import Ledger
from longrein.ledger.records import EpisodeRecord, Step

_FEW_EPISODES = 5
_MANY_EPISODES = 20
_LONG_EPISODE = 10_000
_MOST_NAMES = 1000
_MOST_NAMES_SHOWN = 5


class Sign:
    """`weight` is the evidence for a mistake, as a share of what it takes to say so."""

    doubt: str
    weight = 0.0
    closed = False

    def see_episode(self, record: EpisodeRecord, terminated: bool) -> None:
        """A training episode is over, with any status."""

    def see_steps(self, steps: list[Step]) -> None:
        """These are on their way to the learner."""

    def see_open(self, ledger: Ledger) -> None:
        """Called a few times a second."""

    def advice(self) -> str:
        raise NotImplementedError


class NoReward(Sign):
    doubt = "no reward is ever logged"
    _STEPS = 5000  # Random play on FrozenLake goes unpaid for this long once in about 10,000 runs.
    _SECONDS = 600  # For a simulator that would take all night over those steps.

    def __init__(self) -> None:
        self._episodes = self._steps = 0
        self._first_ending: float | None = None

    def see_episode(self, record: EpisodeRecord, terminated: bool) -> None:
        self.closed = any(life.reward for life in record.lives)
        # Those cut short prove nothing, since the reward may come only at the end.
        if record.status == "completed":
            self._episodes, self._steps = self._episodes + 1, self._steps + record.length
            self._first_ending = self._first_ending or time.monotonic()
            seconds = time.monotonic() - self._first_ending
            enough = max(self._steps / self._STEPS, seconds / self._SECONDS)
            self.weight = max(self.weight, min(self._episodes / _FEW_EPISODES, enough))

    def see_steps(self, steps: list[Step]) -> None:
        self.closed = any(step.reward for step in steps)

    def see_open(self, ledger: Ledger) -> None:
        episodes = ledger.open.values()
        self.closed = any(episode.reward for episode in episodes)
        self.weight = max(self.weight, _longest(episodes) / _LONG_EPISODE)

    def advice(self) -> str:
        return (
            "no reward other than 0 has been logged, so there is nothing to learn from. Call "
            "log_returns after each action, or return a reward from the environment's step. If "
            "rewards are only rare, pay for progress too."
        )


class Unrewarded(Sign):
    """Going unpaid counts against an agent by the share of the others that were paid.

    So where one of a hundred wins each game, an ordinary run of bad luck counts for little.
    """

    doubt = "an agent is never rewarded"
    _MOST_EPISODES = 2000

    def __init__(self, learning: Collection[str]) -> None:
        self._learning, self._episodes, self._next_length = learning, 0, _LONG_EPISODE
        self._paid: set[tuple[str, str]] = set()
        self._against: dict[tuple[str, str], float] = {}  # Both are by kind and name.

    def see_episode(self, record: EpisodeRecord, terminated: bool) -> None:
        self._see_lives(record, 1 / _MANY_EPISODES if record.status == "completed" else 0.0)
        self._episodes += any(life.reward for life in record.lives)
        self.closed = self._episodes > self._MOST_EPISODES or len(self._paid) > 100 * _MOST_NAMES

    def see_steps(self, steps: list[Step]) -> None:
        if self._against:  # A life's rewards may add up to 0.
            for agent, policy in {(step.agent, step.policy) for step in steps if step.reward}:
                self._clear({("agent", agent), ("policy", policy)})
            self._weigh()

    def see_open(self, ledger: Ledger) -> None:
        for episode in ledger.open.values():
            if episode.length >= self._next_length:
                self._next_length = 2 * episode.length  # A long episode's record is costly.
                self._see_lives(episode.record(), 1.0, _LONG_EPISODE)

    def advice(self) -> str:
        unpaid = [key for key, weight in self._against.items() if weight >= self.weight / 2]
        agents = [name for kind, name in unpaid if kind == "agent"]
        names = agents or [name for _, name in unpaid]
        shown = ", ".join(map(repr, names[:_MOST_NAMES_SHOWN]))
        more = f" and {len(names) - _MOST_NAMES_SHOWN} more" * (len(names) > _MOST_NAMES_SHOWN)
        who = "agent" + "s" * (len(names) > 1) if agents else "the agents of policy"
        return (
            f"{who} {shown}{more}: never rewarded, though others are. An agent learns only from "
            "its own rewards, so check the ids in the dict of rewards, and pay a team's reward to "
            "each of its members."
        )

    def _see_lives(self, record: EpisodeRecord, worth: float, least_steps: int = 1) -> None:
        for kind in ("agent", "policy"):
            lives = [((kind, getattr(life, kind)), life) for life in record.lives]
            paid = {key for key, life in lives if life.reward}
            others = max(len({key for key, _ in lives}) - 1, 1)
            self._clear(paid)
            for key in dict.fromkeys(
                key
                for key, life in lives
                if life.steps >= least_steps and life.policy in self._learning
            ):
                has_room = key in self._against or len(self._against) < _MOST_NAMES
                if paid and key not in self._paid and (has_room or kind == "policy"):
                    self._against[key] = self._against.get(key, 0.0) + worth * len(paid) / others
        self._weigh()

    def _clear(self, paid: set[tuple[str, str]]) -> None:
        self._paid |= paid
        for key in paid:
            self._against.pop(key, None)

    def _weigh(self) -> None:
        self.weight = round(max(self._against.values(), default=0.0), 9)


class Endless(Sign):
    """No episode completes: one runs on and on, or each is left behind for a new one."""

    doubt = "episodes never end"
    _LEFT_BEHIND = 10
    _LONG_AT_THE_END = 2500

    def __init__(self) -> None:
        self._abandoned = 0
        self._lengths: dict[int, int] = {}
        self._compare_at = 0

    def see_episode(self, record: EpisodeRecord, terminated: bool) -> None:
        self.closed = record.status == "completed"
        self._abandoned += record.status == "abandoned" and record.length > 0
        cut_off = record.length / self._LONG_AT_THE_END if record.status == "interrupted" else 0
        self.weight = max(self.weight, self._abandoned / self._LEFT_BEHIND, cut_off)

    def see_open(self, ledger: Ledger) -> None:
        self.closed = ledger.completed > 0
        self.weight = max(self.weight, _longest(ledger.open.values()) / _LONG_EPISODE)
        if ledger.timesteps >= self._compare_at:
            lengths = {serial: e.length for serial, e in ledger.open.items() if e.length}
            still = sum(lengths.get(serial) == length for serial, length in self._lengths.items())
            if 2 * still > len(self._lengths):
                self.weight = max(self.weight, still / self._LEFT_BEHIND)
            # By then, each of many episodes that run side by side will have had its turn.
            self._lengths, self._compare_at = lengths, ledger.timesteps + 500 + 5 * len(lengths)

    def advice(self) -> str:
        return (
            "episodes never end, so there is no episode reward to report or to rank by. Call "
            "end_episode before starting the next, or give the environment a time limit. If the "
            "task has no end, cut it into pieces with truncated=True."
        )


class SameLength(Sign):
    """Episodes terminate at the longest length yet: from the first, or once they get that far."""

    doubt = "a time limit is not marked as truncation"
    _SHORTEST = 5  # Less is a bandit or a matrix game.
    _SHORTEST_REACHED = 50  # Less may be a board that good players fill.

    def __init__(self) -> None:
        self._episodes = self._streak = self._longest = 0

    def see_episode(self, record: EpisodeRecord, terminated: bool) -> None:
        if record.status == "completed":
            self._episodes += 1
            if record.length > self._longest:
                self._longest, self._streak = record.length, 0
            self._streak = self._streak + 1 if terminated and record.length == self._longest else 0
            least = self._SHORTEST if self._streak == self._episodes else self._SHORTEST_REACHED
            self.weight = self._streak / _MANY_EPISODES if self._longest >= least else 0.0

    def advice(self) -> str:
        return (
            f"{self._streak} episodes in a row have terminated after exactly {self._longest:,} "
            "steps, which looks like a time limit. If it is one, end them with truncated=True and "
            "the last observation, or the learner takes that state to have no future. If the task "
            "truly ends there, have the time left in the observation."
        )


class Unchanging(Sign):
    """A life's last step is left out, so a bandit, which has no other, may observe a constant."""

    doubt = "the observation never changes"
    _STEPS = 500

    def __init__(self, learning: Collection[str]) -> None:
        self._suspects = set(learning)
        self._first: dict[str, bytes] = {}
        self._varied: set[str] = set()
        self._still: Counter[str] = Counter()
        self._any_moved = False

    def see_steps(self, steps: list[Step]) -> None:
        for policy, team in by_policy(steps).items():
            if policy in self._suspects:
                inner = [step for step in team if not (step.terminated or step.truncated)]
                first = self._first.setdefault(policy, team[0].obs)
                self._still[policy] += len(inner)
                if any(step.obs != first for step in team):
                    self._varied.add(policy)
                if any(step.next_obs != step.obs for step in inner):
                    self._any_moved = True
                    self._suspects.remove(policy)
        if self._any_moved:  # Beside those that move, one agent may be shown just each goal.
            self._suspects -= self._varied
        self.closed = not self._suspects
        self.weight = max((self._still[p] for p in self._suspects), default=0) / self._STEPS

    def advice(self) -> str:
        policy = max(sorted(self._suspects), key=self._still.__getitem__)
        when = " within an episode" if policy in self._varied else ""
        return (
            f"the observation of policy {policy!r} never changes{when}, so it cannot see what its "
            "actions do. Read the simulator's state anew for each request for an action."
        )


class Symptoms:
    """Warns of each mistake once. It belongs to the thread that drives the ledger.

    `learning` names the policies that learn. The others need neither rewards nor observations.
    """

    def __init__(self, learning: Collection[str], named: bool, warn: Callable[[str], None]) -> None:
        self._endless, self._no_reward = Endless(), NoReward()
        self._signs: list[Sign] = [self._endless]
        if learning:
            self._signs += [self._no_reward, SameLength(), Unchanging(learning)]
            self._signs += [Unrewarded(learning)] if named else []
        self._warn = warn

    @property
    def endless(self) -> bool:
        return self._endless.weight >= 1

    @property
    def doubts(self) -> list[str]:
        """The mistakes that there is some evidence of, but not enough."""
        return [sign.doubt for sign in self._signs if sign.weight]

    def see_episode(self, record: EpisodeRecord, terminated: bool) -> None:
        if record.training:
            for sign in self._signs:
                sign.see_episode(record, terminated)
            self.judge()

    def see_steps(self, steps: list[Step]) -> None:
        for sign in self._signs:
            sign.see_steps(steps)
        self.judge()

    def see_open(self, ledger: Ledger) -> None:
        for sign in self._signs:
            sign.see_open(ledger)
        self.judge()

    def see_no_call_for_rewards(self) -> None:
        """Not even of 0, so they are not merely rare."""
        self._no_reward.weight = 1.0

    def judge(self, enough: float = 1.0) -> None:
        for sign in self._signs:
            if not sign.closed and sign.weight >= enough:
                sign.closed = True
                self._warn(sign.advice())
        self._signs = [sign for sign in self._signs if not sign.closed]


def _longest(episodes: Collection[OpenEpisode]) -> int:
    return max((episode.length for episode in episodes if episode.training), default=0)
