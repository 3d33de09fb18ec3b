import pytest

from longrein.training import learners


@pytest.fixture(scope="module")
def quick_learner():
    """Stands in for the update, to save compiling it: each one turns every weight's sign over."""
    make = learners.make_algorithm

    def make_quick(*arguments):
        algorithm = make(*arguments)
        weights = algorithm.weights()

        def update(steps, settings, progress):
            weights.update({name: -array for name, array in weights.items() if array.ndim == 2})
            return {"lr": 0.0}

        algorithm.update, algorithm.warm_up = update, lambda: None
        algorithm.weights = lambda: dict(weights)
        return algorithm

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learners, "make_algorithm", make_quick)
        yield
