"""Cross entropy with integer labels, which picks a logit by `take_along_axis` or by a product with `one_hot`."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sneppx_jax.rewrite.graph import Node
from sneppx_jax.rewrite.matching import Match
from sneppx_jax.rewrite.patterns.softmax import Exponentials, as_logsumexp_of, log_softmax_of, require_long_rows
from sneppx_jax.rewrite.views import Values, View, among, leaves, new_axis, regroup, size_of, without
from sneppx_kernels.rows import rules as rows


class Pick(NamedTuple):
    """One element from each row of `source`."""

    source: View
    labels: View
    otherwise: float | None  # What a label outside the row gives, or None if it is clipped.


def match(node: Node) -> Match | None:
    result = View.whole(node)
    if node.op != "sub":
        pick = _pick_of(result)
        found = pick and log_softmax_of(pick.source)
        if pick is None or found is None:
            return None
        return _on_kernel(result, pick, found, lambda losses, in_row, other: jnp.where(in_row, -losses, other))

    normalizer, picked = result.operands
    pick = _pick_of(picked)
    found = pick and as_logsumexp_of(normalizer, pick.source)
    if pick is None or found is None:
        return None
    return _on_kernel(result, pick, found, lambda losses, in_row, other: losses - jnp.where(in_row, 0, other))


def _pick_of(view: View) -> Pick | None:
    if view.op == "gather":
        return _gathered(view)
    return _by_one_hot(view) if view.op == "reduce_sum" else None


def _gathered(view: View) -> Pick | None:
    source, indices = view.node.operands
    params = view.node.params
    numbers = params["dimension_numbers"]
    *row_shape, classes = source.type.shape
    row_axes = [axis for axis, size in enumerate(row_shape) if size > 1]
    batching = sorted(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    takes_one = set(params["slice_sizes"]) == {1} and numbers.start_index_map == (len(row_shape),)
    if not takes_one or [axis for _, axis in batching if axis in row_axes] != row_axes:
        return None
    if indices.type.size * classes != source.type.size or not jnp.issubdtype(indices.type.dtype, jnp.signedinteger):
        return None
    row_layout = regroup(view.factors, row_shape)
    label_layout = regroup(view.factors, indices.type.shape)
    if row_layout is None or label_layout is None:
        return None
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return Pick(
        source=View.through(source, (*row_layout, new_axis(classes))),
        labels=View.through(indices, label_layout),
        otherwise=float(params["fill_value"]) if fills else None,
    )


def _by_one_hot(view: View) -> Pick | None:
    terms, classes = view.reduced()
    for source, one_hot in terms.pairs("mul"):
        equality = one_hot.operands[0] if one_hot.op == "convert_element_type" else one_hot
        for labels, counter in equality.pairs("eq"):
            if counter.op != "iota" or counter.dtype != jnp.int32 or among(labels.factors, classes):
                continue
            if leaves(counter.layout[counter.node.params["dimension"]]) == leaves(classes):
                return Pick(source, labels, 0.0) if among(source.factors, classes) == leaves(classes) else None
    return None


def _on_kernel(result: View, pick: Pick, found: Exponentials, finish: Callable[..., Array]) -> Match | None:
    """`finish(losses, in_row, otherwise)` gives the result from the kernel's."""
    logits = found.logits
    picked_axes = without(pick.source.factors, result.factors)
    if leaves(found.axes) != picked_axes or among(logits.factors, picked_axes) != picked_axes:
        return None
    if without(result.factors, logits.factors):
        return None
    require_long_rows(logits, found.axes)
    classes = size_of(found.axes)

    def compute(values: Values) -> list[Array]:
        row_axes = without(logits.factors, found.axes)
        labels = pick.labels.read(values, row_axes)
        labels = labels.astype(jnp.promote_types(labels.dtype, jnp.int32))
        if pick.otherwise is None:
            labels = jnp.clip(labels, 0, classes - 1)
        in_row = (labels >= 0) & (labels < classes)
        labels = jnp.where(in_row, labels, -1).astype(jnp.int32)
        losses = rows.row_losses(logits.read(values, row_axes, found.axes), labels, backend=None)
        return [result.write(finish(losses, in_row, pick.otherwise or 0.0), row_axes)]

    return Match([logits.node, pick.labels.node], compute, found.core, detail=f"{classes} classes")
