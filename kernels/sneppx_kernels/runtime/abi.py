"""The parts of XLA's C interface for custom calls (`xla/ffi/api/c_api.h`) that the bridge reads.

Each class lists the leading fields of the C struct `XLA_FFI_<class name>`. A test compares them with the
header that ships with the installed JAX.
"""

import ctypes
import functools
import re
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import jax

KNOWN_VERSIONS = ((0, 3), (0, 4), (0, 5))
METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED = 8
INTERNAL = 13
ITEM_BYTES = (0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 8, 2)  # by XLA_FFI_DataType, up to BF16


def header() -> str:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")


@functools.cache
def installed_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header())))


_HEAD = (("struct_size", c_size_t), ("extension_start", c_void_p))


class Api_Version(ctypes.Structure):
    _fields_ = (*_HEAD, ("major_version", c_int), ("minor_version", c_int))


class Api(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", c_void_p),
        ("_unused_1", c_void_p),
        ("XLA_FFI_Error_Destroy", c_void_p),
        ("_unused_2", c_void_p * 8),
        ("XLA_FFI_ThreadPool_Schedule", c_void_p),
        ("XLA_FFI_ThreadPool_NumThreads", c_void_p),
    )


class Buffer(ctypes.Structure):
    _fields_ = (*_HEAD, ("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("dims", c_void_p))


class Array(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("size", c_size_t), ("data", c_void_p))


class Args(ctypes.Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("args", c_void_p))


class Rets(ctypes.Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("rets", c_void_p))


class Attrs(ctypes.Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("names", c_void_p), ("attrs", c_void_p))


class CallFrame(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("api", c_void_p),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )


class Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", Api_Version), ("traits", c_int))


class Extension_Base(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


class Metadata_Extension(ctypes.Structure):
    _fields_ = (("extension_base", Extension_Base), ("metadata", c_void_p))


# The arguments of XLA's own functions. Every field takes one word, so `native.call_xla` builds them.


class Error_Create_Args(ctypes.Structure):
    _fields_ = (*_HEAD, ("message", c_void_p), ("errc", c_int))


class Error_Destroy_Args(ctypes.Structure):
    _fields_ = (*_HEAD, ("error", c_void_p))


class ThreadPool_Schedule_Args(ctypes.Structure):
    _fields_ = (*_HEAD, ("ctx", c_void_p), ("task", c_void_p), ("data", c_void_p))


class ThreadPool_NumThreads_Args(ctypes.Structure):
    _fields_ = (*_HEAD, ("ctx", c_void_p), ("num_threads", c_void_p))


def _offset(struct: type[ctypes.Structure], path: str) -> int:
    name, _, rest = path.partition(".")
    inner = {field[0]: field[1] for field in struct._fields_}[name]
    return getattr(struct, name).offset + (_offset(inner, rest) if rest else 0)  # type: ignore[arg-type]


# Byte offsets, as plain integers that compiled code can fold.
FRAME_EXTENSION = _offset(CallFrame, "extension_start")
FRAME_API = _offset(CallFrame, "api")
FRAME_CONTEXT = _offset(CallFrame, "ctx")
FRAME_OPERAND_COUNT = _offset(CallFrame, "args.size")
FRAME_OPERANDS = _offset(CallFrame, "args.args")
FRAME_RESULT_COUNT = _offset(CallFrame, "rets.size")
FRAME_RESULTS = _offset(CallFrame, "rets.rets")
FRAME_ATTRIBUTES = _offset(CallFrame, "attrs.attrs")
BUFFER_DTYPE = _offset(Buffer, "dtype")
BUFFER_DATA = _offset(Buffer, "data")
BUFFER_RANK = _offset(Buffer, "rank")
BUFFER_DIMS = _offset(Buffer, "dims")
ARRAY_DATA = _offset(Array, "data")
EXTENSION_TYPE = _offset(Metadata_Extension, "extension_base.type")
EXTENSION_METADATA = _offset(Metadata_Extension, "metadata")
METADATA_MAJOR = _offset(Metadata, "api_version.major_version")
METADATA_MINOR = _offset(Metadata, "api_version.minor_version")
METADATA_TRAITS = _offset(Metadata, "traits")
API_CREATE_ERROR = _offset(Api, "XLA_FFI_Error_Create")
API_DESTROY_ERROR = _offset(Api, "XLA_FFI_Error_Destroy")
API_SCHEDULE = _offset(Api, "XLA_FFI_ThreadPool_Schedule")
API_COUNT_THREADS = _offset(Api, "XLA_FFI_ThreadPool_NumThreads")
