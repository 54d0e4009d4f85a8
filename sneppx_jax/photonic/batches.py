"""Run a changed program on each of several batches, and compile it once for all that are alike."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import jax
from jaxtyping import PyTree

from sneppx_jax.photonic.survey import Survey
from sneppx_jax.rewrite.fingerprints import fingerprint
from sneppx_jax.rewrite.programs import Program

Batches = Iterable[PyTree]
"""Each is a tuple of a function's arguments, or its only argument."""


def arguments_of(batches: Batches) -> list[tuple[PyTree, ...]]:
    is_one_batch = isinstance(batches, tuple | Mapping) or hasattr(batches, "shape")
    if is_one_batch or not isinstance(batches, Iterable):
        raise TypeError(
            "batches must be a list or an iterator, such as [x] or [(params, x1), (params, x2)]; "
            f"got a {type(batches).__name__}"
        )
    arguments = [batch if type(batch) is tuple else (batch,) for batch in batches]
    if not arguments:
        raise ValueError("batches is empty")
    return arguments


def compiled_for_each(
    surveys: Iterable[Survey], run: Callable[..., PyTree]
) -> Iterator[tuple[Survey, Callable[..., PyTree]]]:
    """Each survey with a compiled function of `args`, which gives `run(survey, program, *args)`."""

    def compile_for(survey: Survey) -> Callable[..., PyTree]:
        jaxpr = survey.call.program.jaxpr
        return jax.jit(lambda constants, *args: run(survey, Program(jaxpr, constants), *args))

    compiled: dict[Hashable, Callable[..., PyTree]] = {}
    for survey in surveys:
        jaxpr, constants = survey.call.program
        if any(isinstance(constant, jax.core.Tracer) for constant in constants):
            raise TypeError("calibrate and rank need the values of their arrays: call them outside jit, grad and vmap")
        key = fingerprint(jaxpr), tuple((each.layer, each.attention) for each in survey.on_chip)
        if key not in compiled:
            compiled[key] = compile_for(survey)
        yield survey, jax.tree_util.Partial(compiled[key], list(constants))
