"""Batches for a recipe, from arrays or from a dataset that can be indexed.

>>> x, y = np.arange(5.0), np.arange(5)
>>> [rows.tolist() for _, rows in ordered_batches((x, y), 2)]
[[0, 1], [2, 3], [4]]
>>> batch = shuffled_batches(y, 2)
>>> sorted(np.concatenate([batch(0, step) for step in range(5)]).tolist())
[0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jaxtyping import Int, PyTree

from sneppx_jax._core.checks import check_int

Rows = Int[np.ndarray, " rows"]


def shuffled_batches(data: PyTree, batch_size: int) -> Callable[[int, int], PyTree]:
    """A recipe's `batch`. Each epoch visits every example once, in an order that follows from the seed.

    Args:
        data: An array, or a tuple or dict of arrays, with a row for each example. Or a list of examples, or anything
            else with `len` and `[index]`, as the datasets of PyTorch, Grain and Hugging Face have.
        batch_size: The examples in a batch.
    """
    check_int(1, batch_size=batch_size)
    length, take = _reader(data)

    def batch(seed: int, step: int) -> PyTree:
        epochs, places = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size), length)
        rows = [_order(seed, epoch, length)[places[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
        return take(np.concatenate(rows))

    return batch


def ordered_batches(data: PyTree, batch_size: int) -> list[PyTree]:
    """A recipe's `held_out`: every example of `data` once, in memory. The last batch may be shorter.

    Args:
        data: The examples, in any form that `shuffled_batches` takes.
        batch_size: The examples in a batch.
    """
    check_int(1, batch_size=batch_size)
    length, take = _reader(data)
    return [take(np.arange(first, min(first + batch_size, length))) for first in range(0, length, batch_size)]


@functools.lru_cache(maxsize=16)  # A sweep goes through its seeds in turn.
def _order(seed: int, epoch: int, length: int) -> Rows:
    # RandomState, unlike Generator, gives the same numbers in every NumPy release.
    return np.random.RandomState([seed, epoch]).permutation(length)


def _reader(data: PyTree) -> tuple[int, Callable[[Rows], PyTree]]:
    """The number of examples, and a function that takes some of them as a batch."""
    if isinstance(data, tuple | Mapping) or hasattr(data, "__array__"):
        columns = _arrays(data)
        shapes = [column.shape for column in jax.tree.leaves(columns)]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"data must have a row for each example in each array, got shapes {shapes}")
        length = shapes[0][0]
        take = functools.partial(_take_rows, columns)
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        length = len(data)
        take = functools.partial(_stack_examples, data)
    else:
        raise TypeError(
            f"data must be arrays, or a dataset with len and [index]; got a {type(data).__name__}, "
            "from which a run could not resume. Give a loader's dataset, and not the loader"
        )
    if length == 0:
        raise ValueError("data has no examples")
    return length, take


def _take_rows(columns: PyTree, rows: Rows) -> PyTree:
    return jax.tree.map(lambda column: column[rows], columns)


def _stack_examples(dataset: PyTree, rows: Rows) -> PyTree:
    examples = [_arrays(dataset[row]) for row in rows.tolist()]

    def stack(*arrays: np.ndarray) -> np.ndarray:
        for row, array in zip(rows, arrays, strict=True):
            if array.shape != arrays[0].shape:
                raise ValueError(
                    f"example {row} has shape {array.shape}, and example {rows[0]} has {arrays[0].shape}; "
                    "pad them to one shape"
                )
        return np.stack(arrays)

    return jax.tree.map(stack, *examples)


def check_holds_numbers(name: str, array: np.ndarray) -> None:
    if array.dtype.kind in "OSU":  # Objects, bytes or text.
        raise TypeError(f"{name} must hold numbers, got {array.dtype}; leave it out")


def _arrays(tree: PyTree) -> PyTree:
    """As NumPy arrays, without copying. A list of numbers is one array."""

    def convert(path: jax.tree_util.KeyPath, leaf: object) -> np.ndarray:
        array = np.asarray(leaf)
        check_holds_numbers(f"data{jax.tree_util.keystr(path)}", array)
        return array

    tree = dict(tree) if isinstance(tree, Mapping) else tree
    return jax.tree.map_with_path(convert, tree, is_leaf=lambda node: isinstance(node, list))
