"""Keep a sharded batch sharded, in each of JAX's three modes: automatic, explicit and manual."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec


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


def batch_attributes(ctx: mlir.LoweringRuleContext, batch_rank: int) -> dict[str, Any]:
    """The attributes that let XLA's partitioner cut a custom call along its batch axes, and no others."""
    sides: Any = ctx.avals_in, ctx.avals_out
    sizes = list(sides[1][0].shape[:batch_rank])

    def factor(number: int) -> str:
        return chr(ord("i") + number) if number < 18 else f"z_{number - 17}"

    def mapping(shape: Sequence[int]) -> str:
        numbers = []
        for axis, size in enumerate(shape):
            follows_batch = axis < batch_rank and size == sizes[axis]
            numbers.append(axis if follows_batch else len(sizes))
            sizes.extend([] if follows_batch else [size])
        return f"[{', '.join(map(factor, numbers))}]"

    operands, results = (", ".join(mapping(x.shape) for x in avals) for avals in sides)
    factors = ", ".join(f"{factor(number)}={size}" for number, size in enumerate(sizes))
    rule = f"#sdy.op_sharding_rule<({operands})->({results}) {{{factors}}}, custom>"
    frontend: dict[str, Any] = {"num_batch_dims": mlir.ir.StringAttr.get(str(batch_rank))}
    return {
        "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
        "mhlo.frontend_attributes": mlir.ir.DictAttr.get(frontend),
    }


def lower_for_fixed_shapes(
    function: Callable[..., Any], batch: Sequence[int], ctx: mlir.LoweringRuleContext, *values: Any
) -> Any:
    """Lower a function whose custom calls XLA cannot cut, by dealing its batch out to the devices beforehand.

    The operands' shardings are not known yet, so each free axis of the mesh takes the first batch axis that it
    divides. That moves no data if the batch is sharded in the mesh's order.

    One device gets a `shard_map` too. Outside of one, JAX's cuDNN binding needs the list of devices, which JAX
    supplies only if it met that call in the jaxpr.
    """
    # The libraries behind such calls do not track which manual axes a value varies over.
    ctx = ctx.replace(avals_in=[ShapedArray(x.shape, x.dtype) for x in cast(Any, ctx.avals_in)])
    context: Any = ctx.module_context.axis_context
    in_shard_map = isinstance(context, mlir.SPMDAxisContext)
    if in_shard_map and not is_partitioned(ctx):
        return mlir.lower_fun(function)(ctx, *values)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = context.abstract_mesh or AbstractMesh((context.num_devices,), ("devices",))
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    mesh = mesh.update_axis_types(dict.fromkeys(free, AxisType.Auto))
    left, dealt = list(batch), [cast(tuple[str, ...], ())] * len(batch)
    for name in free:
        axis = next((axis for axis, size in enumerate(left) if size > 1 and size % mesh.shape[name] == 0), None)
        if axis is not None:
            left[axis], dealt[axis] = left[axis] // mesh.shape[name], (*dealt[axis], name)

    def on_devices(*operands: Array) -> Any:
        specs: dict[str, Any] = {"in_specs": _batch_specs(dealt, operands), "out_specs": PartitionSpec(*dealt)}
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(function, axis_names=set(free), check_vma=False, **specs)(*operands)

    return mlir.lower_fun(on_devices)(ctx, *values)


def _batch_specs(batch: Sequence[Any], operands: Sequence[Array]) -> tuple[PartitionSpec, ...]:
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


def on_shards(function: Callable[..., Any], operands: Sequence[Array], batch_rank: int) -> Any:
    """Call `function` on operands that are not explicitly sharded and that vary over the same manual axes."""
    sharded = [jax.typeof(x).sharding for x in operands if is_explicit(x)]
    if not sharded:
        varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
        missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
        return function(
            *(jax.lax.pcast(x, m, to="varying") if m else x for x, m in zip(operands, missing, strict=True))
        )

    mesh = sharded[0].mesh
    batch = max((s.spec[:batch_rank] for s in sharded), key=lambda spec: sum(map(bool, spec)))
    specs = _batch_specs(batch, operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda *shards: on_shards(function, shards, batch_rank),
            in_specs=specs,
            out_specs=PartitionSpec(*batch),
            axis_names=set(mesh.explicit_axes),
        )(*jax.sharding.reshard(tuple(operands), specs))
