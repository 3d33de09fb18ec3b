"""Trees of arrays to and from flat dicts with readable names."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from longrein.errors import LongreinError

Tree = TypeVar("Tree")


def to_arrays(tree: Any) -> dict[str, NDArray[Any]]:
    """Names are the fields, keys and positions on the way to each array, joined by "/"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf, order="C")
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def from_arrays(
    like: Tree, arrays: dict[str, NDArray[Any]], error: type[LongreinError], source: str
) -> Tree:
    """A tree like `like` that holds copies of `arrays`, or `error` if they do not fit it."""
    expected = to_arrays(like)
    for name in expected | arrays:
        wanted, got = (
            f"shape {list(np.shape(given[name]))}" if name in given else "no such array"
            for given in (expected, arrays)
        )
        if wanted != got:
            raise error(
                f"{source} does not fit this policy's spaces, model and algorithm: "
                f"for {name!r} expected {wanted}, got {got}"
            )
    leaves = [np.array(arrays[name], leaf.dtype) for name, leaf in expected.items()]
    tree: Tree = jax.tree.unflatten(jax.tree.structure(like), leaves)
    return tree
