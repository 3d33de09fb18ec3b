import threading

import pytest

from longrein.training import learners


class Spy:
    """Stands in for the update alone: it notes what the learner is given, and can be held."""

    def __init__(self):
        self.batches, self.free = [], threading.Event()
        self.free.set()

    @property
    def steps(self):
        return [step for batch in self.batches for step in batch]

    def rewards(self, agent):
        return [step.reward for step in self.steps if step.agent == agent]

    def update(self, steps, settings, progress):
        assert self.free.wait(60)
        self.batches.append(list(steps))
        return {"lr": 0.0}


@pytest.fixture
def learner(monkeypatch):
    spy, make = Spy(), learners.make_algorithm

    def make_spied(*arguments):
        algorithm = make(*arguments)
        algorithm.update, algorithm.warm_up = spy.update, lambda: None
        return algorithm

    monkeypatch.setattr(learners, "make_algorithm", make_spied)
    yield spy
    spy.free.set()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "a run"
