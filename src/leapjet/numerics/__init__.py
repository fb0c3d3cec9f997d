"""Numerical methods in plain JAX, which know nothing of PyTensor or PyMC."""
