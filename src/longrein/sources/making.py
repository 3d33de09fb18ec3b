"""Make the environment that `env.id` names."""

from __future__ import annotations

import difflib
import importlib
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from longrein.errors import SettingsError
from longrein.loading import load_object
from longrein.sources.adapters import Adapter, AecAdapter, GymnasiumAdapter, ParallelAdapter
from longrein.sources.settings import NOT_STORED, EnvSettings

_PETTINGZOO = "pettingzoo:"


def make_env(settings: EnvSettings) -> Any:
    return env_maker(settings)()


def env_maker(settings: EnvSettings) -> Callable[[], Any]:
    _require_whole(settings.kwargs, "env.kwargs")
    return partial(env_factory(settings.id), **settings.kwargs)


def _require_whole(value: Any, where: str) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _require_whole(item, f"{where}.{key}")
    elif isinstance(value, str) and value.startswith(NOT_STORED):
        raise SettingsError(f"{where} was a Python object ({value}); give it again in overrides")


def env_factory(env_id: Any) -> Callable[..., Any]:
    if isinstance(env_id, str):
        if env_id.startswith(_PETTINGZOO):
            return partial(_make_pettingzoo, env_id.removeprefix(_PETTINGZOO))
        # Gymnasium's own "module:Name-v0" also has a colon, but names no Python object.
        if not re.fullmatch(r".+:[\w.]+", env_id):
            return partial(_make_gymnasium, env_id)
    factory: Callable[..., Any] = load_object(env_id)
    if not callable(factory):
        raise SettingsError(f"env.id: {env_id} should be a class or a function that makes one")
    return factory


def owns_its_loop(env_id: object) -> bool:
    factory = env_factory(env_id)
    external = sys.modules.get("longrein.rllib.external")
    return bool(
        external and isinstance(factory, type) and issubclass(factory, external.ExternalEnv)
    )


def adapt(env: Any) -> Adapter:
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        return AecAdapter(env)
    if not all(hasattr(env, name) for name in ("reset", "step", "action_space")):
        kind = type(env).__name__
        raise SettingsError(f"env.id: expected a Gymnasium or PettingZoo environment, got {kind}")
    if hasattr(env, "num_envs") and hasattr(env, "single_action_space"):
        raise SettingsError("env.id: make one environment, not a vector of them; set env.count")
    return ParallelAdapter(env) if callable(env.action_space) else GymnasiumAdapter(env)


def _make_gymnasium(env_id: str, /, **kwargs: Any) -> Any:
    import gymnasium

    try:
        # The ledger checks every value, so Gymnasium's passive checker would only cost time.
        return gymnasium.make(env_id, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        raise SettingsError(f"env.id: cannot make {env_id!r}: {error}") from None


def _make_pettingzoo(env_id: str, /, **kwargs: Any) -> Any:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    if env_id.startswith("mpe/"):
        importlib.import_module("mpe2")  # It registers its environments.
    try:
        pettingzoo.spec("parallel", env_id)
        kind = "parallel"
    except PettingZooRegistryError:
        kind = "aec"
    try:
        return pettingzoo.make(kind, env_id, **kwargs)
    except (PettingZooRegistryError, TypeError) as error:
        cause = str(error).partition(" Available environments")[0]
        near = difflib.get_close_matches(env_id, list(pettingzoo.aec_registry), 1)
        hint = f" Did you mean {near[0]!r}?" if near and near[0] != env_id else ""
        raise SettingsError(f"env.id: cannot make {env_id!r}: {cause}{hint}") from None
