"""Spare start-up the garbage collector's passes over modules that are there to stay."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Importing JAX makes so many objects that the collector would take a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()  # There and back moves them to the oldest generation, unexamined.
            gc.unfreeze()
        if was_enabled:
            gc.enable()
