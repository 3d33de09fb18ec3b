"""The clients in examples/other_languages, against a real server behind a faulty network."""

import csv
import http.client
import json
import os
import shutil
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import mean

import pytest

import longrein

EXAMPLES = Path(__file__).parents[2] / "examples" / "other_languages"
TOKEN = "a-secret"


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


@contextmanager
def faulty_network(address, lose_replies, lose_session):
    """Relays messages, counted from 1, but loses some replies, and closes the session once."""
    seen = []

    class Relay(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            seen.append(json.loads(body))
            if len(seen) == lose_session:
                self.forward(json.dumps({"type": "bye", "session": seen[-1]["session"]}))
            status, answer = self.forward(body)
            self.close_connection = len(seen) in lose_replies
            if not self.close_connection:
                self.send_response_only(status)
                self.send_header("Content-Length", len(answer))
                self.end_headers()
                self.wfile.write(answer)

        def forward(self, body):
            headers = {"Authorization": self.headers["Authorization"]}
            with closing(http.client.HTTPConnection(address.removeprefix("http://"))) as link:
                link.request("POST", self.path, body, headers)
                response = link.getresponse()
                return response.status, response.read()

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}", seen
        finally:
            relay.shutdown()


def play(command, settings, out, lose_replies, lose_session=None):
    """Train on the client until it leaves, and return the rows of episodes.csv."""
    settings = settings | {"server": {"port": 0, "token": TOKEN}}
    with (
        longrein.Trainer(settings, out, quiet=True) as trainer,
        faulty_network(trainer.address, lose_replies, lose_session) as (address, seen),
    ):
        given = {"LONGREIN_ADDRESS": address, "LONGREIN_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}
        client = subprocess.Popen(
            command, cwd=EXAMPLES, env=os.environ | given, stdout=subprocess.PIPE, text=True
        )
        try:
            threading.Thread(target=lambda: (client.wait(), trainer.stop())).start()
            trainer.run()
            output, _ = client.communicate(timeout=30)
        finally:
            client.kill()
    assert client.returncode == 0
    assert output.endswith("Training has finished.\n")
    assert all(seen[count - 1] == seen[count] for count in lose_replies)
    with open(out / "trial_0" / "episodes.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("command", "needs"),
    [(["node", "dispatcher.mjs"], "node"), (["java", "Dispatcher.java"], "javac")],
    ids=["javascript", "java"],
)
def test_the_client_learns_through_lost_replies_and_a_lost_session(command, needs, tmp_path):
    require(needs)
    algorithm = {"batch_size": 128, "minibatch_size": 64, "gamma": 0.5, "lr": 3e-3}
    settings = {"algorithm": algorithm, "max_lag": 0, "stop": {"episodes": 100}}
    # The replies to a start, an action and an ending are lost; later, the session, mid-episode.
    rows = play(command, settings, tmp_path / "run", lose_replies={2, 6, 15}, lose_session=20)
    completed = [row for row in rows if row["status"] == "completed"]
    assert [row["status"] for row in rows[:3]] == ["completed", "abandoned", "completed"]
    assert [row["length"] for row in completed] == ["10"] * 100
    # Random choices score 0.5, give or take 0.035 over these 200 jobs.
    assert mean(float(row["custom_metrics/chose_shorter"]) for row in completed[-20:]) > 0.75


def test_curl_alone_plays_episodes_with_rewards_1_and_2(tmp_path):
    require("sh", "curl")
    rows = play(["sh", "episodes.sh"], {"stop": {"episodes": 2}}, tmp_path / "run", {3})
    played = [(row["status"], row["length"], float(row["reward"])) for row in rows]
    assert played == [("completed", "2", 3)] * 2
