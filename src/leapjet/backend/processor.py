"""Describe this processor as LLVM sees it, which decides the machine code that it is given."""

import functools
from typing import NamedTuple

import llvmlite.binding as llvm


class Processor(NamedTuple):
    """These are LLVM's names for a platform, a processor's model and its extensions."""

    triple: str
    name: str = ""
    features: str = ""


@functools.cache
def this_processor() -> Processor:
    """Ask LLVM about the processor that runs this process."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        # On some platforms, Apple's among them, LLVM takes the extensions from the model's name.
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
