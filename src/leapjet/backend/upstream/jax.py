"""This is what leapjet relies on in JAX and XLA beyond their public interfaces."""

import re
from pathlib import Path

import numpy as np
from jax.stages import Lowered, Traced

# These only save time, so any that the installed XLA does not know is left out, with a warning.
CPU_OPTIONS: dict[str, str | int] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}
# With these an NVIDIA GPU repeats its results bit for bit, from one compilation to the next too.
GPU_OPTIONS: dict[str, str | int] = {
    "xla_gpu_exclude_nondeterministic_ops": True,
    # Without this, the option above turns a scatter into a loop with one turn for each index.
    "xla_gpu_enable_scatter_determinism_expander": True,
    # Autotuning chooses by the clock among kernels that round differently. Triton's products
    # depend on it for their speed, and those of cuBLAS do not.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
CALLBACK_LOGGER = "jax._src.callback"
_THREAD_PREFIX = "tf_"
# Linux sets this flag of a process when it is forked, and clears it when it runs a new program.
_FORKED_WITHOUT_EXEC = 0x40


def has_started() -> bool:
    """Tell whether JAX has started its threads. This takes no lock, which a fork may leave held."""
    from jax._src import xla_bridge

    return bool(xla_bridge._backends)


def has_lost_its_threads() -> bool:
    """Tell whether JAX has started, but in a parent of this process. Only Linux shows that."""
    if not has_started():
        return False
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    except OSError:
        return False
    has_threads = any(name.startswith(_THREAD_PREFIX) for name in names)
    return bool(flags & _FORKED_WITHOUT_EXEC) and not has_threads


def is_interrupt(error: Exception) -> bool:
    """Tell from JAX's error whether a `KeyboardInterrupt` in a callback has ended a program."""
    return "KeyboardInterrupt" in str(error)


def calls_back(text: str) -> bool:
    """Tell from a lowered program's text whether it may call a Python function."""
    return "callback" in text


def hoisted_constants(lowered: Lowered) -> list[np.ndarray]:
    """List the large constants that JAX keeps out of a program's text, but in its executable."""
    return [np.asarray(constant) for constant in lowered._lowering.const_args]


def lowered_once(traced: Traced, platform: str | None = None) -> Lowered:
    """Lower a traced function so that its executable is freed with the last reference to it.

    JAX's cache of pruned programs holds each key weakly, but returns that very key for a program
    that keeps its unused arguments. The entry would keep the executable alive until 2,048 newer
    ones pushed it out, and a process can run out of memory mappings before that.
    """
    from jax._src.interpreters.pxla import _dce_jaxpr

    lowered = traced.lower(lowering_platforms=(platform,) if platform else None)
    _dce_jaxpr.evict_weakref(traced.jaxpr)
    return lowered


def missing_primitive(error: NotImplementedError) -> str | None:
    """Read from JAX's error which primitive has no lowering for a platform, if it says so."""
    found = re.search(r"for primitive '(\w+)'", str(error))
    return found[1] if found else None
