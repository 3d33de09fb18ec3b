"""The names of an acting graph's inputs and outputs, and the one way to load such a graph."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any

from longrein.spaces import Codec

OBSERVATION = "observation"
MASK = "action_mask"
MEMORY = "memory"
NOISE = "noise/"
"""Followed by "gumbel" or "normal". Zeros give the greedy action."""

ACTION = "action"
LOGP = "logp"
DRAW = "draw"
NEXT_MEMORY = "next_memory"
EXTRA = "outputs/"


def path_name(prefix: str, path: tuple[str, ...]) -> str:
    return "/".join([prefix, *(key.replace("%", "%25").replace("/", "%2F") for key in path)])


def leaf_names(prefix: str, codec: Codec) -> list[str]:
    return [path_name(prefix, leaf.path) for leaf in codec.leaves]


@lru_cache(maxsize=16)
def session_for(graph: bytes) -> Any:
    """A single-threaded ONNX Runtime session. It holds no weights, so actors share it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
