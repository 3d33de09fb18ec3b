"""Find the code that a setting names: "file.py:Name" or "module:Name"."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
import zlib
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from longrein.errors import SettingsError

COPIES: dict[str, Path] = {}
"""On a cluster's node, where its copies of the driver's files lie. Empty anywhere else."""

_loading = ContextVar("loading", default=False)


class _ScriptWouldTrain(BaseException):
    pass


def stop_if_loading() -> None:
    """A script with no `__main__` guard, loaded for what it defines, must not train again."""
    if _loading.get():
        raise _ScriptWouldTrain


def load_object(reference: Any) -> Any:
    """The object that the text names. From Python, the object itself may be given instead."""
    if not isinstance(reference, str):
        return reference
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise SettingsError(f"{reference!r} should look like file.py:Name or module:Name")
    module = _load_file(copy_of(source)) if source.endswith(".py") else _import(source)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise SettingsError(f"{source} has nothing named {name!r}") from None


def copy_of(path: str, kind: str = "") -> Path:
    """Where to read what a setting names. One run may give a "checkpoint:" and a "recording:"."""
    return COPIES.get(kind + path, Path(path))


def anchored(reference: Any, folder: Path) -> Any:
    """The same reference, with its file's path made absolute from `folder`."""
    if isinstance(reference, str):
        source, _, name = reference.rpartition(":")
        if source.endswith(".py"):
            return f"{(folder / Path(source).expanduser()).resolve()}:{name}"
    return reference


def reference_to(code: Any) -> str:
    """How a settings file would name a class or function, or an instance's class."""
    named = code if hasattr(code, "__qualname__") else type(code)
    module = inspect.getmodule(named)
    file = getattr(module, "__file__", None)
    in_package = bool(getattr(module, "__package__", None))
    return f"{named.__module__ if in_package or not file else file}:{named.__qualname__}"


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise SettingsError(f"cannot import {name!r}: {error}") from None


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise SettingsError(f"there is no file {path}")
    path = path.resolve()
    main = sys.modules["__main__"]
    if Path(getattr(main, "__file__", None) or "").resolve() == path:
        return main  # Running the user's script again would start its training again.
    return _run_file(path, path.stat().st_mtime_ns)


@functools.cache
def _run_file(path: Path, modified: int) -> ModuleType:
    import cloudpickle

    # A name of its own, so that a user's stats.py or random.py shadows no other module.
    name = f"{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    marker = _loading.set(True)
    try:
        with contextlib.suppress(_ScriptWouldTrain):
            spec.loader.exec_module(module)
    finally:
        _loading.reset(marker)
    cloudpickle.register_pickle_by_value(module)  # Workers cannot import it by that name.
    return module
