"""Keep a sharded batch sharded, in each of JAX's three modes: automatic, explicit and manual."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import PartitionSpec


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will still divide the program that is being lowered among devices."""
    axes: Any = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return set(axes.manual_axes) != set(axes.mesh.axis_names)
    return axes.num_devices > 1


def batch_attributes(ctx: mlir.LoweringRuleContext, batch_rank: int) -> dict[str, Any]:
    """The attributes that let XLA's partitioner cut a custom call along its batch axes, and no others."""
    sides: Any = ctx.avals_in, ctx.avals_out
    sizes = list(sides[1][0].shape[:batch_rank])

    def factor(number: int) -> str:
        return chr(ord("i") + number) if number < 18 else f"z_{number - 17}"

    def mapping(shape: Sequence[int]) -> str:
        numbers = [*range(batch_rank), *range(len(sizes), len(sizes) + len(shape) - batch_rank)]
        sizes.extend(shape[batch_rank:])
        return f"[{', '.join(map(factor, numbers))}]"

    operands, results = (", ".join(mapping(x.shape) for x in avals) for avals in sides)
    factors = ", ".join(f"{factor(number)}={size}" for number, size in enumerate(sizes))
    rule = f"#sdy.op_sharding_rule<({operands})->({results}) {{{factors}}}, custom>"
    frontend: dict[str, Any] = {"num_batch_dims": mlir.ir.StringAttr.get(str(batch_rank))}
    return {
        "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
        "mhlo.frontend_attributes": mlir.ir.DictAttr.get(frontend),
    }


def is_explicit(x: Array) -> bool:
    """Whether an array's type says that it is sharded."""
    return any(jax.typeof(x).sharding.spec)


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
    specs = tuple(
        PartitionSpec(*(axes if size > 1 else None for axes, size in zip(batch, x.shape, strict=False)))
        for x in operands
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda *shards: on_shards(function, shards, batch_rank),
            in_specs=specs,
            out_specs=PartitionSpec(*batch),
            axis_names=set(mesh.explicit_axes),
        )(*jax.sharding.reshard(tuple(operands), specs))
