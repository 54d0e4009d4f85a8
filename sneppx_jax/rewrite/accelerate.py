"""`accelerate`: run anyone's JAX function on our kernels.

Args:
    args: The arguments of the wrapped function.
    kwargs: Its keyword arguments.
"""

from __future__ import annotations

import collections
import functools
import inspect
import sys
import types
import warnings
from collections.abc import Hashable, Iterator

import jax
from jax.core import ShapedArray
from jax.extend import core
from jaxtyping import PyTree

from sneppx_jax._core.freed_memory import keep_if_on_cpu
from sneppx_jax.rewrite.compiling import compiled, why_not_compiled
from sneppx_jax.rewrite.leaks import Snapshot
from sneppx_jax.rewrite.planning import Speedup
from sneppx_jax.rewrite.report import Finding, Report
from sneppx_jax.rewrite.tracing import Function, TracedCall, trace_call
from sneppx_jax.rewrite.trees import flatten_in_order

MOST_COMPILATIONS = 8
"""A function whose trace is new so many times in a row, for arguments of the same shapes, is left to run as it is."""

LARGE = 2**18
"""A program with an array of so many elements would lose much of its time to page faults."""


@jax.tree_util.register_pytree_with_keys_class
class Accelerated:
    """The function that `accelerate` returns. As a pytree, it has the leaves of a module that it wraps.

    Attributes:
        fn: The function or module as it was given.
    """

    def __init__(self, fn: Function) -> None:
        if inspect.isroutine(fn):
            # A plain function keeps the marks of its decorators, such as Linen's `compact`.
            functools.update_wrapper(self, fn, updated=["__dict__"] if inspect.isfunction(fn) else [])
        self.fn = fn
        # By the shapes of the arguments. These only choose between two ways to the same result.
        self._runs_unchanged: set[Hashable] = set()
        self._compilations: collections.Counter[Hashable] = collections.Counter()

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Call the function on the kernels."""
        is_staged = _is_staged()
        shapes = None if is_staged else _shapes_of((args, kwargs))
        if shapes in self._runs_unchanged:
            return self.fn(*args, **kwargs)
        call = self._trace(args, kwargs)
        if not is_staged and isinstance(call, TracedCall):
            call = why_not_compiled(call.program) or call
        if isinstance(call, str):
            result = self.fn(*args, **kwargs)  # A mistake in the function is raised from here.
            warnings.warn(f"sx.accelerate runs the function unchanged: {call}", stacklevel=2)
            return result
        if max(_sizes(call.program.jaxpr), default=0) >= LARGE:
            keep_if_on_cpu()
        if is_staged:
            return call.finish(Speedup(call.program)())

        function = compiled(call.program)
        self._compilations[shapes] = 0 if function.calls else self._compilations[shapes] + 1
        results = function(call.program)
        if self._compilations[shapes] == MOST_COMPILATIONS:
            warnings.warn("sx.accelerate runs the function unchanged: its trace differs on every call", stacklevel=2)
        if self._compilations[shapes] == MOST_COMPILATIONS or not function.replaces_something:
            self._runs_unchanged.add(shapes)
        return call.finish(results)

    def report(self, /, *args: PyTree, **kwargs: PyTree) -> Report:
        """Say what a call with these arguments would replace, and why not the rest, without running it."""
        call = self._trace(args, kwargs)
        if isinstance(call, str):
            return Report((), (Finding("function", "", "", call),))
        findings = Speedup(call.program).findings()
        return Report(tuple(x for x in findings if x.reason is None), tuple(x for x in findings if x.reason))

    def _trace(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> TracedCall | str:
        """The traced call, or why it would not have the function's meaning."""
        snapshot = Snapshot((self.fn, args, kwargs))
        try:
            call = trace_call(self.fn, args, kwargs, keep_numpy=True)
        except Exception as error:  # Any function that works without JAX tracing it must go on working.
            if snapshot.finds_new_tracer(results=()):
                snapshot.restore()
            first_line, _, _ = str(error).partition("\n")
            return f"it cannot be traced ({first_line})"
        if snapshot.finds_new_tracer(call.leaves):
            snapshot.restore()
            return "it stores an array in an object that is not a pytree"
        if any(map(jax.export.is_symbolic_dim, _sizes(call.program.jaxpr))):
            return "its shapes are symbolic"
        return call.lost_change or call

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        """A decorated method binds as a function does."""
        return self if instance is None or not inspect.isfunction(self.fn) else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"accelerate({self.fn!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, Function]], Function | None]:
        if jax.tree_util.all_leaves([self.fn]):
            return [], self.fn
        return [(jax.tree_util.GetAttrKey("fn"), self.fn)], None

    @classmethod
    def tree_unflatten(cls, function: Function | None, modules: list[Function]) -> Accelerated:
        return cls(*modules) if function is None else cls(function)


def accelerate(fn: Function) -> Accelerated:
    """`fn`, with its attention, products, convolutions, norms and losses on this library's kernels.

    The result takes the same arguments and gives the same results, to rounding. It can be jitted, differentiated and
    vmapped. Its `report(*args)` says what is replaced, and why the rest is not.

    On a CPU, the first function with large arrays also calls `devices.keep_freed_memory`, unless you have.

    Args:
        fn: Any function that JAX can trace, jitted or not, an NNX or Equinox module, or a Linen module's `apply`.

    >>> import jax.numpy as jnp
    >>> fast = accelerate(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v)
    >>> x = jnp.ones((64, 8))
    >>> print(fast.report(x, x, x))
    Replaced:
      1 x attention float32[64, 8], 64 x 64
    Left alone: nothing
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}")
    linen = sys.modules.get("flax.linen")
    if linen is not None and isinstance(fn, linen.Module) and fn.scope is None:
        raise TypeError("a Linen module holds no weights: pass its method, as in sx.accelerate(model.apply)")
    return Accelerated(fn)


def _is_staged() -> bool:
    """Whether operations are being recorded, as under `jit`, and not run."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def _sizes(jaxpr: core.Jaxpr) -> Iterator[int]:
    """Those of all the arrays that a program reads or makes."""
    for equation in jaxpr.eqns:
        yield from (x.aval.size for x in (*equation.invars, *equation.outvars) if isinstance(x.aval, ShapedArray))
    for inner in core.subjaxprs(jaxpr):
        yield from _sizes(inner)


def _shapes_of(tree: PyTree) -> Hashable:
    """The shapes of the arrays, and the flags and strings that may choose what a function does."""
    leaves, _ = flatten_in_order(tree)
    return tuple(x if isinstance(x, bool | str) else getattr(x, "shape", None) for x in leaves)
