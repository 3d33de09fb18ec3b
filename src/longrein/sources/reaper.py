"""End simulators' process groups. Run as a script, it does so when the trainer is gone.

The script reads a line for each group that starts (`123`) or has been ended (`-123`). Its input
closes however the trainer ends, even by kill -9. It needs only the standard library.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable


def kill_group(group: int) -> None:
    _signal(group, getattr(signal, "SIGKILL", signal.SIGTERM))


def end_groups(
    groups: Iterable[int], grace: float, reap: Callable[[], object] = lambda: None
) -> None:
    """SIGTERM, and SIGKILL for what is left after `grace` seconds. `reap` clears zombies away."""
    left = [group for group in groups if _signal(group, signal.SIGTERM)]
    deadline = time.monotonic() + grace
    while left and time.monotonic() < deadline and sys.platform != "win32":
        time.sleep(0.01)
        reap()
        left = [group for group in left if _signal(group, 0)]
    for group in left:
        kill_group(group)


def _signal(group: int, number: int) -> bool:
    """Whether anything was there. Windows has no groups, so there it reaches the process alone."""
    try:
        (os.kill if sys.platform == "win32" else os.killpg)(group, number)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    living: set[int] = set()
    for number in map(int, sys.stdin):
        (living.add if number > 0 else living.discard)(abs(number))
    end_groups(living, float(sys.argv[1]))
