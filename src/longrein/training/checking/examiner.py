"""A collector that plays at random, and notes what it sees instead of learning from it."""

from __future__ import annotations

import time
from typing import cast

import numpy as np

from longrein.acting.actor import Actor
from longrein.acting.roster import Roster
from longrein.acting.step import by_policy
from longrein.ledger.episode import OpenEpisode
from longrein.ledger.ledger import Ledger
from longrein.ledger.listener import Listener
from longrein.ledger.records import EpisodeRecord, Step
from longrein.sources.collector import Collector
from longrein.training.checking.bounds import violations
from longrein.training.checking.findings import Findings
from longrein.training.checking.random_play import RandomActor
from longrein.training.checking.symptoms import Symptoms
from longrein.training.config import Config
from longrein.training.config_reading import algorithm_for
from longrein.training.scripted import Scripted

_STEPS_AT_A_TIME = 64
_LEAST_STEPS, _LEAST_SECONDS = 1000, 2.0  # Either is enough to measure the speed.
_MOST_STEPS_FOR_DOUBTS = 100_000
_EVIDENCE_AT_THE_END = 0.25


class Examiner(Collector, Listener):
    """It finishes after `episodes`, unless it then has a doubt that more steps may settle."""

    wants_steps = True

    def __init__(self, config: Config, roster: Roster, episodes: int, findings: Findings) -> None:
        rng, actors = np.random.default_rng([config.seed, 1]), {}
        for name, role in roster.roles.items():
            script = config.policy(name).script
            actors[name] = cast(Actor, Scripted(role, script) if script else RandomActor(role, rng))
        ledger = Ledger(roster, self, limits=config.limits, metrics=config.metrics)
        super().__init__("", ledger, actors)  # With no name, local clients ask for their actions.
        self._config, self._episodes, self._findings = config, episodes, findings
        given = {name: config.policy(name) for name in actors}
        self._learning = [name for name, p in given.items() if not (p.frozen or p.script)]
        named = roster.layout.multi_agent
        self._symptoms = Symptoms(self._learning, named, findings.add_fault)
        self._unseen: list[Step] = []
        self._began = self._latest = 0.0

    def started(self, episode: OpenEpisode) -> None:
        self._began = self._began or time.monotonic()

    def stepped(self, episode: OpenEpisode, steps: list[Step], early: dict[str, float]) -> None:
        self._unseen += steps
        if len(self._unseen) >= _STEPS_AT_A_TIME:
            self._see_steps()

    def ended(self, episode: OpenEpisode, record: EpisodeRecord, steps: list[Step] | None) -> None:
        self._symptoms.see_episode(record, episode.terminated)
        for life in record.lives if record.status == "completed" else ():
            self._findings.add_life(life)

    def advance(self) -> None:
        ledger = self.ledger
        if ledger.timesteps > self._findings.steps:
            self._findings.steps, self._latest = ledger.timesteps, time.monotonic()
        if not self.finished and ledger.completed >= self._episodes:
            timed = ledger.timesteps >= _LEAST_STEPS or self._seconds >= _LEAST_SECONDS
            if timed and (ledger.timesteps >= _MOST_STEPS_FOR_DOUBTS or not self._symptoms.doubts):
                self.finish()

    def tick(self) -> None:
        self._symptoms.see_open(self.ledger)
        if self._symptoms.endless:
            self.finish()

    def conclude(self, rewards_logged: bool = True) -> None:
        """There is no more to come, so less evidence will do than training would wait for."""
        findings, ledger, symptoms = self._findings, self.ledger, self._symptoms
        self.finish()
        self._see_steps()
        if ledger.completed and not rewards_logged:
            symptoms.see_no_call_for_rewards()
        symptoms.judge(_EVIDENCE_AT_THE_END)
        findings.doubts = symptoms.doubts
        if not (ledger.completed or findings.faults):
            findings.add_fault(
                "no episode was completed. Call end_episode or give the environment a time limit; "
                "if episodes are only slow, raise --seconds."
            )
        findings.episodes, findings.seconds = ledger.completed, self._seconds
        trials = 1 if self._config.env else self._config.population.size
        for policy in self._learning:
            settings = algorithm_for(self._config, policy)
            batch = settings.intake().steps_per_update
            steps = batch * max(1, -(-getattr(settings, "learning_starts", 0) // batch))
            if accepted := ledger.books[policy].accepted:
                findings.first_updates[policy] = (steps, trials * steps * self._seconds / accepted)
            elif ledger.completed:
                findings.doubts.append(f"any agent belongs to policy {policy!r}")

    @property
    def _seconds(self) -> float:
        return max(self._latest - self._began, 0.0)

    def _see_steps(self) -> None:
        steps, self._unseen = self._unseen, []
        self._symptoms.see_steps(steps)
        for policy, team in by_policy(steps).items():
            rows = [step.obs for step in team]
            rows += [step.next_obs for step in team if step.truncated and step.next_obs]
            for part, case in violations(self.ledger.roster.roles[policy], rows):
                subject = f"the {part} of policy {policy!r}"
                advice = "Widen the space, or clip the value."
                self._findings.add_fault(f"{subject}: {case}. {advice}", subject)
