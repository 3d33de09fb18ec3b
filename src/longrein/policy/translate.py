"""Translate a JAX function of one example into ONNX nodes for a batch.

There is one rule for each JAX primitive. A rule takes the graph, the shape of the (first) result,
the operands and the primitive's parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import Literal

from longrein.errors import SettingsError
from longrein.policy.onnx_graph import Graph, Shape, Value, working_dtype
from longrein.policy.translate_arrays import ARRAY_RULES, Unsupported

Rule = Callable[..., Value | list[Value]]


def translate(graph: Graph, function: Any, operands: Sequence[Value]) -> list[Value]:
    """Add the nodes of a jaxpr, closed or not, and return its results."""
    jaxpr = getattr(function, "jaxpr", function)
    constants = [graph.constant(constant) for constant in getattr(function, "consts", [])]
    known: dict[Any, Value]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(atom: Any) -> Value:
        dtype = atom.aval.dtype
        if isinstance(atom, Literal):
            return graph.constant(atom.val, working_dtype(dtype))
        return known[atom]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        try:
            if name not in _RULES:
                raise Unsupported("")
            shape = equation.outvars[0].aval.shape
            results = _RULES[name](graph, shape, *map(read, equation.invars), **equation.params)
        except Unsupported as form:
            raise SettingsError(
                f"model.module: it uses the JAX operation {name!r}{form}, which cannot be "
                "turned into ONNX. docs/models.md lists what a module may use"
            ) from None
        known.update(zip(equation.outvars, results if isinstance(results, list) else [results]))
    return [read(atom) for atom in jaxpr.outvars]


def _call(graph: Graph, shape: Shape, *operands: Value, **params: Any) -> Value | list[Value]:
    if params.get("name") == "last_axis_log_softmax":
        return graph.apply("LogSoftmax", operands[0], shape, axis=-1)
    if params.get("name") == "last_axis_pick":
        values, index = map(graph.batch, operands)
        return graph.apply("GatherElements", values, shape, graph.dense(index), axis=-1)
    return translate(graph, params.get("jaxpr") or params["call_jaxpr"], operands)


def _scan(graph: Graph, _: Shape, *operands: Value, **params: Any) -> list[Value]:
    """Unrolled, since game engines' runtimes have no loops."""
    fixed, carried = params["num_consts"], params["num_carry"]
    carry = list(operands[fixed : fixed + carried])
    inputs = [ARRAY_RULES["unstack"](graph, (), x, axis=0) for x in operands[fixed + carried :]]
    direction, rounds = -1 if params["reverse"] else 1, []
    for index in range(params["length"])[::direction]:
        given = [*operands[:fixed], *carry, *(rows[index] for rows in inputs)]
        results = translate(graph, params["jaxpr"], given)
        carry = results[:carried]
        rounds.append(results[carried:])
    return carry + [
        ARRAY_RULES["stack"](graph, (len(rows), *rows[0].shape), *rows, axis=0)
        for rows in zip(*rounds[::direction])
    ]


def _direct(op: str, dtype: Any, graph: Graph, _: Shape, *values: Value, **__: Any) -> Value:
    return graph.elementwise(op, *values, dtype=dtype)


def _logical(op: str, graph: Graph, _: Shape, *values: Value) -> Value:
    if values[0].dtype != np.bool_:
        raise Unsupported(" on integers")
    return graph.elementwise(op, *values)


def _formula(build: Callable[..., Any], graph: Graph, _: Shape, *values: Value, **__: Any) -> Any:
    def op(name: str, *terms: Value | float, dtype: Any = None) -> Value:
        given = [t if isinstance(t, Value) else graph.constant(t, values[0].dtype) for t in terms]
        return graph.elementwise(name, *given, dtype=dtype)

    return build(op, *values)


def _integer_pow(graph: Graph, _: Shape, x: Value, y: int) -> Value:
    if y == 2:
        return graph.elementwise("Mul", x, x)
    return graph.elementwise("Pow", x, graph.constant(y, x.dtype))


def _select(graph: Graph, _: Shape, which: Value, *cases: Value) -> Value:
    if which.dtype != np.bool_:
        raise Unsupported(" with more than two cases")
    no, yes = (graph.cast(x, np.int64) if x.dtype == np.bool_ else x for x in cases)
    return graph.cast(graph.elementwise("Where", which, yes, no), cases[0].dtype)


