"""Show that one long episode, and one with many agents, take time linear in their size.

    python benchmarks/soak_sizes.py [--scale 1]

Each is played at a tenth of its size and in full, over a socket, and is recorded and learned from.
The time is this process's CPU time, client and trainer together, up to the run's last file. It
fails if a step costs twice as much in full. At scale 1 it writes into docs/reliability.md.
"""

import argparse
import itertools
import sys
import tempfile
import threading
import time

import numpy as np
from pages import publish

import longrein

SPACES = {"observation": {"type": "box", "shape": [4]}, "action": {"type": "discrete", "n": 2}}
SETTINGS = {
    "record": True,
    "server": {"port": 0},
    "policies": {"all": SPACES},
    "algorithm": {"epochs": 1},
}
SEEN = itertools.cycle(np.random.default_rng(0).standard_normal((7, 4), np.float32))
ROUNDS = 100


def alone(client, episode, steps):
    for _ in range(steps):
        client.get_action(episode, {0: next(SEEN)})
        client.log_returns(episode, {0: 1.0})
        client.log_metric(episode, "load", 1.0)
    return steps


def together(client, episode, agents):
    for _ in range(ROUNDS):
        client.get_action(episode, dict.fromkeys(range(agents), next(SEEN)))
        client.log_returns(episode, dict.fromkeys(range(agents), 1.0))
    return ROUNDS * agents


def in_turn(client, episode, agents):
    for last in [False] * (ROUNDS - 1) + [True]:
        for agent in range(agents):
            client.get_action(episode, {agent: next(SEEN)})
            client.log_returns(episode, {agent: 1.0}, None, {agent: last})
    return ROUNDS * agents


def microseconds_a_step(play, size):
    with tempfile.TemporaryDirectory() as run:
        trainer = longrein.Trainer(SETTINGS, run, quiet=True)
        (learning := threading.Thread(target=trainer.run, daemon=True)).start()
        with longrein.PolicyClient(trainer.address, "local") as client:
            warm_up = client.start_episode()
            together(client, warm_up, 64)  # Over two batches, so the update has been compiled.
            client.end_episode(warm_up)
            began, episode = time.process_time(), client.start_episode()
            steps = play(client, episode, size)
            client.end_episode(episode)
        trainer.stop()
        learning.join()
        seconds = time.process_time() - began
        *_, recorded = longrein.read_episodes(run)
        assert sum(map(len, recorded.agents.values())) == recorded.total_reward == steps
    return 1e6 * seconds / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1)
    scale, linear = parser.parse_args().scale, True
    table = "| One episode of | CPU µs a step, at a tenth of the size | in full |\n|---|---|---|\n"
    for what, play, size in [
        ("steps", alone, 1_000_000),
        (f"agents that act together {ROUNDS} times", together, 1000),
        (f"agents that take {ROUNDS} turns each", in_turn, 1000),
    ]:
        size = int(size * scale)
        small, full = microseconds_a_step(play, size // 10), microseconds_a_step(play, size)
        table += f"| {size:,} {what} | {small:.0f} | {full:.0f} |\n"
        linear &= full < 2 * small
    print(table)
    if scale == 1:
        publish("reliability.md", "sizes", table)
    sys.exit(not linear)


if __name__ == "__main__":
    main()
