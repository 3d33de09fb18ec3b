"""Trainers to do harm to: cheap settings, and real processes that start quickly."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

from runs import BOX, TWO, until

import longrein


def always_zero(observation):
    return 0


SCRIPTED = {
    "policies": {"all": {"observation": BOX, "action": TWO, "script": f"{__name__}:always_zero"}}
}
"""Needs no network, so it starts in no time."""
LEARNING = {
    "spaces": {"observation": BOX, "action": TWO},
    "algorithm": {"batch_size": 64, "minibatch_size": 64, "epochs": 1},
    "model": {"hidden": [8]},
}

# Each trainer is forked from a process that has imported the libraries, and run nothing.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "longrein.running.front",
        "longrein.running.trainer",
        "longrein.algorithms.ppo",
        "pyarrow.parquet",
    ]
)


def _train(run, settings, output, caps):
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    for kind, most in caps.items():
        resource.setrlimit(kind, (most, most))
    try:
        longrein.train(settings, run) if settings else longrein.resume(run)
    except longrein.LongreinError as error:
        sys.exit(f"{type(error).__name__}: {error}")


class TrainerProcess:
    """Trains in a process of its own, under `caps` on resources. With no settings it resumes."""

    def __init__(self, run, settings=None, caps=None):
        self._address, self._output = Path(run, "address.txt"), Path(f"{run}.output")
        self._stale = self._address.exists() and self._address.stat().st_mtime_ns
        if settings:
            settings = {**settings, "server": {"port": 0, **settings.get("server", {})}}
        self._process = _FORKS.Process(
            target=_train, args=(run, settings, self._output, caps or {})
        )
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.kill()

    @property
    def address(self):
        return self.until(self._new_address)

    @property
    def output(self):
        return self._output.read_text()

    def until(self, condition):
        def met():
            assert self._process.is_alive(), self.output
            return condition()

        return until(met, 300)

    def kill(self):
        self._process.kill()
        return self.wait()

    def stop(self):
        os.kill(self.pid, signal.SIGTERM)
        return self.wait()

    def wait(self):
        self._process.join(120)
        return self._process.exitcode

    def _new_address(self):
        try:
            return (
                self._address.stat().st_mtime_ns != self._stale
                and self._address.read_text().strip()
            )
        except FileNotFoundError:
            return None
