"""Devices, precision and compiled executables: how JAX is set to work."""
