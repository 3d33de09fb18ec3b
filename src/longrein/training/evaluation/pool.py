"""Deal an evaluation's episodes out to environments, in workers or in this process."""

from __future__ import annotations

import pickle
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from longrein.errors import SettingsError, SimulatorError
from longrein.sources.making import env_maker
from longrein.sources.settings import EnvSettings
from longrein.training.evaluation.plan import Outcome, Snapshot, Stopped, Ticket
from longrein.training.evaluation.settings import EvaluationSettings
from longrein.training.evaluation.stage import Job, Stages
from longrein.workers import Executor, Worker, WorkerDied

_WAIT_SECONDS = 0.1
_GRACE_SECONDS = 2.0
_START_SECONDS = 60.0
_DEFAULT_COPIES, _MOST_COPIES = 8, 256


class _Here:
    """An executor whose one worker is this thread."""

    def spawn(self, factory: Callable[..., Any], *arguments: Any) -> Worker:
        self._target = factory(*arguments)
        return self

    def wait(self, workers: Sequence[Worker], timeout: float) -> list[Worker]:
        return list(workers)

    def send(self, method: str, *arguments: Any) -> None:
        self._call = partial(getattr(self._target, method), *arguments)

    def receive(self) -> Any:
        return self._call()

    def close(self) -> None:
        pass


@dataclass(eq=False)
class _Hand:
    worker: Worker | None = None
    asked: str | None = None
    """The call that it has yet to answer."""
    deadline: float = 0.0
    holding: dict[int, Ticket] = field(default_factory=dict)
    appetite: int = 1


