"""Read RLlib's pickles without running them.

Python's own unpickler is never used, and no name is ever imported. The operations are first played
into inert notes. The notes are then built into plain data, under a budget, since a few bytes of
references can describe a value of any size, or one that contains itself.
"""

from __future__ import annotations

import math
import pickletools
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from longrein.errors import LongreinError

MOST_OPERATIONS = 1_000_000
MOST_NESTING = 64
SHARED_BYTES = 2**26
"""How far references may swell a value beyond the pickle's own size."""
_VALUES_PER_BYTE = 16
_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]")

_VALUES = {
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE",
    "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8",
    "SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_KINDS = {
    "numpy.dtype": "dtype",
    "numpy.ndarray": "array class",
    "numpy.core.multiarray._reconstruct": "array",
    "numpy._core.multiarray._reconstruct": "array",
    "numpy.core.multiarray.scalar": "scalar",
    "numpy._core.multiarray.scalar": "scalar",
    "numpy.core.numeric._frombuffer": "buffer",
    "numpy._core.numeric._frombuffer": "buffer",
    "collections.OrderedDict": "ordered dict",
    "ray.rllib.env.policy_client.Commands": "enum",
    "ray.rllib.env.utils.external_env_protocol.RLlink": "enum",
    "ray.rllib.env.external.rllink.RLlink": "enum",
    "builtins.getattr": "enum member",  # As some releases of Python pickle enums.
}


class PickleRefused(LongreinError, ValueError):
    """The bytes are not a pickle, or it holds something other than plain data."""


@dataclass(slots=True, eq=False)
class _Name:
    kind: str


@dataclass(slots=True, eq=False)
class _Made:
    """A dict, or what calling a name would have made."""

    kind: str
    arguments: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    """Keys and values in turn."""


def read_pickle(data: bytes) -> Any:
    """Numbers, text, bytes, lists, tuples, dicts and numeric arrays. An enum becomes its name."""
    try:
        return _Builder(len(data)).value(_play(data), 0)
    except PickleRefused:
        raise
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise PickleRefused(f"the pickle is damaged: {str(error)[:100]}") from None


