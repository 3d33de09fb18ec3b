"""`[simulator]`, with real processes. Each is a few lines that follow PRELUDE."""

import sys
import threading
import time

import psutil
import pytest
from reliability.trainers import SCRIPTED, TrainerProcess
from runs import serving, table, until

import longrein
from longrein.sources import launcher

# Plain HTTP and the standard library alone, so that one starts in a moment.
PRELUDE = """
import json, os, signal, socket, sys, time
NAME, INDEX = os.environ["LONGREIN_SIMULATOR"], int(os.environ["LONGREIN_SIMULATOR_INDEX"])
with open(f"{NAME}.pids", "a+") as file:
    print(os.getpid(), file=file)
    file.seek(0)
    LIFE = len(file.readlines())

def post(**message):
    body, port = json.dumps(message), int(os.environ["LONGREIN_ADDRESS"].rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port)) as server:
        server.sendall(
            f"POST /v1 HTTP/1.0\\r\\nAuthorization: Bearer {os.environ.get('LONGREIN_TOKEN')}\\r\\n"
            f"Host: localhost\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n{body}".encode()
        )
        return json.loads(server.makefile().read().partition("\\n\\n")[2])

def play(name=NAME, end=True):
    session = post(type="hello", version=1, name=name)["session"]
    calls = [{"call": "start_episode"}, {"call": "get_action", "observation": {"a": [0, 0]}}]
    calls += [{"call": "end_episode"}] * end
    post(type="request", session=session, seq=1, calls=[c | {"episode": NAME} for c in calls])
    end and post(type="bye", session=session)

def play_on(name=NAME):
    while True:
        play(name)
        time.sleep(0.05)

def start_stubborn_child():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with open("children.pids", "a") as file:
        print(os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "170"), file=file)
"""


@pytest.fixture
def simulating(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "_GRACE_SECONDS", 0.2)

    def settings(code, **options):
        (tmp_path / "my sim.py").write_text(PRELUDE + code)
        command = [sys.executable, "-S", "my sim.py"]
        return SCRIPTED | {"simulator": {"command": command, "cwd": str(tmp_path), **options}}

    return settings


def pids(run, name="simulator_0"):
    path = run.parent / f"{name}.pids"
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def train(run, settings, callbacks=None, **stop):
    longrein.train({"server": {"port": 0}, "stop": stop, **settings}, run, callbacks, quiet=True)


def test_simulators_get_the_address_and_token_and_their_output_is_kept(simulating, run):
    settings = simulating("print('I am', NAME); print('oh', file=sys.stderr); play_on()", count=2)
    with serving(run, settings | {"server": {"token": "secret"}}):
        until(lambda: len({row["episode_id"] for row in table(run, "episodes")}) == 2)
    for name in ("simulator_0", "simulator_1"):
        assert (run / "simulators" / f"{name}.log").read_text().startswith(f"I am {name}\noh\n")
        assert all(map(gone, pids(run, name)))


def test_one_that_plays_an_episode_and_leaves_is_started_again_quietly(simulating, run, capsys):
    train(run, simulating("play()", max_failures=1), episodes=4)
    assert len(pids(run)) >= 4 and "restarted" not in "".join(capsys.readouterr())


def test_one_that_dies_is_restarted_without_its_children(simulating, run, capsys):
    code = (
        "if LIFE == 1: start_stubborn_child(); play(end=False); os.kill(os.getpid(), 9)\nplay_on()"
    )
    with serving(run, simulating(code)):
        until(lambda: {r["status"] for r in table(run, "episodes")} == {"abandoned", "completed"})
        until(lambda: gone(*pids(run, "children")))
    assert "simulator_0 was ended by signal 9" in "".join(capsys.readouterr())


