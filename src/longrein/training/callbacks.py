"""Users' hooks into a run."""

from __future__ import annotations

import difflib
import inspect
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longrein.errors import SettingsError
from longrein.loading import load_object

if TYPE_CHECKING:
    from longrein.training.views import Episode, TrialView


class Callbacks:
    """Subclass this and override what you need. Give the class, and each trial makes its own.

    Hooks are called with keywords, one at a time, and may leave out the arguments that they don't
    use. One that raises stops the run, with its traceback and a checkpoint.
    """

    def on_run_start(self, trial: TrialView) -> None:
        """The trial is about to start, or to resume."""

    def on_episode_start(self, episode: Episode, trial: TrialView) -> None:
        """An episode has opened."""

    def on_episode_step(self, episode: Episode, trial: TrialView) -> None:
        """Once for each request for actions, when its rewards and successors are known."""

    def on_episode_end(self, episode: Episode, trial: TrialView) -> None:
        """An episode has completed, and is about to be logged."""

    def on_train_result(self, result: dict[str, Any], trial: TrialView) -> None:
        """An iteration's result is about to be logged, with any keys that are added here."""

    def on_evaluation_start(self, trial: TrialView) -> None:
        """An evaluation is about to run."""

    def on_evaluation_end(self, result: dict[str, Any], trial: TrialView) -> None:
        """An evaluation's result is about to be logged, with any keys that are added here."""

    def on_checkpoint(self, path: Path, trial: TrialView) -> None:
        """The latest checkpoint has been written."""

    def on_run_end(self, trial: TrialView) -> None:
        """The trial has stopped, and its last row and checkpoint are written."""


_HOOKS = {
    name: list(inspect.signature(hook).parameters)[1:]
    for name, hook in vars(Callbacks).items()
    if name.startswith("on_")
}
_RLLIB_ONLY = {
    *("on_algorithm_init", "on_checkpoint_loaded", "on_create_policy", "on_environment_created"),
    *("on_episode_created", "on_learn_on_batch", "on_postprocess_trajectory", "on_sample_end"),
    *("on_sub_environment_created", "on_workers_recreated"),
}


class Hooks:
    """Calls the hooks that were overridden, so the others cost nothing."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._calls: dict[str, list[Callable[..., Any]]] = {}
        self._lock = threading.RLock()
        for given in callbacks:
            loaded = load_object(given)
            instance = loaded() if isinstance(loaded, type) else loaded
            hooks = [name for name in dir(instance) if name.startswith("on_")]
            if not hooks:
                raise SettingsError(f"callbacks: {given!r} should subclass longrein.Callbacks")
            for name in hooks:
                self._add(instance, name)

    def __getstate__(self) -> dict[str, Any]:
        """An evaluation worker's copy has the episode hooks alone."""
        return {name: self._calls[name] for name in self._calls if name.startswith("on_episode_")}

    def __setstate__(self, calls: dict[str, Any]) -> None:
        self._calls, self._lock = calls, threading.RLock()

    @property
    def watch_episodes(self) -> bool:
        return any(hook.startswith("on_episode_") for hook in self._calls)

    def call(self, hook: str, **arguments: Any) -> None:
        with self._lock:
            for function in self._calls.get(hook, ()):
                function(**arguments)

    def _add(self, instance: Any, name: str) -> None:
        hook, label = getattr(instance, name), f"{type(instance).__name__}.{name}"
        if name in _RLLIB_ONLY:
            raise SettingsError(f"callbacks: {label} is RLlib's; the hooks are {', '.join(_HOOKS)}")
        if name not in _HOOKS:
            if callable(hook) and (near := difflib.get_close_matches(name, _HOOKS, 1, 0.8)):
                raise SettingsError(f"callbacks: {label} is no hook; did you mean {near[0]}?")
        elif getattr(hook, "__func__", None) is not getattr(Callbacks, name):
            self._calls.setdefault(name, []).append(taking(hook, _HOOKS[name], label))


def taking(function: Callable[..., Any], offered: list[str], label: str) -> Callable[..., Any]:
    """The function, made to ignore those of the offered keywords that it doesn't take."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if missing := [p.name for p in named if p.default is p.empty and p.name not in offered]:
        given = ", ".join(offered)
        raise SettingsError(f"{label} needs {missing[0]!r}, but it is given only {given}")
    taken = [p.name for p in named if p.name in offered]
    if len(taken) == len(offered) or any(p.kind is p.VAR_KEYWORD for p in parameters):
        return function
    return lambda **arguments: function(**{name: arguments[name] for name in taken})
