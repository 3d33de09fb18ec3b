"""The `[evaluation]` table."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class OtherEnvSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """What is left unset is as in `[env]`."""

    id: Any = None
    """Another environment, named as `env.id` is. It takes none of `env.kwargs`."""
    kwargs: dict[str, Any] = {}
    """Arguments for the environment, over those of `[env]`."""
    count: Annotated[int, msgspec.Meta(ge=1, le=256)] | None = None
    """The most copies that one process steps side by side. Unset, `env.count`, or 8."""


class EvaluationSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Evaluation during training, and the defaults for evaluating the run afterwards."""

    every: Annotated[int, msgspec.Meta(ge=0)] = 5
    """Evaluate every this many iterations, and for the last row. With 0, only for the last."""
    episodes: Annotated[int, msgspec.Meta(ge=1, le=10_000_000)] = 10
    """Episodes of each case."""
    cases: Annotated[list[Any], msgspec.Meta(min_length=1)] | None = None
    """What to test. Each goes to `setup` or `reset`, or to a simulator as `assignment.case`. With
    neither function, a table is passed to the environment's reset as its `options`."""
    greedy: bool = True
    """Take the likeliest action, instead of sampling."""
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None = None
    """Fixes every episode's seed. Unset, the run's."""
    workers: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    """Processes that play the episodes, shared by all trials. With 0, the trial's own does."""
    setup: Any = None
    """`setup(env, case)`, as "file.py:name", runs before each episode's reset."""
    reset: Any = None
    """`reset(env, case, seed)` runs in place of the environment's reset, and returns the same."""
    collect: Any = None
    """`collect(env)` runs after each episode's last step, and returns its statistics."""
    function: Any = None
    """`function(trial, evaluator)` is the whole evaluation. The dict that it returns is logged."""
    env: OtherEnvSettings | None = None
    """Another environment, or other arguments, than training has."""
    max_steps: Count = 100_000
    """An episode that has not ended after this many steps is an error."""
    step_timeout_seconds: Seconds | None = None
    """A step that takes longer is an error. Unset, 120 for an environment, while a connected
    simulator may take as long as it likes."""
    wait_seconds: Seconds = 30
    """How long to wait while no simulator plays anything, before giving the evaluation up."""
