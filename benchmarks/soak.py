"""Hold hundreds of simulators on one learning trainer, kill them at random, and audit the run.

    python benchmarks/soak.py [--simulators 500] [--steps 10_000_000]

It fails unless the books balance exactly and the trainer's memory after warm-up grows by less than
10%. At full size it writes its figures into docs/reliability.md. Linux and macOS only.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import platform
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import psutil
from pages import publish

import longrein

SIMULATORS, STEPS = 500, 10_000_000
PROCESSES, THREADS, AGENTS, LENGTH = 5, 2, 40, 25
KILLS = 40
WARM_UP, MOST_GROWTH = 0.2, 0.1
NAMES = [f"agent_{index}" for index in range(AGENTS)]


def simulate(count: int, folder: Path) -> None:
    """One process: `count` clients, each with its own connection and episode, taking turns."""
    stem = folder / f"{os.getpid()}-{time.time_ns()}"
    acknowledged = open(f"{stem}.acknowledged", "ab", buffering=0)  # noqa: SIM115
    latencies = open(f"{stem}.latencies", "ab", buffering=0)  # noqa: SIM115

    def one_simulator(client, draws):
        """Yields after each request for actions. An agent is paid for guessing a sign."""
        while True:
            episode, total, waits = client.start_episode(), 0, []
            length = int(draws.integers(1, 2 * LENGTH))
            for _ in range(length):
                seen = draws.standard_normal((AGENTS, 4), np.float32)
                observations, began = dict(zip(NAMES, seen)), time.perf_counter()
                actions = client.get_action(episode, observations)
                waits.append(time.perf_counter() - began)
                signs = (seen[:, 0] > 0).tolist()
                rewards = {name: float(actions[name] == s) for name, s in zip(NAMES, signs)}
                client.log_returns(episode, rewards)
                total += sum(rewards.values())
                yield
            client.end_episode(episode)
            acknowledged.write(f"{episode},{length},{total}\n".encode())
            latencies.write(np.float32(waits).tobytes())

    def take_turns(thread: int) -> None:
        draws = np.random.default_rng([os.getpid(), thread])
        turns = [
            one_simulator(longrein.PolicyClient(), draws) for _ in range(thread, count, THREADS)
        ]
        for turn in itertools.cycle(turns):
            next(turn)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(take_turns, range(THREADS)))


def settings_for(simulators: int, folder: Path) -> dict:
    count = str(-(-simulators // PROCESSES))
    spaces = {"observation": {"type": "box", "shape": [4]}, "action": {"type": "discrete", "n": 2}}
    return {
        "record": True,
        "server": {"port": 0},
        "simulator": {
            "command": [sys.executable, __file__, "--simulate", count, str(folder)],
            "count": PROCESSES,
            "max_failures": KILLS,
        },
        "policies": {"all": spaces},
        "algorithm": {"batch_size": 8192, "minibatch_size": 1024, "epochs": 2},
    }


def latest_row(run: Path) -> dict:
    path = run / "trial_0" / "result.json"
    if not path.exists():
        return {}
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**16))
        lines = file.read().split(b"\n")[:-1]
    return json.loads(lines[-1]) if lines else {}


def simulator_processes(trainer: psutil.Process) -> list[psutil.Process]:
    def simulates(process):
        try:
            return "--simulate" in process.cmdline()
        except psutil.Error:
            return False

    return list(filter(simulates, trainer.children()))


def connections(run: Path) -> int:
    port = (run / "address.txt").read_text().strip().rpartition(":")[2]
    with socket.create_connection(("127.0.0.1", int(port))) as server:
        server.sendall(b"GET /page/live HTTP/1.0\r\nHost: localhost\r\n\r\n")
        live = json.loads(server.makefile("rb").read().partition(b"\r\n\r\n")[2])
    return sum(simulator["connected"] for simulator in live["simulators"])


def watch(trainer: psutil.Popen, run: Path, steps: int, kills: int, seed: int) -> dict:
    """Until the steps are taken: sample the memory and the connections, and kill."""
    draws = random.Random(seed)
    moments = sorted(draws.uniform(0.02, 0.98) * steps for _ in range(kills))
    memory, connected, killed = [], [], 0
    while (taken := latest_row(run).get("steps_accepted", 0)) < steps:
        assert trainer.poll() is None, "the trainer has ended"
        if taken:
            memory.append((taken / steps, trainer.memory_info().rss))
            connected.append(connections(run))
        if killed < kills and taken >= moments[killed] and (alive := simulator_processes(trainer)):
            draws.choice(alive).kill()
            killed += 1
        time.sleep(0.5)
    return {"memory": memory, "connected": connected, "killed": killed}


def audit(run: Path, folder: Path) -> dict:
    """Three counts that are made apart must agree: the books, the tables and the recording."""
    row = latest_row(run)
    books = {part: row[f"steps_{part}"] for part in ("trained", "waiting", "untrained", "dropped")}
    with (run / "trial_0" / "episodes.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    listed = {r["episode_id"]: (r["status"], int(r["length"]), float(r["reward"])) for r in rows}
    recorded, recorded_steps = {}, 0
    for episode in longrein.read_episodes(run):
        rewards = [agent.rewards for agent in episode.agents.values()]
        recorded[episode.id] = (episode.status, episode.length, sum(r.sum() for r in rewards))
        recorded_steps += sum(map(len, rewards))
    lines = [
        line.split(",")
        for path in folder.glob("*.acknowledged")
        for line in path.read_text().splitlines()
    ]
    # Once the run has stopped, end_episode does nothing, and its episode is `interrupted`.
    ended = {
        name: ("completed", int(n), float(total))
        for name, n, total in lines
        if listed[name][0] != "interrupted"
    }
    checks = {
        "the books balance": row["steps_accepted"] == sum(books.values()),
        "the recording holds every step": row["steps_accepted"] == recorded_steps,
        "episodes.csv holds every request": row["timesteps_total"]
        == sum(n for _, n, _ in listed.values()),
        "no episode is listed twice": len(listed) == len(rows),
        "the recording agrees with episodes.csv": recorded == listed,
        "every acknowledged episode is listed": bool(ended) and ended.items() <= listed.items(),
    }
    return {"row": row, "books": books, "acknowledged": len(ended), "checks": checks}


def figures(seen: dict, audited: dict, folder: Path, seconds: float) -> str:
    """The table for the page. It adds the check on memory to the audit's."""
    row, books, checks = audited["row"], audited["books"], audited["checks"]

    def megabytes(start, stop):
        return np.median([rss for share, rss in seen["memory"] if start <= share < stop]) / 2**20

    warm, last = megabytes(WARM_UP, WARM_UP + 0.1), megabytes(0.9, 1)
    checks["memory grows by less than 10%"] = last < warm * (1 + MOST_GROWTH)
    peak = max(rss for _, rss in seen["memory"]) / 2**20
    waits = np.concatenate([np.fromfile(path, np.float32) for path in folder.glob("*.latencies")])
    percentiles = [f"p{p:g} {1000 * np.percentile(waits, p):.1f}" for p in (50, 90, 99, 99.9)]
    failed = [check for check, passed in checks.items() if not passed]
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    connected, abandoned = seen["connected"], row["episodes_abandoned"]
    lines = {
        "Machine": f"{os.cpu_count()} cores for the trainer and all simulators; {system}",
        "Simulators connected": f"{max(connected)} at most, {np.median(connected):.0f} typically",
        "Agents' steps": f"{row['steps_accepted']:,} in {seconds:.0f} s",
        "Requests for actions": f"{row['timesteps_total']:,}",
        "Processes killed": f"{seen['killed']}, which left {abandoned:,} episodes abandoned",
        "Episodes acknowledged": f"{audited['acknowledged']:,}",
        "Books": " + ".join(f"{count:,} {part}" for part, count in books.items()),
        "Trainer's memory": f"{warm:.0f} MiB after warm-up, {last:.0f} MiB at the end "
        f"({last / warm - 1:+.1%}), {peak:.0f} MiB at most",
        "`get_action`, in ms": ", ".join([*percentiles, f"longest {1000 * waits.max():.0f}"]),
        "Checks": f"**failed:** {'; '.join(failed)}" if failed else f"all {len(checks)} passed",
    }
    return "| Figure | Result |\n|---|---|\n" + "".join(
        f"| {k} | {v} |\n" for k, v in lines.items()
    )


