"""Pure kernels on flat vectors. Imports only JAX, NumPy and SciPy."""
