"""Refuse an algorithm that cannot work with the run's source or model."""

from __future__ import annotations

from collections.abc import Collection

from longrein.acting.roster import SOLE_POLICY
from longrein.algorithms.imitation_settings import BCSettings
from longrein.algorithms.replay_settings import ReplaySettings
from longrein.errors import SettingsError
from longrein.training.config import Config
from longrein.training.config_reading import algorithm_for, model_for, with_values
from longrein.training.population.rounds import first_summary


def check_algorithms(config: Config) -> None:
    check_policies(config, config.policies or [SOLE_POLICY])
    if not config.offline:
        return
    if config.simulator:
        raise SettingsError("[offline] and [simulator] are two sources of experience; keep one")
    if config.stop.episodes or config.stop.reward is not None:
        raise SettingsError(
            "[offline] plays no episodes, so stop.episodes and stop.reward would never be reached"
        )
    if any(key.startswith("offline.") for key in config.population.search):
        raise SettingsError("population.search: all trials share [offline], so it cannot vary")
    if config.population.size > 1 and config.population.metric is None:
        raise SettingsError(
            "[offline] plays no episodes to rank trials by; set population.metric, such as "
            f'"learner/{SOLE_POLICY}/held_out_loss" with mode = "min"'
        )


def check_policies(config: Config, policies: Collection[str]) -> None:
    """Under each trial's values, since a search may range over algorithms and models."""
    for trial in first_summary(config).trials:
        own = with_values(config, trial.values)
        for policy in policies:
            _check_policy(own, policy)


def _check_policy(config: Config, policy: str) -> None:
    if config.policy(policy).frozen or config.policy(policy).script:
        return
    settings = algorithm_for(config, policy)
    name = f"policy {policy!r}: {settings.__struct_config__.tag}"
    if config.offline and not isinstance(settings, BCSettings):
        raise SettingsError(
            f'{name} has to try out its own actions, so it cannot learn from [offline]; use "bc" '
            'or "marwil", or give dqn or sac the recording as algorithm.prefill'
        )
    if isinstance(settings, BCSettings) and not config.offline:
        raise SettingsError(
            f"{name} learns from a recording; make one with record = true, and name it as "
            "offline.path"
        )
    if isinstance(settings, ReplaySettings) and model_for(config, policy).memory != "none":
        raise SettingsError(
            f"{name} cannot train a memory, since it replays single steps whose memories came "
            "from older weights; use ppo, or put recent history in the observation"
        )
