"""Checked steps as the fields of a call, with their values still packed."""

from __future__ import annotations

from typing import Any

from longrein.acting.cast import Cast
from longrein.acting.step import Step
from longrein.protocol.messages import Choice, LogAction


def seen(cast: Cast, steps: list[Step]) -> tuple[Any, Any, float | None, bytes | None]:
    """The observation, mask, time and global state."""
    time = steps[0].time if steps else None
    state = sent_state(cast, steps) if cast.roster.centralised else None
    if cast.sole:
        return steps[0].obs, steps[0].mask, time, state
    masks = {step.agent: step.mask for step in steps if step.mask}
    return {step.agent: step.obs for step in steps}, masks or None, time, state


def sent_state(cast: Cast, steps: list[Step]) -> bytes | None:
    """A state that lists teammates is left out, since the server makes it again."""
    roles = cast.roster.roles
    given = (s.state for s in steps if s.state and not roles[s.policy].spaces.state_is_team)
    return next(given, None)


def logged(episode: str, cast: Cast, steps: list[Step]) -> LogAction:
    observation, mask, time, state = seen(cast, steps)
    action = steps[0].action if cast.sole else {step.agent: step.action for step in steps}
    return LogAction(episode, observation, action, mask, time, state)


def logged_locally(episode: str, cast: Cast, steps: list[Step]) -> LogAction:
    """With what only this client's copy of the policy knows of them."""
    call = logged(episode, cast, steps)
    if steps and steps[0].logp is not None:
        call.choices = [Choice(step.logp or 0.0, step.version, step.draw) for step in steps]
    call.memories = [step.next_memory for step in steps]
    return call
