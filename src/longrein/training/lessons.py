"""One policy's steps in a recording of any size: some held out, and the rest shuffled for ever."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.errors import SettingsError
from longrein.reporting.blocks import RecordingFile
from longrein.reporting.reading import block_steps

_STEP_OVERHEAD = 400
_SPANS_MIXED = 16
_PIECE_STEPS = 128


class Span(NamedTuple):
    """Neighbouring rows of a file: whole episodes, unless one alone is too long."""

    file: Path
    start: int
    rows: int


class Lessons:
    def __init__(
        self,
        files: list[Path],
        role: Role,
        share: float,
        most_held_out: int,
        memory: int,
        seed: int,
    ) -> None:
        """About `memory` bytes of steps are held at a time. `seed` picks the held-out episodes."""
        self._policy = role.name
        window = memory // (2 * role.observations.dtype.itemsize + _STEP_OVERHEAD)
        self._span_rows = max(1, window // _SPANS_MIXED)
        episodes = np.concatenate([self._episodes_in(*file) for file in enumerate(files)])
        own = int(episodes[:, 3].sum())
        if own < 2:
            raise SettingsError(
                f"offline.path: policy {role.name!r} has {own} steps in the recording, too few to "
                "learn from" + ("; set frozen = true for it" if role.spaces.agents else "")
            )
        self.held_out: list[Step] = []
        wanted = min(most_held_out, max(1, int(share * own)))
        for episode in np.random.default_rng(seed).permutation(np.flatnonzero(episodes[:, 3])):
            file, start, rows, steps = episodes[episode].tolist()
            # Only the end of an episode that is too long for what is still wanted.
            missing = wanted - len(self.held_out)
            taken = min(rows, math.ceil(missing * rows / steps))
            spans = self._spans(files, [(file, start + rows - taken, taken)])
            self.held_out += _renumbered(self._lives(spans), len(self.held_out))[:missing]
            episodes[episode, 2] -= taken
            if len(self.held_out) >= wanted or taken < rows:
                break
        if not self.held_out:
            raise self._nothing_usable()
        self.steps = own - len(self.held_out)
        """In one pass, counting those that rule themselves out by ending without an observation."""
        self._learned = self._spans(files, episodes[episodes[:, 3] > 0, :3].tolist())
        self._fits = sum(span.rows for span in self._learned) <= window
        self._kept = self._lives(self._learned) if self._fits else []

    def stream(self, rng: np.random.Generator, whole_lives: bool) -> Iterator[Step]:
        """Pass after pass. Each run of a life's steps comes as a new life, with rising numbers."""
        number = 0
        while True:
            before = number
            for lives in self._windows(rng):
                if not whole_lives:
                    lives = [piece for life in lives for piece in _pieces(life, rng)]
                for at in rng.permutation(len(lives)).tolist():
                    yield from _renumbered([lives[at]], number)
                    number += 1
                del lives
            if number == before:
                raise self._nothing_usable()

    def _windows(self, rng: np.random.Generator) -> Iterator[list[list[Step]]]:
        if self._fits:
            yield self._kept
            return
        order = rng.permutation(len(self._learned))
        for picked in np.array_split(order, math.ceil(len(order) / _SPANS_MIXED)):
            yield self._lives([self._learned[at] for at in picked])

    def _episodes_in(self, number: int, file: Path) -> np.ndarray:
        """For each episode: the file's number, its first row, its rows, and the policy's steps."""
        table, start = [], 0
        for record, rows in RecordingFile(file).index():
            steps = sum(life.steps for life in record.lives if life.policy == self._policy)
            table.append((number, start, rows, min(rows, steps)))
            start += rows
        return np.array(table, np.int64).reshape(-1, 4)

    def _spans(self, files: list[Path], episodes: Iterable[Iterable[int]]) -> list[Span]:
        spans: list[Span] = []
        for number, start, rows in episodes:
            last = spans[-1] if spans else None
            touches = last and last.file is files[number] and last.start + last.rows == start
            if last and touches and last.rows + rows <= self._span_rows:
                spans[-1] = last._replace(rows=last.rows + rows)
                continue
            for at in range(start, start + rows, self._span_rows):
                spans.append(Span(files[number], at, min(self._span_rows, start + rows - at)))
        return spans

    def _lives(self, spans: list[Span]) -> list[list[Step]]:
        lives: dict[tuple[Span, int], list[Step]] = {}
        for path, group in itertools.groupby(spans, lambda span: span.file):
            file = RecordingFile(path)
            for span in group:
                for step in block_steps(file.rows(span.start, span.rows), infos=False):
                    if step.policy == self._policy and (step.next_obs or step.terminated):
                        lives.setdefault((span, step.life), []).append(step)
        return list(lives.values())

    def _nothing_usable(self) -> SettingsError:
        return SettingsError(
            f"offline.path: policy {self._policy!r} has too few usable steps in the recording; "
            "a truncated life's last step needs the last observation"
        )


def _pieces(life: list[Step], rng: np.random.Generator) -> list[list[Step]]:
    """Cut at other places each time, so that a batch draws on many lives."""
    if len(life) <= _PIECE_STEPS:
        return [life]
    starts = range(-int(rng.integers(_PIECE_STEPS)), len(life), _PIECE_STEPS)
    return [life[max(0, start) : start + _PIECE_STEPS] for start in starts]


def _renumbered(lives: list[list[Step]], first: int) -> list[Step]:
    return [replace(step, life=n) for n, life in enumerate(lives, first) for step in life]
