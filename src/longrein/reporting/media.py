"""Images, short videos and other arrays as files."""

from __future__ import annotations

import io
import re
import zlib
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longrein.files import replacing, storing
from longrein.ledger.records import Medium

_MAX_NAME_BYTES = 60
_MAX_SIDE = 2**16 - 1  # The most that a GIF can hold.
_FRAME_MILLISECONDS = 50


class Picture(NamedTuple):
    """A PNG image or an animated GIF."""

    data: bytes
    suffix: str
    height: int
    width: int


class Saved(NamedTuple):
    paths: list[Path]
    """The picture comes first, if there is one."""
    picture: Picture | None


def write_medium(directory: Path, medium: Medium) -> Saved:
    """Write a picture if the array is one, and a .npy file unless the picture holds it exactly.

    The files are named NAME[-AGENT]-tT, and never replace earlier ones.
    """
    array = np.asarray(medium.array)
    picture = _picture(array)
    contents = {picture.suffix: picture.data} if picture else {}
    if not (picture and picture.suffix == ".png" and array.dtype == np.uint8):
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        contents[".npy"] = buffer.getvalue()
    names = [medium.name] if medium.agent is None else [medium.name, medium.agent]
    stem = "-".join([*map(file_name, names), f"t{medium.t}"])
    with storing(directory):
        directory.mkdir(parents=True, exist_ok=True)
        for copy in count(1):
            unique = stem if copy == 1 else f"{stem}-{copy}"
            if not any((directory / (unique + end)).exists() for end in (".png", ".npy")):
                break
    paths = [directory / (unique + suffix) for suffix in contents]
    for path, data in zip(paths, contents.values()):
        with replacing(path) as file:
            file.write(data)
    return Saved(paths, picture)


def file_name(text: str) -> str:
    """Any text as part of a file's name. Where it has to change, a checksum keeps it distinct."""
    safe = re.sub(r"[^\w-]|^-", "_", text).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    if text and safe == text:
        return text
    return f"{safe}~{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def _picture(array: NDArray[Any]) -> Picture | None:
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim not in (3, 4) or array.shape[-1] not in (1, 3, 4):
        return None
    if not array.size or max(array.shape) > _MAX_SIDE:
        return None
    from PIL import Image

    height, width, channels = array.shape[-3:]
    pixels = _pixels(array).reshape(-1, height, width, channels)
    first, *rest = (Image.fromarray(one[..., 0] if channels == 1 else one) for one in pixels)
    buffer = io.BytesIO()
    if array.ndim == 3:
        first.save(buffer, "PNG", compress_level=3)
    else:
        timing = {"duration": _FRAME_MILLISECONDS, "loop": 0}
        first.save(buffer, "GIF", save_all=True, append_images=rest, **timing)
    return Picture(buffer.getvalue(), ".png" if array.ndim == 3 else ".gif", height, width)


def _pixels(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Colours run from 0 to 1 or 255. Anything else is stretched from its least to its most."""
    if array.dtype == np.uint8:
        return array
    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    if (array.shape[-1] > 1 or low == high) and low >= 0 and high <= 255:
        low, high = 0.0, 1.0 if high <= 1 else 255.0
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
    pixels: NDArray[np.uint8] = np.rint(shares * 255).astype(np.uint8)
    return pixels
