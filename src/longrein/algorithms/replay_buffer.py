"""The steps that DQN and SAC learn from: a ring of rows, in which each observation is held once.

A row holds an observation and, once it is known, the step taken from there, with a link to the
row of the next observation. Links let lives interleave freely, and always point to a newer row,
so a step never outlasts what it led to. Rows are numbered from 0 in the order they are made.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.batches import floats, masks_of
from longrein.algorithms.interface import Arrays
from longrein.policy.columns import Columns, kind_of, network_columns

_TERMINATED, _NO_STEP = -1, -2
"""In place of a link."""
_DEFAULT_ROWS, _DEFAULT_BYTES = 10**6, 2**32
_PAGE_ROWS, _PAGE_BYTES = 2**14, 2**22
_LEAST_COMPRESSED = 512


class Sample(NamedTuple):
    """Replayed steps, each with the place where its life was up to n steps later."""

    obs: Any
    action: Any
    reward: Any
    """The discounted sum of the rewards on the way."""
    discount: Any
    """What the value of `next_obs` is worth. 0 if the life terminated on the way."""
    next_obs: Any
    next_mask: Any


class ReplayBuffer:
    def __init__(self, role: Role, action: NDArray[Any], capacity: int | None) -> None:
        """`action` is one action, as an example of the shape and type in which they are kept."""
        self._role, self._row_bytes = role, role.observations.dtype.itemsize
        self._capacity = capacity or max(16, min(_DEFAULT_ROWS, _DEFAULT_BYTES // self._row_bytes))
        self._page_rows = max(1, min(_PAGE_ROWS, _PAGE_BYTES // self._row_bytes))
        self._zstd = _compressor(role)
        self._table: Arrays = {
            "obs": np.zeros(0, object if self._zstd else f"V{self._row_bytes}"),
            "mask": np.zeros((0, role.masks.size), bool),
            "action": np.zeros((0, *action.shape), action.dtype),
            "reward": np.zeros(0),
            "elapsed": np.zeros(0),
            "link": np.zeros(0, np.int64),
        }
        self._first = self._end = self._steps = 0
        self._awaited: dict[tuple[int, int], int] = {}
        """By life and index, the rows whose step is yet to come."""
        self._awaited_limit = 1024
        self._changed: set[int] = set()

    def __len__(self) -> int:
        """How many steps there are to sample."""
        return self._steps

    @property
    def full(self) -> bool:
        return self._end - self._first >= self._capacity

    @property
    def oldest_page(self) -> int:
        return self._oldest // self._page_rows

    def add(self, steps: list[Step], actions: NDArray[Any]) -> None:
        """Each life's steps must come in order, and have a next observation unless terminated."""
        most = self._capacity // 4
        for at in range(0, len(steps), most):
            self._add(steps[at : at + most], actions[at : at + most])

    def end_lives(self) -> None:
        """Later steps are of other lives, even if they bear the same numbers."""
        self._awaited.clear()

    def sample(
        self,
        rng: np.random.Generator,
        count: int,
        n_steps: int,
        gamma: float,
        time_unit: float,
        reward_unit: float,
    ) -> Sample:
        """Uniformly. A way ends early where its life does, or where its next step is not in yet."""
        links, rewards, times = (self._table[name] for name in ("link", "reward", "elapsed"))
        start = self._slots(rng.integers(self._oldest, self._end, count))
        empty = np.flatnonzero(links[start] == _NO_STEP)
        while len(empty):
            start[empty] = self._slots(rng.integers(self._oldest, self._end, len(empty)))
            empty = empty[links[start[empty]] == _NO_STEP]

        at, reward, discount = start, np.zeros(count), np.ones(count)
        for _ in range(n_steps):
            link, elapsed = links[at], times[at]
            reward += discount * rewards[at]  # A row without a step has no reward and no time.
            timed = np.flatnonzero(elapsed >= 0)
            factor = np.where(link == _NO_STEP, 1.0, gamma)
            factor[timed] = gamma ** (elapsed[timed] / time_unit)
            discount *= factor * (link != _TERMINATED)
            at = np.where(link >= 0, self._slots(link), at)
        return Sample(
            self._observations(start),
            self._table["action"].take(start, 0),
            floats(reward / reward_unit),
            floats(discount),
            self._observations(at),
            self._table["mask"].take(at, 0) if self._role.masks.size else None,
        )

    def changed_pages(self) -> Iterator[tuple[int, Arrays]]:
        """The runs of rows that differ from when they were last given out, oldest first."""
        for number in sorted(self._changed):
            start = max(self._oldest, number * self._page_rows)
            slots = self._slots(np.arange(start, min(self._end, (number + 1) * self._page_rows)))
            if len(slots):
                page = {name: column[slots] for name, column in self._table.items()}
                rows = page["obs"].tolist()
                page["obs"] = np.frombuffer(b"".join(rows), np.uint8)
                yield (
                    number,
                    page | {"ends": np.cumsum([*map(len, rows)]), "start": np.array(start)},
                )
            self._changed.remove(number)

    def load(self, pages: Iterable[Arrays]) -> None:
        """Fill an empty buffer from pages, oldest first. They may be from different moments."""
        for page in pages:
            data, ends = page["obs"].tobytes(), page["ends"].tolist()
            if not self._end:
                self._first = self._end = int(page["start"])
            if page["start"] != self._end:
                raise ValueError(f"expected row {self._end} next, got {page['start']}")
            page["obs"] = self._column([data[a:b] for a, b in zip([0, *ends], ends)])
            self._end += len(ends)
            self._grow()
            slots = self._slots(np.arange(self._end - len(ends), self._end))[-self._capacity :]
            for name, column in self._table.items():
                column[slots] = page[name][-self._capacity :]
        rows = np.arange(self._oldest, self._end)
        slots = self._slots(rows)
        unsaved = self._table["link"][slots] >= self._end
        self._clear(slots[unsaved])
        self._changed.update((rows[unsaved] // self._page_rows).tolist())
        self._steps = int(np.count_nonzero(self._table["link"][slots] != _NO_STEP))

    @property
    def _oldest(self) -> int:
        return max(self._first, self._end - self._capacity)

    def _slots(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where rows are in the table."""
        slots = rows - self._first
        return slots % self._capacity if self.full else slots

    def _add(self, steps: list[Step], actions: NDArray[Any]) -> None:
        awaited, end = self._awaited, self._end
        lasting = max(0, end + 2 * len(steps) - self._capacity)
        observations: list[bytes] = []
        masks: list[bytes | None] = []
        rows, links = [], []
        for step in steps:
            row = awaited.pop((step.life, step.index), -1)
            if row < lasting:
                row = end + len(observations)
                observations.append(step.obs)
                masks.append(step.mask)
            link = _TERMINATED
            if not step.terminated:
                assert step.next_obs is not None
                link = end + len(observations)
                observations.append(step.next_obs)
                masks.append(step.next_mask)
                if not step.truncated:
                    awaited[step.life, step.index + 1] = link
            rows.append(row)
            links.append(link)
        if observations:
            self._append(observations, masks)
        table, slots = self._table, self._slots(np.array(rows))
        table["action"][slots], table["link"][slots] = actions, links
        table["reward"][slots] = [step.reward for step in steps]
        table["elapsed"][slots] = [-1.0 if s.elapsed is None else s.elapsed for s in steps]
        self._steps += len(steps)
        self._changed.update(row // self._page_rows for row in (*rows, *range(end, self._end)))
        if len(awaited) > self._awaited_limit:  # An abandoned life never says that it has ended.
            self._awaited = {key: row for key, row in awaited.items() if row >= lasting}
            self._awaited_limit = 1024 + 2 * len(self._awaited)

    def _append(self, observations: list[bytes], masks: list[bytes | None]) -> None:
        """Make rows without a step, in place of the oldest if there is no more room."""
        rows = np.arange(self._end, self._end + len(observations))
        self._end += len(rows)
        self._grow()
        table, slots = self._table, self._slots(rows)
        replaced = slots[rows - self._first >= self._capacity]
        self._steps -= int(np.count_nonzero(table["link"][replaced] != _NO_STEP))
        self._clear(slots)
        if self._zstd:
            # Copied, since Arrow's result keeps the room that it set aside for the worst case.
            observations = [self._zstd.compress(row).to_pybytes() for row in observations]
        table["obs"][slots] = self._column(observations)
        if self._role.masks.size:
            table["mask"][slots] = masks_of(masks, self._role.masks.size)

    def _clear(self, slots: NDArray[np.int64]) -> None:
        for name, blank in (("link", _NO_STEP), ("reward", 0.0), ("elapsed", -1.0)):
            self._table[name][slots] = blank

    def _grow(self) -> None:
        needed = min(self._end - self._first, self._capacity)
        if needed > len(self._table["link"]):
            rows = min(2 * needed, self._capacity)
            for name, column in self._table.items():
                self._table[name] = np.zeros((rows, *column.shape[1:]), column.dtype)
                self._table[name][: len(column)] = column

    def _column(self, rows: list[bytes]) -> NDArray[Any]:
        if self._zstd:
            return np.array(rows, object)
        return np.frombuffer(b"".join(rows), self._table["obs"].dtype)

    def _observations(self, slots: NDArray[np.int64]) -> Columns:
        kept = self._table["obs"].take(slots)
        if self._zstd:
            rows = [self._zstd.decompress(row, self._row_bytes) for row in kept.tolist()]
        else:
            rows = [kept.view(np.uint8).data]
        return network_columns(self._role.observations, rows)


def _compressor(role: Role) -> Any:
    """For images and padded sequences. It also finds what stacked frames have in common."""
    codec = role.observations
    kinds = {kind_of(leaf) for leaf in codec.leaves}
    if codec.dtype.itemsize < _LEAST_COMPRESSED or not kinds & {"image", "count"}:
        return None
    import pyarrow

    return pyarrow.Codec("zstd", 1)
