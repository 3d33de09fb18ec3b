"""Build an ONNX graph for a batch out of operations on one example."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET = 17
_IR_VERSION = 8

Shape = tuple[int, ...]


class Value(NamedTuple):
    """One example's array. Reshapes and broadcasts are only noted, as most need no node."""

    name: str
    dtype: np.dtype[Any]
    batched: bool
    """Whether the tensor has the batch as an extra first axis. Weights and constants do not."""
    stored: Shape
    """The tensor's shape."""
    view: Shape
    """`stored` reshaped: `shape`, with 1 along the axes that are still to be broadcast."""
    shape: Shape

    @staticmethod
    def of(name: str, dtype: DTypeLike, batched: bool, shape: Sequence[int]) -> Value:
        return Value(name, np.dtype(dtype), batched, tuple(shape), tuple(shape), tuple(shape))


def working_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Graphs compute in the three types for which every runtime has every operator."""
    return np.dtype({"b": np.bool_, "i": np.int64, "u": np.int64}.get(np.dtype(dtype).kind, "f4"))


class Graph:
    """Collects nodes. Axes are given from the end, so that the batch axis never shifts them."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._constants: dict[str, np.ndarray[Any, Any]] = {}
        self._any_batched = ""

    def input(self, name: str, dtype: DTypeLike, shape: Shape, batched: bool = True) -> Value:
        value = Value.of(name, dtype, batched, shape)
        self._inputs.append(_port(name, value))
        if batched and not self._any_batched:
            self._any_batched = name
        return value

    def output(self, name: str, value: Value) -> None:
        self._nodes.append(helper.make_node("Identity", [self.dense(self.batch(value))], [name]))
        self._outputs.append(_port(name, value._replace(batched=True)))

    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        array = np.asarray(array)
        array = array.astype(dtype or working_dtype(array.dtype))
        name = f"c{len(self._constants)}"
        self._constants[name] = array
        return Value.of(name, array.dtype, False, array.shape)

    def integers(self, numbers: Sequence[int]) -> str:
        return self.constant(numbers, np.int64).name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"n{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def apply(self, op: str, x: Value, shape: Shape, *more: str, **attributes: Any) -> Value:
        """An operator on one whole array, giving `shape`."""
        return Value.of(
            self.node(op, self.dense(x), *more, **attributes), x.dtype, x.batched, shape
        )

    def elementwise(self, op: str, *values: Value, dtype: DTypeLike | None = None) -> Value:
        result = np.dtype(dtype or values[-1].dtype)
        if len(values) == 1:
            return values[0]._replace(name=self.node(op, values[0].name), dtype=result)
        view = np.broadcast_shapes(*(value.view for value in values))
        shape = np.broadcast_shapes(*(value.shape for value in values))
        name = self.node(op, *(self._aligned(value, len(view)) for value in values))
        return Value(name, result, any(value.batched for value in values), view, view, shape)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        if x.dtype == dtype:
            return x
        name = self.node("Cast", x.name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        return x._replace(name=name, dtype=np.dtype(dtype))

    def clip(self, x: Value, low: Value, high: Value) -> Value:
        if any(bound.batched or bound.stored for bound in (low, high)):
            return self.elementwise("Min", self.elementwise("Max", x, low), high)
        return x._replace(name=self.node("Clip", x.name, low.name, high.name))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if x.view != x.shape:
            x = Value.of(self.dense(x), x.dtype, x.batched, x.shape)
        return x._replace(view=tuple(shape), shape=tuple(shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        shape = tuple(x.shape[axis] for axis in order)
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        perm = [0, *(axis + 1 for axis in order)] if x.batched else list(order)
        return self.apply("Transpose", x, shape, perm=[int(axis) for axis in perm])

    def batch(self, x: Value) -> Value:
        """The value, repeated for each example if it has no batch axis yet."""
        if x.batched:
            return x
        sizes = self.node("Shape", self._any_batched)
        rows = self.node("Slice", sizes, self.integers([0]), self.integers([1]))
        target = self.node("Concat", rows, self.integers(x.shape), axis=0)
        return Value.of(self.node("Expand", self.dense(x), target), x.dtype, True, x.shape)

    def dense(self, x: Value) -> str:
        """The name of a tensor that really has the value's shape."""
        name = self._reshaped(x, x.view)
        return name if x.view == x.shape else self.node("Expand", name, self.integers(x.shape))

    def serialised(self) -> bytes:
        constants = [numpy_helper.from_array(x, name) for name, x in self._constants.items()]
        graph = helper.make_graph(self._nodes, "policy", self._inputs, self._outputs, constants)
        prune(graph)
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="longrein",
        )
        return bytes(model.SerializeToString())

    def _aligned(self, x: Value, rank: int) -> str:
        view = (1,) * (rank - len(x.view)) + x.view
        if not x.batched and view == (1,) * (rank - len(x.stored)) + x.stored:
            return x.name
        return self._reshaped(x, view)

    def _reshaped(self, x: Value, shape: Shape) -> str:
        if x.stored == shape:
            return x.name
        return self.node("Reshape", x.name, self.integers((0, *shape) if x.batched else shape))


def prune(graph: Any) -> None:
    """Drop the nodes and constants that no output needs."""
    needed = {port.name for port in graph.output}
    for index in reversed(range(len(graph.node))):
        if graph.node[index].output[0] in needed:
            needed.update(graph.node[index].input)
        else:
            del graph.node[index]
    keep_only(graph.initializer, needed)


def keep_only(named: Any, names: Container[str]) -> None:
    for index in reversed(range(len(named))):
        if named[index].name not in names:
            del named[index]


def _port(name: str, value: Value) -> Any:
    shape: list[Any] = ["batch", *value.shape] if value.batched else list(value.shape)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
