"""The translator's rules for primitives that move, multiply or convolve whole arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from longrein.policy.onnx_graph import Graph, Shape, Value


class Unsupported(Exception):
    """A form of a primitive that has no rule. Its text follows the primitive's name."""


def _reshape(graph: Graph, shape: Shape, x: Value, dimensions: Any = None, **_: Any) -> Value:
    return graph.reshape(x if dimensions is None else graph.transpose(x, dimensions), shape)


def _broadcast(graph: Graph, result: Shape, x: Value, broadcast_dimensions: Any, **_: Any) -> Value:
    sizes = dict(zip(broadcast_dimensions, x.view))
    return x._replace(view=tuple(sizes.get(axis, 1) for axis in range(len(result))), shape=result)


def _iota(graph: Graph, result: Shape, dimension: int, dtype: Any, **_: Any) -> Value:
    numbers = graph.constant(np.arange(result[dimension], dtype=dtype))
    return _broadcast(graph, result, numbers, [dimension])


def _cut(graph: Graph, x: Value, spans: dict[int, tuple[int, int, int]]) -> Value:
    """`spans` gives start, end and stride for some axes."""
    spans = {axis: span for axis, span in spans.items() if span != (0, x.shape[axis], 1)}
    if not spans:
        return x
    shape = [
        len(range(n)[slice(*spans[axis])]) if axis in spans else n for axis, n in enumerate(x.shape)
    ]
    starts, ends, strides = zip(*spans.values())
    axes = [axis - len(shape) for axis in spans]
    return graph.apply(
        "Slice", x, tuple(shape), *map(graph.integers, (starts, ends, axes, strides))
    )


def _slice(graph: Graph, shape: Shape, x: Value, **params: Any) -> Value:
    strides = params["strides"] or [1] * len(shape)
    spans = zip(params["start_indices"], params["limit_indices"], strides)
    return _cut(graph, x, dict(enumerate(spans)))


def _reverse(graph: Graph, shape: Shape, x: Value, dimensions: Sequence[int]) -> Value:
    return _cut(graph, x, {axis: (-1, -shape[axis] - 1, -1) for axis in dimensions})


