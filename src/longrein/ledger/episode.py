"""An open episode: credit for rewards, agents' lives, and endings.

Each event is checked whole before any of it is applied, so a refused call changes nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from longrein.acting.cast import Cast
from longrein.acting.roster import SOLE_AGENT
from longrein.acting.values import LARGEST, as_flag, as_info, as_medium, as_name
from longrein.ledger.books import Book
from longrein.ledger.meters import Meters, Reading
from longrein.ledger.records import EpisodeRecord, LifeRecord, Medium, Status, Step

if TYPE_CHECKING:
    from longrein.ledger.ledger import Ledger

_SPILL_BYTES = 2**22
_STEP_OVERHEAD = 400


class _Life:
    __slots__ = ("agent", "book", "meters", "pending", "policy", "reward", "serial", "steps")

    def __init__(self, agent: str, policy: str, serial: int, book: Book) -> None:
        self.agent, self.policy, self.serial, self.book = agent, policy, serial, book
        self.steps, self.reward = 0, 0.0
        self.pending: Step | None = None
        """The latest step. It collects rewards until its successor or the ending arrives."""
        self.meters: Meters | None = None

    def record(self) -> LifeRecord:
        record = LifeRecord(self.agent, self.policy, self.serial, self.steps, self.reward)
        if self.meters:
            record.metrics, record.histograms = self.meters.values(), self.meters.histograms()
        return record


class OpenEpisode:
    def __init__(
        self, ledger: Ledger, episode_id: str, serial: int, training: bool, recorded: bool
    ) -> None:
        self.ledger, self.id, self.serial, self.training = ledger, episode_id, serial, training
        self.cast = Cast(ledger.roster, ledger.limits)
        self.status: Status = "open"
        self.length, self.reward = 0, 0.0
        self.terminated = False
        """Whether the latest life to end was terminated, and not truncated."""
        self.env: Any = None
        self.case: Any = None
        self._lives: list[_Life] = []
        self._latest: dict[str, _Life] = {}
        self._living: dict[str, _Life] = {}
        self._meters = Meters()
        self._recorded: list[Step] | None = [] if recorded else None
        self._recorded_bytes = 0
        self._watched = ledger.listener.wants_steps
        self._requests: dict[int, list[Any]] = {}  # t: [how many steps are not ready, the steps]
        self._early: dict[str, float] = {}

    def acted(self, steps: list[Step]) -> None:
        """One request for actions was answered, or logged. The cast made the steps."""
        if not steps:
            return
        t = self.length
        for step in steps:
            life = self._living.get(step.agent) or self._join(step.agent)
            if life.pending is not None:
                self._close_step(life.pending, life.book, step, step.time)
            step.life, step.index, step.t = life.serial, life.steps, t
            life.pending = step
            life.steps += 1
            life.book.accepted += 1
        if self._watched:
            self._requests[t] = [len(steps), steps]
        self.cast.note_steps(steps)
        self.length = t + 1
        self.ledger.timesteps += 1

    def log_returns(self, reward: Any, info: Any = None, done: Any = None) -> None:
        if done is None and type(reward) is float and abs(reward) <= LARGEST:
            life = self._living.get(SOLE_AGENT) if self.cast.sole else None
            if life is not None and (info is None or type(info) is dict):
                if info:
                    info = as_info(info, self.ledger.limits)
                    self._note_info(life, info, self._metrics_in(info))
                self._credit(life, reward)
                return
        rewards = self.cast.rewards(reward)
        infos = {} if info is None else self.cast.infos(info)
        ending = [] if done is None else self.cast.done(done, [*rewards, *infos])
        metrics = list(map(self._metrics_in, infos.values()))
        for agent, amount in rewards.items():
            self._credit(self._living.get(agent) or self._join(agent), amount)
        for (agent, new), found in zip(infos.items(), metrics):
            self._note_info(self._living.get(agent) or self._join(agent), new, found)
        for agent in ending:
            self.cast.note_end(agent)
            self._end_life(agent, None, False, None)

    def log_metric(self, name: Any, value: Any, agent: Any = None, reduce: Any = "mean") -> None:
        if agent is not None:
            agent = self.cast.agent(agent)
        name, value = self.ledger.metric_names.check(name, value, reduce)
        (self._meters if agent is None else self._meters_of(agent)).add([(name, value, reduce)])

    def log_media(self, name: Any, array: Any, agent: Any = None) -> None:
        limits = self.ledger.limits
        name = as_name(name, "a medium's name", limits)
        agent = None if agent is None else self.cast.agent(agent)
        medium = Medium(name, as_medium(name, array, limits), agent, self.length)
        self.cast.count_medium()
        self.ledger.listener.showed(self, medium)

    def end_agent(
        self,
        agent: Any,
        observation: Any = None,
        truncated: Any = False,
        mask: Any = None,
        time: Any = None,
        state: Any = None,
    ) -> None:
        agent, last = self.cast.ending(agent, observation, mask, time, state)
        truncated = as_flag(truncated, "truncated")
        time = None if time is None else self.cast.time(time)
        self.cast.note_end(agent)
        self._end_life(agent, last, truncated, time)

    def end(
        self,
        observation: Any = None,
        truncated: Any = False,
        mask: Any = None,
        time: Any = None,
        state: Any = None,
    ) -> None:
        cast = self.cast
        seen = [] if observation is None else cast.steps(observation, mask, time, state, final=True)
        truncated = as_flag(truncated, "truncated")
        time = None if time is None else cast.time(time)
        status: Status = "completed" if self.length else "empty"
        self._finish(status, {step.agent: step for step in seen}, truncated, time)

    def cut_short(self, status: Status) -> None:
        """Close an episode that its simulator did not end, leaving the cast as it was."""
        self._watched = False  # Its last steps never got their rewards and successors.
        self._finish(status, {}, True, None)

    def record(self) -> EpisodeRecord:
        return EpisodeRecord(
            self.id,
            self.serial,
            self.status,
            self.length,
            self.reward,
            [life.record() for life in self._lives],
            self.training,
            self.ledger.timesteps,
            self._meters.values(),
            self._meters.histograms(),
        )

    def unready_steps(self) -> int:
        return sum(life.pending is not None for life in self._living.values())

    def _join(self, agent: str) -> _Life:
        ledger = self.ledger
        policy = ledger.roster.role_of(agent).name
        life = _Life(agent, policy, ledger.next_life, ledger.books[policy])
        ledger.next_life += 1
        self._lives.append(life)
        self._living[agent] = self._latest[agent] = life
        self.cast.note_mention(agent)
        return life

    def _credit(self, life: _Life, amount: float) -> None:
        self.reward += amount
        life.reward += amount
        if life.pending is not None:
            life.pending.reward += amount
        elif self._watched:
            self._early[life.agent] = self._early.get(life.agent, 0.0) + amount

    def _close_step(self, step: Step, book: Book, after: Step | None, time: float | None) -> None:
        if after is not None:
            step.next_obs, step.next_mask, step.next_state = after.obs, after.mask, after.state
        if time is not None and step.time is not None:
            step.elapsed = time - step.time
        if not self.training:
            book.untrained += 1
        elif book.add(step):
            self.ledger.batch_due = True
        if self._recorded is not None:
            self._recorded.append(step)
            self._recorded_bytes += len(step.obs) + _STEP_OVERHEAD
            if self._recorded_bytes > _SPILL_BYTES:
                spilled, self._recorded, self._recorded_bytes = self._recorded, [], 0
                self.ledger.listener.spilled(self, spilled)
        if self._watched:
            request = self._requests[step.t]
            request[0] -= 1
            if not request[0]:
                early, self._early = self._early, {}
                self.ledger.listener.stepped(self, self._requests.pop(step.t)[1], early)

    def _end_life(self, agent: str, last: Step | None, truncated: bool, time: float | None) -> None:
        life = self._living.pop(agent, None)
        if life is not None and life.pending is not None:
            step, life.pending = life.pending, None
            step.terminated, step.truncated = not truncated, truncated
            self.terminated = step.terminated
            self._close_step(step, life.book, last, time)

    def _finish(
        self, status: Status, seen: dict[str, Step], truncated: bool, time: float | None
    ) -> None:
        if self.status != "open":
            return
        # Oldest step first, so that listeners hear of requests in order.
        for life in sorted(self._living.values(), key=_latest_request):
            self._end_life(life.agent, seen.get(life.agent), truncated, time)
        self.status = status
        del self.ledger.open[self.serial]
        self.ledger.completed += status == "completed"
        self.ledger.listener.ended(self, self.record(), self._recorded)

    def _meters_of(self, agent: str) -> Meters:
        life = self._latest.get(agent) or self._join(agent)
        life.meters = life.meters or Meters()
        return life.meters

    def _metrics_in(self, info: dict[str, Any]) -> list[Reading]:
        check, found = self.ledger.metric_names.check, []
        for key, reducer in self.ledger.from_info.items():
            value = info[key] if key in info else _nested(info, key)
            if value is not None:
                name, value = check(key, value, reducer)
                found.append((name, value, reducer))
        return found

    def _note_info(self, life: _Life, info: dict[str, Any], metrics: list[Reading]) -> None:
        if (step := life.pending) is not None:
            step.info = step.info | info if step.info else info
        if metrics:
            self._meters.add(metrics)
            if not self.cast.sole:
                self._meters_of(life.agent).add(metrics)


def _latest_request(life: _Life) -> int:
    return life.pending.t if life.pending else -1


def _nested(info: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        info = info.get(key) if isinstance(info, Mapping) else None
    return info
