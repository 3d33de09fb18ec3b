"""Play one script of calls through each way into the ledger.

A script is a list of episodes. An episode is a list of (method, *arguments), with the client's
method names and without the episode's id, and ends with end_episode.
"""

import json
import urllib.error
import urllib.request

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv
from runs import MANY_AGENTS, serving

import longrein

WIRE_PATHS = ["remote", "local", "http"]
PATHS = [*WIRE_PATHS, "in-process"]
FIELDS = {
    "get_action": ["observation", "action_mask"],
    "log_action": ["observation", "action", "action_mask"],
    "log_returns": ["reward", "info", "multiagent_done_dict"],
    "log_metric": ["name", "value", "agent", "reduce"],
    "log_media": ["name", "array", "agent"],
    "end_agent": ["agent", "observation", "truncated"],
    "end_episode": ["observation", "truncated"],
}


def post(address, message):
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{address}/v1", body, timeout=60) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


class HttpClient:
    """PolicyClient's methods over plain HTTP and JSON, with no checks of its own."""

    def __init__(self, address):
        self.address, self.seq = address, 0
        self.session = post(address, {"type": "hello", "version": 1})[1]["session"]

    def __enter__(self):
        return self

    def __exit__(self, *details):
        try:
            post(self.address, {"type": "bye", "session": self.session})
        except OSError:
            assert self.seq

    def send(self, *calls):
        self.seq += 1
        request = {"type": "request", "session": self.session, "seq": self.seq, "calls": calls}
        status, reply = post(self.address, request)
        for error in reply.get("errors", [reply] if reply["type"] == "error" else []):
            assert status >= 400
            finished = error["code"] == "finished"
            raise (longrein.TrainingFinished if finished else longrein.CallRefused)(
                error["message"]
            )
        return reply["results"][-1]

    def start_episode(self, episode_id=None, training_enabled=True):
        call = {
            "call": "start_episode",
            "episode": episode_id,
            "training_enabled": training_enabled,
        }
        return self.send(call)["episode"]

    def __getattr__(self, method):
        def call(episode, *arguments, **keywords):
            fields = dict(zip(FIELDS[method], arguments)) | keywords
            return (self.send({"call": method, "episode": episode, **fields}) or {}).get("action")

        return call


def connect(path, address):
    return HttpClient(address) if path == "http" else longrein.PolicyClient(address, path)


class ScriptedEnv(ParallelEnv):
    metadata = {}

    def __init__(self, script):
        self._episodes = iter(script)
        named = [call[1] for calls in script for call in calls if call[0] == "get_action"]
        self.possible_agents = sorted({agent for observations in named for agent in observations})

    def observation_space(self, agent):
        return gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self._calls, self.agents = iter(next(self._episodes)), []
        return self.step({})[0], {}

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = {}, {}, {}, {}, {}
        for method, *arguments in self._calls:
            given = dict(zip(FIELDS[method], arguments))
            if method == "get_action":
                observations |= given["observation"]
                self.agents += [a for a in given["observation"] if a not in self.agents]
                break
            if method == "log_returns":
                for agent, reward in given["reward"].items():
                    rewards[agent] = rewards.get(agent, 0) + reward
                infos |= given.get("info") or {}
                continue
            seen = given.get("observation")
            ending = [given["agent"]] if method == "end_agent" else list(self.agents)
            observations |= ({ending[0]: seen} if method == "end_agent" else seen) if seen else {}
            for agent in ending:
                (truncated if given.get("truncated") else terminated)[agent] = True
                self.agents.remove(agent)
        return observations, rewards, terminated, truncated, infos


def run_script(path, script, out, settings=None, callbacks=None):
    settings = {"record": True, **(settings or {})}
    if path == "in-process":
        completed = sum(any(call[0] == "get_action" for call in calls) for calls in script)
        env = {"id": lambda: ScriptedEnv(script), "count": 1}
        settings |= {"env": env, "policies": {"shared": {}}, "stop": {"episodes": completed}}
        longrein.train(settings, out, callbacks, quiet=True)
        return
    with serving(out, MANY_AGENTS | settings, callbacks) as trainer:
        with connect(path, trainer.address) as client:
            for calls in script:
                episode = client.start_episode()
                for method, *arguments in calls:
                    getattr(client, method)(episode, *arguments)
