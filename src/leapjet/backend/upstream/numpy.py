"""This is what leapjet relies on in NumPy beyond its public interface."""

import numpy as np


def cpu_features() -> dict[str, bool]:
    """Tell, for each extension of the instruction set, whether this processor has it."""
    return np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
