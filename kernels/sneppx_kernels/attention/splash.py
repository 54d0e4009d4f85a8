"""Attention through the Splash kernel that JAX ships for TPUs, for the calls that it covers."""

import functools
from collections.abc import Callable, Sequence
from math import ceil

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType

from sneppx_kernels.attention import library
from sneppx_kernels.attention.library import Pattern
from sneppx_kernels.attention.operands import Operands, unread_option
from sneppx_kernels.runtime import dispatch, machine, tpu
from sneppx_kernels.runtime.batch import Results
from sneppx_kernels.runtime.operands import Operand

_SIDES = (512, 256, 1024, 128)
"""Of a square block of scores. The first that suits a call is its default."""

_OLD_CHIPS = ("TPU v2", "TPU v3")
_MAX_DIM = 256
_DIM_MULTIPLE = 64

unsupported = functools.partial(dispatch.wrong_dtype, dtypes=("float32", "bfloat16"))


def uncovered(x: Operands, *_: object, pattern: Pattern | None, **params: object) -> str | None:
    if reason := unread_option(x, params, reads=("softcap",)) or library.unknown_pattern(x, pattern):
        return reason
    assert pattern is not None
    if machine.card().startswith(_OLD_CHIPS):
        return f"it needs a TPU v4 or later, not a {machine.card()}"
    if max(x.q.shape[-1], x.v.shape[-1]) > _MAX_DIM:
        return f"it takes heads of up to {_MAX_DIM} channels"
    if not block_sizes(x, pattern=pattern):
        return (
            f"it takes at least {tpu.LANES} queries and keys, unless causal a multiple of {tpu.LANES} keys, "
            "and no more blocks than scalar memory can list"
        )
    return None


def block_sizes(x: Operands, *_: object, pattern: Pattern, **__: object) -> list[int]:
    queries = x.q.shape[-3]
    keys = x.k.shape[-3]
    causal, _window = pattern

    def suits(side: int) -> bool:
        # Keys can be padded only where the causal mask hides the padding. Three tables list the blocks.
        hides_padding = causal or keys % side == 0
        tables = 3 * ceil(queries / side) * ceil(keys / side)
        return side <= min(queries, keys) and hides_padding and tables <= tpu.SCALAR_WORDS

    sides = list(filter(suits, _SIDES))
    return [] if sides[:1] == [1024] else sides  # Only tuning can tell whether that size fits vector memory.


def _mask(shape: tuple[int, int], pattern: Pattern) -> splash.Mask:
    causal, window = pattern
    if window is None or window >= max(shape):
        return splash.CausalMask(shape) if causal else splash.FullMask(shape)
    return splash.LocalMask(shape, (window - 1, 0 if causal else window - 1), offset=0)


def _attend(q: Array, k: Array, v: Array, *, scale: float, softcap: float | None, pattern: Pattern, side: int) -> Array:
    _, queries, heads, _ = q.shape
    value_dim = v.shape[-1]
    q = (scale * q.astype(jnp.float32)).astype(q.dtype)
    q, k, v = (tpu.padded(z.swapaxes(1, 2), side, _DIM_MULTIPLE) for z in (q, k, v))
    blocks = splash.BlockSizes(
        block_q=side, block_kv=side, block_q_dkv=side, block_kv_dkv=side, block_q_dq=side, block_kv_dq=side
    )
    mask = splash.MultiHeadMask([_mask((q.shape[2], k.shape[2]), pattern)] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks, attn_logits_soft_cap=softcap)
    return jax.vmap(kernel)(q, k, v)[:, :, :queries, :value_dim].swapaxes(1, 2)


def _unchecked(function: Callable[..., Results], *operands: Operand) -> Results:
    """Splash does not say how its results vary over devices, so it cannot be traced where `shard_map` checks that.

    Only another `shard_map` turns the check off. All axes of the mesh are taken by now, so it gets a mesh of this one
    device. Mosaic wants that mesh's axes to have the same names.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        axes = len(mesh.axis_names)
        mesh = AbstractMesh((1,) * axes, mesh.axis_names, (AxisType.Auto,) * axes, abstract_device=mesh.abstract_device)
        function = jax.shard_map(function, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),  # A mesh cannot directly replace one of another size.
        jax.sharding.use_abstract_mesh(mesh),
        jax.enable_x64(False),  # A TPU has no 64-bit numbers, so literals in the kernel must not become such.
    ):
        return function(*operands)


def forward(
    x: Operands, *, scale: float, softcap: float | None, pattern: Pattern, batch: tuple[int, ...], blocks: int
) -> Sequence[Array]:
    attend = functools.partial(_attend, scale=scale, softcap=softcap, pattern=pattern, side=blocks)
    return _unchecked(functools.partial(library.forward, attend, batch=batch), x)


def backward(
    x: Operands,
    out: Array,
    statistics: Array,
    dout: Array,
    dlse: None,
    *,
    scale: float,
    softcap: float | None,
    pattern: Pattern,
    batch: tuple[int, ...],
    blocks: int,
) -> Operands:
    attend = functools.partial(_attend, scale=scale, softcap=softcap, pattern=pattern, side=blocks)
    return _unchecked(functools.partial(library.backward, attend, batch=batch), x, dout)
