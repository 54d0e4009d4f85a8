"""Attention through JAX's binding of cuDNN, for the calls that it covers.

cuDNN refuses some calls only as XLA compiles them, too late to fall back. The limits here are therefore those of both
passes, and of cuDNN's own front end as well as JAX's.
"""

import functools
from collections.abc import Sequence
from math import prod

import jax
import numpy as np
from jax import Array

from sneppx_kernels.attention import library
from sneppx_kernels.attention.library import Pattern
from sneppx_kernels.attention.operands import Operands, unread_option
from sneppx_kernels.runtime import dispatch, machine

_LEAST_VERSIONS = {80: 90800, 86: 90800, 87: 90800, 89: 90800, 90: 90800, 100: 90800, 103: 91100, 120: 90800}
"""By compute capability."""

_BROKEN_VERSIONS = (91000, 91001)
"""The front end refuses their backward pass."""

_MAX_GRID = 2**16 - 1
_MAX_ELEMENTS = 2**31 - 1

unsupported = functools.partial(dispatch.wrong_dtype, dtypes=("bfloat16", "float16"))


def uncovered(x: Operands, *others: object, scale: float, pattern: Pattern | None, **params: object) -> str | None:
    if reason := unread_option(x, params) or _wrong_card() or library.unknown_pattern(x, pattern):
        return reason
    assert pattern is not None
    causal, window = pattern
    if window is not None and not causal:
        return "a window needs causal"
    if not scale > 0:
        return "it takes only a positive scale"
    batch = np.broadcast_shapes(*(z.shape[: x.q.ndim - 3] for z in jax.tree.leaves((x, others))))
    return _wrong_shape(x, prod(batch)) or _wrong_version() or _refusal_by_jax(x, scale, pattern)


def _wrong_card() -> str | None:
    if dispatch.compute_capability() not in _LEAST_VERSIONS:
        return f"it needs a card of sm_80 or later: {', '.join(f'sm_{known}' for known in _LEAST_VERSIONS)}"
    return None


def _wrong_version() -> str | None:
    version = machine.cudnn_version()
    least = _LEAST_VERSIONS[dispatch.compute_capability()]
    if version < least or version in _BROKEN_VERSIONS:
        return f"it needs cuDNN {least} or later, other than {_BROKEN_VERSIONS}, and JAX has {version or 'none'}"
    if dispatch.compute_capability() // 10 == 10 and version < 91800 and machine.is_deterministic():
        return "on this card, the deterministic backward pass that XLA_FLAGS asks for needs cuDNN 91800"
    return None


def _wrong_shape(x: Operands, examples: int) -> str | None:
    queries, heads, dim = x.q.shape[-3:]
    keys, _, value_dim = x.v.shape[-3:]
    limit = 256 if dispatch.compute_capability() == 90 else 128
    if dim != value_dim or dim % 8 or dim > limit:
        return f"it takes heads of one size, a multiple of 8 up to {limit}; got {dim} and {value_dim}"
    if min(queries, keys) < 2:
        return "it takes at least two queries and two keys"
    if max(examples, heads) > _MAX_GRID or examples * max(queries, keys) * heads * dim > _MAX_ELEMENTS:
        return f"it takes up to {_MAX_GRID} examples or heads, and {_MAX_ELEMENTS} elements in an array"
    return None


def _refusal_by_jax(x: Operands, scale: float, pattern: Pattern) -> str | None:
    """Trace the call, in case this release of JAX has a condition that is not listed above."""
    example = [jax.ShapeDtypeStruct((1, *z.shape[-3:]), z.dtype) for z in (x.q, x.k, x.v)]
    try:
        jax.eval_shape(functools.partial(jax.vjp, _binding(x, scale, pattern)), *example)
    except (RuntimeError, ValueError) as error:
        return f"JAX says: {error}"
    return None


def _binding(x: Operands, scale: float, pattern: Pattern) -> library.Attend:
    """JAX writes the settings as JSON, which takes none of NumPy's numbers."""
    causal, window = pattern
    return functools.partial(
        jax.nn.dot_product_attention,
        scale=float(scale),
        is_causal=causal,
        local_window_size=None if window is None or window >= x.k.shape[-3] else (int(window) - 1, 0),
        implementation="cudnn",
    )


def forward(x: Operands, *, scale: float, pattern: Pattern, batch: tuple[int, ...]) -> Sequence[Array]:
    return library.forward(_binding(x, scale, pattern), x, batch)


def backward(
    x: Operands,
    out: Array,
    statistics: Array,
    dout: Array,
    dlse: None,
    *,
    scale: float,
    pattern: Pattern,
    batch: tuple[int, ...],
) -> Operands:
    return library.backward(_binding(x, scale, pattern), x, dout, batch)
