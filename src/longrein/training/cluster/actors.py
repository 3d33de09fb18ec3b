"""Workers as Ray actors."""

from __future__ import annotations

import math
import pickle
import random
import shutil
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import filelock
import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from longrein.errors import SettingsError
from longrein.training.cluster.baggage import Baggage
from longrein.training.cluster.line import Line, Message, opened
from longrein.workers import Worker, WorkerDied, answer_to, portable

_POLL_SECONDS = 1.0
_LEAVE_SECONDS = 5.0
_PLACING_SECONDS = 120.0
_DOUBT_SECONDS = 30.0
_SCRATCH = "longrein-worker-"


class Actors:
    """An executor. It spreads its workers over the nodes that have CPUs, in proportion to them."""

    def __init__(self, baggage: Any, resources: Mapping[str, float] | None = None) -> None:
        """`baggage` is Ray's reference to it."""
        self._baggage, self._resources = baggage, dict(resources or {})
        self._placed: list[Actor] = []

    def spawn(self, factory: Callable[..., Any], *arguments: Any) -> Worker:
        return self._start(_Plain, _recipe(factory, arguments))

    def spawn_on_line(self, line: Line, factory: Callable[..., Any], *arguments: Any) -> Actor:
        """The factory is first given its Room, which has the line's other end."""
        actor = self._start(_Connected, _recipe(factory, arguments))
        actor.carry(line)
        return actor

    def wait(self, workers: Sequence[Any], timeout: float) -> list[Worker]:
        asked = {worker.answers[0]: worker for worker in workers if worker.answers}
        if not asked or not ray.wait(list(asked), timeout=timeout)[0]:
            return []
        return [
            asked[ready] for ready in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0]
        ]

    def nodes(self) -> dict[str, float]:
        """For each node that could take a worker, how many it has room for."""
        wanted = self._resources or {"CPU": 1}
        rooms = {
            node["NodeID"]: min(node["Resources"].get(name, 0) / wanted[name] for name in wanted)
            for node in ray.nodes()
            if node["Alive"]
        }
        if found := {node: room for node, room in rooms.items() if room >= 1}:
            return found
        raise SettingsError(f"cluster: no live node has the resources {wanted}")

    def _choose(self) -> str:
        """A node where a worker has just ended comes last, as Ray is slow to see a node die."""
        lately = time.monotonic() - _DOUBT_SECONDS
        self._placed = [actor for actor in self._placed if actor.closed_at > lately]
        nodes, taken = self.nodes(), Counter(actor.node for actor in self._placed)
        doubted = {actor.node for actor in self._placed if actor.closed}
        return min(nodes, key=lambda n: (n in doubted, taken[n] / nodes[n], _ties.random()))

    def _start(self, kind: Any, recipe: bytes) -> Actor:
        node, custom = self._choose(), dict(self._resources)
        # Only Ray knows where resources are free.
        strategy = "SPREAD" if custom else NodeAffinitySchedulingStrategy(node, soft=True)
        handle = kind.options(
            num_cpus=custom.pop("CPU", 0),
            num_gpus=custom.pop("GPU", None),
            memory=custom.pop("memory", 1),  # What asks for nothing at all is placed at random.
            resources=custom,
            scheduling_strategy=strategy,
        ).remote()
        self._placed.append(Actor(handle, node))
        handle.start.remote([self._baggage], recipe)
        return self._placed[-1]


