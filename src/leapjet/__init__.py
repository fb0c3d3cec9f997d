"""Any PyMC model, unchanged, on any JAX device."""

from leapjet.checking import check
from leapjet.checks.report import Report
from leapjet.compiling import compile, function
from leapjet.default import as_default
from leapjet.engines.compiled import CompiledModel
from leapjet.errors import LeapjetError
from leapjet.lowering.linker import MODE
from leapjet.many import sample_many
from leapjet.predictive import (
    compute_deterministics,
    compute_log_likelihood,
    sample_posterior_predictive,
    sample_prior_predictive,
)
from leapjet.sampling import sample
from leapjet.symbolic import posterior

__all__ = [
    "MODE",
    "CompiledModel",
    "LeapjetError",
    "Report",
    "as_default",
    "check",
    "compile",
    "compute_deterministics",
    "compute_log_likelihood",
    "function",
    "posterior",
    "sample",
    "sample_many",
    "sample_posterior_predictive",
    "sample_prior_predictive",
]
