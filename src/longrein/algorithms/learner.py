"""What follows from keeping all that an algorithm has learned in one tree of arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.interface import Arrays
from longrein.errors import SettingsError, StorageError
from longrein.policy.acting import Acting, acting_graph
from longrein.policy.arrays import Tree, from_arrays, to_arrays
from longrein.policy.normaliser import Normaliser, adopted


class Learner(ABC, Generic[Tree]):
    _role: Role
    _state: Tree

    @abstractmethod
    def acting(self) -> Acting: ...

    def graph(self) -> bytes:
        return acting_graph(self.acting(), self._role)

    def weights(self) -> Arrays:
        return to_arrays(self.acting())

    def state(self) -> Arrays:
        return to_arrays(self._state)

    def restore(self, state: Arrays) -> None:
        self._state = from_arrays(self._state, state, StorageError, "the checkpoint")

    def _adopted(self, weights: Arrays) -> tuple[Any, Normaliser]:
        """Another run's policy and normaliser."""
        policy, scales = from_arrays(self.acting(), weights, SettingsError, "init_from: that run")
        return policy, adopted(scales)

    def _blank(self) -> Step:
        """A step to compile an update with."""
        obs = bytes(self._role.observations.dtype.itemsize)
        action = bytes(self._role.actions.dtype.itemsize)
        return Step("", "", obs, action=action, logp=0.0, terminated=True)


def as_logged(names: Iterable[str], values: Iterable[Any]) -> dict[str, float]:
    """Through text, so that the float32 nearest to 0.001 is logged as 0.001."""
    return {name: float(str(value)) for name, value in zip(names, values)}
