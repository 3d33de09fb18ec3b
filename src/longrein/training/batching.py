"""A trial's collector: cuts batches, holds sources back for the learner, and applies stop rules."""

from __future__ import annotations

import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from longrein.acting.actor import Actor, PolicyDiverged
from longrein.algorithms.interface import Arrays, Intake, Progress
from longrein.ledger.ledger import Ledger
from longrein.ledger.records import Step
from longrein.sources.collector import Asking, Collector
from longrein.training.config import Config
from longrein.training.reporter import Reporter

_RUNNING_SECONDS = 2.0
_MOST_RUNNING_SHOWN = 100
_RELAXED_LAG = 64


@dataclass(slots=True)
class Cut:
    """Batches that were taken at one moment, and the result row if an iteration ended there."""

    batches: dict[str, list[Step]]
    progress: Progress
    episodes: Future[dict[str, Any]] | None = None
    books: dict[str, int] | None = None


class Batcher(Collector):
    def __init__(
        self,
        name: str,
        ledger: Ledger,
        actors: Mapping[str, Actor],
        intakes: Mapping[str, Intake],
        config: Config,
        reporter: Reporter,
        notify: Callable[[], None],
    ) -> None:
        super().__init__(name, ledger, actors)
        self.cuts: deque[Cut] = deque()
        """The trial's thread reads the oldest, and has `learned` remove them."""
        self.stop_reason: str | None = None
        """May be set from any thread."""
        self.diverged: str | None = None
        """Why the weights are beyond use, if they are."""
        self.pause_at = sys.maxsize
        """Hold everything from the end of the first iteration to reach this many steps."""
        self.relaxed = False
        """The learner waits for simulators to evaluate, so they must not wait for it."""
        self.before_finish: Callable[[Collector], None] = lambda collector: None
        self._intakes, self._reporter, self._notify = intakes, reporter, notify
        self._stop, self._max_lag = config.stop, config.max_lag
        self._realtime = config.server.realtime and config.env is None
        self._step_limit = config.stop.steps or sys.maxsize
        self._episode_limit = config.stop.episodes or sys.maxsize
        self.iteration = self._first_iteration = reporter.log.iteration
        self._row_timesteps = ledger.timesteps
        self._first_weights = {policy: actors[policy].weights for policy in intakes}
        self._lag: Counter[str] = Counter()
        self._taken: Counter[str] = Counter()
        self._taken_at = dict.fromkeys(intakes, time.monotonic())
        self._waited = 0.0
        self._behind_since: float | None = None
        self._spent_at: float | None = None
        self._running_at, self._running_before = time.monotonic(), 0
        self._showing_running = False
        if intakes:
            self.sync_steps = min(
                256, *(max(32, i.steps_per_update // 8) for i in intakes.values())
            )
        if self.iteration >= (config.stop.iterations or sys.maxsize):
            self.stop_reason = "iterations"

    def answer(self, requests: Sequence[Asking]) -> None:
        try:
            super().answer(requests)
        except PolicyDiverged as error:
            # Simulators are answered with the first weights until the trial is replaced or stopped.
            self.diverged = str(error)
            for policy, weights in self._first_weights.items():
                self.actors[policy].load(weights, self.actors[policy].version + 1)
            self._notify()
            super().answer(requests)

    def advance(self) -> None:
        if self.finished:
            return
        ledger = self.ledger
        self.room = self._step_limit - ledger.timesteps
        if ledger.batch_due:
            self._cut_full_batches()
        if ledger.completed >= self._episode_limit:
            self.stop_reason = self.stop_reason or "episodes"
        if self.stop_reason or (self.room <= 0 and not ledger.open):
            self.finish()
        elif self._reporter.wants_steps:
            self._update_held()

    def tick(self) -> None:
        if self.finished:
            return
        now, books = time.monotonic(), self.ledger.books
        overdue = [
            policy
            for policy, intake in self._intakes.items()
            if intake.update_every_seconds and books[policy].ready and not self._lag[policy]
            if now - self._taken_at[policy] >= intake.update_every_seconds
        ]
        if overdue:
            self._cut(overdue)
        if symptoms := self._reporter.symptoms:
            symptoms.see_open(self.ledger)
        if now - self._running_at >= _RUNNING_SECONDS:
            self._show_running(now)
        self._update_held()
        self.advance()
        if self.room <= 0:  # The last step's reward, and perhaps the ending, get a moment to come.
            self._spent_at = self._spent_at or now
            if now - self._spent_at >= 1:
                self.finish()

    def settled(self) -> Future[Any] | None:
        return self._reporter.desk.settled()

    def finish(self) -> None:
        """Interrupt what is open, and make a last cut of whatever is left."""
        if self.finished:
            return
        self.stop_reason = self.stop_reason or "steps"
        self._close_episodes()
        books = self.ledger.books
        while full := [policy for policy in self._intakes if books[policy].full]:
            self._cut(full)
        # Weights fitted to a handful of steps would be a poor thing to end on.
        worthwhile = [
            policy
            for policy, intake in self._intakes.items()
            if self.stop_reason == "steps"
            and 2 * len(books[policy].ready) >= intake.steps_per_update
        ]
        self._cut(worthwhile, last=True)

    def learned(self, count: int, weights: Mapping[str, Arrays]) -> None:
        """The oldest cuts are done with, and gave these weights."""
        for _ in range(count):
            self._lag.subtract(self.cuts.popleft().batches.keys())
        for policy, arrays in weights.items():
            actor, staleness = self.actors[policy], self._intakes[policy].max_staleness
            actor.load(arrays, actor.version + 1)
            if staleness is not None:
                book = self.ledger.books[policy]
                book.oldest_version = max(book.oldest_version, actor.version - staleness)
        self._update_held()

    def replace_weights(self, weights: Mapping[str, Arrays]) -> None:
        """Play on with another trial's weights. On-policy learners drop what the old ones chose."""
        self.diverged = None
        self.learned(0, weights)
        for policy in weights:
            if self._intakes[policy].max_staleness is not None:
                book = self.ledger.books[policy]
                book.drop_before(self.actors[policy].version)
                for cut in self.cuts:
                    if policy in cut.batches:
                        book.drop_taken(cut.batches.pop(policy))
                        self._lag[policy] -= 1
        self._update_held()

    def play_until(self, timesteps: int) -> None:
        self.pause_at = max(timesteps, self._row_timesteps + 1)
        self._update_held()

    @property
    def paused(self) -> bool:
        return self._row_timesteps >= self.pause_at and not self.finished

    @property
    def learned_all(self) -> bool:
        return self.finished and not any(cut.batches for cut in self.cuts.copy())

    @property
    def waited(self) -> float:
        """How long the learner has been as far behind as it may be."""
        since = self._behind_since
        return self._waited + (0.0 if since is None else time.monotonic() - since)

    def _close_episodes(self) -> None:
        self.before_finish(self)
        super().finish()

    def _cut_full_batches(self) -> None:
        self.ledger.batch_due, books = False, self.ledger.books
        while not self.finished and (full := [p for p in self._intakes if books[p].full]):
            if self._realtime or self.relaxed:
                allowed = self._max_lag + (_RELAXED_LAG if self.relaxed else 0)
                for policy in [policy for policy in full if self._lag[policy] > allowed]:
                    books[policy].drop_taken(books[policy].take())
                    full.remove(policy)
            if full:
                self._cut(full)

    def _cut(self, policies: list[str], last: bool = False) -> None:
        ledger, log = self.ledger, self._reporter.log
        if self.iteration >= (self._stop.iterations or sys.maxsize):
            for policy in policies:  # They come too late for any row to report their update.
                ledger.books[policy].drop_taken(ledger.books[policy].take())
            self._notify()
            return
        fraction = self._stop.steps and min(ledger.timesteps / self._stop.steps, 1.0)
        cut = Cut(
            {p: ledger.books[p].take() for p in policies}, Progress(ledger.timesteps, fraction)
        )
        if symptoms := self._reporter.symptoms:
            for batch in cut.batches.values():
                symptoms.see_steps(batch)
        self._lag.update(policies)
        self._taken.update(policies)
        self._taken_at.update(dict.fromkeys(policies, time.monotonic()))
        rounds = [self._taken[p] // self._intakes[p].updates_per_iteration for p in policies]
        if last:
            news = bool(policies) or ledger.timesteps > self._row_timesteps
            cut.episodes = self._reporter.desk.ask(
                lambda: log.end_iteration() if news or log.has_unreported else {}
            )
        elif self._first_iteration + max(rounds) > self.iteration:
            self.iteration += 1
            for policy, intake in self._intakes.items():  # So that another may become the busiest.
                least = (max(rounds) - 1) * intake.updates_per_iteration
                self._taken[policy] = max(self._taken[policy], least)
            if self.iteration == self._stop.iterations and not self.finished:
                self.stop_reason = "iterations"
                self._close_episodes()
            cut.episodes = self._reporter.desk.ask(log.end_iteration)
        if cut.episodes:
            cut.books, self._row_timesteps = ledger.balance(), ledger.timesteps
        self.cuts.append(cut)
        self._update_held()
        self._notify()

    def _update_held(self) -> None:
        behind = max(self._lag.values(), default=0) > self._max_lag
        if behind != (self._behind_since is not None):
            self._waited, self._behind_since = self.waited, time.monotonic() if behind else None
        waits = self.paused or (behind and not (self._realtime or self.relaxed))
        self.held = not self.finished and (waits or self._reporter.desk.swamped)

    def _show_running(self, now: float) -> None:
        """Those that were already open at the last look count as long."""
        ledger = self.ledger
        long = [e for e in ledger.open.values() if e.serial < self._running_before]
        if long or self._showing_running:
            self._reporter.running([episode.record() for episode in long[:_MOST_RUNNING_SHOWN]])
        self._showing_running = bool(long)
        self._running_at, self._running_before = now, ledger.next_serial
