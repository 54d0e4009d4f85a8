"""Turn Python functions into LLVM IR with Numba, and stop there.

Left to itself, Numba optimises every function and emits its machine code, and does so again inside each caller. None
of that code would run, so here Numba gets a code generator that only collects the IR.
"""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, compiler, errors, registry, types
from numba.core.base import BaseContext
from numba.core.runtime import rtsys
from numba.core.types.misc import unliteral

# Kernels run without the GIL, so they neither raise nor count references.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "boundscheck": False, "_nrt": False}


class _Library(codegen.CodeLibrary):
    """The IR of one function, and the libraries of the functions that it calls."""

    def __init__(self, generator: codegen.Codegen, name: str) -> None:
        super().__init__(generator, name)
        self.modules: list[str] = []
        self.callees: list[codegen.CodeLibrary] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(cgutils.normalize_ir_text(str(module)))

    def add_linking_library(self, library: codegen.CodeLibrary) -> None:
        if library is not rtsys.library:  # Numba offers its reference counting to every function.
            self.callees.append(library)

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def get_llvm_str(self) -> str:
        return "\n".join(self.modules)

    def get_function(self, name: str) -> None:
        raise NotImplementedError("the library holds text only")

    def get_asm_str(self) -> str:
        raise NotImplementedError("use `codegen.assembly(loader.source_of(function))`")


class _Collector(codegen.JITCPUCodegen):
    def create_library(self, name: str) -> _Library:
        return _Library(self, name)

    def set_env(self, name: str, environment: object) -> None:
        """Only code that touches Python objects has an environment."""


@functools.cache
def _collecting(context: BaseContext) -> BaseContext:
    context.refresh()  # The first time, this compiles Numba's runtime, which ordinary Numba code must be able to run.
    return context.subtarget(_internal_codegen=_Collector("sneppx"))


class _Pipeline(compiler.Compiler):
    def __init__(self, typing_context: object, context: BaseContext, *rest: object) -> None:
        super().__init__(typing_context, _collecting(context), *rest)


class _Function(registry.CPUDispatcher):
    """Numba would translate a function anew for each constant that it is passed, such as a counter's first value.

    This one keeps constants as types only if it cannot do without, as when one is the width of a vector.
    """

    def get_call_template(self, args: Sequence[types.Type], keywords: Mapping[str, types.Type]) -> object:
        plain = tuple(map(unliteral, args))
        if plain != tuple(args):
            with contextlib.suppress(errors.TypingError):
                return super().get_call_template(plain, keywords)
        return super().get_call_template(args, keywords)


def jit(function: Callable[..., Any], *, inline: bool) -> Any:
    """A function that other compiled code can call."""
    options = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": inline}
    return _Function(function, targetoptions=options | _OPTIONS, pipeline_class=_Pipeline)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Numba makes millions of objects and keeps most. Searching them for cycles takes a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def translate(function: Callable[..., int]) -> tuple[str, list[str]]:
    """The symbol of a C function that takes and returns int64s, and the IR of it and of all that it calls."""
    words = [numba.int64] * len(inspect.signature(function).parameters)
    with _without_garbage_collection():
        callback = numba.cfunc(numba.int64(*words), pipeline_class=_Pipeline, **_OPTIONS)(function)
    libraries = [callback._library]
    modules = []
    for library in libraries:
        if isinstance(library, _Library):
            modules += library.modules
            libraries += [callee for callee in dict.fromkeys(library.callees) if callee not in libraries]
        else:
            modules.append(library.get_llvm_str())
    return callback.native_name, modules
