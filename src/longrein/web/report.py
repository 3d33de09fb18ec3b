"""The page as a file that needs nothing else."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from longrein.errors import StorageError
from longrein.files import replacing, storing
from longrein.reporting.tables import trial_folders
from longrein.web.inspector import inspect
from longrein.web.page import page
from longrein.web.results import results

EMBEDDED_EPISODES = 20


def write_report(run: str | os.PathLike[str]) -> Path:
    """Write RUN/report.html, and return its path. The run may still be going on."""
    run = Path(run)
    folders = trial_folders(run)
    if not folders:
        raise StorageError(f"{run} is not a run's folder: it has no trial_0")
    found = results(run, EMBEDDED_EPISODES)
    episodes = {
        f"{trial['index']}/{episode['serial']}": inspect(folders[trial["index"]], episode["serial"])
        for trial in found["trials"]
        for episode in trial["recorded"]
    }
    html = page({"results": found, "episodes": episodes, "live": _last_status(run / "status.json")})
    with replacing(run / "report.html") as file:
        file.write(html)
    return run / "report.html"


def _last_status(path: Path) -> object:
    try:
        with storing(path, "read"):
            return msgspec.json.decode(path.read_bytes()) if path.exists() else None
    except msgspec.DecodeError as error:
        raise StorageError(f"{path} is damaged: {error}") from None
