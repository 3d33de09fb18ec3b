"""One trial: its learners, its collector and its log, moved on one update at a time."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from longrein import workers
from longrein.acting.roster import Roster
from longrein.algorithms.interface import Arrays
from longrein.errors import LongreinError
from longrein.ledger.books import Book
from longrein.ledger.ledger import Ledger
from longrein.ledger.records import EpisodeRecord
from longrein.reporting.log import RECENT_EPISODES, TrialLog
from longrein.reporting.status import TrialStatus
from longrein.training import checkpoints
from longrein.training.batching import Batcher, Cut
from longrein.training.callbacks import Hooks
from longrein.training.checking.symptoms import Symptoms
from longrein.training.checkpoints import Checkpoint
from longrein.training.config import Config
from longrein.training.config_reading import as_stored, with_values
from longrein.training.desk import Desk
from longrein.training.evaluation.during import Evaluations
from longrein.training.learners import Learners
from longrein.training.replays import Replays
from longrein.training.reporter import Reporter
from longrein.training.results import Result, Rows
from longrein.training.saving import Saver
from longrein.training.score import Score
from longrein.training.views import TrialView
from longrein.training.watcher import Watcher

T = TypeVar("T")
_MOST_DISCARDED_IN_A_ROW = 5
_HEAD_START_SECONDS = 0.01


class Source(Protocol):
    def collect(self) -> bool:
        """Gather steps for a moment. True when no more can come until the learner has caught up."""

    def run(self, function: Callable[[], T]) -> T:
        """Call something that touches the collector, on the thread that drives it."""


@dataclass(frozen=True)
class Site:
    """What differs between the driver's machine and a cluster's node."""

    executor: workers.Executor = workers.Processes()
    open_log: Callable[[Path, dict[str, Any]], Any] = TrialLog
    distant: bool = False
    """Whether the log is on another machine, which the serving loop must not wait for."""


@dataclass
class Surroundings:
    """What the trials of one process share."""

    config: Config
    roster: Roster
    learner: Executor
    """The thread that updates run on."""
    remote: bool
    notify: Callable[[], None]
    """Says, from any thread, that a trial has work for the main thread."""
    wake_source: Callable[[], None]
    warn: Callable[[str], None]
    evaluations: Evaluations
    site: Site


class Trial:
    """Its methods belong to the main thread. A failure on any thread shows in `error`."""

    def __init__(
        self, index: int, values: dict[str, Any], folder: Path, source: Source, around: Surroundings
    ) -> None:
        self.index, self.source, self._around = index, source, around
        latest = checkpoints.path_in(folder)
        saved = checkpoints.load(latest) if latest.exists() else None
        self.values = saved.values if saved else values
        self.config = config = with_values(around.config, self.values)
        self.error: BaseException | None = None
        self.state = "running"
        self.hooks = Hooks(config.callbacks)
        self.learners = Learners(config, around.roster, index, saved)
        self._replays = Replays(folder, self.learners)
        for algorithm in self.learners.algorithms.values():
            around.learner.submit(algorithm.warm_up)

        self.log: TrialLog = around.site.open_log(folder, self._params())
        self.log.set_layout(around.roster.layout)
        self.view = TrialView(index, folder, config, self.learners.snapshot, self.log.iteration)
        self.score = Score(config.population.ranked_by) if config.population.size > 1 else None
        self.collector = self._make_collector(saved)
        self.rows = Rows(self.log, self.collector.ledger, saved)
        self._saver = Saver(
            folder, config.checkpoint, self._capture, saved.best_score if saved else None
        )
        self._learning: tuple[list[Cut], Future[Any]] | None = None
        self._dispatched = threading.Event()
        self._discarded_in_a_row = 0
        self._begun = saved is not None

    def start(self) -> None:
        self._call("on_run_start")
        self._around.evaluations.prepare(self)
        if not self._begun:
            self._saver.save(self._capture())

    @property
    def done(self) -> bool:
        return self.state != "running"

    @property
    def is_learning(self) -> bool:
        return self._learning is not None

    @property
    def has_work(self) -> bool:
        """For the main thread. An in-process source is always work, unless it is paused."""
        collector = self.collector
        idle = self._around.remote or collector.paused
        ending = collector.finished or collector.stop_reason or self._failing
        return not self.done and bool(collector.cuts or ending or not idle)

    def step(self) -> list[Result]:
        """Collect for a moment while an update runs. Returns the rows that this completed."""
        collector = self.collector
        if self._failing and not collector.stop_reason:
            collector.stop_reason = "diverged"
        if collector.stop_reason and not collector.finished:
            self.source.run(collector.finish)
        if self._learning is None and collector.cuts:
            cuts = self._next_cuts()
            self._dispatched.clear()
            self._learning = (cuts, self._around.learner.submit(self._learn, cuts))
            if not self._around.remote:
                # Side by side, each of its NumPy calls would wait a round of steps for the GIL.
                self._dispatched.wait(_HEAD_START_SECONDS)
        if not self.source.collect():
            return []
        if self._learning:
            return self._conclude()
        # Through the source's thread, where `finish` may be halfway to its last cut.
        if collector.finished and not self.source.run(lambda: len(collector.cuts)):
            self._end()
        return []

    def stop(self, reason: str) -> None:
        self.collector.stop_reason = self.collector.stop_reason or reason

    def fail(self, error: BaseException) -> None:
        """From any thread: stop cleanly, and have the trainer raise this."""
        self.error = self.error or error
        self.stop("error")
        self._around.notify()

    def settle(self) -> list[Result]:
        """Wait for the update in progress, so that the learners' state can be read or replaced."""
        return self._conclude() if self._learning else []

    def take_over(self, states: Mapping[str, Arrays], values: dict[str, Any]) -> None:
        """Go on from another trial's state, under new values."""
        weights = self.learners.restore(states)
        self._discarded_in_a_row = 0

        def swap() -> None:
            self._use(values)
            self.collector.replace_weights(weights)
            if self.score:
                self.score.restart(self.collector.ledger.next_serial)

        self.source.run(swap)
        self.log.set_params(self._params())
        self._save()

    def status(self) -> TrialStatus:
        stop, log, timesteps = self.config.stop, self.log, self.collector.ledger.timesteps
        rules = [
            (timesteps, stop.steps),
            (self.view.iteration, stop.iterations),
            (log.episodes, stop.episodes),
            (self.rows.seconds(), stop.seconds),
        ]
        fraction = max((count / limit for count, limit in rules if limit), default=None)
        counters = (self.view.iteration, timesteps, log.episodes, log.recent_reward)
        return TrialStatus(self.index, self.state, *counters, fraction, self.values)

    def close(self) -> None:
        self._desk.close()
        self.log.close()

    @property
    def _failing(self) -> bool:
        """Diverged, with no PBT to replace it."""
        return bool(self.collector.diverged) and self.config.population.scheduler != "pbt"

    def _make_collector(self, saved: Checkpoint | None) -> Batcher:
        config, around, log = self.config, self._around, self.log
        intakes = {name: settings.intake() for name, settings in self.learners.settings.items()}
        books = {name: Book(i.steps_per_update, i.takes_logged) for name, i in intakes.items()}
        watching = self.hooks.watch_episodes
        threaded = around.remote and (watching or around.site.distant)
        self._desk = Desk(threaded, self.fail, around.wake_source)
        watcher = Watcher(self.hooks, self.view) if watching else None
        reporter = Reporter(log, self._desk, watcher, self._episode_logged, self.fail)
        if self.index == 0 and not config.offline:  # One trial speaks for all.
            reporter.symptoms = Symptoms(intakes, around.roster.layout.multi_agent, around.warn)
        ledger = Ledger(
            around.roster,
            reporter,
            books,
            limits=config.limits,
            metrics=config.metrics,
            record_every=int(config.record),
        )
        ledger.timesteps = max(log.timesteps, saved.timesteps if saved else 0)
        ledger.completed, ledger.next_serial = log.episodes, log.next_serial
        ledger.next_life = log.next_life
        for actor in self.learners.actors.values():
            actor.keep_outputs = watching
        actors = self.learners.actors
        return Batcher(str(self.index), ledger, actors, intakes, config, reporter, around.notify)

    def _episode_logged(self, record: EpisodeRecord) -> None:
        if self.score:
            self.score.add_episode(record)
        goal, log = self.config.stop.reward, self.log
        enough = goal is not None and log.recent_count >= RECENT_EPISODES
        if enough and (log.recent_reward or 0) >= (goal or 0):
            self.stop("reward")

    def _next_cuts(self) -> list[Cut]:
        """The oldest cuts that concern different policies, so that all overlap with collecting."""
        cuts: list[Cut] = []
        for position in range(len(self.collector.cuts)):
            cut = self.collector.cuts[position]
            if any(cut.batches.keys() & earlier.batches.keys() for earlier in cuts):
                break
            cuts.append(cut)
        steps = cuts[0].progress.timesteps
        due = [change for change in self.config.schedule if change.timesteps < steps]
        values = self.values.copy()
        for change in sorted(due, key=lambda change: change.timesteps):
            values |= change.values
        if values != self.values:
            self._use(values)
        return cuts

    def _learn(self, cuts: list[Cut]) -> tuple[dict[str, dict[str, float]], dict[str, Arrays]]:
        algorithms, settings = self.learners.algorithms, self.learners.settings
        figures = {
            name: algorithms[name].update(
                batch, settings[name], cut.progress._replace(on_dispatch=self._dispatched.set)
            )
            for cut in cuts
            for name, batch in cut.batches.items()
        }
        self._dispatched.set()
        return figures, {name: algorithms[name].weights() for name in figures}

    def _conclude(self) -> list[Result]:
        assert self._learning
        (cuts, future), self._learning = self._learning, None
        try:
            figures, weights = future.result()
        except Exception as error:
            self.fail(error)
            figures, weights = {}, {}
        self.source.run(lambda: self.collector.learned(len(cuts), weights))
        self._note_discarded([name for name in figures if figures[name].get("discarded")], figures)
        self.rows.add_update(figures)
        rows = [self.rows.take(cut, self.index, self.values) for cut in cuts if cut.episodes]
        return [self._report(row) for row in rows if row]

    def _note_discarded(self, policies: list[str], figures: Mapping[str, Any]) -> None:
        if policies:
            self._discarded_in_a_row += 1
            self._around.warn(
                f"trial {self.index}: discarded an update of {policies[0]!r} that was not finite"
            )
            if self._discarded_in_a_row >= _MOST_DISCARDED_IN_A_ROW:
                self.collector.diverged = (
                    f"{_MOST_DISCARDED_IN_A_ROW} updates in a row were not finite"
                )
        elif figures:
            self._discarded_in_a_row = 0

    def _report(self, row: Result) -> Result:
        self.view.iteration = row["training_iteration"]
        self._around.evaluations.add_to(row, self)
        self._call("on_train_result", result=row)
        try:
            self.rows.write(row)
        except Exception as error:
            self.fail(error)
        if self.score:
            self.score.add_row(row)
        if not self.collector.diverged and self._saver.consider(row, self._merit(row)):
            self._save()
        return row

    def _merit(self, row: Result) -> float | None:
        """What makes a checkpoint the best: the population's metric, or else the reward."""
        population = self.config.population
        evaluated = self.config.evaluation
        reward = "evaluation/episode_reward_mean" if evaluated else "episode_reward_recent"
        value = row.get(population.metric or reward)
        if not isinstance(value, int | float) or not math.isfinite(value):
            return None
        return -value if population.mode == "min" else value

    def _end(self) -> None:
        diverged = self.collector.diverged
        if diverged and self.config.population.size == 1:
            advice = "the last sound checkpoint is kept; try a lower algorithm.lr"
            self.fail(LongreinError(f"learning diverged ({diverged}); {advice}"))
        elif not diverged:
            self._save(final=True)
        self.state = "failed" if diverged else "finished"
        self._call("on_run_end")

    def _use(self, values: dict[str, Any]) -> None:
        self.values = values
        self.config = self.view.config = with_values(self._around.config, values)
        self.learners.configure(self.config)

    def _params(self) -> dict[str, Any]:
        return {"trial_index": self.index, **as_stored(self.config)}

    def _capture(self) -> Checkpoint:
        policies = self.source.run(self.learners.saved_actors)
        for name, state in self.learners.states().items():
            policies[name].state = state
        counters = (self.collector.ledger.timesteps, self.log.episodes, self.rows.seconds())
        layout = self._around.roster.layout
        return Checkpoint(layout, policies, self.view.iteration, *counters, self.values)

    def _save(self, final: bool = False) -> None:
        checkpoint = self._capture()
        if final:
            for name, book in self.collector.ledger.books.items():
                checkpoint.policies[name].waiting = book.ready
        try:
            self.log.sync()
            self._replays.save()
            path = self._saver.save(checkpoint)
        except LongreinError as error:
            self.fail(error)
        else:
            self._call("on_checkpoint", path=path)

    def _call(self, hook: str, **arguments: Any) -> None:
        try:
            self.hooks.call(hook, trial=self.view, **arguments)
        except Exception as error:
            self.fail(error)
