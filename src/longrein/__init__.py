"""Reinforcement learning for simulators that own their loop."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from longrein.errors import (
    CallRefused,
    ConnectionFailed,
    EpisodeLost,
    LongreinError,
    SettingsError,
    SimulatorError,
    StorageError,
    TrainingFinished,
)

if TYPE_CHECKING:
    from longrein.client.policy_client import PolicyClient as PolicyClient
    from longrein.reporting.reading import read_episodes as read_episodes
    from longrein.reporting.tables import load_run as load_run
    from longrein.rllib.external import ExternalEnv as ExternalEnv
    from longrein.rllib.external import ExternalMultiAgentEnv as ExternalMultiAgentEnv
    from longrein.running.checking import check as check
    from longrein.running.evaluating import evaluate as evaluate
    from longrein.running.evaluating import load_evaluator as load_evaluator
    from longrein.running.serving import PolicyServer as PolicyServer
    from longrein.running.trainer import Trainer as Trainer
    from longrein.running.trainer import resume as resume
    from longrein.running.trainer import train as train
    from longrein.training.callbacks import Callbacks as Callbacks
    from longrein.training.config import Config as Config
    from longrein.training.config_reading import load_config as load_config
    from longrein.training.export import export as export
    from longrein.training.frozen import load_policy as load_policy

__version__ = "0.1.0.dev0"

# Imported on first use, so that a simulator pays only for the client.
_HOMES = {
    "PolicyClient": "client.policy_client",
    "read_episodes": "reporting.reading",
    "load_run": "reporting.tables",
    "ExternalEnv": "rllib.external",
    "ExternalMultiAgentEnv": "rllib.external",
    "PolicyServer": "running.serving",
    "Callbacks": "training.callbacks",
    "check": "running.checking",
    "Config": "training.config",
    "load_config": "training.config_reading",
    "evaluate": "running.evaluating",
    "load_evaluator": "running.evaluating",
    "export": "training.export",
    "load_policy": "training.frozen",
    "Trainer": "running.trainer",
    "resume": "running.trainer",
    "train": "running.trainer",
}

__all__ = [
    "CallRefused",
    "ConnectionFailed",
    "EpisodeLost",
    "LongreinError",
    "PolicyClient",
    "SettingsError",
    "SimulatorError",
    "StorageError",
    "TrainingFinished",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'longrein' has no attribute {name!r}")
    if importlib.util.find_spec(f"longrein.{_HOMES[name].partition('.')[0]}") is None:
        raise ImportError(
            f"longrein.{name} is not in longrein-client, which has only PolicyClient; "
            "uninstall that, and install longrein"
        )
    return getattr(importlib.import_module(f"longrein.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_HOMES})
