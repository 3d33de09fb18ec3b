"""The random numbers that an acting graph takes as inputs."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_KINDS = ("gumbel", "normal")
_BLOCK_NUMBERS = 8192


def draw_noise(kind: str, rng: np.random.Generator, size: int) -> NDArray[np.float32]:
    if kind == "normal":
        return rng.standard_normal(size, np.float32)
    exponential = rng.standard_exponential(size, np.float32)
    gumbel: NDArray[np.float32] = -np.log(np.maximum(exponential, 1e-30))
    return gumbel


class NoiseStream:
    """Fills one input, from numbers drawn in blocks: a call to NumPy costs more than a step."""

    def __init__(self, kind: str, buffer: NDArray[np.float32], seed: list[int]) -> None:
        self.kind, self._buffer, self._width = kind, buffer.reshape(-1).data, buffer.shape[1]
        self._size = max(_BLOCK_NUMBERS, buffer.size)
        self.seek(seed, 0, 0)

    def seek(self, seed: list[int], block: int, offset: int) -> None:
        self._seed, self.block, self.offset = seed, block, offset
        rng = np.random.default_rng([_KINDS.index(self.kind), block, *seed])
        self._numbers = draw_noise(self.kind, rng, self._size).data

    def fill(self, rows: int) -> None:
        size = rows * self._width
        if self.offset + size > self._size:
            self.seek(self._seed, self.block + 1, 0)
        start = self.offset
        self.offset = end = start + size
        self._buffer[:size] = self._numbers[start:end]

    def fill_from(self, rng: np.random.Generator) -> None:
        self._buffer[: self._width] = draw_noise(self.kind, rng, self._width).data

    def silence(self, rows: int) -> None:
        np.asarray(self._buffer)[: rows * self._width] = 0
