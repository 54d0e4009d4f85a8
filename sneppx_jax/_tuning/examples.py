"""Arrays for a call of which only the shapes are known: random numbers, and indices that make sense."""

import math

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from sneppx_jax._tuning.calls import Call
from sneppx_kernels.spmv.layouts import BLOCK, Blocks, Columns, Layout, Rows

Arrays = dict[str, np.ndarray]

MAX_BYTES = 1 << 29
"""A larger batch is cut down. It may have been meant for many devices."""

_POOL = 1_000_003
"""Drawing billions of numbers would take longer than the tuning, so they repeat. A prime divides no block."""


def can_make(call: Call) -> bool:
    """The sparse layouts that are packed for a CPU are not imitated."""
    operands = call.kernel.signature.unflatten(call.values, call.absent)
    return all(isinstance(x, Rows | Columns | Blocks) for x in operands if isinstance(x, Layout))


def arrays(call: Call) -> Arrays:
    rng = np.random.default_rng(0)
    shapes = call.kernel.signature.name(_fitting(call), call.absent)
    if "first" in shapes:
        shapes |= _used_matrices(shapes)
    drawn = {name: noise(x, rng) for name, x in shapes.items()}
    if "x.band" in drawn:
        chosen = _attention(drawn, call.params["known_band"])
    elif "cache.length" in drawn:
        chosen = _cached_attention(drawn)
    elif "ends" in drawn:
        chosen = _groups(drawn, rng)
    elif "shape" in call.params:
        chosen = _sparse(drawn, call, rng)
    else:
        chosen = {}
    for name in chosen.keys() & drawn.keys():
        drawn[name] = np.broadcast_to(chosen[name], shapes[name].shape).astype(shapes[name].dtype)
    return drawn


def noise(x: ShapeDtypeStruct, rng: np.random.Generator) -> np.ndarray:
    count = min(x.size, _POOL)
    if jnp.issubdtype(x.dtype, jnp.integer):
        limits = np.iinfo(x.dtype)
        pool = rng.integers(limits.min, limits.max, count, x.dtype, endpoint=True)
    elif x.dtype == bool:
        pool = rng.random(count) < 0.9
    else:
        pool = rng.uniform(-1, 1, count).astype(x.dtype)
    return np.resize(pool, x.shape)


def _fitting(call: Call) -> list[ShapeDtypeStruct]:
    """The call's shapes, with no more of the batch than fits."""
    batch = list(call.kernel.batch_shape(call.values))

    def shapes() -> list[ShapeDtypeStruct]:
        return [x.update(shape=(*map(min, batch, x.shape), *x.shape[len(batch) :])) for x in call.values]

    while math.prod(batch) > 1 and sum(x.size * x.dtype.itemsize for x in shapes()) > MAX_BYTES:
        batch[np.argmax(batch)] //= 2
    return shapes()


def _used_matrices(shapes: dict[str, ShapeDtypeStruct]) -> dict[str, ShapeDtypeStruct]:
    """A stack has the weights of all layers, and a call reads one matrix for each group."""
    axis = shapes["first"].ndim
    groups = shapes["ends"].shape[-1]
    stacks = {name: shapes[name] for name in ("values", "scales") if name in shapes}
    return {name: x.update(shape=(*x.shape[:axis], groups, *x.shape[axis + 1 :])) for name, x in stacks.items()}


def _attention(drawn: Arrays, known_band: tuple[int, int] | None) -> Arrays:
    queries = drawn["x.q"].shape[-3]
    keys = drawn["x.k"].shape[-3]
    offset = keys - queries
    return {
        "x.q": 8 * drawn["x.q"],  # A flat softmax would hide wrong scores.
        "x.band": np.array(known_band or (-queries, offset)),
        "x.q_segments": np.arange(offset, keys) >= keys // 4,
        "x.k_segments": np.arange(keys) >= keys // 4,
    }


def _cached_attention(drawn: Arrays) -> Arrays:
    layers, capacity = drawn["cache.k"].shape[-4:-2]
    return {
        "q": 8 * drawn["q"],
        "cache.k_scales": np.array(1 / 127),
        "cache.v_scales": np.array(1 / 127),
        "cache.layer": np.array(layers - 1),
        "cache.length": np.array(3 * capacity // 4),
    }


def _ends(total: int, weights: np.ndarray) -> np.ndarray:
    """Where each range ends, if the ranges share `total` items in proportion to their weights."""
    return np.rint(np.cumsum(weights) / weights.sum() * total)


def _groups(drawn: Arrays, rng: np.random.Generator) -> Arrays:
    """Experts are loaded unevenly. Scales are small, so that float16 holds the sums."""
    groups = drawn["ends"].shape[-1]
    rows = drawn["x"].shape[-2]
    loads = 0.5 + rng.random(size=(groups,))
    chosen = {"ends": _ends(rows, loads), "first": np.array(0)}
    if "scales" in drawn:
        chosen["scales"] = drawn["scales"] / 128
    return chosen


def _sparse(drawn: Arrays, call: Call, rng: np.random.Generator) -> Arrays:
    """Scattered columns, in rows that are as even or as skewed as the matrix's own choice of kernel says."""
    rows, columns = call.params["shape"]
    if "a.col_indices" not in drawn:
        count = drawn["a.rows"].shape[-1]
        squares_in_a_row = math.ceil(columns / BLOCK)
        places = np.arange(count) * (math.ceil(rows / BLOCK) * squares_in_a_row) // count
        return {"a.rows": places // squares_in_a_row, "a.columns": places % squares_in_a_row}
    entries = drawn["a.col_indices"].shape[-1]
    is_skewed = "strategy" in call.params and call.params["strategy"].gpu == "merge_path"
    lengths = rng.permutation(np.arange(1, rows + 1) ** -0.7) if is_skewed else np.ones(rows)
    return {
        "a.row_ptrs": np.append(0, _ends(entries, lengths)),
        "a.col_indices": rng.integers(columns, size=entries, dtype=np.int32),
    }
