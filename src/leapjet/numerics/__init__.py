"""This package holds numerical methods in plain JAX, which know nothing of PyTensor or PyMC."""
