"""RLlib 2.38's PolicyServerInput, and its PolicyClient in other processes."""

import multiprocessing
import socket

import gymnasium
import requests
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.policy_client import PolicyClient
from ray.rllib.env.policy_server_input import PolicyServerInput
from simulators import play_together
from work import Work, main, report

ROLLOUT_STEPS = 512
"""How many steps a client hands over at a time."""


def serve(work: Work, port: int, listening) -> None:
    env = gymnasium.make(work.task)
    config = (
        PPOConfig()
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .offline_data(
            input_=lambda context: PolicyServerInput(context, "127.0.0.1", port, idle_timeout=None)
        )
        .env_runners(
            num_env_runners=0, enable_connectors=False, rollout_fragment_length=ROLLOUT_STEPS
        )
        .training(
            train_batch_size=work.batch,
            minibatch_size=work.minibatch,
            num_epochs=work.epochs,
            lr=work.lr,
            model={"fcnet_hiddens": list(work.hidden)},
        )
        .evaluation(off_policy_estimation_methods={})
        .debugging(seed=work.seed)
    )
    algorithm = config.build()
    listening.set()
    while True:
        algorithm.train()


def play(work: Work) -> None:
    torch.set_num_threads(1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    forks = multiprocessing.get_context("fork")
    listening = forks.Event()
    forks.Process(target=serve, args=[work, port, listening], daemon=True).start()
    listening.wait()
    address = f"http://127.0.0.1:{port}"
    report(
        **play_together(
            lambda: PolicyClient(address, work.transport, session=requests.Session()), work
        )
    )


if __name__ == "__main__":
    main(play)
