"""Take a row's samples, with its contenders in turn so that a change of pace hits them alike."""

from harness.jobs import Figures, Job, JobFailed, Runner
from harness.rows import Fixed, Row, Samples

OUT_OF_REACH = 0.85
"""A peer whose rate is below this share of the best peer's is not run again."""


class Measurer:
    def __init__(self, runner: Runner, repeats: int) -> None:
        self.failures = 0
        self._runner, self._repeats = runner, repeats
        self._taken: dict[Job, list[Figures | None]] = {}

    def samples(self, row: Row) -> Samples:
        for repeat in range(self._repeats):
            for job in row.jobs():
                if len(self._runs(job)) == repeat and (not repeat or self._is_worth(row, job)):
                    self._runs(job).append(self._run(job, seed=repeat))
        return self._so_far(row)

    def _runs(self, job: Job) -> list[Figures | None]:
        """A job is the same job under whatever name a row shows it."""
        return self._taken.setdefault(job._replace(contender=job.contender._replace(name="")), [])

    def _run(self, job: Job, seed: int) -> Figures | None:
        try:
            return self._runner.run(job, seed)
        except JobFailed as failure:
            self.failures += 1
            print(f"  {job.contender.name}: {failure}", flush=True)
            return None

    def _so_far(self, row: Row) -> Samples:
        return {
            job.contender.name: [run and float(f"{run[row.figure]:.4g}") for run in self._runs(job)]
            for job in row.jobs()
        }

    def _is_worth(self, row: Row, job: Job) -> bool:
        samples = self._so_far(row)
        median = row.median(samples[job.contender.name])
        if median is None:
            return job.work.score is not None  # Another seed may reach it.
        if row.figure != "rate" or isinstance(row.rivals, Fixed) or job not in row.rivals:
            return True
        return median >= OUT_OF_REACH * row.best_rival(samples).value
