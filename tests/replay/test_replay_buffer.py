import itertools
import tracemalloc

import numpy as np
import pytest

from longrein.acting.roster import PolicySpaces, Role
from longrein.acting.step import Step
from longrein.algorithms.replay_buffer import ReplayBuffer
from longrein.spaces import Box, Discrete

ROLE = Role("p", PolicySpaces(Box((1,)), Discrete(2)))


def row(value):
    return None if value is None else np.float32(value).tobytes()


def step(life, index, obs, reward, next_obs, **fields):
    fields |= {"life": life, "index": index, "reward": reward, "next_obs": row(next_obs)}
    return Step("a", "p", row(obs), **fields)


def add(buffer, steps):
    buffer.add(steps, np.array([[s.index % 2] for s in steps]))
    return buffer


def new(capacity=None, role=ROLE):
    return ReplayBuffer(role, np.zeros(1, np.int32), capacity)


def ways(buffer, n_steps, gamma=0.5, time_unit=1.0, count=3000):
    """By observation: the reward, the discount and, unless it is worth nothing, where it led."""
    sample = buffer.sample(np.random.default_rng(0), count, n_steps, gamma, time_unit, 1.0)
    columns = (sample.obs[0][:, 0], sample.reward, sample.discount, sample.next_obs[0][:, 0])
    rows = set(zip(*(column.tolist() for column in columns)))
    return {obs: (r, discount, then if discount else None) for obs, r, discount, then in rows}


