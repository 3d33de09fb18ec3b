"""Each limit is passed on a trainer whose memory, CPU time and open files are capped."""

import contextlib
import http.client
import json
import resource
import socket
from urllib.parse import urlsplit

import psutil
import pytest
from paths import HttpClient, post
from reliability.trainers import SCRIPTED, TrainerProcess
from runs import BOX, TWO, ZERO, serving, table, until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import longrein
from longrein.sources import door

LIMITS = {
    "message_bytes": 2**20, "nesting": 8, "connections": 20, "open_episodes": 30, "agents": 40,
    "metric_names": 50, "media_bytes": 600, "media_per_episode": 7, "name_length": 80,
}  # fmt: skip
FILES = 300
CAPS = {resource.RLIMIT_DATA: 2**31, resource.RLIMIT_CPU: 30, resource.RLIMIT_NOFILE: FILES}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    run = tmp_path_factory.mktemp("limits") / "run"
    settings = SCRIPTED | {"limits": LIMITS, "server": {"abandon_after_seconds": 0}}
    with TrainerProcess(run, settings, CAPS) as trainer:
        trainer.run = run
        yield trainer
        assert trainer.stop() == 0 and "Traceback" not in trainer.output, trainer.output


@pytest.fixture
def address(capped):
    """Whatever a test does, an episode that is open meanwhile goes on, in much the same memory."""
    memory = psutil.Process(capped.pid).memory_info
    with longrein.PolicyClient(capped.address) as bystander:
        bystander.get_action(episode := bystander.start_episode(), {"a": ZERO})
        before = memory().rss
        yield capped.address
        assert memory().rss - before < 50 * 2**20
        bystander.end_episode(episode)
    until(
        lambda: (
            (episode, "completed")
            in [(r["episode_id"], r["status"]) for r in table(capped.run, "episodes")]
        )
    )


def nested(depth):
    return {"in": nested(depth - 1)} if depth else 1


def raw_socket(address):
    return socket.create_connection(("127.0.0.1", urlsplit(address).port), 60)


def raw_websocket(address):
    raw = raw_socket(address)
    raw.sendall(
        b"GET /v1 HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
    )
    assert b" 101 " in raw.recv(1000)
    return raw


# Each is called with 1, 2, 3 and so on, and must be refused first at one past its limit.
STEPS = {
    "nesting": lambda client, e, n: client.log_returns(e, {}, {"a": nested(n)}),
    "open_episodes": lambda client, e, n: n > 2 and client.start_episode(),
    "agents": lambda client, e, n: client.get_action(e, {f"agent_{n}": ZERO}),
    "metric_names": lambda client, e, n: client.log_metric(e, f"metric_{n}", 1),
    "media_per_episode": lambda client, e, n: client.log_media(e, "m", [1]),
    "name_length": lambda client, e, n: n < 70 or client.log_returns(e, {"x" * n: 1}),
    "media_bytes": lambda client, e, n: n < 599 or client.log_media(e, "m", [True] * n),
}


@pytest.mark.parametrize("kind", [longrein.PolicyClient, HttpClient])
@pytest.mark.parametrize("setting", STEPS)
def test_the_limit_is_allowed_and_one_more_is_refused_by_name(setting, kind, address):
    with kind(address) as client:
        episode, limit = client.start_episode(), LIMITS[setting]
        for amount in range(1, limit + 1):
            STEPS[setting](client, episode, amount)
        with pytest.raises(longrein.CallRefused, match=rf"\(limits.{setting}\)"):
            STEPS[setting](client, episode, limit + 1)
        client.end_episode(episode)


def test_a_message_that_is_too_large_is_refused_before_it_is_read(address):
    with raw_socket(address) as raw:
        raw.sendall(b"POST /v1 HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n")
        (response := http.client.HTTPResponse(raw)).begin()
        assert response.status == 413 and b"limits.message_bytes" in response.read()
    with raw_socket(address) as raw:
        raw.sendall(b"POST /v1 HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n")
        raw.sendall((b"10000\r\n" + bytes(2**16) + b"\r\n") * 17)
        assert b" 413 " in raw.recv(1000)
    with raw_websocket(address) as raw:
        raw.sendall(b"\x82\xff" + (2**40).to_bytes(8) + bytes(4))
        assert b"limits.message_bytes" in raw.makefile("rb").read()
    with connect(address.replace("http", "ws") + "/v1", proxy=None) as websocket:
        with pytest.raises(ConnectionClosed, match="limits.message_bytes"):
            websocket.send(" " * (2**20 + 1))
            websocket.recv(60)


