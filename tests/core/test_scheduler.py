import math
import random

import pytest

from longrein.training.population.scheduler import Pbt, Range


@pytest.mark.parametrize(
    "span, value, factor, expected",
    [
        (Range(uniform=(0, 0.9)), 0.9, 1.2, 0.9),
        (Range(log_uniform=(1e-5, 1e-2)), 0.001, 1.2, 0.0012),
        (Range(log_uniform=(1e-5, 1e-2)), 1e-5, 0.8, 1e-5),
        (Range(integer=(1, 8)), 2, 1.2, 3),
        (Range(integer=(1, 8)), 2, 0.8, 1),
        (Range(integer=(1, 8)), 8, 1.2, 8),
        (Range(integer=(0, 100)), 0, 1.2, 1),
        (Range(integer=(0, 100)), 50, 1.2, 60),
        (Range(integer=(-8, 8)), -2, 1.2, -1),
        (Range(choice=["a", "b", "c"]), "b", 1.2, "c"),
        (Range(choice=["a", "b", "c"]), "a", 0.8, "a"),
    ],
)
def test_a_mutation_moves_and_stays_in_range(span, value, factor, expected):
    assert span.scale(value, factor) == pytest.approx(expected)
    assert type(span.scale(value, factor)) is type(expected)


def test_a_discount_is_perturbed_through_its_distance_from_one():
    assert Range(uniform=(0.9, 0.9999)).scale(0.99, 1.2, from_one=True) == pytest.approx(0.988)


@pytest.mark.parametrize("maximise, donor", [(True, 0), (False, 2)])
def test_a_nan_score_is_never_a_donor(maximise, donor):
    scores, values = dict(enumerate([3, math.nan, 1, 2])), dict.fromkeys(range(4), {})
    for seed in range(50):
        exploits = Pbt({}, maximise).exploits(scores, values, random.Random(seed))
        assert [(e.target, e.donor) for e in exploits] == [(1, donor)]


def test_the_bottom_quarter_copies_the_top_quarter():
    scores, values = {n: float(n) for n in range(10)}, {n: {"x": 0.5} for n in range(10)}
    pbt, rng = Pbt({"x": Range(uniform=(0, 1))}), random.Random(0)
    exploits = [exploit for _ in range(400) for exploit in pbt.exploits(scores, values, rng)]
    assert ({e.target for e in exploits}, {e.donor for e in exploits}) == ({0, 1, 2}, {7, 8, 9})
    resampled = sum(e.values["x"] not in (0.4, 0.6) for e in exploits) / len(exploits)
    assert resampled == pytest.approx(0.25, abs=0.04)


def test_nobody_copies_where_there_is_no_donor():
    values = dict.fromkeys(range(4), {})
    for scores in ({0: 1.0}, {0: math.nan, 1: math.nan}):
        assert Pbt({}).exploits(scores, values, random.Random(0)) == []


def toy_problem(pbt, seed):
    """Jaderberg et al. (2017): climb a surrogate, and be judged on the real objective."""
    rng, thetas = random.Random(seed), {0: [0.9, 0.9], 1: [0.9, 0.9]}
    weights = {0: {"h0": 1.0, "h1": 0.0}, 1: {"h0": 0.0, "h1": 1.0}}
    for step in range(1, 401):
        for worker, theta in thetas.items():
            thetas[worker] = [t - 0.05 * 2 * h * t for t, h in zip(theta, weights[worker].values())]
        scores = {worker: 1.2 - a**2 - b**2 for worker, (a, b) in thetas.items()}
        if pbt and step % 4 == 0:
            for exploit in pbt.exploits(scores, weights, rng):
                thetas[exploit.target] = list(thetas[exploit.donor])
                weights[exploit.target] = exploit.values
    return max(scores.values())


def test_the_toy_problem_of_the_pbt_paper():
    pbt = Pbt(dict.fromkeys(["h0", "h1"], Range(uniform=(0, 1))))
    assert toy_problem(None, 0) == pytest.approx(0.39)
    assert all(toy_problem(pbt, seed) > 1.15 for seed in range(20))
