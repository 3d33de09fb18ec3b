"""Evaluate a run from its checkpoint."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from longrein.errors import SettingsError
from longrein.loading import load_object
from longrein.reporting.wording import figure, printable
from longrein.running.signals import on_stop_signals
from longrein.training.callbacks import Hooks
from longrein.training.config_reading import parse_override
from longrein.training.evaluation.evaluator import Evaluator, env_for, plays_on_simulators
from longrein.training.evaluation.plan import Venue
from longrein.training.evaluation.pool import EnvVenue, Pool
from longrein.training.evaluation.report import Report
from longrein.training.evaluation.settings import EvaluationSettings
from longrein.training.frozen import load_trial
from longrein.training.results import flatten
from longrein.training.run_folder import PathLike, trial_path
from longrein.training.views import TrialView
from longrein.workers import Processes

_MOST_LINES = 60


@contextmanager
def load_evaluator(
    run: PathLike,
    *,
    workers: int | None = None,
    trial: int | None = None,
    checkpoint: str = "latest",
    env: Any = None,
    callbacks: Any = None,
    overrides: Mapping[str, Any] | None = None,
    _once: bool = False,
    _stopping: Callable[[], bool] = lambda: False,
) -> Iterator[Evaluator]:
    """An evaluator for a run's best trial, whose workers or server last for the `with` block.

    `env` (an id or a factory) and `callbacks` replace the run's own.
    """
    given = {"evaluation.workers": workers, "evaluation.env.id": env, "callbacks": callbacks}
    changes = {**(overrides or {}), **{k: v for k, v in given.items() if v is not None}}
    saved = load_trial(run, trial, checkpoint, changes)
    config, folder = saved.config, trial_path(saved.run, saved.index)
    settings = config.evaluation or EvaluationSettings()
    asked_for = "callbacks" in changes
    hooks = Hooks(config.callbacks if asked_for else _findable(config.callbacks))
    try:
        on_simulators = plays_on_simulators(config)
    except SettingsError as error:
        raise SettingsError(f"{error}; from Python, pass the environment as env=") from None
    with ExitStack() as closing:
        venue: Venue
        if on_simulators:
            from longrein.running.listening import Listening

            venue = Listening(saved, _once and not settings.function, _stopping, _warn)
            closing.callback(venue.close)
        else:
            where = env_for(config)
            assert where
            pool = Pool(settings.workers, Processes(), _stopping, _warn)
            closing.callback(pool.close)
            venue = EnvVenue(pool, where)
        view = TrialView(saved.index, folder, config, dict, saved.checkpoint.iteration)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-of-iteration_{view.iteration:06}"
        yield Evaluator(view, saved.roster.layout, saved.actors, hooks, venue, name)


def evaluate(
    run: PathLike,
    cases: Iterable[Any] | None = None,
    episodes: int | None = None,
    *,
    workers: int | None = None,
    trial: int | None = None,
    checkpoint: str = "latest",
    env: Any = None,
    callbacks: Any = None,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Evaluate a run once. It takes the arguments of `load_evaluator` and of `Evaluator.run`."""
    with load_evaluator(
        run,
        workers=workers,
        trial=trial,
        checkpoint=checkpoint,
        env=env,
        callbacks=callbacks,
        overrides={**(overrides or {}), "evaluation.function": None},
        _once=True,
    ) as evaluator:
        return evaluator.run(cases, episodes, **options)


def evaluate_and_print(
    run: PathLike, out: PathLike | None, overrides: dict[str, Any], **options: Any
) -> None:
    """The command. It calls the run's own function, unless it is told which episodes to play."""
    if isinstance(listed := overrides.get("evaluation.cases"), str) and listed[:1] not in "[{":
        overrides["evaluation.cases"] = [parse_override(f"_={c}")[1] for c in listed.split(",")]
    if overrides.keys() & {"evaluation.episodes", "evaluation.cases"}:
        overrides = {"evaluation.function": None} | overrides
    stops: list[None] = []
    with (
        on_stop_signals(lambda: stops.append(None)),
        load_evaluator(
            run, overrides=overrides, _once=True, _stopping=lambda: bool(stops), **options
        ) as evaluator,
    ):
        evaluator.out = out
        result = flatten(evaluator.result())[0]
    settings = evaluator.trial.config.evaluation or EvaluationSettings()
    if settings.function:
        shown = {key: value for key, value in result.items() if not isinstance(value, list)}
        _print_table([[key, value] for key, value in shown.items()])
    for report in evaluator.reports:
        if not settings.function:
            _print_report(report)
        print(f"{len(report.episodes):,} episodes are in {report.dir}")


def _print_report(report: Report) -> None:
    rows: list[list[Any]] = [["case", "statistic", "count", "mean", "std", "95% interval"]]
    for case, statistics in [("all", report.overall), *report.by_case.items()]:
        for name, f in statistics.items():
            interval = f["count"] > 1 and f"{figure(f['ci95_low'])} to {figure(f['ci95_high'])}"
            rows.append([case, name, f["count"], f["mean"], f["std"], interval or None])
    _print_table(rows if report.by_case else [row[1:] for row in rows])


def _print_table(rows: list[list[Any]]) -> None:
    cells = [[figure(value) for value in row] for row in rows[:_MOST_LINES]]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    if len(rows) > _MOST_LINES:
        print(f"and {len(rows) - _MOST_LINES:,} more")


def _warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _findable(callbacks: list[Any]) -> Iterator[Any]:
    """Those given to `train` as objects may be beyond making again. No reward depends on them."""
    for reference in callbacks:
        try:
            loaded = load_object(reference)
            yield loaded() if isinstance(loaded, type) else loaded
        except (SettingsError, TypeError) as error:
            _warn(f"Evaluating without {reference} ({error}); from Python, pass it as callbacks=")
