"""Keep a sharded batch sharded, in each of JAX's three modes: automatic, explicit and manual."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

MeshAxes = str | tuple[str, ...] | None
"""One entry of a `PartitionSpec`."""


def shaped(avals: Sequence[object] | None) -> Sequence[ShapedArray]:
    """A kernel's abstract values are all arrays, which JAX's annotations leave open."""
    return cast(Sequence[ShapedArray], avals)


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will still divide the program that is being lowered among devices."""
    axes: Any = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return set(axes.manual_axes) != set(axes.mesh.axis_names)
    return axes.num_devices > 1


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """Among how many devices XLA will still divide the program."""
    axes: Any = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def has_several_devices(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the program runs on more than one, whoever divides it."""
    axes: Any = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return axes.mesh.size > 1
    return axes.num_devices > 1


def batch_attributes(ctx: mlir.LoweringRuleContext, batch_rank: int) -> dict[str, Any]:
    """The attributes that let XLA's partitioner cut a custom call along its batch axes, and no others."""
    # Shardy describes an operation as an einsum does: axes that are cut alike share a named factor.
    sizes = list(shaped(ctx.avals_out)[0].shape[:batch_rank])

    def factor(number: int) -> str:
        """Shardy's names run from i to z, and go on with z_1."""
        return chr(ord("i") + number) if number < 18 else f"z_{number - 17}"

    def factors_of(x: ShapedArray) -> str:
        names = []
        for axis, size in enumerate(x.shape):
            if axis < batch_rank and size == sizes[axis]:
                names.append(factor(axis))
            else:
                names.append(factor(len(sizes)))
                sizes.append(size)
        return f"[{', '.join(names)}]"

    operands = ", ".join(factors_of(x) for x in shaped(ctx.avals_in))
    results = ", ".join(factors_of(x) for x in shaped(ctx.avals_out))
    factors = ", ".join(f"{factor(number)}={size}" for number, size in enumerate(sizes))
    rule = f"#sdy.op_sharding_rule<({operands})->({results}) {{{factors}}}, custom>"
    frontend: dict[str, Any] = {"num_batch_dims": mlir.ir.StringAttr.get(str(batch_rank))}
    return {
        "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
        "mhlo.frontend_attributes": mlir.ir.DictAttr.get(frontend),
    }


def lower_for_fixed_shapes(
    function: Callable[..., Sequence[Array]],
    batch: Sequence[int],
    ctx: mlir.LoweringRuleContext,
    *values: mlir.ir.Value,
) -> Sequence[mlir.ir.Value]:
    """Lower a function whose custom calls XLA cannot cut, by sharding its batch over the devices beforehand.

    The operands' shardings are not known yet, so each free axis of the mesh takes the first batch axis that it
    divides. That moves no data if the batch is sharded in the mesh's order.

    One device gets a `shard_map` too. Outside of one, JAX's cuDNN binding needs the list of devices, which JAX
    supplies only if it met that call in the jaxpr.
    """
    # The libraries behind such calls do not track which manual axes a value varies over.
    ctx = ctx.replace(avals_in=[ShapedArray(x.shape, x.dtype) for x in shaped(ctx.avals_in)])
    context: Any = ctx.module_context.axis_context
    in_shard_map = isinstance(context, mlir.SPMDAxisContext)
    if in_shard_map and not is_partitioned(ctx):
        return mlir.lower_fun(function)(ctx, *values)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = context.abstract_mesh or AbstractMesh((context.num_devices,), ("devices",))
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    mesh = mesh.update_axis_types(dict.fromkeys(free, AxisType.Auto))
    shard_shape = list(batch)
    batch_spec: list[tuple[str, ...]] = [() for _ in batch]
    for name in free:
        for axis, size in enumerate(shard_shape):
            if size > 1 and size % mesh.shape[name] == 0:
                shard_shape[axis] //= mesh.shape[name]
                batch_spec[axis] += (name,)
                break

    def on_devices(*operands: Array) -> Sequence[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            on_each = jax.shard_map(
                function,
                in_specs=_batch_specs(batch_spec, operands),
                out_specs=PartitionSpec(*batch_spec),
                axis_names=set(free),
                check_vma=False,
            )
            return on_each(*operands)

    return mlir.lower_fun(on_devices)(ctx, *values)


def _batch_specs(batch: Sequence[MeshAxes], operands: Sequence[Array]) -> tuple[PartitionSpec, ...]:
    """Each operand's batch axes over these mesh axes, except those that it shares."""
    return tuple(
        PartitionSpec(*(axes if size > 1 else None for axes, size in zip(batch, x.shape, strict=False)))
        for x in operands
    )


def is_explicit(x: Array) -> bool:
    """Whether an array's type says that it is sharded."""
    return any(jax.typeof(x).sharding.spec)


def left_to_xla(backend: str | None, *operands: Array) -> bool:
    """Whether to call a kernel's definition directly: on request, or so that explicit sharding may cut any axis."""
    return backend == "xla" or (backend is None and any(map(is_explicit, operands)))


def possible_shards(x: Array, axis: int = 0) -> int:
    """The most equal parts into which the mesh may cut an axis. Which automatic axes do is known only later.

    Work that mixes the items of an axis, such as a sort, stays on its device if it takes these parts as a batch.
    """
    sharding = jax.typeof(x).sharding
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    names = *jax.tree.leaves(sharding.spec[axis : axis + 1]), *mesh.auto_axes
    return math.gcd(x.shape[axis], math.prod(mesh.shape[name] for name in names)) if x.size else 1


def _varying_alike(operands: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, mark every operand as varying over each mesh axis that any of them varies over."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    all_axes = frozenset().union(*varying)
    marked = []
    for x, axes in zip(operands, varying, strict=True):
        missing = tuple(all_axes - axes)
        marked.append(jax.lax.pcast(x, missing, to="varying") if missing else x)
    return marked


def on_shards(function: Callable[..., Sequence[Array]], operands: Sequence[Array], batch_rank: int) -> Sequence[Array]:
    """Call `function` on operands that are not explicitly sharded and that vary over the same manual axes."""
    sharded = [jax.typeof(x).sharding for x in operands if is_explicit(x)]
    if not sharded:
        return function(*_varying_alike(operands))

    mesh = sharded[0].mesh
    batch_specs = [sharding.spec[:batch_rank] for sharding in sharded]
    batch = max(batch_specs, key=lambda spec: sum(map(bool, spec)))  # The one that shards the most axes.
    specs = _batch_specs(batch, operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda *shards: on_shards(function, shards, batch_rank),
            in_specs=specs,
            out_specs=PartitionSpec(*batch),
            axis_names=set(mesh.explicit_axes),
        )(*jax.sharding.reshard(tuple(operands), specs))
