"""The server's side of local inference: hand out weights, and check the steps that come back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from longrein.acting.step import Step, by_policy
from longrein.errors import CallRefused
from longrein.protocol import messages as wire
from longrein.protocol.encoding import pack_array
from longrein.spaces.codec import refusal

if TYPE_CHECKING:
    from longrein.acting.actor import Actor


def copies(actors: Mapping[str, Actor], held: Mapping[str, int]) -> dict[str, wire.PolicyCopy]:
    """The policies that differ from the versions a client holds."""
    if scripted := [policy for policy, actor in actors.items() if not actor.graph]:
        raise CallRefused(f"policy {scripted[0]!r} is a script, so inference must be remote")
    return {
        policy: wire.PolicyCopy(
            actor.version,
            {name: pack_array(array) for name, array in actor.weights.items()},
            None if policy in held else actor.graph,
        )
        for policy, actor in actors.items()
        if held.get(policy) != actor.version
    }


def complete(steps: list[Step], call: wire.LogAction, actors: Mapping[str, Actor]) -> None:
    """Fill in how a client's copy of the policy chose the steps' actions."""
    for field, given in (("choices", call.choices), ("memories", call.memories)):
        if given is not None and len(given) != len(steps):
            raise refusal(field, f"one for each of {len(steps)} agents", str(len(given)))
    for step, choice in zip(steps, call.choices or ()):
        newest = actors[step.policy].version
        if not 0 <= choice.version <= newest:
            raise refusal("choices", f"a version from 0 to {newest}", str(choice.version))
        if not math.isfinite(choice.logp):
            raise refusal("choices", "a finite log-probability", str(choice.logp))
        step.logp, step.version, step.draw = choice.logp, choice.version, choice.draw
    for step, memory in zip(steps, call.memories or ()):
        step.next_memory = memory
    for step in steps:
        actors[step.policy].check(step)
    for policy, team in by_policy(steps).items():
        if actors[policy].keep_outputs and call.choices:
            again = [msgspec.structs.replace(step) for step in team]
            actors[policy].choose(again, greedy=True)
            for step, repeated in zip(team, again):
                step.outputs = repeated.outputs
