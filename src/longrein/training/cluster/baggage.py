"""The user's code and data: found on the driver, and laid out again on a node that lacks them."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

import longrein
from longrein import files, loading
from longrein.errors import SettingsError, StorageError
from longrein.sources.making import env_factory
from longrein.training.config import Config
from longrein.training.config_reading import CODE_KEYS, as_table
from longrein.training.run_folder import find_checkpoint

_MOST_BYTES = 2**28
_USERS_OWN_KEYS = {"parameters", "kwargs", "cases", "search"}


@dataclass
class Baggage:
    """What every worker gets. Paths are the driver's."""

    version: str
    contents: dict[str, bytes]
    import_paths: list[str]
    cwd: str
    registered: bytes
    """Gymnasium's entries for the run's ids. They may name code, so they are read after it."""

    def unpack(self, folder: Path) -> None:
        if self.version != longrein.__version__:
            versions = f"{longrein.__version__}, and the driver has {self.version}"
            raise SettingsError(f"a node has Longrein {versions}; install the same on all")
        for path, data in self.contents.items():
            copy = loading.COPIES[path] = _under(folder, path)
            with files.storing(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(data)
        (cwd := _under(folder, self.cwd)).mkdir(parents=True, exist_ok=True)
        os.chdir(cwd)
        # Before any older copy that the node has of its own, but after what is installed.
        installed = [path for path in sys.path if _is_installed(Path(path))]
        own = [str(_under(folder, path)) for path in self.import_paths]
        sys.path[:] = dict.fromkeys([*installed, *own, *sys.path])
        for spec in cloudpickle.loads(self.registered):
            import gymnasium

            gymnasium.registry.setdefault(spec.id, spec)


def pack(configs: Sequence[Config], extra: Sequence[str]) -> Baggage:
    """The code that these settings name, the code beside it, and all that is not installed."""
    sources: set[Path] = set()
    specs = {}
    for key, name in {named for config in configs for named in _named(as_table(config), CODE_KEYS)}:
        (env_factory if key == "id" else loading.load_object)(name)
        source = name.rpartition(":")[0]
        if source.endswith(".py"):
            sources |= {Path(source), *_code_in(Path(source).parent)}
        elif key == "id" and (spec := _gymnasium_entry(name)):
            specs[name] = spec
    sources |= _imported_code()
    roots = [Path(path).resolve() for path in sys.path]
    import_paths = [str(r) for r in roots if any(s.is_relative_to(r) for s in sources)]
    for path in map(Path, extra):
        if not path.exists():
            raise SettingsError(f"cluster.files: there is no {path}")
        sources |= {file for file in [path.resolve(), *path.resolve().rglob("*")] if file.is_file()}
    if (size := sum(path.stat().st_size for path in sources)) > _MOST_BYTES:
        raise SettingsError(
            f"cluster.files: with the code they come to {size:,} bytes, past the limit of "
            f"{_MOST_BYTES:,}; put large data on the nodes yourself"
        )
    contents = {}
    for path in sources:
        with files.storing(path, "read"):
            contents[str(path)] = path.read_bytes()
    registered = cloudpickle.dumps(list(specs.values()))
    return Baggage(longrein.__version__, contents, import_paths, os.getcwd(), registered)


def inputs(configs: Sequence[Config]) -> dict[str, list[Path]]:
    """For each checkpoint or recording that the settings name, the files that a trial reads."""
    found = {}
    keys = {"init_from", "prefill", "path"}
    for key, path in {named for config in configs for named in _named(as_table(config), keys)}:
        try:
            if key == "init_from":
                found[f"checkpoint:{path}"] = [find_checkpoint(path)]
            else:
                from longrein.reporting.blocks import recording_files

                found[f"recording:{path}"] = recording_files(Path(path))
        except (SettingsError, StorageError):
            pass  # A resumed trial has no need of it, and any other will say what is missing.
    return found


def _named(value: Any, keys: set[str], key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for inner, item in value.items():
            if inner not in _USERS_OWN_KEYS or key == "policies":
                yield from _named(item, keys, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _named(item, keys, key)
    elif isinstance(value, str) and key in keys:
        yield key, value


def _gymnasium_entry(env_id: str) -> Any:
    module, _, name = env_id.rpartition(":")
    if module and module != "pettingzoo":
        loading.load_object(f"{module}:__name__")  # Importing it registers the environment.
    return getattr(sys.modules.get("gymnasium"), "registry", {}).get(name)


def _code_in(folder: Path) -> set[Path]:
    """What a file here can import, even if it does so only later."""
    packages = [init.parent for init in folder.glob("*/__init__.py")]
    found = [*folder.glob("*.py"), *(file for p in packages for file in p.rglob("*.py"))]
    return {file for file in found if file.is_file()}


def _imported_code() -> set[Path]:
    found: set[Path] = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.partition(".")[0] == "longrein":
            continue
        if file.endswith(".py") and not _is_installed(Path(file)) and os.path.isfile(file):
            path = Path(file).resolve()
            found |= set(path.parent.rglob("*.py")) if path.name == "__init__.py" else {path}
    return found


def _is_installed(path: Path) -> bool:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(map(path.is_relative_to, folders))


def _under(folder: Path, path: str) -> Path:
    return folder.joinpath(*Path(path).parts[1:])
