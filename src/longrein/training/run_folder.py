"""A run's folder: made once, held by one trainer at a time, and found again by its readers."""

from __future__ import annotations

import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

import msgspec

from longrein import files
from longrein.errors import SettingsError, StorageError
from longrein.training import checkpoints

FORMAT = 1
PathLike = str | os.PathLike[str]


class TrialSummary(msgspec.Struct):
    values: dict[str, Any] = {}
    """Its hyperparameters as they stand, by dotted key."""
    schedule: list[dict[str, Any]] = []
    """The values under which its weights were trained, donors' history included."""
    score: float | None = None
    state: str = "running"


class RunSummary(msgspec.Struct):
    """run.json."""

    format: int = FORMAT
    best_trial: int = 0
    comparisons: int = 0
    trials: list[TrialSummary] = []


class RunFolder:
    """Holds the folder's lock until `release`."""

    def __init__(self, path: Path, resume: bool) -> None:
        import filelock

        self.path = path = path.resolve()
        if resume:
            read_summary(path)
        self._existed = path.is_dir()
        with files.storing(path, "make the folder"):
            path.mkdir(parents=True, exist_ok=True)
            self._found = set(path.iterdir())
            if not resume and any(_is_ours(entry.name) for entry in self._found):
                raise SettingsError(
                    f"{path} already holds a run, which is never overwritten: "
                    f"choose another folder, or go on with `longrein resume {path}`"
                )
            self._lock = filelock.FileLock(path / ".lock", thread_local=False)
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                raise SettingsError(f"another trainer is using {path}") from None

    def write_summary(self, summary: RunSummary) -> None:
        write_file(
            self.path / "run.json", msgspec.json.format(msgspec.json.encode(summary)) + b"\n"
        )

    def release(self) -> None:
        self._lock.release()

    def discard(self) -> None:
        """Undo a start that failed, so that the same command works once it is put right."""
        self.release()
        for entry in set(self.path.iterdir()) - self._found:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if not self._existed:
            self.path.rmdir()


def write_file(path: Path, text: str | bytes, private: bool = False) -> None:
    with files.replacing(path) as file:
        if private:
            os.chmod(file.name, 0o600)
        file.write(text.encode() if isinstance(text, str) else text)


def read_file(path: Path) -> str | None:
    return path.read_text().strip() if path.is_file() else None


def default_path(name: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", name).strip("-.") or "run"
    base = Path("runs", f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}")
    paths = (base.with_name(f"{base.name}-{copy}") if copy else base for copy in range(10_000))
    return next(path for path in paths if not path.exists())


def trial_path(run: Path, index: int) -> Path:
    return run / f"trial_{index}"


def read_summary(run: Path) -> RunSummary:
    path = run / "run.json"
    if not path.is_file():
        raise SettingsError(f"{run} is not a run's folder: it has no run.json")
    try:
        with files.storing(path, "read"):
            summary = msgspec.json.decode(path.read_bytes(), type=RunSummary)
    except msgspec.DecodeError as error:
        raise StorageError(f"{path} is damaged: {error}") from None
    if summary.format != FORMAT:
        raise StorageError(f"{run} has format {summary.format}; this version reads {FORMAT}")
    return summary


def find_checkpoint(where: PathLike, trial: int | None = None, name: str = "latest") -> Path:
    """From a run (its best trial unless one is named), a trial's folder, or the file itself."""
    path = Path(where)
    if path.is_file():
        return path
    if not (path / "checkpoints").is_dir():
        summary = read_summary(path)
        if trial is not None and not 0 <= trial < len(summary.trials):
            raise SettingsError(f"{path} has trials 0 to {len(summary.trials) - 1}, not {trial}")
        path = trial_path(path, summary.best_trial if trial is None else trial)
    found = checkpoints.path_in(path, name)
    if not found.is_file():
        others = sorted(file.stem for file in found.parent.glob(f"*{checkpoints.SUFFIX}"))
        raise SettingsError(f"{path} has no checkpoint {name!r}; it has {others or 'none yet'}")
    return found


def _is_ours(name: str) -> bool:
    return name in ("run.json", "config.toml") or bool(re.fullmatch(r"trial_\d+", name))
