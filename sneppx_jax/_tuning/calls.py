"""The kernel calls of a program, in a form that can go to another process."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
from jax import ShapeDtypeStruct

from sneppx_kernels.runtime import dispatch
from sneppx_kernels.runtime.kernel import Absent, Kernel, kernel_calls
from sneppx_kernels.runtime.operands import Static
from sneppx_kernels.runtime.trials import Case, Contender


class Call(NamedTuple):
    kernel: Kernel
    values: list[ShapeDtypeStruct]  # The arguments of its primitive.
    absent: Absent
    params: dict[str, Static]
    gradient: bool  # Whether the program also takes its backward pass.

    @property
    def case(self) -> Case:
        return self.kernel.case(self.values, self.absent, self.params)

    def challengers(self, platform: str) -> list[list[Contender]]:
        """For each backend that can run the call, a contender for each of its block sizes."""
        operands = self.kernel.signature.unflatten(self.values, self.absent)
        found = []
        for name in dispatch.candidates(self.kernel.tuned, platform):
            backend = self.kernel.tuned[name]
            if backend.unsupported(operands, **self.params) is None:
                found.append(dispatch.contenders(name, backend.block_sizes(operands, **self.params)))
        return found


Survey = Callable[[], list[Call]]
"""Finds the calls to tune. It runs in the child process, so it must be picklable, and it may use the device."""


def calls_in(function: Callable[..., object], *args: object) -> list[Call]:
    """Those of `function(*args)` whose backend is left to the library. Nothing runs."""
    calls = []
    for kernel, values, params in kernel_calls(jax.make_jaxpr(function)(*args).jaxpr):
        if params.pop("backend") is None and kernel.tuned:
            primal_values, absent = kernel.primal_call(values, params.pop("absent"))
            shapes = [ShapeDtypeStruct(x.shape, x.dtype) for x in primal_values]
            calls.append(Call(kernel.primal, shapes, absent, params, gradient=kernel is not kernel.primal))
    return distinct(calls)


def distinct(calls: Iterable[Call]) -> list[Call]:
    """One call of each case, with its gradient if any of them has one."""
    found: dict[Case, Call] = {}
    for call in calls:
        if call.case not in found or call.gradient:
            found[call.case] = call
    return list(found.values())