def _play(data: bytes) -> Any:
    if data[:2] not in (b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise PickleRefused(f"expected a pickle of protocol 3 to 5, got {reprlib.repr(data[:40])}")
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for count, (operation, argument, _) in enumerate(pickletools.genops(data)):
        name = operation.name
        if count > MOST_OPERATIONS:
            raise PickleRefused(f"the pickle has more than {MOST_OPERATIONS:,} parts")
        if name in _VALUES:
            stack.append(argument)
        elif name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif name in ("BINPUT", "LONG_BINPUT"):
            memo[argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in ("NEWTRUE", "NEWFALSE"):
            stack.append(name == "NEWTRUE")
        elif name == "MARK":
            marked.append(stack)
            stack = []
        elif name in _TUPLES:
            stack.append(tuple(_take(stack, _TUPLES[name])))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else _Made("dict"))
        elif name == "TUPLE":
            items, stack = stack, marked.pop()
            stack.append(tuple(items))
        elif name in ("APPENDS", "SETITEMS"):
            items, stack = stack, marked.pop()
            _extend(stack[-1], items, keyed=name == "SETITEMS")
        elif name in ("APPEND", "SETITEM"):
            items = _take(stack, 2 if name == "SETITEM" else 1)
            _extend(stack[-1], items, keyed=name == "SETITEM")
        elif name in ("STACK_GLOBAL", "GLOBAL"):
            stack.append(_name(*(_take(stack, 2) if argument is None else argument.split(" ", 1))))
        elif name == "REDUCE":
            called, arguments = _take(stack, 2)
            stack.append(_Made(_expect(called, _Name).kind, _expect(arguments, tuple)))
        elif name == "BUILD":
            state = stack.pop()
            _expect(stack[-1], _Made).state = state
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise PickleRefused(f"the pickle uses {name}; only plain data and arrays are read")
    if marked or len(stack) != 1:
        raise ValueError("it does not end with one value")
    return stack[0]


def _take(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _extend(target: Any, items: list[Any], keyed: bool) -> None:
    if not keyed:
        _expect(target, list).extend(items)
    elif len(items) % 2 or _expect(target, _Made).kind not in ("dict", "ordered dict"):
        raise ValueError("it sets keys on something that is not a dict")
    else:
        target.items.extend(items)


def _name(module: Any, name: Any) -> _Name:
    full = f"{_expect(module, str)[:100]}.{_expect(name, str)[:100]}"
    if full not in _KINDS:
        raise PickleRefused(f"the pickle names {full!r}; only plain data and arrays are read")
    return _Name(_KINDS[full])


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError(f"expected {kinds[0].__name__}, got {type(value).__name__}")
    return value


class _Builder:
    def __init__(self, size: int) -> None:
        self._values = min(_VALUES_PER_BYTE * size + 10_000, 2 * MOST_OPERATIONS)
        self._bytes = size + SHARED_BYTES

    def value(self, note: Any, depth: int) -> Any:
        self._values -= 1
        if depth > MOST_NESTING or self._values < 0:
            raise PickleRefused("the pickle nests too deeply, or repeats itself too often")
        kind = type(note)
        if kind in (str, bytes, bytearray):
            self._spend(len(note))
            return bytes(note) if kind is bytearray else note
        if kind in (list, tuple):
            return kind([self.value(item, depth + 1) for item in note])
        if kind is _Made and note.kind in ("dict", "ordered dict") and not note.arguments:
            items = [self.value(item, depth + 1) for item in note.items]
            return {_key(key): item for key, item in zip(items[::2], items[1::2])}
        if kind is _Made and note.kind in _BUILDERS:
            return _BUILDERS[note.kind](self, note)
        if kind in (_Made, _Name):
            raise PickleRefused(f"the pickle holds a bare {note.kind}, which is not data")
        return note

    def buffer(self, note: _Made) -> Any:
        data, dtype, shape, order, *axes = note.arguments
        if _expect(order, str) != "K":
            return self._array(data, dtype, shape, order)
        (permutation,) = axes
        return self._array(data, dtype, shape, "C").transpose(_sizes(permutation))

    def array(self, note: _Made) -> Any:
        _, shape, dtype, fortran, data = _expect(note.state, tuple)
        return self._array(data, dtype, shape, "F" if _expect(fortran, bool) else "C")

    def scalar(self, note: _Made) -> Any:
        dtype, data = note.arguments
        return self._array(data, dtype, (), "C")[()]

    def enum(self, note: _Made) -> Any:
        *owner, member = note.arguments
        expected = ["enum"] if note.kind == "enum member" else []
        if [_expect(name, _Name).kind for name in owner] != expected:
            raise PickleRefused("the pickle looks up something other than an enum's member")
        return self.value(_expect(member, str), 0)

    def _array(self, data: Any, dtype: Any, shape: Any, order: Any) -> Any:
        scalar, shape = _dtype(dtype), _sizes(shape)
        if order not in ("C", "F"):
            raise ValueError("an array's order is neither C nor F")
        # An empty array may still have a billion rows to walk through.
        self._spend(scalar.itemsize * math.prod(size or 1 for size in shape))
        array = np.frombuffer(_expect(data, bytes, bytearray), scalar).reshape(shape, order=order)
        # Through bytes, so that a flag is never anything but 0 or 1.
        return (array.view(np.uint8) if scalar.kind == "b" else array).astype(scalar.name)

    def _spend(self, size: int) -> None:
        self._bytes -= size
        if self._bytes < 0:
            raise PickleRefused("the pickle describes far more data than it holds")


_BUILDERS: dict[str, Callable[[_Builder, _Made], Any]] = {
    "buffer": _Builder.buffer,
    "array": _Builder.array,
    "scalar": _Builder.scalar,
    "enum": _Builder.enum,
    "enum member": _Builder.enum,
}


def _dtype(note: Any) -> np.dtype[Any]:
    if _expect(note, _Made).kind != "dtype":
        raise ValueError(f"expected a dtype, got {note.kind}")
    code, order = _expect(note.arguments[0], str), _expect(_expect(note.state, tuple)[1], str)
    if not _NUMERIC.fullmatch(code) or order not in ("<", ">", "|", "="):
        raise PickleRefused(f"the pickle has an array of {code[:20]!r}; only numbers are read")
    return np.dtype(f"{order}{code}")


def _sizes(shape: Any) -> tuple[int, ...]:
    if len(_expect(shape, tuple)) > 32 or any(_expect(size, int) < 0 for size in shape):
        raise ValueError("an array's shape is impossible")
    return tuple(shape)


def _key(key: Any) -> Any:
    """Tuples and huge integers can be chosen to collide, which makes a dict quadratic."""
    if isinstance(key, tuple | list | dict | np.ndarray) or (type(key) is int and abs(key) >> 64):
        raise PickleRefused(f"a dict's keys must be text or numbers, not {type(key).__name__}")
    return key
