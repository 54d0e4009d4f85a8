"""Bring compiled functions into the process: from the cache if it has them, and else from the compiler."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding as llvm

from sneppx_kernels.runtime import cache, codegen, frontend, target

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_libraries: list[llvm.ResourceTracker] = []  # Dropping one would unmap code that XLA still points to.
_library_numbers = itertools.count()
_linking = threading.Lock()
_free_cores = threading.Semaphore(CORES)
_builds: list[threading.Thread] = []


def source_of(function: Callable[..., int]) -> codegen.Source:
    """The IR of `function`, which takes and returns int64s."""
    symbol, modules = frontend.translate(function)
    return codegen.Source(symbol, modules, target.CPU, target.FEATURES)


def object_code(name: str, function: Callable[..., int]) -> bytes:
    """The machine code of `function`, which takes and returns int64s. `name` must identify it."""
    path = cache.path_of(name, Path(function.__code__.co_filename))
    code = cache.read(path)
    if code is None:
        code = codegen.build(source_of(function))
        cache.write(path, code)
    return code


@functools.cache
def _linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(codegen.machine(target.CPU, target.FEATURES), use_jit_link=True)


def link(code: bytes, **imports: int) -> int:
    """Load object code for the life of the process, with `imports` bound. Returns the function's address."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(codegen.ENTRY)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    with _linking:
        library = builder.link(_linker(), f"sneppx{next(_library_numbers)}")
    _libraries.append(library)
    return library[codegen.ENTRY]


def keep_forever(memory: object) -> None:
    """For memory that linked code uses. XLA's threads may still be running it while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))


class Slot(ctypes.Structure):
    """Where the handler finds a task: its address, or why it has none. Both are 0 while it is being built."""

    _fields_ = (("task", ctypes.c_int64), ("error", ctypes.c_char_p))


def load_task(name: str, entry: Callable[..., int], task: Callable[..., None]) -> Slot:
    """Start to load `entry`, the runtime's wrapper of `task`.

    Numba's part of a compilation is done on return. LLVM's goes on beside the next kernel's and XLA's.
    """
    path = cache.path_of(name, Path(task.__code__.co_filename))
    code = cache.read(path)
    if code is not None:
        return Slot(link(code))
    slot = Slot()
    source = source_of(entry)
    thread = threading.Thread(target=_build, args=(source, path, slot), name=name, daemon=False)
    try:
        thread.start()
    except RuntimeError:  # No thread can start in an `atexit` function, from Python 3.12.
        _build(source, path, slot)
    else:
        _builds.append(thread)
    return slot


def _build(source: codegen.Source, path: Path, slot: Slot) -> None:
    try:
        with _free_cores:
            code = codegen.build_in_child(source)
        address = link(code)
        cache.write(path, code)
        slot.task = address
    except Exception as error:  # The call that waits for the task raises it.
        slot.error = f"sneppx: could not compile {path.stem}: {error}".encode()


def finish_builds() -> None:
    """Wait until every slot has its task or its error."""
    for thread in _builds:
        thread.join()


if hasattr(os, "register_at_fork"):
    # A forked process, such as a data loader's worker, would hold a build's pipes open, and the build would never end.
    os.register_at_fork(before=finish_builds)
