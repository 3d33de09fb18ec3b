"""What people who write a client or a settings file by hand get wrong, and what they are told."""

import http.client
import json
from contextlib import closing

import msgspec
import pytest
from websockets.sync.client import connect

import longrein
from longrein.training.config_reading import parse_override

HELLO = '{"type": "hello", "version": 1}'


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    spaces = {"observation": {"type": "box", "shape": [2]}, "action": {"type": "discrete", "n": 2}}
    out = tmp_path_factory.mktemp("newcomer") / "run"
    with longrein.Trainer({"server": {"port": 0}, "spaces": spaces}, out, quiet=True) as trainer:
        yield trainer.address.removeprefix("http://")


def post(address, text):
    with closing(http.client.HTTPConnection(address)) as link:
        link.request("POST", "/v1", text.encode())
        return json.load(link.getresponse())


@pytest.fixture
def send(address):
    """Sends a request of an episode's start and one more call, always as number 1."""
    session = post(address, "\N{BYTE ORDER MARK}" + HELLO)["session"]

    def send(*calls):
        calls = [call | {"episode": 1} for call in ({"call": "start_episode"}, *calls)]
        request = {"type": "request", "session": session, "seq": 1, "calls": calls}
        return post(address, json.dumps(request))

    yield send
    post(address, json.dumps({"type": "bye", "session": session}))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"call": "getAction", "observation": [1, 2]}, "'get_action'"),
        ({"call": "get_action", "obs": [1, 2]}, "unknown field `obs`"),
        ({"call": "get_action", "observation": [1, float("nan")]}, "JSON has no NaN"),
        ({"call": "get_action", "observation": [1, None]}, "observation: expected numbers"),
        ({"call": "get_action", "observation": [[1, 2]]}, "got shape (1, 2)"),
        ({"call": "log_returns", "reward": "1.5"}, "reward: expected a number, got str"),
    ],
)
def test_a_mistake_is_named(send, call, words):
    answer = send(call)
    assert words in answer.get("errors", [answer])[0]["message"]


def test_a_request_with_a_huge_integer_can_be_repeated(send):
    call = {"call": "log_returns", "reward": 1, "info": {"order": 2**100}}
    first = send(call)
    assert first["type"] == "reply" and "errors" not in first
    assert send(call) == first
    assert send(call | {"reward": 2})["code"] == "out_of_order"


def test_a_clock_that_goes_back_shows_both_times(send):
    step = {"call": "get_action", "observation": [1, 2]}
    message = send(step | {"time": 1800000001}, step | {"time": 1800000000})["errors"][0]["message"]
    assert "1800000001" in message and "1800000000" in message


def test_json_in_a_binary_frame_is_told_to_use_a_text_frame(address):
    with connect(f"ws://{address}/v1", proxy=None) as socket:
        socket.send(HELLO.encode())
        assert "text frame" in msgspec.msgpack.decode(socket.recv())["message"]


def test_a_mistyped_space_is_told_the_types(address):
    hello = json.loads(HELLO) | {"observation_space": {"type": "Box", "shape": [2]}}
    assert "multi_discrete" in post(address, json.dumps(hello))["message"]


@pytest.mark.parametrize(
    ("text", "value"), [("False", False), ("True", True), ("Falsey", "Falsey")]
)
def test_set_reads_pythons_booleans_as_booleans(text, value):
    config = longrein.load_config(None, dict([parse_override(f"parameters.rain={text}")]))
    assert config.parameters == {"rain": value}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": {"activation": "tan"}}, "'tanh'"),
        ({"algorithm": {"train_batch_size": 64}}, r"did you mean algorithm\.batch_size"),
    ],
)
def test_a_wrong_setting_is_told_the_right_one(settings, words):
    with pytest.raises(longrein.SettingsError, match=words):
        longrein.load_config(settings)
