"""A bad call is refused whole, says why, and leaves the episode able to go on."""

import json

import numpy as np
import pytest
from paths import WIRE_PATHS, HttpClient, connect, post
from runs import BOX, MANY_AGENTS, ONE_AGENT, TWO, ZERO, play, results, serving, table
from websockets.sync.client import connect as open_websocket

import longrein

NAN = float("nan")
PICKERS = {"policies": {"pickers": {"agents": ["p*"], "observation": BOX, "action": TWO}}}
BAD_CALLS = [
    (
        "get_action",
        [{"p1": [1, 2, 3]}],
        r"'p1': observation: expected shape \(2,\), got shape \(3,\)",
    ),
    ("get_action", [{"p1": ZERO, "p2": ["1", "2"]}], "'p2': observation: expected numbers"),
    ("get_action", [{"p1": [[1], [1, 2]]}], "ragged"),
    ("get_action", [{"p1": [0, 1e39]}], r"finite float32 numbers, got inf at index \[1\]"),
    ("get_action", [{"p1": ZERO, "ghost": ZERO}], "'ghost' is unknown.*pickers"),
    ("get_action", [ZERO], "observation: expected a dict keyed by agent"),
    ("get_action", [{"p1": ZERO}, {"p1": [0, 0]}], "at least one legal action"),
    ("get_action", [{"p1": ZERO}, {"p1": [1, 1, 1]}], r"action_mask: expected shape \(2,\)"),
    ("get_action", [{"p1": ZERO}, {"p1": [1, 2]}], "only 0 .* and 1"),
    ("get_action", [{"p1": ZERO}, {"p2": [1, 1]}], "'p2' has no observation"),
    ("log_action", [{"p1": ZERO}, {"p1": 2}], "an integer from 0 to 1, got 2"),
    ("log_action", [{"p1": ZERO}, {"p2": 1}], "the observed agents"),
    ("log_action", [{"p1": ZERO}, {"p1": 1}, {"p1": [1, 0]}], "action_mask allows"),
    ("log_returns", [1.0], "reward: expected a dict keyed by agent"),
    ("log_returns", [{"p1": 5, "p2": "1"}], r"reward\['p2'\]: expected a number, got str"),
    ("log_returns", [{"p1": 5, "ghost": 1}], "'ghost' is unknown"),
    ("log_returns", [{"p1": 5}, {"p1": 3}], "info: expected a dict"),
    ("log_returns", [{"p1": 5}, None, {"p9": True}], "'p9' is unknown"),
    ("log_returns", [{"p1": 5}, None, {"p1": "yes"}], "true or false"),
    ("log_metric", ["queue", "long"], "metric 'queue': expected a number"),
    ("log_metric", ["queue", 1, None, "median"], "metric 'queue'.*reduce"),
    ("log_metric", ["kept", 1, None, "sum"], "metric 'kept': its reducer is 'mean'"),
    ("log_metric", ["queue", 1, "ghost"], "'ghost' is unknown"),
    ("log_media", ["plan", ["x"]], "media 'plan': expected an array of numbers"),
    ("end_agent", ["p9"], "'p9' is unknown"),
    ("end_agent", ["p1", [1]], r"expected shape \(2,\)"),
    ("end_episode", [{"p1": [1]}], r"expected shape \(2,\)"),
]


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_bad_calls_change_nothing(path, run, learner):
    with serving(run, PICKERS) as trainer, connect(path, trainer.address) as client:
        episode = client.start_episode()
        client.get_action(episode, {"p1": ZERO})
        client.log_metric(episode, "kept", 3)
        for method, arguments, message in BAD_CALLS:
            with pytest.raises(longrein.CallRefused, match=message):
                getattr(client, method)(episode, *arguments)
        with pytest.raises(longrein.CallRefused, match="episode 'other' is unknown"):
            client.log_returns("other", {"p1": 1})
        with pytest.raises(longrein.CallRefused, match="already open"):
            client.start_episode(episode)
        client.log_returns(episode, {"p1": 1})
        client.end_episode(episode)
        with pytest.raises(longrein.CallRefused, match="has ended"):
            client.log_returns(episode, {"p1": 1})
    (row,) = table(run, "episodes")
    assert (row["length"], float(row["reward"]), float(row["custom_metrics/kept"])) == ("1", 1, 3)
    assert [life["agent"] for life in table(run, "agents")] == ["p1"]


