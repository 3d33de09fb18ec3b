"""A trial's TensorBoard events."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from longrein.files import append
from longrein.reporting.frames import frame
from longrein.reporting.journal import as_builtin
from longrein.reporting.media import Picture
from longrein.reporting.reducing import Figures, mean

EVENT_FILES = "events.out.tfevents."
MAX_RUNNING = 16
"""How many open episodes have curves at once."""
_BINS = 30


class Board:
    """Holds events until they are flushed to a new file."""

    def __init__(self, directory: Path, params: Mapping[str, Any]) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        earlier = [path.name.split(".")[3] for path in directory.glob(f"{EVENT_FILES}*.longrein")]
        stamp = max([int(time.time()), *(int(text) + 1 for text in earlier if text.isdigit())])
        self.path = directory / f"{EVENT_FILES}{stamp}.longrein"
        self._frames: list[bytes] = []
        self._slots: dict[int, int] = {}
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))
        self._add(_session_start(directory.name, params))

    def episode(self, figures: Figures, number: int, when: float) -> None:
        """The step is the episode's number, since TensorBoard keeps only one point a step."""
        event = Event(wall_time=when, step=number)
        _add_figures(event, "episode/", figures)
        for key, values in figures.histograms.items():
            _add_histogram(event, f"episode/{key}", values)
        self._add(event)

    def running(self, episodes: list[Figures]) -> None:
        """Each open episode keeps a numbered slot, which passes to another when it ends."""
        serials = {figures.record.serial for figures in episodes}
        self._slots = {serial: slot for serial, slot in self._slots.items() if serial in serials}
        free = sorted(set(range(MAX_RUNNING)) - set(self._slots.values()), reverse=True)
        for figures in episodes:
            record = figures.record
            if record.serial not in self._slots and free:
                self._slots[record.serial] = free.pop()
            if record.serial in self._slots:
                event = Event(wall_time=time.time(), step=record.timesteps)
                _add_figures(event, f"running/{self._slots[record.serial]}/", figures)
                self._add(event)

    def result(self, result: Mapping[str, Any], when: float) -> None:
        event = Event(wall_time=when, step=result.get("timesteps_total", 0))
        for key, value in result.items():
            if isinstance(value, int | float):
                event.summary.value.add(tag=key, simple_value=value)
            elif isinstance(value, list) and all(isinstance(v, int | float) for v in value):
                _add_histogram(event, key, value)
            elif isinstance(value, str):
                text = event.summary.value.add(tag=key)
                text.metadata.plugin_data.plugin_name = "text"
                text.tensor.dtype = DT_STRING
                text.tensor.string_val.append(value.encode())
        self._add(event)

    def picture(self, tag: str, picture: Picture, step: int) -> None:
        event = Event(wall_time=time.time(), step=step)
        image = event.summary.value.add(tag=tag).image
        image.height, image.width = picture.height, picture.width
        image.encoded_image_string = picture.data
        self._add(event)

    def flush(self) -> int | None:
        """The file's size, if there was anything to write."""
        if not self._frames:
            return None
        size = append(self.path, b"".join(self._frames))
        self._frames.clear()
        return size

    def _add(self, event: Any) -> None:
        self._frames.append(frame(event.SerializeToString()))


def _add_figures(event: Any, prefix: str, figures: Figures) -> None:
    add = event.summary.value.add
    add(tag=prefix + "reward", simple_value=figures.record.reward)
    add(tag=prefix + "length", simple_value=figures.record.length)
    for agent, reward in figures.agent_rewards.items():
        add(tag=f"{prefix}agent_reward/{agent}", simple_value=reward)
    for key, value in figures.metrics.items():
        add(tag=prefix + key, simple_value=value)
    for key, values in figures.agent_metrics.items():
        add(tag=prefix + key, simple_value=mean(values))


def _add_histogram(event: Any, tag: str, given: list[float]) -> None:
    values = np.array(given, np.float64)
    values = np.sort(values[np.isfinite(values)])
    if not values.size:
        return
    low, high = values[0], values[-1]
    with np.errstate(all="ignore"):
        shares = np.arange(1, _BINS) / _BINS
        inner = low * (1 - shares) + high * shares if high > low else []
        limits = np.append(np.sort(np.clip(inner, low, high)), high)
        total, squares = values.sum(), values @ values
    counts = np.diff(np.searchsorted(values, limits, "right"), prepend=0)
    histogram = {"min": low, "max": high, "num": values.size, "sum": total, "sum_squares": squares}
    histogram |= {"bucket_limit": limits.tolist(), "bucket": counts.tolist()}
    event.summary.value.add(tag=tag, histo=histogram)


def _session_start(name: str, params: Mapping[str, Any]) -> Any:
    data = HParamsPluginData(version=0)
    start = data.session_start_info
    start.group_name, start.start_time_secs = name, time.time()
    for key, value in flattened(params):
        if isinstance(value, bool):
            start.hparams[key].bool_value = value
        elif isinstance(value, int | float):
            start.hparams[key].number_value = value
        elif isinstance(value, str):
            start.hparams[key].string_value = value
        elif value is not None:
            start.hparams[key].string_value = msgspec.json.encode(value, enc_hook=as_builtin)
    event = Event(wall_time=time.time())
    plugin = event.summary.value.add(tag="_hparams_/session_start_info").metadata.plugin_data
    plugin.plugin_name, plugin.content = "hparams", data.SerializeToString()
    return event


def flattened(params: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in params.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
