"""This is what leapjet relies on in JAX and XLA beyond their public interfaces."""

import re

import numpy as np
from jax.stages import Lowered

# These only save time, so any that the installed XLA does not know is left out.
CPU_OPTIONS: dict[str, str | int] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


def calls_back(text: str) -> bool:
    """Tell from a lowered program's text whether it may call a Python function."""
    return "callback" in text


def hoisted_constants(lowered: Lowered) -> list[np.ndarray]:
    """List the large constants that JAX keeps out of a program's text, but in its executable."""
    return [np.asarray(constant) for constant in lowered._lowering.const_args]


def missing_primitive(error: NotImplementedError) -> str | None:
    """Read from JAX's error which primitive has no lowering for a platform, if it says so."""
    found = re.search(r"for primitive '(\w+)'", str(error))
    return found[1] if found else None
