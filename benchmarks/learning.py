"""Check that the default settings learn: python benchmarks/learning.py [TASK ...] [--seeds 0 1].

Each seed trains through the public API. Its score is the final policy's, acting greedily on
episodes that training never saw. Other scripts pass their own checks to `main`.
"""

import argparse
import contextlib
import statistics
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import tomllib

import longrein

EPISODES = 100
FRESH_SEEDS = range(10**9, 10**9 + EPISODES)
SPREAD, TIC_TAC_TOE = "mpe/simple_spread_v4", "classic/tictactoe-v3"


def train_in_process(settings, out, overrides):
    longrein.train(settings, out, overrides=overrides, quiet=True)


def train_through_server(settings, out, overrides):
    """One simulator plays the environment over a WebSocket."""
    env = gymnasium.make(settings["env"]["id"])
    env.reset(seed=settings["seed"])
    served = {key: value for key, value in settings.items() if key != "env"} | {
        "server": {"port": 0}
    }
    with longrein.Trainer(served, out, overrides=overrides, quiet=True) as trainer:
        simulator = threading.Thread(target=simulate, args=(env, trainer.address), daemon=True)
        simulator.start()
        trainer.run()
    simulator.join()


def simulate(env, address):
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    client = longrein.PolicyClient(address, **spaces)
    with contextlib.suppress(longrein.TrainingFinished), client:
        while True:
            episode, (observation, _) = client.start_episode(), env.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                action = client.get_action(episode, observation)
                observation, reward, terminated, truncated, _ = env.step(action)
                client.log_returns(episode, reward)
            client.end_episode(episode, observation, truncated=not terminated)


def mean_return(policy, env_id, **env_options):
    env, total = gymnasium.make(env_id, **env_options), 0.0
    for seed in FRESH_SEEDS:
        (observation, _), over = env.reset(seed=seed), False
        policy.reset()
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            total, over = total + reward, terminated or truncated
    return total / EPISODES


def mean_team_return(policy):
    import mpe2  # noqa: F401  Importing it registers its environments.

    env, total = pettingzoo.make("parallel", SPREAD), 0.0
    for seed in FRESH_SEEDS:
        observations, _ = env.reset(seed=seed)
        policy.reset()
        while env.agents:
            actions = {agent: policy.act(observations[agent], agent=agent) for agent in env.agents}
            observations, rewards, *_ = env.step(actions)
            total += sum(rewards.values())
    return total / EPISODES


def percent_not_lost(policy, games=2000):
    """Against a random player, moving first in every other game."""
    env, rng, lost = pettingzoo.make("aec", TIC_TAC_TOE), np.random.default_rng(0), 0
    for game in range(games):
        env.reset(seed=game)
        policy.reset()
        ours = env.agents[game % 2]
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                lost += agent == ours and reward < 0
                env.step(None)
            elif agent == ours:
                env.step(policy.act(observation))
            else:
                env.step(rng.choice(np.flatnonzero(observation["action_mask"])))
    return 100 * (1 - lost / games)


@dataclass
class Check:
    settings: dict
    target: float
    score: Callable
    """Takes the loaded policy. Higher is better."""
    train: Callable = train_in_process


def check(env_id, steps, target, score=None, train=train_in_process, **tables):
    settings = {"env": {"id": env_id}, "stop": {"steps": steps}, **tables}
    return Check(settings, target, score or partial(mean_return, env_id=env_id), train)


def score_seed(check, seed, overrides):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        check.train(check.settings | {"seed": seed}, out, overrides)
        return float(check.score(longrein.load_policy(out)))


def main(checks, seeds):
    parser = argparse.ArgumentParser(description="Train on default settings, and score the result.")
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(checks)}; all by default")
    parser.add_argument("--seeds", nargs="+", type=int, default=list(seeds))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=TOML", help="change settings")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(checks):
        parser.error(f"unknown tasks {sorted(unknown)}; choose from {list(checks)}")
    pairs = (text.split("=", 1) for text in options.set)
    overrides = {key: tomllib.loads(f"value = {value}")["value"] for key, value in pairs}
    for name in options.tasks or checks:
        print(f"{name}:", *options.set, end=" ", flush=True)
        scores, target = [], checks[name].target
        for seed in options.seeds:
            scores.append(score_seed(checks[name], seed, overrides))
            print(f"{scores[-1]:.1f}", end=" ", flush=True)
        reached, median = sum(score >= target for score in scores), statistics.median(scores)
        print(f"(median {median:.1f}; {reached} of {len(scores)} reach {target})", flush=True)


spread = partial(check, f"pettingzoo:{SPREAD}", target=-45, score=mean_team_return)
CHECKS = {
    "cartpole": check("CartPole-v1", 60_000, 475),
    "cartpole-server": check("CartPole-v1", 60_000, 475, train=train_through_server),
    "pendulum": check("Pendulum-v1", 200_000, -200),
    "lunar-lander": check("LunarLander-v3", 1_000_000, 200),
    "tic-tac-toe": check(f"pettingzoo:{TIC_TAC_TOE}", 300_000, 95, percent_not_lost),
    "spread": spread(1_000_000),
    "half-spread": spread(500_000),
    "half-spread-central": spread(500_000, algorithm={"critic": "central"}),
}

if __name__ == "__main__":
    main(CHECKS, seeds=range(5))
