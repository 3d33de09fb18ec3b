import pickle
import subprocess
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from longrein.rllib.pickles import PickleRefused, read_pickle

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=120)
DTYPES = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes()
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
LEAVES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=4),
    st.binary(max_size=4), ARRAYS, ARRAYS.map(np.transpose), DTYPES.flatmap(arrays.from_dtype),
)  # fmt: skip
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(st.text(max_size=3) | st.integers(0, 9), inner, max_size=3),
    ),
    max_leaves=6,
)


def assert_same(read, original):
    assert type(read) is type(original)
    if isinstance(original, dict):
        assert list(read) == list(original)
        assert_same(list(read.values()), list(original.values()))
    elif isinstance(original, list | tuple):
        for pair in zip(read, original, strict=True):
            assert_same(*pair)
    elif isinstance(original, np.ndarray):
        assert (read.shape, read.dtype.name) == (original.shape, original.dtype.name)
        np.testing.assert_array_equal(read, original)
    else:
        assert read == original or (read != read and original != original)


@SEEDED
@given(VALUES, st.sampled_from([3, 4, 5]))
def test_plain_data_comes_back_as_it_was(value, protocol):
    assert_same(read_pickle(pickle.dumps(value, protocol)), value)


def test_views_of_arrays_and_ordered_dicts_are_read():
    cube = np.arange(24.0).reshape(2, 3, 4)
    views = {"turned": cube.transpose(1, 0, 2), "strided": cube[:, ::2], "again": cube}
    assert_same(read_pickle(pickle.dumps(OrderedDict(views), 5)), views)


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_damage_gives_a_refusal_or_a_value():
    value = {"a": np.arange(4.0), "b": [np.int64(3), (None, "x")], 7: np.eye(2)[:, ::-1]}
    draws, refused = np.random.default_rng(0), 0
    for protocol in (3, 4, 5):
        whole = pickle.dumps(value, protocol)
        for end in range(len(whole)):
            with pytest.raises(PickleRefused):
                read_pickle(whole[:end])
        for _ in range(1000):
            damaged = bytearray(whole)
            for place in draws.integers(2, len(whole), draws.integers(1, 4)):
                damaged[place] = draws.choice([draws.integers(256), draws.choice(damaged)])
            try:
                read_pickle(bytes(damaged))
            except PickleRefused:
                refused += 1
    assert 0 < refused < 3000


@pytest.mark.parametrize("protocol", [3, 5])
def test_a_call_is_refused_by_name_and_never_made(tmp_path, protocol):
    class Touch:
        def __reduce__(self):
            return subprocess.call, (["touch", str(tmp_path / "touched")],)

    with pytest.raises(PickleRefused, match="subprocess.call"):
        read_pickle(pickle.dumps({"info": Touch()}, protocol))
    assert not list(tmp_path.iterdir())


class Attribute:
    def __reduce__(self):
        return getattr, (np.ndarray, "tofile")


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


def containing_itself():
    value = []
    value.append(value)
    return value


REFUSED = {
    "object array": (np.array([{}, 1], object), "only numbers"),
    "text array": (np.array(["a"]), "only numbers"),
    "set": ({1}, "EMPTY_SET"),
    "bare class": (np.ndarray, "not data"),
    "attribute": (Attribute(), "other than an enum"),
    "cycle": (containing_itself(), "nests too deeply"),
    "a billion references": (doubled(0, 30), "repeats itself"),
    "one text a million times": (doubled("x" * 100_000, 20), "far more data"),
    "a billion empty rows": (np.empty((10**9, 0)), "far more data"),
    "colliding keys": ({2**61 * 2**64: 0}, "keys must be"),
    "tuple key": ({(1, 2): 0}, "keys must be"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_plain_bounded_data_is_refused(case):
    value, cause = REFUSED[case]
    with pytest.raises(PickleRefused, match=cause):
        read_pickle(pickle.dumps(value, 5))


@pytest.mark.parametrize(
    "data, cause",
    [
        (b'{"type": "hello"}', "expected a pickle"),
        (b"\x80\x05\x8e" + (2**60).to_bytes(8, "little") + b".", "damaged"),
        (b"\x80\x05)" + b"\x85" * 100_000 + b".", "nests too deeply"),
        (b"\x80\x05" + b"N" * 1_100_000 + b".", "more than 1,000,000 parts"),
    ],
    ids=["JSON", "a false length", "deep tuples", "too many parts"],
)
def test_crafted_bytes_are_refused(data, cause):
    with pytest.raises(PickleRefused, match=cause):
        read_pickle(data)
