"""The least of a PolicyClient over HTTP and JSON, as a simulator in any language would write it."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit


class HttpClient:
    def __init__(self, address: str) -> None:
        self._connection = HTTPConnection(urlsplit(address).netloc)
        self._session = self._post(type="hello", version=1)["session"]
        self._seq, self._waiting = 0, []

    def start_episode(self):
        return self._call(call="start_episode")["episode"]

    def get_action(self, episode, observation):
        result = self._call(call="get_action", episode=episode, observation=observation.tolist())
        return result["action"]

    def log_returns(self, episode, reward):
        self._waiting.append({"call": "log_returns", "episode": episode, "reward": reward})

    def end_episode(self, episode, observation):
        self._call(call="end_episode", episode=episode, observation=observation.tolist())

    def _call(self, **call):
        calls, self._waiting, self._seq = [*self._waiting, call], [], self._seq + 1
        reply = self._post(type="request", session=self._session, seq=self._seq, calls=calls)
        return reply["results"][-1]

    def _post(self, **message):
        self._connection.request("POST", "/v1", json.dumps(message).encode())
        response = self._connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise RuntimeError(body)
        return json.loads(body)
