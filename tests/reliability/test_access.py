"""Who is let in. Nothing here listens beyond loopback."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from paths import HttpClient
from reliability.trainers import SCRIPTED, TrainerProcess
from runs import ZERO, column, serving, table, until

import longrein
from longrein.sources import access
from longrein.sources.settings import ServerSettings
from longrein.web.report import write_report

TOKEN = "a-token-that-must-stay-secret"
HELLO = b'{"type": "hello", "version": 1}'
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Version": "13",
}
DOORS = [
    ("POST", "/v1", {}), ("PUT", "/v1/", {}), ("GET", "/v1", UPGRADE), ("POST", "/", {}),
    ("GET", "/", {}), ("GET", "/page/live", {}), ("GET", "/page/results", {}),
    ("GET", "/page/episode/0/0", {}),
]  # fmt: skip


def ask(address, method, path, headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
    connection.request(method, path, None if method == "GET" else HELLO, headers)
    response = connection.getresponse()
    connection.close()
    return response


def refusals(address, headers):
    return {ask(address, method, path, own | headers).status == 403 for method, path, own in DOORS}


def short_lease(**server):
    return SCRIPTED | {"server": {"lease_seconds": 0, "rllib_clients": True, **server}}


def play(client):
    with client:
        client.get_action(episode := client.start_episode(), {"a": ZERO})
        client.end_episode(episode)


@pytest.mark.parametrize(
    "bound, needed",
    [("127.0.0.1", False), ("::1", False), ("0.0.0.0", True), ("::", True), ("192.0.2.7", True)],
)
def test_listening_beyond_loopback_makes_a_token(bound, needed, monkeypatch):
    class Unopened:
        def getsockname(self):
            return bound, 9900

    monkeypatch.setattr(access, "_listen", lambda host, port: Unopened())
    first, second = (access.Access(ServerSettings(host=bound)) for _ in range(2))
    assert bool(first.objection({"Host": "localhost:9900"}, None)) == needed
    if needed:
        assert len(first.token) >= 40 and first.objection({}, second.token)
        assert first.objection({"Host": "trainer:9900"}, first.token) is None


def test_a_token_from_the_environment_is_trimmed_or_refused(monkeypatch):
    monkeypatch.setenv("LONGREIN_TOKEN", TOKEN + "\r\n")
    made = access.Access(ServerSettings(port=0))
    made.socket.close()
    assert made.token == TOKEN
    monkeypatch.setenv("LONGREIN_TOKEN", "two wörds")
    with pytest.raises(longrein.SettingsError, match="LONGREIN_TOKEN"):
        access.Access(ServerSettings(port=0))


def test_every_door_needs_the_token(run):
    with serving(run, short_lease(token=TOKEN)) as trainer:
        for wrong in ("", "Bearer ", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", "Bearer \xff"):
            assert refusals(trainer.address, {"Authorization": wrong}) == {True}
        assert refusals(trainer.address, {"Authorization": f"Bearer {TOKEN}"}) == {False}
        for token, message in [
            (None, "needs its token"),
            ("guess", "token is wrong"),
            ("gü\ness", "token"),
        ]:
            with pytest.raises(longrein.LongreinError, match=message):
                longrein.PolicyClient(trainer.address, token=token)


def test_the_token_is_in_no_log_setting_or_report(run):
    population = {
        "size": 2,
        "scheduler": "pbt",
        "metric": "episode_reward_mean",
        "search": {"parameters.x": {"uniform": [0, 1]}},
    }
    with TrainerProcess(
        run, short_lease(token=TOKEN) | {"record": True, "population": population}
    ) as trainer:
        play(longrein.PolicyClient(trainer.address, token=TOKEN))
        assert ask(trainer.address, "GET", f"/?token={TOKEN}", {}).status == 200
        for broken in (f"GET /?token={TOKEN} HTTP/x", f"GET / HTTP/1.1\r\nAuthorization : {TOKEN}"):
            with socket.create_connection(("127.0.0.1", urlsplit(trainer.address).port)) as raw:
                raw.sendall(broken.encode() + b"\r\n\r\n")
                assert b" 400 " in raw.recv(100)
        assert trainer.stop() == 0
    write_report(run)
    files = [path for path in run.parent.rglob("*") if path.is_file()]
    assert {"config.toml", "params.json", "report.html", f"{run.name}.output"} <= {
        p.name for p in files
    }
    assert [path.name for path in files if TOKEN.encode() in path.read_bytes()] == ["token.txt"]
    assert (run / "token.txt").stat().st_mode & 0o077 == 0
    with longrein.Trainer.resume(run, quiet=True) as resumed:
        assert refusals(resumed.address, {}) == {True}
        play(longrein.PolicyClient(resumed.address, token=TOKEN))


def test_a_page_on_another_origin_can_neither_drive_nor_read(run):
    friend = "http://localhost:5173"
    with serving(run, short_lease(allowed_origins=[friend])) as trainer:
        address, port = trainer.address, urlsplit(trainer.address).port
        for origin in ("https://example.com", "null", "http://127.0.0.1:1", f"{friend}0"):
            assert refusals(address, {"Origin": origin}) == {True}
            assert (
                "Access-Control-Allow-Origin"
                not in ask(address, "OPTIONS", "/v1", {"Origin": origin}).headers
            )
        # A page whose own name has been pointed at this machine.
        for host in (f"example.com:{port}", "127.0.0.1.example.com", "localhost.example.com"):
            assert refusals(address, {"Host": host, "Origin": f"http://{host}"}) == {True}
            assert refusals(address, {"Host": host}) == {True}
        for origin in (address, friend):
            assert refusals(address, {"Origin": origin}) == {False}
        assert (
            ask(address, "POST", "/v1", {"Origin": friend}).headers["Access-Control-Allow-Origin"]
            == friend
        )


def certificate(folder, name):
    files = {"certificate": str(folder / "cert.pem"), "private_key": str(folder / "key.pem")}
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = [
        "-addext",
        f"subjectAltName={name}",
        "-out",
        files["certificate"],
        "-keyout",
        files["private_key"],
    ]
    subprocess.run(command.split() + more, check=True, capture_output=True)
    return files


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_client_verifies_tls_and_launched_simulators_trust_it(run, tmp_path, capfd):
    files = certificate(tmp_path, "IP:127.0.0.1")
    code = "import longrein, time; client = longrein.PolicyClient()\n"
    code += "client.end_episode(client.start_episode()); time.sleep(170)"
    with serving(
        run, SCRIPTED | {"server": files, "simulator": {"command": [sys.executable, "-c", code]}}
    ) as trainer:
        address, trusted = trainer.address, files["certificate"]
        with pytest.raises(longrein.ConnectionFailed, match="certificate is refused"):
            longrein.PolicyClient(address)
        with pytest.raises(longrein.ConnectionFailed, match="certificate is refused.*mismatch"):
            longrein.PolicyClient(address.replace("127.0.0.1", "localhost"), ca_file=trusted)
        with pytest.raises(longrein.ConnectionFailed):
            longrein.PolicyClient(address.replace("https", "http"), connect_timeout=0)
        play(longrein.PolicyClient(address, ca_file=trusted))
        until(lambda: len(table(run, "episodes")) == 2)
    assert "Traceback" not in capfd.readouterr().err


def test_a_session_cannot_touch_the_episodes_of_another(run):
    with (
        serving(run, SCRIPTED) as trainer,
        HttpClient(trainer.address) as owner,
        HttpClient(trainer.address) as other,
    ):
        owner.get_action(episode := owner.start_episode(), {"a": ZERO})
        for call, arguments in [(other.log_returns, [{"a": 9}]), (other.end_episode, [])]:
            with pytest.raises(longrein.CallRefused, match="this session has not started it"):
                call(episode, *arguments)
        owner.log_returns(episode, {"a": 1})
        owner.end_episode(episode)
    assert column(run, "episodes", "reward") == [1]


WATCHED = """
import sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0] if "get" in event else arguments[1][0]
        assert host == "127.0.0.1" or print("called out to", host)
    if event == "pickle.find_class":
        print("unpickled", arguments)
sys.addaudithook(watch)

import longrein
from reliability.trainers import LEARNING
from runs import play, serving
with serving(sys.argv[1], LEARNING | {"record": True}) as trainer:
    with longrein.PolicyClient(trainer.address, "local") as client:
        play(client, [1] * 3)
longrein.load_policy(sys.argv[1]).act([0, 0])
print([e.total_reward for e in longrein.read_episodes(sys.argv[1])])
"""


def test_nothing_calls_out_or_is_unpickled(run):
    """The hook stops such a call before it is made. It does not see those of C libraries."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, run], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "[3.0]\n", done.stderr
