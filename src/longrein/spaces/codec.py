"""Check a value against its space and pack it into a row of bytes.

A row is the value's arrays end to end, each in its own dtype. It is lossless and immutable, it is
cheap to send, and a batch of rows is one `join` away from arrays.
"""

from __future__ import annotations

import math
import reprlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longrein.errors import CallRefused, SettingsError
from longrein.spaces.describe import (
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Space,
    Tuple,
)

MAX_ROW_BYTES = 2**27
_INT64 = struct.Struct("<q")
_FEW = 48  # Up to this many numbers, Python adds them up faster than NumPy starts.


class Leaf(NamedTuple):
    """One array of a row."""

    path: tuple[str, ...]
    """Dict keys and tuple positions, from the top."""
    space: Box | Discrete | MultiDiscrete | MultiBinary | Sequence
    """A Sequence here marks the leaf that counts its entities."""
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Inside a sequence this starts with `max_length`, and the padding is zero bytes."""
    fields: tuple[str, ...]
    """Where the leaf is in the codec's structured dtype."""
    sequence: tuple[str, ...] | None = None
    """The path of the sequence that the leaf is inside."""


class Codec(ABC):
    """Packs and unpacks the values of one space. `name` says in errors what was being checked."""

    space: Space
    dtype: np.dtype[Any]
    leaves: list[Leaf]

    @abstractmethod
    def pack(self, value: Any, name: str) -> bytes:
        """The value's row, or CallRefused. A row that is already packed is checked as strictly."""

    @abstractmethod
    def unpack(self, row: bytes) -> Any:
        """A fresh value as Gymnasium would give it: ints, arrays, dicts and tuples."""

    def columns(self, rows: Iterable[bytes]) -> list[NDArray[Any]]:
        """One array for each leaf, with the rows along its first axis."""
        return self.split(np.frombuffer(b"".join(rows), self.dtype))

    def split(self, table: NDArray[Any]) -> list[NDArray[Any]]:
        """Views of each leaf in an array of this codec's dtype."""
        columns = []
        for leaf in self.leaves:
            column = table
            for field in leaf.fields:
                column = column[field]
            columns.append(column)
        return columns

    def _check_size(self, row: bytes, name: str) -> None:
        if len(row) != self.dtype.itemsize:
            raise refusal(name, f"{self.dtype.itemsize} packed bytes", f"{len(row)}")


def codec_for(space: Space, *, bounded: bool = False) -> Codec:
    """`bounded` also holds a box's values to its bounds, which suits actions."""
    if isinstance(space, Discrete):
        return _Integer(space)
    if isinstance(space, Dict | Tuple):
        return _Parts(space, bounded)
    if isinstance(space, Sequence):
        return _Entities(space)
    return _Array(space, bounded)


def refusal(name: str, expected: str, got: str) -> CallRefused:
    return CallRefused(f"{name}: expected {expected}, got {got}")


def shown(value: Any) -> str:
    """A short description of something unexpected."""
    return f"{type(value).__name__} {reprlib.repr(value)}" if value is not None else "None"


