"""Run one call against the ledger: wait for the learner if need be, and share forward passes."""

from __future__ import annotations

import asyncio
import secrets
from typing import TYPE_CHECKING, Any

from longrein.acting.limits import Limits
from longrein.acting.step import Step, by_policy
from longrein.acting.values import as_name
from longrein.errors import CallRefused, EpisodeLost, TrainingFinished
from longrein.protocol import messages as wire
from longrein.protocol.encoding import unpack_array
from longrein.sources import local_steps
from longrein.sources.collector import Collector
from longrein.sources.sessions import Seat, Session, Sessions

if TYPE_CHECKING:
    from longrein.sources.service import Dealer


class Calls:
    def __init__(self, dealer: Dealer, sessions: Sessions, limits: Limits) -> None:
        self._dealer, self._sessions, self._limits = dealer, sessions, limits
        self._gathered: list[tuple[Seat, list[Step], asyncio.Future[bool]]] = []
        self._held: list[asyncio.Future[None]] = []

    async def run(self, session: Session, call: wire.Call) -> wire.Result | None:
        if type(call) is wire.GetAction:
            return await self._get_action(session, call)
        if isinstance(call, wire.StartEpisode):
            return self._start(session, call)
        seat = session.seats.get(call.episode)  # type: ignore[arg-type]
        try:
            if seat is None or seat.episode.status != "open":
                if isinstance(call, wire.EndEpisode) and str(call.episode) in session.ended:
                    return None
                seat = self._seat(session, call.episode)
            if type(call) is wire.LogReturns:
                seat.episode.log_returns(call.reward, call.info, call.multiagent_done_dict)
                if call.multiagent_done_dict is not None:
                    seat.collector.advance()
                return None
            return await self._log(session, seat, call)
        except TrainingFinished:
            if isinstance(call, wire.GetPolicy):
                raise
            return None  # Once the run has stopped, logging and ending do nothing.

    def wake(self) -> None:
        """Let requests that wait for the learner look again."""
        held, self._held = self._held, []
        for future in held:
            future.set_result(None)

    def _start(self, session: Session, call: wire.StartEpisode) -> wire.Result:
        if self._dealer.finished:
            raise TrainingFinished
        given = secrets.token_hex(8) if call.episode is None else call.episode
        episode_id = as_name(given, "the episode's id", self._limits)
        if episode_id in session.seats:
            raise CallRefused(f"episode {episode_id!r} is already open")
        self._limits.enforce("open_episodes", self._sessions.open_episodes + 1, "open episodes")
        seat = session.seats[episode_id] = self._dealer.deal(episode_id, call.training_enabled)
        session.ended.pop(episode_id, None)
        self._sessions.open_episodes += 1
        collector = seat.collector
        return wire.Result(
            episode=episode_id,
            assignment=seat.assignment,
            player=collector.name,
            greedy=collector.greedy,
            sync_steps=collector.sync_steps,
        )

    async def _get_action(self, session: Session, call: wire.GetAction) -> wire.Result:
        answered = False
        while not answered:
            seat = session.seats.get(call.episode)  # type: ignore[arg-type]
            if not (seat and seat.episode.status == "open" and _is_free(seat.collector)):
                seat = await self._seat_with_room(session, call.episode)
            cast = seat.episode.cast
            steps = cast.steps(call.observation, call.action_mask, call.time, call.state)
            if len(self._sessions.by_id) > 1:
                answered = await self._gather(seat, steps)
            else:
                seat.collector.answer([(seat.episode, steps)])
                answered = True
        session.steps += 1
        if not session.packed:
            return wire.Result(cast.actions(steps))
        return wire.Result(steps[0].action if cast.sole else {s.agent: s.action for s in steps})

    async def _log(self, session: Session, seat: Seat, call: Any) -> wire.Result | None:
        episode = seat.episode
        if isinstance(call, wire.LogMetric):
            episode.log_metric(call.name, call.value, call.agent, call.reduce)
        elif isinstance(call, wire.LogAction):
            await self._log_action(session, call)
        elif isinstance(call, wire.GetPolicy):
            return wire.Result(policies=local_steps.copies(seat.collector.actors, call.versions))
        elif isinstance(call, wire.LogMedia):
            array = unpack_array(call.array) if isinstance(call.array, wire.Array) else call.array
            episode.log_media(call.name, array, call.agent)
            await _stored(seat.collector)  # Or media could pile up faster than they are written.
        else:
            last = (call.observation, call.truncated, call.action_mask, call.time, call.state)
            if isinstance(call, wire.EndAgent):
                episode.end_agent(call.agent, *last)
                seat.collector.advance()
            else:
                episode.end(*last)
                self._sessions.unseat(session, str(call.episode))
                session.episodes += 1
                seat.collector.advance()
                await _stored(seat.collector)
        return None

    async def _log_action(self, session: Session, call: wire.LogAction) -> None:
        seat = await self._seat_with_room(session, call.episode)
        cast, actors = seat.episode.cast, seat.collector.actors
        steps = cast.steps(call.observation, call.action_mask, call.time, call.state)
        cast.add_actions(steps, call.action)
        if call.choices is None and call.memories is None:
            for policy, team in by_policy(steps).items():
                actors[policy].remember(team)
        else:
            local_steps.complete(steps, call, actors)
        seat.episode.acted(steps)
        session.steps += 1
        seat.collector.advance()

    def _seat(self, session: Session, given: wire.Id) -> Seat:
        seat = session.seats.get(str(given))
        if seat is not None and seat.episode.status == "open":
            return seat
        if self._dealer.finished:
            raise TrainingFinished
        if seat is None:
            if str(given) in session.ended:
                raise CallRefused(f"episode {given!r} has ended")
            raise EpisodeLost(f"episode {given!r} is unknown: this session has not started it")
        # Its trial has stopped while others go on, so the simulator may play it out unseen.
        cast, seat.collector = seat.episode.cast, seat.collector.spectator()
        seat.episode = seat.collector.ledger.start(seat.episode.id, training=False)
        seat.episode.cast = cast
        return seat

    async def _seat_with_room(self, session: Session, given: wire.Id) -> Seat:
        while True:
            seat = self._seat(session, given)
            if not seat.collector.room:
                seat.episode.cut_short("interrupted")
            elif seat.collector.holds(seat.episode):
                self._held.append(asyncio.get_running_loop().create_future())
                await self._held[-1]
            else:
                return seat

    def _gather(self, seat: Seat, steps: list[Step]) -> asyncio.Future[bool]:
        """Join the requests that became ready in this turn of the loop."""
        loop = asyncio.get_running_loop()
        if not self._gathered:
            loop.call_soon(self._answer_gathered)
        future: asyncio.Future[bool] = loop.create_future()
        self._gathered.append((seat, steps, future))
        return future

    def _answer_gathered(self) -> None:
        gathered, self._gathered = self._gathered, []
        groups: dict[Collector, list[tuple[Seat, list[Step], asyncio.Future[bool]]]] = {}
        for entry in gathered:
            seat, _, future = entry
            group = groups.setdefault(seat.collector, [])
            if seat.episode.status == "open" and len(group) < seat.collector.room:
                group.append(entry)
            else:
                future.set_result(False)
        for collector, group in groups.items():
            try:
                collector.answer([(seat.episode, steps) for seat, steps, _ in group])
            except Exception as error:
                for _, _, future in group:
                    future.set_exception(error)
            else:
                for _, _, future in group:
                    future.set_result(True)


def _is_free(collector: Collector) -> bool:
    return bool(collector.room) and not collector.held


async def _stored(collector: Collector) -> None:
    if future := collector.settled():
        await asyncio.wrap_future(future)
