"""Refuse, before anything starts, settings that are each fine but cannot work together."""

from __future__ import annotations

from collections.abc import Iterable

from longrein.errors import SettingsError
from longrein.sources.making import owns_its_loop
from longrein.training.algorithm_checks import check_algorithms
from longrein.training.config import Config
from longrein.training.config_reading import algorithm_for, model_for, with_values

_SHARED_TABLES = ("server", "simulator", "evaluation", "population", "limits", "spaces", "cluster")


def check_config(config: Config) -> None:
    if config.env and config.simulator:
        raise SettingsError("[env] and [simulator] are two sources of experience; keep one")
    if config.spaces and config.policies:
        raise SettingsError("[spaces] is for one agent and [policies] for many; keep one")
    for name, policy in config.policies.items():
        algorithm_for(config, name), model_for(config, name)
        if (policy.observation is None) != (policy.action is None):
            raise SettingsError(f"policies.{name}: give both observation and action, or neither")
        if policy.script and policy.init_from:
            raise SettingsError(f"policies.{name}: a script has no weights for init_from to set")
    for change in config.schedule:
        with_values(config, change.values)
        _require_mutable(config, change.values, "schedule")
    _check_population(config)
    check_algorithms(config)


def _check_population(config: Config) -> None:
    population = config.population
    if population.ranked_by.startswith("evaluation/") and not config.evaluation:
        raise SettingsError(f"population.metric is {population.metric}, so add [evaluation]")
    for key, span in population.search.items():
        if key.partition(".")[0] in _SHARED_TABLES:
            raise SettingsError(f"population.search: all trials share {key}, so it cannot vary")
        for value in span.extremes():
            with_values(config, {key: value})
        if span.choice is None and span.integer is None:
            low, high = span.extremes()
            with_values(config, {key: low + (high - low) / 3.7})  # Refuses whole-number settings.
    if population.scheduler == "pbt":
        _require_mutable(config, population.search, "population.search")
        if config.schedule:
            raise SettingsError("schedule and PBT would both set hyperparameters; keep one")
    if population.metric is None and any(k.startswith("parameters.") for k in population.search):
        raise SettingsError(
            "population.metric must be named when simulator parameters are searched, "
            "since ranking on reward would just inflate the reward weights"
        )
    for key in population.search:
        _require_effect(config, key)


def _require_effect(config: Config, key: str) -> None:
    table, _, name = key.partition(".")
    learning = {n: p for n, p in config.policies.items() if not (p.frozen or p.script)}
    overridable = table in ("algorithm", "model") and learning
    if overridable and all(name in getattr(policy, table) for policy in learning.values()):
        own = f"policies.{next(iter(learning))}.{key}"
        raise SettingsError(f"population.search: every policy overrides {key}; search {own}")
    env = None if config.callbacks else config.env
    if table == "parameters" and env and not owns_its_loop(env.id):
        raise SettingsError(
            f"population.search: {key} would not reach the environment; hand it over in a "
            "callback's on_episode_start, from trial.config.parameters to episode.env"
        )


def _require_mutable(config: Config, keys: Iterable[str], where: str) -> None:
    for key in keys:
        match key.split("."):
            case ["parameters", _, *_]:
                continue
            case ["algorithm", name]:
                mutable = config.algorithm.mutable
            case ["policies", policy, "algorithm", name] if policy in config.policies:
                mutable = algorithm_for(config, policy).mutable
            case _:
                name, mutable = "", config.algorithm.mutable
        if name not in mutable:
            allowed = ", ".join([*(f"algorithm.{key}" for key in sorted(mutable)), "parameters.*"])
            raise SettingsError(f"{where}: {key} cannot change during a run; these can: {allowed}")
