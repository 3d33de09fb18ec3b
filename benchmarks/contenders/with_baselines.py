"""Stable-Baselines3, or SBX where that is installed: they share one interface."""

import importlib.util
import time
from pathlib import Path

import stable_baselines3
import tasks
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from work import REPLAY_STEPS, Stopwatch, Work, main, recent_mean, report

IS_SBX = importlib.util.find_spec("sbx") is not None
library = importlib.import_module("sbx") if IS_SBX else stable_baselines3

# What the RL Baselines3 Zoo recommends for DQN on CartPole and SAC on Pendulum.
TUNED = {
    "dqn": {
        "learning_rate": 2.3e-3,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1000,
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
        "policy_kwargs": {"net_arch": [256, 256]},
    },
    "sac": {"learning_rate": 1e-3},
}
TUNED_STEPS = 50_000
"""The length of run that the Zoo's exploration schedule is meant for."""


class Laps(BaseCallback):
    """A rollout starts just as a round of learning has ended."""

    def __init__(self, lap):
        super().__init__()
        self._lap = lap

    def _on_rollout_start(self):
        rewards = [episode["r"] for episode in self.model.ep_info_buffer]
        self._lap(self.num_timesteps, recent_mean(rewards))

    def _on_step(self):
        return True


def environments(work: Work):
    if work.task == "Crowd":
        from crowd_as_vector import CrowdAsVector

        return VecMonitor(CrowdAsVector())
    return VecMonitor(DummyVecEnv([lambda: tasks.make(work.task)] * work.envs))


def build(work: Work):
    torch.set_num_threads(work.threads)
    envs = environments(work)
    policy = {"Image": "CnnPolicy", "Nested": "MultiInputPolicy"}.get(work.task, "MlpPolicy")
    algorithm = getattr(library, work.algorithm.upper())
    network = {"net_arch": list(work.hidden)}
    settings = {"learning_rate": work.lr, "batch_size": work.minibatch, "policy_kwargs": network}
    if work.tuned:
        settings = TUNED[work.algorithm]
    elif work.algorithm == "ppo":
        settings |= {"n_steps": work.batch // envs.num_envs, "n_epochs": work.epochs}
    else:
        settings |= {"train_freq": work.batch // envs.num_envs, "gradient_steps": work.updates}
        settings |= {"learning_starts": work.minibatch, "buffer_size": REPLAY_STEPS}
    if work.recurrent:
        from sb3_contrib import RecurrentPPO

        algorithm, policy = RecurrentPPO, "MlpLstmPolicy"
        network |= {"lstm_hidden_size": work.hidden[-1]}
    model = algorithm(policy, envs, seed=work.seed, **settings)
    model.set_logger(configure("logs", ["csv", "tensorboard"]))
    return model


def train(work: Work) -> None:
    model, laps = build(work), Laps(Stopwatch(work).lap)
    if work.tuned:
        model.learn(TUNED_STEPS, laps)
    model.learn(10**9, laps, reset_num_timesteps=False)


def solve(work: Work) -> None:
    """Leave a policy that has reached the score, for `evaluate`."""
    model = build(work)

    def save_if_solved(steps, recent_reward):
        if work.is_reached(recent_reward):
            model.save("solved")
            report(steps=steps)

    model.learn(10**9, Laps(save_if_solved))


def evaluate(work: Work) -> None:
    torch.set_num_threads(work.threads)
    model, envs = library.PPO.load(Path(work.prepared, "solved")), environments(work)
    envs.seed(work.seed)
    evaluate_policy(model, envs, 2 * work.envs)
    start = time.perf_counter()
    _, lengths = evaluate_policy(model, envs, work.episodes, return_episode_rewards=True)
    report(rate=sum(map(int, lengths)) / (time.perf_counter() - start))


if __name__ == "__main__":
    main(train, solve, evaluate)
