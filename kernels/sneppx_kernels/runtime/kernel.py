"""A kernel: one JAX primitive with an XLA definition, tuned backends, and rules written once above them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from sneppx_kernels.runtime import dispatch, sharding
from sneppx_kernels.runtime.batch import over_batch


class Kernel(core.Primitive):
    """An operation on one example, applied over any number of leading batch axes.

    All operands have equally many batch axes; one of size 1 is shared, as in broadcasting. `vmap` therefore
    only adds an axis, and backends need no batching rule of their own.

    Args:
        name: Shown in jaxprs and errors.
        ranks: The rank of each operand in one example.
        results: Maps one example's operand shapes, and the parameters, to the shapes of its results.
        xla: The definition for one example in plain JAX. It returns a sequence.
        tuned: Faster implementations, by backend name.
        xla_if_partitioned: Prefer the definition in a program for several devices, because XLA can divide it
            along any axis, and a tuned backend only along the batch.
        xla_shortcut: Gives the definition's results sooner, from the operands of a whole batch, or returns None.
            It is used only in lowering for one device, so it needs no derivative and may branch on the data.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        *,
        ranks: Sequence[int],
        results: Callable[..., Sequence[ShapeDtypeStruct]],
        xla: Callable[..., Sequence[Array]],
        tuned: Mapping[str, dispatch.Implementation],
        xla_if_partitioned: bool = False,
        xla_shortcut: Callable[..., Sequence[Array] | None] | None = None,
    ) -> None:
        super().__init__(name)
        self.ranks, self.results, self.xla, self.tuned = tuple(ranks), results, xla, tuned
        self.xla_if_partitioned = xla_if_partitioned
        self.xla_shortcut = xla_shortcut
        self._tuned_jvp: Callable[..., Any] | None = None
        self.def_impl(self._run_eagerly)
        self.def_abstract_eval(self._abstract_eval)
        mlir.register_lowering(self, self._lower)
        batching.primitive_batchers[self] = self._batch
        ad.primitive_jvps[self] = self._jvp

    def __call__(self, *operands: Array, backend: str | None, **params: Any) -> Sequence[Array]:
        dispatch.check_backend(backend)
        operands = _as_arrays(operands)
        bind = functools.partial(self.bind, backend=backend, **params)
        return sharding.on_shards(bind, operands, len(self.batch_shape(operands)))

    def batch_shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        return np.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in zip(operands, self.ranks, strict=True)))

    def choose(self, operands: Sequence[Any], platform: str, backend: str | None, **params: Any) -> dispatch.Choice:
        return dispatch.choose(self.name, self.tuned, operands, platform, backend, **params)

    def define_jvp(self, rule: Callable[..., Any]) -> None:
        """Differentiate through other kernels. Without a rule, JAX differentiates the XLA definition."""
        self._tuned_jvp = rule

    def define_batching(self, rule: Callable[..., Any]) -> None:
        """`rule(operands, axes)` may fold a `vmap` into the kernel's own axes, or return None to add a batch axis."""
        batching.primitive_batchers[self] = lambda *args, **params: (
            rule(*args, **params) or self._batch(*args, **params)
        )

    def define_transpose(self, rule: Callable[..., Sequence[Array | None]]) -> None:
        """`rule(cotangents, *operands)` gives a cotangent, over the whole batch, for each undefined operand."""

        def transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Array | None]:
            wide = rule([ad.instantiate_zeros(x) for x in cotangents], *operands, **params)
            return [
                _sum_to(gradient, x.aval.shape) if gradient is not None and ad.is_undefined_primal(x) else None
                for gradient, x in zip(wide, operands, strict=True)
            ]

        ad.primitive_transposes[self] = transpose

    def definition(self, *operands: Array, **params: Any) -> list[Array]:
        """The XLA definition over the whole batch."""
        one_example = functools.partial(self.xla, **params)
        return list(over_batch(one_example, self.batch_shape(operands), *_as_arrays(operands)))

    def _run_eagerly(self, *operands: Array, **params: Any) -> Sequence[Array]:
        with jax.disable_jit(False):
            return _bind_compiled(self, tuple(params.items()), *operands)

    def _abstract_eval(self, *operands: ShapedArray, backend: str | None, **params: Any) -> list[ShapedArray]:
        batch, first = self.batch_shape(operands), operands[0]
        example = [ShapeDtypeStruct(x.shape[len(batch) :], x.dtype) for x in operands]
        whole = first.sharding.update(spec=jax.P())
        return [
            first.update(shape=batch + x.shape, dtype=x.dtype, weak_type=False, sharding=whole)
            for x in self.results(*example, **params)
        ]

    def _lower(self, ctx: mlir.LoweringRuleContext, *values: Any, backend: str | None, **params: Any) -> Any:
        platform = "+".join(ctx.platforms or ctx.module_context.platforms)
        if backend is None and self.xla_if_partitioned and sharding.is_partitioned(ctx):
            backend = "xla"
        name = self.choose(ctx.avals_in, platform, backend, **params).backend

        def function(*operands: Array) -> Sequence[Array]:
            batch = self.batch_shape(operands)
            if name != "xla":
                return self.tuned[name].load()(*operands, batch=batch, **params)
            results = None
            if self.xla_shortcut and not sharding.is_partitioned(ctx):
                results = self.xla_shortcut(*operands, batch=batch, **params)
            return results or self.definition(*operands, **params)

        if name in ("xla", "cpu"):
            return mlir.lower_fun(function)(ctx, *values)
        return sharding.lower_for_fixed_shapes(function, self.batch_shape(ctx.avals_in), ctx, *values)

    def _batch(self, operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
        operands = _as_arrays(operands)
        moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
        results = self(*moved, **params)
        return results, [0] * len(results)

    def _jvp(self, operands: Sequence[Array], tangents: Sequence[Any], *, backend: str | None, **params: Any) -> Any:
        if self._tuned_jvp and backend != "xla":
            return self._tuned_jvp(_as_arrays(operands), tangents, backend=backend, **params)
        return self.definition_jvp(operands, tangents, **params)

    def definition_jvp(self, operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        """The definition's results and their tangents."""
        moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

        def function(moved: dict[int, Array]) -> list[Array]:
            return self.definition(*(moved.get(i, x) for i, x in enumerate(operands)), **params)

        return jax.jvp(function, ({i: operands[i] for i in moving},), (moving,))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind_compiled(kernel: Kernel, params: tuple[tuple[str, Any], ...], *operands: Array) -> Sequence[Array]:
    return kernel.bind(*operands, **dict(params))


def _as_arrays(operands: Sequence[Array]) -> tuple[Array, ...]:
    """A transform hands a constant to a rule as the NumPy array that the caller gave, which a tracer cannot index."""
    return tuple(x if isinstance(x, Array) else jnp.asarray(x) for x in operands)


def _sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    shared = tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis])
    return x.sum(shared, keepdims=True) if shared else x


def which_backend(function: Callable[..., Any], *args: Any, platform: str | None = None) -> list[dispatch.Choice]:
    """List the kernel calls in `function(*args)` with the backend that each gets, without running any.

    `platform` is "cpu", "cuda" or "tpu", by default that of JAX's default device.
    """
    platform = platform or dispatch.default_platform()

    def walk(jaxpr: core.Jaxpr) -> Iterator[dispatch.Choice]:
        for equation in jaxpr.eqns:
            if isinstance(equation.primitive, Kernel):
                operands = [x.aval for x in equation.invars]
                yield equation.primitive.choose(operands, platform, **equation.params)
            for inner in core.jaxprs_in_params(equation.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(function)(*args).jaxpr))
