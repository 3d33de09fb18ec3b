"""When a trial saves, and which checkpoint is its best."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from longrein.training import checkpoints
from longrein.training.checkpoints import Checkpoint
from longrein.training.config import CheckpointSettings

_LEAST_SECONDS = 1.0


class Saver:
    def __init__(
        self,
        folder: Path,
        settings: CheckpointSettings,
        capture: Callable[[], Checkpoint],
        best_score: float | None,
    ) -> None:
        self._folder, self._settings, self._capture = folder, settings, capture
        self._best_score = best_score
        self._unsaved_best: Checkpoint | None = None
        self._began = self._saved_at = time.monotonic()

    def consider(self, row: dict[str, Any], score: float | None) -> bool:
        """Keep the state if `score` is the best yet. Returns whether it is time to save."""
        if score is not None and (self._best_score is None or score >= self._best_score):
            self._best_score, self._unsaved_best = score, self._capture()
        every, now = self._settings.every, time.monotonic()
        interval = min(
            self._settings.every_seconds, max(_LEAST_SECONDS, self._saved_at - self._began)
        )
        return now - self._saved_at >= interval or bool(
            every and row["training_iteration"] % every == 0
        )

    def save(self, latest: Checkpoint) -> Path:
        best_path = checkpoints.path_in(self._folder, "best")
        if self._unsaved_best or self._best_score is None:
            checkpoints.save(self._unsaved_best or latest, best_path)
        latest.best_score, self._unsaved_best = self._best_score, None
        checkpoints.save(latest, path := checkpoints.path_in(self._folder))
        self._saved_at = time.monotonic()
        return path