def as_numbers(value: Any, name: str, expected: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        raise refusal(name, expected, f"a ragged {shown(value)}") from None
    if array.dtype.kind not in "biuf":
        raise refusal(name, expected, shown(value))
    return array


class _Integer(Codec):
    def __init__(self, space: Discrete) -> None:
        self.space, self.dtype = space, np.dtype("<i8")
        self.leaves = [Leaf((), space, self.dtype, (), ())]
        self._first, self._last = space.start, space.start + space.n - 1
        self._expected = f"an integer from {self._first} to {self._last}"

    def pack(self, value: Any, name: str) -> bytes:
        if type(value) is bytes:
            self._check_size(value, name)
            value = self.unpack(value)
        elif type(value) is not int:
            array = as_numbers(value, name, self._expected)
            if array.shape or not float(array).is_integer():
                raise refusal(name, self._expected, shown(value))
            value = int(array)
        if not self._first <= value <= self._last:
            raise refusal(name, self._expected, reprlib.repr(value))
        return _INT64.pack(value)

    def unpack(self, row: bytes) -> Any:
        return _INT64.unpack(row)[0]


class _Array(Codec):
    def __init__(self, space: Box | MultiDiscrete | MultiBinary, bounded: bool) -> None:
        self._bounds: tuple[Any, Any] | None
        if isinstance(space, Box):
            scalar, shape = np.dtype(space.dtype), space.shape or ()
            self._bounds = space.bounds() if bounded else None
        elif isinstance(space, MultiDiscrete):
            scalar, shape = np.dtype(np.int64), np.shape(space.nvec)
            self._bounds = (np.asarray(space.start), np.add(space.start, space.nvec) - 1)
        else:
            scalar, shape = np.dtype(np.int8), (space.n,) if isinstance(space.n, int) else space.n
            self._bounds = (0, 1)
        self.space, self.dtype = space, np.dtype((scalar, shape))
        self.leaves = [Leaf((), space, scalar, shape, ())]
        self._scalar, self._shape, self._floats = scalar, shape, scalar.kind == "f"
        size = math.prod(shape)
        self._few = struct.Struct(f"{size}{scalar.char}").unpack if size <= _FEW else None

    def pack(self, value: Any, name: str) -> bytes:
        if type(value) is np.ndarray and value.dtype is self._scalar and value.shape == self._shape:
            row = value.tobytes()
        elif type(value) is bytes:
            self._check_size(value, name)
            row = value
        else:
            row = self._convert(value, name).tobytes()
        if self._floats and not (self._few and math.isfinite(sum(self._few(row)))):
            array = self._view(row)
            self._require(np.isfinite(array), array, name, f"finite {self._scalar} numbers")
        if self._bounds:
            array, (low, high) = self._view(row), self._bounds
            inside = (array >= low) & (array <= high)
            if not inside.all():
                self._require(inside, array, name, f"values within the bounds of {self.space}")
        return row

    def unpack(self, row: bytes) -> Any:
        return self._view(row).copy()

    def _view(self, row: bytes) -> NDArray[Any]:
        return np.ndarray(self._shape, self._scalar, row)

    def _convert(self, value: Any, name: str) -> NDArray[Any]:
        array = as_numbers(value, name, f"numbers of shape {self._shape}")
        if array.shape != self._shape:
            raise refusal(name, f"shape {self._shape}", f"shape {array.shape}")
        with np.errstate(all="ignore"):
            converted = array.astype(self._scalar)
        if not self._floats:
            self._require(converted == array, array, name, f"whole numbers that fit {self._scalar}")
        return converted

    def _require(self, good: NDArray[Any], array: NDArray[Any], name: str, expected: str) -> None:
        if not good.all():
            at = np.unravel_index(np.argmin(good), self._shape)
            got = "NaN" if np.isnan(array[at]) else str(array[at])
            raise refusal(name, expected, f"{got} at index {[int(i) for i in at]}")


class _Parts(Codec):
    def __init__(self, space: Dict | Tuple, bounded: bool) -> None:
        self.space, self._named = space, isinstance(space, Dict)
        parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        self._parts: list[tuple[Any, Codec, slice]] = []
        self.leaves, fields, offset = [], [], 0
        for index, (key, part) in enumerate(parts):
            codec, field = codec_for(part, bounded=bounded), f"f{index}"
            self._parts.append((key, codec, slice(offset, offset + codec.dtype.itemsize)))
            offset = _checked_row_size(offset + codec.dtype.itemsize)
            fields.append((field, codec.dtype))
            self.leaves += [
                leaf._replace(
                    path=(str(key), *leaf.path),
                    fields=(field, *leaf.fields),
                    sequence=None if leaf.sequence is None else (str(key), *leaf.sequence),
                )
                for leaf in codec.leaves
            ]
        self.dtype = np.dtype(fields)
        self._keys = {key for key, _, _ in self._parts}

    def pack(self, value: Any, name: str) -> bytes:
        if type(value) is bytes:
            self._check_size(value, name)
            value = {key: value[span] for key, _, span in self._parts}
        elif self._named:
            if not isinstance(value, Mapping) or value.keys() != self._keys:
                got = f"keys {reprlib.repr(list(value))}" if isinstance(value, Mapping) else None
                raise refusal(name, f"a dict with keys {sorted(self._keys)}", got or shown(value))
        elif not _is_list(value) or len(value) != len(self._parts):
            raise refusal(name, f"a tuple of {len(self._parts)} parts", shown(value))
        return b"".join([part.pack(value[key], f"{name}[{key!r}]") for key, part, _ in self._parts])

    def unpack(self, row: bytes) -> Any:
        values = {key: part.unpack(row[span]) for key, part, span in self._parts}
        return values if self._named else tuple(values.values())


class _Entities(Codec):
    def __init__(self, space: Sequence) -> None:
        self.space, self._most = space, space.max_length
        self._entity = entity = codec_for(space.space)
        if any(isinstance(leaf.space, Sequence) for leaf in entity.leaves):
            raise SettingsError("a sequence space cannot hold another sequence")
        _checked_row_size(self._most * entity.dtype.itemsize)
        items = (entity.dtype.base, (self._most, *entity.dtype.shape))
        self.dtype = np.dtype([("count", "<i8"), ("items", items)])
        self.leaves = [Leaf(("count",), space, np.dtype("<i8"), (), ("count",), ())] + [
            leaf._replace(
                path=("items", *leaf.path),
                shape=(self._most, *leaf.shape),
                fields=("items", *leaf.fields),
                sequence=(),
            )
            for leaf in entity.leaves
        ]

    def pack(self, value: Any, name: str) -> bytes:
        if type(value) is bytes:
            self._check_size(value, name)
            value = self._rows(value, name)
        if not _is_list(value):
            raise refusal(name, "a list of entities", shown(value))
        self._check_count(len(value), name)
        rows = [self._entity.pack(item, f"{name}[{index}]") for index, item in enumerate(value)]
        return (_INT64.pack(len(rows)) + b"".join(rows)).ljust(self.dtype.itemsize, b"\0")

    def unpack(self, row: bytes) -> Any:
        return tuple(self._entity.unpack(item) for item in self._rows(row, "sequence"))

    def _rows(self, row: bytes, name: str) -> list[bytes]:
        (count,), size = _INT64.unpack_from(row), self._entity.dtype.itemsize
        self._check_count(count, name)
        return [row[_INT64.size + index * size :][:size] for index in range(count)]

    def _check_count(self, count: int, name: str) -> None:
        if not 0 <= count <= self._most:
            raise refusal(name, f"at most {self._most} entities (its max_length)", str(count))


def _is_list(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _checked_row_size(size: int) -> int:
    if size > MAX_ROW_BYTES:
        raise SettingsError(f"one value of this space takes more than {MAX_ROW_BYTES} bytes")
    return size
