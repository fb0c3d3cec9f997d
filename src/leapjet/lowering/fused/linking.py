"""Compile LLVM's text for this processor, and load the machine code into this process."""

import functools
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from leapjet.backend.processor import this_processor

_lock = threading.Lock()
_attempts = itertools.count()
_libraries: list[Any] = []
"""XLA cannot forget a target, and a helper may yet call a loop, so no code is ever freed."""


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


def linked(text: str, exports: Sequence[str], imports: Mapping[str, int]) -> Any:
    """Give the addresses of the `exports` by name, or raise a `RuntimeError`."""
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(_machine_code(text))
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        # The name of a library stays taken even if it could not be linked.
        _libraries.append(builder.add_current_process().link(_engine(), f"code_{next(_attempts)}"))
        return _libraries[-1]
