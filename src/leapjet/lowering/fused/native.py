"""Compile a loop for this processor, and make it known to XLA."""

import ctypes
import hashlib
import threading

import jax

from leapjet.backend.processor import this_processor
from leapjet.backend.upstream import xla_ffi
from leapjet.lowering.fused import helpers, linking

_lock = threading.Lock()
_names = set[str]()


def lanes() -> int:
    """Count the float64 numbers in one of this processor's vectors."""
    features = this_processor().features.split(",")
    return 8 if "+avx512dq" in features else 4 if "+avx" in features else 2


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
        if name not in _names:
            try:
                handler_text = xla_ffi.handler(name, "loop")
            except OSError as error:
                raise RuntimeError(f"jaxlib lacks its headers: {error}") from error
            imports = {helpers.RECRUIT: helpers.library()[helpers.RECRUIT]}
            handler = ctypes.c_void_p(linking.linked(loop + handler_text, [name], imports)[name])
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _names.add(name)
    return name
