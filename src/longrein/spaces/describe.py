"""Spaces in their plain form, the same in settings files, on the wire and in checkpoints."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from longrein.errors import SettingsError

MAX_VALUES = 2**24
"""The most numbers in one array, and the most choices in one discrete space."""

_MOST_LEVELS = 32

Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_VALUES)]
BoxDtype = Literal[
    "float16", "float32", "float64", "bool",
    "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


class _Space(msgspec.Struct, tag_field="type", forbid_unknown_fields=True, omit_defaults=True):
    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()

    def __post_init__(self) -> None:
        if _levels(self) > _MOST_LEVELS:
            raise ValueError(f"spaces may nest {_MOST_LEVELS} deep at most")


class Box(_Space, tag="box"):
    """An array of numbers. Each bound is one number or an array; null means unbounded."""

    shape: tuple[Size, ...] | None = None
    low: Any = -math.inf
    high: Any = math.inf
    dtype: BoxDtype = "float32"

    def __post_init__(self) -> None:
        if self.shape is None:
            self.shape = np.broadcast_shapes(np.shape(self.low), np.shape(self.high))
            if not self.shape:
                raise ValueError("a box needs a shape, such as shape = [4]")
        self.shape = _checked_shape(self.shape)
        self.low = self._plain_bound("low", self.low, -math.inf)
        self.high = self._plain_bound("high", self.high, math.inf)
        if np.any(np.greater(self.low, self.high)):
            raise ValueError(f"a box's low ({self.low}) is above its high ({self.high})")

    def bounds(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Low and high, each in the box's shape."""
        shape = self.shape or ()
        return np.full(shape, self.low, np.float64), np.full(shape, self.high, np.float64)

    def _plain_bound(self, name: str, given: Any, unbounded: float) -> Any:
        """One spelling for equal bounds, so that equal spaces compare equal."""
        try:
            bound = np.array(given, np.float64)
            bound[np.isnan(bound)] = unbounded
            np.broadcast_to(bound, self.shape or ())
        except (TypeError, ValueError):
            raise ValueError(f"{name} must be a number or an array of shape {self.shape}") from None
        if self.dtype.startswith("float"):
            with np.errstate(over="ignore"):
                bound = bound.astype(self.dtype).astype(np.float64)
        if np.all(bound == bound.flat[0]):
            return float(bound.flat[0])
        return np.broadcast_to(bound, self.shape or ()).tolist()


class Discrete(_Space, tag="discrete"):
    """One of the integers start, …, start + n − 1."""

    n: Size
    start: Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31)] = 0


class MultiDiscrete(_Space, tag="multi_discrete"):
    """An array of integers, each with its own number of choices."""

    nvec: list[Any]
    start: Any = 0

    def __post_init__(self) -> None:
        sizes, start = np.asarray(self.nvec), np.asarray(self.start)
        if sizes.dtype.kind not in "iu" or sizes.min() < 1 or sizes.sum(dtype=float) > MAX_VALUES:
            raise ValueError(
                f"nvec must hold positive integers that add up to {MAX_VALUES} at most"
            )
        if start.dtype.kind not in "iu":
            raise ValueError("start must be an integer, or an array of them in nvec's shape")
        self.nvec = sizes.tolist()
        self.start = np.broadcast_to(start, sizes.shape).tolist() if start.any() else 0


class MultiBinary(_Space, tag="multi_binary"):
    """An array of 0s and 1s. `n` is its length, or its shape."""

    n: Size | tuple[Size, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.n, int):
            shape = _checked_shape(self.n)
            self.n = shape[0] if len(shape) == 1 else shape


class Dict(_Space, tag="dict"):
    """Named parts, kept in sorted order as Gymnasium keeps them."""

    spaces: Annotated[dict[str, Space], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.spaces = dict(sorted(self.spaces.items()))


class Tuple(_Space, tag="tuple"):
    """Parts in order."""

    spaces: Annotated[list[Space], msgspec.Meta(min_length=1)]


class Sequence(_Space, tag="sequence"):
    """A list of 0 to `max_length` entities of one kind. For observations only."""

    space: Space
    max_length: Size = 64


Space = Box | Discrete | MultiDiscrete | MultiBinary | Dict | Tuple | Sequence


def as_space(given: Any, name: str = "space") -> Space:
    """The plain form of a Gymnasium space, or of a mapping such as {"type": "discrete", "n": 2}."""
    try:
        space: Space = msgspec.convert(_as_mapping(given), Space)
    except (msgspec.ValidationError, TypeError, RecursionError) as error:
        kinds = ", ".join(str(kind.__struct_config__.tag) for kind in get_args(Space))
        hint = f"; the types are {kinds}" if str(error).endswith("type`") else ""
        raise SettingsError(f"{name}: {error}{hint}") from None
    return space


def _as_mapping(given: Any) -> Any:
    if isinstance(given, _Space):
        return msgspec.to_builtins(given)
    if type(given) is dict:
        return given
    # By name, since a client need not have Gymnasium installed.
    kinds = {kind.__name__ for kind in type(given).__mro__}
    if "Box" in kinds:
        fields = {"shape": given.shape, "low": given.low, "high": given.high}
        return {"type": "box", "dtype": given.dtype.name, **fields}
    if "Discrete" in kinds:
        return {"type": "discrete", "n": int(given.n), "start": int(given.start)}
    if "MultiDiscrete" in kinds:
        start = getattr(given, "start", 0)
        return {"type": "multi_discrete", "nvec": given.nvec.tolist(), "start": start}
    if "MultiBinary" in kinds:
        return {"type": "multi_binary", "n": [int(size) for size in given.shape]}
    if "Dict" in kinds and isinstance(given, Mapping):
        return {"type": "dict", "spaces": {key: _as_mapping(given[key]) for key in given}}
    if "Tuple" in kinds:
        return {"type": "tuple", "spaces": [_as_mapping(part) for part in given.spaces]}
    if "Sequence" in kinds and hasattr(given, "feature_space"):
        most = {"max_length": given.max_length} if hasattr(given, "max_length") else {}
        return {"type": "sequence", "space": _as_mapping(given.feature_space), **most}
    raise TypeError(
        'expected a space such as {"type": "discrete", "n": 2}, or Gymnasium\'s Box, Discrete, '
        f"MultiDiscrete, MultiBinary, Dict, Tuple or Sequence, got {type(given).__name__}"
    )


def _levels(space: _Space) -> int:
    if isinstance(space, Dict | Tuple):
        parts = space.spaces.values() if isinstance(space, Dict) else space.spaces
        return 1 + max(map(_levels, parts), default=0)
    return 1 + _levels(space.space) if isinstance(space, Sequence) else 0


def _checked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(f"shape {list(shape)} holds more than {MAX_VALUES} numbers")
    return tuple(int(size) for size in shape)
