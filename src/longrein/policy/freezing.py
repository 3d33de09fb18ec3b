"""Turn an acting graph into one that stands alone: greedy, with its weights inside."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from longrein.acting import graph as names
from longrein.policy.onnx_graph import keep_only, prune


def frozen_graph(
    acting: bytes, weights: dict[str, NDArray[Any]], metadata: dict[str, str]
) -> bytes:
    model = onnx.load_from_string(acting)
    graph = model.graph
    constants = {port.name: weights[port.name] for port in graph.input if port.name in weights}
    constants |= {"zero": np.zeros(1, np.int64), "one": np.ones(1, np.int64)}
    silence = [
        helper.make_node("Shape", [graph.input[0].name], ["sizes"]),
        helper.make_node("Slice", ["sizes", "zero", "one"], ["rows"]),
        helper.make_node("Concat", ["rows", "one"], ["column"], axis=0),
    ]
    for port in graph.input:
        if port.name.startswith(names.NOISE):
            zeros = f"{port.name}/zeros"
            constants[zeros] = np.zeros(port.type.tensor_type.shape.dim[1].dim_value, np.float32)
            silence.append(helper.make_node("Expand", [zeros, "column"], [port.name]))
    for node in reversed(silence):
        graph.node.insert(0, node)
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())

    inside = constants.keys() | {node.output[0] for node in silence}
    keep_only(graph.input, {port.name for port in graph.input} - inside)
    keep_only(graph.output, {port.name for port in graph.output} - {names.LOGP, names.DRAW})
    prune(graph)
    helper.set_model_props(model, metadata)
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())