def test_one_that_keeps_failing_ends_the_run_however_well_the_others_do(simulating, run):
    code = "if INDEX: play(end=False); sys.exit(f'no licence, try {LIFE}')\nplay_on()"
    with pytest.raises(
        longrein.SimulatorError, match=r"(?s)simulator_1 .* 3 times.*no licence, try 3$"
    ):
        train(run, simulating(code, count=2, max_failures=3), seconds=60)
    assert len(pids(run)) == 1 and gone(*pids(run))
    assert longrein.Trainer.resume(run, overrides={"simulator": None}, quiet=True).close() is None


def test_the_pause_doubles_with_each_failure(simulating, run):
    code = "print(time.time()); sys.exit(1)"
    with pytest.raises(longrein.SimulatorError):
        train(run, simulating(code, max_failures=4))
    starts = [float(t) for t in (run / "simulators" / "simulator_0.log").read_text().split()]
    assert [b - a >= least for a, b, least in zip(starts, starts[1:], (0.2, 0.4, 0.8))] == [
        True
    ] * 3


@pytest.mark.parametrize("name, count", [("NAME", 2), ("'my own name'", 1)])
def test_one_that_freezes_is_restarted_after_the_step_timeout(name, count, simulating, run, capsys):
    code = f"if (INDEX, LIFE) == (0, 1): play({name}); os.kill(os.getpid(), signal.SIGSTOP)\n"
    code += f"play_on({name})"
    with serving(run, simulating(code, count=count, step_timeout_seconds=1.5)):
        until(lambda: len(pids(run)) == 2)
        assert gone(pids(run)[0]) and len(pids(run, "simulator_1")) == count - 1
    assert "simulator_0 sent nothing for 1.5 s" in "".join(capsys.readouterr())


def test_one_that_never_connects_times_out_too(simulating, run):
    with pytest.raises(longrein.SimulatorError, match="sent nothing for 0.2 s"):
        train(run, simulating("time.sleep(170)", step_timeout_seconds=0.02, max_failures=1))


@pytest.mark.parametrize("how", ["holds the request", "stalls"])
def test_waiting_for_the_server_is_not_held_against_a_simulator(how, simulating, run):
    slept = threading.Event()

    def sleep_once():
        if not slept.is_set():
            slept.set()
            time.sleep(2.5)

    class Slow(longrein.Callbacks):
        def on_episode_end(self, episode, trial):
            sleep_once()

    settings = simulating("play_on()", step_timeout_seconds=1.5)
    if how == "stalls":  # A script runs on the serving loop.
        policy = SCRIPTED["policies"]["all"] | {"script": lambda observation: sleep_once() or 0}
        settings["policies"] = {"all": policy}
    with serving(run, settings, None if how == "stalls" else Slow):
        until(lambda: len(table(run, "episodes")) >= 3)
        assert slept.is_set() and len(pids(run)) == 1


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_none_outlives_the_trainer(end, simulating, run):
    with TrainerProcess(
        run, simulating("start_stubborn_child(); play(); time.sleep(170)", count=2)
    ) as trainer:
        assert trainer.address
        trainer.until(lambda: len(table(run, "episodes")) == 2)
        family = [process.pid for process in psutil.Process(trainer.pid).children(recursive=True)]
        assert {*pids(run), *pids(run, "children")} <= set(family)
        getattr(trainer, end)()
        until(lambda: all(map(gone, family)))


def test_a_log_stays_bounded_and_keeps_the_latest_output(simulating, run, monkeypatch):
    monkeypatch.setattr(launcher, "_LOG_BYTES", 10_000)
    with pytest.raises(longrein.SimulatorError, match="last words$"):
        code = "print('chatter\\n' * 100_000); sys.exit('last words')"
        train(run, simulating(code, max_failures=2))
    assert sum(log.stat().st_size for log in (run / "simulators").iterdir()) <= 20_000


def test_a_command_that_cannot_start_is_named_and_leaves_nothing(run):
    before = psutil.Process().children()
    with pytest.raises(longrein.SettingsError, match="simulator.command: cannot start 'no such'"):
        train(run, SCRIPTED | {"simulator": {"command": ["no such"]}})
    assert not run.exists() and psutil.Process().children() == before
