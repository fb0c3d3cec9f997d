"""Compile a loop for this processor, and make it known to XLA."""

import ctypes
import functools
import hashlib
import itertools
import threading
from typing import Any

import jax
import llvmlite.binding as llvm

from leapjet.backend.processor import this_processor
from leapjet.backend.upstream import xla_ffi

_lock = threading.Lock()
_attempts = itertools.count()
_libraries: dict[str, Any] = {}
"""The machine code under each name. XLA cannot forget a target, so none is ever freed."""


def lanes() -> int:
    """Count the float64 numbers in one of this processor's vectors."""
    features = this_processor().features.split(",")
    return 8 if "+avx512dq" in features else 4 if "+avx" in features else 2


def target_machine(triple: str, processor: str = "", features: str = "") -> Any:
    """Make LLVM's code generator for a processor."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(processor, features, 2, jit=True)


def _this_machine() -> Any:
    return target_machine(*this_processor())


@functools.cache
def _engine() -> Any:
    """Make the linker. Unlike LLVM's older one, it reports a symbol that it cannot find."""
    return llvm.create_lljit_compiler(_this_machine(), suppress_errors=True)


def _machine_code(text: str) -> bytes:
    # Numba may be using LLVM's global context on another thread.
    with (
        _this_machine() as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


def registered(loop: str) -> str:
    """Compile the text of a function `@loop`, and return the name by which XLA calls it.

    The name is a digest of the text. Tracing a program registers it, so an executable from the
    cache on disk, which is looked up by the traced program, finds the same code under that name.

    Raises
    ------
    RuntimeError
        If the loop cannot be compiled or linked, or XLA refuses it.
    """
    name = f"leapjet_rows_{hashlib.sha256(loop.encode()).hexdigest()[:32]}"
    with _lock:
        if name not in _libraries:
            try:
                handler_text = xla_ffi.handler(name, "loop")
            except OSError as error:
                raise RuntimeError(f"jaxlib lacks its headers: {error}") from error
            code = _machine_code(loop + handler_text)
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            # The name of a library stays taken even if it could not be linked.
            library = builder.export_symbol(name).link(_engine(), f"loop_{next(_attempts)}")
            handler = ctypes.c_void_p(library[name])
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _libraries[name] = library
    return name
