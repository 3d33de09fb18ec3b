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

_STEP_OVERHEAD = 500
_SPANS_MIXED = 16
_GROUPS_HELD_OUT = 32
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
        groups = [
            g for file in files for g in self._groups(file, most_held_out // _GROUPS_HELD_OUT)
        ]
        own = sum(steps for _, steps in groups)
        wanted = min(most_held_out, max(1, int(share * own)))
        self.held_out: list[Step] = []
        for at in np.random.default_rng(seed).permutation(len(groups)).tolist():
            (file, start, rows), steps = groups[at]
            if (missing := wanted - len(self.held_out)) <= 0:
                break
            # Only the end of a group that is longer than what is still wanted.
            left = rows - min(rows, math.ceil(missing * rows / steps))
            lives = self._lives(self._even([Span(file, start + left, rows - left)]))
            if lives:
                self.held_out += _renumbered(lives, len(self.held_out))[:missing]
                groups[at] = Span(file, start, left), steps
        if not self.held_out:
            raise self._too_few()
        self.steps = own - len(self.held_out)
        """In one pass, counting those that rule themselves out by ending without an observation."""
        self._spans = self._even(span for span, _ in groups)
        self._fits = sum(span.rows for span in self._spans) <= window
        self._kept = self._lives(self._spans) if self._fits else []
        if self._fits and not self._kept:
            raise self._too_few()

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
                raise self._too_few()

    def _windows(self, rng: np.random.Generator) -> Iterator[list[list[Step]]]:
        if self._fits:
            yield self._kept
            return
        order = rng.permutation(len(self._spans))
        for picked in np.array_split(order, math.ceil(len(order) / _SPANS_MIXED)):
            yield self._lives([self._spans[at] for at in picked])

    def _groups(self, file: Path, least_steps: int) -> Iterator[tuple[Span, int]]:
        """Episodes, with the policy's steps in each. Short ones go together, as reads are slow."""
        start = rows = steps = 0
        for record, length in RecordingFile(file).index():
            if steps > least_steps or rows + length > self._span_rows:
                if steps:
                    yield Span(file, start, rows), steps
                start, rows, steps = start + rows, 0, 0
            rows += length
            steps += min(length, sum(x.steps for x in record.lives if x.policy == self._policy))
        if steps:
            yield Span(file, start, rows), steps

    def _even(self, spans: Iterable[Span]) -> list[Span]:
        """The same rows, with short neighbours joined and long spans cut."""
        even: list[Span] = []
        for file, start, rows in spans:
            last = even[-1] if even else None
            touches = last and (last.file, last.start + last.rows) == (file, start)
            if last and touches and last.rows + rows <= self._span_rows:
                even[-1] = last._replace(rows=last.rows + rows)
            else:
                starts = range(start, start + rows, self._span_rows)
                even += [Span(file, at, min(self._span_rows, start + rows - at)) for at in starts]
        return even

    def _lives(self, spans: list[Span]) -> list[list[Step]]:
        lives: dict[tuple[Span, int], list[Step]] = {}
        for path, group in itertools.groupby(spans, lambda span: span.file):
            file = RecordingFile(path)
            for span in group:
                for step in block_steps(file.rows(span.start, span.rows), infos=False):
                    if step.policy == self._policy and (step.next_obs or step.terminated):
                        lives.setdefault((span, step.life), []).append(step)
        return list(lives.values())

    def _too_few(self) -> SettingsError:
        return SettingsError(
            f"offline.path: the recording has too few steps of policy {self._policy!r} to learn "
            "from (a truncated life's last step counts only with its last observation)"
        )


def _pieces(life: list[Step], rng: np.random.Generator) -> list[list[Step]]:
    """Cut at other places each time, so that a batch draws on many lives."""
    if len(life) <= _PIECE_STEPS:
        return [life]
    starts = range(-int(rng.integers(_PIECE_STEPS)), len(life), _PIECE_STEPS)
    return [life[max(0, start) : start + _PIECE_STEPS] for start in starts]


def _renumbered(lives: list[list[Step]], first: int) -> list[Step]:
    return [replace(step, life=n) for n, life in enumerate(lives, first) for step in life]