class Actor:
    def __init__(self, handle: Any, node: str) -> None:
        self._handle, self.node = handle, node
        self.answers: deque[Any] = deque()
        self.closed_at = math.inf
        self._exists = handle.__ray_ready__.remote()
        self._line: Line | None = None
        self.on_close: Callable[[], None] = lambda: None

    @property
    def closed(self) -> bool:
        return self.closed_at < math.inf

    def send(self, method: str, *arguments: Any) -> None:
        self.answers.append(self._handle.call.remote(cloudpickle.dumps((method, arguments))))

    def receive(self) -> Any:
        try:
            answer = ray.get(self.answers.popleft())
        except RayError as error:
            raise (self._line and self._line.lost) or _died(error) from None
        if self._line and self._line.lost:
            raise self._line.lost
        return opened(answer)

    def close(self) -> None:
        if self.closed:
            return
        self.closed_at = time.monotonic()
        if not self.answers or ray.wait([self.answers[-1]], timeout=0)[0]:
            ray.wait([self._handle.leave.remote()], timeout=_LEAVE_SECONDS)
        ray.kill(self._handle)
        if self._line:
            self._line.cut(WorkerDied("the worker was closed"))
        self.on_close()

    def carry(self, line: Line) -> None:
        self._line, handle = line, self._handle

        def inward() -> None:
            line.give(ray.get(handle.take.remote()))

        def outward() -> None:
            if (messages := line.take(_POLL_SECONDS)) and not line.lost:
                ray.get(handle.give.remote(messages))

        def repeat(carry: Callable[[], None]) -> None:
            try:
                if not ray.wait([self._exists], timeout=_PLACING_SECONDS)[0]:
                    raise TimeoutError(f"no node had room for it in {_PLACING_SECONDS:g} s")
                while not line.lost:
                    carry()
            except Exception as error:
                line.cut(_died(error))
                if not self.closed:
                    ray.kill(handle)  # If it lives, it would wait on the line for ever.

        for carry in inward, outward:
            threading.Thread(target=repeat, args=(carry,), daemon=True).start()


class Room:
    """The actor's side: a folder that lasts as long as it does, and the worker's object."""

    def __init__(self) -> None:
        self.line = Line()
        self._failure: bytes | None = None

    def start(self, baggage: list[Any], recipe: bytes) -> None:
        """The reference comes in a list, which keeps Ray from replacing it with its value."""
        try:
            self.folder, self._lock = _scratch()
            self.address, self.executor = ray.util.get_node_ip_address(), Actors(baggage[0])
            unpacked: Baggage = ray.get(baggage[0])
            unpacked.unpack(self.folder / "code")
            self._target = self._make(*pickle.loads(recipe))
        except Exception as error:
            self._failure = cloudpickle.dumps((True, portable(error)))

    def call(self, message: bytes) -> bytes:
        return self._failure or answer_to(self._target, message)

    def leave(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _make(self, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return factory(*arguments)


class ConnectedRoom(Room):
    """A class apart, since Ray then runs no call on the main thread, where signals arrive."""

    @ray.method(concurrency_group="line")  # type: ignore[untyped-decorator]
    def take(self) -> list[Message]:
        return self.line.take(_POLL_SECONDS)

    @ray.method(concurrency_group="line")  # type: ignore[untyped-decorator]
    def give(self, messages: list[Message]) -> None:
        self.line.give(messages)

    def _make(self, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return factory(self, *arguments)


def _recipe(factory: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    try:
        return bytes(cloudpickle.dumps((factory, arguments)))
    except (TypeError, pickle.PicklingError) as error:
        raise SettingsError(
            f"cluster: an object in the settings cannot be copied to a node ({error}); "
            'name it as "file.py:Name" instead'
        ) from None


def _scratch() -> tuple[Path, filelock.BaseFileLock]:
    """A private folder. Those that killed workers have left are removed first."""
    for left in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
        with suppress(OSError):  # Its worker lives, or it is another user's.
            if (left / "code").exists():
                with filelock.FileLock(left / "lock", blocking=False):
                    shutil.rmtree(left)
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH))
    lock = filelock.FileLock(folder / "lock", thread_local=False)
    lock.acquire()
    (folder / "code").mkdir()
    return folder, lock


def _died(error: Exception) -> WorkerDied:
    if isinstance(error, ActorUnavailableError):
        return WorkerDied("a worker on the cluster was lost (its connection broke)")
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return WorkerDied(f"a worker on the cluster was lost ({lines[-1].strip()[:300]})")


_Plain = ray.remote(Room)
_Connected = ray.remote(concurrency_groups={"line": 2})(ConnectedRoom)
_ties = random.Random()  # Its own, so that a seeded environment's random numbers are left alone.
