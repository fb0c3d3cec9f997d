"""These are the steps of `pm.find_MAP` that read its arguments and lay out its result."""

from pymc.tuning import scipy_interface, starting

canonical_method = starting._canonical_method
derivatives_used = scipy_interface.set_optimizer_function_defaults
value_variables = starting._value_vars
inverse_hessian = scipy_interface._compute_inverse_hessian
entry_labels = starting._unpacked_names
fit_dataset = starting._fit_dataset
result_dataset = starting._optimizer_result_to_dataset
