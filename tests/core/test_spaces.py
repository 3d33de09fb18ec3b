import numpy as np
import pytest
from gymnasium import spaces as gym
from runs import serving

import longrein
from longrein.spaces import MaskCodec, as_space, codec_for

SPACES = {
    "box": gym.Box(np.float32([0, -1]), np.float32([10, 0.1])),
    "scalar box": gym.Box(-1, 1, (), np.float64),
    "half-open box": gym.Box(0, np.inf, (2, 3)),
    "integer box": gym.Box(3, 9, (2,), np.uint8),
    "discrete": gym.Discrete(4, start=-2),
    "multi-discrete": gym.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -7]]),
    "multi-binary": gym.MultiBinary([2, 2]),
    "nested": gym.Dict(
        z=gym.Tuple([gym.Discrete(3), gym.Box(-2, 2, (1,))]), a=gym.Dict(bits=gym.MultiBinary(3))
    ),
}


def plain_integers(value):
    if isinstance(value, dict):
        return {key: plain_integers(value[key]) for key in sorted(value)}
    if isinstance(value, tuple):
        return tuple(map(plain_integers, value))
    return int(value) if isinstance(value, np.integer) else value


@pytest.mark.parametrize("name", [*SPACES, "sequence"])
def test_values_come_back_as_they_went_in(name):
    space = SPACES.get(name) or gym.Sequence(SPACES["nested"])
    space.seed(0)
    codec = codec_for(as_space(space), bounded=True)
    for value in (space.sample() for _ in range(20)):
        row = codec.pack(value, "value")
        assert codec.pack(row, "value") == row == codec.pack(codec.unpack(row), "value")
        assert codec.unpack(row) in space
        assert str(codec.unpack(row)) == str(plain_integers(value))


@pytest.mark.parametrize("mode", ["remote", "local"])
@pytest.mark.parametrize("name", SPACES)
def test_served_actions_lie_in_the_declared_space(name, mode, run, learner):
    space = SPACES[name]
    space.seed(0)
    with serving(run, {}) as trainer:
        declared = {"observation_space": space, "action_space": space}
        with longrein.PolicyClient(trainer.address, mode, **declared) as client:
            episode = client.start_episode()
            actions = [client.get_action(episode, space.sample()) for _ in range(100)]
            client.end_episode(episode)
    assert all(action in space for action in actions)
    assert len({str(action) for action in actions}) > 1
    assert longrein.load_policy(run).act(space.sample()) in space


@pytest.mark.parametrize(
    "value",
    [[1, 2], (1.0, 2), np.float64([1, 2]), np.int16([1, 2]), [np.float32(1), np.int8(2)], [True, 2]]
    + [np.float32([[1, 9], [2, 9]])[:, 0], np.array([1, 2], ">f4")],
)
def test_ordinary_spellings_of_an_array_are_one_value(value):
    codec = codec_for(as_space({"type": "box", "shape": [2]}))
    assert codec.pack(value, "value") == np.float32([1, 2]).tobytes()


@pytest.mark.parametrize(
    "space, value, message",
    [
        (gym.Discrete(3), 1.5, "an integer from 0 to 2, got float 1.5"),
        (gym.Discrete(3), 10**30, "an integer from 0 to 2"),
        (gym.Discrete(3), float("nan"), "an integer"),
        (gym.Box(0, 255, (1,), np.uint8), [256], "whole numbers that fit uint8, got 256"),
        (gym.Box(0, 1, (1,)), [1.5], "within the bounds"),
        (gym.MultiBinary(2), [0, 2], "got 2 at index"),
        (SPACES["nested"], {"z": (0, [0])}, r"keys \['a', 'z'\], got keys \['z'\]"),
        (SPACES["nested"], {"z": (5, [0]), "a": {"bits": [0, 0, 0]}}, r"value\['z'\]\[0\]"),
        (gym.Box(0, 1, (2,)), np.float32([0, np.nan]).tobytes(), "got NaN"),
        (gym.Box(0, 1, (2,)), b"abc", "8 packed bytes, got 3"),
    ],
)
def test_refusals_say_what_was_expected_and_what_came(space, value, message):
    with pytest.raises(longrein.CallRefused, match=message):
        codec_for(as_space(space), bounded=True).pack(value, "value")


def test_masks_may_be_flat_or_nested():
    space = gym.Dict(a=gym.MultiDiscrete([2, 3]), b=gym.Box(0, 1), c=gym.Discrete(2, start=5))
    actions = codec_for(as_space(space))
    masks = MaskCodec(actions)
    mask = masks.pack({"a": ([1, 0], np.array([False, True, True]))}, "mask")
    assert mask == masks.pack([1, 0, 0, 1, 1, 1, 1], "mask")
    assert masks.allows(mask, actions.pack({"a": [0, 2], "b": [0], "c": 6}, "action"))
    assert not masks.allows(mask, actions.pack({"a": [0, 0], "b": [0], "c": 6}, "action"))


@pytest.mark.parametrize(
    "given, message",
    [
        ({"type": "box"}, "needs a shape"),
        ({"type": "box", "shape": [2], "low": 1, "high": 0}, "above its high"),
        ({"type": "box", "shape": [2], "low": [0, 0, 0]}, r"array of shape \(2,\)"),
        ({"type": "box", "shape": [10**5, 10**5]}, "more than"),
        ({"type": "discrete", "n": 0}, ">= 1"),
        (gym.Text(5), "got Text"),
    ],
)
def test_bad_spaces(given, message):
    with pytest.raises(longrein.SettingsError, match=message):
        as_space(given)
