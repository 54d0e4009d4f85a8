"""Compile a function to an object file once, keep it on disk, and link it into the process.

Numba's own cache notices edits to one source file only, and loading from it starts the whole compiler. Here
the key covers every source file that the code can depend on, and a warm start only links.
"""

import contextlib
import functools
import hashlib
import inspect
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numba
import platformdirs

from sneppx_kernels.runtime import abi, target

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"sneppx_kernels(?:\.| import )(\w+)")
_ENTRY = "sneppx_entry"
_DIGEST_BYTES = hashlib.sha256().digest_size
_libraries: list[llvm.ResourceTracker] = []  # Dropping one would unmap code that XLA still points to.
_library_numbers = itertools.count()


def directory() -> Path:
    return Path(os.environ.get("SNEPPX_CACHE_DIR") or platformdirs.user_cache_dir("sneppx"))


def _files_of(part: str) -> list[Path]:
    """The source of a folder or a module that lies directly in the package."""
    return [*_PACKAGE.glob(f"{part}/**/*.py"), *_PACKAGE.glob(f"{part}.py")]


def sources(file: Path) -> set[Path]:
    """What code in `file` can depend on: the runtime, its own kernel's folder, and each folder that these import."""
    pending = [file, *_files_of("runtime")]
    if file.is_relative_to(_PACKAGE):
        pending += _files_of(file.relative_to(_PACKAGE).parts[0])
    found: set[Path] = set()
    while pending:
        source = pending.pop()
        if source not in found:
            found.add(source)
            for part in set(_IMPORT.findall(source.read_text(encoding="utf-8"))) - {"runtime"}:
                pending += _files_of(part)
    return found


@functools.cache
def _key(file: Path) -> str:
    """A digest of everything but its arguments that decides the machine code of a function in `file`."""
    versions = numba.__version__, llvmlite.__version__, sys.version_info[:2], abi.installed_version()
    digest = hashlib.sha256(repr((versions, llvm.get_process_triple(), target.CPU, target.FEATURES)).encode())
    for source in sorted(sources(file)):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=target.CPU, features=target.FEATURES, opt=3, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(_machine(), use_jit_link=True)


def _compile(function: Callable[..., int]) -> bytes:
    words = [numba.int64] * len(inspect.signature(function).parameters)
    callback = numba.cfunc(numba.int64(*words), **target.OPTIONS)(function)
    module = llvm.parse_assembly(callback.inspect_llvm())
    module.get_function(callback.native_name).name = _ENTRY
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != _ENTRY:
            value.linkage = "internal"
    # With one entry point, LLVM sees that nothing raises and drops every reference to Python.
    machine = _machine()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_dead_arg_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, builder)
    if any(value.name == "numba_do_raise" for value in module.functions):
        raise TypeError("a kernel must not be able to raise; even a `range` whose step might be 0 can")
    return machine.emit_object(module)


def object_code(name: str, function: Callable[..., int], wrapped: Callable[..., None] | None = None) -> bytes:
    """The machine code of `function`, which takes and returns int64s. `name` must identify it.

    If `function` is the runtime's wrapper of a task, `wrapped` is that task.
    """
    file = Path((wrapped or function).__code__.co_filename)
    path = directory() / f"{name}-{_key(file)}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[:-_DIGEST_BYTES]
        if hashlib.sha256(code).digest() == stored[-_DIGEST_BYTES:]:
            return code
    code = _compile(function)
    with contextlib.suppress(OSError):  # A read-only cache or a full disk costs time, nothing else.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(code + hashlib.sha256(code).digest())
            draft.replace(path)
    return code


def link(code: bytes, **imports: int) -> int:
    """Load object code for the life of the process, with `imports` bound. Returns the function's address."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(_ENTRY)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    library = builder.link(_linker(), f"sneppx{next(_library_numbers)}")
    _libraries.append(library)
    return library[_ENTRY]
