"""Answer RLlib's own PolicyClient, which posts one pickled command at a time.

That client has no session. Each open episode borrows one, so that its lease runs out by itself and
no simulator waits behind another.
"""

from __future__ import annotations

import asyncio
import io
import pickle
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from aiohttp import web

from longrein.acting.values import as_flag, as_name
from longrein.errors import CallRefused, LongreinError, TrainingFinished
from longrein.protocol import messages as wire
from longrein.rllib.pickles import read_pickle
from longrein.sources.service import Service

SWITCHED_OFF = (
    "this server does not read pickle. For RLlib's PolicyClient, set server.rllib_clients = true, "
    f"or import PolicyClient from longrein. Other clients send JSON to {wire.PATH}"
)
LOCAL_MODE = (
    "RLlib's local inference mode is not supported: pass inference_mode='remote', "
    "or import PolicyClient from longrein, which has a local mode of its own"
)
_LOCAL_COMMANDS = ("GET_WORKER_ARGS", "GET_WEIGHTS", "REPORT_SAMPLES")
_QUICK_BYTES = 2**14
"""Anything longer is read off the serving loop."""


@dataclass(slots=True)
class _Line:
    """A session, and the episode that is using it."""

    session: str
    multi_agent: bool
    seq: int = 0
    just_done: set[str] = field(default_factory=set)
    """RLlib has a done agent's last observation sent with the next request, and gives no action."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class RllibBridge:
    def __init__(self, service: Service, enabled: bool) -> None:
        self._service, self._enabled = service, enabled
        self._playing: dict[str, _Line] = {}
        self._idle: list[_Line] = []

    async def handle(self, request: web.Request) -> web.Response:
        if not self._enabled:
            return _refusal(SWITCHED_OFF, 403)
        limit = self._service.limits.message_bytes
        try:
            if (request.content_length or 0) > limit:
                raise web.HTTPRequestEntityTooLarge(limit)
            body = await request.read()
            quick = len(body) <= _QUICK_BYTES
            command = read_pickle(body) if quick else await asyncio.to_thread(read_pickle, body)
            return web.Response(body=_pickled(await self._answer(command)))
        except web.HTTPRequestEntityTooLarge:
            return _refusal(f"past the limit of {limit} bytes (limits.message_bytes)", 413)
        except LongreinError as error:
            return _refusal(str(error), 410 if isinstance(error, TrainingFinished) else 400)

    async def _answer(self, command: Any) -> dict[str, Any]:
        name = command.get("command") if isinstance(command, dict) else None
        if not isinstance(name, str):
            raise CallRefused("expected a command from RLlib's PolicyClient")
        if name in _LOCAL_COMMANDS:
            raise CallRefused(LOCAL_MODE)
        given = command.get("episode_id")
        unnamed = given is None and name == "START_EPISODE"
        episode = "" if unnamed else as_name(given, "episode_id", self._service.limits)
        line = self._playing.get(episode)
        if line and line.session in self._service.sessions.by_id:
            async with line.turn:
                return await self._run(line, name, episode, command)
        line = await self._idle_line()
        try:
            async with line.turn:
                return await self._run(line, name, episode, command)
        finally:
            session = self._service.sessions.by_id.get(line.session)
            if session and not session.seats:
                self._idle.append(line)

    async def _run(
        self, line: _Line, name: str, episode: str, command: dict[str, Any]
    ) -> dict[str, Any]:
        observation = command.get("observation")
        if name == "START_EPISODE":
            training = as_flag(command.get("training_enabled", True), "training_enabled")
            started = await self._call(line, wire.StartEpisode(episode or None, training))
            self._playing[started.episode or episode], line.just_done = line, set()
            return {"episode_id": command["episode_id"] if episode else started.episode}
        if name == "GET_ACTION":
            observation = _without(line.just_done, observation)
            action = (await self._call(line, wire.GetAction(episode, observation))).action
            line.just_done = set()
            if line.multi_agent:  # The simulator's own keys, which may be integers.
                action = dict(zip(observation, action.values()))
            return {"action": action}
        if name == "LOG_ACTION":
            seen, done = (_without(line.just_done, x) for x in (observation, command.get("action")))
            await self._call(line, wire.LogAction(episode, seen, done))
            line.just_done = set()
        elif name == "LOG_RETURNS":
            reward, info, flags = (command.get(key) for key in ("reward", "info", "done"))
            await self._call(line, wire.LogReturns(episode, reward, info, flags))
            if line.multi_agent and isinstance(flags, Mapping):
                line.just_done.update(str(agent) for agent in flags if flags[agent])
        elif name == "END_EPISODE":
            await self._call(line, wire.EndEpisode(episode, observation))
            if self._playing.get(episode) is line:
                self._idle.append(self._playing.pop(episode))
        else:
            raise CallRefused(f"RLlib's command {reprlib.repr(name)} is not supported")
        return {}

    async def _call(self, line: _Line, call: wire.Call) -> wire.Result:
        line.seq += 1
        reply = await self._service.handle(wire.Request(line.session, line.seq, [call]))
        if not isinstance(reply, wire.Reply):
            raise _error(reply)
        if reply.errors:
            raise _error(reply.errors[0])
        return reply.results[0] or wire.Result()

    async def _idle_line(self) -> _Line:
        alive = self._service.sessions.by_id
        if len(self._playing) > len(alive):
            self._playing = {k: line for k, line in self._playing.items() if line.session in alive}
        while self._idle:
            if (line := self._idle.pop()).session in alive:
                return line
        welcome = await self._service.handle(wire.Hello(wire.VERSION, name="RLlib client"))
        if not isinstance(welcome, wire.Welcome):
            raise _error(welcome)
        return _Line(welcome.session, welcome.multi_agent)


def _without(agents: set[str], by_agent: Any) -> Any:
    if not agents or not isinstance(by_agent, Mapping):
        return by_agent
    return {agent: value for agent, value in by_agent.items() if str(agent) not in agents}


def _error(failure: Any) -> LongreinError:
    return (TrainingFinished if failure.code == "finished" else CallRefused)(failure.message)


def _refusal(message: str, status: int) -> web.Response:
    """The client's exception shows only the status line, so the cause goes there too."""
    reason = message.encode("unicode_escape").decode()[:400]
    return web.Response(
        status=status, reason=reason, text=message.encode(errors="replace").decode()
    )


class _PortablePickler(pickle.Pickler):
    """NumPy 2 pickles arrays by names that RLlib's older NumPy may lack."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.array, (value.tolist(), value.dtype.name)
        return (
            (type(value.item()), (value.item(),))
            if isinstance(value, np.generic)
            else NotImplemented
        )


def _pickled(reply: dict[str, Any]) -> bytes:
    written = io.BytesIO()
    _PortablePickler(written, protocol=4).dump(reply)
    return written.getvalue()
