"""Run one contender on one piece of work, in a fresh process and a fresh folder."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from contenders.work import FIGURES_FILE, Work
from harness.peers import BENCHMARKS, Contender

Figures = dict[str, float]
MEMORY_EVERY_SECONDS = 0.5

# A starting Ray probes outside addresses, so it gets a network with nothing but loopback.
LOOPBACK_ONLY = [
    *["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])],
    *["sh", "-c", 'ip link set lo up && exec "$@"', "sh"],
]


class JobFailed(Exception):
    pass


class Job(NamedTuple):
    contender: Contender
    measure: str
    """A function of the contender's script."""
    work: Work
    needs: "Job | None" = None
    """Is run once beforehand, untimed."""
    cold: bool = False
    """Start with an empty compilation cache."""
    weigh: bool = False
    """Also find the peak memory of all its processes, counting shared pages once."""
    patience: float = 45.0
    """Seconds after which it has failed."""


class Runner:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._prepared: dict[Job, Path] = {}

    def run(self, job: Job, seed: int) -> Figures:
        return json.loads((self._finish(job, seed) / FIGURES_FILE).read_text())

    def _finish(self, job: Job, seed: int) -> Path:
        if job.needs and job.needs not in self._prepared:
            self._prepared[job.needs] = self._finish(job.needs, 0)
        contender, folder = job.contender, Path(tempfile.mkdtemp(dir=self._scratch))
        cache = folder if job.cold else self._scratch / contender.script
        if not contender.is_installed():
            raise JobFailed("it is not installed")
        command = [contender.python(), BENCHMARKS / "contenders" / f"{contender.script}.py"]
        prepared = str(self._prepared[job.needs]) if job.needs else None
        work = job.work._replace(seed=seed, prepared=prepared, launched=time.time())
        command += [job.measure, json.dumps(work._asdict())]
        with (folder / "output.txt").open("w") as output:
            process = subprocess.Popen(
                LOOPBACK_ONLY + command if contender.starts_ray else command,
                cwd=folder,
                env=self._environment(contender, folder, cache),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            peak = _wait(process, job)
        finally:
            for member in _session(process):
                with contextlib.suppress(psutil.Error):
                    member.send_signal(signal.SIGKILL)
            process.wait()
        figures = folder / FIGURES_FILE
        if not figures.exists():
            last = (folder / "output.txt").read_text(errors="replace").splitlines()[-12:]
            ending = f"no result within {job.patience:g} s" if process.returncode < 0 else "failed"
            raise JobFailed("\n    ".join([ending, *last]))
        if job.weigh:
            figures.write_text(json.dumps(json.loads(figures.read_text()) | {"megabytes": peak}))
        return folder

    def _environment(self, contender: Contender, folder: Path, cache: Path) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
        inherited.pop("JAX_COMPILATION_CACHE_DIR", None)
        if contender.lent_cache:
            inherited["JAX_COMPILATION_CACHE_DIR"] = str(cache / "compiled")
            inherited["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        return inherited | {
            "JAX_PLATFORMS": "cpu",
            "XDG_CACHE_HOME": str(cache),
            "CUDA_VISIBLE_DEVICES": "",
            "HOME": str(folder),  # RLlib writes its logs there.
            "RAY_TMPDIR": str(self._scratch),
            "RAY_USAGE_STATS_ENABLED": "0",
            "ORT_DISABLE_TELEMETRY": "1",
        }


def _wait(process: subprocess.Popen, job: Job) -> float:
    """Wait for the process or the end of patience. Returns the peak memory in megabytes."""
    deadline, peak = time.monotonic() + job.patience, 0.0
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(MEMORY_EVERY_SECONDS)
            break
        if job.weigh:
            peak = max(peak, sum(map(_megabytes, _session(process))))
    return peak


def _session(leader: subprocess.Popen) -> list[psutil.Process]:
    """Everything that the job has started, orphans included."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            if os.getsid(pid) == leader.pid:
                members.append(psutil.Process(pid))
    return members


def _megabytes(process: psutil.Process) -> float:
    try:
        return process.memory_full_info().pss / 2**20
    except psutil.Error:
        return 0.0
