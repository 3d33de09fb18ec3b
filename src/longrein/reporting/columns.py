"""Turn packed rows into nested Arrow columns, and back.

Arrays are made from buffers, because `pyarrow.array` imports pandas wherever it is installed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence as Values
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longrein.spaces import Dict, Sequence, Space, Tuple


def nested(space: Space, table: NDArray[Any]) -> Any:
    """An array of a codec's dtype as Arrow: dicts and tuples are structs, and the rest lists."""
    if isinstance(space, Dict | Tuple):
        parts = _parts(space, table)
        arrays = [nested(part, table[field]) for _, part, field in parts]
        return pa.StructArray.from_arrays(arrays, [name for name, _, _ in parts])
    if isinstance(space, Sequence):
        items = nested(space.space, table["items"][_filled(space, table)])
        return _lists(np.cumsum(np.append(0, table["count"])), items)
    # Not every reader knows half precision, and widening loses nothing.
    array = numbers(table.astype(np.float32) if table.dtype == np.float16 else table)
    for axis in reversed(range(1, table.ndim)):
        array = _lists(np.arange(math.prod(table.shape[:axis]) + 1) * table.shape[axis], array)
    return array


def fill(space: Space, array: Any, table: NDArray[Any]) -> None:
    """Undo `nested`, into a table of zeros."""
    if isinstance(space, Dict | Tuple):
        for name, part, field in _parts(space, table):
            fill(part, array.field(name), table[field])
    elif isinstance(space, Sequence):
        table["count"] = np.diff(as_numpy(array.offsets))
        filled = _filled(space, table)
        items = table["items"][filled]
        fill(space.space, _items(array), items)
        table["items"][filled] = items
    else:
        for _ in range(1, table.ndim):
            array = _items(array)
        table[...] = as_numpy(array).reshape(table.shape)


def numbers(values: NDArray[Any], present: NDArray[np.bool_] | None = None) -> Any:
    flat = np.ascontiguousarray(values).reshape(-1)
    data = _bits(flat) if flat.dtype == bool else pa.py_buffer(flat)
    validity = None if present is None or present.all() else _bits(present)
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [validity, data])


def texts(values: Values[bytes | None]) -> Any:
    """UTF-8 text, with null for None."""
    if not any(values):
        return pa.nulls(len(values), pa.large_string())
    ends = np.cumsum([0, *(len(value) if value else 0 for value in values)], dtype=np.int64)
    validity = _bits(np.array([value is not None for value in values]))
    buffers = [validity, pa.py_buffer(ends), pa.py_buffer(b"".join(filter(None, values)))]
    return pa.Array.from_buffers(pa.large_string(), len(values), buffers)


def labels(names: Values[str], codes: NDArray[Any]) -> Any:
    dictionary = texts([name.encode() for name in names])
    return pa.DictionaryArray.from_arrays(numbers(codes.astype(np.int32)), dictionary, safe=False)


def as_numpy(array: Any) -> NDArray[Any]:
    """A flat Arrow array's numbers. What lies under a null is arbitrary."""
    data = array.buffers()[1] or b""
    if array.type == pa.bool_():
        return _unpacked(data, array)
    kind = {"float": "float32", "double": "float64"}.get(str(array.type), str(array.type))
    return np.frombuffer(data, kind, array.offset + len(array))[array.offset :]


def validity(array: Any) -> NDArray[np.bool_]:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _unpacked(array.buffers()[0], array)


def _parts(space: Dict | Tuple, table: NDArray[Any]) -> list[tuple[str, Space, str]]:
    parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    return [(str(key), part, field) for (key, part), field in zip(parts, table.dtype.names or ())]


def _filled(space: Sequence, table: NDArray[Any]) -> NDArray[np.bool_]:
    filled: NDArray[np.bool_] = np.arange(space.max_length) < table["count"][:, None]
    return filled


def _lists(offsets: NDArray[Any], items: Any) -> Any:
    return pa.ListArray.from_arrays(numbers(offsets.astype(np.int32)), items)


def _items(lists: Any) -> Any:
    offsets = as_numpy(lists.offsets)
    return lists.values[int(offsets[0]) : int(offsets[-1])]


def _bits(flags: NDArray[Any]) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _unpacked(bits: Any, array: Any) -> NDArray[np.bool_]:
    flags = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
    return flags[array.offset : array.offset + len(array)].view(np.bool_)
