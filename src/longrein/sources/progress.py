"""What the sessions of one launched simulator have done, and how long they have been silent."""

from __future__ import annotations

from longrein.sources.sessions import Session, Sessions

_KEEP_SECONDS = 10.0  # On a cluster, a closed session's last counts arrive a little later.


class Progress:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._own: list[Session] = []
        self._past_episodes = self._past_steps = 0
        self.episodes = self.steps = 0
        self.connected_once = False
        self.active_at = sessions.attentive_seconds
        """When it last spoke or was kept waiting, on the clock that stops while the server does."""
        self._heard = 0.0

    def add(self, session: Session) -> None:
        self._own.append(session)
        self.connected_once = True

    def give_up(self) -> None:
        """The process is dead, so its open episodes need not wait for it."""
        for session in self._own:
            session.dead = True

    def update(self) -> None:
        sessions, own = self._sessions, self._own
        self.episodes = self._past_episodes + sum(session.episodes for session in own)
        self.steps = self._past_steps + sum(session.steps for session in own)
        heard = max((session.heard for session in own), default=0.0)
        if heard > self._heard or any(session.busy for session in own):
            self._heard, self.active_at = heard, sessions.attentive_seconds
        self._own, long_ago = [], sessions.clock() - _KEEP_SECONDS
        for session in own:
            if session.id in sessions.by_id or session.heard > long_ago:
                self._own.append(session)
            else:
                self._past_episodes += session.episodes
                self._past_steps += session.steps
