"""PyTensor graph to JAX function. Knows nothing of PyMC models."""

from leapjet.lowering import rules  # noqa: F401  Importing registers them.
