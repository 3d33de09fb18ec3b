"""What logging, recording, reading back and reporting cost, and whether the cost stays flat.

Run `python benchmarks/logging_cost.py`. Figures are CPU time, the log's threads included.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from longrein.acting.roster import SOLE_AGENT, SOLE_POLICY, sole_layout
from longrein.ledger.records import EpisodeRecord, LifeRecord, Step
from longrein.reporting.log import TrialLog
from longrein.reporting.reading import read_episodes, read_steps
from longrein.spaces import Box, Discrete
from longrein.web.report import write_report

STEPS = 1_000_000
ITERATIONS = 10_000
LARGE_RUN = 1_000_000
LATE_KEY_EVERY = 50
LEAST_READ_RATE = 1e6
MOST_GROWTH = 1.5


def record(serial, length, metrics=None):
    life = LifeRecord(SOLE_AGENT, SOLE_POLICY, 0, length, float(length))
    facts = str(serial), serial, "completed", length, float(length), [life]
    return EpisodeRecord(*facts, timesteps=(serial + 1) * length, metrics=metrics or {})


def cartpole_like_steps(length, rng):
    rows = [row.tobytes() for row in rng.normal(size=(length + 1, 4)).astype(np.float32)]
    steps = []
    for t in range(length):
        step = Step(SOLE_AGENT, SOLE_POLICY, rows[t], action=rng.integers(2).tobytes())
        step.logp, step.reward, step.next_obs = -rng.random(), 1.0, rows[t + 1]
        step.t = step.index = t
        steps.append(step)
    return steps


def write(folder, length, recorded):
    """Seconds of CPU in all, and on the calling thread before the log is closed."""
    rng = np.random.default_rng(0)
    variety = [cartpole_like_steps(length, rng) for _ in range(40_000 // length)]
    log = TrialLog(folder, {})
    log.set_layout(sole_layout(Box((4,)), Discrete(2)))
    process, thread = time.process_time(), time.thread_time()
    for serial in range(STEPS // length):
        log.episode(record(serial, length), variety[serial % len(variety)] if recorded else None)
    thread = time.thread_time() - thread
    log.close()
    return time.process_time() - process, thread


def steps_a_second(count_steps):
    start = time.process_time()
    assert count_steps() == STEPS
    return STEPS / (time.process_time() - start)


def measure_recording(root, length):
    episodes = STEPS // length
    plain, plain_call = write(root / f"plain{length}", length, recorded=False)
    folder = root / f"recorded{length}"
    recorded, recorded_call = write(folder, length, recorded=True)
    arrays = steps_a_second(
        lambda: sum(
            min(len(e.obs), len(e.actions), len(e.rewards), len(e.next_obs), len(e.terminated))
            for e in read_episodes(folder)
        )
    )
    steps = steps_a_second(lambda: sum(map(len, read_steps(folder)[1])))
    print(f"episodes of {length} steps")
    print(f"  logging    {plain / episodes * 1e6:6.1f} us an episode", end="")
    print(f" ({plain_call / episodes * 1e6:.1f} in the call)")
    print(f"  recording  {(recorded - plain) / STEPS * 1e6:6.2f} us a step", end="")
    print(f" ({(recorded_call - plain_call) / STEPS * 1e6:.2f} in the call)")
    print(f"  read_episodes {arrays:12,.0f} steps/s, with five arrays of each episode")
    print(f"  read_steps    {steps:12,.0f} steps/s")
    return arrays >= LEAST_READ_RATE


def measure_flatness(folder, late_keys):
    log = TrialLog(folder, {})
    learner = {f"learner/{SOLE_POLICY}/figure{i}": i / 7 for i in range(15)}
    marks = []
    for iteration in range(ITERATIONS):
        if iteration % (ITERATIONS // 10) == 0:
            marks.append(time.process_time())
        for serial in range(10 * iteration, 10 * iteration + 10):
            log.episode(record(serial, 200, {"queue": serial / 3}), None)
        late = {f"late{iteration // LATE_KEY_EVERY}": 1.0} if late_keys else {}
        progress = {"timesteps_total": 2000 * (iteration + 1)}
        log.write_result(log.end_iteration() | learner | late | progress)
    marks.append(time.process_time())
    log.close()
    costs = np.diff(marks) / (ITERATIONS // 10) * 1e6
    keys = f"a new key every {LATE_KEY_EVERY}" if late_keys else "fixed keys"
    print(f"{ITERATIONS:,} iterations of 10 episodes, {keys}: us an iteration, by tenth")
    print("  " + " ".join(f"{cost:.0f}" for cost in costs))
    return costs[-3:].mean() <= MOST_GROWTH * costs[:3].mean()


def measure_a_large_run(run):
    log = TrialLog(run / "trial_0", {})
    for serial in range(LARGE_RUN):
        log.episode(record(serial, 20, {"queue": serial / 3}), None)
        if serial % (LARGE_RUN // ITERATIONS) == 0:
            log.write_result(log.end_iteration() | {"timesteps_total": log.timesteps})
    log.close()
    start = time.process_time()
    size = write_report(run).stat().st_size
    reported = time.process_time()
    TrialLog(run / "trial_0", {}).close()
    print(f"a run of {LARGE_RUN:,} episodes")
    print(f"  report  {reported - start:5.2f} s, {size / 1000:,.0f} kB")
    print(f"  resume  {time.process_time() - reported:5.2f} s")


def main():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        met = [measure_recording(root, length) for length in (20, 500)]
        met += [measure_flatness(root / f"flat{late}", late) for late in (False, True)]
        measure_a_large_run(root / "large")
    print("Every target is met." if all(met) else "A target is missed.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
