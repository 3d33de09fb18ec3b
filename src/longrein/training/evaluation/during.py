"""Evaluation during training: when it is due, and what it adds to the iteration's row."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from longrein.acting.actor import PolicyDiverged
from longrein.errors import SettingsError
from longrein.training.config import Config
from longrein.training.evaluation.evaluator import Evaluator, env_for, plays_on_simulators
from longrein.training.evaluation.plan import Stopped, Venue
from longrein.training.evaluation.pool import EnvVenue, Pool
from longrein.training.evaluation.simulators import Guest, NobodyPlays, Simulators
from longrein.workers import Executor

if TYPE_CHECKING:
    from longrein.training.server_host import ServerHost
    from longrein.training.trial import Trial


class Evaluations:
    """Those of one host's trials, which take turns. Without `[evaluation]` it does nothing."""

    def __init__(
        self, config: Config, trials: int, executor: Executor, warn: Callable[[str], None]
    ) -> None:
        self._config, self._warn = config, warn
        self.stopping = False
        """May be set from any thread. It ends the evaluation under way, and there are no more."""
        self.simulators: Simulators | None = None
        """Set if they are who plays the episodes."""
        self._host: ServerHost | None = None
        self._venues: dict[int, Venue] = {}
        self._given_up_at: int | None = None
        workers = config.evaluation.workers if config.evaluation else 0
        share = -(-workers * trials // config.population.size)
        self._pool = Pool(share, executor, lambda: self.stopping, warn)

    def serve_from(self, host: ServerHost) -> None:
        if self._config.evaluation and plays_on_simulators(self._config):
            self._host = host
            self.simulators = Simulators(host.server, self._seat, lambda: self.stopping)
            self.simulators.relax = self._relax

    @property
    def keep_simulators(self) -> bool:
        """Whether simulators must stay on, since a trial has yet to be evaluated at its end."""
        trials = self._host.trials.values() if self._host and not self.stopping else ()
        return any(not (trial.done or trial.error) for trial in trials)

    def prepare(self, trial: Trial) -> None:
        if self._config.evaluation:
            env = env_for(trial.config)
            venue = self.simulators or (env and EnvVenue(self._pool, env))
            if not venue:
                raise SettingsError("[evaluation] needs evaluation.env.id: this run has no other")
            self._venues[trial.index] = venue
            self._evaluator(trial).prepare()

    def add_to(self, row: dict[str, Any], trial: Trial) -> None:
        if not self._is_due(row["training_iteration"], trial):
            return
        evaluator = self._evaluator(trial)
        try:
            result = evaluator.result()
        except Stopped:
            return
        except NobodyPlays as error:
            self._given_up_at = self._episodes_started()
            self._warn(f"iteration {row['training_iteration']} was not evaluated: {error}")
        except PolicyDiverged as error:
            trial.collector.diverged = str(error)
        except Exception as error:
            trial.fail(error)
        else:
            row |= {f"evaluation/{key}": value for key, value in result.items()}
            # One episode's pictures are enough for TensorBoard. The evaluation's folder has all.
            for medium in evaluator.reports[0].rows[0].media if evaluator.reports else ():
                named = msgspec.structs.replace(medium, name=f"evaluation/{medium.name}")
                trial.log.media(trial.view.iteration, "evaluation", named, row["timesteps_total"])

    def close(self) -> None:
        self._pool.close()

    def _is_due(self, iteration: int, trial: Trial) -> bool:
        settings, collector = self._config.evaluation, trial.collector
        if not settings or self.stopping or trial.error or collector.diverged:
            return False
        if self._host and self._given_up_at == self._episodes_started():
            return False
        if settings.every and iteration % settings.every == 0:
            return True
        finished, cuts = trial.source.run(lambda: (collector.finished, list(collector.cuts)))
        if not finished:
            return False
        for cut in cuts:
            if cut.episodes:
                cut.episodes.exception()  # Waits until the log has counted its iteration, if any.
        return iteration == trial.log.iteration

    def _evaluator(self, trial: Trial) -> Evaluator:
        layout, name = trial.collector.ledger.roster.layout, f"iteration_{trial.view.iteration:06}"
        venue = self._venues[trial.index]
        return Evaluator(trial.view, layout, trial.learners.actors, trial.hooks, venue, name)

    def _seat(self, guest: Guest | None) -> None:
        assert self._host
        self._host.guests = [guest] if guest else []

    def _relax(self, relaxed: bool) -> None:
        assert self._host
        for trial in self._host.trials.values():
            trial.collector.relaxed = relaxed
        self._host.server.wake()

    def _episodes_started(self) -> int:
        trials = self._host.trials.values() if self._host else ()
        return sum(trial.collector.ledger.next_serial for trial in trials)
