"""One agent's step, filled in as it happens: by the checks, the actor, and then the ledger."""

from __future__ import annotations

from typing import Any

import msgspec


class Step(msgspec.Struct, gc=False, array_like=True):
    """Observations, masks and actions are rows, packed by their policy's codecs."""

    agent: str
    policy: str
    obs: bytes
    mask: bytes | None = None
    """None when every action is legal."""
    memory: bytes | None = None
    """The network's float32 state before this step. None at the start of a life."""

    action: bytes = b""
    """Exactly what the simulator was given, or what it logged."""
    logp: float | None = None
    """The log-probability of the choice. None when someone else chose."""
    draw: bytes | None = None
    """The policy's own sample, where clipping or rounding makes `action` differ from it."""
    version: int = 0
    """How many updates had gone into the weights that chose."""
    next_memory: bytes | None = None
    outputs: dict[str, Any] | None = None
    """The model's named extras, as arrays."""

    life: int = 0
    """Tells this life from every other in the trial."""
    index: int = 0
    """The step's place in its life, from 0."""
    t: int = 0
    """The episode's request for actions that the step answered, from 0."""
    reward: float = 0.0
    next_obs: bytes | None = None
    """None only for a life's last step, when it ended without an observation."""
    next_mask: bytes | None = None
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] | None = None

    time: float | None = None
    """The simulator's clock at the decision, if it keeps one."""
    elapsed: float | None = None
    """Simulated time until the successor or the ending. None counts as one time unit."""
    state: bytes | None = None
    """The global state at the decision, packed by the policy's `states` codec."""
    next_state: bytes | None = None


def by_policy(steps: list[Step]) -> dict[str, list[Step]]:
    teams: dict[str, list[Step]] = {}
    for step in steps:
        teams.setdefault(step.policy, []).append(step)
    return teams
