"""Messages as JSON or MessagePack bytes."""

from __future__ import annotations

import math
from typing import Any, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from longrein.errors import CallRefused
from longrein.protocol.messages import Array, ClientMessage, Failure, ServerMessage


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not a number, text, array, list or dict")


to_msgpack = msgspec.msgpack.Encoder(enc_hook=_plain).encode
to_json = msgspec.json.Encoder(enc_hook=_plain).encode
read_server_message = msgspec.msgpack.Decoder(ServerMessage).decode
_FROM_MSGPACK = msgspec.msgpack.Decoder(ClientMessage).decode
_FROM_JSON = msgspec.json.Decoder(ClientMessage).decode


def read_client_message(data: bytes | str, binary: bool) -> ClientMessage | Failure:
    """The message, or the failure to send back."""
    try:
        message: ClientMessage = _FROM_MSGPACK(cast(bytes, data)) if binary else _FROM_JSON(data)
    except RecursionError:
        return Failure("malformed", "the message is nested too deeply (limits.nesting)")
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        return Failure("malformed", f"the message is malformed: {str(error)[:300]}")
    return message


def pack_array(array: NDArray[Any]) -> Array:
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return Array(cast(Any, array.dtype.name), list(array.shape), data)


def unpack_array(array: Array) -> NDArray[Any]:
    dtype = np.dtype(array.dtype).newbyteorder("<")
    expected = math.prod(array.shape) * dtype.itemsize
    if expected != len(array.data) or max(array.shape, default=0) > max(expected, 2**16):
        what = f"{array.dtype} of shape {array.shape}"
        raise CallRefused(f"array: expected {expected} bytes for {what}, got {len(array.data)}")
    return np.frombuffer(array.data, dtype).reshape(array.shape)
