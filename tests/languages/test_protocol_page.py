"""What docs/protocol.md and the schema say is what a real server does."""

import http.client
import itertools
import json
import re
import struct
import typing
from contextlib import closing
from pathlib import Path

import jsonschema
import msgspec
import pytest
from websockets.sync.client import connect

import longrein
from longrein.protocol import messages as wire

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "protocol.md").read_text("utf-8")
SCHEMA = msgspec.json.decode((DOCS / "protocol.schema.json").read_bytes())
FROM_CLIENT, FROM_SERVER = (
    jsonschema.Draft202012Validator({"$ref": f"#/$defs/{side}", "$defs": SCHEMA["$defs"]})
    for side in ("ClientMessage", "ServerMessage")
)
STATUSES = dict(re.findall(r"^\| `(\w+)` \| (?:error|reply|either) \| ?(\d*) \|", PAGE, re.M))
HELLO = {"type": "hello", "version": 1}


def box(*shape):
    return {"type": "box", "shape": shape}


GEAR = {"type": "discrete", "n": 3}
SPACES = {
    "`box`, shape [2, 2]": box(2, 2),
    "`discrete`, n 3": GEAR,
    "`multi_discrete`, nvec [2, 3]": {"type": "multi_discrete", "nvec": [2, 3]},
    "`multi_binary`, n 3": {"type": "multi_binary", "n": 3},
    "`dict`": {"type": "dict", "spaces": {"gear": GEAR, "speed": box(1)}},
    "`tuple`": {"type": "tuple", "spaces": [GEAR, box(1)]},
}


def post(trainer, message):
    """The answer, with both messages held to the schema and the status to the page."""
    body = json.dumps(message)
    FROM_CLIENT.validate(json.loads(body))
    with closing(http.client.HTTPConnection(trainer.address.removeprefix("http://"))) as link:
        link.request("POST", "/v1", body)
        response = link.getresponse()
        answer = json.load(response)
    FROM_SERVER.validate(answer)
    code = answer.get("errors", [answer])[0].get("code")
    assert response.status == (int(STATUSES[code]) if code else 200)
    return answer


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    out = tmp_path_factory.mktemp("protocol") / "run"
    spaces = {"observation": box(2), "action": {"type": "discrete", "n": 2}}
    with longrein.Trainer({"server": {"port": 0}, "spaces": spaces}, out, quiet=True) as trainer:
        yield trainer


@pytest.fixture(params=["http", "websocket json", "websocket messagepack"])
def exchange(request, trainer):
    if request.param == "http":
        yield lambda message: post(trainer, message)
        return
    codec = json if "json" in request.param else msgspec.msgpack
    encode, decode = (json.dumps, json.loads) if codec is json else (codec.encode, codec.decode)
    with connect(trainer.address.replace("http", "ws") + "/v1", proxy=None) as socket:
        yield lambda message: (socket.send(encode(message)), decode(socket.recv()))[1]


def test_the_pages_episode_plays_as_shown(exchange):
    pairs = re.findall(r"^> (.*?)^< (.*?)(?:\n\n|\n```)", PAGE, re.M | re.S)
    assert len(pairs) == 5
    session = ""
    for sent, shown in pairs:
        answer = exchange(json.loads(sent.replace("SESSION", session)))
        session = answer.get("session", session)
        assert holds(answer, json.loads(shown.replace("SESSION", session))), answer


def test_repeats_and_errors_follow_the_page(trainer):
    session = post(trainer, HELLO)["session"]
    request = {"type": "request", "session": session, "seq": 1}
    start = request | {"calls": [{"call": "start_episode"}]}
    assert post(trainer, start) == post(trainer, start)
    assert post(trainer, request | {"calls": []})["code"] == "out_of_order"
    stray = [{"call": "end_episode", "episode": "never started"}, {"call": "start_episode"}]
    reply = post(trainer, request | {"seq": 2, "calls": stray, "cautious": True})
    assert [error["code"] for error in reply["errors"]] == ["unknown_episode", "skipped"]
    assert post(trainer, HELLO | {"session": session})["session"] == session
    post(trainer, {"type": "bye", "session": session})
    assert post(trainer, start)["code"] == "unknown_session"
    assert post(trainer, HELLO | {"version": 2})["code"] == "refused"


