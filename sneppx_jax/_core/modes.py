"""Evaluation mode, in which dropout is off and batch norm uses its running averages."""

import sys

import jax
from jaxtyping import PyTree

from sneppx_jax._core.parameters import is_equinox_module
from sneppx_jax._core.trees import T, is_instance


def in_evaluation_mode(model: T) -> T:
    """A copy that shares the arrays, in which every NNX and Equinox module is switched."""

    def is_module(node: PyTree) -> bool:
        return is_instance(node, "flax.nnx", "Module") or is_equinox_module(node)

    def switch(node: PyTree) -> PyTree:
        if is_equinox_module(node):
            return sys.modules["equinox"].nn.inference_mode(node)
        if is_instance(node, "flax.nnx", "Module"):
            node.eval()
        return node

    copy = jax.tree.map(lambda leaf: leaf, model)
    return jax.tree.map(switch, copy, is_leaf=is_module)
