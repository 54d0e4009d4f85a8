"""Check a contender against the definition, and time it. This runs in the child process, which holds the device."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax._tuning import examples
from sneppx_jax._tuning.calls import Call, Survey, distinct
from sneppx_kernels.runtime import dispatch, store
from sneppx_kernels.runtime.kernel import which_backend
from sneppx_kernels.runtime.trials import XLA, Contender, Trial

TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 1e-2, "bfloat16": 3e-2}
"""In float32, one activation that rounds to the other INT8 code already moves a quantised product by 1e-4."""

_SLACK = 4
"""By default XLA rounds float32 factors to TF32 or bfloat16. A contender may have this many times the error of that."""

_REPEATS = 3
_ROUNDS = 5
_SECONDS_A_ROUND = 0.01

Program = Callable[..., list[Array]]


class Contest(NamedTuple):
    call: Call
    challengers: list[list[Contender]]  # By backend, and then by block sizes.


class Bench:
    """The session asks for `prepare`, `compile` and `run` one by one, so that it knows where a failure came from."""

    def __init__(self) -> None:
        self._programs: dict[tuple[object, ...], Program] = {}

    def open(self) -> str:
        """Take the device. Returns the name of the folder for its trials."""
        return store.own_folder().name

    def survey(self, survey: Survey) -> list[Contest]:
        platform = dispatch.default_platform()
        calls = [call for call in distinct(survey()) if all(x.size for x in call.values) and examples.can_make(call)]
        contests = [Contest(call, call.challengers(platform)) for call in calls]
        return [contest for contest in contests if contest.challengers]

    def prepare(self, contest: Contest) -> None:
        """Make the call's arrays, and find what the definition gives for them."""
        self.call = contest.call
        self.contenders = [XLA, *(contender for sizes in contest.challengers for contender in sizes)]
        jax.config.update("jax_enable_x64", any(x.dtype.itemsize == 8 for x in self.call.values))
        self.arrays = {}  # The last call's memory is needed first.
        self.arrays = jax.device_put(examples.arrays(self.call))

        dtype = self.call.values[0].dtype.name
        self.has_backward = bool(self.call.kernel.derivatives)
        self.expected = self._results(self._program(None, self.has_backward))
        self.tolerance = TOLERANCES[dtype]
        if dtype == "float32":
            usual_error = error(self._results(self._program(XLA, self.has_backward)), self.expected)
            self.tolerance = np.clip(_SLACK * usual_error, self.tolerance, TOLERANCES["bfloat16"])

    def compile(self, contender: Contender) -> None:
        """Any call may be differentiated one day, so the backward pass is checked even where it is not timed."""
        self.contender = contender
        self.checked = self._program(contender, self.has_backward)
        self.timed = self._program(contender, self.call.gradient)

    def run(self) -> Trial:
        trial = functools.partial(Trial, self.call.case, self.call.gradient, self.contender)
        first, *repeats = (self._results(self.checked) for _ in range(_REPEATS))
        differing = [results for results in repeats if not all(map(np.array_equal, results, first))]
        errors = [error(results, self.expected) for results in (first, *differing)]
        if self.timed is not self.checked:
            outputs = self._results(self.timed)
            errors.append(error(outputs, self.expected[: len(outputs)]))
        worst = np.max(errors)  # Unlike Python's `max`, it keeps a NaN.
        if not worst <= self.tolerance:
            return trial("wrong", detail=f"error {worst:.0e}")
        return trial("varies" if differing else "passed", self._seconds(), f"error {worst:.0e}")

    def _results(self, program: Program) -> list[np.ndarray]:
        return jax.device_get(program(self.arrays))

    def _seconds(self) -> float:
        """A round queues several calls and waits once, so that launches hide behind the work."""

        def one_round(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                results = self.timed(self.arrays)
            jax.block_until_ready(results)
            return (time.perf_counter() - start) / calls

        once = one_round(1)
        if once > _ROUNDS * _SECONDS_A_ROUND:
            return min(once, one_round(1))
        calls = math.ceil(_SECONDS_A_ROUND / once)
        return statistics.median(one_round(calls) for _ in range(_ROUNDS))

    def _program(self, contender: Contender | None, backward: bool) -> Program:
        """None stands for the definition, at full precision."""
        key = self.call.case, contender, backward
        if key not in self._programs:
            function = functools.partial(_with_gradients if backward else _outputs, self.call, contender is None)
            with jax.default_matmul_precision("highest") if contender is None else self._choosing(contender, function):
                self._programs[key] = jax.jit(function).lower(self.arrays).compile()
        return self._programs[key]

    @contextlib.contextmanager
    def _choosing(self, contender: Contender, function: Program) -> Iterator[None]:
        """As if tuning had chosen this contender, so that the call takes the same path as in a user's program."""
        ranking = [Trial(self.call.case, False, x, "passed", float(x != contender)) for x in self.contenders]
        with store.pinned(frozenset(ranking)):
            choice, *_ = which_backend(function, self.arrays)
            if choice.backend != contender.backend:
                raise RuntimeError(f"the call went to {choice.backend}: {choice.reason}")
            yield


def _outputs(call: Call, by_definition: bool, arrays: dict[str, Array]) -> list[Array]:
    """A kernel's second result holds statistics in the backend's own units, and is left out."""
    if by_definition:
        values = [arrays[name] for name in call.kernel.signature.array_ranks if name in arrays]
        first, *others = call.kernel.definition(*values, absent=call.absent, **call.params)
    else:
        first, *others = call.kernel.call_by_name(arrays, backend=None, **call.params)
    return [first, *others[1:]]


def _with_gradients(call: Call, by_definition: bool, arrays: dict[str, Array]) -> list[Array]:
    constants = () if call.params.get("bias_gradient") else ("x.bias",)
    floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact) and name not in constants}
    outputs, pullback = jax.vjp(lambda floats: _outputs(call, by_definition, arrays | floats), floats)
    cotangents = [jnp.sin(jnp.arange(x.size, dtype=jnp.float32)).reshape(x.shape).astype(x.dtype) for x in outputs]
    return [*outputs, *jax.tree.leaves(pullback(cotangents))]


def error(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest relative error of any result, by its largest element or by its norm. NaN if a result holds one.

    The norm shows an error in many small elements, such as the late rows of causal attention.
    """
    errors = []
    for result, reference in zip(results, expected, strict=True):
        wide = jnp.promote_types(reference.dtype, jnp.float32)
        is_same = result == reference  # Also where both are the -inf of a query that sees no key.
        with np.errstate(invalid="ignore"):
            difference = np.where(is_same, 0, result.astype(wide) - reference.astype(wide)).ravel()
        finite = np.nan_to_num(reference.astype(wide), posinf=0, neginf=0).ravel()
        for order in (2, np.inf):
            errors.append(np.linalg.norm(difference, order) / (np.linalg.norm(finite, order) or 1))
    return float(np.max(errors))
