"""A trial's policies: for each an actor and, unless it is frozen or scripted, an algorithm."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import cast

import numpy as np

from longrein.acting.actor import Actor
from longrein.acting.roster import Role, Roster
from longrein.algorithms import make_algorithm
from longrein.algorithms.interface import Algorithm, Arrays
from longrein.errors import SettingsError, StorageError
from longrein.loading import copy_of
from longrein.training import checkpoints
from longrein.training.checkpoints import Checkpoint, SavedPolicy
from longrein.training.config import Config
from longrein.training.config_reading import algorithm_for, model_for
from longrein.training.frozen import Policy, pick_policy
from longrein.training.layouts import require_same_spaces
from longrein.training.run_folder import find_checkpoint
from longrein.training.scripted import Scripted


class Learners:
    def __init__(self, config: Config, roster: Roster, trial: int, saved: Checkpoint | None):
        self.actors: dict[str, Actor] = {}
        self.algorithms: dict[str, Algorithm] = {}
        for number, (name, role) in enumerate(roster.roles.items()):
            seed = int(np.random.SeedSequence([config.seed, trial, number]).generate_state(1)[0])
            self._add(config, role, seed >> 1, saved.policies[name] if saved else None)
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.settings = {name: algorithm_for(config, name) for name in self.algorithms}

    def states(self) -> dict[str, Arrays]:
        return {name: algorithm.state() for name, algorithm in self.algorithms.items()}

    def restore(self, states: Mapping[str, Arrays]) -> dict[str, Arrays]:
        """Take over another trial's states, and return the weights to act with."""
        for name, state in states.items():
            self.algorithms[name].restore(state)
        return {name: self.algorithms[name].weights() for name in states}

    def saved_actors(self) -> dict[str, SavedPolicy]:
        return {
            name: SavedPolicy(
                actor.version, json.dumps(actor.random_state()), actor.graph, actor.weights
            )
            if actor.graph
            else SavedPolicy()
            for name, actor in self.actors.items()
        }

    def snapshot(self) -> dict[str, Policy]:
        return {
            name: Policy(actor.role, actor.graph, actor.weights, actor.version)
            for name, actor in self.actors.items()
            if actor.graph
        }

    def _add(self, config: Config, role: Role, seed: int, saved: SavedPolicy | None) -> None:
        name, settings = role.name, config.policy(role.name)
        if settings.script:
            self.actors[name] = cast(Actor, Scripted(role, settings.script))
            return
        start = saved if saved and saved.graph else _starting_point(config, role)
        if settings.frozen and start:
            graph, weights = start.graph, start.weights
        else:
            algorithm = make_algorithm(
                algorithm_for(config, name), model_for(config, name), role, seed
            )
            if saved and saved.state:
                try:
                    algorithm.restore(saved.state)
                except StorageError as error:
                    raise SettingsError(
                        f"the settings no longer fit the checkpoint: {error}"
                    ) from None
            elif start:
                algorithm.adopt(start.weights)
            graph, weights = algorithm.graph(), algorithm.weights()
            if not settings.frozen:
                self.algorithms[name] = algorithm
        actor = self.actors[name] = Actor(role, graph, weights, saved.version if saved else 0, seed)
        if saved and saved.random_state:
            actor.set_random_state(json.loads(saved.random_state))


def _starting_point(config: Config, role: Role) -> SavedPolicy | None:
    settings = config.policy(role.name)
    run = settings.init_from or config.init_from
    if run is None:
        return None
    try:
        other = checkpoints.load(find_checkpoint(copy_of(run, "checkpoint:")))
        same_name = role.name if role.name in other.policies else None
        name = pick_policy(other.policies, settings.init_from_policy or same_name)
        require_same_spaces(role.spaces, other.layout.policies[name], "other run")
        if not other.policies[name].graph:
            raise SettingsError(f"policy {name!r} there is a script")
    except SettingsError as error:
        raise SettingsError(f"init_from: {error}") from None
    return other.policies[name]
