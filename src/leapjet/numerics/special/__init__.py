"""Special functions in plain JAX.

Each function is elementwise, broadcasts, and has the meaning of SciPy's function of that name. Its
arguments share one floating dtype, which is that of the result and of every step between. The
functions are not for `jax.grad`: gradients are taken by PyTensor, before lowering.
"""
