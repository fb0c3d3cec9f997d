"""Any PyMC model, unchanged, on any JAX device."""

from leapjet.compiling import compile, function
from leapjet.errors import LeapjetError
from leapjet.lowering.linker import MODE
from leapjet.many import sample_many
from leapjet.model.compiled import CompiledModel
from leapjet.predictive import (
    compute_deterministics,
    compute_log_likelihood,
    sample_posterior_predictive,
    sample_prior_predictive,
)
from leapjet.sampling import sample

__all__ = [
    "MODE",
    "CompiledModel",
    "LeapjetError",
    "compile",
    "compute_deterministics",
    "compute_log_likelihood",
    "function",
    "sample",
    "sample_many",
    "sample_posterior_predictive",
    "sample_prior_predictive",
]
