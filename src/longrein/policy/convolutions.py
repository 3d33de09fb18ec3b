"""Convolutions whose gradients are quick on a CPU.

Inside a loop, and every update is one, XLA's CPU compiler runs a convolution's gradient through
a fallback that is some fifty times slower than a matrix product.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun


def as_products(x: Array, kernel: Array, stride: int) -> Array:
    """A convolution of [channels, height, width, images], by [side, side, inputs, outputs].

    With the images last, every copy moves whole vectors. The side is a multiple of the stride.
    """
    channels, height, width, images = x.shape
    side, outputs = len(kernel) // stride, kernel.shape[-1]
    height, width, depth = height // stride, width // stride, stride * stride * channels
    # Each stride × stride block becomes channels, which leaves a convolution with stride 1.
    x = x[:, : height * stride, : width * stride]
    x = x.reshape(channels, height, stride, width, stride, images).transpose(2, 4, 0, 1, 3, 5)
    x = x.reshape(depth, height, width, images)
    kernel = kernel.reshape(side, stride, side, -1, outputs).swapaxes(1, 2)
    kernel = kernel.reshape(side * side, depth, outputs)
    rows, columns = height - side + 1, width - side + 1
    windows = [np.s_[:, i : i + rows, j : j + columns] for i, j in np.ndindex(side, side)]

    # Shifting the products copies less than shifting the inputs, but wastes the edges' products.
    if outputs < depth and height * width < 1.15 * rows * columns:
        products = kernel.swapaxes(1, 2).reshape(-1, depth) @ x.reshape(depth, -1)
        parts = jnp.split(products.reshape(-1, height, width, images), len(windows))
        return sum((part[window] for part, window in zip(parts, windows)), jnp.zeros(()))
    patches = jnp.concatenate([x[window] for window in windows]).reshape(len(windows) * depth, -1)
    weights = kernel.transpose(2, 0, 1).reshape(outputs, -1)
    return (weights @ patches).reshape(outputs, rows, columns, images)


def with_quick_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with its convolutions and their gradients in XLA's one quick layout."""

    def forward(*inputs: Any) -> Any:
        return _rewritten(function, *inputs)

    def backward(inputs: Any, gradient: Any) -> Any:
        return _rewritten(lambda x, g: jax.vjp(function, *x)[1](g), inputs, gradient)

    quick = jax.custom_vjp(forward)
    quick.defvjp(lambda *inputs: (forward(*inputs), inputs), backward)
    return quick


def convolves(function: Any) -> bool:
    return any(map(_is_convolution, function.jaxpr.eqns))


def _is_convolution(equation: Any) -> bool:
    return equation.primitive is lax.conv_general_dilated_p


def _rewritten(function: Callable[..., Any], *inputs: Any) -> Any:
    traced: Any
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*inputs)
    equations = [_channels_last(e) if _is_convolution(e) else e for e in traced.jaxpr.eqns]
    run = jaxpr_as_fun(traced.replace(jaxpr=traced.jaxpr.replace(eqns=equations)))
    return jax.tree.unflatten(jax.tree.structure(shapes), run(*jax.tree.leaves(inputs)))


def _channels_last(equation: Any) -> Any:
    x_order, kernel_order, order = equation.params["dimension_numbers"]
    last = len(order) - 1
    image = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)

    def convolve(x: Array, kernel: Array) -> Any:
        x = x.transpose(x_order[0], *x_order[2:], x_order[1])
        kernel = kernel.transpose(*kernel_order[2:], kernel_order[1], kernel_order[0])
        y = equation.primitive.bind(x, kernel, **equation.params | {"dimension_numbers": layout})
        return y.transpose(np.argsort([order[0], *order[2:], order[1]]))

    (call,) = jax.make_jaxpr(jax.jit(convolve))(*(x.aval for x in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
