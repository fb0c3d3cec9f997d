"""Canaries: the handler that calls a fused loop keeps to the header that jaxlib ships."""

import re
from pathlib import Path

import jax
import pytest

from leapjet.backend.upstream import xla_ffi

HEADER = re.sub("//.*", "", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())


def in_llvm(kind):
    name = kind.removeprefix("XLA_FFI_")
    if kind.endswith("*"):
        return "ptr"
    if name in xla_ffi.STRUCTURES:
        return f"%{name}"
    return "i64" if kind in ("size_t", "int64_t") else "i32"


@pytest.mark.parametrize("name", xla_ffi.STRUCTURES)
def test_a_structure_begins_with_the_fields_that_the_handler_assumes(name):
    # Older headers have another name for this one.
    header = re.sub(r"XLA_FFI_Extension_Base\b", "XLA_FFI_InternalExtension", HEADER)
    body = re.search(rf"struct XLA_FFI_{name} {{(.*?)}}", header, re.DOTALL)[1]
    fields = [f"{in_llvm(kind)} {field}" for kind, field in re.findall(r"(\S+) (\w+);", body)]
    assumed = xla_ffi.STRUCTURES[name].split(", ")
    assert fields[: len(assumed)] == assumed


def test_the_version_and_the_question_for_it_have_their_numbers():
    assert f"#define XLA_FFI_API_MAJOR {xla_ffi.version()[0]}\n" in HEADER
    assert f"#define XLA_FFI_API_MINOR {xla_ffi.version()[1]}\n" in HEADER
    assert f"XLA_FFI_Extension_Metadata = {xla_ffi.METADATA_EXTENSION}," in HEADER


def test_only_pointers_to_functions_follow_the_first_fields_of_the_api():
    rest = re.search(r"internal_api;(.*?)}", HEADER, re.DOTALL)[1].split()
    assert all(line.startswith("_XLA_FFI_API_STRUCT_FIELD(") for line in rest)
    place = rest.index("_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_ThreadPool_Schedule);")
    assert f"ptr %functions, i32 {place}\n" in xla_ffi.scheduler("schedule")
