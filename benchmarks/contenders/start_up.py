"""How long a short command takes from start to exit, and the most memory that it holds."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from work import Work, main, report

LONGREIN = str(Path(sys.executable).with_name("longrein"))
COMMANDS = {
    "numpy": ([sys.executable, "-c", "import numpy"], 0),
    "client": ([sys.executable, "-c", "from longrein import PolicyClient"], 0),
    "rllib-client": ([sys.executable, "-c", "import ray.rllib.env.policy_client"], 0),
    "help": ([LONGREIN, "--help"], 0),
    "mistake": ([LONGREIN, "train", "CartPole-v1", "--set", "algorithm.lrr=1"], 1),
}
"""Each command, and whether it is meant to fail."""
LEAST_SECONDS = 0.7


def start(work: Work) -> None:
    command, fails = COMMANDS[work.task]
    times = []
    while sum(times) < LEAST_SECONDS:
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        times.append(time.perf_counter() - started)
        if bool(status) != fails:
            raise SystemExit(f"{command} ended with status {status}")
    report(seconds=statistics.median(times), megabytes=usage.ru_maxrss / 1024)


if __name__ == "__main__":
    main(start)
