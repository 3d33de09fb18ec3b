"""A proxy cuts the connection before, inside and after each message of an episode in turn."""

import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import socket
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from paths import WIRE_PATHS, HttpClient
from reliability.trainers import SCRIPTED, TrainerProcess
from runs import BOX, ZERO, books_balance, column, results, serving, table, until

import longrein

ACTION = {"type": "box", "shape": [1], "low": -9, "high": 9}
SETTINGS = {
    "record": True,
    "policies": {"all": {"observation": BOX, "action": ACTION, "frozen": True}},
    "model": {"hidden": [8]},
}


def messages(stream):
    """Whole HTTP messages and, after an upgrade, whole WebSocket frames."""
    head = b""
    while b"upgrade: websocket" not in head.lower():
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (line := stream.readline()):
                return
            head += line
        length = re.search(rb"(?i)content-length: (\d+)", head)
        yield head + stream.read(int(length[1]) if length else 0)
    while len(start := stream.read(2)) == 2:
        longer = stream.read({126: 2, 127: 8}.get(start[1] & 127, 0))
        length = int.from_bytes(longer) if longer else start[1] & 127
        yield start + longer + stream.read(length + 4 * (start[1] >> 7))


class Proxy:
    """Passes on only `share` of message number `victim`, counting both ways, and hangs up."""

    def __init__(self, address, victim=None, share=0, port=0):
        self._port, self._victim, self._share = urlsplit(address).port, victim, share
        self._numbers, self.has_cut = itertools.count(), False
        self._listener = socket.create_server(("127.0.0.1", port))
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._port)),
                )
                for way in (ends, ends[::-1]):
                    threading.Thread(target=self._relay, args=way, daemon=True).start()

    def _relay(self, source, sink):
        with source, source.makefile("rb") as stream, contextlib.suppress(OSError):
            for message in messages(stream):
                if next(self._numbers) == self._victim:
                    self.has_cut = True
                    source.shutdown(socket.SHUT_RDWR)  # First, so that no answer gets back.
                    sink.sendall(message[: int(len(message) * self._share)])
                    break
                sink.sendall(message)
            sink.shutdown(socket.SHUT_RDWR)


class RetryingHttpClient(HttpClient):
    """Does as docs/protocol.md says: with no answer, it sends the same message again."""

    def __init__(self, address):
        self._connection, self.seq = http.client.HTTPConnection(urlsplit(address).netloc), 0
        self.session = self._post({"type": "hello", "version": 1})["session"]

    def __exit__(self, *details):
        self._post({"type": "bye", "session": self.session})
        self._connection.close()

    def send(self, *calls):
        self.seq += 1
        reply = self._post(
            {"type": "request", "session": self.session, "seq": self.seq, "calls": calls}
        )
        assert reply.keys() == {"type", "seq", "results"}
        return reply["results"][-1]

    def _post(self, message):
        for _ in range(3):
            try:
                self._connection.request("POST", "/v1", json.dumps(message).encode())
                return json.load(self._connection.getresponse())
            except (OSError, ValueError, http.client.HTTPException):
                self._connection.close()
        raise AssertionError("no answer")


def play(path, address):
    """Returns the actions that each agent took."""
    with (
        RetryingHttpClient(address)
        if path == "http"
        else longrein.PolicyClient(address, path) as client
    ):
        episode = client.start_episode("e")
        first = client.get_action(episode, {"a": [1, 1], "b": [2, 2]})
        client.log_returns(episode, {"a": 1, "b": 2}, {"a": {"note": 1}})
        client.log_metric(episode, "count", 1, None, "sum")
        client.log_action(episode, {"b": [3, 3]}, {"b": [0.5]})
        client.log_returns(episode, {"a": 4, "b": 8})
        client.end_agent(episode, "b", [4, 4], True)
        client.log_media(episode, "plan", [1, 2, 3])
        second = client.get_action(episode, {"a": [5, 5], "c": [6, 6]})
        client.log_returns(episode, {"a": 16, "c": 32})
        client.end_episode(episode)
    taken = {"a": [first["a"], second["a"]], "b": [first["b"], [0.5]], "c": [second["c"]]}
    return {agent: np.float32(actions).tolist() for agent, actions in taken.items()}