def soak(simulators: int, steps: int, seed: int, folder: Path) -> bool:
    run, settings = folder / "run", folder / "soak.toml"
    settings.write_bytes(msgspec.toml.encode(settings_for(simulators, folder)))
    command = [sys.executable, "-m", "longrein", "train", settings, "--out", run, "--quiet"]
    trainer, began = psutil.Popen(command, stdout=subprocess.DEVNULL), time.monotonic()
    try:
        seen = watch(trainer, run, steps, max(2, KILLS * steps // STEPS), seed)
        seconds = time.monotonic() - began
        trainer.send_signal(signal.SIGTERM)
        assert trainer.wait(300) == 0
    finally:
        if trainer.poll() is None:
            trainer.kill()
    audited = audit(run, folder)
    audited["checks"]["all simulators were connected at once"] = (
        max(seen["connected"]) >= simulators
    )
    print(table := figures(seen, audited, folder, seconds))
    if simulators >= SIMULATORS and steps >= STEPS:
        publish("reliability.md", "soak", table)
    return all(audited["checks"].values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulators", type=int, default=SIMULATORS)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--simulate", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.simulate:
        with contextlib.suppress(longrein.TrainingFinished):
            simulate(int(options.simulate[0]), Path(options.simulate[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not soak(options.simulators, options.steps, options.seed, Path(folder)))


if __name__ == "__main__":
    main()