class Pool:
    """Workers that last from one evaluation to the next, and serve the trials in turn."""

    def __init__(
        self,
        workers: int,
        executor: Executor,
        stopping: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        self._executor = executor if workers else _Here()
        self._here, self._stopping, self._warn = not workers, stopping, warn
        self._hands = [_Hand() for _ in range(workers or 1)]

    def foreach_env(self, job: Job, function: Callable[[Any], Any] | None) -> list[Any]:
        """With no function, it only has the workers start and make an environment."""
        found: dict[_Hand, list[Any]] = {}
        with self._session(job):
            for hand, method, answer in self._answers(job):
                if isinstance(answer, WorkerDied):
                    raise SimulatorError(f"foreach_env: {answer}")
                if method == "foreach_env":
                    found[hand] = answer
                elif function:
                    self._ask(hand, job, "foreach_env", function)
        return [value for hand in self._hands for value in found.get(hand, ())]

    def play(self, job: Job, tickets: list[Ticket]) -> list[Outcome]:
        waiting, outcomes = deque(tickets), list[Outcome]()
        suspects: deque[Ticket] = deque()
        retried: set[int] = set()
        with self._session(job):
            for hand, method, answer in self._answers(job):
                if isinstance(answer, WorkerDied):
                    lost = list(hand.holding.values())
                    if len(lost) == 1 and isinstance(answer, _Silent):
                        raise lost[0].stuck(job.timeout)
                    if lost[0].place in retried:
                        raise lost[0].failure(f"it killed its worker twice: {answer}")
                    # Played again one at a time, they show which of them was the cause.
                    self._warn(f"evaluation: {answer}, so its episodes are played again")
                    suspects += lost
                    retried.update(hand.holding)
                    self._begin(hand, job)
                    continue
                if method == "play":
                    outcomes += answer.outcomes
                    hand.appetite = answer.appetite
                    for outcome in answer.outcomes:
                        del hand.holding[outcome.place]
                if not retried.isdisjoint(hand.holding):
                    dealt = []
                elif suspects:
                    dealt = [] if hand.holding else [suspects.popleft()]
                else:
                    dealt = [waiting.popleft() for _ in range(self._share(hand, len(waiting)))]
                hand.holding.update((ticket.place, ticket) for ticket in dealt)
                if hand.holding:
                    self._ask(hand, job, "play", dealt)
        return outcomes

    def close(self) -> None:
        for hand in self._hands:
            if hand.worker and not hand.asked:
                with suppress(WorkerDied):
                    hand.worker.send("close")
                    hand.asked = "close"
        self._settle()
        for hand in self._hands:
            self._dismiss(hand)

    def _share(self, hand: _Hand, left: int) -> int:
        """Less and less towards the end, so that the workers finish together."""
        if len(self._hands) == 1:
            return min(left, max(0, hand.appetite + _MOST_COPIES - len(hand.holding)))
        unfinished = left + sum(len(other.holding) for other in self._hands)
        fair = max(1, unfinished // (2 * len(self._hands)))
        return max(0, min(left, min(fair, hand.appetite) - len(hand.holding)))

    @contextmanager
    def _session(self, job: Job) -> Iterator[None]:
        """Stages seed the global generators, which training's environments may be drawing from."""
        states = random.getstate(), np.random.get_state()
        try:
            for hand in self._hands:
                hand.worker = hand.worker or self._executor.spawn(Stages)
            for hand in self._hands:
                self._begin(hand, job)
            yield
        finally:
            self._settle()
            if self._here:
                random.setstate(states[0])
                np.random.set_state(states[1])

    def _begin(self, hand: _Hand, job: Job) -> None:
        hand.worker = hand.worker or self._executor.spawn(Stages)
        hand.holding, hand.appetite = {}, 1
        self._ask(hand, job, "begin", job)

    def _ask(self, hand: _Hand, job: Job, method: str, argument: Any) -> None:
        assert hand.worker
        try:
            with suppress(WorkerDied):  # The answer will say so too.
                hand.worker.send(method, argument)
        except (TypeError, pickle.PicklingError) as error:
            raise SettingsError(
                f"evaluation: a function, case or callback cannot be copied to a worker ({error}); "
                "keep such objects out of it, or set evaluation.workers = 0"
            ) from None
        # A slice may hold a slow step, a collect and a reset. The worker's own watchdog comes
        # sooner, so this is for a hang that Python cannot break into.
        hand.asked, hand.deadline = method, time.monotonic() + 3 * job.timeout + _GRACE_SECONDS
        if method == "begin":
            hand.deadline += _START_SECONDS

    def _answers(self, job: Job) -> Iterator[tuple[_Hand, str, Any]]:
        """Until none is awaited. A worker's death is an answer, unless it was only beginning."""
        replaced: set[_Hand] = set()
        while busy := {hand.worker: hand for hand in self._hands if hand.worker and hand.asked}:
            if self._stopping():
                raise Stopped
            ready = self._executor.wait(list(busy), _WAIT_SECONDS)
            for worker, hand in busy.items():
                if worker not in ready and time.monotonic() < hand.deadline:
                    continue
                method, hand.asked = hand.asked or "", None
                try:
                    silence = _Silent("a worker stopped answering")
                    answer = worker.receive() if worker in ready else silence
                except WorkerDied as error:
                    answer = error
                if isinstance(answer, WorkerDied):
                    self._dismiss(hand)
                    if method == "begin":
                        if hand in replaced or answer is silence:
                            raise SimulatorError(f"making the evaluation environment: {answer}")
                        replaced.add(hand)
                        self._begin(hand, job)
                        continue
                replaced.discard(hand)
                yield hand, method, answer

    def _settle(self) -> None:
        """Leave no answer on its way, or the next evaluation would take it for its own."""
        deadline = time.monotonic() + _GRACE_SECONDS
        for hand in self._hands:
            if (worker := hand.worker) and hand.asked:
                if self._here and hand.asked != "close":
                    hand.asked = None
                elif self._executor.wait([worker], max(0, deadline - time.monotonic())):
                    hand.asked = None
                    with suppress(Exception):
                        worker.receive()
                else:
                    self._dismiss(hand)

    def _dismiss(self, hand: _Hand) -> None:
        if hand.worker:
            hand.worker.close()
        hand.worker = hand.asked = None


class _Silent(WorkerDied):
    pass


class EnvVenue:
    """One trial's environments in a pool."""

    def __init__(self, pool: Pool, env: EnvSettings) -> None:
        self._pool, self._copies = pool, min(env.count or _DEFAULT_COPIES, _MOST_COPIES)
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        spec = registry.get(env.id) if isinstance(env.id, str) else None
        # The code goes to workers by value, so they need neither its file nor its registration.
        self._make = partial(_make_env, env_maker(env), spec)

    def prepare(self, snapshot: Snapshot, settings: EvaluationSettings) -> None:
        self._pool.foreach_env(Job(self._make, self._copies, snapshot, settings), None)

    def play(
        self, snapshot: Snapshot, settings: EvaluationSettings, tickets: list[Ticket]
    ) -> list[Outcome]:
        return self._pool.play(Job(self._make, self._copies, snapshot, settings), tickets)

    def foreach_env(
        self, snapshot: Snapshot, settings: EvaluationSettings, function: Callable[[Any], Any]
    ) -> list[Any]:
        return self._pool.foreach_env(Job(self._make, self._copies, snapshot, settings), function)


def _make_env(make: Callable[[], Any], spec: Any) -> Any:
    if spec:
        import gymnasium

        gymnasium.registry.setdefault(spec.id, spec)
    return make()
