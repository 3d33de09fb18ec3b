"""Trained policies that act without JAX or a trainer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from longrein.acting.actor import Actor
from longrein.acting.cast import Cast
from longrein.acting.limits import Limits
from longrein.acting.roster import Layout, PolicySpaces, Role, Roster
from longrein.algorithms.interface import Arrays
from longrein.errors import SettingsError
from longrein.training import checkpoints
from longrein.training.config import Config
from longrein.training.config_reading import load_config
from longrein.training.run_folder import PathLike, find_checkpoint, read_summary
from longrein.training.scripted import Scripted


class Policy:
    """One policy at one moment."""

    def __init__(self, role: Role, graph: bytes, weights: Arrays, version: int, seed: Any = None):
        self.name, self.weights, self.version = role.name, weights, version
        self.observation_space, self.action_space = role.spaces.observation, role.spaces.action
        spaces = PolicySpaces(role.spaces.observation, role.spaces.action)
        self._roster = Roster(Layout(False, {role.name: spaces}))
        self._actor = Actor(role, graph, weights, version, seed)
        self._casts: dict[Any, Cast] = {}

    def act(
        self, observation: Any, action_mask: Any = None, *, greedy: bool = True, agent: Any = None
    ) -> Any:
        """The likeliest action, or a sampled one. Memory, if any, is kept for each `agent`."""
        own = self._casts.get(agent) or Cast(self._roster, Limits())
        steps = own.steps(observation, action_mask)
        self._actor.choose(steps, greedy)
        if steps[0].next_memory is not None:
            own.note_steps(steps)
            self._casts[agent] = own
        return own.actions(steps)

    def reset(self) -> None:
        """Forget all memory, as at the start of an episode."""
        self._casts.clear()


def load_policy(
    run: PathLike,
    policy: str | None = None,
    *,
    trial: int | None = None,
    checkpoint: str = "latest",
    seed: int | None = None,
) -> Policy:
    """A policy from a run's best trial, a trial's folder or a checkpoint file.

    `checkpoint` is "latest" or "best". `seed` is for actions that are not greedy.
    """
    saved = checkpoints.load(find_checkpoint(run, trial, checkpoint))
    name = pick_policy(saved.policies, policy)
    kept = saved.policies[name]
    if not kept.graph:
        raise SettingsError(f"policy {name!r} is a script, so there is nothing to load")
    return Policy(
        Role(name, saved.layout.policies[name]), kept.graph, kept.weights, kept.version, seed
    )


@dataclass
class SavedTrial:
    run: Path
    index: int
    config: Config
    """With the trial's own hyperparameters."""
    checkpoint: checkpoints.Checkpoint
    roster: Roster
    actors: dict[str, Actor]


def load_trial(
    run: PathLike,
    trial: int | None = None,
    checkpoint: str = "latest",
    overrides: Mapping[str, Any] | None = None,
) -> SavedTrial:
    """All of a trial's policies, with its run's settings, whose scripts this loads."""
    path = find_checkpoint(run, trial, checkpoint).resolve()
    folder, saved = path.parents[1], checkpoints.load(path)
    read_summary(folder.parent)
    config = load_config(folder.parent / "config.toml", {**saved.values, **(overrides or {})})
    roster = Roster(saved.layout)
    actors = {
        name: Actor(roster.roles[name], kept.graph, kept.weights, kept.version, config.seed)
        if kept.graph and not config.policy(name).script
        else cast(Actor, Scripted(roster.roles[name], config.policy(name).script))
        for name, kept in saved.policies.items()
    }
    index = int(folder.name.rpartition("_")[2])
    return SavedTrial(folder.parent, index, config, saved, roster, actors)


def pick_policy(policies: Mapping[str, Any], name: str | None) -> str:
    if name is None and len(policies) == 1:
        return next(iter(policies))
    if name is None or name not in policies:
        problem = "name one of" if name is None else f"{name!r} is not among"
        raise SettingsError(f"policy: {problem} this run's policies {list(policies)}")
    return name