def test_packed_rows_are_laid_out_as_the_page_says(trainer):
    with connect(trainer.address.replace("http", "ws") + "/v1", proxy=None) as socket:
        socket.send(msgspec.msgpack.encode(HELLO | {"packed": True}))
        session = msgspec.msgpack.decode(socket.recv())["session"]
        step = {"observation": struct.pack("<2f", 0.5, 1.5), "action_mask": b"\0\1"}
        calls = [{"call": "start_episode"}, {"call": "get_action", **step}]
        calls = [call | {"episode": 1} for call in calls]
        request = {"type": "request", "session": session, "seq": 1, "calls": calls}
        socket.send(msgspec.msgpack.encode(request))
        results = msgspec.msgpack.decode(socket.recv())["results"]
    assert results[1] == {"action": struct.pack("<q", 1)}


def test_every_call_and_every_value_on_the_page_is_accepted(tmp_path):
    rows = dict(re.findall(r"^\| (`.*?) \| (`[\[{\d].*) \|$", PAGE, re.M))
    values, masks = {}, {}
    for index, label in enumerate(SPACES):
        value, *mask = map(json.loads, re.findall("`(.*?)`", rows[label]))
        values[f"part{index}"], masks[f"part{index}"] = value, next(iter(mask), None)
    parts = dict(zip(values, SPACES.values()))
    crowd = {"type": "sequence", "space": box(2)}
    policy = {
        "observation": {"type": "dict", "spaces": parts | {"crowd": crowd}},
        "action": {"type": "dict", "spaces": parts},
    }
    seen = values | {"crowd": json.loads(rows["`sequence` of box, shape [2]"].split("`")[1])}
    step = {"observation": {"a": seen}, "action_mask": {"a": masks}}
    calls = [
        {"call": "start_episode", "training_enabled": False},
        {"call": "get_action", "time": 0.5, **step},
        {"call": "log_action", "action": {"a": values}, **step},
        {"call": "log_returns", "reward": {"a": 1, "b": 2}, "info": {"a": {"note": "é"}}},
        {"call": "log_returns", "reward": {}, "multiagent_done_dict": {"b": True}},
        {"call": "log_metric", "name": "waits", "value": [1, 2], "agent": "a", "reduce": "hist"},
        {"call": "log_media", "name": "nested", "array": [[0, 1], [1, 0]]},
        {"call": "log_media", "name": "raw", "array": json.loads(re.search('{"dtype.*}', PAGE)[0])},
        {"call": "get_policy"},
        {"call": "end_agent", "agent": "a", "observation": seen, "truncated": True},
        {"call": "end_episode"},
    ]
    assert {call["call"] for call in calls} == set(map(tag_of, typing.get_args(wire.Call)))
    with longrein.Trainer({"server": {"port": 0}}, tmp_path / "run", quiet=True) as trainer:
        session = post(trainer, HELLO | {"policies": {"all": policy}})["session"]
        calls = [call | {"episode": 1} for call in calls]
        reply = post(trainer, {"type": "request", "session": session, "seq": 1, "calls": calls})
        post(trainer, {"type": "bye", "session": session})
    assert "errors" not in reply
    assert reply["results"][1]["action"]["a"].keys() == values.keys()
    assert reply["results"][8]["policies"]["all"].keys() == {"version", "weights", "graph"}


def tag_of(kind):
    return kind.__struct_config__.tag


def test_the_page_names_every_message_call_field_and_code():
    unions = (wire.Call, wire.ClientMessage, wire.ServerMessage)
    for kind in itertools.chain(*map(typing.get_args, unions)):
        rows = " ".join(re.findall(rf"^\|(?:.*\|)? `{tag_of(kind)}` \|.*", PAGE, re.M))
        assert rows, tag_of(kind)
        missing = {field for field in kind.__struct_fields__ if f"`{field}`" not in rows}
        assert missing <= {"episode"}, tag_of(kind)
    assert STATUSES.keys() == set(typing.get_args(wire.ErrorCode))


def test_the_schema_is_sound_and_accepts_the_pages_messages():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    hello, request = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE, re.S))
    assert FROM_CLIENT.is_valid(hello) and FROM_CLIENT.is_valid(request)


@pytest.mark.parametrize(
    "message",
    [
        {"type": "hello"},
        HELLO | {"sesion": "typo"},
        HELLO | {"action_space": {"type": "discrete"}},
        {"type": "request", "session": "s", "calls": []},
        {"type": "request", "session": "s", "seq": 1, "calls": [{"call": "get_action"}]},
        {"type": "farewell"},
    ],
)
def test_the_schema_refuses_what_a_client_may_not_send(message):
    assert not FROM_CLIENT.is_valid(message)