def test_nan_is_refused_at_the_guilty_call(run, learner):
    with serving(run, ONE_AGENT) as trainer, longrein.PolicyClient(trainer.address) as client:
        episode = client.start_episode()
        for field, call in [
            ("observation", lambda: client.get_action(episode, np.float32([0, NAN]))),
            ("reward", lambda: client.log_returns(episode, NAN)),
            ("metric 'x'", lambda: client.log_metric(episode, "x", np.float32(NAN))),
            ("metric 'x'", lambda: client.log_metric(episode, "x", [1, NAN], reduce="hist")),
        ]:
            with pytest.raises(longrein.CallRefused, match=f"{field}: expected .*finite.* got NaN"):
                call()
        with pytest.raises(longrein.CallRefused, match="info cannot be sent: object"):
            client.log_returns(episode, 1, {"thing": object()})


@pytest.mark.parametrize("mode", ["remote", "local"])
def test_what_only_the_server_knows_is_raised_at_the_next_round_trip(mode, run, learner):
    with serving(run, ONE_AGENT) as trainer:
        with longrein.PolicyClient(trainer.address) as first:
            episode = first.start_episode()
            first.log_metric(episode, "cost", 1)
        with longrein.PolicyClient(trainer.address, mode) as second:
            episode = second.start_episode()
            second.log_metric(episode, "cost", 1, reduce="sum")
            second.log_returns(episode, 5)
            with pytest.raises(longrein.CallRefused, match="an earlier log_metric.*'cost'"):
                second.get_action(episode, ZERO)
            second.get_action(episode, ZERO)
            second.log_metric(episode, "cost", 1, reduce="sum")
            with pytest.raises(longrein.CallRefused, match="an earlier log_metric.*'cost'"):
                second.end_episode(episode)
            second.end_episode(episode)
    row = table(run, "episodes")[1]
    assert (row["status"], row["length"], float(row["reward"])) == ("completed", "1", 5)


def test_malformed_messages_leave_the_session_as_it_was(run, learner):
    with serving(run, ONE_AGENT) as trainer, HttpClient(trainer.address) as client:
        request = {"type": "request", "session": client.session, "seq": 1}
        for message, status, cause in [
            (b"{", 400, "malformed"),
            (b"\x80\x04pickle", 400, "malformed"),
            (b'{"type": "hello", "version": 1, "policies": {"a": ' + b"[" * 10**5, 400, "nested"),
            ({"type": "hello", "version": 2}, 400, "version 1, not 2"),
            (request | {"calls": [{"call": "get_actoin"}]}, 400, "get_actoin"),
            (request | {"calls": [{"call": "log_returns", "episode": "e"}]}, 400, "reward"),
            (request | {"session": "nobody", "calls": []}, 404, "session is unknown"),
        ]:
            answer = post(trainer.address, message)
            assert (answer[0], cause in answer[1]["message"]) == (status, True), answer
        play(client, [1, 2])
    assert results(run)[-1]["episode_reward_mean"] == 3


def test_a_retry_gets_the_first_reply_but_a_reused_number_is_refused(run, learner):
    with serving(run, ONE_AGENT) as trainer, HttpClient(trainer.address) as client:
        episode = client.start_episode()
        calls = [
            {"call": "log_returns", "episode": episode, "reward": 1},
            {"call": "get_action", "episode": episode, "observation": ZERO},
        ]
        request = {"type": "request", "session": client.session, "seq": 2, "calls": calls}
        assert len({json.dumps(post(trainer.address, request)) for _ in range(20)}) == 1
        status, failure = post(trainer.address, request | {"calls": calls[:1]})
        assert (status, failure["code"]) == (400, "out_of_order")
        client.seq = 2
        client.end_episode(episode)
    assert [(row["length"], float(row["reward"])) for row in table(run, "episodes")] == [("1", 1)]


def test_json_over_websocket(run, learner):
    with serving(run, MANY_AGENTS) as trainer:
        with open_websocket(trainer.address.replace("http", "ws") + "/v1", proxy=None) as socket:

            def ask(message):
                socket.send(message if isinstance(message, str) else json.dumps(message))
                return json.loads(socket.recv(30))

            assert ask("not json")["code"] == "malformed"
            welcome = ask({"type": "hello", "version": 1})
            calls = [
                {"call": "start_episode", "episode": 7},
                {"call": "get_action", "episode": 7, "observation": {"é": ZERO}},
                {"call": "log_returns", "episode": 7, "reward": {"é": 4}},
                {"call": "end_episode", "episode": 7},
            ]
            reply = ask(
                {"type": "request", "session": welcome["session"], "seq": 0, "calls": calls}
            )
    assert welcome["multi_agent"]
    assert reply["results"][1]["action"]["é"] in (0, 1)
    assert results(run)[-1]["agent_reward_mean/é"] == 4
