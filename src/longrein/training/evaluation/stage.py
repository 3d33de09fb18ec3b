"""Play evaluation episodes in one process's environments. This is what a worker runs.

An episode's result must not depend on which others are played beside it. A matrix product rounds
differently for different row counts, so where episodes share a forward pass, it always has the
same number of rows, and an episode's row follows from its ticket.
"""

from __future__ import annotations

import copy
import random
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from longrein.acting.actor import PolicyDiverged
from longrein.acting.roster import PolicySpaces, Roster
from longrein.acting.step import Step
from longrein.errors import CallRefused, SettingsError
from longrein.ledger.episode import OpenEpisode
from longrein.sources.adapters import Adapter, AecAdapter, Turn, play
from longrein.sources.making import adapt
from longrein.spaces import as_space
from longrein.training.evaluation.plan import Outcome, Snapshot, Ticket, choose_alone, sampler
from longrein.training.evaluation.scribe import Scribe
from longrein.training.evaluation.settings import EvaluationSettings
from longrein.training.evaluation.watchdog import Stuck, Watchdog
from longrein.training.layouts import require_same_spaces

_SLICE_SECONDS = 0.1
_ERRAND_SECONDS = 0.02
_DEFAULT_TIMEOUT = 120.0
# Sharing a forward pass saves its fixed cost, which is worth having only if all else is light.
_LIGHT_STEP_SECONDS = 250e-6
_LIGHT_WEIGHTS = 100_000
_LIGHT_OBSERVATION_BYTES = 1024


class Job(NamedTuple):
    make_env: Callable[[], Any]
    copies: int
    snapshot: Snapshot
    settings: EvaluationSettings

    @property
    def timeout(self) -> float:
        return self.settings.step_timeout_seconds or _DEFAULT_TIMEOUT


class Slice(NamedTuple):
    outcomes: list[Outcome]
    appetite: int
    """How many episodes it should hold, for the round trip that brings them to be worth it."""


class Stages:
    """Each trial has environments of its own, so that what one does to them stays with it."""

    def __init__(self) -> None:
        self._idle: dict[int, list[Adapter]] = {}
        self._stage: Stage | None = None

    def begin(self, job: Job) -> None:
        if self._stage:
            self._stage.clear()
        self._stage = Stage(job, self._idle.setdefault(job.snapshot.trial, []))

    def play(self, tickets: list[Ticket]) -> Slice:
        assert self._stage
        return self._stage.play(tickets)

    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        assert self._stage
        return [copy.deepcopy(function(env)) for env in self._stage.all_envs()]

    def close(self) -> None:
        if self._stage:
            self._stage.clear()
        for adapters in self._idle.values():
            while adapters:
                _close(adapters.pop())


@dataclass(slots=True)
class _Playing:
    ticket: Ticket
    adapter: Adapter
    episode: OpenEpisode
    rng: np.random.Generator | None
    steps: list[Step]
    turns: int = 0
    seeded: Any = None
    """The global generators' state when it began, if it began alone."""
    began: float = 0.0


