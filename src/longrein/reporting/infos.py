"""Infos as JSON text that loses no number."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

_ARRAY = "__array__"


def encode_info(info: dict[str, Any]) -> bytes:
    """JSON that keeps NaN, infinities, and each array's dtype and shape."""
    try:
        text = _encode(info)
        if b"null" not in text:  # The quick encoder writes null for NaN and the infinities.
            return text
    except (TypeError, ValueError, OverflowError, RecursionError):
        pass
    return json.dumps(_plain(info), separators=(",", ":")).encode()


def decode_info(text: str) -> dict[str, Any]:
    info: dict[str, Any] = _decode(text)
    return info


def _stand_in(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_ARRAY: value.tolist(), "dtype": value.dtype.name, "shape": value.shape}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)


def _plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) in within or len(within) > 100:
        return "..."
    within += (id(value),)
    if isinstance(value, dict):
        return {str(key): _plain(part, within) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, within) for part in value]
    return _plain(msgspec.to_builtins(value, enc_hook=_stand_in), within)


def _revive(fields: dict[str, Any]) -> Any:
    if _ARRAY in fields and fields.keys() == {_ARRAY, "dtype", "shape"}:
        return np.array(fields[_ARRAY], fields["dtype"]).reshape(fields["shape"])
    return fields


_encode = msgspec.json.Encoder(enc_hook=_stand_in).encode
_decode = json.JSONDecoder(object_hook=_revive).decode
