"""The `evaluator` that an evaluation function is given."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from longrein.acting.actor import Actor
from longrein.acting.roster import Layout, Role
from longrein.algorithms.interface import Arrays
from longrein.errors import SettingsError
from longrein.loading import load_object
from longrein.sources.making import owns_its_loop
from longrein.sources.settings import EnvSettings
from longrein.spaces.codec import shown
from longrein.training.callbacks import Hooks
from longrein.training.config import Config
from longrein.training.evaluation import tables
from longrein.training.evaluation.plan import Snapshot, Venue, tickets_for
from longrein.training.evaluation.report import Report
from longrein.training.evaluation.settings import EvaluationSettings, OtherEnvSettings
from longrein.training.frozen import Policy
from longrein.training.run_folder import PathLike
from longrein.training.views import TrialView

_ARGUMENTS = {
    "setup": ("env", "case"),
    "reset": ("env", "case", "seed"),
    "collect": ("env",),
    "function": ("trial", "evaluator"),
}


class Evaluator:
    """Evaluates a trial's policies as they were when it was made."""

    def __init__(
        self,
        trial: TrialView,
        layout: Layout,
        actors: Mapping[str, Actor],
        hooks: Hooks,
        venue: Venue,
        name: str,
    ) -> None:
        config = trial.config
        networks = {name: (a.graph, a.weights, a.version) for name, a in actors.items() if a.graph}
        self.trial = dataclasses.replace(trial, snapshot=partial(_policies, layout, networks))
        self.reports: list[Report] = []
        """Those that it has made so far."""
        self.out: PathLike | None = None
        """Where the next report goes, if `run` is not told."""
        self._hooks, self._venue, self._name = hooks, venue, name
        self._settings = config.evaluation or EvaluationSettings()
        self._snapshot = Snapshot(
            trial.index,
            layout,
            networks,
            {n: load_object(config.policy(n).script) for n in actors if n not in networks},
            config.limits,
            config.metrics,
            config.parameters,
            (hooks, self.trial) if hooks.watch_episodes else None,
        )

    def run(
        self,
        cases: Iterable[Any] | None = None,
        episodes: int | None = None,
        *,
        setup: Callable[[Any, Any], Any] | None = None,
        collect: Callable[[Any], Any] | None = None,
        reset: Callable[[Any, Any, int], Any] | None = None,
        greedy: bool | None = None,
        seed: int | None = None,
        max_steps: int | None = None,
        step_timeout_seconds: float | None = None,
        out: PathLike | None = None,
    ) -> Report:
        """Play `episodes` of each case. What is left out comes from `[evaluation]`.

        The files go to `out`, or else to a new folder under the trial's evaluation/.
        """
        if isinstance(cases, str | bytes | Mapping) or not isinstance(cases, Iterable | None):
            raise SettingsError(f"evaluation.cases: expected a list of cases, got {shown(cases)}")
        settings = self._with(
            cases=None if cases is None else list(cases),
            episodes=episodes,
            setup=setup,
            collect=collect,
            reset=reset,
            greedy=greedy,
            seed=seed,
            max_steps=max_steps,
            step_timeout_seconds=step_timeout_seconds,
        )
        out, self.out = out or self.out, None
        if out is not None:
            tables.require_unused(Path(out))
        every_case = settings.cases or [None]
        seed = self.trial.config.seed if settings.seed is None else settings.seed
        tickets = tickets_for(every_case, settings.episodes, seed)
        outcomes = self._venue.play(self._snapshot, settings, tickets)
        own = self.trial.dir / "evaluation" / self._name
        folder = tables.new_folder(own) if out is None else Path(out)
        report = Report(len(every_case), tickets, outcomes, folder)
        about = {"trial": self.trial.index, "iteration": self.trial.iteration}
        about |= {"greedy": settings.greedy, "seed": seed}
        tables.write_report(report, about, self._snapshot.layout.multi_agent)
        self.reports.append(report)
        return report

    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        """`function(env)` from every evaluation environment. What it changes in them lasts."""
        settings = msgspec.structs.replace(self._settings, **dict.fromkeys(_ARGUMENTS))
        return self._venue.foreach_env(self._snapshot, settings, function)

    def prepare(self) -> None:
        """Start the workers and load the code, so that a mistake shows before training does."""
        _load("function", self._settings.function)
        self._venue.prepare(self._snapshot, self._with())

    def result(self) -> dict[str, Any]:
        """The evaluation that the settings describe, between its two hooks."""
        self._hooks.call("on_evaluation_start", trial=self.trial)
        function = _load("function", self._settings.function)
        found = function(self.trial, self) if function else self.run()
        found = found.summary() if isinstance(found, Report) else {} if found is None else found
        if not isinstance(found, Mapping):
            raise SettingsError(f"evaluation.function should return a dict, not {shown(found)}")
        result = dict(found)
        self._hooks.call("on_evaluation_end", result=result, trial=self.trial)
        return result

    def _with(self, **given: Any) -> EvaluationSettings:
        """Checked, with its functions loaded, and without what a worker has no use for."""
        table = msgspec.structs.asdict(self._settings) | {"function": None, "env": None}
        for name, value in given.items():
            if value is not None:
                table[name] = value.item() if isinstance(value, np.generic) else value
        table |= {name: _load(name, table[name]) for name in _ARGUMENTS}
        try:
            return msgspec.convert(table, EvaluationSettings)
        except msgspec.ValidationError as error:
            cause, _, path = str(error).partition(" - at `$")
            raise SettingsError(f"evaluation{path.rstrip('`')}: {cause.lower()}") from None


def env_for(config: Config) -> EnvSettings | None:
    """The environment to evaluate in. None for a run that has only simulators."""
    other = (config.evaluation and config.evaluation.env) or OtherEnvSettings()
    env = config.env
    if other.id is not None:
        return EnvSettings(id=other.id, kwargs=other.kwargs, count=other.count)
    if env is None:
        if other.kwargs or other.count:
            raise SettingsError("evaluation.env needs an id, since this run has no [env]")
        return None
    return EnvSettings(id=env.id, kwargs=env.kwargs | other.kwargs, count=other.count or env.count)


def plays_on_simulators(config: Config) -> bool:
    env = env_for(config)
    return env is None or owns_its_loop(env.id)


def _load(name: str, reference: Any) -> Any:
    if reference is None:
        return None
    try:
        function, arguments = load_object(reference), _ARGUMENTS[name]
    except SettingsError as error:
        raise SettingsError(f"evaluation.{name}: {error}") from None
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        expected = f"a function of ({', '.join(arguments)})"
        raise SettingsError(f"evaluation.{name}: expected {expected}") from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    return function


def _policies(layout: Layout, networks: dict[str, tuple[bytes, Arrays, int]]) -> dict[str, Policy]:
    return {name: Policy(Role(name, layout.policies[name]), *networks[name]) for name in networks}
