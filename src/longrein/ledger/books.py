"""One policy's account of steps: each accepted step is trained, waiting, untrained or dropped."""

from __future__ import annotations

from longrein.acting.step import Step


class Book:
    __slots__ = (
        "accepted", "batch_size", "dropped", "oldest_version", "ready", "takes_logged", "trained",
        "untrained",
    )  # fmt: skip

    def __init__(self, batch_size: int | None = None, takes_logged: bool = False) -> None:
        self.batch_size = batch_size
        """None for a policy that does not learn."""
        self.takes_logged = takes_logged
        self.oldest_version = 0
        """Steps chosen by older weights than these are dropped."""
        self.ready: list[Step] = []
        self.accepted = self.trained = self.untrained = self.dropped = 0

    def add(self, step: Step) -> bool:
        """File a ready step of a training episode. True when a batch is full."""
        if (
            self.batch_size is None
            or (step.next_obs is None and not step.terminated)
            or (step.logp is None and not self.takes_logged)
        ):
            self.untrained += 1
            return False
        if step.version < self.oldest_version:
            self.dropped += 1
            return False
        self.ready.append(step)
        return len(self.ready) >= self.batch_size

    @property
    def full(self) -> bool:
        return self.batch_size is not None and len(self.ready) >= self.batch_size

    def take(self) -> list[Step]:
        """The oldest ready steps, a batch at most, for the learner."""
        batch = self.ready[: self.batch_size]
        del self.ready[: self.batch_size]
        self.trained += len(batch)
        return batch

    def drop_taken(self, batch: list[Step]) -> None:
        """Put the books right for a batch that was taken but will not be learned from."""
        self.trained -= len(batch)
        self.dropped += len(batch)

    def drop_before(self, version: int) -> None:
        self.oldest_version = version
        kept = [step for step in self.ready if step.version >= version]
        self.dropped += len(self.ready) - len(kept)
        self.ready = kept
