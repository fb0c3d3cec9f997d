"""This package computes special functions in plain JAX.

DLMF stands for the NIST Digital Library of Mathematical Functions, https://dlmf.nist.gov.

Each function is elementwise, broadcasts, and has the meaning of SciPy's function of that name. Its
arguments share one floating dtype, which is that of the result and of every step between. The
functions are not for `jax.grad`: gradients are taken by PyTensor, before lowering.

The modules `standard_tails` and `distribution_tails` hold log CDFs and log survivals instead. Those
are written for `jax.jvp`, which, unlike `jax.grad`, ignores the side that a `where` passes over.
"""
