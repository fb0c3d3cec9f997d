"""XLA's foreign function interface, as LLVM sees it. Its header is `xla/ffi/api/c_api.h`."""

import functools
import re
from pathlib import Path

import jax

# The structures below are those of this major version. A minor version only adds fields.
MAJOR_VERSION = 0

STRUCTURES = {
    "InternalExtension": "i64 struct_size, i32 type, ptr next",
    "Metadata_Extension": "%InternalExtension extension_base, ptr metadata",
    "Api_Version": "i64 struct_size, ptr extension_start, i32 major_version, i32 minor_version",
    "Metadata": "i64 struct_size, %Api_Version api_version, i32 traits",
    "Buffer": "i64 struct_size, ptr extension_start, i32 dtype, ptr data, i64 rank, ptr dims",
    "Args": "i64 struct_size, ptr extension_start, i64 size, ptr types, ptr args",
    "Rets": "i64 struct_size, ptr extension_start, i64 size, ptr types, ptr rets",
    "CallFrame": (
        "i64 struct_size, ptr extension_start, ptr api, ptr ctx, i32 stage, %Args args, %Rets rets"
    ),
    "Api": "i64 struct_size, ptr extension_start, %Api_Version api_version, ptr internal_api",
    "ThreadPool_Schedule_Args": "i64 struct_size, ptr extension_start, ptr ctx, ptr task, ptr data",
}
"""The first fields of each structure, with their types."""
METADATA_EXTENSION = 1

_TYPES = "\n".join(
    f"%{name} = type {{{', '.join(field.split()[0] for field in fields.split(', '))}}}"
    for name, fields in STRUCTURES.items()
)


@functools.cache
def _header() -> str:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()


def version() -> tuple[int, int]:
    """Read the version that a handler declares from jaxlib's header. XLA refuses an old one."""
    (minor,) = re.findall(r"#define XLA_FFI_API_MINOR (\d+)", _header())
    return MAJOR_VERSION, int(minor)


def handler(name: str, callee: str) -> str:
    """Write a handler for two operands and one result, the first two of which are matrices.

    It calls `callee(frame, first, its length, second, its length, result)`. When a handler is
    registered, XLA calls it once to ask for its version.
    """
    major, minor = version()
    return f"""
{_TYPES}
define internal {{ptr, i64}} @buffer(ptr %list, i64 %number) {{
  %place = getelementptr ptr, ptr %list, i64 %number
  %buffer = load ptr, ptr %place
  %data.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.at
  %dims.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 5
  %dims = load ptr, ptr %dims.at
  %length = load i64, ptr %dims
  %half = insertvalue {{ptr, i64}} poison, ptr %data, 0
  %both = insertvalue {{ptr, i64}} %half, i64 %length, 1
  ret {{ptr, i64}} %both
}}
define ptr @{name}(ptr %frame) {{
  %extension.at = getelementptr %CallFrame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %execute, label %extended
extended:
  %type.at = getelementptr %InternalExtension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type.at
  %is_question = icmp eq i32 %type, {METADATA_EXTENSION}
  br i1 %is_question, label %answer, label %execute
answer:
  %metadata.at = getelementptr %Metadata_Extension, ptr %extension, i32 0, i32 1
  %metadata = load ptr, ptr %metadata.at
  %version.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  store %Api_Version {{i64 24, ptr null, i32 {major}, i32 {minor}}}, ptr %version.at
  %traits.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits.at
  ret ptr null
execute:
  %args.at = getelementptr %CallFrame, ptr %frame, i32 0, i32 5, i32 4
  %args = load ptr, ptr %args.at
  %rets.at = getelementptr %CallFrame, ptr %frame, i32 0, i32 6, i32 4
  %rets = load ptr, ptr %rets.at
  %first = call {{ptr, i64}} @buffer(ptr %args, i64 0)
  %second = call {{ptr, i64}} @buffer(ptr %args, i64 1)
  %result = call {{ptr, i64}} @buffer(ptr %rets, i64 0)
  %a = extractvalue {{ptr, i64}} %first, 0
  %m = extractvalue {{ptr, i64}} %first, 1
  %b = extractvalue {{ptr, i64}} %second, 0
  %n = extractvalue {{ptr, i64}} %second, 1
  %c = extractvalue {{ptr, i64}} %result, 0
  call void @{callee}(ptr %frame, ptr %a, i64 %m, ptr %b, i64 %n, ptr %c)
  ret ptr null
}}
"""


def scheduler(name: str) -> str:
    """Write `name(frame, task, data)`, which has a thread of XLA's pool call `task(data)`."""
    functions = re.findall(r"^ +_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", _header(), re.M)
    return f"""
{_TYPES}
define internal void @{name}(ptr %frame, ptr %task, ptr %data) {{
  %request = alloca %ThreadPool_Schedule_Args
  %api.at = getelementptr %CallFrame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %ctx.at = getelementptr %CallFrame, ptr %frame, i32 0, i32 3
  %ctx = load ptr, ptr %ctx.at
  %functions = getelementptr %Api, ptr %api, i32 1
  %function.at = getelementptr ptr, ptr %functions, i32 {functions.index("ThreadPool_Schedule")}
  %function = load ptr, ptr %function.at
  %a = insertvalue %ThreadPool_Schedule_Args zeroinitializer, i64 40, 0
  %b = insertvalue %ThreadPool_Schedule_Args %a, ptr %ctx, 2
  %c = insertvalue %ThreadPool_Schedule_Args %b, ptr %task, 3
  %d = insertvalue %ThreadPool_Schedule_Args %c, ptr %data, 4
  store %ThreadPool_Schedule_Args %d, ptr %request
  call ptr %function(ptr %request)
  ret void
}}
"""
