"""What a simulator calls."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import threading
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from longrein.acting.cast import Cast
from longrein.acting.step import Step
from longrein.acting.values import MetricNames, as_flag, as_medium, as_name
from longrein.client.calls import logged, logged_locally, seen, sent_state
from longrein.client.declaring import hello_for
from longrein.client.local import Player, UpdateInterval
from longrein.client.nodes import reach
from longrein.client.outbox import LOST, Outbox
from longrein.client.session import Session
from longrein.errors import CallRefused, EpisodeLost, LongreinError, SettingsError, TrainingFinished
from longrein.protocol import messages as wire
from longrein.protocol.encoding import pack_array, to_msgpack

EpisodeId = str | int
_REMEMBERED_ENDINGS = 1000
_MOST_PLAYERS = 256
_ENTRY_BYTES, _NUMBER_BYTES = 64, 9  # Roughly what an agent's entry and a number take to send.
_until_finished = contextlib.suppress(TrainingFinished)


@dataclass(slots=True)
class _Episode:
    id: str
    cast: Cast
    assignment: wire.Assignment
    player: Player | None
    """Set for local inference."""
    outbox: Outbox
    """The first server's or, on a cluster, that of the node which holds it."""


class PolicyClient:
    """Asks a Longrein server for actions, and tells it of rewards and metrics.

    It may be shared between threads. Rewards and metrics are checked at once and travel with the
    next request. A lost connection is made again for up to `timeout` seconds, and no call is ever
    run twice.
    """

    def __init__(
        self,
        address: str | None = None,
        inference_mode: Literal["remote", "local"] = "remote",
        update_interval: UpdateInterval = "auto",
        token: str | None = None,
        *,
        observation_space: Any = None,
        action_space: Any = None,
        state_space: Any = None,
        policies: Any = None,
        name: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float = 60.0,
        connect_timeout: float | None = None,
    ) -> None:
        if inference_mode not in ("remote", "local"):
            raise SettingsError(f'inference_mode: expected "remote" or "local": {inference_mode!r}')
        if not (update_interval in ("auto", None) or isinstance(update_interval, int | float)):
            raise SettingsError('update_interval: expected seconds, None or "auto"')
        if inference_mode == "local" and importlib.util.find_spec("onnxruntime") is None:
            advice = 'install "longrein-client[local]"'
            raise SettingsError(f"local inference needs ONNX Runtime: {advice}")
        given = os.environ.get
        name = name or given("LONGREIN_SIMULATOR")
        self._session = Session(
            address or given("LONGREIN_ADDRESS") or f"http://127.0.0.1:{wire.DEFAULT_PORT}",
            hello_for(name, observation_space, action_space, state_space, policies),
            (token or given("LONGREIN_TOKEN", "")).strip(),
            os.fspath(ca_file) if ca_file else given("LONGREIN_CA_FILE"),
            timeout,
            min(timeout, 20.0) if connect_timeout is None else connect_timeout,
        )
        self._outbox = Outbox(self._session, self._lose_episodes)
        self._nodes: dict[tuple[str, str | None], Outbox] = {}  # By address and session.
        self._local, self._update_interval = inference_mode == "local", update_interval
        self._metric_names = MetricNames(self._session.limits)
        self._lock = threading.RLock()
        self._episodes: dict[str, _Episode] = {}
        self._past: dict[str, tuple[wire.Assignment, bool]] = {}  # With whether it was lost.
        self._players: dict[str, Player] = {}
        self._closed = False

    def __enter__(self) -> PolicyClient:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            self.close()
        except LongreinError:
            if kind is None:
                raise

    def start_episode(
        self, episode_id: EpisodeId | None = None, training_enabled: bool = True
    ) -> Any:
        """Open an episode and return its id. With training off it is played and reported only."""
        with self._lock:
            self._require_open()
            session = self._session
            given = (
                None if episode_id is None else as_name(episode_id, "episode_id", session.limits)
            )
            training = as_flag(training_enabled, "training_enabled")
            result = self._outbox.ask(wire.StartEpisode(given, training))
            assert result and result.episode and result.assignment
            outbox = self._outbox_at(result.address) if result.address else self._outbox
            cast, player = Cast(session.roster, session.limits), self._player_for(result)
            self._episodes[result.episode] = _Episode(
                result.episode, cast, result.assignment, player, outbox
            )
            return result.episode if episode_id is None else episode_id

    def get_action(
        self,
        episode_id: EpisodeId,
        observation: Any,
        action_mask: Any = None,
        *,
        time: float | None = None,
        state: Any = None,
    ) -> Any:
        """The action for an observation or, where agents are named, a dict of them."""
        with self._lock:
            episode = self._episode(episode_id)
            cast = episode.cast
            steps = cast.steps(observation, action_mask, time, state)
            if episode.player:
                episode.player.keep_up(episode.id, episode.outbox)
                episode.player.choose(steps)
                self._note_local(episode, steps)
            else:
                result = episode.outbox.ask(wire.GetAction(episode.id, *seen(cast, steps)))
                assert result
                for step in steps:
                    step.action = result.action if cast.sole else result.action[step.agent]
                cast.note_steps(steps)
            actions = cast.actions(steps)
            return actions if cast.sole else dict(zip(observation, actions.values()))

    def log_action(
        self,
        episode_id: EpisodeId,
        observation: Any,
        action: Any,
        action_mask: Any = None,
        *,
        time: float | None = None,
        state: Any = None,
    ) -> None:
        """Report an action that someone else chose."""
        with self._lock, _until_finished:
            episode = self._episode(episode_id)
            steps = episode.cast.steps(observation, action_mask, time, state)
            episode.cast.add_actions(steps, action)
            if episode.player:
                episode.player.keep_up(episode.id, episode.outbox)
                episode.player.remember(steps)
                self._note_local(episode, steps)
            else:
                episode.outbox.ask(logged(episode.id, episode.cast, steps))
                episode.cast.note_steps(steps)

    def log_returns(
        self,
        episode_id: EpisodeId,
        reward: Any,
        info: Any = None,
        multiagent_done_dict: Any = None,
    ) -> None:
        """Pay a reward for the latest action or, where agents are named, a dict of rewards."""
        with self._lock, _until_finished:
            episode = self._episode(episode_id)
            cast, done, size = episode.cast, None, 0
            rewards = cast.rewards(reward)
            infos = {} if info is None else cast.infos(info)
            if multiagent_done_dict is not None:
                done = dict.fromkeys(cast.done(multiagent_done_dict, [*rewards, *infos]), True)
            packed_info = None
            if infos:
                packed_info = self._pack_info(cast.shaped(infos))
                size = len(packed_info)
            call = wire.LogReturns(episode.id, cast.shaped(rewards, 0.0), packed_info, done)
            for agent in (*rewards, *infos):
                cast.note_mention(agent)
            for agent in done or ():
                cast.note_end(agent)
            episode.outbox.add(call, size + _ENTRY_BYTES * len(rewards))

    def log_metric(
        self,
        episode_id: EpisodeId,
        name: str,
        value: Any,
        agent: Any = None,
        reduce: str = "mean",
    ) -> None:
        """Add a value to a metric. `reduce` is mean, sum, min, max, last or hist."""
        with self._lock, _until_finished:
            episode = self._episode(episode_id)
            agent = None if agent is None else episode.cast.agent(agent)
            name, value = self._metric_names.check(name, value, reduce)
            size = len(name) + (_NUMBER_BYTES * len(value) if reduce == "hist" else 0)
            if agent is not None:
                episode.cast.note_mention(agent)
            episode.outbox.add(wire.LogMetric(episode.id, name, value, agent, reduce), size)

    def log_media(self, episode_id: EpisodeId, name: str, array: Any, agent: Any = None) -> None:
        """Keep an image (H×W or H×W×C), a short video (T×H×W×C) or any other array."""
        with self._lock, _until_finished:
            episode, limits = self._episode(episode_id), self._session.limits
            name = as_name(name, "a medium's name", limits)
            agent = None if agent is None else episode.cast.agent(agent)
            packed = pack_array(as_medium(name, array, limits))
            episode.outbox.ask(wire.LogMedia(episode.id, name, packed, agent))

    def end_agent(
        self,
        episode_id: EpisodeId,
        agent: Any,
        observation: Any = None,
        truncated: bool = False,
        *,
        time: float | None = None,
        state: Any = None,
    ) -> None:
        """End one agent's life. If it was cut off (`truncated`), give its last observation."""
        with self._lock, _until_finished:
            episode = self._episode(episode_id)
            cast, truncated = episode.cast, as_flag(truncated, "truncated")
            agent, last = cast.ending(agent, observation, None, time, state)
            time = None if time is None else cast.time(time)
            call = wire.EndAgent(episode.id, agent, None, truncated, None, time)
            if last:
                call.observation, call.action_mask = last.obs, last.mask
                call.state = sent_state(cast, [last])
            cast.note_end(agent)
            episode.outbox.add(call, len(last.obs) if last else 0)

    def end_episode(
        self,
        episode_id: EpisodeId,
        observation: Any = None,
        truncated: bool = False,
        *,
        time: float | None = None,
        state: Any = None,
    ) -> None:
        """End the episode; it is on the server's disk when this returns.

        If a time limit cut it off, pass `truncated=True` and the last observation.
        """
        with self._lock, _until_finished:
            past = self._past.get(str(episode_id))
            if past and not past[1] and str(episode_id) not in self._episodes:
                return
            episode = self._episode(episode_id)
            cast, call = episode.cast, wire.EndEpisode(episode.id)
            call.truncated = as_flag(truncated, "truncated")
            if observation is not None:
                last = cast.steps(observation, None, time, state, final=True)
                call.observation, call.action_mask, _, call.state = seen(cast, last)
            call.time = None if time is None else cast.time(time)
            try:
                episode.outbox.tell(call)
            finally:
                if episode.outbox.ran(call):
                    self._retire(episode.id, lost=False)

    def assignment(self, episode_id: EpisodeId) -> wire.Assignment:
        """Which trial an episode belongs to, with its seed, evaluation case and parameters."""
        with self._lock:
            if episode := self._episodes.get(str(episode_id)):
                return episode.assignment
            if past := self._past.get(str(episode_id)):
                return past[0]
            raise _unknown(episode_id)

    def update_policy_weights(self) -> None:
        """With local inference, fetch the newest weights now. Remote actions always use them."""
        with self._lock, _until_finished:
            playing = {e.player: e for e in self._episodes.values() if e.player}
            self._players = {key: p for key, p in self._players.items() if p in playing}
            for player, episode in playing.items():
                player.fetch(episode.id, episode.outbox)

    def flush(self) -> None:
        """Send the rewards and metrics that are waiting for the next request."""
        with self._lock, _until_finished:
            for outbox in self._outboxes():
                outbox.tell()

    def close(self) -> None:
        """Send what is waiting, and leave. Episodes that are still open are abandoned."""
        with self._lock:
            if not self._closed:
                self._closed = True
                try:
                    if not any(o.session.in_doubt for o in self._outboxes()):
                        self.flush()
                finally:
                    for outbox in self._outboxes():
                        outbox.session.close()

    def _episode(self, episode_id: EpisodeId) -> _Episode:
        if self._closed or self._outbox.finished:
            self._require_open()
        episode = self._episodes.get(str(episode_id))
        if episode is not None:
            if episode.outbox.stalled:
                episode.outbox.tell()
            return episode
        if (past := self._past.get(str(episode_id))) is None:
            raise _unknown(episode_id)
        if past[1]:
            raise EpisodeLost(f"episode {episode_id!r}: {LOST}")
        raise CallRefused(f"episode {episode_id!r} has ended")

    def _require_open(self) -> None:
        if self._outbox.finished:
            raise TrainingFinished("training has finished")
        if self._closed:
            raise CallRefused("this client is closed")

    def _pack_info(self, info: Any) -> msgspec.Raw:
        try:
            packed = to_msgpack(info)
        except (TypeError, OverflowError, ValueError) as error:
            raise CallRefused(f"info cannot be sent: {error}") from None
        self._session.limits.enforce("message_bytes", 2 * len(packed), "twice the size of info")
        return msgspec.Raw(packed)

    def _retire(self, episode_id: str, lost: bool) -> None:
        if episode := self._episodes.pop(episode_id, None):
            self._past.pop(episode_id, None)
            self._past[episode_id] = (episode.assignment, lost)
        if len(self._past) > _REMEMBERED_ENDINGS and not lost:
            del self._past[next(iter(self._past))]

    def _outboxes(self) -> list[Outbox]:
        return [*self._nodes.values(), self._outbox]

    def _outbox_at(self, address: str) -> Outbox:
        key = (address, self._session.id)
        if key not in self._nodes:
            node = reach(self._session, address)
            lose = functools.partial(self._lose_episodes, key)
            self._nodes[key] = Outbox(node, lose) if node else self._outbox
        return self._nodes[key]

    def _lose_episodes(self, node: tuple[str, str | None] | None = None) -> None:
        """Those of one node, or all."""
        lost = [self._nodes.pop(key) for key in ([node] if node else list(self._nodes))]
        for outbox in lost:
            if outbox is not self._outbox:
                outbox.session.close()
        for episode in list(self._episodes.values()):
            if node is None or episode.outbox in lost:
                self._retire(episode.id, lost=True)
        self._players.clear()

    def _player_for(self, started: wire.Result) -> Player | None:
        if not (self._local and started.player):  # A check has no policy to hand out.
            return None
        if started.player not in self._players:
            if len(self._players) >= _MOST_PLAYERS:
                del self._players[next(iter(self._players))]
            player = Player(self._session.roster, started, self._update_interval)
            self._players[started.player] = player
        return self._players[started.player]

    def _note_local(self, episode: _Episode, steps: list[Step]) -> None:
        call = logged_locally(episode.id, episode.cast, steps)
        episode.cast.note_steps(steps)
        episode.outbox.add(call, sum(len(step.obs) + _ENTRY_BYTES for step in steps))


def _unknown(episode_id: EpisodeId) -> CallRefused:
    return CallRefused(f"episode {episode_id!r} is unknown: use an id that start_episode returned")
