"""Fuzz the pickle reader and the reader of RLlib's step logs: each input must give a result or a
refusal, quickly and in little memory.

    python benchmarks/fuzz_rllib.py [--seconds 60] [--seed 0]
"""

import argparse
import json
import pickle
import pickletools
import random
import resource
import tempfile
import time
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np

from longrein.errors import StorageError
from longrein.rllib.importing import import_rllib
from longrein.rllib.pickles import PickleRefused, read_pickle

MOST_SECONDS, MOST_MEGABYTES = 1.0, 1024
CUBE = np.arange(8, dtype=">i2").reshape(2, 2, 2)
VALUES = [
    {"command": "GET_ACTION", "observation": {1: np.ones(3, np.float32)}, "episode_id": "a"},
    OrderedDict(turned=CUBE.transpose(1, 0, 2), strided=CUBE[:, ::-1], same=[CUBE, CUBE]),
    [np.bool_(True), np.float16(2), (), (None,), 2**70, b"x", bytearray(2), 0.5],
]
STEPS = {
    "obs": [[0.5], [1.5]], "new_obs": [[1.5], [2.5]], "actions": [0, 1], "rewards": [1.0, 2.0],
    "terminateds": [False, True], "truncateds": [False, False], "infos": [{}, {"k": 1}],
    "eps_id": [1, 1], "agent_index": [0, 0], "t": [0, 1], "unroll_id": [1, 1],
    "action_logp": [-0.5, -0.5], "action_dist_inputs": [[0, 0], [0, 0]],
}  # fmt: skip
ODDITIES = [None, True, -1, 2**63, 10**30, 1e300, float("nan"), "", "AAAA", [], {}, [[]], [1, 2]]
ODDITIES += [{"a": [1, 2]}, [{"a": 1}, {"b": 2}], [[1], [2], [3]], "\ud800"]


def operations(data: bytes) -> list[bytes]:
    starts = [start for _, _, start in pickletools.genops(data)]
    return [data[start:end] for start, end in zip(starts, [*starts[1:], None])]


PICKLES = [operations(pickle.dumps(value, protocol)) for value in VALUES for protocol in (3, 4, 5)]


def odd_pickle(draws: random.Random) -> bytes:
    """Whole operations are swapped, so that most inputs get past the first checks."""
    parts = list(draws.choice(PICKLES))
    for _ in range(draws.randint(1, 3)):
        place, donor = draws.randrange(1, len(parts)), draws.choice(PICKLES)
        start = draws.randrange(len(donor))
        graft = donor[start : start + draws.randint(0, 3)] or [draws.randbytes(draws.randint(0, 2))]
        parts[place : place + draws.randint(0, 2)] = graft
    return b"".join(parts)


def odd_json(value, draws: random.Random):
    """A copy with one part replaced or removed."""
    if not isinstance(value, dict | list) or not value or draws.random() < 0.15:
        return draws.choice(ODDITIES)
    changed = value.copy()
    key = draws.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = odd_json(value[key], draws)
    if draws.random() < 0.1:
        del changed[key]
    return changed


def odd_log(draws: random.Random) -> bytes:
    lines = [
        {"type": "SampleBatch", **STEPS},
        {"type": "MultiAgentBatch", "policy_batches": {"left": STEPS, "right": STEPS}},
    ]
    lines = [odd_json(draws.choice(lines), draws) for _ in range(draws.randint(1, 2))]
    return "\n".join(map(json.dumps, lines)).encode()


def import_log(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log.json").write_bytes(data)
        import_rllib(Path(folder, "log.json"), Path(folder, "out"))


def fuzz(make, read, refusal, draws: random.Random, seconds: float) -> None:
    outcomes, deadline = Counter(), time.process_time() + seconds
    while (began := time.process_time()) < deadline:
        data = make(draws)
        try:
            read(data)
            outcomes["results"] += 1
        except refusal:
            outcomes["refusals"] += 1
        except Exception as error:
            raise AssertionError(f"crashed on {data!r}") from error
        assert time.process_time() - began < MOST_SECONDS, f"slow on {data!r}"
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        assert peak < MOST_MEGABYTES, f"{peak:.0f} MB on {data!r}"
    print(f"{read.__name__}: {outcomes['results']:,} results, {outcomes['refusals']:,} refusals")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws = random.Random(options.seed)
    fuzz(odd_pickle, read_pickle, PickleRefused, draws, options.seconds / 2)
    fuzz(odd_log, import_log, StorageError, draws, options.seconds / 2)
