"""A real Ray cluster on loopback, whose nodes cannot see the driver's files."""

import os
import secrets
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from runs import until

HEAD, OTHER = "127.0.0.2", "127.0.0.3"
_HIDING = 'mount -t tmpfs hidden "$0" && exec "$@"'
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}


class Cluster:
    """Each node is in a mount namespace where an empty folder covers `hidden`."""

    def __init__(self):
        interfaces = [name for _, name in socket.if_nameindex()]
        if interfaces != ["lo"]:
            raise RuntimeError(
                f"Ray probes outside addresses as it starts, and this network has {interfaces}: "
                "run the tests in a network namespace that has only loopback"
            )
        self._folder = Path(tempfile.mkdtemp(prefix="lr"))  # Short, for Ray's socket paths.
        self.hidden, self.scratch = self._folder / "hidden", self._folder / "scratch"
        self.hidden.mkdir()
        self.scratch.mkdir()
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        """A driver needs these variables too."""
        self.address, self._nodes = f"{HEAD}:6379", {}

    def start_head(self):
        head = ["--head", "--port=6379", "--include-dashboard=false", "--no-monitor"]
        self._start(HEAD, *head, f"--temp-dir={self._folder}")

    def start_other(self):
        self._start(OTHER, f"--address={self.address}", "--min-worker-port=21000")

    def kill(self, node):
        """Everything on it at once, as a power cut does."""
        process = self._nodes.pop(node)
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        for signal in ("suspend", "kill"):
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    getattr(member, signal)()
        process.wait()

    def close(self):
        for node in list(self._nodes):
            self.kill(node)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, node, *options):
        ray = [sys.executable, "-um", "ray.scripts.scripts", "start", "--block", *options]
        ray += [f"--node-ip-address={node}", "--num-cpus=1", "--object-store-memory=100000000"]
        ray += [] if node == HEAD else ["--max-worker-port=21999"]
        log = self._folder / f"{node}.log"
        with log.open("w") as output:
            process = self._nodes[node] = psutil.Popen(
                ["unshare", "--mount", "sh", "-c", _HIDING, self.hidden, *ray],
                cwd=self.scratch,
                env=os.environ | _QUIET | self.credentials | {"TMPDIR": str(self.scratch)},
                stdout=output,
                stderr=output,
            )
        until(lambda: "runtime started" in log.read_text() or process.poll() is not None, 150)
        assert process.poll() is None, log.read_text()
