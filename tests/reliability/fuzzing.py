"""Seeded mutations of sound inputs. Each must get a result, or a refusal that changes nothing."""

import copy
import json
import random
from collections import Counter

import msgspec
from reliability.trainers import always_zero
from runs import BOX, TWO, ZERO, books_balance, results, serving, table

import longrein
from longrein.protocol import messages as wire
from longrein.protocol.encoding import read_client_message, to_json, to_msgpack
from longrein.training.config_checks import check_config
from longrein.training.config_reading import as_stored, load_config, parse_override


def nest(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


ODDITIES = [
    None, True, False, 0, 1, -1, 2, 2**31, 2**63, 2**64 - 1, -(2**63), 10**30, 10**400, 0.5, -0.0,
    3e38, 1e308, float("nan"), float("inf"), "", "a", "é😀", "__all__", "../x", "\0", "=1+1", "1",
    "x" * 300, "hist", "*", "a.py:b", b"", bytes(8), b"\xff" * 8,
    [], [[]], [0], [0, 0], [1, [2]], [None, None], ["a", "b"], [[0, 0], [0, 0]],
    {}, {"a": 1}, {"": None}, {1: 2}, {"a": {"a": []}}, {(1, 2): 3}, {None: 1}, {b"\xff": 1},
    {0.5: 1}, msgspec.msgpack.Ext(5, b"x"), msgspec.msgpack.Ext(-1, bytes(4)),
    nest(70, lambda v: [v]), nest(70, lambda v: {"a": v}),
]  # fmt: skip


def mutated(value, draws):
    """A copy with one part replaced, removed, renamed or repeated."""
    if not isinstance(value, dict | list) or not value or draws.random() < 0.04:
        return copy.deepcopy(draws.choice(ODDITIES))
    value, action = copy.copy(value), draws.random()
    key = draws.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if action < 0.9:
        value[key] = mutated(value[key], draws)
    elif action < 0.94:
        del value[key]
    elif isinstance(value, list):
        value.append(value[key])
    else:
        value[draws.choice(["a", "b", "p", "", "__all__", 7, "state", "time"])] = value.pop(key)
    return value


def spliced(data, draws):
    start = draws.randrange(len(data))
    piece = draws.choice(
        [draws.randbytes(draws.randint(0, 3)), data[draws.randrange(len(data)) :][:9]]
    )
    return data[:start] + piece + data[start + draws.randint(0, 3) :]


def encoded(message, draws):
    """The message and whether it is binary, or None if that encoding cannot hold it."""
    binary = draws.random() < 0.5
    try:
        return (msgspec.msgpack.encode(message) if binary else json.dumps(message).encode()), binary
    except (TypeError, OverflowError):
        return None


PARTS = {
    "type": "dict",
    "spaces": {
        "grid": {"type": "box", "shape": [2, 2], "low": 0, "high": 9, "dtype": "uint8"},
        "near": {"type": "sequence", "space": BOX, "max_length": 2},
        "pair": {
            "type": "tuple",
            "spaces": [
                {"type": "multi_binary", "n": 2},
                {"type": "multi_discrete", "nvec": [2, 3]},
            ],
        },
    },
}
SEEN = {"grid": [[1, 2], [3, 4]], "near": [ZERO], "pair": [[0, 1], [1, 2]]}
POLICIES = {
    "plain": {"agents": ["a", "b", 7], "observation": BOX, "action": TWO},
    "parts": {"agents": ["p"], "observation": PARTS, "action": TWO},
}
HELLOS = [
    {
        "type": "hello",
        "version": 1,
        "name": "n",
        "packed": True,
        "policies": POLICIES,
        "state_space": BOX,
    },
    {"type": "hello", "version": 1, "observation_space": PARTS, "action_space": TWO},
]
CALLS = [
    {"call": "start_episode", "training_enabled": True},
    {
        "call": "get_action",
        "observation": {"a": ZERO, "p": SEEN},
        "action_mask": {"a": [1, 0]},
        "time": 1,
    },
    {"call": "get_action", "observation": {"b": {"observation": ZERO, "action_mask": [1, 1]}}},
    {"call": "log_action", "observation": {"a": ZERO}, "action": {"a": 1}},
    {
        "call": "log_action",
        "observation": {"a": ZERO},
        "action": {"a": 1},
        "choices": [[-0.5, 0]],
        "memories": [None],
    },
    {
        "call": "log_returns",
        "reward": {"a": 1.5, "p": 2},
        "info": {"a": {"k": 1, "more": {"x": [1]}}},
    },
    {
        "call": "log_returns",
        "reward": {"b": 1},
        "multiagent_done_dict": {"b": True, "__all__": False},
    },
    {"call": "log_metric", "name": "m", "value": 1, "agent": "a", "reduce": "sum"},
    {"call": "log_metric", "name": "h", "value": [1, 2], "reduce": "hist"},
    {"call": "log_media", "name": "i", "array": [[1, 2], [3, 4]], "agent": "a"},
    {
        "call": "log_media",
        "name": "i",
        "array": {"dtype": "uint8", "shape": [2, 4], "data": bytes(8)},
    },
    {"call": "end_agent", "agent": "a", "observation": ZERO, "truncated": True, "time": 2},
    {"call": "end_episode", "observation": {"a": ZERO}, "truncated": True, "time": 3},
    {"call": "get_policy", "versions": {"plain": 0}},
]


def request(session, seq, call):
    return {"type": "request", "session": session, "seq": seq, "calls": [call]}


def fuzz_decoders(cases, seed):
    draws, outcomes = random.Random(seed), Counter()
    sound = [*HELLOS, *(request("s", 1, call | {"episode": 1}) for call in CALLS)]
    for _ in range(cases):
        if found := encoded(draws.choice(sound), draws):
            data, binary = found
            for _ in range(draws.randint(1, 2)):
                data = spliced(data, draws)
            message = read_client_message(data, binary)
            if isinstance(message, wire.Failure):
                assert message.code == "malformed" and len(to_json(message)) < 2000, data
            else:
                assert isinstance(message, wire.ClientMessage), data
            outcomes["refused" if isinstance(message, wire.Failure) else "accepted"] += 1
    return outcomes


def outline(value):
    """All that can be reached from a ledger's part, as something that can be compared."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [outline(item) for item in value]
    if isinstance(value, set):
        return set(value)
    kind = type(value).__name__
    if kind in ("Ledger", "OpenEpisode", "Cast", "_Life", "Meters", "MetricNames", "Book", "Step"):
        names = (
            getattr(value, "__struct_fields__", None)
            or getattr(value, "__slots__", None)
            or vars(value)
        )
        return {name: outline(getattr(value, name)) for name in names if name != "ledger"}
    return repr(value) if isinstance(value, float) else value


def fuzz_service(cases, seed, run):
    """Through a whole trainer, since what is accepted must also be fit for its logs."""
    policies = {
        "plain": POLICIES["plain"] | {"frozen": True},
        "parts": POLICIES["parts"] | {"script": always_zero},
    }
    settings = {
        "record": True,
        "policies": policies,
        "model": {"hidden": [4]},
        "metrics": {"from_info": ["k"]},
    }
    with serving(run, settings) as trainer:
        host = trainer._front.host
        talk = _talk(host.service, host.trials[0].collector.ledger, cases, random.Random(seed))
        outcomes = host.server.submit(talk).result()
    assert books_balance(results(run)[-1])
    recorded = list(longrein.read_episodes(run))
    assert [e.length for e in recorded] == [int(row["length"]) for row in table(run, "episodes")]
    assert all(len(steps.infos) == len(steps) for e in recorded for steps in e.agents.values())
    return outcomes


async def _talk(service, ledger, cases, draws):
    outcomes, session = Counter(), None
    for seq in range(cases):
        if seq % 20 == 0:
            await service.handle(wire.Bye(session or ""))
            session = (await service.handle(wire.Hello(1))).session
            await service.handle(wire.Request(session, -1, [wire.StartEpisode("e")]))
        call = draws.choice(CALLS) | {"episode": "e"}
        sent = request(session, seq, mutated(call, draws) if draws.random() < 0.7 else call)
        found = encoded(mutated(draws.choice(HELLOS), draws) if seq % 10 == 9 else sent, draws)
        if not found or isinstance(message := read_client_message(*found), wire.Failure):
            continue
        before = outline(ledger)
        answer = await service.handle(message)
        (to_msgpack if found[1] else to_json)(answer)
        errors = [answer] if isinstance(answer, wire.Failure) else getattr(answer, "errors", [])
        assert all(error.code in ("refused", "unknown_episode") for error in errors), (
            message,
            errors,
        )
        assert not errors or outline(ledger) == before, (message, errors)
        if isinstance(answer, wire.Welcome):
            await service.handle(wire.Bye(answer.session))
        elif isinstance(answer, wire.Reply) and seq % 4 == 0:
            after = outline(ledger)
            assert await service.handle(read_client_message(*found)) is answer, message
            assert outline(ledger) == after, message
        outcomes["refused" if errors else "accepted"] += 1
    await service.handle(wire.Bye(session))
    return outcomes


SETTINGS = [
    {
        "seed": 1,
        "record": 2,
        "callbacks": ["a.py:B"],
        "parameters": {"w": 1.0},
        "init_from": "x",
        "server": {"port": 0, "token": "t", "allowed_origins": ["http://a"], "lease_seconds": 5},
        "simulator": {
            "command": ["python", "a.py"],
            "count": 2,
            "cwd": ".",
            "step_timeout_seconds": 1,
        },
        "policies": {
            **POLICIES,
            "own": {"algorithm": {"name": "dqn", "lr": 0.1}, "model": {"hidden": [4]}},
        },
        "schedule": [{"timesteps": 5, "values": {"algorithm.lr": 0.1}}],
        "limits": {"agents": 5},
        "stop": {"steps": 1e5, "seconds": 1, "reward": 2},
    },
    {
        "env": {"id": "CartPole-v1", "kwargs": {"a": 1}, "count": 2},
        "algorithm": {"name": "ppo", "lr": [[0, 0.1], [9, 0.01]], "batch_size": 64, "gamma": 0.9},
        "model": {"hidden": [4, 4]},
        "metrics": {"from_info": {"k": "sum"}},
        "evaluation": {"every": 1, "episodes": 2, "cases": [0, {"a": 1}]},
        "population": {
            "size": 2,
            "scheduler": "pbt",
            "search": {
                "algorithm.lr": {"log_uniform": [1e-5, 1e-2]},
                "algorithm.epochs": {"choice": [1, 2]},
            },
        },
    },
    {
        "spaces": {"observation": PARTS, "action": TWO},
        "algorithm": {"name": "dqn"},
        "checkpoint": {"every": 1},
    },
]
OVERRIDES = [
    "algorithm.name=sac",
    "stop.steps=1e3",
    "population.search.a.b={uniform=[0,1]}",
    "model.hidden=[1]",
]


def fuzz_settings(cases, seed, folder):
    """Tables, files and --set. Settings that are accepted can be stored, and read back."""
    draws, outcomes, path = random.Random(seed), Counter(), folder / "settings.toml"
    for sound in SETTINGS:
        check_config(load_config(sound))
    for case in range(cases):
        source = given = draws.choice(SETTINGS)
        overrides = []
        if case % 4 == 0:
            path.write_bytes(given := spliced(msgspec.toml.encode(source), draws))
            source = path
        elif case % 4 == 1:
            overrides = [
                given := spliced(draws.choice(OVERRIDES).encode(), draws).decode(
                    errors="surrogateescape"
                )
            ]
        else:
            source = given = mutated(source, draws)
            if isinstance(source, str):
                continue
        try:
            try:
                check_config(config := load_config(source, dict(map(parse_override, overrides))))
            except longrein.SettingsError:
                outcomes["refused"] += 1
                continue
            path.write_bytes(stored := msgspec.toml.encode(as_stored(config)))
            if b"<not stored" not in stored:  # A Python object must be given again.
                load_config(path)
        except Exception as error:
            error.add_note(f"case {case}: {given!r}")
            raise
        outcomes["accepted"] += 1
    return outcomes
