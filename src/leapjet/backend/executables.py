"""Compile with XLA, behind a cache on disk that knows a program by its text."""

import contextlib
import functools
import gc
import hashlib
import itertools
import os
import pickle
import platform
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from leapjet.backend import disk_cache
from leapjet.backend.interrupts import Interruptible
from leapjet.backend.overheads import fewer_overheads
from leapjet.backend.processor import this_processor
from leapjet.backend.upstream.jax import (
    CPU_OPTIONS,
    GPU_OPTIONS,
    calls_back,
    hoisted_constants,
    lowered_once,
)

# Each program holds many of the 65,530 mappings that Linux allows a process. Those of a model that
# is gone wait for a full collection of garbage, which Python alone may put off for too long.
PROGRAMS_BETWEEN_COLLECTIONS = 32

type CompilerOptions = Mapping[str, str | int]

_requests = itertools.count(1)


def lower(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    device: jax.Device,
    platform: str | None = None,
) -> Lowered:
    """Lower for the device, or for a platform that need not be here if it is only to be read."""
    forms = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
    with jax.default_device(device), fewer_overheads():
        return lowered_once(jax.jit(function, keep_unused=True).trace(*forms), platform)


def options_for(platform: str, cpu_options: CompilerOptions | None = None) -> CompilerOptions:
    """Give the options that XLA gets for each program. None is set for the whole process."""
    if platform == "cpu":
        return {**CPU_OPTIONS, **(cpu_options or {})}
    return GPU_OPTIONS if platform == "gpu" else {}


def executable(
    lowered: Lowered,
    device: jax.Device,
    cpu_options: CompilerOptions | None = None,
    others: Sequence[jax.Device] = (),
) -> Compiled:
    """Load the compiled program from a cache, or compile it and put it there."""
    options = options_for(device.platform, cpu_options)
    if next(_requests) % PROGRAMS_BETWEEN_COLLECTIONS == 0:
        gc.collect()
    text = lowered.as_text()
    # A program that calls back holds the address of a Python function in this process.
    if calls_back(text):
        return cast(Compiled, Interruptible(_compile(lowered, device, options)))
    # Two programs may read alike and still take other arguments.
    text += repr((lowered.in_tree, lowered.out_tree, jax.tree.leaves(lowered.args_info)))
    for constant in hoisted_constants(lowered):
        text += hashlib.sha256(constant.tobytes()).hexdigest()
    return _from_disk(_key(text, device, others, options), lowered, device, others, options)


def _from_disk(
    name: str,
    lowered: Lowered,
    device: jax.Device,
    others: Sequence[jax.Device],
    options: CompilerOptions,
) -> Compiled:
    """Load the program of this name, or else compile it and write it."""
    folder = disk_cache.cache_folder()
    if folder is None:
        return _compile(lowered, device, options)
    path = folder / f"{name}.xla"
    if (stored := disk_cache.read(path)) is not None:
        # An entry that this runtime cannot load is replaced, like a damaged one.
        with contextlib.suppress(jax.errors.JaxRuntimeError, pickle.UnpicklingError):
            return serialize_executable.deserialize_and_load(
                stored, lowered.in_tree, lowered.out_tree, device.client, [device, *others]
            )
    compiled = _compile(lowered, device, options)
    # A full or read-only disk, or a plugin that cannot serialise, costs only the next start.
    with contextlib.suppress(OSError, ValueError, jax.errors.JaxRuntimeError):
        disk_cache.write(path, serialize_executable.serialize(compiled)[0])
    return compiled


def _compile(lowered: Lowered, device: jax.Device, options: CompilerOptions) -> Compiled:
    try:
        return lowered.compile(dict(options))
    except jax.errors.JaxRuntimeError:
        known = {name: value for name, value in options.items() if _accepts(device, name, value)}
        if known == options:
            raise
    return lowered.compile(dict(known))


@functools.cache
def _accepts(device: jax.Device, name: str, value: str | int) -> bool:
    """Try an option on the smallest of programs, since XLA does not list those that it knows."""
    try:
        lower(lambda x: -x, [np.float32(0)], device).compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        warnings.warn(
            f"XLA in jaxlib {jaxlib.__version__} refuses the option {name}={value!r}, so leapjet "
            "compiles without it. Results are as right, but may come more slowly, and on a GPU a "
            f"seed may not repeat them. XLA says: {str(error).splitlines()[0]}",
            stacklevel=1,
        )
        return False
    return True


def _key(
    text: str, device: jax.Device, others: Sequence[jax.Device], options: CompilerOptions
) -> str:
    """Digest all that the machine code depends on. A home folder may serve unlike processors."""
    facts = (
        text,
        sorted(options.items()),
        [other.id for other in others],
        os.environ.get("XLA_FLAGS"),
        (jax.__version__, jaxlib.__version__, device.client.platform_version),
        (device.device_kind, device.id, platform.platform(), this_processor()),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()
