"""The `longrein` command. Each subcommand imports what it needs, so that help is quick."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

import longrein
from longrein.errors import LongreinError, SettingsError

app = App(name="longrein", help=longrein.__doc__, version=longrein.__version__)
app.default_parameter = Parameter(negative=())

Overrides = Annotated[
    list[str] | None,
    Parameter(name="--set", help="Override a setting, as in algorithm.lr=1e-3. May be repeated."),
]
Out = Annotated[Path | None, Parameter(help="The run's folder. A new one under runs/ if unset.")]
TrialIndex = Annotated[int | None, Parameter(help="Which trial of a population. Unset, the best.")]
CheckpointName = Annotated[str, Parameter(help="latest or best.")]
Sample = Annotated[bool, Parameter(help="Sample actions instead of taking the likeliest.")]
Quiet = Annotated[bool, Parameter(help="Print only warnings and errors.")]


@app.command
def demo(*, out: Out = None, overrides: Overrides = None) -> None:
    """Train a small warehouse of robots, simulated in another process, and watch it learn."""
    from longrein.training.run_folder import default_path

    settings = Path(__file__).with_name("demo") / "demo.toml"
    longrein.train(settings, out or default_path("demo"), overrides=_parsed(overrides))


@app.command
def train(
    source: str | None = None,
    /,
    *,
    out: Out = None,
    overrides: Overrides = None,
    quiet: Quiet = False,
) -> None:
    """Train until a stop rule or Ctrl-C.

    Parameters
    ----------
    source
        A TOML settings file or an environment's id. With neither, wait for a simulator that
        declares its own spaces.
    """
    longrein.train(_settings(source), out, overrides=_parsed(overrides), quiet=quiet)


@app.command
def check(
    source: str | None = None,
    /,
    *,
    episodes: Annotated[int, Parameter(help="Play at least this many.")] = 5,
    seconds: Annotated[float, Parameter(help="Play for at most this long.")] = 30,
    overrides: Overrides = None,
) -> None:
    """Try a simulator or an environment with random actions, and report its mistakes.

    Parameters
    ----------
    source
        As for train: a settings file, an environment's id, or nothing.
    """
    changes = _parsed(overrides)
    found = longrein.check(_settings(source), episodes=episodes, seconds=seconds, overrides=changes)
    print(found)
    sys.exit(1 if found.faults else 0)


@app.command
def resume(run: Path, /, *, overrides: Overrides = None, quiet: Quiet = False) -> None:
    """Go on with a run from its latest checkpoint. Raise a stop rule that it has met with --set."""
    longrein.resume(run, overrides=_parsed(overrides), quiet=quiet)


@app.command
def replay(
    run: Path, /, *, out: Out = None, overrides: Overrides = None, quiet: Quiet = False
) -> None:
    """Train afresh, as a single run, under the schedule of a population's best trial."""
    if not (run / "replay.toml").is_file():
        raise SettingsError(f"{run} has no replay.toml, which a population leaves when it stops")
    longrein.train(run / "replay.toml", out, overrides=_parsed(overrides), quiet=quiet)


@app.command
def evaluate(
    run: Path,
    /,
    *,
    episodes: Annotated[int | None, Parameter(help="How many of each case.")] = None,
    cases: Annotated[str | None, Parameter(help="A TOML list, such as [0, 1, 2].")] = None,
    workers: Annotated[int | None, Parameter(help="Processes to play in.")] = None,
    seed: Annotated[int | None, Parameter(help="Fixes the episodes' seeds.")] = None,
    sample: Sample = False,
    trial: TrialIndex = None,
    checkpoint: CheckpointName = "latest",
    port: Annotated[int | None, Parameter(help="Where simulators connect.")] = None,
    out: Annotated[Path | None, Parameter(help="Unset, under the trial's evaluation/.")] = None,
    overrides: Overrides = None,
) -> None:
    """Evaluate a run's frozen policies. What is left out comes from its evaluation settings."""
    from longrein.running.evaluating import evaluate_and_print

    greedy = "false" if sample else None
    given = {"episodes": episodes, "cases": cases, "seed": seed, "greedy": greedy}
    texts = [f"evaluation.{key}={value}" for key, value in given.items() if value is not None]
    texts += [] if port is None else [f"server.port={port}"]
    changes = _parsed([*(overrides or ()), *texts])
    evaluate_and_print(run, out, changes, workers=workers, trial=trial, checkpoint=checkpoint)


@app.command
def export(
    run: Path,
    /,
    *,
    out: Path,
    policy: Annotated[str | None, Parameter(help="Which policy, if there are several.")] = None,
    trial: TrialIndex = None,
    checkpoint: CheckpointName = "latest",
) -> None:
    """Write a policy as one ONNX file that takes raw observations and gives final actions."""
    print(f"Wrote {longrein.export(run, out, policy, trial, checkpoint)}")


@app.command
def serve(
    run: Path,
    /,
    *,
    port: Annotated[int | None, Parameter(help="Unset, the run's. 0 picks a free one.")] = None,
    trial: TrialIndex = None,
    checkpoint: CheckpointName = "latest",
    sample: Sample = False,
    overrides: Overrides = None,
) -> None:
    """Serve a run's frozen policies to the same simulators that trained them."""
    from longrein.running import serving

    changes = _parsed(overrides) | ({} if port is None else {"server.port": port})
    serving.serve(run, trial=trial, checkpoint=checkpoint, greedy=not sample, overrides=changes)


@app.command
def report(run: Path, /) -> None:
    """Write the run's web page as one self-contained file, RUN/report.html."""
    from longrein.web.report import write_report

    print(f"Wrote {write_report(run)}")


@app.command
def import_rllib(path: Path, /, *, out: Path) -> None:
    """Turn RLlib's JSON step logs, a file or a folder of them, into a recording."""
    from longrein.rllib import importing

    episodes, steps = importing.import_rllib(path, out)
    print(f"Wrote {episodes:,} episodes, with {steps:,} steps, to {out}")


def _settings(source: str | None) -> Any:
    if source is None or source.lower().endswith(".toml") or Path(source).is_file():
        return source
    return {"env": {"id": source}}


def _parsed(overrides: list[str] | None) -> dict[str, Any]:
    from longrein.training.config_reading import parse_override

    return dict(map(parse_override, overrides or ()))


def main() -> None:
    # As `python -m` would, so that "module:Name" finds a module in the current folder.
    sys.path.append(str(Path.cwd()))
    try:
        app()
    except LongreinError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingsError) else 1)
