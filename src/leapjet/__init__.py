"""Any PyMC model, unchanged, on any JAX device."""

from leapjet.compiling import compile, function
from leapjet.errors import LeapjetError
from leapjet.model.compiled import CompiledModel
from leapjet.sampling import sample

__all__ = ["CompiledModel", "LeapjetError", "compile", "function", "sample"]