def _split(graph: Graph, _: Shape, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    ends = accumulate(sizes)
    return [_cut(graph, x, {axis: (end - size, end, 1)}) for size, end in zip(sizes, ends)]


def _unstack(graph: Graph, _: Shape, x: Value, axis: int) -> list[Value]:
    rows = _split(graph, (), x, [1] * x.shape[axis], axis)
    return [graph.reshape(row, x.shape[:axis] + x.shape[axis + 1 :]) for row in rows]


def _concatenate(graph: Graph, shape: Shape, *parts: Value, dimension: int) -> Value:
    batched = any(part.batched for part in parts)
    names = [graph.dense(graph.batch(part) if batched else part) for part in parts]
    name = graph.node("Concat", *names, axis=dimension - len(shape))
    return Value.of(name, parts[0].dtype, batched, shape)


def _stack(graph: Graph, shape: Shape, *parts: Value, axis: int) -> Value:
    rows = [graph.reshape(part, (*shape[:axis], 1, *shape[axis + 1 :])) for part in parts]
    return _concatenate(graph, shape, *rows, dimension=axis)


def _tile(graph: Graph, shape: Shape, x: Value, reps: Sequence[int]) -> Value:
    return graph.apply("Tile", x, shape, graph.integers([1] * x.batched + list(reps)))


def _pad(graph: Graph, shape: Shape, x: Value, fill: Value, padding_config: Any) -> Value:
    before, after, between = zip(*[(0, 0, 0)] * x.batched, *padding_config)
    if any(between) or fill.batched:
        raise Unsupported(" between elements, or with a computed value")
    return graph.apply("Pad", x, shape, graph.integers(before + after), graph.dense(fill))


def _take(graph: Graph, x: Value, axis: int, index: Value) -> Value:
    """`x` at `index` along `axis`, with the index's axes first. Indices are held in range."""
    rest = [other for other in range(len(x.shape)) if other != axis]
    x = graph.transpose(x, [axis, *rest])
    index = graph.clip(index, graph.constant(0), graph.constant(x.shape[0] - 1))
    shape = index.shape + x.shape[1:]
    if x.batched and index.batched:
        column = graph.dense(graph.reshape(index, (*index.shape, 1)))
        return graph.apply("GatherND", x, shape, column, batch_dims=1)
    taken = graph.apply("Gather", x, shape, graph.dense(index), axis=-len(x.shape))
    return taken._replace(batched=x.batched or index.batched)


def _dynamic_slice(graph: Graph, shape: Shape, x: Value, *starts: Value, **_: Any) -> Value:
    for axis, (start, size) in enumerate(zip(starts, shape)):
        if size != x.shape[axis]:
            start = graph.clip(start, graph.constant(0), graph.constant(x.shape[axis] - size))
            index = graph.elementwise("Add", start, graph.constant(np.arange(size)))
            back = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
            x = graph.transpose(_take(graph, x, axis, index), back)
    return x


def _gather(graph: Graph, shape: Shape, x: Value, index: Value, **params: Any) -> Value:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    axis = numbers.start_index_map[0]
    if (
        len(numbers.start_index_map) != 1
        or numbers.operand_batching_dims
        or tuple(sizes) != (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    ):
        raise Unsupported(" other than as indexing along one axis")
    taken = _take(graph, x, axis, graph.reshape(index, index.shape[:-1]))
    order = [a for a in range(len(shape)) if a not in numbers.offset_dims] + [*numbers.offset_dims]
    taken = graph.reshape(taken, [shape[a] for a in order])
    return graph.transpose(taken, np.argsort(order).tolist())


def _dot(graph: Graph, shape: Shape, x: Value, y: Value, dimension_numbers: Any, **_: Any) -> Value:
    (x_summed, y_summed), (x_shared, y_shared) = dimension_numbers
    x_free = [axis for axis in range(len(x.shape)) if axis not in (*x_summed, *x_shared)]
    y_free = [axis for axis in range(len(y.shape)) if axis not in (*y_summed, *y_shared)]
    shared = tuple(x.shape[axis] for axis in x_shared)
    rows, columns = [x.shape[axis] for axis in x_free], [y.shape[axis] for axis in y_free]
    if y.batched and not x.batched:
        # With the weights on the right, the whole batch is one matrix product.
        swapped = ((y_summed, x_summed), (y_shared, x_shared))
        product = _dot(graph, (*shared, *columns, *rows), y, x, swapped)
        axes, split = list(range(len(shape))), len(shared) + len(columns)
        order = axes[: len(shared)] + axes[split:] + axes[len(shared) : split]
        return graph.transpose(product, order)

    inner, width = math.prod(x.shape[axis] for axis in x_summed), math.prod(columns)
    height = [math.prod(rows)] if shared or y.batched else rows
    x = graph.reshape(
        graph.transpose(x, [*x_shared, *x_free, *x_summed]), [*shared, *height, inner]
    )
    y = graph.reshape(graph.transpose(y, [*y_shared, *y_summed, *y_free]), [*shared, inner, width])
    product = graph.apply("MatMul", x, (*shared, *height, width), graph.dense(y))
    return graph.reshape(product, shape)


def _over_images(graph: Graph, op: str, x: Value, shape: Shape, *more: str, **given: Any) -> Value:
    """An operator on [images, channels, …], which has no room for a batch axis of its own."""
    x = graph.batch(x)
    source = x.name if x.view == x.shape else graph.dense(x)
    folded = graph.node("Reshape", source, graph.integers([-1, *x.shape[1:]]))
    result = graph.node(op, folded, *more, **given)
    name = graph.node("Reshape", result, graph.integers([-1, *shape]))
    return Value.of(name, x.dtype, True, shape)


def _convolve(graph: Graph, shape: Shape, x: Value, kernel: Value, **params: Any) -> Value:
    if kernel.batched or params["batch_group_count"] != 1 or max(params["lhs_dilation"]) != 1:
        raise Unsupported(" transposed, or with a kernel computed from the observation")
    x_order, kernel_order, order = params["dimension_numbers"]
    before, after = zip(*params["padding"])
    result = _over_images(
        graph,
        "Conv",
        graph.transpose(x, x_order),
        tuple(shape[axis] for axis in order),
        graph.dense(graph.transpose(kernel, kernel_order)),
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        pads=before + after,
        group=params["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(order).tolist())


def _pool(op: str, graph: Graph, shape: Shape, x: Value, **params: Any) -> Value:
    if max(*params["base_dilation"], *params["window_dilation"]) != 1:
        raise Unsupported(" with dilation")
    windows = list(zip(params["window_dimensions"], params["window_strides"], params["padding"]))
    pooled = [axis for axis, window in enumerate(windows) if window != (1, 1, (0, 0))]
    if not pooled:
        return x
    order = [axis for axis in range(len(shape)) if axis not in pooled] + pooled
    sizes, strides, padding = zip(*(windows[axis] for axis in pooled))
    before, after = zip(*padding)
    planes = math.prod(shape[axis] for axis in order[: -len(pooled)])
    result = _over_images(
        graph,
        op,
        graph.reshape(graph.transpose(x, order), (1, planes, *(x.shape[a] for a in pooled))),
        tuple(shape[axis] for axis in order),
        kernel_shape=sizes,
        strides=strides,
        pads=before + after,
        **({"count_include_pad": 1} if op == "AveragePool" else {}),
    )
    if op == "AveragePool":
        result = graph.elementwise("Mul", result, graph.constant(float(math.prod(sizes))))
    return graph.transpose(result, np.argsort(order).tolist())


ARRAY_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reduce_window_max": partial(_pool, "MaxPool"),
    "reduce_window_sum": partial(_pool, "AveragePool"),
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda graph, shape, x, **_: graph.reshape(x, shape),
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda graph, _, x, permutation: graph.transpose(x, permutation),
    "unstack": _unstack,
}