def recording(run, *fields):
    return [
        {
            agent: [np.asarray(getattr(steps, f)).tolist() for f in fields]
            for agent, steps in e.agents.items()
        }
        for e in longrein.read_episodes(run)
    ]


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_a_cut_at_any_message_leaves_the_recording_as_without_it(path, tmp_path):
    cut, whole, taken = tmp_path / "cut", tmp_path / "whole", []
    with serving(cut, SETTINGS) as trainer:
        for share in (0, 0.5, 1):
            for victim in itertools.count():
                with contextlib.closing(Proxy(trainer.address, victim, share)) as proxy:
                    taken.append(play(path, proxy.address))
                if not proxy.has_cut:
                    break
            assert victim >= 14
    with serving(whole, SETTINGS) as trainer:
        for _ in taken:
            play(path, trainer.address)

    fields = ["t", "obs", "rewards", "next_obs", "terminated", "truncated", "infos"]
    fields += [] if path == "local" else ["actions"]  # A local client draws its own.
    assert recording(cut, *fields) == recording(whole, *fields)
    assert recording(cut, "actions") == [{a: [own] for a, own in e.items()} for e in taken]
    assert column(cut, "episodes", "reward") == [63] * len(taken)
    assert column(cut, "episodes", "custom_metrics/count") == [1] * len(taken)
    assert len(list(cut.glob("trial_0/media/*/*"))) == len(taken)
    assert books_balance(last := results(cut)[-1]) and last["steps_accepted"] == 5 * len(taken)


def test_no_call_hangs_on_a_frozen_or_dead_server(run):
    with TrainerProcess(run, SCRIPTED) as trainer:
        client = longrein.PolicyClient(trainer.address, timeout=0.1, connect_timeout=60)
        episode = client.start_episode()
        client.get_action(episode, {"a": ZERO})
        client.log_returns(episode, {"a": 1})
        os.kill(trainer.pid, signal.SIGSTOP)
        threads = Path(f"/proc/{trainer.pid}/task")
        until(lambda: all("(stopped)" in (t / "status").read_text() for t in threads.iterdir()))
        with pytest.raises(longrein.ConnectionFailed, match="no answer"):
            client.get_action(episode, {"a": ZERO})
        os.kill(trainer.pid, signal.SIGCONT)
        # The frozen server had the request all along, and runs it once though it is made again.
        client.get_action(episode, {"a": ZERO})
        client.end_episode(episode)
        (row,) = trainer.until(lambda: table(run, "episodes"))
        assert (row["length"], float(row["reward"])) == ("2", 1)

        episode = client.start_episode()
        trainer.kill()
        with pytest.raises(longrein.ConnectionFailed, match="no answer"):
            client.end_episode(episode)
        client.close()


def test_a_call_that_raised_for_want_of_a_server_counts_once_when_made_again(run):
    with serving(run, SCRIPTED) as trainer:
        proxy = Proxy(trainer.address)
        with longrein.PolicyClient(proxy.address, timeout=0, connect_timeout=60) as client:
            client.get_action(episode := client.start_episode(), {"a": ZERO})
            proxy.close()
            client._session._socket.socket.shutdown(socket.SHUT_RDWR)
            paid = 0
            with pytest.raises(longrein.ConnectionFailed):
                while paid < 100_000:  # Until so many wait that they must be sent.
                    client.log_returns(episode, {"a": 1})
                    paid += 1
            proxy = Proxy(trainer.address, port=urlsplit(proxy.address).port)
            client.log_returns(episode, {"a": 1})
            client.end_episode(episode)
        proxy.close()
    assert column(run, "episodes", "reward") == [paid + 1]


def test_a_busy_server_is_not_taken_for_a_dead_one(run):
    class Slow(longrein.Callbacks):
        def on_episode_end(self, episode, trial):
            time.sleep(7)  # The client would give up on two silences of 3 s.

    with serving(run, SCRIPTED, Slow) as trainer:
        with longrein.PolicyClient(trainer.address, timeout=0, connect_timeout=60) as client:
            client.get_action(episode := client.start_episode(), {"a": ZERO})
            client.end_episode(episode)
            assert trainer.status().trials[0].episodes == 1


def test_a_simulator_that_was_given_up_hears_which_episodes_it_lost(run):
    with serving(run, SCRIPTED | {"server": {"abandon_after_seconds": 0}}) as trainer:
        with longrein.PolicyClient(trainer.address) as client:
            first, second = client.start_episode(), client.start_episode()
            client.get_action(first, {"a": ZERO})
            client._session._socket.socket.shutdown(socket.SHUT_RDWR)
            until(lambda: len(table(run, "episodes")) == 2)
            for episode in (first, second):
                with pytest.raises(longrein.EpisodeLost, match=episode):
                    client.end_episode(episode)
            client.get_action(client.start_episode(first), {"a": ZERO})
            client.end_episode(first)
    assert [row["status"] for row in table(run, "episodes")] == ["abandoned"] * 2 + ["completed"]
