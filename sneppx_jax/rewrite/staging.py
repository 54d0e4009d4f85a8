"""Compile a loop around a user's function once, however often the function or the arrays it closes over change.

`jax.jit` would key the loop on the function object. It would compile again for each new lambda and, worse, use old
weights when a name that the function reads has been rebound. So the function is traced on every call, and the key is
a fingerprint of what it computes.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import flax.errors
import jax
from jax import Array
from jax.extend import core
from jaxtyping import PyTree

from sneppx_jax.rewrite.fingerprints import fingerprint
from sneppx_jax.rewrite.planning import Speedup
from sneppx_jax.rewrite.programs import Program


@dataclass(frozen=True)
class _StagedFunction:
    """A traced function without its constants. Two that compute the same are equal."""

    fingerprint: Hashable
    result_structure: jax.tree_util.PyTreeDef
    jaxpr: core.Jaxpr = field(compare=False)

    def __call__(self, constants: list[Array], *args: PyTree) -> PyTree:
        results = Speedup(Program(self.jaxpr, constants))(*jax.tree.leaves(args))
        return jax.tree.unflatten(self.result_structure, results)


@contextlib.contextmanager
def refusing_training_mode() -> Iterator[None]:
    """Explain Flax's error for a model that changes when it is called."""
    try:
        yield
    except flax.errors.TraceContextError:
        raise ValueError(
            "the function changes an NNX model, as batch norm and dropout do in training: call model.eval() first"
        ) from None


@refusing_training_mode()
def stage(function: Callable[..., PyTree], *args: PyTree[Array | jax.ShapeDtypeStruct]) -> Callable[..., PyTree]:
    """`function` for arrays like `args`, on our tuned kernels, as a pytree that can be passed to a jitted function.

    Its leaves are the arrays that `function` closes over. No gradient reaches them.
    """
    # JAX caches traces by the function object, so it gets a new one.
    traced, result_shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    staged = _StagedFunction(fingerprint(traced.jaxpr), jax.tree.structure(result_shapes), traced.jaxpr)
    constants = [jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in traced.consts]
    return jax.tree_util.Partial(staged, constants)
