"""Compare trials at equal progress, carry out exploits, and keep the record of who copied whom."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from longrein import files
from longrein.errors import SettingsError
from longrein.training.config import Config
from longrein.training.population.scheduler import Exploit, Pbt, rank
from longrein.training.run_folder import RunFolder, RunSummary, TrialSummary

if TYPE_CHECKING:
    from longrein.training.host import Report
    from longrein.training.hosts import Hosts
    from longrein.training.score import Standing

_NEAR_ONE = (".gamma", ".gae_lambda")
_PATIENCE = 10  # Intervals for a metric to first appear in.


def first_summary(config: Config) -> RunSummary:
    """Each trial's first values, drawn from the search ranges."""
    rng, trials = random.Random(config.seed), []
    for _ in range(config.population.size):
        values = {key: span.sample(rng) for key, span in config.population.search.items()}
        trials.append(TrialSummary(values, [{"timesteps": 0, "values": values}]))
    return RunSummary(trials=trials)


class Rounds:
    def __init__(
        self,
        config: Config,
        summary: RunSummary,
        folder: RunFolder,
        hosts: Hosts,
        say: Callable[[str], None],
    ) -> None:
        self.summary, self._folder, self._hosts, self._say = summary, folder, hosts, say
        self._seed, self._settings = config.seed, config.population
        settings = config.population
        self._pbt = Pbt(
            settings.search,
            settings.mode == "max",
            settings.quantile,
            settings.resample_probability,
            settings.factors,
            frozenset(k for k in settings.search if k.endswith(_NEAR_ONE) and "algorithm." in k),
        )
        self._arrived: dict[int, Standing] = {}
        self._timesteps: dict[int, int] = {}
        self._warned_of_metric = self._evaluated = False
        for status in hosts.statuses():
            self._timesteps[status.index] = status.timesteps
            trial = summary.trials[status.index]
            trial.state = "running"
            trial.values = trial.values if status.state == "waiting" else status.hyperparameters
        if settings.size > 1:
            self._play_interval(list(self._timesteps), fresh=True)

    def hear(self, report: Report) -> None:
        for status in report.statuses:
            if status.state != "waiting":
                self.summary.trials[status.index].state = status.state
        for row in report.rows:
            self._timesteps[row["trial_index"]] = row["timesteps_total"]
            self._evaluated |= any(key.startswith("evaluation/") for key in row)
        for index, standing in report.standings.items():
            trial = self.summary.trials[index]
            if trial.state != "running":
                self._arrived.pop(index, None)
                if self._is_fair(standing) or trial.score is None:
                    trial.score = standing.score
            elif self._settings.scheduler == "pbt":
                self._arrived[index] = standing
            else:
                self._check_metric([standing])
                if fair := self._is_fair(standing):
                    trial.score = standing.score
                self._play_interval([index], fresh=fair)
        running = [i for i, trial in enumerate(self.summary.trials) if trial.state == "running"]
        if self._arrived and self._arrived.keys() >= set(running):
            self._compare()
        if report.standings:
            self.save()

    def save(self) -> None:
        trials = self.summary.trials
        scores = {i: trial.score for i, trial in enumerate(trials) if trial.score is not None}
        sound = [i for i, trial in enumerate(trials) if trial.state != "failed"]
        ranked = [i for i in rank(scores, self._pbt.maximise) if i in sound]
        self.summary.best_trial = [*ranked, *sound, 0][0]
        self._folder.write_summary(self.summary)

    def _is_fair(self, standing: Standing) -> bool:
        if standing.score is None:
            return False
        return math.isnan(standing.score) or standing.episodes >= self._settings.min_episodes

    def _compare(self) -> None:
        standings, self._arrived = dict(sorted(self._arrived.items())), {}
        self._check_metric(list(standings.values()))
        fair = all(map(self._is_fair, standings.values()))
        if fair:
            trials = self.summary.trials
            scores = {index: standing.score or 0.0 for index, standing in standings.items()}
            for index, score in scores.items():
                trials[index].score = score
            self.summary.comparisons += 1
            rng = random.Random(f"{self._seed} {self.summary.comparisons}")
            values = {index: trials[index].values for index in scores}
            for exploit in self._pbt.exploits(scores, values, rng):
                self._carry_out(exploit)
        self._play_interval(list(standings), fresh=fair)

    def _carry_out(self, exploit: Exploit) -> None:
        target, donor = self.summary.trials[exploit.target], self.summary.trials[exploit.donor]
        states = self._hosts.call(exploit.donor, "donate")
        timesteps = self._hosts.call(exploit.target, "take_over", states, exploit.values)
        line: dict[str, Any] = {
            "format": 1,
            "time": time.time(),
            "comparison": self.summary.comparisons,
            "timesteps": timesteps,
            "trial": exploit.target,
            "donor": exploit.donor,
            "score": target.score,
            "donor_score": donor.score,
            "old": target.values,
            "donor_values": donor.values,
            "new": exploit.values,
        }
        files.append(self._folder.path / "lineage.jsonl", msgspec.json.encode(line) + b"\n")
        change = {"timesteps": self._timesteps[exploit.donor], "values": exploit.values}
        # Its old score was earned by weights that are gone.
        target.values, target.schedule, target.score = (
            exploit.values,
            [*donor.schedule, change],
            None,
        )
        self._say(f"trial {exploit.target} copies trial {exploit.donor}{described(exploit.values)}")

    def _play_interval(self, trials: list[int], fresh: bool) -> None:
        """Up to the next multiple of the interval or, to draw one out, just one more iteration."""
        interval = self._settings.interval_steps
        reached = max(self._timesteps[index] for index in trials)
        boundary = (reached // interval + 1) * interval if fresh else reached + 1
        for index in trials:
            self._hosts.call(index, "play_interval", boundary, fresh)

    def _check_metric(self, standings: list[Standing]) -> None:
        enough = all(s.episodes >= self._settings.min_episodes for s in standings)
        if not enough or any(standing.missing is None for standing in standings):
            return
        metric, steps = self._settings.ranked_by, min(self._timesteps.values())
        may_come = metric.startswith("evaluation/") and not self._evaluated
        if steps >= _PATIENCE * self._settings.interval_steps and not may_come:
            raise SettingsError(
                f"population.metric: no result has {metric!r}; {standings[0].missing}"
            )
        if not self._warned_of_metric:
            self._say(
                f"No result has {metric!r} yet, so trials are not ranked; {standings[0].missing}"
            )
        self._warned_of_metric = True


def described(values: dict[str, Any]) -> str:
    shown = [
        f"{key} = {value:.4g}" if isinstance(value, float) else f"{key} = {value}"
        for key, value in values.items()
    ]
    return ": " + ", ".join(shown) if shown else ""