CASES = {
    "terminated": (
        [step(0, 0, 1, 4, 2), step(0, 1, 2, 8, None, terminated=True)],
        {1: (8, 0, None), 2: (8, 0, None)},
    ),
    "truncated, and followed by another life": (
        [step(0, 0, 1, 4, 2), step(0, 1, 2, 8, 3, truncated=True), step(1, 0, 7, 100, 8)],
        {1: (8, 0.25, 3), 2: (8, 0.5, 3), 7: (100, 0.5, 8)},
    ),
    "interleaved": (
        [step(0, 0, 1, 1, 2), step(1, 0, 11, 10, 12), step(1, 1, 12, 20, 13), step(0, 1, 2, 2, 3)],
        {1: (2, 0.25, 3), 2: (2, 0.5, 3), 11: (20, 0.25, 13), 12: (20, 0.5, 13)},
    ),
    "longer than n": (
        [step(0, index, index, 8, index + 1) for index in range(4)],
        {0: (14, 0.125, 3), 1: (14, 0.125, 4), 2: (12, 0.25, 4), 3: (8, 0.5, 4)},
    ),
    "a step was dropped": (
        [step(0, 0, 1, 4, 2), step(0, 2, 3, 8, 4)],
        {1: (4, 0.5, 2), 3: (8, 0.5, 4)},
    ),
    "simulated time": (
        [step(0, 0, 1, 1, 2, elapsed=2.0), step(0, 1, 2, 8, 3, elapsed=0.0), step(0, 2, 3, 4, 4)],
        {1: (4, 0.125, 4), 2: (12, 0.5, 4), 3: (4, 0.5, 4)},
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("singly", [False, True])
def test_three_step_targets(case, singly):
    (steps, expected), buffer = CASES[case], new()
    for part in [[s] for s in steps] if singly else [steps]:
        add(buffer, part)
    assert ways(buffer, 3) == expected and len(buffer) == len(steps)


def test_the_mask_is_that_of_the_observation_reached():
    steps = [step(0, 0, 1, 0, 2, next_mask=b"\1\0"), step(0, 1, 2, 0, 3, next_mask=b"\0\1")]
    buffer = add(new(), [*steps, step(0, 2, 3, 0, 4)])
    sample = buffer.sample(np.random.default_rng(0), 99, 1, 0.5, 1.0, 1.0)
    found = dict(zip(sample.next_obs[0][:, 0].tolist(), sample.next_mask.tolist()))
    assert found == {2: [True, False], 3: [False, True], 4: [True, True]}


def crowd(rng, count):
    """Lives of very uneven pace. An observation is 1000 × life + index, and each reward is 1."""
    lives, indices = itertools.count(6), dict.fromkeys(range(6), 0)
    for _ in range(count):
        life = list(indices)[min(5, rng.geometric(0.6) - 1)]
        index, ending = indices[life], rng.choice(["terminated", "truncated", *[None] * 18])
        obs = 1000 * life + index
        yield step(life, index, obs, 1, obs + 1, **{ending: True} if ending else {})
        indices[life] += 1
        if ending:
            del indices[life]
            indices[next(lives)] = 0


def assert_ways_stay_in_their_lives(buffer):
    found = ways(buffer, 4)
    assert len(found) == len(buffer) > 0
    for obs, (reward, discount, then) in found.items():
        assert reward in (1, 1.5, 1.75, 1.875)
        if discount:
            assert (discount, reward) == (0.5 ** (then - obs), 2 - 2 * discount)
    return found


@pytest.mark.parametrize("batch", [1, 7, 200])
def test_a_full_buffer_forgets_the_oldest_steps_and_mixes_up_no_lives(batch):
    steps, buffer = list(crowd(np.random.default_rng(0), 1000)), new(48)
    for at in range(0, 1000, batch):
        add(buffer, steps[at : at + batch])
        if at % 50 == 0:
            assert_ways_stay_in_their_lives(buffer)
    recent = {1000 * s.life + s.index for s in steps[-60:]}
    assert 32 <= len(buffer) <= 48 and ways(buffer, 1).keys() <= recent


def paged(capacity):
    buffer = new(capacity)
    buffer._page_rows = 10
    return buffer


@pytest.mark.parametrize("capacity", [32, 100, 1000])
def test_pages_bring_back_the_buffer_at_any_size(capacity):
    steps, buffer, disk = list(crowd(np.random.default_rng(1), 400)), paged(100), {}
    for at in range(0, 400, 20):
        changed = dict(add(buffer, steps[at : at + 20]).changed_pages())
        disk = {n: page for n, page in (disk | changed).items() if n >= buffer.oldest_page}
        assert len(changed) < 9
    loaded = paged(capacity)
    loaded.load(disk[number] for number in sorted(disk))
    found, before = assert_ways_stay_in_their_lives(loaded), ways(buffer, 4)
    assert found.items() <= before.items() if capacity < 100 else found.items() >= before.items()
    assert_ways_stay_in_their_lives(add(loaded, [step(99, i, i, 1, i + 1) for i in range(30)]))


def test_a_save_that_was_cut_short_leaves_no_link_to_rows_made_later():
    buffer = add(paged(100), [step(0, i, i, 1, i + 1) for i in range(25)])
    disk = dict(itertools.islice(buffer.changed_pages(), 2))
    for first in (500, 700):
        buffer = paged(100)
        buffer.load(dict(disk[number]) for number in sorted(disk))
        add(buffer, [step(1, i, first + i, 1, first + i + 1) for i in range(5)])
        assert_ways_stay_in_their_lives(buffer)
        disk |= dict(buffer.changed_pages())


def test_memory_follows_what_is_stored_and_images_take_a_fraction_of_their_size():
    role = Role("p", PolicySpaces(Box((4, 84, 84), 0, 255, "uint8"), Discrete(2)))
    rng, frames = np.random.default_rng(0), np.zeros((204, 84, 84), np.uint8)
    frames[:, :20, :20] = rng.integers(256, size=(204, 20, 20))
    stacks = [frames[at : at + 4].tobytes() for at in range(201)]
    steps = [Step("a", "p", stacks[i], index=i, next_obs=stacks[i + 1]) for i in range(200)]
    new(role=role)
    tracemalloc.start()
    buffer = add(new(10**9, role), steps)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 200 * len(stacks[0]) / 10
    sample = buffer.sample(rng, 50, 1, 0.5, 1.0, 1.0)
    for obs, next_obs in zip(sample.obs[0], sample.next_obs[0]):
        assert stacks[stacks.index(obs.tobytes()) + 1] == next_obs.tobytes()
