"""Tempered sequential Monte Carlo. Trajectories run on the device, and all else on the host."""
