"""Warm-up: the windows in which chains adapt their step size and their mass matrix."""
