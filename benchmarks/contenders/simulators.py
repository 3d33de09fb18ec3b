"""Simulators that play through any PolicyClient, Longrein's or RLlib's, and time it."""

import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tasks
from work import WINDOW_SECONDS, Work, recent_mean

WARM_UP_SECONDS = 2.0


def steps_of(client: Any, work: Work, seed: int):
    """Play for ever. Yields how long each `get_action` took, and the finished episodes' rewards."""
    env, rewards = tasks.make(work.task), []
    env.reset(seed=seed)
    while True:
        episode, (observation, _), total, over = client.start_episode(), env.reset(), 0.0, False
        while not over:
            asked = time.perf_counter()
            action = client.get_action(episode, observation)
            answered = time.perf_counter()
            observation, reward, terminated, truncated, _ = env.step(action)
            if work.step_seconds:
                time.sleep(max(0.0, answered + work.step_seconds - time.perf_counter()))
            client.log_returns(episode, reward)
            total, over = total + reward, terminated or truncated
            yield answered - asked, rewards
        rewards.append(total)
        if truncated and not terminated and hasattr(client, "end_agent"):
            client.end_episode(episode, observation, truncated=True)
        else:  # RLlib's client has no way to say that an episode was truncated.
            client.end_episode(episode, observation)


def steps_to_score(client: Any, work: Work) -> int:
    episodes = 0
    for steps, (_, rewards) in enumerate(steps_of(client, work, work.seed)):
        if len(rewards) > episodes and work.is_reached(recent_mean(rewards)):
            return steps
        episodes = len(rewards)
    raise AssertionError("play never ends")


def play_together(connect: Callable[[], Any], work: Work) -> dict[str, float]:
    """One process for each client. Once all have had an action, they warm up, then are timed."""
    forks = multiprocessing.get_context("fork")
    ready, results = forks.Barrier(work.clients), forks.Queue()

    def simulate(index: int) -> None:
        steps, trips = steps_of(connect(), work, 1000 * work.seed + index), []
        next(steps)
        ready.wait()
        opens = time.perf_counter() + WARM_UP_SECONDS
        for trip, _ in steps:
            elapsed = time.perf_counter() - opens
            if elapsed > WINDOW_SECONDS:
                break
            if elapsed > 0:
                trips.append(trip)
        results.put(trips)
        for _ in steps:  # The load stays until the last client's window has closed.
            pass

    for index in range(work.clients):
        forks.Process(target=simulate, args=[index], daemon=True).start()
    trips = np.concatenate([results.get() for _ in range(work.clients)])
    median, slow = 1e6 * np.percentile(trips, [50, 99])
    return {"rate": len(trips) / WINDOW_SECONDS, "median_us": median, "p99_us": slow}