class Stage:
    """One evaluation of one trial."""

    def __init__(self, job: Job, idle: list[Adapter]) -> None:
        self._job, self._settings, self._idle = job, job.settings, idle
        self._scribe = Scribe(job.snapshot)
        roster = self._scribe.ledger.roster
        self._actors = job.snapshot.actors(roster)
        self._copies = job.copies if _is_light(job.snapshot, roster) else 1
        self._rows = self._copies if self._settings.greedy else 1
        self._waiting: list[deque[Ticket]] = [deque() for _ in range(self._rows)]
        self._live: dict[int, _Playing] = {}
        self._outcomes: list[Outcome] = []
        self._filler: Step | None = None
        self._together = self._uses_globals = False
        self._current: Ticket | None = None
        self._played, self._seconds = 0, 0.0
        if not idle:
            idle.append(self._make())
            _check_spaces(idle[0], roster)

    def all_envs(self) -> list[Any]:
        """Those not needed yet are made too, so that a change reaches every later episode."""
        self._idle += [self._make() for _ in range(self._copies - len(self._idle))]
        return [adapter.env for adapter in self._idle]

    def clear(self) -> None:
        """Give up the episodes in play."""
        self._idle += [playing.adapter for playing in self._live.values()]
        self._live.clear()

    def play(self, tickets: list[Ticket]) -> Slice:
        """Take on these episodes too, and play for a moment or until none is left."""
        for ticket in tickets:
            self._waiting[ticket.place % self._rows].append(ticket)
        began = time.monotonic()
        try:
            with Watchdog(self._job.timeout) as self._watchdog:
                self._fill()
                while self._live and time.monotonic() - began < _SLICE_SECONDS:
                    self._step()
        except PolicyDiverged:
            raise
        except Stuck:
            assert self._current
            raise self._current.stuck(self._job.timeout) from None
        except _Endless:
            assert self._current
            raise self._current.endless(self._settings.max_steps) from None
        except (Exception, SystemExit) as error:
            assert self._current
            raise self._current.crash(error) from None
        outcomes, self._outcomes = self._outcomes, []
        self._played += len(outcomes)
        self._seconds += time.monotonic() - began
        quick = int(self._played * _ERRAND_SECONDS / (self._seconds + 1e-6))
        return Slice(outcomes, quick + (2 * self._rows if self._together else 1))

    def _fill(self) -> None:
        live = self._live
        while not live or self._together:
            ready = [q for row, q in enumerate(self._waiting) if q and row not in live]
            if not ready:
                return
            self._start(min(ready, key=lambda queue: queue[0].place).popleft())

    def _start(self, ticket: Ticket) -> None:
        self._current = ticket
        self._watchdog.progress += 1
        adapter = self._idle.pop() if self._idle else self._make()
        ledger = self._scribe.ledger
        adapter.keep_info = bool(ledger.from_info or self._scribe.wants_steps)
        adapter.keep_state = any(not r.spaces.state_is_team for r in ledger.roster.centralised)
        seeded = None if self._together else _seed_globals(ticket.seed)
        case = copy.deepcopy(ticket.case)
        try:
            turn = self._reset(adapter, case, ticket.seed)
            episode = ledger.start(f"evaluation-{ticket.place}", False, env=adapter.env, case=case)
        except BaseException:
            self._idle.append(adapter)
            raise
        rng = sampler(ticket, self._settings.greedy)
        playing = _Playing(ticket, adapter, episode, rng, [], 0, seeded, time.monotonic())
        self._live[ticket.place % self._rows] = playing
        if (steps := play(episode, turn)) is None:
            self._finish(playing)
        else:
            playing.steps = steps

    def _reset(self, adapter: Adapter, case: Any, seed: int) -> Turn:
        setup, reset = self._settings.setup, self._settings.reset
        if setup:
            setup(adapter.env, case)
        if not reset:
            return adapter.reset(seed, case if isinstance(case, dict) and not setup else None)
        given = reset(adapter.env, case, seed)
        if given is None and not isinstance(adapter, AecAdapter):
            raise CallRefused("reset should return the first observation and info, not None")
        has_info = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)
        return adapter.begin(given if has_info else (given, {}))

    def _step(self) -> None:
        live, watchdog, limit = self._live, self._watchdog, self._settings.max_steps
        self._choose()
        ended = False
        for playing in list(live.values()):
            self._current = playing.ticket
            watchdog.progress += 1
            episode, asked = playing.episode, playing.steps
            episode.acted(asked)
            steps = play(episode, playing.adapter.step(episode.cast.actions(asked)))
            playing.turns += 1
            if steps is None:
                self._finish(playing)
                ended = True
            elif playing.turns >= limit:
                raise _Endless
            else:
                playing.steps = steps
        if ended:
            self._fill()

    def _choose(self) -> None:
        if self._rows == 1:
            choose_alone(self._actors, self._live[0].steps, self._live[0].rng)
            return
        if self._filler is None:
            self._filler = msgspec.structs.replace(next(iter(self._live.values())).steps[0])
        batch = [self._filler] * self._rows
        for row, playing in self._live.items():
            batch[row] = playing.steps[0]
        self._actors[self._filler.policy].choose(batch, True)

    def _finish(self, playing: _Playing) -> None:
        seconds, collect = time.monotonic() - playing.began, self._settings.collect
        self._watchdog.progress += 1
        # Copied at once, since environments clear and refill their dicts.
        stats = copy.deepcopy(collect(playing.adapter.env)) if collect else None
        record, media = self._scribe.finished.pop(playing.episode.serial)
        self._outcomes.append(Outcome(playing.ticket.place, record, media, stats))
        del self._live[playing.ticket.place % self._rows]
        self._idle.append(playing.adapter)
        if playing.seeded and self._rows > 1:
            # Copies that draw from a global generator would take each other's numbers.
            self._uses_globals |= playing.seeded != _globals_state()
            light = seconds < _LIGHT_STEP_SECONDS * playing.turns
            self._together = light and not self._uses_globals

    def _make(self) -> Adapter:
        return adapt(self._job.make_env())


class _Endless(Exception):
    pass


def _is_light(snapshot: Snapshot, roster: Roster) -> bool:
    if roster.sole is None or snapshot.scripts:
        return False
    weights = sum(array.size for array in snapshot.networks[roster.sole.name][1].values())
    width = roster.sole.observations.dtype.itemsize
    return bool(weights <= _LIGHT_WEIGHTS and width <= _LIGHT_OBSERVATION_BYTES)


def _check_spaces(adapter: Adapter, roster: Roster) -> None:
    if adapter.multi_agent != roster.layout.multi_agent:
        kinds = ("one unnamed agent", "named agents")
        ours, theirs = kinds[roster.layout.multi_agent], kinds[adapter.multi_agent]
        raise SettingsError(f"this run has {ours}, but the evaluation environment has {theirs}")
    for agent, (observation, action) in adapter.spaces().items():
        spaces = PolicySpaces(
            as_space(observation, "observation space"), as_space(action, "action space")
        )
        require_same_spaces(roster.role_of(agent).spaces, spaces, "evaluation environment")


def _seed_globals(seed: int) -> Any:
    random.seed(seed)
    np.random.seed(seed)
    return _globals_state()


def _globals_state() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _close(adapter: Adapter) -> None:
    with suppress(Exception):  # It may be the one that crashed.
        adapter.env.close()
