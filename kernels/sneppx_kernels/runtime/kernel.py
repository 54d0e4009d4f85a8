"""A kernel: one JAX primitive with an XLA definition, tuned backends, and rules written once above them."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from sneppx_kernels.runtime import dispatch, sharding, store
from sneppx_kernels.runtime.batch import over_batch
from sneppx_kernels.runtime.operands import Abstract, Operand, Ranks, Signature, Static
from sneppx_kernels.runtime.trials import NO_VERDICT, Case, Verdict

GPU_PLATFORMS = ("cuda", "rocm")

Absent = tuple[str, ...]
"""The names of the arrays that a call leaves out. It is a parameter of the primitive."""

WithTangents = tuple[Sequence[Array], Sequence[Array | ad.Zero]]
"""Results, and the tangent of each."""

WithAxes = tuple[Sequence[Array], Sequence[int]]
"""Results, and the axis of each that `vmap` maps."""

_tunable: dict[tuple[str, ...], "Kernel"] = {}
"""The kernels that have a tuned backend, by their own name and those of their arrays."""


class Kernel(core.Primitive):
    """An operation on one example, applied over any number of leading batch axes.

    All operands have equally many batch axes; one of size 1 is shared, as in broadcasting. `vmap` therefore
    only adds an axis, and backends need no batching rule of their own.

    A kernel is called like a function, and any array but the first may be None. `results`, `xla`, the backends and
    the rules get the operands in that same form. The other methods take what the primitive does: the arrays that are
    present, and the parameter `absent`.

    Args:
        name: Shown in jaxprs and errors.
        ranks: Each operand's name, with its rank in one example.
        results: Maps one example's operand shapes, and the parameters, to the shapes of its results.
        xla: The definition for one example in plain JAX. It returns a sequence.
        tuned: Faster implementations, by backend name.
        xla_for_gpu: Takes the place of the definition on a GPU's backend "xla". JAX never differentiates it.
        xla_if_partitioned: Prefer the definition in a program for several devices, because XLA can divide it
            along any axis, and a tuned backend only along the batch.
        derivative_of: The kernel whose operands this one's start with. It takes that kernel's backend and block
            sizes, because a backend's statistics mean nothing to another.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        *,
        ranks: Ranks,
        results: Callable[..., Sequence[ShapeDtypeStruct]],
        xla: Callable[..., Sequence[Array]],
        tuned: Mapping[str, dispatch.Implementation],
        xla_for_gpu: Callable[..., Sequence[Array]] | None = None,
        xla_if_partitioned: bool = False,
        derivative_of: "Kernel | None" = None,
    ) -> None:
        super().__init__(name)
        self.signature = Signature(ranks)
        self.results = results
        self.xla = xla
        self.tuned = tuned
        self.xla_for_gpu = xla_for_gpu
        self.xla_if_partitioned = xla_if_partitioned
        self.primal = derivative_of or self
        self.derivatives: list[Kernel] = []
        if derivative_of:
            derivative_of.derivatives.append(self)
        self._tuned_jvp: Callable[..., WithTangents] | None = None
        self._fold_vmap: Callable[..., WithAxes | None] | None = None
        self._xla_lowering: Callable[..., Sequence[Array]] | None = None
        self.def_impl(self._run_eagerly)
        self.def_abstract_eval(self._abstract_eval)
        mlir.register_lowering(self, self._lower)
        batching.primitive_batchers[self] = self._batch
        ad.primitive_jvps[self] = self._jvp
        if tuned:
            _tunable[name, *self.signature.array_ranks] = self

    def __reduce__(self) -> tuple[Callable[..., "Kernel"], tuple[str, ...]]:
        """Pickle a reference, for the process that tunes. The module of `results` is the one that defines a kernel."""
        return _find, (self.results.__module__, self.name, *self.signature.array_ranks)

    def __call__(self, *operands: Operand, backend: str | None, **params: Static) -> Sequence[Array]:
        named = dict(zip(self.signature.ranks, operands, strict=True))
        return self.call_by_name(self.signature.flatten(named), backend=backend, **params)

    def call_by_name(self, arrays: Mapping[str, Array], *, backend: str | None, **params: Static) -> Sequence[Array]:
        """Call the kernel on arrays under the names of its signature. One that is not named is absent."""
        dispatch.check_backend(backend)
        values = _as_arrays([arrays[name] for name in self.signature.array_ranks if name in arrays])
        bind = functools.partial(self.bind, absent=self.signature.absent(arrays), backend=backend, **params)
        return sharding.on_shards(bind, values, len(self.batch_shape(values)))

    def define_jvp(self, rule: Callable[..., WithTangents]) -> None:
        """`rule(arrays, tangents)` differentiates through other kernels. It gets two dicts, by the arrays' names.

        Without a rule, JAX differentiates the XLA definition.
        """
        self._tuned_jvp = rule

    def define_xla_lowering(self, function: Callable[..., Sequence[Array]]) -> None:
        """`function` takes the place of the definition on the backend "xla". JAX never differentiates it."""
        self._xla_lowering = function

    def define_batching(self, rule: Callable[..., WithAxes | None]) -> None:
        """`rule(axes, *operands)` may fold a `vmap` into the kernel's own axes, or return None to add a batch axis.

        `axes` has the axis of each array that is mapped, by name.
        """
        self._fold_vmap = rule

    def define_transpose(self, rule: Callable[..., Mapping[str, Array]]) -> None:
        """`rule(cotangents, *operands)` gives, by name, a cotangent over the whole batch for each undefined array."""

        def transpose(
            cotangents: Sequence[Array | ad.Zero], *values: Operand, absent: Absent, **params: Static
        ) -> list[Array | None]:
            arrays = self.signature.name(values, absent)
            dense_cotangents = [ad.instantiate_zeros(x) for x in cotangents]
            gradients = rule(dense_cotangents, *self.signature.nest(arrays), **params)
            return [
                _sum_to(gradients[name], x.aval.shape) if name in gradients and ad.is_undefined_primal(x) else None
                for name, x in arrays.items()
            ]

        ad.primitive_transposes[self] = transpose

    def batch_shape(self, values: Sequence[Abstract]) -> tuple[int, ...]:
        first_rank = next(iter(self.signature.array_ranks.values()))
        batch_rank = values[0].ndim - first_rank
        return jax.lax.broadcast_shapes(*(x.shape[:batch_rank] for x in values))

    def choose(
        self, values: Sequence[Abstract], platform: str, backend: str | None, absent: Absent = (), **params: Static
    ) -> dispatch.Choice:
        operands = self.signature.unflatten(values, absent)
        verdict = self._verdict(values, platform, absent, params)
        tuned = self.tuned
        if self.primal is not self and backend is None and dispatch.candidates(tuned, platform):
            primal_values, primal_absent = self.primal_call(values, absent)
            primal_choice = self.primal.choose(primal_values, platform, None, primal_absent, **params)
            if primal_choice.backend == "xla":
                return primal_choice._replace(kernel=self.name)
            tuned = {primal_choice.backend: tuned[primal_choice.backend]}
        return dispatch.choose(self.name, tuned, operands, platform, backend, verdict, **params)

    def primal_call(self, values: Sequence[Abstract], absent: Absent) -> tuple[list[Abstract], Absent]:
        """The arguments of the call that this one is a derivative of, or else its own."""
        arrays = self.signature.name(values, absent)
        signature = self.primal.signature
        return [arrays[name] for name in signature.array_ranks if name in arrays], signature.absent(arrays)

    def case(self, values: Sequence[Abstract], absent: Absent, params: Mapping[str, Static]) -> Case:
        """What a call is tuned as."""
        batch_rank = len(self.batch_shape(values))
        example = [ShapeDtypeStruct(x.shape[batch_rank:], x.dtype) for x in values]
        return Case.of(self.name, self.signature.name(example, absent), params)

    def _verdict(
        self, values: Sequence[Abstract], platform: str, absent: Absent, params: Mapping[str, Static]
    ) -> Verdict:
        if not dispatch.candidates(self.tuned, platform) or platform != dispatch.default_platform():
            return NO_VERDICT
        if dispatch.has_symbolic_shape(values):
            return NO_VERDICT
        return Verdict.on(self.primal.case(*self.primal_call(values, absent), params), store.current())

    def definition(self, *values: Array, absent: Absent = (), **params: Static) -> list[Array]:
        """The XLA definition over the whole batch."""
        return self._over_batch(self.xla, values, absent, params)

    def _over_batch(
        self,
        function: Callable[..., Sequence[Array]],
        values: Sequence[Array],
        absent: Absent,
        params: Mapping[str, Static],
    ) -> list[Array]:
        operands = self.signature.unflatten(_as_arrays(values), absent)
        one_example = functools.partial(function, **params)
        return list(over_batch(one_example, self.batch_shape(values), *operands))

    def _run_for_gpu(self, *values: Array, absent: Absent, **params: Static) -> list[Array]:
        assert self.xla_for_gpu is not None
        return self._over_batch(self.xla_for_gpu, values, absent, params)

    def run_on(self, backend: str, *values: Array, absent: Absent = (), **params: Static) -> list[Array]:
        """One backend's implementation over the whole batch."""
        if backend == "xla":
            return self._over_batch(self._xla_lowering or self.xla, values, absent, params)
        operands = self.signature.unflatten(values, absent)
        implementation = self.tuned[backend]
        sizes = implementation.block_sizes(operands, **params)
        contenders = dispatch.contenders(backend, sizes)
        best = self._verdict(values, dispatch.PLATFORMS[backend], absent, params).best(contenders)
        function = implementation.load(sizes[contenders.index(best)])
        return jax.tree.leaves(function(*operands, batch=self.batch_shape(values), **params))

    def definition_jvp(
        self, values: Sequence[Array], tangents: Sequence[Array | ad.Zero], **params: Static
    ) -> WithTangents:
        """The definition's results and their tangents."""
        nonzero = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
        variables = {i: values[i] for i in nonzero}

        def function(variables: dict[int, Array]) -> list[Array]:
            merged = [variables.get(i, x) for i, x in enumerate(values)]
            return self.definition(*merged, **params)

        return jax.jvp(function, (variables,), (nonzero,))

    def _run_eagerly(self, *values: Array, **params: Static) -> Sequence[Array]:
        with jax.disable_jit(False):
            return _bind_compiled(self, tuple(params.items()), *values)

    def _abstract_eval(
        self, *values: ShapedArray, absent: Absent, backend: str | None, **params: Static
    ) -> list[ShapedArray]:
        batch = self.batch_shape(values)
        example = [ShapeDtypeStruct(x.shape[len(batch) :], x.dtype) for x in values]
        results = self.results(*self.signature.unflatten(example, absent), **params)
        first = values[0]
        unsharded = first.sharding.update(spec=jax.P())
        return [
            first.update(shape=batch + x.shape, dtype=x.dtype, weak_type=False, sharding=unsharded) for x in results
        ]

    def _lower(
        self, ctx: mlir.LoweringRuleContext, *values: mlir.ir.Value, backend: str | None, **params: Static
    ) -> Sequence[mlir.ir.Value]:
        platform = "+".join(ctx.platforms or ctx.module_context.platforms)
        if backend is None and self.xla_if_partitioned and sharding.is_partitioned(ctx):
            backend = "xla"
        avals = sharding.shaped(ctx.avals_in)
        chosen = self.choose(avals, platform, backend, **params).backend
        is_automatic = chosen not in ("xla", backend, *dispatch.preferred())
        if is_automatic and self._suits_only_xla(ctx, chosen, params["absent"]):
            chosen = "xla"
        function = functools.partial(self.run_on, chosen, **params)
        if chosen == "xla" and backend is None and self._follows_another_backend(avals, platform, **params):
            function = functools.partial(self.definition, **params)  # It reads no statistics.
        if chosen == "xla" and platform in GPU_PLATFORMS and self.xla_for_gpu:
            function = functools.partial(self._run_for_gpu, **params)
        if chosen in ("xla", "cpu"):
            return mlir.lower_fun(function)(ctx, *values)
        return sharding.lower_for_fixed_shapes(function, self.batch_shape(avals), ctx, *values)

    def _follows_another_backend(
        self, values: Sequence[Abstract], platform: str, absent: Absent, **params: Static
    ) -> bool:
        """Whether this is a derivative, and its statistics may come from a backend other than XLA."""
        if self.primal is self:
            return False
        primal_values, primal_absent = self.primal_call(values, absent)
        return self.primal.choose(primal_values, platform, None, primal_absent, **params).backend != "xla"

    def _suits_only_xla(self, ctx: mlir.LoweringRuleContext, chosen: str, absent: Absent) -> bool:
        """An exported program must run on other cards, and in processes that have no CPU kernels.

        Under an accelerator's kernel, each device would repeat a batch that does not divide.
        """
        if ctx.module_context.lowering_parameters.for_export:
            return True
        if chosen == "cpu":
            return False
        primal_values, _ = self.primal_call(sharding.shaped(ctx.avals_in), absent)
        return math.prod(self.primal.batch_shape(primal_values)) % sharding.device_count(ctx) != 0

    def _batch(
        self, values: Sequence[Array], axes: Sequence[int | None], *, absent: Absent, **params: Static
    ) -> WithAxes:
        arrays = self.signature.name(_as_arrays(values), absent)
        mapped = {name: axis for name, axis in zip(arrays, axes, strict=True) if axis is not None}
        if self._fold_vmap is not None:
            folded = self._fold_vmap(mapped, *self.signature.nest(arrays), **params)
            if folded is not None:
                return folded
        batched = {name: jnp.moveaxis(x, mapped[name], 0) if name in mapped else x[None] for name, x in arrays.items()}
        results = self.call_by_name(batched, **params)
        return results, [0] * len(results)

    def _jvp(
        self,
        values: Sequence[Array],
        tangents: Sequence[Array | ad.Zero],
        *,
        absent: Absent,
        backend: str | None,
        **params: Static,
    ) -> WithTangents:
        lowers_as_defined = self._xla_lowering is None and self.xla_for_gpu is None
        if self._tuned_jvp is None or (backend == "xla" and lowers_as_defined):
            return self.definition_jvp(values, tangents, absent=absent, **params)
        arrays = self.signature.name(_as_arrays(values), absent)
        return self._tuned_jvp(arrays, self.signature.name(tangents, absent), backend=backend, **params)


