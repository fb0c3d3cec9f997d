"""leapjet runs a PyMC model, unchanged, on a JAX device.

Call `leapjet.sample` in place of `pm.sample`; `help(leapjet.sample)` has an example. The names in
`__all__` are the public ones. Modules inside the package may change from release to release.
"""

from leapjet.api.checking import check
from leapjet.api.compiled import CompiledModel
from leapjet.api.compiling import compile, function
from leapjet.api.default import as_default
from leapjet.api.many import sample_many
from leapjet.api.mode import MODE
from leapjet.api.optimum import find_MAP
from leapjet.api.predictive import (
    compute_deterministics,
    compute_log_likelihood,
    sample_posterior_predictive,
    sample_prior_predictive,
)
from leapjet.api.sampling import sample
from leapjet.api.smc import sample_smc
from leapjet.api.symbolic import posterior
from leapjet.api.validation import sampling_wrapper
from leapjet.audit.report import Report
from leapjet.errors import LeapjetError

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
    "find_MAP",
    "function",
    "posterior",
    "sample",
    "sample_many",
    "sample_posterior_predictive",
    "sample_prior_predictive",
    "sample_smc",
    "sampling_wrapper",
]
