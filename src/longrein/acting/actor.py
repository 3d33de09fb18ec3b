"""Choose actions by running a policy's graph in ONNX Runtime."""

from __future__ import annotations

import math
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longrein.acting import graph as names
from longrein.acting.noise import NoiseStream
from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.errors import CallRefused, LongreinError
from longrein.spaces import Codec

_MOST_ROWS = 256
_MOST_BYTES = 2**21
_DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": np.bool_}

Arrays = dict[str, NDArray[Any]]


class PolicyDiverged(LongreinError):
    """A network's output is NaN or infinite, so there is no action to give."""


class Actor:
    """Acts for one policy. `load` may come from any thread, the rest from one at a time.

    The graph reads and writes buffers that are bound to it once, since handing arrays over costs
    more than a small network does.
    """

    def __init__(
        self,
        role: Role,
        graph: bytes,
        weights: Arrays,
        version: int = 0,
        seed: int | Sequence[int] | None = None,
    ) -> None:
        self.role, self.graph = role, graph
        self._keep_outputs = False
        self._latest = (weights, version)
        self._installed: tuple[Arrays, int] | None = None
        self._session = names.session_for(graph)
        self._bindings: dict[int, Any] = {}

        widest = max(role.observations.dtype.itemsize, 4 * role.masks.size)
        self._capacity = rows = max(1, min(_MOST_ROWS, _MOST_BYTES // widest))
        self._observations = _Table(role.observations, names.OBSERVATION, rows)
        self._actions = _Table(role.actions, names.ACTION, rows)
        known = self._observations.columns | self._actions.columns
        ports = self._session.get_inputs()
        self._weights = {p.name: np.zeros(p.shape, np.float32) for p in ports if p.name in weights}
        self._inputs = _buffers([p for p in ports if p.name not in weights], rows, known)
        self._outputs = _buffers(self._session.get_outputs(), rows, known)

        self._masks = _bytes_of(self._inputs.get(names.MASK))
        self._memories = _bytes_of(self._inputs.get(names.MEMORY))
        self._all_legal = b"\1" * role.masks.size
        self._no_memory = bytes(len(self._memories) // rows)
        self._logps = self._outputs[names.LOGP].reshape(-1)
        self._draws = _rows_of(self._outputs.get(names.DRAW))
        self._next_memories = _rows_of(self._outputs.get(names.NEXT_MEMORY))
        self._extras = _prefixed(self._outputs, names.EXTRA)

        self._seed = [
            int(part) for part in np.ravel(secrets.randbits(53) if seed is None else seed)
        ]
        noise = _prefixed(self._inputs, names.NOISE)
        self._noise = [NoiseStream(kind, buffer, self._seed) for kind, buffer in noise.items()]

    @property
    def weights(self) -> Arrays:
        return self._latest[0]

    @property
    def version(self) -> int:
        return self._latest[1]

    @property
    def keep_outputs(self) -> bool:
        """Whether steps get the model's named extras. It stays False for a model with none."""
        return self._keep_outputs

    @keep_outputs.setter
    def keep_outputs(self, wanted: bool) -> None:
        self._keep_outputs = wanted and bool(self._extras)

    def load(self, weights: Arrays, version: int) -> None:
        """Act with these from the next call on. The caller must not change them afterwards."""
        self._latest = (weights, version)

    def choose(
        self,
        steps: list[Step],
        greedy: bool = False,
        rngs: list[np.random.Generator] | None = None,
    ) -> None:
        """Fill in each step's action, and all that goes with it.

        With `rngs`, a step's result depends on that step and its own generator alone.
        """
        latest = self._latest
        if latest is not self._installed:
            self._install(latest)
        if rngs is None and len(steps) <= self._capacity:
            self._choose(steps, latest[1], greedy, None)
        elif rngs is None:
            for part in self._parts(steps):
                self._choose(part, latest[1], greedy, None)
        else:
            # One at a time, since a matrix product rounds differently for different row counts.
            for step, rng in zip(steps, rngs, strict=True):
                self._choose([step], latest[1], greedy, rng)

    def remember(self, steps: list[Step]) -> None:
        """Advance the memory over steps whose actions someone else chose."""
        if self._memories:
            latest = self._latest
            if latest is not self._installed:
                self._install(latest)
            for part in self._parts(steps):
                self._run(part)

    def check(self, step: Step) -> None:
        """Refuse a step, from an actor elsewhere, that this graph could not have filled in."""
        if step.draw is not None or self._draws is not None:
            _check_floats("draw", step.draw, None if step.logp is None else self._draws)
        if step.next_memory is not None or self._next_memories is not None:
            _check_floats("next_memory", step.next_memory, self._next_memories)

    def random_state(self) -> dict[str, Any]:
        positions = {noise.kind: [noise.block, noise.offset] for noise in self._noise}
        return {"seed": self._seed, "positions": positions}

    def set_random_state(self, state: dict[str, Any]) -> None:
        self._seed = list(state["seed"])
        for noise in self._noise:
            noise.seek(self._seed, *state["positions"][noise.kind])

    def _parts(self, steps: list[Step]) -> list[list[Step]]:
        return [steps[at : at + self._capacity] for at in range(0, len(steps), self._capacity)]

    def _install(self, latest: tuple[Arrays, int]) -> None:
        for name, buffer in self._weights.items():
            buffer[...] = latest[0][name]
        self._installed = latest

    def _choose(
        self, steps: list[Step], version: int, greedy: bool, rng: np.random.Generator | None
    ) -> None:
        count = len(steps)
        if not count:
            return
        for noise in self._noise:
            if greedy:
                noise.silence(count)
            elif rng is None:
                noise.fill(count)
            else:
                noise.fill_from(rng)
        self._run(steps)

        logps = self._logps[:count].tolist()
        if not math.isfinite(sum(logps)):
            raise PolicyDiverged(f"policy {self.role.name!r}: its network's output is not finite")
        for view, column in self._actions.copies:
            view[:count] = column[:count]
        for step, action, logp in zip(steps, self._actions.rows[:count].tolist(), logps):
            step.action = action
            step.logp = logp
            step.version = version
        if self._draws is not None:
            for step, draw in zip(steps, self._draws[:count].tolist()):
                step.draw = draw

    def _run(self, steps: list[Step]) -> None:
        count = len(steps)
        packed = b"".join([step.obs for step in steps])
        self._observations.bytes[: len(packed)] = packed
        for view, column in self._observations.copies:
            column[:count] = view[:count]
        if self._masks:
            packed = b"".join([step.mask or self._all_legal for step in steps])
            self._masks[: len(packed)] = packed
        if self._memories:
            packed = b"".join([step.memory or self._no_memory for step in steps])
            self._memories[: len(packed)] = packed

        self._session.run_with_iobinding(self._bindings.get(count) or self._bind(count))

        if self._next_memories is not None:
            for step, memory in zip(steps, self._next_memories[:count].tolist()):
                step.next_memory = memory
        if self._keep_outputs:
            for row, step in enumerate(steps):
                step.outputs = {name: np.array(extra[row]) for name, extra in self._extras.items()}

    def _bind(self, count: int) -> Any:
        """Near counts share a binding, so that there are few. Its spare rows hold old inputs."""
        grain = 1 << max(0, count.bit_length() - 4)
        rows = min(-(-count // grain) * grain, self._capacity)
        if rows not in self._bindings:
            self._bindings[rows] = binding = self._session.io_binding()
            for name, array in (self._weights | _first(self._inputs, rows)).items():
                binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            for name, array in _first(self._outputs, rows).items():
                binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return self._bindings.setdefault(count, self._bindings[rows])


class _Table:
    """Packed rows, beside the contiguous column for each leaf that the graph works on."""

    def __init__(self, codec: Codec, prefix: str, capacity: int) -> None:
        table = np.zeros((capacity, codec.dtype.itemsize), np.uint8)
        self.bytes, self.rows = _bytes_of(table), table.view(f"V{table.shape[1]}")[:, 0]
        views = codec.split(np.frombuffer(self.bytes, codec.dtype))
        columns = [np.ascontiguousarray(view) for view in views]
        self.columns = dict(zip(names.leaf_names(prefix, codec), columns))
        self.copies = [(view, column) for view, column in zip(views, columns) if view is not column]


def _check_floats(name: str, row: bytes | None, like: NDArray[Any] | None) -> None:
    expected, got = 0 if like is None else like.itemsize, len(row or b"")
    if got != expected:
        raise CallRefused(f"{name}: expected {expected} packed bytes, got {got}")
    if row and not math.isfinite(sum(memoryview(row).cast("f"))):
        raise CallRefused(f"{name}: expected finite numbers, got NaN or infinity")


def _buffers(ports: list[Any], rows: int, known: Arrays) -> Arrays:
    return {
        port.name: known[port.name]
        if port.name in known
        else np.zeros((rows, *port.shape[1:]), _DTYPES[port.type])
        for port in ports
    }


def _first(arrays: Arrays, rows: int) -> Arrays:
    return {name: array[:rows] for name, array in arrays.items()}


def _prefixed(arrays: Arrays, prefix: str) -> Arrays:
    return {name[len(prefix) :]: array for name, array in arrays.items() if name.startswith(prefix)}


def _bytes_of(array: NDArray[Any] | None) -> memoryview:
    return memoryview(b"") if array is None else array.reshape(-1).view(np.uint8).data


def _rows_of(array: NDArray[Any] | None) -> NDArray[Any] | None:
    """A view whose `tolist` gives each row as bytes."""
    return None if array is None else array.view(f"V{array[0].nbytes}")[:, 0]