def _find(module: str, *names: str) -> Kernel:
    importlib.import_module(module)
    return _tunable[names]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind_compiled(kernel: Kernel, params: tuple[tuple[str, Static], ...], *operands: Array) -> Sequence[Array]:
    return kernel.bind(*operands, **dict(params))


def _as_arrays(operands: Sequence[Array]) -> tuple[Array, ...]:
    """A transform hands a constant to a rule as the NumPy array that the caller gave, which a tracer cannot index."""
    return tuple(x if isinstance(x, Array) else jnp.asarray(x) for x in operands)


def _sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    shared = tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis])
    return x.sum(shared, keepdims=True) if shared else x


def which_backend(function: Callable[..., object], *args: object, platform: str | None = None) -> list[dispatch.Choice]:
    """List the kernel calls in `function(*args)` with the backend that each gets, without running any.

    Args:
        function: Any function that JAX can trace.
        *args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s.
        platform: "cpu", "cuda" or "tpu". By default that of JAX's default device.
    """
    platform = platform or dispatch.default_platform()
    calls = kernel_calls(jax.make_jaxpr(function)(*args).jaxpr)
    return [kernel.choose(values, platform, **params) for kernel, values, params in calls]


def kernel_calls(jaxpr: core.Jaxpr) -> Iterator[tuple[Kernel, Sequence[ShapedArray], dict[str, Static]]]:
    """Each call in a program, with the arguments and the parameters of its primitive."""
    for equation in jaxpr.eqns:
        if isinstance(equation.primitive, Kernel):
            yield equation.primitive, sharding.shaped([x.aval for x in equation.invars]), dict(equation.params)
        for inner in core.jaxprs_in_params(equation.params):
            yield from kernel_calls(inner)
