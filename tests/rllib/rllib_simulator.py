"""Plays through RLlib's own PolicyClient, in an interpreter that has Ray. Prints what it saw."""

import json
import sys

import numpy as np
import requests
from ray.rllib.env.policy_client import PolicyClient

learning, team, switched_off = sys.argv[1:]


def refusal(call, *arguments):
    try:
        call(*arguments)
    except requests.HTTPError as error:
        return str(error)


def learn():
    client, draws = PolicyClient(learning, "remote"), np.random.default_rng(0)
    while True:
        episode = client.start_episode()
        for side in draws.integers(2, size=10):
            action = client.get_action(episode, np.eye(2)[side])
            client.log_returns(episode, np.float32(action == side), {"side": side})
        client.end_episode(episode, np.zeros(2))


client, seen = PolicyClient(team, "remote", session=requests.Session()), np.zeros(2, np.float32)
episode = client.start_episode("named", training_enabled=False)
first = client.get_action(episode, {0: seen, 1: seen})
wrong_shape = refusal(client.get_action, episode, {0: np.zeros(3)})
client.log_returns(episode, {0: 1.0, 1: 2.0}, None, {0: False, 1: True, "__all__": False})
second = client.get_action(episode, {0: seen, 1: seen})
client.log_action(episode, {0: seen}, {0: np.array([0.5])})
client.log_returns(episode, {0: 3})
client.end_episode(episode, {0: seen})
report = {
    "episode": episode,
    "first": [[agent, action.dtype.name, action.shape] for agent, action in first.items()],
    "second": list(second),
    "wrong shape": wrong_shape,
    "local": refusal(PolicyClient, team, "local"),
    "off": refusal(PolicyClient(switched_off, "remote").start_episode),
    "finished": refusal(learn),
}
print(json.dumps(report))
