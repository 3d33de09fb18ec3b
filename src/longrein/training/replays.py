"""Fill a trial's replay buffers from a recording or from the disk, and keep them on the disk.

A buffer is too large to copy into every checkpoint. It lies beside them in pages, and a save
writes only the pages that have changed.
"""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from longrein import files
from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.interface import Arrays
from longrein.algorithms.replay_settings import ReplaySettings
from longrein.errors import SettingsError, StorageError
from longrein.loading import copy_of
from longrein.training import checkpoints
from longrein.training.frozen import pick_policy
from longrein.training.layouts import require_same_spaces
from longrein.training.learners import Learners

if TYPE_CHECKING:
    from longrein.algorithms.off_policy import OffPolicy
    from longrein.algorithms.replay_buffer import ReplayBuffer

FORMAT = 1


class Replays:
    def __init__(self, trial_folder: Path, learners: Learners) -> None:
        self._buffers: dict[Path, ReplayBuffer] = {}
        for number, (name, actor) in enumerate(learners.actors.items()):
            settings = learners.settings.get(name)
            if isinstance(settings, ReplaySettings):
                algorithm = cast("OffPolicy[Any]", learners.algorithms[name])
                folder = checkpoints.path_in(trial_folder).with_name(f"replay_{number}")
                self._buffers[folder] = algorithm.buffer
                _load(folder, algorithm.buffer)
                if settings.prefill and not algorithm.buffer:
                    _prefill(algorithm, actor.role, settings.prefill)

    def save(self) -> None:
        """In an order that leaves a sound buffer, wherever it is interrupted."""
        for folder, buffer in self._buffers.items():
            with files.storing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                for path in _pages(folder):
                    if path.name < _page_name(buffer.oldest_page):
                        path.unlink()
            for number, page in buffer.changed_pages():
                with files.replacing(folder / _page_name(number)) as file:
                    np.savez(file, allow_pickle=False, format=FORMAT, **page)
                    file.flush()
                    os.fsync(file.fileno())
            files.sync(folder)


def _page_name(number: int) -> str:
    return f"page-{number:012d}.npz"


def _pages(folder: Path) -> list[Path]:
    return sorted(folder.glob("page-*.npz"))


def _load(folder: Path, buffer: ReplayBuffer) -> None:
    def pages() -> Iterator[Arrays]:
        for path in _pages(folder):
            with path.open("rb") as file:
                page = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            if page["format"] != FORMAT:
                raise ValueError(f"expected format {FORMAT}, got {page['format']}")
            yield page

    try:
        buffer.load(pages())
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise StorageError(
            f"the replay buffer in {folder} is damaged or unreadable ({error}); "
            "remove that folder to go on with an empty one"
        ) from None


def _prefill(algorithm: OffPolicy[Any], role: Role, path: str) -> None:
    from longrein.reporting.reading import read_steps

    try:
        layout, episodes = read_steps(copy_of(path, "recording:"), infos=False)
        policy = pick_policy(layout.policies, role.name if role.name in layout.policies else None)
        require_same_spaces(role.spaces, layout.policies[policy], "recording")
    except (SettingsError, StorageError) as error:
        raise SettingsError(f"algorithm.prefill of policy {role.name!r}: {error}") from None
    theirs, ours = Role(policy, layout.policies[policy]).observations.dtype, role.observations.dtype
    for episode in episodes:
        steps = [s for s in episode if s.policy == policy and (s.next_obs or s.terminated)]
        if theirs != ours:
            _convert(steps, theirs, ours)
        if steps:
            algorithm.prefill(steps)
            algorithm.buffer.end_lives()
    if not algorithm.buffer:
        raise SettingsError(f"algorithm.prefill: {path} has no steps of policy {policy!r}")


def _convert(steps: list[Step], theirs: np.dtype[Any], ours: np.dtype[Any]) -> None:
    """The same observations, in a box of another type."""

    def converted(row: bytes) -> bytes:
        return np.frombuffer(row, theirs).astype(ours.base).tobytes()

    for step in steps:
        step.obs, step.next_obs = converted(step.obs), step.next_obs and converted(step.next_obs)
