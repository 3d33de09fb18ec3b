"""Messages as JSON or MessagePack bytes."""

from __future__ import annotations

import math
import re
from codecs import BOM_UTF8
from typing import Any, cast, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from longrein.errors import CallRefused
from longrein.protocol.messages import Array, Call, ClientMessage, Failure, ServerMessage


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not a number, text, array, list or dict")


def _refuse_extension(code: int, data: memoryview) -> Any:
    raise ValueError(f"MessagePack's extension type {code} is not part of the protocol")


to_msgpack = msgspec.msgpack.Encoder(enc_hook=_plain).encode
to_json = msgspec.json.Encoder(enc_hook=_plain).encode
read_server_message = msgspec.msgpack.Decoder(ServerMessage).decode
_FROM_MSGPACK = msgspec.msgpack.Decoder(ClientMessage, ext_hook=_refuse_extension).decode
_FROM_JSON = msgspec.json.Decoder(ClientMessage).decode


def read_client_message(data: bytes | str, binary: bool) -> ClientMessage | Failure:
    """The message, or the failure to send back."""
    try:
        message: ClientMessage = _FROM_MSGPACK(cast(bytes, data)) if binary else _FROM_JSON(data)
    except RecursionError:
        return Failure("malformed", "the message is nested too deeply (limits.nesting)")
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        raw = data.encode() if isinstance(data, str) else data
        if not binary and raw.startswith(BOM_UTF8) and not raw.startswith(BOM_UTF8 * 2):
            return read_client_message(raw[len(BOM_UTF8) :], binary)  # As .NET writes it.
        cause = _cause(str(error)[:300], raw, binary)
        return Failure("malformed", f"the message is malformed: {cause}")
    return message


def _cause(error: str, data: bytes, binary: bool) -> str:
    """The decoder's error, with what a person needs to mend the message."""
    if binary and data.startswith(b"{"):
        return "a binary frame is read as MessagePack; send JSON in a text frame"
    if at := re.fullmatch(r"JSON is malformed: .* \(byte (\d+)\)", error):
        near = data[max(0, int(at[1]) - 30) : int(at[1]) + 10]
        hint = "; JSON has no NaN or infinity" if re.search(rb"(?i)\b(nan|inf)", near) else ""
        return f"{error}, near {near.decode(errors='replace')!r}{hint}"
    if error.startswith("Invalid value") and error.endswith((".call`", ".type`")):
        kinds = get_args(Call if error.endswith(".call`") else ClientMessage)
        return f"{error}; expected one of {[kind.__struct_config__.tag for kind in kinds]}"
    return error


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
