"""Compile for an H100 without one, and count what a step launches: `make cuda-compile`."""
