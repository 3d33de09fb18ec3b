"""A policy that is a user's function."""

from __future__ import annotations

import inspect
from typing import Any

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.interface import Arrays
from longrein.errors import CallRefused, SettingsError, SimulatorError
from longrein.loading import load_object


class Scripted:
    """Stands where an Actor would. Its actions count as chosen by someone else."""

    graph, version, keep_outputs = b"", 0, False

    def __init__(self, role: Role, script: Any) -> None:
        self.role, self._function = role, load_object(script)
        self.weights: Arrays = {}
        if not callable(self._function):
            raise SettingsError(f"policies.{role.name}.script: {script!r} is not a function")
        self._wanted = inspect.signature(self._function).parameters.keys()

    def choose(self, steps: list[Step], greedy: bool = False, rngs: Any = None) -> None:
        role = self.role
        for step in steps:
            mask = step.mask and list(step.mask)
            extras = {"action_mask": mask, "agent": step.agent}
            wanted = {name: value for name, value in extras.items() if name in self._wanted}
            action = self._function(role.observations.unpack(step.obs), **wanted)
            try:
                step.action = role.actions.pack(action, "action")
            except CallRefused as error:
                raise SimulatorError(f"the script of policy {role.name!r}: {error}") from None
            if step.mask and not role.masks.allows(step.mask, step.action):
                raise SimulatorError(f"the script of policy {role.name!r} chose a masked action")

    def remember(self, steps: list[Step]) -> None:
        """A script has no memory to advance."""

    def check(self, step: Step) -> None:
        raise CallRefused(f"policy {self.role.name!r} is a script, so no client can run it")