def test_the_python_client_names_the_limit_on_size(address):
    with longrein.PolicyClient(address) as client:
        with pytest.raises(longrein.CallRefused, match="limits.message_bytes"):
            client.log_returns(client.start_episode(), {}, {"a": {"text": "x" * 2**20}})
    policies = {"all": {"observation": BOX, "action": TWO, "agents": ["x" * 2**20]}}
    with pytest.raises(longrein.LongreinError, match="limits.message_bytes"):
        longrein.PolicyClient(address, policies=policies)


@pytest.mark.parametrize("depth", [100, 400, 900, 950, 200_000])
def test_deep_nesting_is_refused(depth, address):
    space = (
        '{"type": "tuple", "spaces": [' * (min(depth, 9000) // 2)
        + json.dumps(TWO)
        + "]}" * (min(depth, 9000) // 2)
    )
    hello = (
        f'{{"type": "hello", "version": 1, "action_space": {space}, "observation_space": {space}}}'
    )
    assert post(address, hello.encode())[0] == 400
    with HttpClient(address) as client:
        episode, deep = client.start_episode(), '{"a":' * depth + "1" + "}" * depth
        call = f'{{"call": "log_returns", "episode": "{episode}", "reward": {{}}, "info": {deep}}}'
        request = (
            f'{{"type": "request", "session": "{client.session}", "seq": 9, "calls": [{call}]}}'
        )
        for _ in range(2):
            status, answer = post(address, request.encode())
            assert status in (400, 413) and "(limits." in str(answer)


def test_connections(address):
    with contextlib.ExitStack() as clients:
        with pytest.raises(longrein.LongreinError, match="limits.connections"):
            for _ in range(LIMITS["connections"]):
                clients.enter_context(longrein.PolicyClient(address))
        status, answer = post(address, {"type": "hello", "version": 1})
        assert status == 400 and "limits.connections" in answer["message"]
    longrein.PolicyClient(address).close()


def test_a_client_that_never_reads_is_held_up_and_fills_no_memory(address, capped):
    message = json.dumps({"type": "x" * 100}).encode()
    frames = (bytes([0x81, 0x80 | len(message)]) + bytes(4) + message) * 1000
    memory = psutil.Process(capped.pid).memory_info
    with raw_websocket(address) as raw:
        before = memory().rss
        raw.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(2000):
                raw.sendall(frames)
        longrein.PolicyClient(address).close()
        assert memory().rss - before < 50 * 2**20


def test_silent_sockets_crowd_out_neither_simulators_nor_files(address, capped):
    with contextlib.ExitStack() as sockets:
        for number in range(FILES + 100):
            sockets.enter_context(raw_socket(address)).sendall(b"POST /v1 HT" * (number % 2))
        with longrein.PolicyClient(address) as client:
            client.end_episode(episode := client.start_episode())
        until(lambda: episode in [row["episode_id"] for row in table(capped.run, "episodes")])


def test_the_systems_limit_on_files_is_named(address):
    with contextlib.ExitStack() as sockets:
        for _ in range(FILES):
            raw = sockets.enter_context(raw_socket(address))
            raw.sendall(b"GET /none HTTP/1.1\r\nHost: localhost\r\n\r\n")
            if b" 404 " not in (answer := raw.recv(1000)):
                break
        assert b"ulimit -n" in answer


def test_the_oldest_silent_socket_is_closed_first(run, monkeypatch):
    monkeypatch.setattr(door, "MOST_STRANGERS", 3)
    with serving(run, SCRIPTED) as trainer, contextlib.ExitStack() as sockets:
        simulator = sockets.enter_context(raw_websocket(trainer.address))
        oldest, *_ = [sockets.enter_context(raw_socket(trainer.address)) for _ in range(4)]
        assert oldest.recv(1) == b""
        simulator.sendall(b"\x81\x80" + bytes(4))
        assert b"malformed" in simulator.recv(1000)


def test_a_client_that_hangs_up_halfway_leaves_no_trace(address):
    with raw_socket(address) as raw:
        raw.sendall(b"POST /v1 HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert post(address, b"{}")[0] == 400
    with raw_socket(address) as raw:
        raw.sendall(bytes(range(256)))
        assert b" 400 " in raw.recv(100)
