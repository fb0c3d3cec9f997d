"""Prove leapjet on a GPU, or rehearse that on a CPU: `make gpu-check`."""
