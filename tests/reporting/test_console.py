import os
import pty
import sys
import threading
from pathlib import Path

import pytest

from longrein.reporting import console
from longrein.reporting.console import Console
from longrein.reporting.status import RunStatus, TrialStatus

MARKUP = "[bold]x[/nothing] :smile:"


def run(trials, quiet=False):
    """Wait for a simulator for three refreshes, and then train for three."""
    calls, done = [], threading.Event()

    def snapshot():
        calls.append(None)
        if len(calls) == 7:
            done.set()
        steps = 0 if len(calls) <= 3 else 1234
        rows = [
            TrialStatus(i, "running", 2, steps, 5, 1.5 + i, 0.25, {MARKUP: 0.001}, 7.0)
            for i in range(trials)
        ]
        return RunStatus(rows, "http://127.0.0.1:1", 1, None if steps else f"connect {MARKUP}")

    with Console(Path("out"), snapshot, quiet) as shown:
        shown.say(f"said {MARKUP}")
        shown.warn("agent \x1b[2J")
        if not quiet:
            done.wait()


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(console, "REFRESH_SECONDS", 0.001)


def test_plain_lines_repeat_nothing(capsys):
    run(trials=1)
    out, err = capsys.readouterr()
    *lines, progress = out.splitlines()
    assert sorted(lines) == ["Results go to out", f"connect {MARKUP}", f"said {MARKUP}"]
    assert all(part in progress for part in ("25%", "steps 1,234", "reward 1.5", "simulators 1"))
    assert err == "Warning: agent \\x1b[2J\n"


def test_quiet_only_warns(capsys):
    run(trials=1, quiet=True)
    assert tuple(capsys.readouterr()) == ("", "Warning: agent \\x1b[2J\n")


def test_a_terminal_gets_a_bar_and_a_table_in_which_text_is_not_markup(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    reader, writer = pty.openpty()
    with open(writer, "w", encoding="utf-8") as terminal, open(reader, encoding="utf-8") as screen:
        lines = []
        watcher = threading.Thread(target=lambda: lines.extend(iter(screen.readline, "END\n")))
        watcher.start()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal)
            run(trials=3)
        os.write(writer, b"\nEND\n")
        watcher.join()
    text = "".join(lines)
    assert all(part in text for part in ("━", "25%", "highest reward 3.5 (trial 2)", "0.001"))
    assert f"said {MARKUP}" in text and f"connect {MARKUP}" in text
    assert "\x1b[2J" not in text