def _round(graph: Graph, _: Shape, x: Value, rounding_method: Any) -> Value:
    if rounding_method.name != "TO_NEAREST_EVEN":
        raise Unsupported(" away from zero")
    return graph.elementwise("Round", x)


def _rem(graph: Graph, _: Shape, x: Value, y: Value) -> Value:
    times = graph.cast(graph.cast(graph.elementwise("Div", x, y), np.int64), x.dtype)
    return graph.elementwise("Sub", x, graph.elementwise("Mul", times, y))


def _convert(graph: Graph, _: Shape, x: Value, new_dtype: Any, **__: Any) -> Value:
    return graph.cast(x, working_dtype(new_dtype))


def _reduce(op: str, graph: Graph, shape: Shape, x: Value, axes: Sequence[int], **_: Any) -> Value:
    if not axes:
        return x
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    from_end = [int(axis) - len(x.shape) for axis in axes]
    numbers = graph.cast(x, np.float32) if x.dtype == np.bool_ else x
    if op == "ReduceSum":
        result = graph.apply(op, numbers, kept, graph.integers(from_end))
    elif op.startswith("Arg"):
        result = graph.apply(op, numbers, kept, axis=from_end[0])
        return graph.reshape(result._replace(dtype=np.dtype(np.int64)), shape)
    else:
        result = graph.apply(op, numbers, kept, axes=from_end)
    return graph.reshape(graph.cast(result, x.dtype), shape)


def _cumsum(graph: Graph, shape: Shape, x: Value, axis: int, reverse: bool) -> Value:
    along = graph.constant(axis - len(shape)).name
    return graph.apply("CumSum", x, shape, along, reverse=int(reverse))


_DIRECT = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "atan": "Atan", "ceil": "Ceil", "cos": "Cos",
    "div": "Div", "erf": "Erf", "exp": "Exp", "floor": "Floor", "log": "Log",
    "logistic": "Sigmoid", "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg", "sign": "Sign",
    "sin": "Sin", "sqrt": "Sqrt", "sub": "Sub", "tan": "Tan", "tanh": "Tanh",
}  # fmt: skip
_COMPARISONS = {
    "eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less",
}  # fmt: skip
_REDUCTIONS = {
    "argmax": "ArgMax", "argmin": "ArgMin", "reduce_and": "ReduceMin", "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin", "reduce_or": "ReduceMax", "reduce_prod": "ReduceProd",
    "reduce_sum": "ReduceSum",
}  # fmt: skip
_FORMULAS: dict[str, Callable[..., Any]] = {
    "erfc": lambda op, x: op("Sub", 1, op("Erf", x)),
    "expm1": lambda op, x: op("Sub", op("Exp", x), 1),
    "is_finite": lambda op, x: op("Less", op("Abs", x), math.inf, dtype=np.bool_),
    "log1p": lambda op, x: op("Log", op("Add", x, 1)),
    "ne": lambda op, x, y: op("Not", op("Equal", x, y, dtype=np.bool_)),
    "pow": lambda op, x, y: op("Pow", x, y, dtype=x.dtype),
    "rsqrt": lambda op, x: op("Reciprocal", op("Sqrt", x)),
    "square": lambda op, x: op("Mul", x, x),
}
_CALLS = ("checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2")
_UNCHANGED = ("copy", "device_put", "name", "stage", "stop_gradient")

_RULES: dict[str, Rule] = {
    **{name: partial(_direct, op, None) for name, op in _DIRECT.items()},
    **{name: partial(_direct, op, np.bool_) for name, op in _COMPARISONS.items()},
    **{name: partial(_logical, name.title()) for name in ("and", "not", "or", "xor")},
    **{name: partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    **{name: partial(_formula, build) for name, build in _FORMULAS.items()},
    **dict.fromkeys(_CALLS, _call),
    **dict.fromkeys(_UNCHANGED, lambda graph, shape, *values, **_: list(values)),
    **ARRAY_RULES,
    "clamp": lambda graph, _, low, x, high: graph.clip(x, low, high),
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "integer_pow": _integer_pow,
    "rem": _rem,
    "round": _round,
    "scan": _scan,
    "select_n": _select,
}
